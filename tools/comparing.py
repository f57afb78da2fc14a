"""Holding recomputed runs to the committed ones.

If both records come from an exact platform, every measurement must agree to the last bit; or, if
only one had AVX-512, to 13 digits, since torch then adds a float64 softmax in another order.
Otherwise rounding sends a chain another way, as likely up as down, while a fault moves the runs
alike. So their differences are pooled, in one signed-rank test for each plotted quantity.
"""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pacgibbs.bounds import gibbs_budget, gibbs_complexity, kl_inverse
from pacgibbs.campaign import Run, Store
from pacgibbs.campaign.store import Record
from tools.notebooks import Notebook

FALSE_ALARMS = 0.009  # over all the quantities
QUANTITIES = "test error", "training error", "bound", "ν", "ν on the prior's sample"
FEWEST = 11  # differences. With fewer, even those of one sign could be chance.
_MOST_SEEDS = 20  # of a zoo's many trainings
_AXES = "dataset", "measure", "alpha_index", "beta", "prior_ratio"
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
            found[label_of(figure)] = list(filter(_SHOWN.get(figure), grids[notebook.path.name]))
    return found


def label_of(figure: int | str) -> str:
    return f"Figure {figure}" if isinstance(figure, int) else figure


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


def values_of(run: Any, record: Record) -> Values:
    """What a run gives to a figure. A bound with a learned prior is made of the two ν."""
    found = record.measurements
    if found.get("diverged") or "refusal" in found:
        return {}
    if run.kind == "zoo":
        sides = {"training error": "train_errors", "test error": "validation_errors"}
        return {quantity: found[name][-1] for quantity, name in sides.items()}
    if run.kind == "convex":
        return {"bound": found["bounds"][-1]}
    if run.kind == "meta":
        return {"test error": float(np.mean(found["refined"]["true_risk"]))}
    if run.kind == "exact_gibbs":
        return {"bound": float(np.mean(found["chosen_on_other_tasks"]["catoni"]))}
    names = "test_error", "sample_error", "bound", "nu", "prior_nu"
    pairs = zip(QUANTITIES, names, strict=True)
    values = {quantity: found[name] for quantity, name in pairs if found.get(name) is not None}
    if run.kind == "chain" and run.role == "posterior" and not run.prior_ratio:
        complexity = gibbs_complexity(alpha=run.alpha, nu=found["nu"], nu_prime=found["uniform_nu"])
        budget = max(float(gibbs_budget(complexity, run.m, 0.05)), 0)
        values["bound"] = float(kl_inverse(found["sample_error"], budget))
    return values


@dataclass(frozen=True)
class Repeat:
    """A run that both stores have."""

    run: Run
    old: Record
    new: Record
    others: Sequence[Record]  # the committed records of its point's other seeds

    @property
    def must_be_identical(self) -> bool:
        return all(each.provenance.get("exact") for each in (self.old, self.new))

    @property
    def changed(self) -> list[str]:
        """The measurements that differ."""
        old, new = self.old.measurements, self.new.measurements
        names = [name for name in sorted(old | new) if old.get(name) != new.get(name)]
        if len({"AVX512" in each.provenance["processor"] for each in (self.old, self.new)}) == 1:
            return names
        return [name for name in names if not _is_close(old.get(name), new.get(name))]

    @property
    def is_identical(self) -> bool:
        return not self.changed

    @property
    def fault(self) -> str:
        """What shows in one run alone."""
        old, new, where = (
            self.old.measurements,
            self.new.measurements,
            f"{self.run.kind} {self.run.key}",
        )
        if self.must_be_identical and not self.is_identical:
            name = self.changed[0]
            return f"{name} is {new.get(name)}, and was {old.get(name)}, in {where}"
        drawn = old.get("uniform_nu"), new.get("uniform_nu")  # this rests on no chain
        if all(drawn) and not self.run.needs and not np.isclose(*drawn, 1e-3, 1e-5):
            return f"ν at the prior's draw has changed in {where}"
        return ""

    def differences(self) -> Values:
        """New less old, over the other seeds' deviation, so that a steady point counts more."""
        old, new = (values_of(self.run, each) for each in (self.old, self.new))
        others, found = [values_of(self.run, each) for each in self.others], {}
        for name in old.keys() & new.keys():
            known = [each[name] for each in others if name in each] or [0]
            floor = 0.01 * (abs(old[name]) + abs(new[name])) + 1e-9
            found[name] = (new[name] - old[name]) / (np.std(known) + floor)
        return found


def _is_close(old: Any, new: Any) -> bool:
    are_floats = isinstance(old, float) and isinstance(new, float)
    return are_floats and math.isclose(old, new, rel_tol=1e-13, abs_tol=1e-15)


def is_steady(point: Mapping[Run, Record]) -> bool:
    """Whether its seeds' test errors lie so close together that a shift would show."""
    errors = [values_of(run, record).get("test error", np.nan) for run, record in point.items()]
    return len(errors) > 2 and bool(np.ptp(errors) < 0.08 * np.mean(errors))


def repeats_of(runs: Sequence[Run], new: Store, committed: Store) -> list[Repeat]:
    again = [(run, record) for run in dict.fromkeys(runs) if (record := new.read(run))]
    wanted = {point_of(run) for run, _ in again}
    points = points_of((run for run in runs if point_of(run) in wanted), committed) if again else {}
    found = []
    for run, record in again:
        if old := committed.read(run):
            others = [each for other, each in points[point_of(run)].items() if other != run]
            found.append(Repeat(run, old, record, others))
    return found


def shifts_in(differences: Sequence[Values]) -> list[str]:
    """The quantities that have moved one way, by more than chance explains."""
    from scipy.stats import wilcoxon

    found = []
    for name in QUANTITIES:
        moved = [each[name] for each in differences if each.get(name)]
        if len(moved) >= FEWEST and wilcoxon(moved).pvalue < FALSE_ALARMS / len(QUANTITIES):
            way = "higher" if np.median(moved) > 0 else "lower"
            found.append(f"the {name} is {way} over {len(moved)} runs")
    return found


def pooled_verdict(repeats: Iterable[Repeat]) -> str:
    drifted = [each for each in repeats if not each.must_be_identical and not each.is_identical]
    if shifts := shifts_in([each.differences() for each in drifted]):
        return f"differs: {'; '.join(shifts)}"
    if len(drifted) < FEWEST:
        return f"not tested: {len(drifted)} runs drifted, and the test needs {FEWEST}"
    return f"no shift over the {len(drifted)} runs that drifted"


def bar_of(run: Run) -> str:
    """Which bar or point of a figure it belongs to."""
    labels = {name: value for name, value in run.labels.items() if value == value and value != ""}
    parts = (
        labels[n] if isinstance(labels[n], str) else f"{n} {labels[n]:g}"
        for n in _AXES
        if n in labels
    )
    return " ".join(parts) or run.kind


def verdict_of(runs: Sequence[Run], repeats: Sequence[Repeat], why_not: str) -> str:
    if not runs:
        return "none: its notebook computes it"
    if not repeats:
        return f"not tried: {why_not}"
    count = f"{len(repeats)} of {len(set(runs)):,} runs"
    if any(map(needs_a_zoo, runs)) and not any(needs_a_zoo(each.run) for each in repeats):
        count += ", and none of NEURAL's"
    if faults := [each.fault for each in repeats if each.fault]:
        return f"differs ({count}): {faults[0]}"
    if drifted := sum(not each.is_identical for each in repeats):
        return f"{len(repeats) - drifted} identical and {drifted} pooled ({count})"
    return f"identical ({count})"


def verdicts(figures: Mapping[str, Sequence[Run]], new: Store, committed: Store) -> dict[str, str]:
    why_not = "none of its runs here is among the committed ones"
    repeats = {figure: repeats_of(runs, new, committed) for figure, runs in figures.items()}
    found = {figure: verdict_of(figures[figure], own, why_not) for figure, own in repeats.items()}
    every = {each.run: each for own in repeats.values() for each in own}
    return found | {"Pooled": pooled_verdict(every.values())}


def needs_a_zoo(run: Run) -> bool:
    return getattr(run, "predictor", None) is not None
