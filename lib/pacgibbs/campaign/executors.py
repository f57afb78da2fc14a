"""Where runs are carried out on this machine: a process for each core, or for each GPU."""

import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import loky
from tqdm import tqdm

_ENVIRONMENT = {
    **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
    # Without huge pages, half of a predictor's backward pass goes on faulting in its gradient.
    "THP_MEM_ALLOC_ENABLE": "1",
    # glibc would hand a step's memory back to the system, and fault it in again for the next.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**28),
}


@dataclass(frozen=True)
class Workers:
    executor: Executor
    count: Callable[[], int]  # a cluster's may change at any time


class Here(Executor):
    """Carries a job out at once, in this process."""

    def submit(self, job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        try:
            future.set_result(job(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future


class Pools(Executor):
    """Process pools with different environments. A job goes to the one with the least to do."""

    def __init__(self, environments: Sequence[Mapping[str, str]], each: int) -> None:
        options = {"initializer": _serve, "initargs": (os.getpid(),)}
        self._pools = [
            loky.ProcessPoolExecutor(each, env={**_ENVIRONMENT, **extra}, **options)
            for extra in environments
        ]
        self._jobs: list[list[Future[Any]]] = [[] for _ in environments]

    def submit(self, job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        self._jobs = [[future for future in jobs if not future.done()] for jobs in self._jobs]
        idlest = min(range(len(self._pools)), key=lambda i: len(self._jobs[i]))
        self._jobs[idlest].append(self._pools[idlest].submit(job, *args, **kwargs))
        return self._jobs[idlest][-1]

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        for pool in self._pools:
            pool.shutdown(kill_workers=True)


def gpu_environments(gpus: int, jobs: int) -> list[dict[str, str]]:
    """For each worker, the setting that shows it one GPU. A scheduler's own choice is kept to."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else [str(index) for index in range(gpus)]
    return [{"CUDA_VISIBLE_DEVICES": names[job % gpus].strip()} for job in range(jobs)]


@contextmanager
def local_workers(jobs: int, gpus: int = 0) -> Iterator[Workers]:
    """Single-threaded worker processes, which Ctrl-C stops at once."""
    pools = Pools(gpu_environments(gpus, jobs), 1) if gpus else Pools([{}], jobs)
    with pools, warnings.catch_warnings():
        # loky replaces a worker that has grown, as loading data makes it do. That loses nothing.
        warnings.filterwarnings("ignore", "A worker (was restarted|stopped) while", UserWarning)
        yield Workers(pools, lambda: jobs)


def _serve(parent: int) -> None:
    """Set up a process that ends when `parent` does."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to act on
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a killed worker would leak

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
