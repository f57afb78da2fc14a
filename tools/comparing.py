"""Holding recomputed runs to the committed ones.

Rounding differs between processors, and a chain then drifts to where another seed might have ended.
So a run is judged against the range of its point's seeds. One run may leave that range by luck, but
a fault moves every seed the same way. A point differs only if all its seeds do so.

The search for a step size can also fall the other way, and the chain is then not comparable.
That is a fault only if it happens in most of the runs.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from pacgibbs.campaign import Run, Store
from pacgibbs.campaign.store import Record
from tools.notebooks import Notebook

CONFIRMING = 5
_WIDTHS, _SHARE = 2, 0.1  # a range is widened by this many of its widths, and this share of a value
_FLOORS = {"error": 0.02, "bound": 0.01}  # and by these, for a quantity whose name has the word
_LEAST = 1e-3
_MOST_SEEDS = 20  # of a zoo's many trainings
_OF_A_CHAIN = "nu", "sample_error", "distance_moved", "dist_fro", "dist_l2", "par_norm"
Values = dict[str, float]

# Which of its notebook's runs a figure shows, where that is not all of them.
_SHOWN: dict[int | str, Callable[[Any], bool]] = {
    5: lambda run: not run.prior_ratio,
    6: lambda run: bool(run.prior_ratio),
    7: lambda run: run.kind == "zoo",
    **dict.fromkeys(range(8, 12), lambda run: run.kind == "chain"),
    "audit_sampler": lambda run: False,
    "audit_stuck": lambda run: run.kind == "stuck_chain",
    "audit_neural": lambda run: run.kind == "probe",
    "certificates": lambda run: getattr(run, "certifier", "stuck") != "stuck",
    "annealed_alpha": lambda run: run.alpha is not None,
    "annealed_measures": lambda run: getattr(run, "weight", None) is not None,
    "annealed_sizes": lambda run: run.kind == "certificate" and run.data.examples < 60_000,
    "measure_ranks": lambda run: run.kind == "measures",
    "protocols": lambda run: run.kind == "chain" and not run.variant,
    "neural_curve": lambda run: run.kind == "rivals",
}


def by_figure(
    notebooks: Iterable[Notebook], grids: Mapping[str, Sequence[Run]]
) -> dict[str, list[Run]]:
    """`grids` has each notebook's runs, by its file name."""
    found = {}
    for notebook in notebooks:
        for figure in notebook.figures:
            label = f"Figure {figure}" if isinstance(figure, int) else figure
            found[label] = list(filter(_SHOWN.get(figure), grids[notebook.path.name]))
    return found


def point_of(run: Run) -> str:
    """Equal for runs that differ only in their seed."""

    def without_seeds(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {k: without_seeds(v) for k, v in value.items() if k not in ("seed", "number")}

    return json.dumps(without_seeds(run.description))


def points_of(runs: Iterable[Run], store: Store) -> dict[str, dict[Run, Record]]:
    """The runs that have a record, by their point."""
    points: dict[str, dict[Run, Record]] = {}
    for run in runs:
        own = points.setdefault(point_of(run), {})
        if len(own) < _MOST_SEEDS and (record := store.read(run)):
            own[run] = record
    return {point: own for point, own in points.items() if own}


def values_of(run: Run, record: Record) -> Values:
    """The few numbers by which a run is judged."""
    found = record.measurements
    if found.get("diverged") or "refusal" in found:
        return {}
    if run.kind == "zoo":
        return {
            f"last {side}_error": found[f"{side}_errors"][-1] for side in ("train", "validation")
        }
    if run.kind == "convex":
        return {"bound": found["bounds"][-1]}
    if run.kind == "meta":
        return {"true error": float(np.mean(found["refined"]["true_risk"]))}
    if run.kind == "exact_gibbs":
        return {"bound": float(np.mean(found["chosen_on_other_tasks"]["catoni"]))}
    names = _OF_A_CHAIN if run.kind == "chain" else ("bound", "sample_error", "test_error")
    return {name: found[name] for name in names if name in found}


def departures(new: Values, committed: Sequence[Values]) -> set[str]:
    """Each quantity that lies outside its seeds' widened range, with the direction."""
    found = set()
    for name, value in new.items():
        if not (known := [each[name] for each in committed if name in each]):
            continue
        low, high = min(known), max(known)
        floor = next((each for word, each in _FLOORS.items() if word in name), _LEAST)
        slack = _WIDTHS * (high - low) + _SHARE * abs(high) + floor
        if value > high + slack:
            found.add(f"{name} is higher")
        elif value < low - slack:
            found.add(f"{name} is lower")
    if not new and all(committed):
        found.add("it diverges or is refused")
    return found


def do_agree(seeds: Sequence[Values]) -> bool:
    """Whether these lie close enough together for a fault to show."""
    if not all(seeds):
        return False
    columns = np.array([list(each.values()) for each in seeds])
    return bool((np.ptp(columns, axis=0) <= 0.15 * np.abs(columns).max(0) + 0.01).all())


def departures_among(run: Run, new: Record, committed: Iterable[Record]) -> set[str]:
    committed = list(committed)
    if has_another_step(new, committed):
        return set()
    return departures(values_of(run, new), [values_of(run, each) for each in committed])


def has_another_step(new: Record, committed: Iterable[Record]) -> bool:
    steps = [each.measurements.get("step_size") for each in committed]
    return new.measurements.get("step_size") not in steps


def false_alarm_rate(points: Iterable[Mapping[Run, Record]]) -> float:
    """The chance that a point whose five seeds agree confirms a fault by luck, by a bootstrap.

    Both the committed and the new runs are drawn from the point's seeds. That errs on the high
    side: draws with repeats span a narrower range, and a real repeat differs only by rounding.
    """
    draws = Counter(frozenset(each) for each in product(range(CONFIRMING), repeat=CONFIRMING))
    alarms, weights = [], []
    for point in (each for each in points if len(each) == CONFIRMING):
        run, records = next(iter(point)), list(point.values())
        for drawn, weight in draws.items():
            committed = [records[i] for i in drawn]
            if do_agree([values_of(run, each) for each in committed]):
                found = Counter(d for new in records for d in departures_among(run, new, committed))
                alarms.append((max(found.values(), default=0) / CONFIRMING) ** CONFIRMING)
                weights.append(weight)
    return float(np.average(alarms, weights=weights)) if alarms else np.nan


@dataclass(frozen=True)
class Repeat:
    """A run that both stores have."""

    run: Run
    old: Record
    new: Record
    departures: set[str]
    needed: int  # how many of its point's seeds must depart alike
    has_another_step: bool = False

    @property
    def is_identical(self) -> bool:
        return self.old.measurements == self.new.measurements


def repeats_of(runs: Sequence[Run], new: Store, committed: Store) -> list[Repeat]:
    again = [(run, record) for run in dict.fromkeys(runs) if (record := new.read(run))]
    wanted = {point_of(run) for run, _ in again}
    points = points_of((run for run in runs if point_of(run) in wanted), committed) if again else {}
    found = []
    for run, record in again:
        if old := committed.read(run):
            own = points[point_of(run)] | {run: old}
            departed = departures_among(run, record, own.values())
            needed, other_step = min(CONFIRMING, len(own)), has_another_step(record, own.values())
            found.append(Repeat(run, old, record, departed, needed, other_step))
    return found


def faults_of(repeats: Sequence[Repeat]) -> list[str]:
    """What is confirmed. ν at the prior's draw rests on no chain, so there one run is enough."""
    counts = Counter((point_of(r.run), each) for r in repeats for each in r.departures)
    faults = []
    for repeat in repeats:
        run, point = repeat.run, point_of(repeat.run)
        found = [each for each in repeat.departures if counts[point, each] >= repeat.needed]
        old, new = (each.measurements.get("uniform_nu") for each in (repeat.old, repeat.new))
        if old and new and not run.needs and not np.isclose(new, old, 1e-3, 1e-5):
            found.append("ν at the prior's draw has changed")
        faults += [f"{each} in {run.kind} {run.key}" for each in sorted(found)]
    searched = {point_of(r.run): r for r in repeats if "step_size" in r.old.measurements}.values()
    if (moved := sum(each.has_another_step for each in searched)) > max(2, len(searched) / 2):
        faults.append(f"{moved} of {len(searched)} points found another step size")
    return faults


def verdict_of(runs: Sequence[Run], repeats: Sequence[Repeat], why_not: str) -> str:
    if not runs:
        return "not tried: its notebook computes it, and `make test` checks that"
    if not repeats:
        return f"not tried: {why_not}"
    count = f"{len(repeats)} of {len(set(runs)):,} runs"
    if faults := faults_of(repeats):
        return f"differs ({count}): {faults[0]}"
    if all(each.is_identical for each in repeats):
        return f"identical ({count})"
    if alone := sum(bool(each.departures or each.has_another_step) for each in repeats):
        count += f"; {alone} outside it, unconfirmed"
    return f"within the seeds' spread ({count})"


def verdicts(figures: Mapping[str, Sequence[Run]], new: Store, committed: Store) -> dict[str, str]:
    why_not = "none of its runs here is among the committed ones"
    return {
        figure: verdict_of(runs, repeats_of(runs, new, committed), why_not)
        for figure, runs in figures.items()
    }


def needs_a_zoo(run: Run) -> bool:
    return getattr(run, "predictor", None) is not None
