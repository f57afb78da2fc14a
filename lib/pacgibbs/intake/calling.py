"""Calling a user's model on their inputs, and reading what it returns."""

import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from itertools import chain, product
from typing import Any

import torch
from torch import Tensor, nn

from pacgibbs.intake.data import rows
from pacgibbs.intake.data.rows import Inputs
from pacgibbs.intake.reads import Reads

# In the order in which they are tried. The inputs are converted only if the call fails without.
CASTS = {
    "tensors": "",
    "floats": "floats in the model's precision",
    "tokens": "whole numbers as int64",
    "numbers": "all numbers as floats in the model's precision",
    "sparse": "sparse tensors",
    "untouched": "",
}
_USUAL_FLOAT = torch.empty(0)  # made once, so that it is none of a model's operations
SMALL = 100_000  # weights. A larger model gains nothing from running beside others.
_LIGHT = nn.Linear, nn.BatchNorm1d, nn.LayerNorm
_SCORE_KEYS = ("logits", "logit", "scores", "out", "output")


class OutputError(ValueError):
    """The model ran, but what it returned cannot be read."""


@dataclass(frozen=True)
class Call:
    """How inputs reach a model."""

    cast: str = "tensors"
    spread: bool = False  # as model(*inputs) or model(**inputs)
    keys: tuple[str, ...] | None = None  # the entries of a dict that it takes; None for all
    singly: bool = False  # an example at a time

    def prepared(self, model: Any, inputs: Inputs) -> Inputs:
        """On the model's device, and cast."""
        if self.cast == "untouched":
            return inputs
        like = _first_float(model)

        def prepare(column: Any) -> Any:
            keeps_sparse = self.cast == "sparse" and rows.is_sparse(column)
            values = rows.as_torch_sparse(column) if keeps_sparse else rows.as_tensor(column)
            if not isinstance(values, Tensor):
                return values
            return values.to(like.device, self.dtype_for(model, values))

        if hasattr(inputs, "batch_sizes"):  # a packed sequence, which keeps a part on the CPU
            return inputs.to(like.device)
        return rows.mapped(prepare, inputs)

    def dtype_for(self, model: Any, values: Tensor) -> torch.dtype:
        if self.cast in ("tensors", "untouched"):
            return values.dtype
        if values.is_floating_point() or self.cast == "numbers":
            return _first_float(model).dtype
        return torch.long if self.cast == "tokens" else values.dtype

    def apply(self, model: Any, prepared: Inputs) -> Any:
        function = _entry(model)
        if self.keys is not None:
            prepared = {key: prepared[key] for key in self.keys}
        if not self.spread:
            return function(prepared)
        if not isinstance(prepared, Mapping):
            return function(*prepared)
        return function(*prepared.values()) if len(prepared) == 1 else function(**prepared)

    def __call__(self, model: Any, inputs: Inputs, reads: Reads | None = None) -> Any:
        """The raw outputs. The model gets a copy of the inputs, since it may work in place."""
        prepared = rows.copied(self.prepared(model, inputs))
        if self.singly and (count := rows.count_of(prepared)) > 1:
            each = (self(model, rows.taken(prepared, slice(i, i + 1)), reads) for i in range(count))
            return torch.cat([output_parts(outputs)[0].reshape(1, -1) for outputs in each])
        with reads.watching(prepared) if reads else nullcontext():
            return self.apply(model, prepared)


def rounds_by_batch(model: Any) -> bool:
    """Dynamic quantisation takes its scale from the whole batch."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return any(".quantized.dynamic." in type(module).__module__ for module in modules)


def uncompiled() -> AbstractContextManager[Any]:
    """Compiled code gives the same results, but hides its operations and would be built anew."""
    loaded = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if loaded else nullcontext()


@torch.no_grad()
def find_call(model: Any, inputs: Inputs, count: int, classifies: bool = True) -> Call:
    """The first way that works, starting with the inputs just as they are."""
    failures: list[Exception] = []
    tried = set()
    for call in _calls(model, inputs):
        try:
            form = rows.form(call.prepared(model, inputs))
            key = form, call.cast in ("sparse", "untouched"), call.spread, call.keys
            if key in tried:
                continue
            tried.add(key)
            outputs = call(model, inputs)
            if classifies and isinstance(model, nn.Module):
                as_matrix(outputs, count)
            return call
        except Exception as error:  # the user's code may raise anything
            failures.append(error)
    if unreadable := [error for error in failures if isinstance(error, OutputError)]:
        raise unreadable[0]
    reasons = list(dict.fromkeys(f"{type(error).__name__}: {error}"[:300] for error in failures))
    hint = ""
    if isinstance(model, nn.Module):
        others = [c for c in rows.columns(Call().prepared(model, inputs)) if not torch.is_tensor(c)]
        if others:
            hint = (
                "Some inputs are not numbers. Encode text and categories, and give a data set of "
                "PIL images a transform such as ToTensor(). "
            )
    if type(inputs) is tuple:
        hint += f"Its label is an example's last item, so it was given {len(inputs)} inputs. "
    raise ValueError(
        f"the model cannot be called on these inputs. {hint}It raised {'; then '.join(reasons[:2])}"
    ) from failures[0]


def _calls(model: Any, inputs: Inputs) -> Iterator[Call]:
    ways: list[tuple[bool, tuple[str, ...] | None]] = [(False, None)]
    function = getattr(model, "forward", _entry(model))
    names: list[str] = []
    with suppress(TypeError, ValueError):
        names = list(inspect.signature(function).parameters)
    if isinstance(inputs, Mapping):
        taken = tuple(key for key in inputs if key in names)
        ways.insert(0 if taken or len(inputs) > 1 else 1, (True, None))
        if 0 < len(taken) < len(inputs):  # without an id or a raw text
            ways.append((True, taken))
    elif type(inputs) is tuple:
        ways.insert(0, (True, None))
    casts = list(CASTS) if isinstance(model, nn.Module) else ["untouched"]
    if not any(map(rows.is_sparse, rows.columns(inputs))):
        casts = [cast for cast in casts if cast != "sparse"]
    return (Call(cast, *way) for cast, way in product(casts, ways))


def _first_float(model: Any) -> Tensor:
    held = chain(model.parameters(), model.buffers()) if isinstance(model, nn.Module) else ()
    return next((each for each in held if each.is_floating_point()), _USUAL_FLOAT)


def _entry(model: Any) -> Any:
    """What predicts. An XGBoost Booster's `predict` takes nothing but a matrix of its own kind."""
    if isinstance(model, nn.Module):
        return model
    return getattr(model, "inplace_predict", None) or getattr(model, "predict", model)


def output_parts(outputs: Any) -> list[Any]:
    """The arrays that the model returned. The first is taken for its prediction."""
    if isinstance(outputs, Mapping):
        named = [outputs[key] for key in _SCORE_KEYS if key in outputs]
        outputs = named[:1] or tuple(outputs.values())
    elif hasattr(outputs, "logits"):
        return [outputs.logits]
    elif not isinstance(outputs, tuple | list):
        return [outputs]
    elif isinstance(outputs, list) and not any(isinstance(each, Tensor) for each in outputs[:1]):
        return [outputs]  # a prediction for each example
    return [each for each in outputs if getattr(each, "ndim", 0)] or [outputs]  # but not a loss


def as_matrix(outputs: Any, count: int) -> Tensor:
    """The model's prediction as floats [count, outputs]."""
    outputs = output_parts(outputs)[0]
    if not isinstance(outputs, Tensor) or not outputs.is_floating_point():
        found = getattr(outputs, "dtype", type(outputs).__name__)
        raise OutputError(
            f"the model's outputs must be a float tensor of scores, not {found}. "
            "certify_holdout takes a plain function that returns labels."
        )
    if count == 1 and outputs.ndim < 2:  # the model squeezed the batch away
        outputs = outputs.reshape(1, -1)
    if outputs.shape[:1] != (count,) or outputs.shape[2:].numel() != 1:
        raise OutputError(
            f"the model's outputs must have one row for each of {count} inputs, "
            f"not the shape {tuple(outputs.shape)}"
        )
    return outputs.reshape(count, -1)


def is_light(model: Any, inputs: Any) -> bool:
    """A small module on a table, whose only layers with weights are dense or normalising."""
    if not isinstance(model, nn.Module) or getattr(inputs, "ndim", 0) != 2:
        return False
    if sum(each.numel() for each in model.parameters()) > SMALL:
        return False
    weighted = [part for part in model.modules() if next(part.parameters(False), None) is not None]
    return bool(weighted) and all(type(part) in _LIGHT for part in weighted)
