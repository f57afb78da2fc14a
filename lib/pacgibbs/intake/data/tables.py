"""What a table knows of itself: its columns' names and, in pandas, its index.

narwhals speaks to polars and Arrow. pandas is spoken to directly, since it allows more.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import narwhals.stable.v2 as nw
from narwhals.stable.v2 import dependencies

from pacgibbs.intake.data import rows
from pacgibbs.intake.data.rows import Inputs, foreign

Names = list[Any]


def names_of(column: Any) -> Names | None:
    """Those of a table's columns, as JSON can hold them. None if it is no table."""
    if dependencies.is_pandas_dataframe(column):
        return [name if isinstance(name, int) else str(name) for name in column.columns.tolist()]
    table = foreign(column)
    return table.columns if isinstance(table, nw.DataFrame) else None


def selected(table: Any, places: Sequence[int]) -> Any:
    """The table with only these columns, in this order."""
    wrapped = foreign(table)
    return table.iloc[:, places] if wrapped is None else wrapped[:, list(places)].to_native()


def series_of(table: Any) -> list[Any]:
    if (wrapped := foreign(table)) is None:
        return [table.iloc[:, place] for place in range(table.shape[1])]
    return [each.to_numpy() for each in wrapped.iter_columns()]


def categories_of(labels: Any) -> tuple[Any, ...] | None:
    """The words of a categorical column, in its order. Only pandas and an Enum keep an order."""
    if (wrapped := foreign(labels)) is not None:
        column = wrapped[:, 0] if isinstance(wrapped, nw.DataFrame) else wrapped
        return tuple(column.dtype.categories) if isinstance(column.dtype, nw.Enum) else None
    column = labels.iloc[:, 0] if dependencies.is_pandas_dataframe(labels) else labels
    names = getattr(getattr(column, "dtype", None), "categories", None)
    return None if names is None or names.dtype.kind in "biuf" else tuple(names)


def in_order(column: Any, expected: Sequence[Names]) -> Any:
    """A table with its columns matched by name to one of `expected`. Anything else stays."""
    if (names := names_of(column)) is None or not expected or names in expected:
        return column
    for wanted in expected:
        if Counter(wanted) == Counter(names) and len(set(names)) == len(names):
            return selected(column, [names.index(name) for name in wanted])
    raise ValueError(f"the table has other columns than expected: {difference(names, expected[0])}")


def difference(names: Names, wanted: Names) -> str:
    lacking, extra = [n for n in wanted if n not in names], [n for n in names if n not in wanted]
    parts = []
    if lacking:
        parts.append(f"it lacks {lacking[:5]}")
    if extra:
        parts.append(f"it adds {extra[:5]}")
    return " and ".join(parts) or f"its order is {names[:8]}, and not {wanted[:8]}"


def require_same_rows(columns: Sequence[Any]) -> None:
    """Rows go by position, so pandas' indices must not say that they go otherwise.

    A plain count from 0 says nothing, unless the other index is a shuffle of it.
    """
    indices = [each.index for each in columns if hasattr(each, "iloc")]
    for one, other in ((indices[0], each) for each in indices[1:] if not each.equals(indices[0])):
        counts = any(each.tolist() == list(range(len(each))) for each in (one, other))
        if len(one) == len(other) and (not counts or one.isin(other).all()):
            row = next(i for i, (a, b) in enumerate(zip(one, other, strict=True)) if a != b)
            mine, theirs = (each[row : row + 1].tolist()[0] for each in (one, other))
            raise ValueError(
                f"the inputs and the labels disagree on their rows: row {row} has the index "
                f"{mine!r} in one and {theirs!r} in the other. To match them by index, pass "
                "y.loc[x.index]. To match them by position, pass y.to_numpy()."
            )


class Headings:
    """What the tables of one pass have shown. Columns go in the order that was expected, or else
    in that of the first block.
    """

    def __init__(self, columns: Sequence[Names]) -> None:
        self.columns = list(columns)
        self.categories: tuple[Any, ...] | None = None  # if the labels are a column of words

    def matched(self, inputs: Inputs, labels: Any) -> Inputs:
        parts = rows.columns(inputs)
        require_same_rows([*parts, labels])
        self.categories = self.categories or categories_of(labels)
        if not self.columns:
            self.columns = [names for names in map(names_of, parts) if names is not None]
        return rows.mapped(lambda column: in_order(column, self.columns), inputs)
