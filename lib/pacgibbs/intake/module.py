"""Any torch module as a `Model`: a function of flat weights. `ways` chooses how it is run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import checkpoint

from pacgibbs.engine.backends import choose_backend
from pacgibbs.engine.losses import CLASSIFICATION, Losses
from pacgibbs.engine.model import Model
from pacgibbs.engine.model.paper import PaperModel
from pacgibbs.intake import frozen
from pacgibbs.intake.calling import Call
from pacgibbs.intake.copying import private_copy, registered, stop_training
from pacgibbs.intake.data import rows
from pacgibbs.intake.data.rows import Inputs
from pacgibbs.intake.fresh import redraw
from pacgibbs.intake.frozen import Remembered
from pacgibbs.intake.heads import Head
from pacgibbs.intake.in_use import Masks, fold, tensors_in_use
from pacgibbs.support.randomness import seeded, stream

# Its name varies with torch's version. If none is found, the gradients differ and copies are used.
_RECOMPUTING = {n: f for n, f in vars(checkpoint).items() if "without_reentrant_generator" in n}
_REUSING = nn.modules.conv._ConvNd | nn.RNNBase | nn.MultiheadAttention


@dataclass(frozen=True)
class Way:
    """How a module is run. By default its parameters are swapped for the length of a call."""

    copies: bool = False  # a new copy for every call
    without_cudnn: bool = False  # whose recurrent layers have no gradient in evaluation mode
    fault: str = ""  # why no gradient can be had
    folds: bool = False  # it uses other weights than its parameters
    masks: Masks = "keep"


class ModuleModel(Model):
    """Its logits are the module's outputs before any `head`."""

    def __init__(
        self,
        module: nn.Module,
        call: Call,
        head: Head = Head(),  # noqa: B008 (it is frozen)
        losses: Losses = CLASSIFICATION,
        way: Way = Way(),
    ) -> None:
        self.module, self.call, self.head, self.losses, self.way = module, call, head, losses, way
        self._trainable = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self.shapes = {name: tuple(p.shape) for name, p in self._trainable.items()}
        self.device = next(iter(self._trainable.values())).device
        names = {id(parameter): name for name, parameter in self._trainable.items()}
        self._places = [
            (part._parameters, key, names[id(parameter)])
            for part in module.modules()
            for key, parameter in part._parameters.items()
            if id(parameter) in names
        ]
        self._fixed = _fixed_entries(module, self._trainable)
        self._first_weights = self.weights()
        self.dtype = self._first_weights.dtype
        self._replay: frozen.Replay | None = None

    @cached_property
    def reuses_weights(self) -> bool:  # type: ignore[override]
        trained = (m for m in self.module.modules() if any(p.requires_grad for p in m.parameters()))
        return any(isinstance(part, _REUSING) for part in trained)

    def on(self, module: nn.Module, way: Way) -> "ModuleModel":
        """The same for a copy of the module."""
        model = type(self)(module, self.call, self.head, self.losses, way)
        model.is_light = self.is_light
        return model

    @property
    def plain(self) -> "ModuleModel":
        return self._folded if self.way.folds else self

    @cached_property
    def _folded(self) -> "ModuleModel":
        learning = {id(each): each for each in self.module.buffers()}  # as batch statistics do
        module = fold(private_copy(self.module, learning), self.way.masks)
        return self.on(module, replace(self.way, folds=False))

    def as_used(self, weights: Tensor) -> Tensor:
        if not self.way.folds:
            return self.in_use(weights)
        found = []
        for row in weights:
            with self._holding(row) as module:
                tensors = tensors_in_use(module, self.way.masks)
            found.append(torch.cat([tensors[name].flatten() for name in self.plain.shapes]))
        return torch.stack(found).to(weights.dtype)

    def trial_weights(self) -> list[Tensor]:
        """Two sets near the module's own."""
        weights = self.weights()
        noise = torch.randn(2, len(weights), generator=stream("trial weights")).to(weights)
        return list(weights + 0.05 * noise)

    @torch.no_grad()
    def load(self, weights: Tensor) -> list[nn.Parameter]:
        """Put them into the module for good. Returns its trainable parameters."""
        return [self._trainable[name].copy_(each) for name, each in self.layers(weights).items()]  # type: ignore[misc]

    def weights(self) -> Tensor:
        """The module's own."""
        flat = torch.cat([parameter.detach().flatten() for parameter in self._trainable.values()])
        return flat.to(torch.promote_types(flat.dtype, torch.float32))

    @property
    def has_fixed_entries(self) -> bool:
        return self._fixed is not None

    def in_use(self, weights: Tensor) -> Tensor:
        if self._fixed is None:
            return weights
        return torch.where(self._fixed, self._first_weights.to(weights.dtype), weights)

    def initial(self, generator: torch.Generator) -> Tensor:
        with seeded(generator):
            return self.redrawn()

    def redrawn(self) -> Tensor:
        """A new initialisation, from the global generators."""
        redraw(self.module, keep_fixed=True)
        return self.weights()

    def inputs(self, x: Any, index: Tensor) -> Any:
        (_, found), *others = rows.pieces(x, index)
        if others:
            raise ValueError("the measure reads h.inputs, but the inputs differ in shape")
        return self.call.prepared(self.module, getattr(found, "inputs", found))

    def outputs(self, weights: Tensor | None, inputs: Inputs, count: int | None = None) -> Tensor:
        """One network's scores [examples, classes] on one batch. None is for its own weights."""
        scores = self._scores_before_head(weights, inputs, count or rows.count_of(inputs))
        if scores.dtype in (torch.float16, torch.bfloat16):  # too coarse to take a loss in
            scores = scores.float()
        if scores.shape[1] == 1 and self.losses is CLASSIFICATION:  # class 1's lead over class 0
            return torch.cat([torch.zeros_like(scores), scores], 1)
        return scores

    def _scores_before_head(self, weights: Tensor | None, inputs: Inputs, count: int) -> Tensor:
        replaying: Any = nullcontext()
        if isinstance(inputs, Remembered):
            replaying = self._replay.playing(inputs.outputs, count) if self._replay else replaying
            inputs = inputs.inputs
        if not all(type(c) is Tensor and not c.is_sparse for c in rows.columns(inputs)):
            inputs = self.call.prepared(self.module, inputs)
        if self.way.fault and weights is not None and torch.is_grad_enabled():
            raise ValueError(self.way.fault)
        holding = nullcontext(self.module) if weights is None else self._holding(weights)
        with holding as module, replaying, _Plainly(self.way.without_cudnn):
            return self.head.scores(lambda: self.call.apply(module, inputs), count)

    def response_to_ones(self, weights: Tensor, x: Any, squares_frozen: bool = False) -> Tensor:
        if not self.head.separable:
            raise ValueError("the model gives probabilities, and their scores cannot be read")
        first = rows.some(x, 1)
        first = self.call.prepared(self.module, getattr(first, "inputs", first))
        ones = rows.mapped(torch.ones_like, first)
        model = self._with_frozen_squared if squares_frozen else self
        return torch.cat([model.outputs(row, rows.copied(ones)).sum(1) for row in weights])

    @cached_property
    def _with_frozen_squared(self) -> "ModuleModel":
        if all(each.requires_grad for each in self.module.parameters()):
            return self
        module = fold(private_copy(self.module), None)
        for each in module.parameters():
            if not each.requires_grad:
                each.square_()
        return self.on(module, self.way)

    @contextmanager
    def training(self, needs_eval: bool) -> Iterator[None]:
        """Dropout acts and batch normalisation learns, except in frozen parts."""
        self.module.train()
        for part in frozen.frozen_parts(self.module):
            part.training = False
        try:
            yield
        finally:
            stop_training(self.module.eval() if needs_eval else self.module)

    def remember(self, x: Any, tick: Callable[[int], Any] = lambda _: None) -> Any:
        """`x`, with the outputs of the frozen parts beside it if that saves work."""
        if self.way.copies:
            return x
        trials = [each.requires_grad_() for each in self.trial_weights()]

        def forward(inputs: Inputs, which: int) -> Tensor:
            return self.outputs(trials[which], rows.copied(inputs))

        found = frozen.remember(self.module, forward, x, tick)
        self._replay, x = found or (None, x)
        return x

    def plain_logits(self, weights: Tensor, x: Any, index: Tensor) -> Tensor:
        if not self.together:
            return torch.stack([self._one(*each, x) for each in zip(weights, index, strict=True)])
        if len(weights) == 1:  # alone, a product adds in another order, and so rounds differently
            return self.plain_logits(
                torch.cat([weights, weights.detach()]), x, index.expand(2, -1)
            )[:1]
        return torch.vmap(self.outputs)(weights, rows.taken(x, index))

    def _one(self, weights: Tensor, index: Tensor, x: Any) -> Tensor:
        places, parts = zip(
            *((p, self.outputs(weights, i)) for p, i in rows.pieces(x, index)), strict=True
        )
        return parts[0] if len(parts) == 1 else torch.cat(parts)[torch.cat(places).argsort()]

    @contextmanager
    def _holding(self, weights: Tensor) -> Iterator[nn.Module]:
        """The module with these weights in the place of its parameters, under all their names."""
        layers = {n: v.to(self._trainable[n].dtype) for n, v in self.layers(weights).items()}
        if self.way.copies:
            kept = {id(each): each for each in registered(self.module).values()}
            kept |= {id(self._trainable[name]): layers[name].clone() for name in layers}
            copied = private_copy(self.module, kept)
            for part, original in zip(copied.modules(), self.module.modules(), strict=True):
                part.training = original.training
                if isinstance(part, torch.jit.ScriptModule):  # which copies itself whole
                    for key, each in original._parameters.items():
                        part._parameters[key] = kept.get(id(each), each)  # type: ignore[assignment]
            yield copied
            return
        try:
            for parameters, key, name in self._places:
                parameters[key] = layers[name]  # type: ignore[assignment]
            yield self.module
        finally:
            for parameters, key, name in self._places:
                parameters[key] = self._trainable[name]


class _Plainly:
    """Switches off activation checkpointing, and cuDNN if asked, for one forward pass.

    Checkpointing changes no value. But it runs a block again in the backward pass, and the module
    has its own weights back by then.
    """

    def __init__(self, without_cudnn: bool) -> None:
        self.switches = without_cudnn and torch.is_grad_enabled() and torch.backends.cudnn.enabled

    def __enter__(self) -> None:
        checkpoint.CheckpointFunction.apply = lambda block, _, *inputs: block(*inputs)
        vars(checkpoint).update(dict.fromkeys(_RECOMPUTING, lambda *_, **__: iter([None])))
        if self.switches:
            torch.backends.cudnn.enabled = False

    def __exit__(self, *_: object) -> None:
        with suppress(AttributeError):  # another thread was first
            del checkpoint.CheckpointFunction.apply
        vars(checkpoint).update(_RECOMPUTING)
        if self.switches:
            torch.backends.cudnn.enabled = True


class FastModuleModel(PaperModel, ModuleModel):
    """A user's `PaperNetwork`, computed by the paper's back end."""

    def __init__(self, module: nn.Module) -> None:
        ModuleModel.__init__(self, module, Call("floats"))
        PaperModel.__init__(self, choose_backend(self.device.type))


def _fixed_entries(module: nn.Module, trainable: dict[str, nn.Parameter]) -> Tensor | None:
    """Among the flat weights: those that their layer never trains, which are padding rows."""
    tables = (m for m in module.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    if not (padded := [each for each in tables if each.padding_idx is not None]):
        return None
    marks = {id(each): torch.zeros_like(each, dtype=torch.bool) for each in trainable.values()}
    padded = [each for each in padded if id(each.weight) in marks]
    for table in padded:
        marks[id(table.weight)][table.padding_idx] = True
    return torch.cat([each.flatten() for each in marks.values()]) if padded else None
