"""`make reproduce`, on a small store with faults planted in the library."""

from dataclasses import replace

import pytest

from pacgibbs import measures, sampler
from pacgibbs.campaign import Store
from pacgibbs.campaign.store import Record
from pacgibbs.data import Data
from pacgibbs.experiments import grids
from pacgibbs.experiments.profiles import SMOKE
from pacgibbs.experiments.study import Study
from pacgibbs.protocols import Schedule
from tests.conftest import compute_here
from tools import comparing, figures, reproduce
from tools.notebooks import all_notebooks

SCALE = replace(SMOKE, data=(Data("mnist", "sample", 640),), seeds=range(5), epochs=4)
RUNS = grids.chains(SCALE, "released", (3, 4), measure="par_norm", beta=0.1)
RUNS += grids.chains(SCALE, "released", (4,), measure="dist_l2", beta=0.1)
RUNS += grids.chains(SCALE, "released", (12,), measure="par_norm", beta=0.98)  # it never settles


@pytest.fixture(scope="module")
def committed(tmp_path_factory):
    compute_here(RUNS, store := Store(tmp_path_factory.mktemp("committed")))
    return store


def report_of(committed, folder):
    study = Study("smoke", budget="10m", jobs=1, device="cpu")
    passed = reproduce.reproduce({"Figure 3": RUNS, "Figure 1": []}, committed, study, 0, folder)
    return passed, (folder / "README.md").read_text("utf-8")


def test_the_same_code_gives_identical_runs(committed, tmp_path, workers_here):
    passed, report = report_of(committed, tmp_path)
    assert passed and "| Figure 3 | identical (" in report
    assert "| Figure 1 | not tried" in report and (tmp_path / "reproduce.png").exists()


def twice_the_noise(monkeypatch):
    step = sampler.langevin_step
    monkeypatch.setattr(sampler, "langevin_step", lambda *given: step(*given[:4], 2 * given[4]))


def a_wrong_schedule(monkeypatch):
    monkeypatch.setattr(Schedule, "decay", lambda self, epoch: 1.0)


def a_wrong_measure(monkeypatch):
    monkeypatch.setattr(measures, "vector_norm", lambda x, dim: x.abs().sum(dim))


def test_another_step_size_is_a_fault_only_in_most_points(committed):
    def moved(run):
        return comparing.Repeat(run, *[committed.read(run)] * 2, set(), 5, has_another_step=True)

    points = list({comparing.point_of(run): moved(run) for run in RUNS}.values())
    assert not comparing.faults_of(points[:2]) and "step size" in comparing.faults_of(points)[0]


@pytest.mark.parametrize("plant", [twice_the_noise, a_wrong_schedule, a_wrong_measure])
def test_a_planted_fault_is_found(committed, tmp_path, monkeypatch, workers_here, plant):
    plant(monkeypatch)
    passed, report = report_of(committed, tmp_path)
    assert not passed and "| Figure 3 | differs" in report


def test_one_stray_seed_is_no_fault_and_five_are(committed):
    def strayed(run):
        old = committed.read(run)
        new = Record(old.measurements | {"nu": 99.0}, old.provenance)
        return comparing.Repeat(run, old, new, {"nu is higher"}, comparing.CONFIRMING)

    point = [run for run in RUNS if comparing.point_of(run) == comparing.point_of(RUNS[0])]
    found = [comparing.verdict_of(RUNS, list(map(strayed, point[:k])), "") for k in (1, 5)]
    assert found[0].startswith("within the seeds' spread") and found[1].startswith("differs")


@pytest.mark.slow
def test_by_the_committed_seeds_a_false_alarm_is_rare():
    runs = figures.every_run(Study(), all_notebooks())
    points = comparing.points_of((r for r in runs if not comparing.needs_a_zoo(r)), Study().store)
    # Ten minutes on two cores hold up to 16 chains.
    assert len(points) > 1000 and 16 * comparing.false_alarm_rate(points.values()) < 0.01
