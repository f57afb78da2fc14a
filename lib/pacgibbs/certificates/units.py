"""The unit in which a layer's weights are measured, so that the data's own unit does not matter.

The first layer that trains gets the inverse of its inputs' size. In a regression the last layer
gets the size of the targets too. Each unit is a power of 2, and is 1 if the size is near 1 already.

A prior that reads no data must pay for that choice. The bounds charge 2√n, where the moment that
Maurer bounds by it is at most 1.6√n once n ≥ 5. That leaves priors of a total weight of 1/4 free.
Each of the two units spends 1/9 on the values other than 1, and (1 + 1/9)² < 1 + 1/4.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pacgibbs.engine.losses import CLASSIFICATION
from pacgibbs.intake.copying import moved, private_copy
from pacgibbs.intake.problem import Problem
from pacgibbs.intake.stand_ins import are_classes
from pacgibbs.support.randomness import seeded, stream

POWERS = 32  # from 2^−32 to 2^32
LEAST_EXAMPLES = 5
_USUAL = (0.35, 3)  # root mean squares that are left alone
_FIT_SUITS = 24  # with large logits the smooth loss is close to the error, and a fit grows slowly
_EXAMPLES = 256


@dataclass(frozen=True)
class Units:
    factors: Tensor | None = None  # for each weight; None if all are 1
    price: float = 0.0  # in nats
    by_name: dict[str, float] | None = None

    def apply(self, weights: Tensor) -> Tensor:
        return weights if self.factors is None else weights * self.factors.to(weights.dtype)

    def remove(self, weights: Tensor) -> Tensor:
        return weights if self.factors is None else weights / self.factors.to(weights.dtype)

    @property
    def settings(self) -> dict[str, object]:
        return {"units": self.by_name, "unit_price": self.price} if self.by_name else {}


@torch.no_grad()
def units_of(problem: Problem) -> Units:
    """From the prior's examples if it has any, which is free, and otherwise from those scored."""
    index, model = problem.readable[:_EXAMPLES], problem.model
    calls = _trained_layers(problem, index)
    if not calls or len(problem.sample) < LEAST_EXAMPLES:
        return Units()
    (first, size), (last, _) = calls[0], calls[-1]
    labels, learned = problem.task.train.labels[index], len(problem.prior_sample)
    classifies = model.losses is CLASSIFICATION or are_classes(labels, problem.fresh.outputs)
    power = -_power(size, _FIT_SUITS if classifies and not learned else 1)
    # Adam trains a classifier well on large inputs, and shrinking them would lose the small
    # columns.
    power = max(power, 0) if learned and classifies else power
    chosen = [([name for name in first if len(model.shapes[name]) > 1], power)]
    if not classifies:
        chosen.append((last, _power(_size(labels))))
    chosen = [(names, power) for names, power in chosen if names and power]
    by_name: dict[str, float] = {}
    for names, power in chosen:
        by_name |= {name: by_name.get(name, 1) * 2.0**power for name in names}
    if not by_name:
        return Units()
    factors = torch.tensor([by_name.get(name, 1.0) for name in model.shapes], dtype=torch.float64)
    factors = factors.repeat_interleave(torch.tensor(model.sizes)).to(model.device)
    # Which layer comes first or last could depend on the examples too.
    each = math.log(9 * 2 * POWERS * len(model.shapes))
    return Units(factors, 0.0 if len(problem.prior_sample) else len(chosen) * each, by_name)


def _trained_layers(problem: Problem, index: Tensor) -> list[tuple[list[str], float]]:
    """In the order in which they run: each one's trainable tensors, and the size of its inputs."""
    module, calls = moved(private_copy(problem.fresh.module), problem.task.device), []
    for prefix, layer in module.named_modules():
        own = (f"{prefix}.{name}".lstrip(".") for name, _ in layer.named_parameters(recurse=False))
        names = [name for name in own if name in problem.model.shapes]

        def note(_: nn.Module, inputs: tuple[object, ...], names: list[str] = names) -> None:
            floats = [x for x in inputs[:1] if isinstance(x, Tensor) and x.is_floating_point()]
            calls.append((names, _size(floats[0].to_dense()) if floats else 1.0))

        if names and not isinstance(layer, torch.jit.ScriptModule):
            layer.register_forward_pre_hook(note)
    with seeded(stream("units")):
        problem.fresh.call(module, max(problem.examples.blocks(index), key=len).inputs)
    return calls


def _size(values: Tensor) -> float:
    return float(values.double().square().nanmean().sqrt())


def _power(size: float, aim: float = 1) -> int:
    if not 0 < size < math.inf or _USUAL[0] <= size <= _USUAL[1]:
        return 0
    return min(max(round(math.log2(size / aim)), -POWERS), POWERS)
