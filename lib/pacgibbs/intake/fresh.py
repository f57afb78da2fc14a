"""A module from a user's factory, with weights that owe nothing to the data."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pacgibbs.intake.calling import Call, as_matrix, find_call, output_parts
from pacgibbs.intake.copying import (
    copy_on,
    overrides_modes,
    private_copy,
    registered,
    stop_training,
)
from pacgibbs.intake.data import rows
from pacgibbs.intake.data.rows import Inputs
from pacgibbs.intake.heads import reading_of
from pacgibbs.intake.own_call import same
from pacgibbs.intake.reads import Reads

Factory = Callable[[], nn.Module]
DECLARE = "If they owe nothing to the data, pass independent_weights=True."


class Standardised(nn.Module):
    """`model`, on a table whose columns are first centred and scaled."""

    mean: Tensor
    scale: Tensor

    def __init__(self, model: nn.Module, columns: int) -> None:
        super().__init__()
        self.model = model
        self.register_buffer("mean", torch.zeros(columns, dtype=torch.float64))
        self.register_buffer("scale", torch.ones(columns, dtype=torch.float64))

    def learn(self, table: Tensor) -> None:
        """Only roughly, since a certificate stores them, and an exact mean can give a row away."""
        table = table.to(self.mean)
        mean = table.nanmean(0).nan_to_num()
        spread = (table - mean).square().nanmean(0).sqrt()
        spread = spread.where(spread > 1e-12 * mean.abs(), mean.abs().clamp_min(1))
        self.scale.copy_(2 ** spread.log2().round())
        grain = self.scale / 4
        self.mean.copy_((mean / grain).round() * grain)

    def forward(self, table: Any) -> Any:
        if not isinstance(table, Tensor):
            table = rows.as_tensor(table).to(self.mean.device)
        precision = next(self.model.parameters()).dtype
        return self.model(((table - self.mean) / self.scale).to(precision))


@dataclass(frozen=True)
class Fresh:
    module: nn.Module  # has met no example; run copies of it
    call: Call
    row: Tensor  # zeros, with the shape and type of its outputs for one example
    reading: str | None  # of a single output, if its last operation tells
    needs_eval: bool  # its own `eval()` changes its outputs, beyond what the flags do
    unregistered: tuple[str, ...]  # what its own initialisation read
    supplied: dict[str, Tensor]  # the factory's buffers, to tell which were changed

    @property
    def outputs(self) -> int:
        return self.row.numel()


def build(
    factory: Factory,
    inputs: Inputs,
    independent_weights: bool,
    standardise: bool,
    count: int | None = None,
) -> Fresh:
    """A factory may well return a trained model, so every weight is drawn again unless the caller
    vouches for it. `inputs` are a few examples: `count`, or one a row. Call this inside `seeded`.
    """
    if not isinstance(independent_weights, bool):
        raise ValueError(f"independent_weights must be True or False, not {independent_weights!r}")
    if isinstance(factory, nn.Module) and not independent_weights:
        raise ValueError(
            "pass a factory, such as `lambda: MyModel()`, and not a model: weights trained on "
            f"the data would make the bound invalid. {DECLARE}"
        )
    if not callable(factory):
        raise ValueError(f"factory must be a function, not a {type(factory).__name__}")
    count = count or rows.count_of(inputs)
    with torch.random.fork_rng(()):  # the factory may set a seed of its own
        supplied = factory if isinstance(factory, nn.Module) else factory()
        if not isinstance(supplied, nn.Module):
            raise ValueError(f"model must be a torch.nn.Module, not a {type(supplied).__name__}")
        if not any(parameter.requires_grad for parameter in supplied.parameters()):
            raise ValueError("the model has no parameter that requires a gradient")
        module = copy_on(supplied, "cpu")
        if standardise:
            if not isinstance(inputs, Tensor) or inputs.ndim != 2:
                raise ValueError("standardise needs the inputs to be one dense table of numbers")
            module = Standardised(module, inputs.shape[1]).eval()
        trial = private_copy(module)  # examples go through this one, and it is thrown away
        call = find_call(trial, inputs, count)
        with torch.no_grad():
            given = call(trial, inputs, watched := Reads(trial))
        outputs, reading = as_matrix(given, count), reading_of(given, watched)
        shape = output_parts(given)[0].shape[1:] if count > 1 else outputs.shape[1:]
        trainable = _as_in_training(trial, call, inputs, outputs)
        if overrides_modes(module.modules()) and trainable:
            stop_training(module.train())
    module = _with_shapes(module, call, inputs)
    buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
    reads = Reads(module, counts_numbers=False)
    if not independent_weights:
        redraw(module, keep_fixed=False, reads=reads)
    read = tuple(reads.unregistered())
    return Fresh(module, call, outputs.new_zeros(shape), reading, not trainable, read, buffers)


@torch.no_grad()
def _as_in_training(module: nn.Module, call: Call, inputs: Inputs, expected: Tensor) -> bool:
    """Whether it gives the outputs of `eval()` after `train()`, once only its flags are turned off.

    Then it is trained in that state, since `eval()` may merge weights out of the gradient's reach.
    """
    if not overrides_modes(module.modules()):
        return True
    with suppress(NotImplementedError):
        stop_training(module.train())
        return same(expected, as_matrix(call(module, inputs), len(expected)))
    return False


@torch.no_grad()
def _with_shapes(module: nn.Module, call: Call, inputs: Inputs) -> nn.Module:
    """Lazy layers get their shapes from made-up inputs. Any other model is left unrun."""
    for value in (0, 1):  # a length may not be 0
        warmed = private_copy(module)
        with suppress(Exception):
            blank = rows.mapped(
                lambda c, value=value: torch.full_like(c, value) if isinstance(c, Tensor) else c,
                call.prepared(module, rows.taken(inputs, slice(2))),
            )
            call.apply(warmed, blank)
            before, after = registered(module), registered(warmed)
            same = before.keys() == after.keys() and all(
                not nn.parameter.is_lazy(old) and torch.equal(old.to_dense(), after[n].to_dense())
                for n, old in before.items()
            )
            return module if same else warmed
    return module


@torch.no_grad()
def redraw(model: nn.Module, keep_fixed: bool, reads: Reads | None = None) -> None:
    """Initialise the model afresh. With `keep_fixed`, buffers and frozen parameters stay."""
    old = {name: tensor.clone() for name, tensor in registered(model).items()}
    for tensor in registered(model).values():  # marks whatever the resets below do not reach
        if tensor.layout == torch.strided:
            tensor.fill_(torch.nan if tensor.is_floating_point() else 1)
    with reads.watching(_computed_weights(model)) if reads else nullcontext():
        modules: dict[int, nn.Module] = {}  # children first, and a layer with two names once
        model.apply(lambda module: modules.setdefault(id(module), module))  # type: ignore[arg-type]
        for module in modules.values():
            _reset(module)
    parameters = dict(model.named_parameters())
    for name, tensor in registered(model).items():
        if tensor.layout != torch.strided:
            missed = True
        else:
            missed = bool(
                tensor.isnan().any() if tensor.is_floating_point() else (tensor == 1).all()
            )
        learns = name in parameters and tensor.requires_grad
        if (keep_fixed and not learns) or (missed and _says_nothing(old[name], learns)):
            tensor.copy_(old[name])
        elif not learns and (missed or name in parameters):
            raise ValueError(
                f"the fixed values in {name!r} cannot be drawn again, and may have come from "
                f"the data. {DECLARE}"
            )
        elif missed:
            limit = tensor.shape[1:].numel() ** -0.5 if tensor.ndim > 1 else 0.1
            tensor.uniform_(-limit, limit)


def _computed_weights(model: nn.Module) -> list[Tensor]:
    """Weight normalisation leaves `weight` a plain tensor, which a reset writes and none reads."""
    hooked = (module for module in model.modules() if module._forward_pre_hooks)
    return [vars(m)["weight"] for m in hooked if isinstance(vars(m).get("weight"), Tensor)]


def _says_nothing(values: Tensor, learns: bool) -> bool:
    """Whether these are zeros or ones, or a fixed list of positions or a causal mask."""
    values = values.to_dense()
    if (values == 0).all() or (values == 1).all():
        return values.ndim < 2 or not learns
    patterns = [torch.arange(values.numel(), device=values.device).view(values.shape)]
    if values.ndim > 1:
        ones = torch.ones_like(values)
        patterns += [ones.tril(), ones.triu(), ones.triu(1), ones.tril().triu()]
        patterns += [ones.tril().log()] if values.is_floating_point() else []
    return not learns and any(bool((values == pattern).all()) for pattern in patterns)


def _reset(module: nn.Module) -> None:
    for name in ("reset_parameters", "_reset_parameters"):
        if callable(reset := getattr(module, name, None)):
            reset()
