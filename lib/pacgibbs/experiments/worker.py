"""What a worker process does: one family of runs in, one record for each out."""

import hashlib
import os
import platform
import signal
import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch

from pacgibbs import __version__
from pacgibbs.backends import SlowPathWarning, choose_backend
from pacgibbs.data import Data
from pacgibbs.experiments import chains, neural
from pacgibbs.experiments.runs import Run
from pacgibbs.experiments.store import Arrays, Record
from pacgibbs.task import Task, load_task

_PROCEDURES: dict[str, Callable[..., list[chains.Outcome]]] = {
    "chain": chains.run_chains,
    "sgd": chains.run_sgd,
    "zoo": neural.run_zoo,
    "predictor": neural.run_predictor,
}
_loaded: dict[tuple[Data, str], Task] = {}


def execute(
    runs: Sequence[Run], inputs: Mapping[Run, Arrays], device: str
) -> list[tuple[Record, Arrays]]:
    """Compute runs of one family, given the weights of the runs that they need."""
    task = _task(runs[0].data, device)
    began = time.process_time()
    outcomes = _PROCEDURES[runs[0].kind](runs, inputs, task)
    provenance: dict[str, Any] = {
        "pacgibbs": __version__,
        "torch": str(torch.__version__),
        "backend": task.backend.name,
        "processor": processor(task.backend.device),
        "seconds": round((time.process_time() - began) / len(runs), 2),
    }
    return [
        (Record(outcome.measurements, provenance | _fingerprint(run, inputs)), outcome.arrays)
        for run, outcome in zip(runs, outcomes, strict=True)
    ]


def start_worker(parent: int) -> None:
    """Set up a process that serves `parent`, and that ends when `parent` does."""
    torch.set_num_threads(1)  # results depend on the thread count
    torch.set_flush_denormal(True)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to act on
    warnings.simplefilter("ignore", SlowPathWarning)  # the parent has said so once

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@cache
def processor(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"


def _task(data: Data, device: str) -> Task:
    if (data, device) not in _loaded:  # one data set at a time keeps a worker small
        _loaded.clear()
        chains.forget_scores()
        _loaded[data, device] = load_task(data, choose_backend(device))
    return _loaded[data, device]


def _fingerprint(run: Run, inputs: Mapping[Run, Arrays]) -> dict[str, str]:
    """Weights that another processor recomputed differ, and this shows which ones a run read."""
    digest = hashlib.sha256()
    for need in run.needs:
        for name in sorted(inputs[need]):
            digest.update(inputs[need][name].tobytes())
    return {"inputs": digest.hexdigest()[:12]} if run.needs else {}
