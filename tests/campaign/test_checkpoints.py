"""A loop that is stopped and taken up again ends as an unbroken one does."""

import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

from pacgibbs import campaign, checkpoints
from pacgibbs.campaign import Outcome, Run, Store, worker
from pacgibbs.checkpoints import DamagedCheckpointWarning, resumable
from pacgibbs.experiments import grids
from pacgibbs.experiments.profiles import SMOKE
from pacgibbs.experiments.small_data_runs import SCALES
from pacgibbs.small_data.settings import Cnn
from pacgibbs.support.files import NewerFormatError, OutOfTimeError, write_arrays
from tests.conftest import TINY, compute_here
from tools.notebooks import ROOT

_META = SCALES["smoke"].meta_runs()[0]
_PREDICTOR = replace(grids.predictors(replace(SMOKE, data=(TINY,)), "released")[0], epochs=6)
LONG = {
    "meta": [
        replace(
            _META,
            design=Cnn(4, 19, 24, down=(4, 4), up=(4, 4), first=4),
            recipe=replace(_META.recipe, steps=5),
            scored_tasks=300,
        )
    ],
    "convex": [replace(SCALES["smoke"].convex_runs()[0], steps=8)],
    "predictor": [replace(_PREDICTOR, stopping=each) for each in (None, "mismatched")],
}


@dataclass(frozen=True, kw_only=True)
class Walk(Run):
    """A kind of run such as a notebook might define."""

    kind = "walk"
    steps: int = 5

    @classmethod
    def execute(cls, runs, inputs, device):
        generator, place, seen = np.random.default_rng(0), np.zeros(2), {"path": []}
        for _ in resumable(runs[0].steps, generator=generator, place=place, seen=seen):
            for _ in resumable(2):  # an inner loop is a plain one
                place += generator.normal(size=2)
            seen["path"].append(place[0])
        return [Outcome(seen)]


def attempt(runs, store, budget=0.0):
    """With no time, one step is taken."""
    store.prepare()
    inputs = {need: store.read_weights(need) for run in runs for need in run.needs}
    return worker.execute(runs, inputs, "cpu", False, store.checkpoint_folder(runs), budget)


def stopped(store, times=2):
    for _ in range(times):
        with pytest.raises(OutOfTimeError):
            attempt([Walk()], store)
    return store.checkpoint_folder([Walk()]) / "loop-0.npz"


def assert_same(found, expected):
    for (record, arrays), (whole, whole_arrays) in zip(found, expected, strict=True):
        assert record.measurements == whole.measurements
        np.testing.assert_equal(arrays, whole_arrays)


@pytest.mark.parametrize("runs", [*LONG.values(), [Walk()]], ids=[*LONG, "own"])
def test_a_run_that_stops_after_every_step_ends_as_an_unbroken_one(runs, store):
    compute_here(runs[0].needs, store)
    expected = attempt(runs, store, budget=1e9)
    for stops in range(20):  # noqa: B007
        try:
            found = attempt(runs, store)
            break
        except OutOfTimeError:
            pass
    assert 4 <= stops < 19
    assert_same(found, expected)


@pytest.mark.parametrize("damage", [lambda b: b[:-40], lambda b: b"", lambda b: b[:200] + b[201:]])
def test_a_damaged_checkpoint_is_named_and_its_run_starts_again(store, damage):
    expected, path = attempt([Walk()], store, budget=1e9), stopped(store)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.warns(DamagedCheckpointWarning, match=path.parent.name):
        assert_same(attempt([Walk()], store, budget=1e9), expected)


def test_a_checkpoint_from_other_inputs_is_not_used(store):
    runs = LONG["predictor"]
    compute_here(runs[0].needs, store)
    with pytest.raises(OutOfTimeError):
        attempt(runs, store)
    need = runs[0].needs[0]
    store.write_weights(need, {name: each / 2 for name, each in store.read_weights(need).items()})
    with pytest.warns(DamagedCheckpointWarning, match="other inputs"):
        attempt(runs, store, budget=1e9)


def test_a_checkpoint_is_plain_arrays_and_a_later_format_is_left_alone(store):
    path = stopped(store)
    with np.load(path, allow_pickle=False) as archive:
        assert dict(archive)["format"] == 1
    write_arrays(path, {}, checkpoints.FORMAT + 1)
    with pytest.raises(NewerFormatError):
        attempt([Walk()], store)
    assert path.exists()


def test_a_budget_stops_a_run_in_flight_and_the_same_call_goes_on(store):
    endless = Walk(steps=10**9)
    assert compute_here([endless], store, seconds=0.5) == campaign.Progress(0, 1, paused=1)
    assert (store.checkpoint_folder([endless]) / "loop-0.npz").exists()
    path = stopped(store)
    assert compute_here([Walk()], store) == campaign.Progress(1, 0)
    assert not path.parent.exists()


def test_a_worker_that_cannot_see_the_store_finishes_its_run(tmp_path):
    ((record, _),) = worker.execute([Walk()], {}, "cpu", False, tmp_path / "far" / "away", 0.0)
    assert len(record.measurements["path"]) == 5 and not any(tmp_path.iterdir())


def test_a_number_cannot_be_state(tmp_path):
    keeper = checkpoints.Keeper(tmp_path, "", deadline=0)
    with checkpoints.kept_by(keeper), pytest.raises(TypeError, match="in a dict"):
        list(resumable(2, total=0.0, weights=torch.zeros(1)))


KILLED = """
import os, signal, sys
from pacgibbs import checkpoints
from pacgibbs.campaign import Store
from tests.conftest import compute_here
from tests.campaign.test_checkpoints import LONG

checkpoints.SECONDS_BETWEEN, save, saves = 0, checkpoints._save, []

def counted(path, keeper, done, state):
    print(done, flush=True)
    if len(saves) == int(sys.argv[3]):  # so the step since the last checkpoint is lost
        os.kill(os.getpid(), signal.SIGKILL)
    saves.append(save(path, keeper, done, state))

checkpoints._save = counted
compute_here(LONG[sys.argv[1]], Store(sys.argv[2]), progress=False)
"""


@pytest.mark.slow
@pytest.mark.parametrize("kind", LONG)
def test_a_run_that_is_killed_twice_gives_the_record_of_an_unbroken_one(kind, store, tmp_path):
    runs, unbroken = LONG[kind], Store(tmp_path / "unbroken")
    compute_here(runs, unbroken)
    for saves, first_step, status in ((2, 1, -signal.SIGKILL), (2, 3, -signal.SIGKILL), (-1, 5, 0)):
        command = [sys.executable, "-c", KILLED, kind, store.folder, str(saves)]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        assert (done.returncode, int(done.stdout.split()[0])) == (status, first_step), done.stderr
    for run in runs:
        assert store.read(run).measurements == unbroken.read(run).measurements
        np.testing.assert_equal(store.read_weights(run), unbroken.read_weights(run))


def test_a_checkpoint_of_release_0_3_resumes(store, monkeypatch):
    runs = SCALES["smoke"].convex_runs()[:1]
    ((unbroken, _),) = worker.execute(runs, {}, "cpu")
    store.prepare()
    (folder := store.checkpoint_folder(runs)).mkdir(parents=True)
    shutil.copy(ROOT / "tests" / "stored" / "checkpoint_format_1.npz", folder / "loop-0.npz")
    restore, resumed = checkpoints._restore, []
    monkeypatch.setattr(
        checkpoints, "_restore", lambda *a: resumed.append(restore(*a)) or resumed[-1]
    )
    ((record, _),) = attempt(runs, store, budget=float("inf"))
    assert resumed == [1]
    assert record.measurements["bounds"] == pytest.approx(unbroken.measurements["bounds"], abs=1e-5)
