"""The results that prose quotes, held to the records.

A text cell's metadata lists `quotes`: an f-string's field for each result, in the order of the
text. Each is evaluated where its cell stands, with the notebook's own variables and with `plotted`.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from pacgibbs.support.printing import rounded_up
from tools.notebooks import ROOT


def plotted(figure: str, column: str = "bound_mean", **where: Any) -> pd.Series:
    """A column of a committed figure's CSV, in the rows that have these values."""
    rows = pd.read_csv(ROOT / "paper_figures" / f"{figure}.csv")
    for name, value in where.items():
        rows = rows[rows[name].isin(value if isinstance(value, list) else [value])]
    return rows[column]


def up(bound: Any, digits: int = 3) -> float:
    """A guarantee is never quoted below its value."""
    return rounded_up(bound.item() if isinstance(bound, pd.Series) else bound, digits)


def value_of(quote: str, namespace: Mapping[str, Any]) -> str:
    expression, _, form = quote.rpartition(":")
    value = eval(expression, {"plotted": plotted, "up": up, **namespace})
    return format(value.item() if isinstance(value, pd.Series) else value, form).replace("-", "−")


def stale(text: str, quotes: Iterable[str], namespace: Mapping[str, Any]) -> list[str]:
    """The values that the text does not give, each as a whole number and in its turn."""
    lacking, place = [], 0
    for quote in quotes:
        value = value_of(quote, namespace)
        whole = re.compile(rf"(?<![\d.,−]){re.escape(value)}(?![.,]?\d)")
        if found := whole.search(text, place):
            place = found.end()
        else:
            lacking.append(f"{value}, from {quote}")
    return lacking
