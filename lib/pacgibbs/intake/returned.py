"""What a returned module remembers of its data, so that it takes that data as it was given."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pacgibbs.intake.calling import Call
from pacgibbs.intake.data import rows, tables
from pacgibbs.intake.data.labels import Labels, declared_classes
from pacgibbs.intake.data.tables import Names


@dataclass(frozen=True)
class AsCertified:
    """A forward pre-hook. It matches a table's columns by name, and converts as `call` does."""

    call: Call
    columns: list[Names]
    classes: Labels

    def __call__(self, module: nn.Module, args: Any, keywords: Any) -> Any:
        def given(column: Any) -> Any:
            if isinstance(column, Tensor) and not rows.is_sparse(column):
                return column.to(self.call.dtype_for(module, column))  # with its gradient
            column = tables.in_order(column, self.columns)
            has_rows = rows.length(column) is not None and not isinstance(column, np.generic)
            return self.call.prepared(module, column) if has_rows else column

        return rows.mapped(given, (args, keywords))


def remind(module: Any, call: Call, columns: list[Names], classes: Labels, tensors: bool) -> None:
    """`tensors` says that the inputs were plain tensors. A module that needs no hook gets none."""
    needed = columns or classes or not tensors or call.cast != "tensors"
    if needed and isinstance(module, nn.Module) and not isinstance(module, torch.jit.ScriptModule):
        hook = AsCertified(Call(call.cast), columns, classes)
        if hook != _reminder(module):
            module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)


def columns_of(model: Any) -> list[Names]:
    return hook.columns if (hook := _reminder(model)) else []


def classes_of(model: Any) -> Labels:
    hook = _reminder(model)
    return (hook and hook.classes) or declared_classes(model)


def _reminder(model: Any) -> AsCertified | None:
    hooks = model._forward_pre_hooks.values() if isinstance(model, nn.Module) else ()
    return next((hook for hook in hooks if isinstance(hook, AsCertified)), None)
