"""papermill only warns of a parameter that a notebook does not declare. This refuses it."""

import ast
from collections.abc import Collection, Iterable, Mapping
from itertools import pairwise
from typing import Any


def assigned_names(source: str) -> list[str]:
    assignments = (node for node in ast.parse(source).body if isinstance(node, ast.Assign))
    return [ast.unparse(target) for node in assignments for target in node.targets]


def require_declared(given: Iterable[str], declared: Collection[str]) -> None:
    if unknown := [name for name in given if name not in declared]:
        raise ValueError(
            f"unknown parameter {', '.join(unknown)}; the parameters are {', '.join(declared)}"
        )


def check_parameters(namespace: Mapping[str, Any]) -> None:
    """Call with a notebook's `globals()`, in the cell after its parameters."""
    # IPython keeps each executed cell in `In`, and papermill's comes right after the defaults.
    for defaults, cell in pairwise(namespace.get("In", ())):
        if cell.startswith("# Parameters\n"):
            require_declared(assigned_names(cell), assigned_names(defaults))
            return
