"""Choosing how to run a module: the fastest way that gives plain torch's outputs and gradient."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from pacgibbs import network
from pacgibbs.engine.losses import CLASSIFICATION, Losses
from pacgibbs.intake.calling import SMALL, is_light
from pacgibbs.intake.copying import private_copy
from pacgibbs.intake.data import rows
from pacgibbs.intake.fresh import Fresh
from pacgibbs.intake.heads import Head
from pacgibbs.intake.in_use import MASKS, computes_weights
from pacgibbs.intake.module import FastModuleModel, ModuleModel, Way
from pacgibbs.intake.own_call import same
from pacgibbs.support.randomness import seeded, stream

_NO_GRADIENT = (
    "the model's gradient is not autograd's once other weights are put into it. Look for an "
    "autograd.Function that calls backward() itself, and use plain operations in its place."
)


@dataclass(frozen=True)
class Truth:
    """What plain copies give, with trial weights really in them."""

    draws: list[Tensor]
    outputs: list[Tensor]
    shares: Tensor  # the gradient is that of the last outputs times these, summed
    gradient: list[Tensor] | None  # for each trainable tensor; None if autograd has none

    def has_outputs(self, outputs: Callable[[Tensor], Tensor]) -> bool:
        """With no gradient asked for, some layers take another route. That is tried first."""
        with suppress(Exception), seeded(stream("trial")):
            with torch.no_grad():
                first = outputs(self.draws[0])
            with torch.enable_grad():
                last = outputs(self.draws[1].clone().requires_grad_())
            return self._are_outputs(first, last)
        return False

    def is_met_by(self, outputs: Callable[[Tensor], Tensor]) -> bool:
        """Both the outputs and the gradient."""
        if self.gradient is None:
            return self.has_outputs(outputs)
        with suppress(Exception), seeded(stream("trial")):
            with torch.no_grad():
                first = outputs(self.draws[0])
            with torch.enable_grad():
                last = outputs(weights := self.draws[1].clone().requires_grad_())
                (found,) = torch.autograd.grad(last, weights, self.shares)
            return self._are_outputs(first, last) and _is_close(self.gradient, found)
        return False

    def _are_outputs(self, *found: Tensor) -> bool:
        pairs = zip(self.outputs, found, strict=True)
        precision = max(1e-4, *(4 * torch.finfo(each.dtype).eps for each in self.gradient or found))
        return all(same(expected, own.detach(), precision) for expected, own in pairs)


def truth_of(model: ModuleModel, inputs: Any, count: int) -> Truth | None:
    """None if a plain copy cannot be run. `model` itself is not run."""
    draws, outputs, gradient = model.trial_weights(), [], None
    try:
        with seeded(stream("trial")):
            for weights, graph in zip(draws, (False, True), strict=True):
                plain = model.on(private_copy(model.module), Way(without_cudnn=True))
                parameters = plain.load(weights)
                with torch.set_grad_enabled(graph):
                    outputs.append(plain.outputs(None, rows.copied(inputs), count))
    except Exception:  # the user's code may raise anything
        return None
    shares = torch.randn(outputs[1].shape, generator=stream("shares")).to(outputs[1])
    with suppress(RuntimeError):
        outputs[1].backward(shares, inputs=parameters)
        gradient = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
    return Truth(draws, [each.detach() for each in outputs], shares, gradient)


def _is_close(expected: list[Tensor], found: Tensor) -> bool:
    """Tensor by tensor, so that a small layer's gradient is not lost beside a large one's."""
    precision = max(1e-3, *(20 * torch.finfo(each.dtype).eps for each in expected))
    parts = [each.to_dense().flatten().double().nan_to_num(0, 0, 0) for each in expected]
    owns = found.double().nan_to_num(0, 0, 0).split([len(each) for each in parts])
    sizes = torch.stack([each.norm() for each in parts])
    misses = torch.stack([(each - own).norm() for each, own in zip(parts, owns, strict=True)])
    return bool((misses <= precision * (sizes + 1e-2 * sizes.max())).all())


def way_for(model: ModuleModel, truth: Truth | None, inputs: Any, count: int) -> Way:
    """For one network at a time. Examples go only through copies of the model."""
    if truth is None:
        return Way()

    def run(way: Way) -> Callable[[Tensor], Tensor]:
        trial = model.on(private_copy(model.module), way)
        return lambda weights: trial.outputs(weights, rows.copied(inputs), count)

    switches = (False, True) if model.device.type == "cuda" else (False,)
    ways = [Way(copies, without_cudnn) for copies in (False, True) for without_cudnn in switches]
    way = next((each for each in ways if truth.is_met_by(run(each))), None)
    if way is None:
        copies = not truth.has_outputs(run(Way()))
        way = Way(copies, fault="" if truth.gradient is None else _NO_GRADIENT)
    if not computes_weights(model.module):
        return way
    for masks in MASKS:
        trial = model.on(private_copy(model.module), replace(way, folds=True, masks=masks))

        def folded(weights: Tensor, trial: ModuleModel = trial) -> Tensor:
            return trial.plain.outputs(trial.as_used(weights[None])[0], rows.copied(inputs), count)

        if truth.has_outputs(folded):
            break
    return trial.way


def model_of(fresh: Fresh, x: Any, head: Head, losses: Losses, together: bool) -> ModuleModel:
    """`x` is prepared already. The module that is returned has met no example."""
    inputs = rows.some(x, 4)
    count = rows.count_of(inputs)
    model = ModuleModel(private_copy(fresh.module), fresh.call, head, losses)
    model.is_light = is_light(fresh.module, x)
    truth, index = truth_of(model, inputs, count), torch.arange(count, device=model.device)[None]

    if truth and _suits_kernel(model, x):
        fast = FastModuleModel(model.module)
        if truth.is_met_by(lambda weights: fast.logits(weights[None], inputs, index)[0]):
            return fast
    model.way = way_for(model, truth, inputs, count)
    can_map = sum(model.sizes) <= SMALL and not isinstance(x, rows.Ragged) and not model.way.copies
    if truth and together and can_map and not isinstance(model.module, torch.jit.ScriptModule):
        model.together = _survives_vmap(model, truth, inputs, index)
    return model


def _survives_vmap(model: ModuleModel, truth: Truth, inputs: Any, index: Tensor) -> bool:
    """A layer may keep a tensor from inside vmap, which then spoils whatever comes next."""
    trial = model.on(private_copy(model.module), model.way)
    trial.together = True
    with warnings.catch_warnings(action="error"):  # vmap warns where it falls back on a loop
        agrees = truth.is_met_by(lambda weights: trial.logits(weights[None], inputs, index)[0])
    with suppress(Exception):
        trial.initial(stream("trial"))
        return agrees and isinstance(private_copy(trial.module), nn.Module)
    return False


def _suits_kernel(model: ModuleModel, x: Any) -> bool:
    tensors = (x, *model.module.parameters())
    single = all(isinstance(each, Tensor) and each.dtype == torch.float32 for each in tensors)
    usual = type(model.module) is network.PaperNetwork and model.losses is CLASSIFICATION
    return usual and single and tuple(model.shapes.values()) == network.SHAPES and x.is_contiguous()
