"""What a worker does: one family of runs in, one record for each out."""

import hashlib
import json
import math
import platform
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch

from pacgibbs.campaign.run import Arrays, Run
from pacgibbs.campaign.store import Record
from pacgibbs.checkpoints import Keeper, kept_by
from pacgibbs.engine.devices import choose_device
from pacgibbs.intake.digest import digest
from pacgibbs.intake.usercode import imported_inside, is_users
from pacgibbs.support.precision import exact_float32
from pacgibbs.support.version import VERSION

_alone = threading.Lock()  # a Dask worker may have several threads, and runs share global state


def execute(
    runs: Sequence[Run],
    inputs: Mapping[Run, Arrays],
    device: str,
    every_array: bool = False,
    checkpoints: Path | None = None,
    budget: float = math.inf,
) -> list[tuple[Record, Arrays]]:
    """Compute runs of one family, given the arrays of the runs that they need.

    Their loops save to the folder `checkpoints`, and stop there after `budget` seconds. A cluster's
    worker that cannot see the store saves nothing, and so never stops early.
    """
    first, deadline = runs[0], time.monotonic() + budget
    if first.description["method"] != first.method:  # the description was made by the client
        raise RuntimeError(f"this worker's pacgibbs computes {first.kind} runs by another method")
    chosen, read = choose_device(device), _fingerprints(runs, inputs)
    with _alone, worker_arithmetic(), exact_float32():
        origin = json.dumps([chosen.type, read, *_users_code(type(first))])
        keeper = Keeper(checkpoints or Path(), origin, deadline)
        with kept_by(keeper if checkpoints and checkpoints.parent.is_dir() else None):
            outcomes = first.execute(runs, inputs, chosen)
        seconds = keeper.seconds()
    provenance: dict[str, Any] = {
        "pacgibbs": VERSION,
        "torch": str(torch.__version__),
        "backend": first.backend(chosen),
        "processor": processor(chosen),
        "seconds": round(seconds / len(runs), 2),
        "exact": first.is_exact(chosen),
    }
    return [
        (
            Record(_plain(outcome.measurements), provenance | fingerprint),
            outcome.arrays if run.keeps_arrays or every_array else {},
        )
        for run, outcome, fingerprint in zip(runs, outcomes, read, strict=True)
    ]


def _users_code(kind: type[Run]) -> list[str]:
    """A key leaves the code out, but a checkpoint must not outlive an edit of it.

    The library's own kinds have their `method` for that.
    """
    if not is_users(kind):
        return []
    own = [each for each in kind.__mro__ if is_users(each)]
    members = {name: each for base in reversed(own) for name, each in vars(base).items()}
    written = [
        getattr(each, "__func__", getattr(each, "fget", each))
        for name, each in sorted(members.items())
        if not name.startswith("__")
    ]
    return [digest((written, [imported_inside(each) for each in written]))]


def _plain(measurements: Mapping[str, Any]) -> dict[str, Any]:
    """As JSON will give them back. What it cannot hold fails this run, and not the campaign."""
    return json.loads(json.dumps(measurements, allow_nan=False, default=lambda v: v.tolist()))


@contextmanager
def worker_arithmetic() -> Iterator[None]:
    """One thread, on which results depend, and no subnormal numbers, which are slow.

    Both are put back, since a Dask thread or a caller's own goes on to run other code.
    """
    threads, flushing = torch.get_num_threads(), sys.float_info.min / 2 == 0
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(flushing)
        torch.set_num_threads(threads)


def prepare(kinds: Iterable[type[Run]], device: str) -> str:
    chosen = choose_device(device)
    for kind in kinds:
        kind.prepare(chosen)
    return chosen.type


def rooms(kinds: Sequence[type[Run]], device: str) -> list[int]:
    return [kind.room(choose_device(device)) for kind in kinds]


@cache
def processor(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"


def _fingerprints(runs: Sequence[Run], inputs: Mapping[Run, Arrays]) -> list[dict[str, str]]:
    """Weights that another processor recomputed differ, and this shows which ones a run read."""

    @cache  # many predictors read one zoo
    def of(needs: tuple[Run, ...]) -> dict[str, str]:
        hasher = hashlib.sha256()
        for need in needs:
            for name in sorted(inputs[need]):
                hasher.update(inputs[need][name].tobytes())
        return {"inputs": hasher.hexdigest()[:12]} if needs else {}

    return [of(tuple(run.needs)) for run in runs]
