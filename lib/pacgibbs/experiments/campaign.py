"""Computing the runs that a store lacks, in parallel, keeping each one as it finishes."""

import math
import os
import time
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass

import loky
from tqdm import tqdm

from pacgibbs.data import DATASETS, load
from pacgibbs.experiments.runs import ChainRun, Run
from pacgibbs.experiments.store import Arrays, Record, Store

Group = tuple[Run, ...]


class RunsFailedError(RuntimeError):
    """Some runs raised. All the others were finished and kept."""


@dataclass(frozen=True)
class Progress:
    computed: int
    left: int


def with_needs(runs: Iterable[Run]) -> list[Run]:
    """The runs and everything that they rest on, each once, needed runs first."""
    found: dict[str, Run] = {}

    def visit(run: Run) -> None:
        if run.key not in found:
            for need in run.needs:
                visit(need)
            found[run.key] = run

    for run in runs:
        visit(run)
    return list(found.values())


def missing(runs: Iterable[Run], store: Store) -> list[Run]:
    """The runs with no record, and the finished ones whose lost weights they need."""
    planned = with_needs(runs)
    needed: set[str] = set()
    left = []
    for run in reversed(planned):
        if not store.read(run) or (run.key in needed and store.read_weights(run) is None):
            left.append(run)
            needed.update(need.key for need in run.needs)
    return left[::-1]


def compute(
    runs: Iterable[Run],
    store: Store,
    *,
    device: str = "auto",
    jobs: int = 0,
    seconds: float = math.inf,
    executor: Executor | None = None,
) -> Progress:
    """Compute what is missing. After `seconds`, runs in flight finish and no more start.

    `jobs` counts the workers; 0 means one for each core, or one for a GPU.
    """
    deadline = time.monotonic() + seconds
    # One data set at a time within a turn, so that its zoo is used before the next is begun.
    todo = missing(sorted(runs, key=lambda run: (run.turn, DATASETS.index(run.data.name))), store)
    if not todo or seconds <= 0:
        return Progress(0, len(todo))
    from pacgibbs.backends import choose_backend  # planning must not wait for torch

    # Build the kernel and fetch the data here, once, so that a fault shows before any work.
    backend = choose_backend(device)
    for data in dict.fromkeys(run.data for run in todo):
        load(data)
    on_gpu = backend.device.type == "cuda"
    jobs = jobs or (1 if on_gpu else loky.cpu_count())
    groups = _groups(todo, jobs, 64 if on_gpu else 5 if backend.name == "kernel" else 8)
    if executor:
        return _drive(groups, store, executor, backend.device.type, jobs, deadline)
    with local_workers(min(jobs, len(groups))) as pool:
        return _drive(groups, store, pool, backend.device.type, jobs, deadline)


@contextmanager
def local_workers(jobs: int) -> Iterator[Executor]:
    """Single-threaded worker processes, which Ctrl-C stops at once."""
    from pacgibbs.experiments.worker import start_worker

    threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    # Without huge pages, half of a predictor's backward pass goes on faulting in its gradient.
    environment = threads | {"THP_MEM_ALLOC_ENABLE": "1"}
    pool = loky.ProcessPoolExecutor(
        jobs, initializer=start_worker, initargs=(os.getpid(),), env=environment
    )
    try:
        yield pool
    finally:
        pool.shutdown(kill_workers=True)


def _groups(todo: Sequence[Run], jobs: int, largest: int) -> list[Group]:
    """Batches of one family each, in the order in which to start them."""
    families: dict[Hashable, list[Run]] = defaultdict(list)
    for run in todo:
        families[run.family].append(run)
    groups = []
    for family in families.values():
        shares_predictor = isinstance(family[0], ChainRun) and family[0].predictor
        limit = max(largest, 16) if shares_predictor else min(largest, math.ceil(len(todo) / jobs))
        size = math.ceil(len(family) / math.ceil(len(family) / limit))
        groups += [tuple(family[first : first + size]) for first in range(0, len(family), size)]
    position = {run.key: place for place, run in enumerate(todo)}
    return sorted(groups, key=lambda group: position[group[0].key])


def _drive(
    queue: list[Group], store: Store, executor: Executor, device: str, jobs: int, deadline: float
) -> Progress:
    from pacgibbs.experiments.worker import execute

    unfinished = {run.key for group in queue for run in group}
    total = len(unfinished)
    flying: dict[Future[list[tuple[Record, Arrays]]], Group] = {}
    failures: list[str] = []
    # The bar counts cost and not runs, so that its estimate allows for runs of unequal length.
    bar = tqdm(
        total=sum(math.ceil(run.cost) for group in queue for run in group),
        desc=f"0/{total} runs",
        bar_format="{desc} {percentage:3.0f}%|{bar}| {elapsed} spent, about {remaining} left",
        smoothing=0,
    )
    with bar:
        while True:
            while len(flying) < jobs and time.monotonic() < deadline:
                group = _take_ready(queue, unfinished)
                if group is None:
                    break
                flying[executor.submit(execute, group, _inputs(group, store), device)] = group
            if not flying:
                break
            for future in wait(flying, return_when=FIRST_COMPLETED).done:
                group, error = flying.pop(future), future.exception()
                if isinstance(error, BrokenExecutor):
                    raise RunsFailedError(
                        "A worker died, perhaps for lack of memory. Finished runs are kept: "
                        "run again, with fewer JOBS if it recurs."
                    ) from error
                if error and len(group) > 1:  # find out which of them is at fault
                    queue[:0] = [(run,) for run in group]
                elif error:
                    failures.append(f"{group[0]}\n  {type(error).__name__}: {error}")
                else:
                    _keep(group, future.result(), store)
                    unfinished -= {run.key for run in group}
                    bar.set_description_str(
                        f"{total - len(unfinished)}/{total} runs", refresh=False
                    )
                    bar.update(sum(math.ceil(run.cost) for run in group))
    if failures:
        raise RunsFailedError("\n".join([f"{len(failures)} of {total} runs failed:", *failures]))
    return Progress(total - len(unfinished), len(unfinished))


def _take_ready(queue: list[Group], unfinished: set[str]) -> Group | None:
    for position, group in enumerate(queue):
        if not any(need.key in unfinished for run in group for need in run.needs):
            return queue.pop(position)
    return None


def _inputs(group: Group, store: Store) -> dict[Run, Arrays]:
    inputs = {}
    for need in dict.fromkeys(need for run in group for need in run.needs):
        arrays = store.read_weights(need)
        if arrays is None:
            raise RunsFailedError(f"{store.weights_path(need)} has gone. Run again to restore it.")
        inputs[need] = arrays
    return inputs


def _keep(group: Group, results: Sequence[tuple[Record, Arrays]], store: Store) -> None:
    for run, (record, arrays) in zip(group, results, strict=True):
        if arrays:
            store.write_weights(run, arrays)
        if not store.read(run):  # a run repeated for its weights must not change a figure
            store.write(run, record)
