"""The frozen parts of a model, such as a pretrained backbone: kept still, and computed once."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.dropout import _DropoutNd
from torch.utils._pytree import tree_flatten, tree_unflatten

from pacgibbs.intake.data import rows
from pacgibbs.intake.data.rows import Inputs
from pacgibbs.intake.own_call import same
from pacgibbs.support.precision import BLOCK

MEMORY = 4 * 2**30  # in bytes. If the outputs need more, they are computed at every step instead.
_TRIAL = 4

# Runs the model on some inputs, at the first or the second of two different sets of weights.
Forward = Callable[[Inputs, int], Tensor]


def frozen_parts(model: nn.Module) -> list[nn.Module]:
    """The modules that have learned something and may learn no more, with all that is in them."""

    def is_frozen(module: nn.Module) -> bool:
        learned = isinstance(module, _NormBase) and bool(module.num_batches_tracked or 0)
        flags = [parameter.requires_grad for parameter in module.parameters()]
        return not any(flags) and (bool(flags) or learned)

    return [part for module in model.modules() if is_frozen(module) for part in module.modules()]


@dataclass(frozen=True)
class _Step:
    """One call of a frozen module whose result depends on the example alone."""

    layout: Any
    leaves: Sequence[Any]  # the result, flattened, for the trial examples


@dataclass(frozen=True)
class Replay:
    modules: Sequence[nn.Module]
    steps: dict[int, _Step]  # by the order of the calls

    @contextmanager
    def playing(self, kept: dict[tuple[int, int], Tensor], size: int) -> Iterator[None]:
        """Answer each call from `kept`. What only feeds another skipped call is not kept."""

        def answer(number: int, compute: Callable[[], Any]) -> Any:
            if (step := self.steps.get(number)) is None:
                return compute()
            leaves = [
                kept[number, i] if (number, i) in kept else _blank(leaf, size)
                for i, leaf in enumerate(step.leaves)
            ]
            return tree_unflatten(leaves, step.layout)

        with _intercepted(self.modules, answer):
            yield


class Remembered(NamedTuple):
    """Inputs, beside what the frozen parts make of them."""

    inputs: Inputs
    outputs: dict[tuple[int, int], Tensor]


def remember(model: nn.Module, forward: Forward, x: Any, tick: Any) -> tuple[Replay, Any] | None:
    """Run the frozen parts on every example. None if there are none, or that cannot be done."""
    if not (frozen := frozen_parts(model)):
        return None
    stateless = (m for m in model.modules() if not [*m.parameters(), *m.buffers()])
    random = _DropoutNd | nn.RReLU
    fixed = [m for m in stateless if not any(isinstance(each, random) for each in m.modules())]
    modules, trial = list({id(m): m for m in (*frozen, *fixed)}.values()), rows.some(x, _TRIAL)
    size = rows.count_of(trial)

    with torch.enable_grad():
        (first, _), (second, expected) = (_recorded(modules, forward, trial, i) for i in range(2))
    steps = {
        number: step
        for number, (step, other) in enumerate(zip(first, second, strict=False))
        if _is_fixed(step, other, size)
    }
    replay = Replay(modules, steps)
    kept = {
        (number, i): leaf
        for number, step in steps.items()
        for i, leaf in enumerate(step.leaves)
        if isinstance(leaf, Tensor)
    }

    @torch.no_grad()
    def suffices(chosen: dict[tuple[int, int], Tensor]) -> bool:
        with suppress(Exception), replay.playing(rows.mapped(Tensor.clone, chosen), size):
            return same(expected, forward(trial, 1), 1e-5)
        return False

    if not kept or not suffices(kept):
        return None
    for key in list(kept):
        others = {other: leaf for other, leaf in kept.items() if other != key}
        kept = others if kept[key].is_floating_point() and suffices(others) else kept
    total = len(x.group) if isinstance(x, rows.Ragged) else rows.count_of(x)
    if sum(leaf.nbytes for leaf in kept.values()) / size * total > MEMORY:
        return None

    @torch.no_grad()
    def extended(group: Inputs) -> Remembered:
        parts = []
        for start in range(0, rows.count_of(group), BLOCK):
            found, scores = _recorded(
                modules,
                forward,
                rows.taken(group, slice(start, start + BLOCK)),
                0,
                {n for n, _ in kept},
            )
            if len(found) != len(first):
                raise LookupError("which parts run depends on the examples")
            parts.append({(number, i): found[number].leaves[i] for number, i in kept})
            tick(len(scores))
        return Remembered(group, rows.joined(parts))

    with suppress(LookupError):
        small = {n: replace(s, leaves=[_blank(v, 1) for v in s.leaves]) for n, s in steps.items()}
        return Replay(modules, small), rows.each_shape(extended, x)
    return None


def _recorded(
    modules: Sequence[nn.Module],
    forward: Forward,
    inputs: Inputs,
    which: int,
    wanted: set[int] | None = None,
) -> tuple[list[_Step], Tensor]:
    steps = []

    def record(number: int, compute: Callable[[], Any]) -> Any:
        result = compute()
        leaves, layout = tree_flatten(result if wanted is None or number in wanted else None)
        steps.append(_Step(layout, [v.clone() if isinstance(v, Tensor) else v for v in leaves]))
        return result

    with _intercepted(modules, record):
        return steps, forward(inputs, which).detach()


def _is_fixed(step: _Step, other: _Step, size: int) -> bool:
    return step.layout == other.layout and all(
        one is None
        or (
            isinstance(one, Tensor)
            and one.shape[:1] == (size,)
            and not one.requires_grad
            and torch.equal(one, two)
        )
        for one, two in zip(step.leaves, other.leaves, strict=True)
    )


def _blank(leaf: Any, size: int) -> Any:
    """Takes no memory, and spoils any result that reads it."""
    if not isinstance(leaf, Tensor):
        return leaf
    value = torch.nan if leaf.is_floating_point() else 0
    return leaf.new_full((), value).expand(size, *leaf.shape[1:])


@contextmanager
def _intercepted(modules: Sequence[nn.Module], handle: Callable[..., Any]) -> Iterator[None]:
    """Number the outermost calls of these modules, and let `handle` answer each."""
    numbers, inside = count(), False

    def call(forward: Callable[..., Any], *args: Any, **options: Any) -> Any:
        nonlocal inside
        compute = partial(forward, *args, **options)
        if inside:
            return compute()
        inside = True
        try:
            return handle(next(numbers), compute)
        finally:
            inside = False

    # A scripted module may have no `forward` at all.
    own = {each: vars(each).get("forward") for each in modules if hasattr(each, "forward")}
    for module in own:
        vars(module)["forward"] = partial(call, module.forward)
    try:
        yield
    finally:
        for module, forward in own.items():
            del vars(module)["forward"]
            vars(module).update({"forward": forward} if forward else {})
