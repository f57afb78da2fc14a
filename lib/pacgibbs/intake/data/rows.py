"""Selecting and joining rows of inputs.

A *column* has one row for each example: a tensor, an array, a table, a sparse matrix or a list.
Inputs are one column, or a tuple or dict of them.
"""

import copy
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import torch
from narwhals.stable.v2 import dependencies
from scipy import sparse
from torch import Tensor

Inputs = Any


def foreign(column: Any) -> Any:
    """A table or a column of polars or Arrow, through narwhals. None for anything else."""
    if type(column).__module__.partition(".")[0] not in ("polars", "pyarrow"):
        return None
    if dependencies.is_polars_lazyframe(column):
        raise ValueError("a LazyFrame has no rows yet. Call collect() on it.")
    wrapped = nw.from_native(column, allow_series=True, pass_through=True)
    return None if wrapped is column else wrapped


def mapped(function: Callable[..., Any], *inputs: Inputs) -> Inputs:
    """`function` applied to each column, or to the matching columns of several inputs."""
    first: Any = inputs[0]
    if isinstance(first, Mapping):
        return {key: mapped(function, *(each[key] for each in inputs)) for key in first}
    if isinstance(first, tuple):
        kind: Any = type(first)
        parts = [mapped(function, *each) for each in zip(*inputs, strict=True)]
        return kind(*parts) if hasattr(first, "_fields") else tuple(parts)
    return function(*inputs)


def columns(inputs: Inputs) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, inputs)
    return found


def length(column: Any) -> int | None:
    """The number of rows, or None for something that has none."""
    if isinstance(column, list):
        return len(column)
    shape: Any = getattr(column, "shape", None) or getattr(foreign(column), "shape", ())
    return int(shape[0]) if len(shape) else None


def is_sparse(column: Any) -> bool:
    return column.layout != torch.strided if isinstance(column, Tensor) else sparse.issparse(column)


def as_scipy(column: Any) -> Any:
    """Either kind of sparse matrix, in a form whose rows are quick to select."""
    if not isinstance(column, Tensor):
        return column.tocsr()
    entries = column.detach().cpu().to_sparse_coo().coalesce()
    if entries.ndim != 2:
        raise ValueError(f"sparse inputs must be a matrix, not of shape {tuple(entries.shape)}")
    return sparse.csr_array((as_numpy(entries.values()), entries.indices().numpy()), entries.shape)


def as_torch_sparse(column: Any) -> Tensor:
    entries = as_scipy(column).tocoo()
    places, values = np.stack([entries.row, entries.col]), torch.tensor(entries.data)
    return torch.sparse_coo_tensor(
        torch.tensor(places), values, entries.shape, check_invariants=False
    ).coalesce()


def as_numpy(column: Any) -> Any:
    if isinstance(column, Tensor):
        column = column.detach().cpu()
        return (column.float() if column.dtype == torch.bfloat16 else column).numpy()
    if isinstance(column, np.ndarray) or (table := foreign(column)) is None:
        return np.asarray(column)
    return table.to_numpy()


def as_tensor(column: Any) -> Any:
    """A dense tensor with the same values and type, or `column` itself if it is not numbers."""
    if isinstance(column, Tensor):
        return column.detach().to_dense()
    try:
        if isinstance(column, list) and column and isinstance(column[0], Tensor):
            return torch.stack(column).detach()
        if isinstance(column, list) and column and hasattr(column[0], "getpixel"):
            return column  # how a picture becomes numbers is for its owner to say
        array = column.toarray() if sparse.issparse(column) else as_numpy(column).copy("C")
        if array.dtype == object and hasattr(column, "iloc"):  # mixed or nullable columns
            array = np.array(column.to_numpy(np.float64, na_value=np.nan), order="C")
        elif array.dtype == object:
            array = array.astype(np.float64)
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))
    except (TypeError, ValueError, RuntimeError):
        return column


def taken(inputs: Inputs, index: slice | Tensor) -> Inputs:
    def take(column: Any) -> Any:
        if isinstance(column, Tensor) and not is_sparse(column):
            flat = isinstance(index, Tensor) and index.ndim == 1 and index.device == column.device
            return column.index_select(0, index) if flat else column[index]  # type: ignore[arg-type]
        where = index if isinstance(index, slice) else index.cpu().numpy()
        if isinstance(column, Tensor):
            return as_torch_sparse(as_scipy(column)[where])
        if isinstance(column, list) and not isinstance(where, slice):
            return [column[i] for i in where]
        if (table := foreign(column)) is not None:
            return table[where].to_native()
        return getattr(column, "iloc", column)[where]  # a table goes by position

    return mapped(take, inputs)


def joined(parts: Sequence[Inputs]) -> Inputs:
    def join(*pieces: Any) -> Any:
        if isinstance(pieces[0], Tensor):
            return torch.cat(pieces)
        if sparse.issparse(pieces[0]):
            return sparse.vstack(pieces, format="csr")
        if isinstance(pieces[0], np.ndarray):
            return np.concatenate(pieces)
        if hasattr(pieces[0], "iloc"):
            import pandas as pd

            return pd.concat(pieces)
        return [row for piece in pieces for row in piece]

    return mapped(join, *parts)


def form(inputs: Inputs) -> Hashable:
    """Equal for inputs that can be joined."""
    return repr(mapped(lambda c: (getattr(c, "shape", ())[1:], getattr(c, "dtype", None)), inputs))


@dataclass(frozen=True)
class Ragged:
    """Inputs whose shapes differ, such as batches padded to different lengths."""

    groups: Sequence[Inputs]  # one for each shape
    group: Tensor  # of each example
    place: Tensor  # in its group


def stacked(parts: Sequence[Inputs]) -> Inputs | Ragged:
    """All the parts, in order, as something that `pieces` can index."""
    groups: dict[Hashable, list[Inputs]] = {}
    numbers: list[Tensor] = []
    for part in parts:
        groups.setdefault(key := form(part), []).append(part)
        numbers.append(torch.full((length(columns(part)[0]) or 0,), list(groups).index(key)))
    if len(groups) == 1:
        return joined(parts)
    group = torch.cat(numbers)
    place = torch.zeros_like(group)
    for number in range(len(groups)):
        place[group == number] = torch.arange(int((group == number).sum()))
    return Ragged([joined(each) for each in groups.values()], group, place)


def each_shape(function: Callable[[Inputs], Inputs], inputs: Inputs | Ragged) -> Inputs | Ragged:
    if isinstance(inputs, Ragged):
        return Ragged([function(each) for each in inputs.groups], inputs.group, inputs.place)
    return function(inputs)


def pieces(inputs: Inputs | Ragged, index: Tensor) -> Iterator[tuple[Any, Inputs]]:
    """The rows that `index` names, a shape at a time, each with its positions in `index`."""
    if not isinstance(inputs, Ragged):
        yield slice(None), taken(inputs, index)
        return
    index = index.cpu()
    for number in inputs.group[index].unique().tolist():
        positions = (inputs.group[index] == number).nonzero()[:, 0]
        yield positions, taken(inputs.groups[number], inputs.place[index[positions]])


def some(inputs: Inputs | Ragged, count: int) -> Inputs:
    """The first few rows of the first shape."""
    return taken(inputs.groups[0] if isinstance(inputs, Ragged) else inputs, slice(count))


def count_of(inputs: Inputs) -> int:
    return length(columns(inputs)[0]) or 0


def copied(inputs: Inputs) -> Inputs:
    """Rows that share no memory with these, so that a model may work on them in place."""

    def own(column: Any) -> Any:
        if isinstance(column, Tensor):
            return column.clone()
        if isinstance(column, list) and column and isinstance(column[0], str):
            return list(column)
        return column if foreign(column) is not None else copy.deepcopy(column)

    return mapped(own, inputs)
