"""What a worker does: one family of runs in, one record for each out."""

import hashlib
import platform
import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch

from pacgibbs import __version__, backends
from pacgibbs.backends import Backend, SlowPathWarning, choose_backend, choose_device
from pacgibbs.data import Data
from pacgibbs.experiments import audit, chains, meta, neural
from pacgibbs.experiments.description import Run
from pacgibbs.experiments.runs import ImageRun
from pacgibbs.experiments.store import Arrays, Outcome, Record
from pacgibbs.task import Task, load_task

# An ImageRun's procedure is given its data set as a Task, and the others just the device.
_PROCEDURES: dict[str, Callable[..., list[Outcome]]] = {
    "chain": chains.run_chains,
    "sgd": chains.run_sgd,
    "zoo": neural.run_zoo,
    "predictor": neural.run_predictor,
    "probe": audit.run_probes,
    "certificate": audit.run_certificate,
    "convex": meta.run_convex,
    "meta": meta.run_meta,
}
_loaded: dict[tuple[Data, str], Task] = {}
_alone = threading.Lock()  # a Dask worker may have several threads, and runs share global state


def execute(
    runs: Sequence[Run], inputs: Mapping[Run, Arrays], device: str
) -> list[tuple[Record, Arrays]]:
    """Compute runs of one family, given the weights of the runs that they need."""
    first = runs[0]
    if first.description["method"] != first.method:  # the description was made by the client
        raise RuntimeError(f"this worker's pacgibbs computes {first.kind} runs by another method")
    with _alone:
        prepare_thread()
        chosen = choose_device(device)
        backend = _quiet_backend(device).name if first.images else "torch"
        setting = _task(first.data, device) if isinstance(first, ImageRun) else chosen
        began = time.process_time()
        outcomes = _PROCEDURES[first.kind](runs, inputs, setting)
        seconds = time.process_time() - began
    provenance: dict[str, Any] = {
        "pacgibbs": __version__,
        "torch": str(torch.__version__),
        "backend": backend,
        "processor": processor(chosen),
        "seconds": round(seconds / len(runs), 2),
    }
    return [
        (Record(outcome.measurements, provenance | _fingerprint(run, inputs)), outcome.arrays)
        for run, outcome in zip(runs, outcomes, strict=True)
    ]


def prepare_thread() -> None:
    torch.set_num_threads(1)  # results depend on the thread count
    torch.set_flush_denormal(True)


def largest_batch(device: str) -> int:
    return backends.largest_batch(_quiet_backend(device))


def _quiet_backend(device: str) -> Backend:
    with warnings.catch_warnings():  # the parent has said so once
        warnings.simplefilter("ignore", SlowPathWarning)
        return choose_backend(device)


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
