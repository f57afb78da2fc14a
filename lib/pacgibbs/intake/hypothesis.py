"""`hypothesis_of`: a user's own network as the `h` that a measure reads."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from pacgibbs.engine.task import Split, Task, twice_differentiable
from pacgibbs.hypotheses import Hypotheses
from pacgibbs.intake.calling import Call, uncompiled
from pacgibbs.intake.copying import moved, private_copy, registered, view_of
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
        task = Task(network.plain, Split(reading.call.prepared(network.module, inputs), classes))
        row, start = (network.as_used(_flat(each, network)) for each in (weights, reference))
        if not row.requires_grad:
            row = row.clone().requires_grad_()
        h, own = task.alone(row, start, task.train.every[None], None, PROTOCOLS[protocol])
    # Each call runs the network again, since the caller's backward pass frees what the last kept.
    return replace(
        h,
        risk=lambda other=None: h.risk(own if other is None else other),
        logits=lambda other=None: h.logits(own if other is None else other),
    )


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

    def inputs(self, x: Any, index: Tensor) -> Any:
        return x

    def logits(self, weights: Tensor, x: Any, index: Tensor) -> Tensor:
        # A script keeps its inputs for a backward pass in any mode, and its optimised form has no
        # second derivative.
        graph = torch.is_grad_enabled()
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(graph),
            twice_differentiable(),
            torch.jit.optimized_execution(False),  # type: ignore[attr-defined]
        ):
            return self.outputs(weights[0], rows.copied(x), index.shape[1])[None]


@dataclass(frozen=True)
class _Reading:
    """What trying a model has shown. It holds no weights, so it cannot hold old ones."""

    outline: Hashable
    call: Call
    head: Head
    way: Way
    classes: int
    rows_first: bool  # the examples lie along the inputs' first axis
    view_suffices: bool  # otherwise each call makes a whole copy

    def network(self, model: nn.Module, inputs: Any, count: int) -> ModuleModel:
        if self.rows_first and (given := rows.count_of(inputs)) != count:
            raise ValueError(f"there are {given:,} inputs, but {count:,} labels")
        module = view_of(model) if self.view_suffices else _built(model, inputs, count)[0].module
        return _AllAtOnce(module, self.call, self.head, way=self.way)


_readings = WeakIdKeyDictionary()


def _reading_of(model: nn.Module, inputs: Any, count: int) -> _Reading:
    """A model is tried once, and again whenever its layers, its settings or its inputs change."""
    if not isinstance(model, nn.Module):
        raise ValueError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    if not count:
        raise ValueError("labels is empty")
    kinds = rows.mapped(lambda each: (type(each), getattr(each, "dtype", None)), inputs)
    outline = repr(kinds), *map(_outline_of, model.modules())
    if model not in _readings or _readings[model].outline != outline:
        with uncompiled(), seeded(stream("checks")):
            _readings[model] = _tried(model, inputs, count, outline)
    return _readings[model]


def _outline_of(layer: nn.Module) -> tuple[Any, ...]:
    tensors = (each for each in layer._parameters.values() if each is not None)
    return (
        type(layer),
        *(each for each in vars(layer).values() if type(each) in _SETTINGS),
        *((each.requires_grad, each.dtype, each.device, each.shape) for each in tensors),
        *(name for name, _ in layer._buffers.items()),
        *layer._forward_pre_hooks,
        *layer._forward_hooks,
    )


def _tried(model: nn.Module, inputs: Any, count: int, outline: Hashable) -> _Reading:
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
