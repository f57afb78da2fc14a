"""Which of a model's parameters a measure reads."""

import warnings
from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn

from pacgibbs.intake.copying import private_copy


def with_measured(model: nn.Module, parameters: str | Iterable[str] | None = None) -> nn.Module:
    """The model, or a copy of it, in which just those to be read are trainable.

    Each of `parameters` is a parameter's name, a submodule's, or a pattern such as "*.lora_*".
    """
    named = dict(model.named_parameters(remove_duplicate=False))
    if not named:
        raise ValueError("the model has no parameters to measure")
    if parameters is None:
        if any(each.requires_grad for each in named.values()):
            return model
        count = sum(each.numel() for each in model.parameters())
        warnings.warn(
            f"The model is all frozen, so the measures read all its {count:,} weights. To read "
            "only an adapter or a head, make it trainable, or name it in evaluate's `parameters`.",
            stacklevel=4,
        )
        parameters = "*"
    chosen = set()
    for pattern in [parameters] if isinstance(parameters, str) else parameters:
        found = {n for n in named if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")}
        if not found:
            raise ValueError(
                f"no parameter is named {pattern!r}. One is {next(reversed(named))!r}, "
                "and a * stands for any part of a name."
            )
        chosen |= found
    if not chosen:
        raise ValueError("parameters is empty")
    copied = private_copy(model).requires_grad_(False)
    for name in chosen:
        if named[name].is_floating_point():
            copied.get_parameter(name).requires_grad_()
    return copied
