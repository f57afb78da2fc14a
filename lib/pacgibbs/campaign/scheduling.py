"""Computing the runs that a store lacks, in parallel, keeping each one as it finishes."""

import math
import shutil
import sys
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set
from concurrent.futures import (
    FIRST_COMPLETED,
    BrokenExecutor,
    CancelledError,
    Executor,
    Future,
    wait,
)
from contextlib import ExitStack
from dataclasses import dataclass, replace

import loky
from tqdm import tqdm

from pacgibbs.campaign.executors import Workers, local_workers
from pacgibbs.campaign.planning import Group, missing, planned_groups, rough_seconds
from pacgibbs.campaign.run import Arrays, Run
from pacgibbs.campaign.store import Record, Store
from pacgibbs.support.files import OutOfTimeError
from pacgibbs.support.progress import LONG_SECONDS, duration

_POLL_SECONDS = 2  # how soon a worker that joins a cluster is given work
_Results = Future[list[tuple[Record, Arrays]]]


class RunsFailedError(RuntimeError):
    """Some runs raised. All the others were finished and kept."""

    errors: Sequence[BaseException] = ()


@dataclass(frozen=True)
class Progress:
    computed: int
    left: int
    paused: int = 0  # of those left, how many stopped at a checkpoint


@dataclass(frozen=True)
class _Lane:
    """Workers, and the runs that they get for each device."""

    workers: Workers
    runs: Mapping[str, Sequence[Run]]
    on_gpu: bool = False


@dataclass(frozen=True)
class _Job:
    group: Group
    device: str
    workers: Workers


def compute(
    runs: Iterable[Run],
    store: Store,
    *,
    device: str = "auto",
    jobs: int = 0,
    seconds: float = math.inf,
    scheduler: str = "",
    executor: Executor | None = None,
    with_arrays: Iterable[Run] = (),
    progress: bool = True,
    first: Iterable[Run] = (),
    on_progress: Callable[[Set[str]], None] = lambda _: None,
) -> Progress:
    """Compute what is missing. After `seconds` no run starts, and long ones stop at a checkpoint.

    `jobs` counts the local workers; 0 means one for each core, or one for each GPU. With a
    `scheduler`, the workers are that Dask cluster's instead. Runs in `with_arrays` are repeated if
    their arrays have been lost. Runs in `first` lead their turn. `on_progress` is told the keys of
    the runs that are left, whenever some have finished.
    """
    deadline = time.monotonic() + seconds
    leading = {run.key for run in first}
    ordered = sorted(runs, key=lambda run: _place(run, run.key in leading))
    todo = missing(ordered, store, with_arrays)
    if not todo or seconds <= 0:
        return Progress(0, len(todo))
    store.prepare()
    with ExitStack() as stack:
        lanes, queue, estimates = _lanes(stack, todo, device, jobs, scheduler, executor), [], []
        for lane in lanes:
            if (planned := _planned(lane, scheduler, deadline)) is None:
                return Progress(0, len(todo))
            queue += planned
            groups = [job.group for job in planned]
            estimates.append(rough_seconds(groups, lane.workers.count(), lane.on_gpu))
        if progress and max(estimates) > LONG_SECONDS:
            _say_price(len(todo), max(estimates), seconds)
        position = {run.key: place for place, run in enumerate(todo)}
        queue.sort(key=lambda job: position[job.group[0].key])
        campaign = _Campaign(queue, store, deadline, progress)
        return _drive(campaign, [lane.workers for lane in lanes], on_progress)


def _place(run: Run, leads: bool) -> tuple[int, bool, list[str]]:
    """Within a turn, one data set at a time, so that its zoo is used before the next is begun."""
    return run.turn, not leads, [each.name for each in run.resources]


def _planned(lane: _Lane, scheduler: str, deadline: float) -> list[_Job] | None:
    """Its runs, in batches that a worker has room for. None if no worker came in time."""
    from pacgibbs.campaign import worker  # planning must not wait for torch

    workers, jobs = lane.workers, []
    if not workers.count():
        print(f"Waiting for a worker to join {scheduler} ...", file=sys.stderr, flush=True)
    for device, runs in lane.runs.items():
        kinds = list({type(run): None for run in runs})
        asked = workers.executor.submit(worker.rooms, kinds, device)
        while not wait([asked], _POLL_SECONDS).done:
            if not workers.count() and time.monotonic() > deadline:
                return None
        if asked.cancelled():
            raise ConnectionError(f"the Dask scheduler at {scheduler} has gone")
        rooms = dict(zip(kinds, asked.result(), strict=True))
        groups = planned_groups(runs, max(workers.count(), 1), rooms)
        jobs += [_Job(group, device, workers) for group in groups]
    return jobs


def _lanes(
    stack: ExitStack,
    todo: Sequence[Run],
    device: str,
    jobs: int,
    scheduler: str,
    executor: Executor | None,
) -> list[_Lane]:
    """Under "auto", narrow runs stay on the cores, which work beside the GPUs."""
    wanted = ["cpu" if device == "auto" and not run.suits_gpu else device for run in todo]
    resources = {each.name: each for run in todo for each in run.resources}.values()
    if scheduler:
        from pacgibbs.campaign.cluster import cluster_workers

        return [
            _Lane(
                stack.enter_context(cluster_workers(scheduler, resources)),
                _by_device(todo, wanted),
                device == "cuda",
            )
        ]
    import torch

    # What can fail for every run is done once, so that the fault shows before any work.
    chosen = {}
    for where in set(wanted):
        kinds = {type(run) for run, own in zip(todo, wanted, strict=True) if own == where}
        chosen[where] = _prepared(where, kinds, here=executor is not None)
    runs = _by_device(todo, [chosen[where] for where in wanted])
    for resource in resources:
        resource.fetch()
    gpus = torch.cuda.device_count() if "cuda" in runs else 0
    if executor:
        count = min(jobs or gpus or loky.cpu_count(), len(todo))
        return [_Lane(Workers(executor, lambda: count), runs, "cuda" in runs)]
    lanes = []
    for where, own in runs.items():
        if where == "cuda":
            count = jobs if jobs and len(runs) == 1 else gpus
        else:
            count = jobs or max(loky.cpu_count() - gpus, 1)
        workers = local_workers(min(count, len(own)), gpus if where == "cuda" else 0)
        lanes.append(_Lane(stack.enter_context(workers), {where: own}, where == "cuda"))
    return lanes


def _prepared(device: str, kinds: Collection[type[Run]], here: bool) -> str:
    """The kind of device that `device` stands for, with the kinds' kernels built.

    A GPU is tried in a process that then ends, since some admit only one process at a time.
    """
    import torch

    from pacgibbs.campaign import worker

    if here or device == "cpu" or not torch.cuda.device_count():
        return worker.prepare(kinds, device)
    with local_workers(1, 1) as trial:
        return trial.executor.submit(worker.prepare, kinds, device).result()


def _by_device(runs: Sequence[Run], devices: Sequence[str]) -> dict[str, list[Run]]:
    found: dict[str, list[Run]] = {}
    for run, device in zip(runs, devices, strict=True):
        found.setdefault(device, []).append(run)
    return found


def _say_price(count: int, estimate: float, budget: float) -> None:
    stop = "A budget can stop it sooner" if budget > estimate else "The budget will stop it sooner"
    message = f"{count:,} runs are left: about {duration(estimate)}, by a rough estimate."
    print(f"{message} {stop}, and the same call resumes.", file=sys.stderr, flush=True)


def _drive(
    campaign: "_Campaign", pools: Sequence[Workers], on_progress: Callable[[Set[str]], None]
) -> Progress:
    with campaign.bar:
        while True:
            in_time, counts = time.monotonic() < campaign.deadline, [pool.count() for pool in pools]
            for pool, count in zip(pools, counts, strict=True) if in_time else ():
                # One job waits even in an empty cluster: that tells an adaptive one to grow.
                campaign.fill(pool, max(count, 1))
            if not campaign.flying or not (any(counts) or in_time):
                return campaign.result()
            done = wait(campaign.flying, _POLL_SECONDS, FIRST_COMPLETED).done
            # Results first: they are kept even if a failure beside them ends the campaign.
            for future in sorted(done, key=lambda each: _error(each) is not None):
                campaign.land(future)
                on_progress(campaign.unfinished)


class _Campaign:
    """The jobs that wait, those in flight, and what became of the rest."""

    def __init__(self, queue: list[_Job], store: Store, deadline: float, progress: bool) -> None:
        self.queue, self.store, self.deadline = queue, store, deadline
        self.unfinished = {run.key for job in queue for run in job.group}
        self.total, self.paused = len(self.unfinished), 0
        self.flying: dict[_Results, _Job] = {}
        self.failures: dict[Run, BaseException] = {}
        # The bar counts cost and not runs, so that its estimate allows for runs of unequal length.
        self.bar = tqdm(
            total=sum(math.ceil(run.cost) for job in queue for run in job.group),
            desc=f"0/{self.total} runs",
            bar_format="{desc} {percentage:3.0f}%|{bar}| {elapsed} spent, about {remaining} left",
            smoothing=0,
            **({} if progress else {"disable": True}),
        )

    def fill(self, pool: Workers, places: int) -> None:
        from pacgibbs.campaign.worker import execute

        for _ in range(places - sum(job.workers is pool for job in self.flying.values())):
            if (job := _take_ready(self.queue, pool, self.unfinished)) is None:
                return
            runs, left = job.group, self.deadline - time.monotonic()
            inputs, folder = _inputs(runs, self.store), self.store.checkpoint_folder(runs)
            future = pool.executor.submit(execute, runs, inputs, job.device, False, folder, left)
            self.flying[future] = job

    def land(self, future: _Results) -> None:
        job, error = self.flying.pop(future), _error(future)
        group = job.group
        if isinstance(error, BrokenExecutor):
            raise RunsFailedError(
                "A worker died, perhaps for lack of memory. Finished runs are kept: "
                "run again, with fewer JOBS if it recurs."
            ) from error
        if isinstance(error, OutOfTimeError):
            self.paused += len(group)
        elif error and len(group) > 1:  # halving finds a faulty run, or a batch that fits
            halves = group[: len(group) // 2], group[len(group) // 2 :]
            self.queue[:0] = [replace(job, group=half) for half in halves]
        elif error:
            self.failures[group[0]] = error
        else:
            _keep(group, future.result(), self.store)
            self.unfinished -= {run.key for run in group}
            finished = self.total - len(self.unfinished)
            self.bar.set_description_str(f"{finished}/{self.total} runs", refresh=False)
            self.bar.update(sum(math.ceil(run.cost) for run in group))

    def result(self) -> Progress:
        if not self.failures:
            return Progress(self.total - len(self.unfinished), len(self.unfinished), self.paused)
        lines = (f"{run}\n  {type(why).__name__}: {why}" for run, why in self.failures.items())
        heading = f"{len(self.failures)} of {self.total} runs failed:"
        failure = RunsFailedError("\n".join([heading, *lines]))
        failure.errors = list(self.failures.values())
        raise failure


def _error(future: _Results) -> BaseException | None:
    return CancelledError("the cluster cancelled it") if future.cancelled() else future.exception()


def _take_ready(queue: list[_Job], pool: Workers, unfinished: set[str]) -> _Job | None:
    for position, job in enumerate(queue):
        needs = (need for run in job.group for need in run.needs)
        if job.workers is pool and not any(need.key in unfinished for need in needs):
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
    shutil.rmtree(store.checkpoint_folder(group), ignore_errors=True)
