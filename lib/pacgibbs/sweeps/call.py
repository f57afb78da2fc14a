"""`sweep`: from its arguments to runs, and from their records to bounds."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice, product
from typing import Any

import numpy as np
import pandas as pd

from pacgibbs import campaign
from pacgibbs.campaign.executors import Here
from pacgibbs.campaign.planning import seconds
from pacgibbs.certificates.certificate import warn_caller
from pacgibbs.certificates.training import default_epochs
from pacgibbs.engine.signature import matches
from pacgibbs.engine.traits import by_name
from pacgibbs.intake.data.examples import gathered
from pacgibbs.intake.digest import custom_measure
from pacgibbs.intake.fresh import Factory
from pacgibbs.intake.problem import Options, Problem, suits_gpu
from pacgibbs.intake.seen import require_unseen
from pacgibbs.intake.user_loss import Loss
from pacgibbs.measures import Measure
from pacgibbs.protocols import PROTOCOLS
from pacgibbs.support.arguments import explained
from pacgibbs.support.files import cache_folder
from pacgibbs.support.validation import (
    checked,
    one_confidence,
    one_of,
    positive,
    probability,
    whole_number,
)
from pacgibbs.sweeps import rows
from pacgibbs.sweeps.records import Records
from pacgibbs.sweeps.result import Sweep
from pacgibbs.sweeps.runs import SweepCertificate, SweepChain, SweepRun
from pacgibbs.sweeps.subject import subject_of

MOST_RUNS = 100_000
_MOST_WARNINGS = 6  # the table has the rest


@explained
def sweep(
    factory: Factory,
    data: Any,
    test: Any = None,
    *,
    measures: Sequence[str | Measure] = ("risk",),
    alphas: Sequence[float] | None = None,
    betas: Sequence[float] | None = None,
    prior_ratios: Sequence[float] = (0.0,),
    seeds: int | Iterable[int] = 5,
    delta: float = 0.05,
    method: str = "sgld",
    records: str | os.PathLike[str] | None = None,
    jobs: int = 0,
    device: str = "auto",
    scheduler: str = "",
    budget: str = "",
    epochs: int | None = None,
    steps: int | None = None,
    protocol: str = "released",
    loss: Loss | None = None,
    independent_weights: bool = False,
    classes: Iterable[Any] | None = None,
    standardise: bool = False,
    single_output: str | None = None,
    independent_examples: bool = False,
    progress: bool = True,
) -> Sweep:
    """The paper's experiment on your own data: a bound for each measure, α, β, prior and seed.

    Args:
        measures: Names of built-in measures, or your own functions.
        alphas: The concentrations. By default the paper's five, from √m to m.
        betas: With these, each measure becomes β risk + (1 − β) measure.
        prior_ratios: The shares of the examples that the prior reads. 0 gives Corollary 4, and any
            other Corollary 5.
        seeds: A count, or a list.
        method: With "sgld" no bound is a guarantee. With "annealed" each row is a
            `certify_annealed`.
        records: The folder that keeps finished runs. By default it is in the user's cache.
        jobs: Worker processes; 0 for one a core. With 1, a CPU's work stays in this process.
        scheduler: The address of a Dask cluster to use in their place.
        budget: A time limit, such as "2h". The same call then resumes.
        epochs: The length of an SGLD chain: by default 10, or enough for 1,000 steps.
        steps: The length of an annealed certificate.

    Returns:
        A `Sweep`, which is the table of bounds, with its summary, figure and LaTeX.

    Example:
        >>> import torch
        >>> x = torch.randn(600, 3, generator=torch.Generator().manual_seed(0))
        >>> data = x, x[:, 0] > 0
        >>> result = sweep(lambda: torch.nn.Linear(3, 2), data, seeds=1, epochs=5, records="runs")
        >>> len(result.table)
        5
    """
    delta, jobs, limit = one_confidence(delta), whole_number("jobs", jobs), seconds(budget)
    one_of("method", method, ("sgld", "annealed"))
    one_of("protocol", protocol, PROTOCOLS)
    one_of("device", device, ("auto", "cpu", "cuda"))
    if (steps if method == "sgld" else epochs) is not None:
        raise ValueError('epochs goes with method="sgld", and steps with method="annealed"')
    length = None
    if epochs is not None:
        length = whole_number("epochs", epochs, 1)
    if steps is not None:
        length = whole_number("steps", steps, 1)
    axes = _axes(measures, prior_ratios, betas, seeds)
    per_point = 5 if alphas is None else np.size(alphas)
    _require_room(per_point * math.prod(map(len, axes)))
    grid = None if alphas is None else _axis("alphas", positive("alphas", alphas))

    options = Options(
        independent_weights=independent_weights,
        classes=classes,
        standardise=standardise,
        single_output=single_output,
        loss=loss,
        prior_ratio=min(axes[1]),
        device="cpu",
        progress=False,
    )
    examples = gathered(data, independent_examples, progress)
    tested = None if test is None else gathered(test, True, progress, examples.findings.columns)
    subject, problem = subject_of(factory, examples, tested, options)
    trial, runs, unseen = subject.trial(), list[SweepRun](), []
    if method == "sgld" and any(axes[1]):
        unseen = [
            s for each in axes[0] for s in require_unseen(getattr(each, "function", each), examples)
        ]
    for measure, ratio, beta, seed in product(*axes):
        point: dict[str, Any] = dict(subject=subject, measure=measure, seed=seed, protocol=protocol)
        point |= dict(beta=None if measure == "risk" else beta, prior_ratio=ratio, alpha=None)
        runs += _runs_at(point, method, grid, length, independent_examples)

    side_by_side = max(Counter(run.family for run in runs).values())
    if (
        device == "auto"
        and not scheduler
        and not suits_gpu(factory, examples, options, side_by_side)
    ):
        device = "cpu"
    store = campaign.Store(cache_folder() / "sweeps" if records is None else records)  # type: ignore[arg-type]
    found = Records(_signed(runs, trial), problem, store, device)
    # A lone worker would only add the seconds that it takes to start.
    here = Here() if jobs == 1 and device == "cpu" and not scheduler else None
    computed = found.compute(
        limit, jobs=jobs, scheduler=scheduler, executor=here, progress=progress
    )
    table = rows.table_of(found, axes[2], delta)
    _warn(table)
    for sentence in unseen:
        warn_caller(sentence)
    return Sweep(table.assign(warnings=table.warnings.map(" ".join)), delta, computed, found)


def _axes(measures: Any, prior_ratios: Any, betas: Any, seeds: Any) -> list[list[Any]]:
    named = [measures] if isinstance(measures, str) or callable(measures) else measures
    named = list(map(by_name, named))
    ratios = checked("prior_ratios", prior_ratios, "lie in [0, 1)", lambda x: (x >= 0) & (x < 1))
    listed = seeds if isinstance(seeds, Iterable) else range(whole_number("seeds", seeds, 1))
    listed = list(islice(listed, MOST_RUNS + 1))
    _require_room(len(listed))
    return [
        _axis("measures", [custom_measure(m, thorough=True) if callable(m) else m for m in named]),
        _axis("prior_ratios", ratios),
        [None] if betas is None else _axis("betas", probability("betas", betas)),
        _axis("seeds", [whole_number("seeds", seed) for seed in listed]),
    ]


def _require_room(bounds: int) -> None:
    if bounds > MOST_RUNS:
        raise ValueError(
            f"a sweep has at most {MOST_RUNS:,} rows, and this one would have more. `seeds` is a "
            "count: to name one seed, pass it in a list."
        )


def _axis(name: str, values: Any) -> list[Any]:
    listed = np.ravel(values).tolist() if isinstance(values, np.ndarray) else list(values)
    if not listed:
        raise ValueError(f"{name} is empty")
    return list(dict.fromkeys(listed))


def _runs_at(
    point: dict[str, Any],
    method: str,
    alphas: list[float] | None,
    length: int | None,
    declared: bool,
) -> list[SweepRun]:
    m = SweepRun(**point).m
    kinds: list[SweepRun] = [SweepCertificate(steps=length, independent_examples=declared, **point)]
    if method == "sgld":
        roles = ["posterior", "prior"] if point["prior_ratio"] else ["posterior"]
        kinds = [SweepChain(role=r, epochs=length or default_epochs(m), **point) for r in roles]
    alphas = alphas or [m ** (1 / 2 + i / 8) for i in range(5)]
    return [replace(run, alpha=alpha) for run, alpha in product(kinds, alphas)]


def _signed(runs: Sequence[SweepRun], trial: Problem) -> list[SweepRun]:
    """With what their code computes here. A bad measure is refused now, and not in a worker."""
    known: dict[Any, dict[str, Any]] = {}
    for measure, run in {run.measure: run for run in runs}.items():
        trial.require_suits(run.labels["measure"], run.nu.traits)
        signature = run.signature_on(trial)
        random = not isinstance(measure, str) and not matches(signature, run.signature_on(trial, 1))
        known[measure] = {"signature": signature, "is_random": random}
    return [replace(run, **known[run.measure]) for run in runs]


def _warn(table: pd.DataFrame) -> None:
    lost = table.reason[table.bound.isna() & (table.reason != rows.NO_BOUND["missing"])]
    kinds: dict[str, list[str]] = {}  # sentences that differ only in their numbers are one warning
    for sentence in (*lost, *(sentence for said in table.warnings for sentence in said)):
        kinds.setdefault(re.sub(r"\d[\d.e+-]*", "", sentence), []).append(sentence)
    for alike in sorted(kinds.values(), key=len, reverse=True)[:_MOST_WARNINGS]:
        if len(set(alike)) > 1:
            warn_caller(f"In {len(alike)} of {len(table)} rows, such as this: {alike[0]}")
        elif len(alike) < len(table):
            warn_caller(f"In {len(alike)} of {len(table)} rows: {alike[0]}")
        else:
            warn_caller(alike[0])
    if len(kinds) > _MOST_WARNINGS:
        warn_caller(f"There are {len(kinds) - _MOST_WARNINGS} more warnings, in the table.")
