"""make reproduce: recompute a random sample of the committed runs, and compare.

Usage: python -m tools.reproduce [budget=10m] [seed=N] [jobs=N] [device=cpu]
"""

import random
import sys
import tempfile
import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import loky
import numpy as np

from pacgibbs import campaign
from pacgibbs.campaign import Run, RunsFailedError, Store
from pacgibbs.campaign.planning import seconds
from pacgibbs.campaign.run import SECONDS_PER_COST
from pacgibbs.campaign.store import Record
from pacgibbs.data import DATASETS, Data, raw
from pacgibbs.data.formats import DataError
from pacgibbs.engine.traits import NORMS
from pacgibbs.experiments import plots
from pacgibbs.experiments.parameters import require_declared
from pacgibbs.experiments.study import Study
from pacgibbs.support.files import write_atomically
from tools import comparing, figures
from tools.notebooks import ROOT, all_notebooks

Points = dict[str, dict[Run, Record]]
_PLANNED = 0.6  # of the budget. The rest is for confirming, and for a slower machine.
_USUAL_BUDGET = "10m"


def price_of(run: Run, record: Record) -> float:
    """Seconds of one core. A GPU's record says little of that."""
    on_gpu = "NVIDIA" in record.provenance["processor"]
    own = SECONDS_PER_COST * run.cost if on_gpu else record.provenance["seconds"]
    return 1 + own + SECONDS_PER_COST * sum(each.cost for each in run.needs)


def sampled(
    by_figure: Mapping[str, Points], room: float, longest: float, chance: random.Random
) -> list[Run]:
    """One seed of each of some points. The figure that has had the least time goes next."""
    queues = {}
    for figure, points in by_figure.items():
        own = [each for each in points.values() if price_of(*next(iter(each.items()))) <= longest]
        chance.shuffle(own)
        agreeing = [each for each in own if comparing.do_agree(seeds_of(each))]
        queues[figure] = agreeing or own
    spent, chosen = dict.fromkeys(queues, 0.0), {}
    # The first paper's own figures have most of the runs, and get three times the share.
    shares = {figure: 3 if figure.startswith("Figure") else 1 for figure in queues}
    while waiting := [figure for figure, queue in queues.items() if queue]:
        figure = min(waiting, key=lambda each: spent[each] / shares[each])
        run, record = chance.choice(list(queues[figure].pop().items()))
        if (price := price_of(run, record)) <= room and run not in chosen:
            chosen[run] = None
            room -= price
            spent[figure] += price
    return list(chosen)


def seeds_of(point: Mapping[Run, Record]) -> list[comparing.Values]:
    return [comparing.values_of(run, record) for run, record in point.items()]


def lacking_data() -> set[str]:
    lacking = set()
    for name in DATASETS:
        try:
            raw(name, "full")
        except DataError:
            lacking.add(name)
    return lacking


def obstacle_of(run: Any, lacking: set[str]) -> str:
    if comparing.needs_a_zoo(run):
        return "its runs need the weights of a whole zoo, which `make first-paper` recomputes"
    if hasattr(run, "data") and run.data.source == "full" and run.data.name in lacking:
        return "its runs need a full data set, which `make data` fetches"
    return ""


def norms_that_differ(points: Points) -> list[str]:
    """Each norm at the prior's draw, against Figure 4's records. That needs no data or chain."""
    import torch

    from pacgibbs import measures
    from pacgibbs.experiments.loaded_task import task_of
    from pacgibbs.protocols import PROTOCOLS
    from pacgibbs.support.randomness import stream

    found = set()
    task = task_of(Data("mnist", "sample", 10), torch.device("cpu"))
    for run, record in (each for point in points.values() for each in point.items()):
        is_plain_norm = getattr(run, "variant", None) == "plain" and run.measure in NORMS
        if is_plain_norm and run.protocol == "released" and "uniform_nu" in record.measurements:
            protocol = PROTOCOLS[run.protocol]
            draw, reference = (
                task.model.initial(stream(run.data.name, run.seed, name))
                for name in ("uniform draw", "reference")
            )
            measure = measures.named(run.measure)
            value = task.whole(measure, draw, reference, task.train.every, protocol)
            if not np.isclose(value, record.measurements["uniform_nu"], 1e-3):
                found.add(run.measure)
    return sorted(found)


def reproduce(
    by_figure: Mapping[str, Sequence[Run]], committed: Store, study: Study, seed: int, output: Path
) -> bool:
    """Whether nothing differs. The report goes to `output`."""
    limit = seconds(study.budget)
    deadline, jobs = time.monotonic() + limit, study.jobs or loky.cpu_count()
    lacking = lacking_data() if study.profile == "paper" else set()
    points = {figure: comparing.points_of(runs, committed) for figure, runs in by_figure.items()}
    every = {point: own for each in points.values() for point, own in each.items()}
    possible = {
        figure: {k: own for k, own in each.items() if not obstacle_of(next(iter(own)), lacking)}
        for figure, each in points.items()
    }
    chosen = sampled(possible, _PLANNED * limit * jobs, limit / 3, random.Random(seed))
    print(
        f"Seed {seed}: recomputing {len(chosen)} runs. SEED={seed} repeats this sample.", flush=True
    )
    siblings = [run for each in chosen for run in every[comparing.point_of(each)]]

    with tempfile.TemporaryDirectory() as folder:
        new, where = Store(Path(folder)), {"device": study.device, "jobs": study.jobs}
        campaign.compute(chosen, new, seconds=deadline - time.monotonic(), **where)
        outside = [
            each for each in comparing.repeats_of(siblings, new, committed) if each.departures
        ]
        # A doubt is settled even if the time is up: the cheapest first, until one is confirmed.
        for doubt in sorted(outside, key=lambda each: price_of(each.run, each.old)):
            if comparing.faults_of(comparing.repeats_of(siblings, new, committed)):
                break
            others = [run for run in every[comparing.point_of(doubt.run)] if run != doubt.run]
            for count in (2, comparing.CONFIRMING - 1):
                campaign.compute(others[:count], new, **where)
                tried = comparing.repeats_of([doubt.run, *others], new, committed)
                if not set.intersection(*(each.departures for each in tried)):
                    break
        repeats = comparing.repeats_of(siblings, new, committed)

    verdicts = {}
    for figure, runs in by_figure.items():
        own, keys = list(points[figure].values()), {run.key for run in runs}
        why_not = "the budget was too short for one of its runs"
        if own and not possible[figure]:
            why_not = obstacle_of(next(iter(own[0])), lacking)
        tried = [each for each in repeats if each.run.key in keys]
        verdicts[figure] = comparing.verdict_of(runs, tried, why_not)
    wrong = norms_that_differ(every)
    verdicts["The five norms"] = (
        f"differs: {', '.join(wrong)}" if wrong else "identical, to rounding"
    )
    if faults := comparing.faults_of(repeats):  # some show only across the figures
        verdicts["All together"] = f"differs: {faults[-1]}"
    rate = comparing.false_alarm_rate(own for each in possible.values() for own in each.values())
    chains = sum(len(every[comparing.point_of(run)]) >= comparing.CONFIRMING for run in chosen)
    _report(verdicts, repeats, seed, study.budget, chains * rate, output)
    return not any(each.startswith("differs") for each in verdicts.values())


def _report(
    verdicts: Mapping[str, str],
    repeats: Sequence[comparing.Repeat],
    seed: int,
    budget: str,
    false_alarms: float,
    output: Path,
) -> None:
    width = max(map(len, verdicts))
    print("\n".join(f"{figure:{width}}  {verdict}" for figure, verdict in verdicts.items()))
    figure, axes = plots.panels(width=4.6, height=4)
    for series, departs in enumerate((False, True)):
        pairs = []
        for each in repeats:
            old, new = (comparing.values_of(each.run, record) for record in (each.old, each.new))
            for name in old.keys() & new.keys():
                if any(said.startswith(f"{name} is") for said in each.departures) == departs:
                    pairs.append((old[name], new[name]))
        label = "outside the seeds' spread" if departs else "within it"
        axes.plot(*np.reshape(pairs, (-1, 2)).T, plots.MARKERS[series], alpha=0.6, label=label)
    axes.set_xscale("symlog", linthresh=0.01)
    axes.set_yscale("symlog", linthresh=0.01)
    axes.plot(*[axes.get_xlim()] * 2, color="black", linewidth=0.6)
    axes.set(xlabel="committed", ylabel="recomputed", title="Errors, bounds and norms")
    axes.legend()
    output.mkdir(parents=True, exist_ok=True)
    figure.savefig(output / "reproduce.png", dpi=150)
    plots.close(figure)
    processors = sorted({each.new.provenance["processor"] for each in repeats})
    lines = [
        "# Recomputed against committed\n",
        f"`make reproduce SEED={seed} BUDGET={budget}` recomputed {len(repeats)} runs, on "
        f"{' and '.join(processors) or 'no processor'}. By the committed seeds, the chance that "
        f"rounding alone makes it differ is about {max(false_alarms, 1e-4):.2%}, or less.\n",
        "| Figure | Verdict |\n|---|---|",
        *(f"| {figure} | {verdict} |" for figure, verdict in verdicts.items()),
        "\n![Each recomputed value against the committed one](reproduce.png)\n",
    ]
    write_atomically(output / "README.md", "\n".join(lines))
    print(f"The report is {output / 'README.md'}")


def main(*arguments: str) -> None:
    try:
        given = dict(argument.partition("=")[::2] for argument in arguments)
        require_declared(given, ("budget", "seed", "jobs", "device"))
        seed = given.pop("seed", "") or str(random.SystemRandom().randrange(10**6))
        if not seed.isdecimal():
            raise ValueError(f"SEED must be a whole number, not {seed!r}")
        study, _ = figures.parse([f"{name}={value}" for name, value in given.items()])
        study = replace(study, budget=study.budget or _USUAL_BUDGET)
        notebooks = all_notebooks()
        grids = {
            each.path.name: figures.plan(figures.variants(Study(), each)[0][0], [each])
            for each in notebooks
        }
        by_figure = comparing.by_figure(notebooks, grids)
        passed = reproduce(by_figure, Study().store, study, int(seed), ROOT / "build" / "reproduce")
    except (ValueError, OSError, RunsFailedError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    main(*sys.argv[1:])
