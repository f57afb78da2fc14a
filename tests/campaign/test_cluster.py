"""Campaigns on a real Dask scheduler with worker processes, all on loopback."""

import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import pytest
from torch import nn

from pacgibbs import campaign, data, sweep
from pacgibbs.campaign.store import Store
from pacgibbs.experiments import grids
from pacgibbs.experiments.profiles import SMOKE
from pacgibbs.experiments.small_data_runs import SCALES
from tests.campaign.test_campaign import own_kind
from tests.conftest import TINY, blobs, compute_here, finish, make, wait_until
from tools.notebooks import ROOT

distributed = pytest.importorskip("distributed")
pytestmark = pytest.mark.slow

ONE = replace(SMOKE, data=(TINY,), seeds=range(2), learning_rates=(1e-3,))
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def unused_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"tcp://127.0.0.1:{probe.getsockname()[1]}"


class Cluster:
    def __init__(self, folder):
        self.folder, self.address, self.processes = folder, unused_address(), []
        self.scheduler = self.start("scheduler", "--port", self.address.rpartition(":")[2])
        self.client = distributed.Client(self.address, timeout=60, set_as_default=False)

    def start(self, *arguments):
        home = self.folder / f"process {len(self.processes)}"
        home.mkdir()
        command = [sys.executable, "-m", "dask", *arguments, *LOOPBACK]
        with (home / "log").open("w") as log:
            process = subprocess.Popen(command, cwd=home, stderr=log, start_new_session=True)
        self.processes.append(process)
        return process

    def add_workers(self, count):
        wanted = len(self.client.nthreads()) + count
        for _ in range(count):
            self.start("worker", self.address, "--nthreads", "1", "--no-nanny")
        self.client.wait_for_workers(wanted, timeout=60)

    def compute(self, runs, store, **options):
        return campaign.compute(runs, store, device="cpu", scheduler=self.address, **options)

    def close(self):
        self.client.close()
        for process in self.processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@pytest.fixture
def empty(tmp_path):
    cluster = Cluster(tmp_path)
    yield cluster
    cluster.close()


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    cluster.add_workers(2)
    yield cluster
    cluster.close()


def notebook_measure(source):
    """A function that no worker can import."""
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return namespace["measure"]


def measurements(runs, store):
    return [store.read(run).measurements for run in campaign.with_needs(runs)]


def assert_same_as_local(runs, store):
    local = Store(store.folder.with_name("local"))
    compute_here(runs, local)
    assert measurements(runs, store) == measurements(runs, local)


def test_two_workers_measure_what_a_local_run_does(shared, store):
    own = notebook_measure("rate = 1e-3\ndef measure(h): return h.risk() + rate * h.weights.norm()")
    runs = grids.chains(ONE, "released", (3, 4)) + grids.chains(ONE, "released", (4,), measure=own)
    runs += grids.variants(ONE, "released", grids.predictors(ONE, "released")[0])
    runs += SCALES["smoke"].meta_runs()[:1] + SCALES["smoke"].convex_runs()[:1]
    assert shared.compute(runs, store).left == 0
    assert_same_as_local(runs, store)


def test_a_kind_of_run_from_a_notebook_and_a_sweep_work_on_the_cluster(shared, store):
    run = own_kind()(exponent=3)
    assert shared.compute([run], store).computed == 4 and store.read(run).measurements["value"] == 8
    own = notebook_measure("def measure(h): return h.risk() + 0.01 * h.logits().square().mean()")
    grid = {"measures": [own], "alphas": [100], "seeds": 2, "epochs": 2, "device": "cpu"}
    there, here = (
        sweep(lambda: nn.Linear(4, 3), blobs(99, 3), records=store.folder / name, **grid, **where)
        for name, where in (("there", {"scheduler": shared.address}), ("here", {"jobs": 1}))
    )
    assert there.table.bound.tolist() == here.table.bound.tolist()


def test_a_run_that_raises_is_reported_and_the_others_are_kept(shared, store):
    faulty = notebook_measure("def measure(h): raise ArithmeticError('no luck')")
    bad, good = (
        grids.chains(ONE, "released", (4,), measure=faulty)[0],
        grids.chains(ONE, "released", (2, 3, 4)),
    )
    with pytest.raises(campaign.RunsFailedError, match=r"(?s)1 of 7.*ChainRun.*'measure'.*no luck"):
        shared.compute([bad, *good], store)
    assert campaign.missing([bad, *good], store) == [bad]


def test_make_sends_its_runs_to_the_cluster(shared, tmp_path):
    with distributed.get_task_stream(shared.client) as stream:
        assert "0 are left" in finish(make("figure-2", tmp_path, f"SCHEDULER={shared.address}"))
    assert len({task["worker"] for task in stream.data}) == 2
    assert (tmp_path / "figure_02.csv").exists()


def test_workers_may_join_late_and_die_and_get_their_data_from_the_client(
    empty, store, tmp_path, monkeypatch
):
    # Only this process has these labels, so a worker that read its own files would disagree.
    parts = data.raw("mnist", "sample")
    monkeypatch.setitem(
        data.RECEIVED, ("mnist", "sample"), parts | {"train-labels": 9 - parts["train-labels"]}
    )
    monkeypatch.setattr("pacgibbs.experiments.loaded_task._loaded", {})
    marker = tmp_path / "killed"
    fatal = notebook_measure(f"""
import os, sys
def measure(h):
    if "worker" in sys.argv and not os.path.exists({str(marker)!r}):
        open({str(marker)!r}, "w").close()
        os.kill(os.getpid(), 9)
    return h.risk()
""")
    runs = grids.chains(ONE, "released", (1, 2, 3)) + grids.chains(
        ONE, "released", (4,), measure=fatal
    )
    assert empty.compute(runs, store, seconds=0.1) == campaign.Progress(0, len(runs))
    with ThreadPoolExecutor(1) as background:
        progress = background.submit(empty.compute, runs, store)
        empty.add_workers(2)
        assert progress.result(timeout=200) == campaign.Progress(len(runs), 0)
    assert marker.exists() and len(empty.client.nthreads()) == 1
    assert_same_as_local(runs, store)


def test_a_scheduler_that_dies_is_an_error(empty, store):
    with ThreadPoolExecutor(1) as background:
        progress = background.submit(empty.compute, grids.chains(ONE, "released", (4,)), store)
        wait_until(
            lambda: empty.client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))
        )
        empty.scheduler.kill()
        with pytest.raises(ConnectionError, match="has gone"):
            progress.result(timeout=120)


def test_an_unreachable_scheduler_is_an_error(tmp_path):
    process = make("figure-2", tmp_path, f"SCHEDULER={unused_address()}")
    output = process.communicate(timeout=30)[0]
    assert (
        process.returncode and "no Dask scheduler answers" in output and "Traceback" not in output
    )


SBATCH = """#!/bin/sh
echo "$1" >> {folder}/submitted
cp "$1" {folder}/job$$.sh
setsid timeout 120 bash {folder}/job$$.sh > {folder}/job$$.log 2>&1 &
echo "Submitted batch job $!"
"""


def test_the_slurm_recipe_replaces_a_worker_that_ends(tmp_path, monkeypatch, store):
    pytest.importorskip("dask_jobqueue")
    for name, script in (
        ("sbatch", SBATCH.format(folder=tmp_path)),
        ("scancel", "#!/bin/sh\nkill -9 -$1 || true"),
    ):
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    (recipe,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "cluster.md").read_text(), re.S)
    # On loopback, with one job that lives for seconds, and a campaign that outlives it.
    for change in [
        ('"ib0"', '"lo"'),
        ("=80", "=1"),
        ('"47h"', '"6s"'),
        ('"20m"', '"1s"'),
        ("subprocess.run(", "work(address, "),
    ]:
        assert change[0] in recipe
        recipe = recipe.replace(*change)

    def work(address, command, check):
        assert command[-1] == f"SCHEDULER={address}" and "127.0.0.1" in address
        wait_until(
            lambda: (
                (tmp_path / "submitted").exists()
                and (tmp_path / "submitted").read_text().count("\n") > 1
            )
        )
        with distributed.Client(address, set_as_default=False) as client:
            assert client.submit(abs, -3).result(timeout=60) == 3

    exec(recipe, {"work": work})
