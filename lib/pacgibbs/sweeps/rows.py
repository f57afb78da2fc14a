"""From a sweep's records to its table: each row's bound, or why it has none, and its warnings."""

import math
from typing import Any

import pandas as pd

from pacgibbs.bounds import kl_inverse
from pacgibbs.campaign.table import tabulate
from pacgibbs.certificates import sgld
from pacgibbs.certificates.explanation import LEARNED_NOTHING
from pacgibbs.certificates.trained import blind_total, score_trained
from pacgibbs.experiments import tables
from pacgibbs.intake.problem import training_context
from pacgibbs.support.prices import price
from pacgibbs.support.randomness import stream
from pacgibbs.sweeps.records import Records
from pacgibbs.sweeps.runs import SweepChain

COLUMNS = [
    *("measure", "alpha", "beta", "prior_ratio", "seed", "bound", "empirical_risk", "test_risk"),
    *("rigorous", "complexity", "m", "delta", "prior_alpha", "negative_budget", "status", "key"),
    *("measure_value", "reason", "warnings"),
]
APPROXIMATE = "SGLD only approximates the exact draws that the theorem needs."
NO_BOUND = {
    "missing": "It has not run yet.",
    "diverged": "A chain diverged. Check that the measure is bounded below, and scale the inputs.",
    "negative_budget": "It has no bound: " + sgld.NEGATIVE_BUDGET.format(""),
}


def table_of(records: Records, betas: list[Any], delta: float) -> pd.DataFrame:
    """`warnings` holds a tuple of sentences for each row."""
    runs = tabulate((run, records.found.get(key)) for key, run in records.runs.items())
    sampled = isinstance(next(iter(records.runs.values())), SweepChain)
    rows = _sampled(runs, records, delta) if sampled else _certified(runs, records, delta)
    why = rows.status.mask(rows.negative_budget, "negative_budget")
    if "status_prime" in rows:  # a posterior has no bound without its prior
        why = why.mask(rows.bound.isna() & (why == "done"), rows.status_prime)
    doubted = rows.warnings.map(" ".join).where(~rows.rigorous, "")
    rows["reason"] = why.map(NO_BOUND).fillna(APPROXIMATE if sampled else doubted)
    rows = rows.rename(columns={"sample_error": "empirical_risk", "test_error": "test_risk"})
    return _ordered(rows.assign(delta=delta), betas, runs)


def _sampled(chains: pd.DataFrame, records: Records, delta: float) -> pd.DataFrame:
    """Corollary 4, or Corollary 5 with the tightest α′, as in the paper."""
    parts = [
        tables.corollary_5(chains, ratio, delta, False)
        if ratio
        else tables.corollary_4(chains, delta, False)
        for ratio in chains.prior_ratio.unique()
    ]
    rows = pd.concat(parts, ignore_index=True).rename(columns={"alpha_prime": "prior_alpha"})
    rows = rows.assign(rigorous=False, negative_budget=tables.negative_budget(rows, delta))
    if not len(done := rows[rows.status == "done"]):
        return rows.assign(warnings=[()] * len(rows))
    # The checks of a direct call, on the whole sample. They concern the model and the data, so the
    # most accurate network stands for the rest.
    best = records.runs[done.key.loc[done.sample_error.idxmin()]]
    problem, arrays = records.problem(best), records.store.read_weights(best)
    with training_context(stream("checks")):
        one, other = (problem.model.initial(stream(role)) for role in ("start", "second start"))
        weights = one if arrays is None else one.new_tensor(arrays["weights"])
        scored = score_trained(problem, weights)
    shared = (*scored.doubts, *scored.warnings)
    blind_risk = blind_total(scored) / scored.count.n
    # Another seed's chain stands in for the second chain of `certify_gibbs`.
    point = ["measure", "code", "beta", "prior_ratio", "alpha"]
    groups = done.groupby(point, dropna=False)
    second = (
        groups[["nu", "sample_error"]].shift(1).fillna(groups[["nu", "sample_error"]].shift(-1))
    )

    def said(row: Any) -> tuple[str, ...]:
        if row.status != "done":
            return ()
        found = sgld.stillness(row.distance_moved, float((one - other).norm()))
        if 0 < blind_risk <= row.sample_error:
            found += (LEARNED_NOTHING.partition(" explain()")[0],)
        nu, error = second.loc[row.Index]
        if not math.isnan(nu):
            # Seeds have their own splits and references, and then their μ need not agree.
            alike = (
                not row.prior_ratio and row.measure not in ("dist_fro", "dist_l2") and not row.code
            )
            mu_gap = row.alpha * (row.nu - nu) if alike else 0.0
            found += sgld.disagreement(mu_gap, row.sample_error, error, len(one))
        return tuple(dict.fromkeys((*shared, *found)))

    return rows.assign(warnings=[said(row) for row in rows.itertuples()])


def _certified(rows: pd.DataFrame, records: Records, delta: float) -> pd.DataFrame:
    budget = (rows.complexity + rows.m.map(lambda m: price(m, delta))) / rows.m
    bound = tables.where_known(kl_inverse, rows.sample_error, budget)
    # A record may be older than a check of the data.
    doubts = records.problem(next(iter(records.runs.values()))).examples.findings.doubts
    said = [
        tuple(dict.fromkeys((*doubts, *each))) if isinstance(each, list) else ()
        for each in rows.warnings
    ]
    rigorous = rows.rigorous.eq(True) & (not doubts)
    return rows.assign(bound=bound, rigorous=rigorous, negative_budget=False, warnings=said)


def _ordered(table: pd.DataFrame, betas: list[Any], runs: pd.DataFrame) -> pd.DataFrame:
    """In the order of the arguments. The risk is the same at every β, so it ran only once."""
    shared = (table.measure.str.startswith("risk")) & (table.code == "")
    copies = [table[shared].assign(beta=math.nan if beta is None else beta) for beta in betas]
    table = pd.concat([table[~shared], *copies])
    table["place"] = table.measure.map({name: i for i, name in enumerate(runs.measure.unique())})
    table = table.sort_values(["place", "prior_ratio", "beta", "alpha", "seed"], ignore_index=True)
    return table.reindex(columns=COLUMNS)
