"""Custom measures in stored runs, and the audit's runs."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch

from pacgibbs import binomial_tail_bound, certify_gaussian, gibbs_bound, network
from pacgibbs.campaign.table import tabulate
from pacgibbs.data import load
from pacgibbs.experiments import audit, grids, tables
from pacgibbs.experiments.audit_runs import CertificateRun
from pacgibbs.experiments.profiles import SMOKE
from pacgibbs.experiments.runs import SgdRun
from pacgibbs.intake.digest import custom_measure
from tests.conftest import TINY, compute_here
from tools.notebooks import drawing

ONE = replace(SMOKE, data=(TINY,))
SOURCE = """
rate, mask = 0.5, torch.ones(3)
def helper(w):
    return (mask * w).sum()
def measure(h, power=2):
    return h.risk() + rate * helper(h.weights) ** power
"""


def digest(source, tmp_path=None):
    namespace, name = {"torch": torch, "__name__": "__main__"}, "<unknown>"
    if tmp_path:
        name = str(tmp_path / f"{abs(hash(source))}.py")
        (tmp_path / name).write_text(source)
    exec(compile(source, name, "exec"), namespace)
    return custom_measure(namespace["measure"]).digest


@pytest.mark.parametrize("with_source", [True, False])
def test_a_measures_key_follows_all_that_it_depends_on_and_nothing_else(tmp_path, with_source):
    key = partial(digest, tmp_path=tmp_path if with_source else None)
    edits = [("0.5", "0.6"), ("ones", "zeros"), ("sum", "mean"), ("=2", "=3"), (" + ", " - ")]
    assert len({key(SOURCE), *(key(SOURCE.replace(*edit)) for edit in edits)}) == 6
    assert key(SOURCE) == key("weights = 3\n\n" + SOURCE.replace("power\n", "power  # why\n"))


def test_closures_partials_and_objects_are_told_apart():
    class Scaled:
        def __init__(self, rate):
            self.rate = rate

        def __call__(self, h):
            return self.rate * h.risk()

    def closure(rate):
        return lambda h: rate * h.risk()

    for make in (
        Scaled,
        closure,
        lambda rate: partial(torch.mul, rate),
        lambda rate: Scaled(rate).__call__,
    ):
        first, again, other = (custom_measure(make(rate)).digest for rate in (1, 1, 2))
        assert first == again != other


def test_a_custom_measure_is_recorded_under_its_name(store):
    def decayed(h):
        return h.risk() + 0.01 * h.weights.square().sum()

    runs = grids.chains(ONE, "released", (3, 4), measure=decayed)
    compute_here(runs, store)
    rows = tables.corollary_4(tabulate((run, store.read(run)) for run in runs), 0.05)
    assert rows.nu.tolist() == pytest.approx((rows.sample_loss + 0.01 * rows.par_norm).tolist())
    assert set(rows.measure) == {"decayed"} and rows.bound.between(0, 1).all()


def test_each_certifier_scores_its_share_of_the_data(store):
    names = ("holdout", "gaussian", "gibbs", "stuck")
    runs = [CertificateRun(data=TINY, certifier=n, seed=0, epochs=1, least_steps=6) for n in names]
    compute_here(runs, store)
    held, gaussian, gibbs, stuck = (store.read(run).measurements for run in runs)
    assert [each["n"] for each in (held, gaussian, stuck)] == [100, 100, 200]
    assert held["bound"] == binomial_tail_bound(round(100 * held["empirical_risk"]), 100, 0.05)
    assert stuck["bound"] == gibbs_bound(stuck["empirical_risk"], 0, 200, 0.05)
    assert ("refusal" in gibbs) != ("bound" in gibbs)


def test_the_hold_out_model_is_the_centre_of_the_gaussians_prior():
    run = dict(certifier="holdout", seed=3, epochs=2, least_steps=1, delta=0.05, prior_ratio=0.5)
    train, _ = load(TINY, fixed_scale=True)
    data = train.images, train.labels
    still = {"prior_scales": [1e-9], "posterior_steps": 0, "device": "cpu"}
    centre = certify_gaussian(network.PaperNetwork, data, epochs=2, seed=3, **still)
    held = audit.with_a_split("paper", data, device="cpu", **run)
    pairs = zip(held.model.parameters(), centre.model.parameters(), strict=True)
    assert all(torch.allclose(a, b, atol=1e-6) for a, b in pairs)
    assert held.empirical_risk == centre.empirical_risk


def test_a_constant_measure_diffuses_as_brownian_motion_does(store):
    shared = dict(data=TINY, sgd=SgdRun(data=TINY, seed=0, most_epochs=1), lengths=(4, 25))
    shared["predictor"] = grids.predictors(ONE, "released")[0]
    probe = drawing("audit_neural").definitions({"profile": "smoke"})["ProbeRun"]
    runs = [probe(stand_in="constant", step_size=step, **shared) for step in (1e-3, 0.1)]
    compute_here(runs, store)
    for run in runs:
        found = store.read(run).measurements
        spreads = [math.sqrt(2 * run.step_size / 200 * t * network.PARAMETERS) for t in run.lengths]
        assert found["distances"] == pytest.approx(spreads, rel=0.03)
        assert found["complexities"] == [0, 0]
