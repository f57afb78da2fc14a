"""Replaying a loop's step as a CUDA graph, which takes one launch in place of hundreds.

A graph repeats operations on fixed storage. So a step changes its state in place, and reads
whatever varies from a `Slot`. On a CPU the step is simply called.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

Step = Callable[[], object]
_WARM_UP = 3  # eager steps, in which an optimiser and the libraries make their buffers
_FIRST_CHECKS = 3
SETTLING = _WARM_UP + _FIRST_CHECKS


class EagerWarning(UserWarning):
    """A step could not be replayed as a graph. Its results are unaffected, but it is slower."""


class Slot:
    """A number or a tensor that a step reads. On a GPU it stays in one place."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.value: Any = None

    def put(self, value: Tensor | float | None) -> None:
        if self.device.type != "cuda" or value is None:
            self.value = value
        elif isinstance(value, Tensor):
            self.value = value.clone() if self.value is None else self.value.copy_(value)
        else:
            self.value = torch.empty((), device=self.device) if self.value is None else self.value
            self.value.fill_(value)


class Captured:
    """Calls `step`, or replays it. `state()` lists every tensor that it changes.

    The first replays, and ever fewer later ones, are compared with an eager step. If they differ,
    or the step cannot be captured, it runs eagerly from then on.
    """

    def __init__(
        self, step: Step, state: Callable[[], Iterable[Tensor]], device: torch.device
    ) -> None:
        self.step, self.state, self.eager = step, state, device.type != "cuda"
        self.checks = True  # without them, the choice between the two can no longer change
        self._calls = 0
        self._replay: Step | None = None

    def __call__(self) -> None:
        self._calls += 1
        replays = self._calls - _WARM_UP
        if self.eager or replays < 1:
            self.step()
        elif self._replay and not (
            self.checks and (replays <= _FIRST_CHECKS or replays.bit_count() == 1)
        ):
            self._replay()
        else:
            self._compare()

    def _compare(self) -> None:
        """Whatever comes out, the state ends as the eager step leaves it."""
        state = [each.detach() for each in self.state()]
        before, replayed = [each.clone() for each in state], None

        def restore() -> None:
            for each, old in zip(state, before, strict=True):
                each.copy_(old)

        try:
            if self._replay is None:
                with refusing_waits():  # an error here is far easier to recover from than later
                    self.step()
                self._replay = record(self.step)
                restore()
            self._replay()
            replayed, reason = [each.clone() for each in state], "its replay gave another result"
        except Exception as error:  # the user's code may raise anything
            reason = f"it cannot be captured ({str(error).strip().partition(chr(10))[0]})"
        restore()
        self.step()
        if replayed is None or not all(map(_identical, replayed, state)):
            self.eager, self._replay = True, None
            warnings.warn(
                f"A step runs without a CUDA graph: {reason}.", EagerWarning, stacklevel=1
            )


@contextmanager
def refusing_waits() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    try:
        with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def record(step: Step) -> Step:
    """The step's operations, on the storage that they use now."""
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    if side == torch.cuda.default_stream():  # which cannot be captured
        side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()  # a library may keep a workspace for each stream
        pool = torch.cuda.graph_pool_handle()
        try:
            with torch.cuda.graph(graph, pool, side):
                step()
        except Exception:
            _abandon(graph, pool)
            raise
    torch.cuda.current_stream().wait_stream(side)
    return graph.replay


def _abandon(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    """A failed capture can leave torch's allocator and generators capturing (pytorch#180395)."""
    with suppress(RuntimeError):  # a newer torch has done this itself
        torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
    with suppress(RuntimeError):
        graph.reset()
    # A capture that ends well takes the default generator out of that state.
    with suppress(RuntimeError), torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.zeros(1, device="cuda")


def lane(device: torch.device) -> AbstractContextManager[Any]:
    """A stream of its own. The GPU overlaps the small steps of different lanes.

    Capture a step in the lane that replays it, so that no two lanes share a library's workspace.
    """
    return torch.cuda.stream(torch.cuda.Stream()) if device.type == "cuda" else nullcontext()


def join_lanes(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()


def _identical(one: Tensor, other: Tensor) -> bool:
    return torch.equal(one.nan_to_num(), other.nan_to_num())


def adam(parameters: Iterable[Tensor], lr: float, **options: Any) -> torch.optim.Adam:
    """One whose step can be captured. Change its rate with `set_rate`."""
    listed = list(parameters)
    if listed[0].is_cuda:
        return torch.optim.Adam(
            listed, listed[0].new_full((), lr), fused=True, capturable=True, **options
        )
    return torch.optim.Adam(listed, lr, fused=True, **options)


def set_rate(optimiser: torch.optim.Optimizer, lr: float) -> None:
    group = optimiser.param_groups[0]
    group["lr"] = group["lr"].fill_(lr) if isinstance(group["lr"], Tensor) else lr


def state_of(optimiser: torch.optim.Optimizer) -> list[Tensor]:
    """Its parameters and its moments."""
    moments = (each for own in optimiser.state.values() for each in own.values())
    return [*optimiser.param_groups[0]["params"], *moments]
