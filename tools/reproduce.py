"""make reproduce: draw every figure again, recompute a random sample of the runs, and compare.

Usage: python -m tools.reproduce [budget=10m] [seed=N] [jobs=N] [device=cpu]
"""

import random
import sys
import tempfile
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
from pacgibbs.experiments.runs import ZooRun
from pacgibbs.experiments.study import Study
from pacgibbs.support.files import write_atomically
from tools import comparing, drawings, figures
from tools.notebooks import ROOT, Notebook, NotebookError, all_notebooks

Points = dict[str, dict[Run, Record]]
_OF_CHAINS, _CHAINS_FIRST = ("Figure 2", "Figure 3", "Figure 5", "Figure 6"), 20  # to pool
_PLANNED = 0.7  # of the budget. The rest is for a slower machine.
_USUAL_BUDGET = "10m"
_FRESH_TRAININGS = 300  # seconds of budget from which the shipped predictors are scored


def price_of(run: Run, record: Record) -> float:
    """Seconds of one core. A GPU's record says little of that."""
    own = SECONDS_PER_COST * run.cost if record.is_from_gpu else record.provenance["seconds"]
    return 1 + own + SECONDS_PER_COST * sum(each.cost for each in run.needs)


def sampled(
    by_figure: Mapping[str, Points], room: float, longest: float, chance: random.Random
) -> list[Run]:
    """One seed of each of some points. The figure that has had the least time goes next."""
    queues = {}
    for figure, points in by_figure.items():
        own = [each for each in points.values() if price_of(*next(iter(each.items()))) <= longest]
        chance.shuffle(own)
        # Exact records and steady points show the least fault, and are taken first, from the end.
        queues[figure] = sorted(
            own, key=lambda p: (all(map(_is_exact, p.values())), comparing.is_steady(p))
        )
    spent, chosen = dict.fromkeys(queues, 0.0), {}
    while waiting := [figure for figure, queue in queues.items() if queue]:
        if len(chosen) < _CHAINS_FIRST:
            waiting = [figure for figure in waiting if figure in _OF_CHAINS] or waiting
        figure = min(waiting, key=spent.__getitem__)
        run, record = chance.choice(list(queues[figure].pop().items()))
        if (price := price_of(run, record)) <= room and run not in chosen:
            chosen[run] = None
            room -= price
            spent[figure] += price
    return list(chosen)


def _is_exact(record: Record) -> bool:
    return bool(record.provenance.get("exact"))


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
        is_plain_norm = run.kind == "chain" and run.variant == "plain" and run.measure in NORMS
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


def fresh_trainings(study: Study, seed: int, lacking: set[str]) -> list[ZooRun]:
    """One for each data set, which no predictor has met, on so few examples that it overfits."""
    settings = {
        "validation_ratio": 0.99,
        "iterations": study.scale.zoo_iterations,
        "held_out": True,
    }
    usable = [data for data in study.scale.data if data.name not in lacking]
    return [ZooRun(data=data, number=1000 + seed, **settings) for data in usable]


def neural_verdict(trainings: Sequence[ZooRun], new: Store) -> str:
    """The shipped predictors must err no more than twice their worst on the held-out trainings."""
    import torch

    from pacgibbs import Neural
    from pacgibbs.engine.neural import predictor_from

    said, passed = [], True
    for run in trainings:
        if (arrays := new.read_weights(run)) and len(arrays["gaps"]):
            shipped = Neural.pretrained(run.data.name)
            guesses = predictor_from(shipped._arrays).predict(torch.from_numpy(arrays["weights"]))
            error, limit = (
                np.abs(guesses.numpy() - arrays["gaps"]).mean(),
                2 * max(shipped._errors["neural"]),
            )
            passed &= error <= limit
            said.append(f"{error:.4f} on {run.data.name}, for a limit of {limit:.4f}")
    if not said:
        return "not tried: it needs a full data set, and a budget of five minutes"
    return f"{'passes' if passed else 'differs'}: it errs by {'; '.join(said)}"


def recomputed(
    by_figure: Mapping[str, Sequence[Run]], committed: Store, study: Study, seed: int
) -> tuple[dict[str, str], list[comparing.Repeat]]:
    """A verdict on each figure's runs, then those on all together; and the runs behind them."""
    limit, jobs = seconds(study.budget), study.jobs or loky.cpu_count()
    lacking = lacking_data() if study.profile == "paper" else set()
    points = {figure: comparing.points_of(runs, committed) for figure, runs in by_figure.items()}
    every = {point: own for each in points.values() for point, own in each.items()}
    possible = {
        figure: {k: own for k, own in each.items() if not obstacle_of(next(iter(own)), lacking)}
        for figure, each in points.items()
    }
    has_room = study.profile == "paper" and limit >= _FRESH_TRAININGS
    trainings = fresh_trainings(study, seed, lacking) if has_room else []
    chosen = sampled(possible, _PLANNED * limit * jobs, limit / 3, random.Random(seed))
    print(f"Recomputing {len(chosen)} runs. SEED={seed} repeats this sample.", flush=True)
    siblings = [run for each in chosen for run in every[comparing.point_of(each)]]
    with tempfile.TemporaryDirectory() as folder:
        new, where = Store(Path(folder)), {"device": study.device, "jobs": study.jobs}
        campaign.compute(trainings + chosen, new, seconds=limit, **where)
        repeats, neural = (
            comparing.repeats_of(siblings, new, committed),
            neural_verdict(trainings, new),
        )

    verdicts = {}
    for figure, runs in by_figure.items():
        own, keys = list(points[figure].values()), {run.key for run in runs}
        why_not = "the budget was too short for one of its runs"
        if own and not possible[figure]:
            why_not = obstacle_of(next(iter(own[0])), lacking)
        tried = [each for each in repeats if each.run.key in keys]
        verdicts[figure] = comparing.verdict_of(runs, tried, why_not)
        if tried:
            verdicts[figure] += ". Tried: " + "; ".join(
                sorted({comparing.bar_of(each.run) for each in tried})
            )
    wrong = norms_that_differ(every)
    verdicts["The five norms"] = (
        f"differs: {', '.join(wrong)}" if wrong else "identical, to rounding"
    )
    verdicts["The shipped NEURAL"] = neural
    verdicts["Pooled"] = (
        comparing.pooled_verdict(repeats) if repeats else "fails: no run was recomputed"
    )
    return verdicts, repeats


def redrawn(notebooks: Sequence[Notebook], study: Study) -> dict[str, str]:
    """A verdict on each figure's files, or one on the records if they cannot be drawn from."""
    from pacgibbs.engine.exactness import obstacle

    if damaged := study.store.damaged():
        return {"The records": f"fails: {len(damaged)} are damaged, such as {damaged[0]}"}
    if why := obstacle():
        print(f"This machine need not give the published bits, since {why}.")
    with tempfile.TemporaryDirectory() as folder:
        figures.redraw(replace(study, output=folder, budget=""), notebooks)
        return {
            comparing.label_of(figure): drawings.verdict_of(
                figure, Path(folder), study.home, not why
            )
            for notebook in notebooks
            for figure in notebook.figures
        }


def has_failed(*verdicts: Mapping[str, str]) -> bool:
    return any(each.startswith(("differs", "fails")) for own in verdicts for each in own.values())


def report(
    drawn: Mapping[str, str],
    verdicts: Mapping[str, str],
    repeats: Sequence[comparing.Repeat],
    command: str,
    output: Path,
) -> None:
    rows = [(name, drawn.get(name, ""), verdicts.get(name, "")) for name in {**drawn, **verdicts}]
    widths = [max(len(row[column]) for row in rows) for column in range(2)]
    for name, files, runs in [("", "Drawing", "Runs"), *rows]:
        print(f"{name:{widths[0]}}  {files:{widths[1]}}  {runs}")
    figure, axes = plots.panels(width=4.6, height=4)
    values = [[comparing.values_of(r.run, record) for record in (r.old, r.new)] for r in repeats]
    for marker, name in zip(plots.MARKERS, comparing.QUANTITIES, strict=False):
        pairs = [(old[name], new[name]) for old, new in values if name in old.keys() & new.keys()]
        axes.plot(*np.reshape(pairs, (-1, 2)).T, marker, alpha=0.6, label=name)
    axes.set_xscale("symlog", linthresh=0.01)
    axes.set_yscale("symlog", linthresh=0.01)
    axes.plot(*[axes.get_xlim()] * 2, color="black", linewidth=0.6)
    axes.set(xlabel="committed", ylabel="recomputed")
    axes.legend()
    output.mkdir(parents=True, exist_ok=True)
    figure.savefig(output / "reproduce.png", dpi=150)
    plots.close(figure)
    processors = sorted({each.new.provenance["processor"] for each in repeats})
    where = " and ".join(processors) or "no processor"
    lines = [
        "# Recomputed against committed\n",
        f"`{command}` recomputed {len(repeats)} runs, on {where}.\n",
        "| Figure | Its drawing | Its runs |\n|---|---|---|",
        *(f"| {' | '.join(row)} |" for row in rows),
        "\n![Each recomputed value against the committed one](reproduce.png)\n",
    ]
    write_atomically(output / "README.md", "\n".join(lines))
    print(f"The report is {output / 'README.md'}")


def runs_by_figure(notebooks: Sequence[Notebook]) -> dict[str, list[Run]]:
    usual = {each.path.name: figures.variants(Study(), each)[0][0] for each in notebooks}
    grids = {each.path.name: figures.plan(usual[each.path.name], [each]) for each in notebooks}
    return comparing.by_figure(notebooks, grids)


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
        drawn = redrawn(notebooks, study)
        verdicts, repeats = recomputed(runs_by_figure(notebooks), study.store, study, int(seed))
        command = f"make reproduce SEED={seed} BUDGET={study.budget}"
        report(drawn, verdicts, repeats, command, ROOT / "build" / "reproduce")
    except (ValueError, OSError, NotebookError, RunsFailedError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    sys.exit(int(has_failed(drawn, verdicts)))


if __name__ == "__main__":
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    main(*sys.argv[1:])
