import contextlib
import gc
import linecache
import os
import pickle
import random
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import settings

from pacgibbs import campaign
from pacgibbs.campaign.executors import Here, Workers
from pacgibbs.campaign.store import Store
from pacgibbs.data import Data
from pacgibbs.engine.backends import choose_backend
from pacgibbs.engine.task import load_task
from pacgibbs.support.randomness import stream
from tests.pretend_driver import driver, emulator, gpu  # noqa: F401 (fixtures)
from tests.pretend_graphs import capture  # noqa: F401
from tools import figures
from tools.notebooks import ROOT, Notebook

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=100, database=None
)
settings.load_profile("seeded")
torch.set_num_threads(1)
gc.set_threshold(50_000)  # imports and plans make many objects that stay alive
os.environ["PACGIBBS_PUBLISHED_ONLY"] = "1"

TINY = Data("mnist", "sample", 200)
_NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=_NO_GPU)]


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def blobs(count, classes, seed=0):
    """Four features, with each class a unit normal around its own axis."""
    y = torch.randint(classes, (count,), generator=stream("labels", seed))
    return torch.randn(count, 4, generator=stream("inputs", seed)) + 3 * torch.eye(4)[y], y


def global_state():
    numpy_state = pickle.dumps(np.random.get_state())  # noqa: NPY002
    return random.getstate(), numpy_state, torch.get_rng_state().tolist(), torch.is_grad_enabled()


@pytest.fixture(scope="session")
def task():
    return load_task(TINY, choose_backend("cpu"))


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "records")


def compute_here(runs, store, **options):
    """A campaign on a thread of this process, which saves starting workers."""
    with ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,)) as executor:
        return campaign.compute(
            runs, store, executor=executor, **{"jobs": 1, "device": "cpu", **options}
        )


@pytest.fixture
def workers_here(monkeypatch):
    """Local workers are this process, which saves starting them."""

    def here(jobs, gpus):
        return contextlib.nullcontext(Workers(Here(), lambda: jobs))

    monkeypatch.setattr("pacgibbs.campaign.scheduling.local_workers", here)


def execute_here(notebook, overrides, copy=None, on_text=lambda cell, namespace: None):
    """What papermill does, without starting a kernel, and without the cells that only teach."""
    import matplotlib.pyplot as plt

    namespace = {"__name__": "__main__"}
    with contextlib.chdir(notebook.path.parent), plt.rc_context():
        for number, cell in enumerate(notebook.content["cells"]):
            tags, source = set(cell["metadata"].get("tags", ())), "".join(cell["source"])
            if cell["cell_type"] == "code" and not tags & {"answer", "lesson"}:
                name = f"<cell {number} of {notebook.path}>"
                linecache.cache[name] = (0, None, source.splitlines(keepends=True), name)
                exec(compile(source, name, "exec"), namespace)
            elif cell["cell_type"] == "markdown":
                on_text(cell, namespace)
            namespace |= overrides if "parameters" in tags else {}
    plt.close("all")


@pytest.fixture
def drawing_here(monkeypatch):
    """The driver's notebooks run in this process. They write their text, and empty pictures."""
    monkeypatch.setattr(Notebook, "execute", execute_here)
    monkeypatch.setattr(
        figures, "side_by_side", lambda _: contextlib.nullcontext(lambda job: job())
    )
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    monkeypatch.setattr("matplotlib.pyplot.show", lambda: None)


def make(target, records, *more, prefix=()):
    command = [*prefix, "make", target, "PROFILE=smoke", "DEVICE=cpu", f"RECORDS={records}", *more]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    # A test run that was started in the background ignores Ctrl-C, and would pass that on.
    hearing = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    return subprocess.Popen(command, cwd=ROOT, start_new_session=True, preexec_fn=hearing, **pipes)


def finish(process):
    output = process.communicate(timeout=600)[0]
    assert process.returncode == 0, output
    return output


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
