"""Carrying out runs on a Dask cluster. Its workers need pacgibbs, but no shared folder.

This module does not import torch, since the scheduler imports it too.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from functools import partial
from typing import Any

from pacgibbs.campaign.executors import Workers
from pacgibbs.campaign.run import Resource
from pacgibbs.support.version import VERSION

try:
    import cloudpickle
    import distributed
except ImportError as error:
    raise ImportError('a scheduler needs Dask: pip install ".[cluster]" in the clone') from error

CONNECT_SECONDS = 10


class Send(distributed.WorkerPlugin):
    """The scheduler keeps this, and gives it once to every worker, however late it joins."""

    idempotent = True

    def __init__(self, resource: Resource) -> None:
        self.name = f"pacgibbs-{resource.name}"
        self.sealed = cloudpickle.dumps((resource, resource.fetch()))

    def setup(self, worker: Any) -> None:
        resource, content = cloudpickle.loads(self.sealed)
        resource.receive(content)


class _Sealed(Executor):
    """Sends each job as bytes, so that Dask neither looks inside it nor unpickles it on the way."""

    def __init__(self, client: distributed.Client) -> None:
        self._executor = client.get_executor(pure=False)

    def submit(self, job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        sealed = cloudpickle.dumps(partial(job, *args, **kwargs))
        with warnings.catch_warnings():  # a zoo is large, and has to travel somehow
            warnings.filterwarnings("ignore", "Sending large graph")
            return self._executor.submit(_open_and_run, sealed, VERSION)


def _open_and_run(sealed: bytes, version: str) -> Any:
    if version != VERSION:
        raise RuntimeError(f"this worker has pacgibbs {VERSION}, and the client {version}")
    return cloudpickle.loads(sealed)()


@contextmanager
def cluster_workers(address: str, resources: Iterable[Resource]) -> Iterator[Workers]:
    plugins = [Send(resource) for resource in resources]
    try:
        client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ConnectionError(
            f"no Dask scheduler answers at {address} ({error}). Start one with `dask scheduler`, "
            "or leave SCHEDULER out to use this machine."
        ) from error

    def count() -> int:
        try:
            if client.status == "running":
                return len(client.nthreads())
        except OSError:
            pass
        raise ConnectionError(f"the scheduler at {address} has gone. Finished runs are kept.")

    try:
        for plugin in plugins:
            client.register_plugin(plugin)
        yield Workers(_Sealed(client), count)
    finally:
        client.close()  # which cancels whatever is still queued
