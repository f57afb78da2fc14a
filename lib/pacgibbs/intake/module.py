"""Any torch module as a `Model`, by the fastest way that gives the module's own results."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from pacgibbs import network
from pacgibbs.engine.backends import choose_backend
from pacgibbs.engine.losses import CLASSIFICATION, Losses
from pacgibbs.engine.model import Model
from pacgibbs.engine.model.paper import PaperModel
from pacgibbs.intake import frozen, rows
from pacgibbs.intake.calling import Call
from pacgibbs.intake.copying import private_copy, registered, stop_training
from pacgibbs.intake.fresh import Fresh, redraw
from pacgibbs.intake.frozen import Remembered
from pacgibbs.intake.heads import Head
from pacgibbs.intake.own_call import same
from pacgibbs.intake.rows import Inputs
from pacgibbs.support.randomness import seeded, stream

_SMALL = 100_000  # weights. A larger model gains nothing from running beside others.
_LIGHT = nn.Linear, nn.BatchNorm1d, nn.LayerNorm
_REUSING = nn.modules.conv._ConvNd | nn.RNNBase | nn.MultiheadAttention


class ModuleModel(Model):
    """Its logits are the module's outputs before any `head`."""

    def __init__(
        self,
        module: nn.Module,
        call: Call,
        head: Head = Head(),  # noqa: B008 (it is frozen)
        losses: Losses = CLASSIFICATION,
    ) -> None:
        self.module, self.call, self.head, self.losses = module, call, head, losses
        self._trainable = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self.shapes = {name: tuple(p.shape) for name, p in self._trainable.items()}
        self.device = next(iter(self._trainable.values())).device
        self.dtype = self.weights().dtype
        trained = (m for m in module.modules() if any(p.requires_grad for p in m.parameters()))
        self.reuses_weights = any(isinstance(part, _REUSING) for part in trained)
        names = {id(parameter): name for name, parameter in self._trainable.items()}
        self._places = [
            (part._parameters, key, names[id(parameter)])
            for part in module.modules()
            for key, parameter in part._parameters.items()
            if id(parameter) in names
        ]
        self._fixed = _fixed_entries(module, self._trainable)
        self._fixed_values = self.weights()
        self.copies = False  # a new copy for every call, where swapping parameters is not enough
        self._replay: frozen.Replay | None = None

    def weights(self) -> Tensor:
        """The module's own."""
        flat = torch.cat([parameter.detach().flatten() for parameter in self._trainable.values()])
        return flat.to(torch.promote_types(flat.dtype, torch.float32))

    def in_use(self, weights: Tensor) -> Tensor:
        if self._fixed is None:
            return weights
        return torch.where(self._fixed, self._fixed_values.to(weights.dtype), weights)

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

    def outputs(self, weights: Tensor, inputs: Inputs) -> Tensor:
        """One network's scores [examples, classes] on one batch."""
        scores = self._scores_before_head(weights, inputs)
        if scores.shape[1] == 1 and self.losses is CLASSIFICATION:  # class 1's lead over class 0
            return torch.cat([torch.zeros_like(scores), scores], 1)
        return scores

    def _scores_before_head(self, weights: Tensor, inputs: Inputs) -> Tensor:
        count, replaying = rows.count_of(inputs), nullcontext()
        if isinstance(inputs, Remembered):
            assert self._replay
            inputs, replaying = inputs.inputs, self._replay.playing(inputs.outputs, count)  # type: ignore[assignment]
        if not all(type(c) is Tensor and not c.is_sparse for c in rows.columns(inputs)):
            inputs = self.call.prepared(self.module, inputs)
        with self._holding(weights) as module, replaying:
            return self.head.scores(lambda: self.call.apply(module, inputs), count)

    def response_to_ones(self, weights: Tensor, x: Any) -> Tensor:
        if not self.head.separable:
            raise ValueError("the model gives probabilities, and their scores cannot be read")
        first = rows.some(x, 1)
        first = self.call.prepared(self.module, getattr(first, "inputs", first))
        ones = rows.mapped(torch.ones_like, first)
        return torch.cat([self.outputs(row, ones).sum(1) for row in weights])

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
        if self.copies:
            return x
        trials = [each.requires_grad_() for each in _two_draws(self)]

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
        if self.copies:
            kept = {id(each): each for each in registered(self.module).values()}
            copied = private_copy(
                self.module,
                kept | {id(self._trainable[name]): layers[name].clone() for name in layers},
            )
            for part, original in zip(copied.modules(), self.module.modules(), strict=True):
                part.training = original.training
            yield copied
            return
        try:
            for parameters, key, name in self._places:
                parameters[key] = layers[name]  # type: ignore[assignment]
            yield self.module
        finally:
            for parameters, key, name in self._places:
                parameters[key] = self._trainable[name]


class FastModuleModel(PaperModel, ModuleModel):
    """A user's `PaperNetwork`, computed by the paper's back end."""

    def __init__(self, module: nn.Module) -> None:
        ModuleModel.__init__(self, module, Call("floats"))
        PaperModel.__init__(self, choose_backend(self.device.type))


def is_light(model: Any, inputs: Any) -> bool:
    """A small module on a table, whose only layers with weights are dense or normalising."""
    if not isinstance(model, nn.Module) or getattr(inputs, "ndim", 0) != 2:
        return False
    if sum(each.numel() for each in model.parameters()) > _SMALL:
        return False
    weighted = [part for part in model.modules() if next(part.parameters(False), None) is not None]
    return bool(weighted) and all(type(part) in _LIGHT for part in weighted)


def _fixed_entries(module: nn.Module, trainable: dict[str, nn.Parameter]) -> Tensor | None:
    """Among the flat weights: those that their layer never trains, which are padding rows."""
    marks = {id(each): torch.zeros_like(each, dtype=torch.bool) for each in trainable.values()}
    found = False
    for layer in module.modules():
        is_table = isinstance(layer, nn.Embedding | nn.EmbeddingBag)
        if is_table and layer.padding_idx is not None and id(layer.weight) in marks:
            marks[id(layer.weight)][layer.padding_idx] = True  # type: ignore[index]
            found = True
    return torch.cat([each.flatten() for each in marks.values()]) if found else None


def model_of(fresh: Fresh, x: Any, head: Head, losses: Losses, together: bool) -> ModuleModel:
    """The fastest way to run this module that gives its own results. `x` is prepared already.

    Examples go only through copies here, so the module that is returned has met none.
    """
    inputs, usual = rows.some(x, 4), (fresh.call, head, losses)
    truth, swapped = (ModuleModel(private_copy(fresh.module), *usual) for _ in range(2))
    truth.copies = True
    draws = _two_draws(truth)
    index = torch.arange(rows.count_of(inputs), device=truth.device)

    def agrees(outputs: Callable[[Tensor], Tensor]) -> bool:
        with suppress(Exception), torch.enable_grad(), seeded(stream("trial")):
            found = [outputs(weights.clone().requires_grad_()).detach() for weights in draws]
            return all(same(*pair, 1e-4) for pair in zip(expected, found, strict=True))
        return False

    model = ModuleModel(private_copy(fresh.module), *usual)
    model.is_light = is_light(fresh.module, x)
    expected: list[Tensor] = []
    with suppress(Exception), torch.no_grad(), seeded(stream("trial")):  # a script is not copied so
        expected = [truth.outputs(weights, rows.copied(inputs)) for weights in draws]
    scripted = any(isinstance(each, torch.jit.ScriptModule) for each in fresh.module.modules())
    if scripted or not expected:
        return model
    if type(fresh.module) is network.PaperNetwork and _suits_kernel(model, x):
        fast = FastModuleModel(model.module)
        if agrees(lambda weights: fast.scores(weights[None], inputs, index[None])[0]):
            return fast
    model.copies = not agrees(lambda weights: swapped.outputs(weights, rows.copied(inputs)))
    if together and not model.copies and sum(model.sizes) <= _SMALL:
        swapped.together = not isinstance(x, rows.Ragged)
        model.together = swapped.together and agrees(
            lambda weights: swapped.logits(weights[None], inputs, index[None])[0]
        )
    return model


def _suits_kernel(model: ModuleModel, x: Any) -> bool:
    tensors = (x, *model.module.parameters())
    single = all(isinstance(each, Tensor) and each.dtype == torch.float32 for each in tensors)
    usual = single and model.losses is CLASSIFICATION
    return usual and tuple(model.shapes.values()) == network.SHAPES and x.is_contiguous()


def _two_draws(model: ModuleModel) -> list[Tensor]:
    weights = model.weights()
    noise = torch.randn(2, len(weights), generator=stream("trial weights")).to(weights)
    return list(weights + 0.05 * noise)
