"""Records and bounds, against values worked out again from the chains' final weights."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from pacgibbs import campaign, gibbs_bound, network
from pacgibbs.engine.chains import Draw, sample
from pacgibbs.experiments import chains, grids, tables
from pacgibbs.experiments.profiles import PAPER, SMOKE
from pacgibbs.experiments.runs import ChainRun, SgdRun, ZooRun
from pacgibbs.experiments.study import Study
from pacgibbs.support.randomness import stream
from tests.conftest import TINY, compute_here

pytestmark = pytest.mark.filterwarnings("ignore::pacgibbs.NegativeBudgetWarning")
ONE = replace(SMOKE, data=(TINY,), learning_rates=(1e-3,))


@pytest.fixture
def seen(monkeypatch):
    """Each sampled chain and where it ended, by the key of its run."""
    found = {}

    def spy(objective, group, *rest, **options):
        draws = sample(objective, group, *rest, **options)
        found.update(
            {
                chain.seed: (chain, draw.weights.double())
                for chain, draw in zip(group, draws, strict=True)
            }
        )
        return draws

    monkeypatch.setattr(chains, "sample", spy)
    return found


def table_of(runs, store):
    compute_here(runs, store)
    return Study(records=str(store.folder)).table(runs)


def risks(weights, split, index=slice(None)):
    logits, labels = (
        network.logits(weights.float(), split.inputs[index]).double(),
        split.labels[index],
    )
    return network.bounded_cross_entropy(logits, labels).mean().item(), (
        logits.argmax(1) != labels
    ).double().mean().item()


def initialisation(role):
    return network.initial_weights(stream("mnist", 0, role)).double()


@pytest.mark.parametrize("measure", ["dist_l2", "gap"])
def test_corollary_5_from_first_principles(task, store, seen, measure):
    run = ChainRun(
        data=TINY, seed=0, epochs=2, alpha=9000, measure=measure, beta=0.7, prior_ratio=0.25
    )
    priors = [replace(run, role="prior", alpha=alpha) for alpha in (500, 20000)]
    (row,) = tables.corollary_5(table_of([run, *priors], store), 0.25, 0.05).itertuples()
    own, other, h = seen[run.key][0].examples, seen[priors[0].key][0].examples, seen[run.key][1]
    assert len(own) == row.m == 150 and sorted(torch.cat([own, other]).tolist()) == list(range(200))

    def nu(weights, index):
        risk = risks(weights, task.train, index)[0]
        distance = (weights - initialisation("reference")).norm().item()
        return 0.7 * risk + 0.3 * (
            distance if measure == "dist_l2" else abs(risks(weights, task.test)[0] - risk)
        )

    def complexity(prior):
        h_prime, a = seen[prior.key][1], prior.alpha
        return (9000 * nu(h_prime, own) - a * nu(h_prime, other)) - (
            9000 * nu(h, own) - a * nu(h, other)
        )

    c, error = min(map(complexity, priors)), risks(h, task.train, own)[1]
    assert row.bound == pytest.approx(gibbs_bound(error, c, 150, 0.05), abs=1e-4)
    assert row.complexity == pytest.approx(
        complexity(next(p for p in priors if p.alpha == row.alpha_prime)), abs=0.01
    )
    assert row.test_error == pytest.approx(risks(h, task.test)[1], abs=1e-3)


@pytest.mark.parametrize("protocol", ["released", "described"])
def test_section_4_4s_variants_from_first_principles(store, seen, protocol):
    plain, anchored = grids.variants(ONE, protocol, "par_norm")
    rows = tables.corollary_4(table_of([plain, anchored], store), 0.05)
    sgd, v, uniform = (
        seen[plain.sgd.key][1],
        initialisation("reference"),
        initialisation("uniform draw"),
    )
    plain_case = (sgd, 0) if protocol == "released" else (v, v @ v)
    for run, c, (start, anchor) in zip(
        (plain, anchored), rows.complexity, (plain_case, (sgd, sgd @ sgd)), strict=True
    ):
        chain, h = seen[run.key]
        assert torch.equal(chain.start.double(), start) and chain.alpha == 200
        assert c == pytest.approx(
            200 * (abs(uniform @ uniform - anchor) - abs(h @ h - anchor)).item()
        )


def test_gap_bounds_the_sgd_solution_itself(store):
    runs = grids.variants(ONE, "released", "gap")
    rows = table_of(runs, store)
    sgd = store.read(runs[0].sgd).measurements
    assert (rows.distance_moved == 0).all() and (rows.test_error == sgd["test_error"]).all()
    assert rows.nu.tolist() == pytest.approx([abs(sgd["test_loss"] - sgd["sample_loss"]), 0])


@pytest.mark.parametrize(("protocol", "shared"), [("released", False), ("described", True)])
def test_who_shares_a_start(store, seen, protocol, shared):
    runs = [
        ChainRun(data=TINY, protocol=protocol, seed=0, epochs=1, alpha=200, role=role)
        for role in ("posterior", "prior")
    ]
    compute_here(runs, store)
    first, second = (seen[run.key][0].start.double() for run in runs)
    assert torch.equal(first, second) == torch.equal(first, initialisation("reference")) == shared


@pytest.mark.parametrize(
    "draw",
    [Draw(torch.full((7790,), math.nan), 0.1, 1, 2), Draw(torch.full((7790,), 1e20), 0.1, 1)],
    ids=["NaN", "overflowing logits"],
)
def test_a_diverged_chain_is_recorded_and_yields_no_bound(store, monkeypatch, draw):
    monkeypatch.setattr(chains, "sample", lambda *_, **__: [draw])
    rows = tables.corollary_4(
        table_of([ChainRun(data=TINY, seed=0, epochs=2, alpha=200)], store), 0.05
    )
    assert rows.status.tolist() == ["diverged"] and rows.bound.isna().all()
    assert tables.summarise(rows, ["dataset"]).runs.tolist() == [0]


@pytest.mark.parametrize(("protocol", "first"), [("released", [0]), ("described", [])])
def test_zoo_snapshots_are_evenly_spaced_and_labelled_with_their_gap(task, store, protocol, first):
    run = ZooRun(data=TINY, protocol=protocol, validation_ratio=0.5, number=0, iterations=39)
    compute_here([run], store)
    arrays, order = store.read_weights(run), torch.randperm(200, generator=stream(run.key, "split"))
    assert store.read(run).measurements["snapshot_epochs"] == first + list(range(2, 21, 2))
    for weights, gap in zip(torch.tensor(arrays["weights"]), arrays["gaps"], strict=True):
        train, validation = (risks(weights, task.train, part)[1] for part in order.split(100))
        assert gap == pytest.approx(abs(validation - train), abs=1e-6)


def test_a_predictor_is_scored_on_other_trainings_beside_a_constant(store):
    (run,) = grids.predictors(ONE, "released")
    compute_here([run], store)
    own, new = (
        np.concatenate([store.read_weights(n)["gaps"] for n in run.needs if n.held_out == held])
        for held in (False, True)
    )
    record = store.read(run).measurements
    assert len({need.key for need in run.needs}) == run.zoo_size + run.held_out_size
    assert record["snapshots"] == len(own)
    assert record["constant_mae"] == pytest.approx(
        np.abs(new - np.quantile(own, 0.5, method="lower")).mean()
    )


def test_both_ways_of_stopping_share_one_training_and_keep_their_own_results(store, tmp_path):
    sound = replace(grids.predictors(ONE, "released")[0], epochs=8)
    both = [sound, replace(sound, stopping="mismatched")]
    assert campaign.planning.planned_groups(both, 2, {type(sound): 8}) == [tuple(both)]
    compute_here(both, store)
    apart = campaign.Store(tmp_path / "apart")
    for run in both:
        compute_here([run], apart)
        assert apart.read(run).measurements == store.read(run).measurements
    found, slipped = (store.read(run).measurements["validation_mae"] for run in both)
    assert found <= slipped


def test_a_least_number_of_epochs_changes_only_a_training_that_drew_fewer(store):
    plain = [SgdRun(data=TINY, seed=seed, most_epochs=2) for seed in range(6)]
    compute_here(plain + [replace(run, least_epochs=2) for run in plain], store)
    seen = set()
    for run in plain:
        old, new = (store.read(each).measurements for each in (run, replace(run, least_epochs=2)))
        assert new["epochs_run"] == 2 and (new == old) == (old["epochs_run"] == 2)
        seen.add(old["epochs_run"])
    assert seen == {1, 2}


def test_the_figures_follow_the_authors_quirks_from_a_zoo_of_a_thousand():
    def forms(protocol):
        chains = grids.for_figures(PAPER, protocol)[1]
        return {(r.predictor.zoo_size, r.predictor.stopping, r.sgd.least_epochs) for r in chains}

    quirks = {(size, "mismatched", 2) for size in (1000, 5000)}
    assert forms("released") == {(100, None, None), *quirks}
    assert forms("described") == {(100, None, None), (5000, None, None)}


def test_no_prior_is_chosen_until_all_have_run_but_a_diverged_one_is_passed_over():
    pairs = pd.DataFrame(
        {
            "key": list("aabb"),
            "status_prime": ["done", "missing", "diverged", "done"],
            "bound": [0.1, math.nan, math.nan, 0.3],
            "complexity": 1.0,
        }
    )
    assert tables.tightest(pairs).bound.fillna(-1).tolist() == [-1, 0.3]


def test_summaries_use_the_population_deviation_over_seeds_with_a_bound():
    rows = pd.DataFrame({"x": 0, "bound": [0.2, 0.4, math.nan], "test_error": [0.1, 0.2, 0.9]})
    assert tables.summarise(rows, ["x"]).iloc[0].tolist() == pytest.approx(
        [0, 0.3, 0.1, 0.15, 0.05, 2]
    )


def test_the_grid_has_the_published_alphas_and_predictors():
    ours = {
        round(run.alpha, 3)
        for r in (0, 0.5)
        for run in grids.chains(PAPER, "released", PAPER.alpha_indices, prior_ratio=r)
    }
    assert ours == set(tables.published("figure_02").alpha)
    settings = tables.published("figure_08_to_11")[["batch_size", "val_ratio", "lr"]]
    assert {(p.batch_size, p.val_ratio, p.lr) for p in grids.predictors(PAPER, "released")} == set(
        settings.itertuples(index=False, name=None)
    )
