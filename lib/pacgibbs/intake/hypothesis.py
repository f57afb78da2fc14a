"""`hypothesis_of`: a user's own network as the `h` that a measure reads."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from operator import is_
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from pacgibbs.engine.task import Split, Task, twice_differentiable
from pacgibbs.hypotheses import Hypotheses
from pacgibbs.intake.calling import Call, uncompiled
from pacgibbs.intake.copying import CONTAINERS, moved, private_copy, registered, view_of
from pacgibbs.intake.data import rows
from pacgibbs.intake.fresh import Fresh, build
from pacgibbs.intake.heads import Head, head_of
from pacgibbs.intake.module import ModuleModel, Way
from pacgibbs.intake.selection import with_measured
from pacgibbs.intake.ways import Truth, truth_of, way_for
from pacgibbs.protocols import PROTOCOLS
from pacgibbs.support.arguments import explained
from pacgibbs.support.randomness import seeded, stream
from pacgibbs.support.validation import one_of

_TRIAL = 8  # examples
_SETTINGS = bool, int, float, str


@explained
def hypothesis_of(
    model: nn.Module,
    inputs: Any,
    labels: Any,
    weights: Tensor | Mapping[str, Tensor] | None = None,
    reference: Tensor | Mapping[str, Tensor] | None = None,
    *,
    protocol: str = "released",
) -> Hypotheses:
    """The `h` that a measure reads: one network on some examples, as `evaluate` and a chain see it.

    Args:
        model: A module that gives a row of scores for each input. It is left as it is. What runs
            is a stand-in for it, in evaluation mode and without any last softmax.
        inputs: What the model takes, for a minibatch or for a whole sample.
        labels: Each example's class, counted from 0.
        weights: Its trainable parameters, as one flat tensor or by name. By default its own.
        reference: The point v from which distances are taken, likewise.

    Returns:
        The hypothesis, whose values are differentiable in `weights`.

    Example:
        >>> import torch
        >>> model, x, y = torch.nn.Linear(3, 2), torch.ones(5, 3), torch.zeros(5, dtype=torch.long)
        >>> h = hypothesis_of(model, x, y, weights=torch.full((8,), 0.5))
        >>> measures.par_norm(h).item(), round(measures.risk(h).item(), 3)
        (2.0, 0.173)
    """
    one_of("protocol", protocol, PROTOCOLS)
    with torch.inference_mode(False):  # which turns gradients on, and a measure may take one
        labels = torch.as_tensor(rows.as_tensor(labels)).flatten()
        reading = _reading_of(model, inputs, len(labels))
        network = reading.network(model, inputs, len(labels))
        classes = _classes(labels, reading.classes).to(network.device)
        row, start = (network.as_used(_flat(each, network)) for each in (weights, reference))
        if not row.requires_grad:
            row = row.clone().requires_grad_()
        plain = copy.copy(network.plain)
        plain.own = row, plain.layers(row)  # so that a risk has a gradient in `h.layers` too
        task = Task(plain, Split(inputs, classes))
        # Nothing is kept between calls of `risk`, since the caller's backward pass would free it.
        index = task.train.every[None]
        return task.stepping(row, start, index, None, PROTOCOLS[protocol], keeps=False)


def _flat(given: Tensor | Mapping[str, Tensor] | None, network: ModuleModel) -> Tensor:
    if given is None:
        return network.weights()[None]
    if isinstance(given, Mapping):
        given = torch.cat([given[name].flatten() for name in network.shapes])
    if given.numel() != sum(network.sizes):
        raise ValueError(f"the model has {sum(network.sizes):,} weights, and not {given.numel():,}")
    return given.reshape(1, -1).to(network.device, torch.promote_types(given.dtype, torch.float32))


def _classes(labels: Tensor, count: int) -> Tensor:
    classes = labels.long()
    if labels.is_cpu:  # a GPU would have to wait for this, and refuses such labels itself
        least, greatest = classes.aminmax()
        is_whole = not labels.is_floating_point() or torch.equal(classes.to(labels), labels)
        if least < 0 or greatest >= count or not is_whole:
            raise ValueError(f"labels must be whole numbers from 0 to {count - 1}, one an input")
    return classes


class _AllAtOnce(ModuleModel):
    """It gets the inputs as they are, so the examples need not lie along the first axis."""

    own: tuple[Tensor, dict[str, Tensor]] | None = None  # the weights of one `h`, and their layers

    def layers(self, weights: Tensor) -> dict[str, Tensor]:
        return self.own[1] if self.own and weights is self.own[0] else super().layers(weights)

    def inputs(self, x: Any, index: Tensor) -> Any:
        return x if self._is_ready(x) else self.call.prepared(self.module, x)

    def logits(self, weights: Tensor, x: Any, index: Tensor) -> Tensor:
        with twice_differentiable():
            return self.outputs(weights, rows.copied(self.inputs(x, index)), index.shape[1])[None]

    def _is_ready(self, x: Any) -> bool:
        is_plain = type(x) is Tensor and not x.requires_grad and not x.is_sparse
        return is_plain and self.call.cast == "tensors" and x.device == self.device


class _Scripted(_AllAtOnce):
    """A script keeps its inputs in any mode, and its optimised form has no second derivative."""

    def logits(self, weights: Tensor, x: Any, index: Tensor) -> Tensor:
        graph, plainly = torch.is_grad_enabled(), torch.jit.optimized_execution(False)  # type: ignore[attr-defined]
        with torch.inference_mode(False), torch.set_grad_enabled(graph), plainly:
            return super().logits(weights, x, index)


@dataclass
class _Reading:
    """What trying a model has shown."""

    outline: tuple[Any, ...]
    call: Call
    head: Head
    way: Way
    classes: int
    rows_first: bool  # the examples lie along the inputs' first axis
    view_suffices: bool  # otherwise each call makes a whole copy
    parts: list[Any] = field(default_factory=list)  # of the model, when `view` was made
    forms: list[Any] = field(default_factory=list)
    view: _AllAtOnce | None = None  # it shares the model's tensors, so it has no old values

    def network(self, model: nn.Module, inputs: Any, count: int) -> Any:
        if self.rows_first and (given := rows.count_of(inputs)) != count:
            raise ValueError(f"there are {given:,} inputs, but {count:,} labels")
        if self.view:
            return self.view
        if not self.view_suffices:
            return _Scripted(
                _built(model, inputs, count)[0].module, self.call, self.head, way=self.way
            )
        network = _AllAtOnce(view_of(model), self.call, self.head, way=self.way)
        if self.parts and not self.way.folds and not network.has_fixed_entries:
            self.view = network
        return network


_readings = WeakIdKeyDictionary()


def _reading_of(model: nn.Module, inputs: Any, count: int) -> _Reading:
    """A model is tried once, and again whenever its layers, its settings or its inputs change."""
    if not isinstance(model, nn.Module):
        raise ValueError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    if not count:
        raise ValueError("labels is empty")
    kinds = [(type(each), getattr(each, "dtype", None)) for each in rows.columns(inputs)]
    kinds.append((type(inputs), [*inputs] if isinstance(inputs, Mapping) else None))
    known, parts, forms = _readings.get(model), list[Any](), list[Any](kinds)
    _gather(model, parts, forms)
    if known and known.forms == forms and _are_the_same(known.parts, parts):
        return known
    outline = kinds, *map(_outline_of, model.modules())
    if not known or known.outline != outline:
        with uncompiled(), seeded(stream("checks")):
            known = _readings[model] = _tried(model, inputs, count, outline)
    # A part that leads back to the model would keep it alive.
    leads_back = any(
        each is model
        or isinstance(each, MethodType | partial)
        or getattr(each, "__closure__", None)
        for each in parts
    )
    known.parts, known.forms, known.view = [] if leads_back else parts, forms, None
    return known


def _are_the_same(old: list[Any], new: list[Any]) -> bool:
    return len(old) == len(new) and all(map(is_, old, new))


def _gather(layer: nn.Module, parts: list[Any], forms: list[Any]) -> None:
    """Every object that a view takes over, and whatever can change in a parameter."""
    for name, value in vars(layer).items():
        if type(value) not in CONTAINERS:
            parts.append(value if name != "training" else None)
        elif value:
            parts += value.values() if isinstance(value, dict) else value
    for each in layer._parameters.values():
        if each is not None:
            forms += each.requires_grad, each.dtype, each.device, each.shape
    for child in layer._modules.values():
        if child is not None:
            _gather(child, parts, forms)


def _outline_of(layer: nn.Module) -> tuple[Any, ...]:
    tensors = (each for each in layer._parameters.values() if each is not None)
    return (
        type(layer),
        *(v for name, v in vars(layer).items() if type(v) in _SETTINGS and name != "training"),
        *((each.requires_grad, each.dtype, each.device, each.shape) for each in tensors),
        *(name for name, _ in layer._buffers.items()),
        *layer._forward_pre_hooks,
        *layer._forward_hooks,
    )


def _tried(model: nn.Module, inputs: Any, count: int, outline: tuple[Any, ...]) -> _Reading:
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError(
            "the model has a lazy layer with no weights yet. Call the model once first."
        )
    fresh, few, size = _built(model, inputs, count)
    trial = private_copy(fresh.module)
    head = head_of(lambda: fresh.call(trial, few), size, fresh.reading)
    network = ModuleModel(fresh.module, fresh.call, head)
    prepared = fresh.call.prepared(fresh.module, few)
    truth = truth_of(network, prepared, size)
    way = way_for(network, truth, prepared, size)
    suffices = truth is not None and _view_suffices(model, network, way, truth, prepared, size)
    return _Reading(
        outline, fresh.call, head, way, max(fresh.outputs, 2), few is not inputs, suffices
    )


def _built(model: nn.Module, inputs: Any, count: int) -> tuple[Fresh, Any, int]:
    """A copy on the model's device, with the examples that it was tried on and their number."""
    module = with_measured(model)
    device = next(module.parameters()).device
    try:
        few = rows.some(inputs, _TRIAL)
        fresh, size = build(module, few, True, False), rows.count_of(few)
    except (ValueError, TypeError, IndexError):  # time may come first, or the inputs may be packed
        fresh, few, size = build(module, inputs, True, False, count), inputs, count
    return replace(fresh, module=moved(fresh.module, device)), few, size


def _view_suffices(
    model: nn.Module, network: ModuleModel, way: Way, truth: Truth, inputs: Any, count: int
) -> bool:
    """Whether a view gives a whole copy's results, and writes to nothing that it shares."""
    held = registered(model)
    scripted = any(isinstance(each, torch.jit.ScriptModule) for each in model.modules())
    trainable = tuple(name for name, each in model.named_parameters() if each.requires_grad)
    if (
        scripted
        or trainable != tuple(network.shapes)
        or any(map(Tensor.is_inference, held.values()))
    ):
        return False
    stand_in = private_copy(model)
    viewed = network.on(view_of(stand_in), way)
    if not torch.equal(viewed.weights(), network.weights()):  # its own `eval()` merges some
        return False
    agrees = truth.is_met_by(lambda weights: viewed.outputs(weights, rows.copied(inputs), count))
    after = registered(stand_in)
    return agrees and all(torch.equal(held[n].to_dense(), after[n].to_dense()) for n in held)
