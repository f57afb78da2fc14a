"""Runs and their records as a table. What is missing or diverged stays in it, as NaN."""

import math
from collections.abc import Iterable

import pandas as pd

from pacgibbs.campaign.run import Run
from pacgibbs.campaign.store import Record


def tabulate(results: Iterable[tuple[Run, Record | None]]) -> pd.DataFrame:
    """One row for each run: its settings, its measurements, and a status."""
    rows = []
    for run, record in results:
        row = {
            name: value for name, value in run.description.items() if not isinstance(value, dict)
        }
        row |= {"key": run.key, "status": "missing", **dict.fromkeys(run.measured, math.nan)}
        row |= run.labels
        if record:
            row |= record.measurements
            row["status"] = "diverged" if row.pop("diverged", False) else "done"
        rows.append(row)
    table = pd.DataFrame(rows)
    return _told_apart(table) if {"measure", "code"} <= set(table) else table


def _told_apart(table: pd.DataFrame) -> pd.DataFrame:
    """Number the measures that share a name, such as two lambdas or two partials."""
    codes = table.code.fillna("").groupby(table.measure, dropna=False)
    number = codes.transform(lambda own: pd.factorize(own)[0] + 1)
    numbered = table.measure + " (" + number.astype(str) + ")"
    return table.assign(measure=numbered.where(codes.transform("nunique") > 1, table.measure))
