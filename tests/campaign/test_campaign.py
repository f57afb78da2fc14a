import os
import sys
import time
from dataclasses import replace

import pytest
import torch

from pacgibbs import campaign
from pacgibbs.campaign import worker
from pacgibbs.campaign.executors import local_workers
from pacgibbs.campaign.planning import seconds
from pacgibbs.campaign.store import DamagedRecordWarning, Store
from pacgibbs.experiments import chains, grids
from pacgibbs.experiments.profiles import SMOKE
from pacgibbs.experiments.runs import ChainRun
from pacgibbs.experiments.study import Study
from tests.conftest import TINY, compute_here

RUNS = [ChainRun(data=TINY, seed=0, epochs=1, alpha=alpha) for alpha in (50, 100, 200)]
ONE = replace(SMOKE, data=(TINY,), learning_rates=(1e-3,))


def test_order_grouping_and_worker_count_change_nothing(store, tmp_path):
    runs = RUNS + [
        replace(run, measure=name, beta=0.9)
        for run in RUNS[1:]
        for name in ("gap", "path_norm", "sum_fro")
    ]
    runs += grids.variants(ONE, "described", grids.predictors(ONE, "described")[0])
    campaign.compute(runs, store, device="cpu", jobs=2)
    other = Store(tmp_path / "other")
    for run in reversed(runs):
        compute_here([run], other)
    assert [store.read(run).measurements for run in runs] == [
        other.read(run).measurements for run in runs
    ]


def test_a_run_leaves_its_thread_with_the_arithmetic_that_it_had(monkeypatch):
    def arithmetic():
        return torch.get_num_threads(), sys.float_info.min / 2 > 0

    def failing(*_):
        raise ArithmeticError(arithmetic()[0])

    monkeypatch.setattr(chains, "run_chains", failing)
    torch.set_num_threads(2)
    try:
        with pytest.raises(ArithmeticError, match=r"^1$"):
            worker.execute(RUNS[:1], {}, "cpu")
        assert arithmetic() == (2, True)
    finally:
        torch.set_num_threads(1)


def test_a_rerun_computes_only_what_is_missing_or_damaged(store):
    assert compute_here(RUNS[:2], store) == campaign.Progress(2, 0)
    before, stamp = store.read(RUNS[0]), store.path(RUNS[1]).stat().st_mtime_ns
    store.path(RUNS[0]).write_text("{")
    with pytest.warns(DamagedRecordWarning, match=RUNS[0].key):
        assert compute_here(RUNS, store) == campaign.Progress(2, 0)
    assert store.read(RUNS[0]).measurements == before.measurements
    assert store.path(RUNS[1]).stat().st_mtime_ns == stamp
    assert compute_here(RUNS, store) == campaign.Progress(0, 0)


def test_lost_weights_are_recomputed_only_when_a_missing_run_needs_them(store):
    plain, anchored = grids.variants(ONE, "released", "dist_l2")
    assert compute_here([plain], store).computed == 2
    record = store.path(plain.sgd).read_text()
    store.weights_path(plain.sgd).unlink()
    assert campaign.missing([plain], store) == []
    assert compute_here([plain, anchored], store).computed == 2
    assert store.path(plain.sgd).read_text() == record
    assert store.read(plain).provenance["inputs"] == store.read(anchored).provenance["inputs"]


def test_a_larger_zoo_reuses_the_smaller_one(store):
    (small,) = grids.predictors(ONE, "released")
    compute_here([small], store)
    larger = replace(small, zoo_size=small.zoo_size + 1)
    assert [run.kind for run in campaign.missing([larger], store)] == ["zoo", "predictor"]


def test_a_budget_stops_after_whole_seeds_first(store, monkeypatch):
    runs = [replace(run, seed=seed) for run in RUNS for seed in (2, 1, 0)]
    monkeypatch.setattr(time, "monotonic", lambda: 100 * bool(store.read(RUNS[0])))
    assert compute_here(runs, store, seconds=50) == campaign.Progress(3, 6)
    assert {run.seed for run in runs if store.read(run)} == {0}


def test_a_run_that_raises_is_reported_and_the_others_are_kept(store, monkeypatch):
    def faulty(members, *rest):
        if RUNS[1].key in [member.key for member in members]:
            raise ArithmeticError("no luck")
        return run_chains(members, *rest)

    run_chains = chains.run_chains
    monkeypatch.setattr(chains, "run_chains", faulty)
    with pytest.raises(campaign.RunsFailedError, match=r"(?s)1 of 3.*alpha=100.*no luck"):
        compute_here(RUNS, store)
    assert campaign.missing(RUNS, store) == [RUNS[1]]


def test_a_study_reads_published_runs_unless_it_computes(store):
    compute_here(RUNS[:1], store)
    store.publish(RUNS)
    compute_here(RUNS[:2], store)
    reader = Study(records=str(store.folder))
    assert reader.table(RUNS).status.tolist() == ["done", "missing", "missing"]
    assert replace(reader, compute=True, budget="0s").table(RUNS).status.tolist() == [
        "done",
        "done",
        "missing",
    ]


@pytest.mark.parametrize(
    "bad",
    [
        {"profile": "huge"},
        {"protocol": "mine"},
        {"device": "tpu"},
        {"jobs": -1},
        {"seeds": "two"},
        {"budget": "2"},
        {"compute": "no"},
    ],
)
def test_a_study_refuses_a_bad_parameter(bad):
    with pytest.raises(ValueError, match=f"^{next(iter(bad))} must"):
        Study(**bad)


def test_budgets():
    assert [seconds(text) for text in ("2h", "1h30m", "1.5m", "0s")] == [7200, 5400, 90, 0]


def test_replacing_a_worker_that_has_grown_alarms_nobody(recwarn):
    def grow(megabytes):
        os.ballast = b"x" * (megabytes << 20)  # kept on a module, so that it outlives the job
        time.sleep(0.6)  # loky looks at a worker's memory once a second
        return os.getpid()

    with local_workers(1) as workers:
        futures = [workers.executor.submit(grow, megabytes) for megabytes in (0, 400, 400, 0)]
        assert len({future.result() for future in futures}) > 1
    assert not [each for each in recwarn if "A worker" in str(each.message)]


OWN_KIND = """
from dataclasses import dataclass
import numpy as np
from pacgibbs.campaign import Outcome, Run

@dataclass(frozen=True, kw_only=True)
class Power(Run):
    kind = "power"
    exponent: int

    @property
    def needs(self):
        return (Power(exponent=self.exponent - 1),) if self.exponent else ()

    @classmethod
    def execute(cls, runs, inputs, device):
        values = [2 * inputs[run.needs[0]]["value"] if run.needs else np.int64(1) for run in runs]
        return [Outcome({"value": value}, {"value": value}) for value in values]
"""


def own_kind():
    """As a notebook defines it: no worker can import it."""
    exec(OWN_KIND, namespace := {"__name__": "__main__"})
    return namespace["Power"]


def test_a_kind_of_run_from_a_notebook_works_on_local_workers(store):
    runs = [own_kind()(exponent=3)]
    table = Study(compute=True, jobs=1, records=store.folder).table(runs)
    assert table.value.tolist() == [8] and not campaign.missing(runs, store)
