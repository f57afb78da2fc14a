"""`make reproduce`, on a small store with faults planted in the library."""

import random
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.image import imread, imsave

from pacgibbs import measures, sampler
from pacgibbs.campaign import Store
from pacgibbs.campaign.store import Record
from pacgibbs.data import Data
from pacgibbs.engine import exactness
from pacgibbs.experiments import grids
from pacgibbs.experiments.profiles import SMOKE
from pacgibbs.experiments.study import Study
from pacgibbs.protocols import Schedule
from tests.conftest import compute_here
from tools import comparing, drawings, recompute, reproduce
from tools.notebooks import ROOT, all_notebooks

SCALE = replace(SMOKE, data=(Data("mnist", "sample", 640),), seeds=range(5), epochs=4)
RUNS = grids.chains(SCALE, "released", (3, 4), measure="par_norm", beta=0.1)
RUNS += grids.chains(SCALE, "released", (4,), measure="dist_l2", beta=0.1)
RUNS += grids.chains(SCALE, "released", (12,), measure="par_norm", beta=0.98)  # it never settles


@pytest.fixture(scope="module")
def committed(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pacgibbs.engine.exactness.is_exact", lambda backend: True)
        compute_here(RUNS, store := Store(tmp_path_factory.mktemp("committed")))
    return store


def verdicts_of(committed, budget="10m"):
    study = Study("smoke", budget=budget, jobs=1, device="cpu")
    return reproduce.recomputed({"Figure 3": RUNS, "Figure 1": []}, committed, study, 0)


@pytest.fixture
def exactly(monkeypatch, workers_here):
    """One machine repeats itself, whichever it is."""
    monkeypatch.setattr("pacgibbs.engine.exactness.is_exact", lambda backend: True)


def test_the_same_code_gives_identical_runs(committed, tmp_path, exactly):
    verdicts, repeats = verdicts_of(committed)
    reproduce.report({"Figure 3": "the same"}, verdicts, repeats, "make reproduce", tmp_path)
    report = (tmp_path / "README.md").read_text("utf-8")
    assert not reproduce.has_failed(verdicts) and "| Figure 3 | the same | identical (" in report
    assert "mnist dist_l2 alpha_index 4 beta 0.1" in report
    assert "| none: its notebook" in report and (tmp_path / "reproduce.png").exists()
    assert reproduce.has_failed(verdicts_of(committed, budget="0s")[0])


def a_little_more_noise(monkeypatch):
    step = sampler.langevin_step
    monkeypatch.setattr(sampler, "langevin_step", lambda *given: step(*given[:4], 1.02 * given[4]))


def a_wrong_schedule(monkeypatch):
    monkeypatch.setattr(Schedule, "decay", lambda self, epoch: 1.0)


def a_wrong_measure(monkeypatch):
    monkeypatch.setattr(measures, "vector_norm", lambda x, dim: x.abs().sum(dim))


@pytest.mark.parametrize("plant", [a_little_more_noise, a_wrong_schedule, a_wrong_measure])
def test_a_planted_fault_is_found(committed, monkeypatch, exactly, plant):
    plant(monkeypatch)
    assert verdicts_of(committed)[0]["Figure 3"].startswith("differs")


def test_only_the_platform_decides_whether_the_last_bit_counts(committed):
    old = committed.read(RUNS[0])
    nudged = old.measurements | {"test_loss": np.nextafter(old.measurements["test_loss"], 2)}
    for exact, expected in ((True, "differs"), (False, "0 identical and 1 pooled")):
        repeat = comparing.Repeat(
            RUNS[0], old, Record(nudged, old.provenance | {"exact": exact}), []
        )
        assert comparing.verdict_of(RUNS, [repeat], "").startswith(expected)
    other = "AMD, AVX2" if "AVX512" in old.provenance["processor"] else "AMD, AVX512"
    for factor, changed in ((1, []), (1 + 1e-11, ["test_loss"])):
        new = Record(nudged | {"test_loss": factor * nudged["test_loss"]}, {"processor": other})
        assert comparing.Repeat(RUNS[0], old, new, []).changed == changed


@pytest.mark.parametrize("suffix", ["csv", "tex", "png", "pdf", "md"])
def test_an_edited_file_of_a_figure_is_found(tmp_path, suffix):
    committed = ROOT / "paper_figures"
    for path in (*committed.glob("figure_04*"), committed / "README.md"):
        shutil.copy(path, tmp_path)
    assert drawings.verdict_of(4, tmp_path, committed, True) == "the same"
    path = tmp_path / ("README.md" if suffix == "md" else f"figure_04_described.{suffix}")
    if suffix == "png":
        pixels = imread(path)
        pixels[0, 0, :3] = 0
        imsave(path, pixels)
    else:
        path.write_bytes(path.read_bytes().replace(b"0", b"1"))
    assert drawings.verdict_of(4, tmp_path, committed, True).startswith("differs")
    assert drawings.verdict_of(4, tmp_path, committed, False).startswith("differs") == (
        suffix != "pdf"
    )


@pytest.mark.parametrize(("shift", "verdict"), [(3e-8, "the same"), (1e-3, "differs: bent.pdf")])
def test_a_pdf_may_differ_only_in_a_coordinates_last_digit(tmp_path, shift, verdict):
    for folder, height in ((tmp_path / "old", 0.3), (tmp_path / "new", 0.3 + shift)):
        folder.mkdir()
        figure = Figure()
        figure.subplots().plot([0, height, 1])
        figure.savefig(folder / "bent.pdf", metadata={"CreationDate": None})
    assert len({path.read_bytes() for path in tmp_path.glob("*/bent.pdf")}) == 2
    assert drawings.verdict_of("bent", tmp_path / "new", tmp_path / "old", True) == verdict


def test_recomputed_chains_replace_whole_groups_only(committed, tmp_path):
    published, new = Store(tmp_path / "published"), Store(tmp_path / "new")
    records = {run: committed.read(run) for run in RUNS}
    early = {"processor": "early, AVX2"}
    published.replace({run: Record({"nu": 0}, early) for run in RUNS})
    first, *others = groups = recompute.inexact_groups(RUNS, published)
    for run in (run for group in (first, others[0][1:]) for run in group):
        new.write(run, records[run])
    assert recompute.replace_whole(groups, new, published) == len(first)
    assert recompute.inexact_groups(RUNS, published) == others
    assert published.read(first[0]) == records[first[0]]


@pytest.fixture(scope="module")
def published_points():
    by_figure = reproduce.runs_by_figure(all_notebooks())
    usable = {f: [r for r in runs if not comparing.needs_a_zoo(r)] for f, runs in by_figure.items()}
    return {figure: comparing.points_of(runs, Study().store) for figure, runs in usable.items()}


@pytest.mark.slow
def test_the_pooled_test_seldom_cries_wolf_and_sees_a_tenth(published_points, monkeypatch):
    """Another seed stands for a run that has drifted, which errs on the side of more noise."""
    every = {point: own for each in published_points.values() for point, own in each.items()}
    monkeypatch.setattr(comparing, "kl_inverse", cache(comparing.kl_inverse))  # for speed
    chance, alarms, catches = random.Random(0), [], []

    def repeat(run, factor):
        own = every[comparing.point_of(run)]
        old, new, *others = chance.sample([*own.values()], len(own))
        shifted = {n: v * factor for n, v in new.measurements.items() if n == "test_error"}
        return comparing.Repeat(run, old, Record(new.measurements | shifted, {}), others)

    for _ in range(20):
        chosen = reproduce.sampled(published_points, 840, 200, chance)  # ten minutes on two cores
        chosen = [run for run in chosen if len(every[comparing.point_of(run)]) > 2]
        for factor, found, count in ((1, alarms, 50), (1.1, catches, 5)):
            for _ in range(count):
                differences = [repeat(run, factor).differences() for run in chosen]
                found.append(bool(comparing.shifts_in(differences)))
    print("false alarms", np.mean(alarms), "caught", np.mean(catches))
    assert np.mean(alarms) < 0.01 and np.mean(catches) > 0.8


@pytest.mark.parametrize(
    ("build", "compiler", "cause"),
    [
        (f"{exactness.TORCH}+cu130", "GCC 11", ""),
        (f"{exactness.TORCH}+cu130", "GCC 15", ""),
        (f"{exactness.TORCH}+cu130", "GCC 16", "GCC 16"),
        (f"{exactness.TORCH}+cu130", "Clang 14", "Clang 14"),
        (exactness.TORCH, "GCC 15", "wheel"),  # as conda names its build
    ],
)
def test_an_exact_platform_has_a_build_that_was_seen_to_repeat(monkeypatch, build, compiler, cause):
    if why := exactness.obstacle():
        pytest.skip(f"this machine is no exact platform, since {why}")
    monkeypatch.setattr("torch.__version__", build)
    monkeypatch.setattr(exactness.compiler, "name", lambda: compiler)
    why = exactness.obstacle.__wrapped__()
    assert cause in why and bool(why) == bool(cause)


@pytest.mark.slow
def test_two_published_chains_repeat_to_the_last_bit(tmp_path):
    """A change that alters a chain's arithmetic fails here."""
    if why := exactness.obstacle():
        pytest.skip(f"this machine is no exact platform, since {why}")
    if "fashion-mnist" in reproduce.lacking_data():
        pytest.skip(
            "the full Fashion-MNIST is not at hand. Debian has it as dataset-fashion-mnist."
        )
    store, chains = Study().store, reproduce.runs_by_figure(all_notebooks())["Figure 6"]
    exact = [
        run
        for run in chains
        if run.data.name == "fashion-mnist" and store.read(run).provenance.get("exact")
    ]
    runs = [next(run for run in exact if run.measure == name) for name in ("dist_fro", "path_norm")]
    compute_here(runs, new := Store(tmp_path))
    repeats = comparing.repeats_of(runs, new, store)
    assert [(each.must_be_identical, each.changed) for each in repeats] == [(True, [])] * 2


@pytest.mark.slow
def test_every_published_kind_of_run_can_be_compared(published_points):
    every = {point: own for each in published_points.values() for point, own in each.items()}
    assert reproduce.norms_that_differ(every) == []
    for run, record in {
        run.kind: (run, r) for own in every.values() for run, r in own.items()
    }.values():
        repeat = comparing.Repeat(run, record, record, [])
        assert comparing.bar_of(run) and not any(repeat.differences().values())


@pytest.mark.slow
def test_no_run_that_reads_a_predictor_claims_to_be_exact():
    """A predictor's products add in the library's order, which differs between processors."""
    runs = [run for each in reproduce.runs_by_figure(all_notebooks()).values() for run in each]
    reading = [run for run in runs if getattr(run, "predictor", None)]
    assert {"chain", "probe"} <= {run.kind for run in reading}
    assert not any(run.can_be_exact for run in reading)
