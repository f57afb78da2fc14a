"""From the meta-learners' records to bounds on each task, and to their means."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from pacgibbs.bounds import catoni_bound
from pacgibbs.small_data.generic import generic_bound, pac_bayes_kl_bound, unproven_kl_conjecture
from pacgibbs.small_data.holdout_bounds import binomial_tail_bound, chernoff_bound
from pacgibbs.small_data.settings import DELTA

POINT = ["learner", "post_hoc", "N", "method", "proportion"]


def _scored_points(run: Any) -> int:
    return run.n - round(run.proportion * run.n)


def _arguments(run: Any, scores: dict[str, Any]) -> tuple[Any, Any, int, float]:
    return scores["empirical_risk"], scores["kl"], _scored_points(run), DELTA


def _bounds(run: Any, scores: dict[str, Any]) -> dict[str, Any]:
    if run.objective == "test_set":
        given = scores["errors"], _scored_points(run), DELTA
        return {"binomial_tail": binomial_tail_bound(*given), "chernoff": chernoff_bound(*given)}
    arguments = _arguments(run, scores)
    if run.objective == "catoni":
        return {"catoni": catoni_bound(*arguments, run.beta)}
    if run.objective == "learned_convex":
        from pacgibbs.small_data.convex import comparator  # the only part that needs torch

        return {"learned_convex": generic_bound(*arguments, comparator(run.convex))}
    conjectured = run.objective.startswith("conjectured")
    return {
        run.objective: (unproven_kl_conjecture if conjectured else pac_bayes_kl_bound)(*arguments)
    }


def _frames(run: Any) -> Iterator[pd.DataFrame]:
    for post_hoc, scores in (("yes", run.refined), ("no", run.trained)):
        limit: Any = np.nan
        if run.status == "done":
            bounds, risk = _bounds(run, scores), scores["true_risk"]
            if "kl" in scores:
                limit = unproven_kl_conjecture(*_arguments(run, scores))
        else:
            methods = (
                ("binomial_tail", "chernoff") if run.objective == "test_set" else (run.objective,)
            )
            bounds, risk = dict.fromkeys(methods, np.nan), [np.nan]
        for method, bound in bounds.items():
            point = (run.learner, post_hoc, run.n, method, float(run.proportion))
            columns = {
                "task": range(len(risk)),
                "bound": bound,
                "risk": risk,
                "unproven_limit": limit,
            }
            yield pd.DataFrame(dict(zip(POINT, point, strict=True)) | columns)


def per_task(runs: pd.DataFrame) -> pd.DataFrame:
    """A row for each method and task. A missing or diverged run has one row of NaN instead."""
    return pd.concat(
        [each for run in runs.itertuples() for each in _frames(run)], ignore_index=True
    )


def means(tasks: pd.DataFrame) -> pd.DataFrame:
    """The mean bound and true risk with their standard errors, in the published table's form."""
    long = tasks.melt(POINT, ["bound", "risk"], var_name="quantity")
    groups = long.groupby([*POINT[:3], "quantity", *POINT[3:]], sort=False).value
    return groups.agg(mean="mean", standard_error="sem").reset_index().assign(delta=DELTA)
