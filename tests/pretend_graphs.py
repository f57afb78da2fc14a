"""CUDA graphs, as far as their rules go: a replay repeats the operations on the same storage.

Python's values are frozen as they were, and a wait for the host is refused.
"""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pacgibbs.engine import graphs


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **(options or {}))
        if operation.namespace != "profiler" and not operation.is_view:
            self.operations.append((operation, arguments, options or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        with torch._C.DisableTorchFunction():
            for operation, arguments, options, result in self.operations:
                new = operation(*arguments, **options)
                for old, value in zip(tree_leaves(result), tree_leaves(new), strict=True):
                    if isinstance(old, torch.Tensor) and old is not value:
                        old.data.copy_(value)


@pytest.fixture
def capture(gpu, monkeypatch):
    """Counts the replays."""
    counts = SimpleNamespace(replays=0)

    @contextlib.contextmanager
    def refusing_waits():
        before = gpu.waits.copy()
        yield
        if waits := gpu.waits - before:
            raise RuntimeError(f"called a synchronizing CUDA operation: {list(waits)}")

    def record(step):
        with refusing_waits(), Recorder() as recorder:
            step()

        def replay():
            counts.replays += 1
            recorder.replay()

        return replay

    monkeypatch.setattr(graphs, "refusing_waits", refusing_waits)
    monkeypatch.setattr(graphs, "record", record)
    return counts
