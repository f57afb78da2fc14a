"""From records to tables of bounds. What is missing or diverged stays in the table, as NaN."""

import warnings
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any

import numpy as np
import pandas as pd

from pacgibbs.bounds import (
    NegativeBudgetWarning,
    gibbs_bound,
    gibbs_budget,
    gibbs_complexity,
    kl,
    kl_inverse,
)
from pacgibbs.experiments.feature_family import UPRIGHT_PRICE
from pacgibbs.small_data.holdout_bounds import binomial_tail_bound

# A prior can serve a posterior only if it has the same examples and the very same measure.
_SHARED = (
    "dataset",
    "source",
    "protocol",
    "seed",
    "measure",
    "code",
    "needs",
    "beta",
    "prior_ratio",
    "m",
)


def where_known(bound: Callable[..., Any], *columns: pd.Series, **constants: Any) -> pd.Series:
    """`bound` applied to the rows that have all their inputs, and NaN for the others.

    Negative budgets raise no warning here. Count them with `negative_budget` instead.
    """
    known = pd.concat(columns, axis=1).notna().all(axis=1)
    result = pd.Series(np.nan, index=known.index)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", NegativeBudgetWarning)
        result[known] = bound(*(column[known].to_numpy(float) for column in columns), **constants)
    return result


def negative_budget(rows: pd.DataFrame, delta: float) -> pd.Series:
    return where_known(gibbs_budget, rows.complexity, rows.m, delta=delta) < 0


def with_priors(chains: pd.DataFrame, prior_ratio: float) -> pd.DataFrame:
    """Each posterior beside each of its priors, whose columns end in `_prime` (h′, α′)."""
    chains = chains[chains.prior_ratio == prior_ratio]
    posteriors, priors = chains[chains.role == "posterior"], chains[chains.role == "prior"]
    return posteriors.merge(
        priors, on=[name for name in _SHARED if name in chains], suffixes=("", "_prime")
    )


def tightest(pairs: pd.DataFrame) -> pd.DataFrame:
    """For each posterior the prior with the smallest bound, once all its priors have run.

    This is the paper's choice. It pays no union bound, so the result is optimistic.
    """
    waiting = (pairs.status_prime == "missing").groupby(pairs.key).transform("any")
    pairs = pairs.assign(bound=pairs.bound.mask(waiting), complexity=pairs.complexity.mask(waiting))
    return pairs.sort_values("bound", kind="stable").drop_duplicates("key").sort_index()


def corollary_4(chains: pd.DataFrame, delta: float, clips: bool = True) -> pd.DataFrame:
    """The posteriors that have no learned prior, with their `complexity` and `bound`.

    The paper `clips` a negative budget to 0. Otherwise such a row has no bound.
    """
    rows = chains[(chains.role == "posterior") & (chains.prior_ratio == 0)]
    complexity = gibbs_complexity(alpha=rows.alpha, nu=rows.nu, nu_prime=rows.uniform_nu)
    return _with_bound(rows, complexity, delta, clips)


def corollary_5(
    chains: pd.DataFrame, prior_ratio: float, delta: float, clips: bool = True
) -> pd.DataFrame:
    """The posteriors that have a learned prior, each with its tightest one."""
    pairs = with_priors(chains, prior_ratio)
    return tightest(_with_bound(pairs, learned_complexity(pairs), delta, clips))


def learned_complexity(p: pd.DataFrame) -> pd.Series:
    """Corollary 5's c, for each pair of a posterior and a prior."""
    return gibbs_complexity(
        alpha=p.alpha,
        nu=p.nu,
        nu_prime=p.nu_prime,
        prior_alpha=p.alpha_prime,
        prior_nu=p.prior_nu,
        prior_nu_prime=p.prior_nu_prime,
    )


def _with_bound(
    rows: pd.DataFrame, complexity: pd.Series, delta: float, clips: bool
) -> pd.DataFrame:
    bound = where_known(gibbs_bound, rows.sample_error, complexity, rows.m, delta=delta)
    rows = rows.assign(complexity=complexity, bound=bound, delta=delta)
    return rows if clips else rows.assign(bound=bound.mask(negative_budget(rows, delta)))


def certificates_at(rows: pd.DataFrame, delta: float, alternatives: int = 1) -> pd.DataFrame:
    """Certificates' records, with each bound as it is at this δ, shared among `alternatives`.

    A posterior may be tuned for any δ, so the same model and the same counts serve every other.
    One for upright images also pays here for the constants of that step.
    """
    share = delta / alternatives
    # The Gibbs formula has δ² where the others have δ.
    nats = np.log(rows.delta / share) * (1 + rows.certifier.isin(["gibbs", "stuck"]))
    nats += UPRIGHT_PRICE * rows.get("is_upright", pd.Series(False, rows.index)).eq(True)
    budget = where_known(kl, rows.empirical_risk, rows.bound) + nats / rows.n
    bound = where_known(kl_inverse, rows.empirical_risk, budget.where(budget >= 0))
    errors = (rows.empirical_risk * rows.n).round()
    tail = where_known(binomial_tail_bound, errors, rows.n, delta=share)
    bound = bound.mask(rows.certifier == "holdout", tail)
    return rows.assign(bound=rows.bound.where(nats == 0, bound), delta=delta)


def summarise(rows: pd.DataFrame, by: Sequence[str]) -> pd.DataFrame:
    """Mean and population deviation over the seeds that have a bound, as in the paper.

    The rows' δ goes with them, so that a figure can state that of the bounds which it draws.
    """
    values = pd.DataFrame(
        {"bound": rows.bound, "test_risk": rows.test_error.where(rows.bound.notna())}
    )
    groups = values.groupby([rows[name] for name in by], sort=False, dropna=False)
    mean, deviation = groups.mean(), groups.std(ddof=0)
    columns = {
        "bound_mean": mean.bound,
        "bound_sd": deviation.bound,
        "test_risk_mean": mean.test_risk,
        "test_risk_sd": deviation.test_risk,
        "runs": groups.bound.count(),
    }
    summary, delta = pd.DataFrame(columns).reset_index(), delta_of(rows)
    return summary if delta is None else summary.assign(delta=delta)


def delta_of(table: pd.DataFrame) -> float | None:
    found = table.delta.dropna().unique().tolist() if "delta" in table else []
    if len(found) > 1:
        raise ValueError(f"these bounds have several δ, {found}. Run the cells above them again.")
    return float(found[0]) if len(found) else None


def furthest_zoo(rows: pd.DataFrame) -> pd.DataFrame:
    """Leave out every zoo but the one with the most finished runs. On a tie the larger stays."""
    finished = (rows.status != "missing").groupby(rows.zoo_size).sum()
    sizes = finished.index[finished == finished.max()]
    return rows[
        rows.zoo_size.isna() | (rows.zoo_size == (sizes.max() if finished.any() else sizes.min()))
    ]


def published(name: str) -> pd.DataFrame:
    """One of the authors' own tables, for reference. See published/README.md."""
    with (resources.files("pacgibbs") / "published" / f"{name}.csv").open() as file:
        return pd.read_csv(file)
