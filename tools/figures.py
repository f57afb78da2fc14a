"""make figures, figure-N, first-paper, authors-learner, redraw, publish, status and data.

Usage: python -m tools.figures COMMAND [figure=N] [parameter=value ...]
"""

import gc
import os
import shutil
import statistics
import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import loky

from pacgibbs.campaign.planning import missing, planned_groups, rough_seconds, with_needs
from pacgibbs.campaign.run import SECONDS_PER_COST, Run
from pacgibbs.campaign.scheduling import Progress, RunsFailedError
from pacgibbs.campaign.store import Record
from pacgibbs.data import DATASETS, Data, load
from pacgibbs.data.formats import DataError
from pacgibbs.experiments import grids, own_measures, small_data_runs
from pacgibbs.experiments.parameters import require_declared
from pacgibbs.experiments.study import PARAMETERS, PUBLISHED_ONLY, VARIATIONS, Study, stem
from pacgibbs.protocols import PROTOCOLS
from pacgibbs.support.files import NewerFormatError
from pacgibbs.support.progress import duration
from pacgibbs.support.validation import one_of
from tools import comparing, worksheet
from tools.notebooks import ROOT, Notebook, NotebookError, all_notebooks

_GPU_ROOM = 256  # runs at once

Drawing = tuple[Study, Notebook]


@contextmanager
def _published_only() -> Iterator[None]:
    """The notebooks' kernels inherit this."""
    before = os.environ.get(PUBLISHED_ONLY, "")
    os.environ[PUBLISHED_ONLY] = "1"
    try:
        yield
    finally:
        os.environ[PUBLISHED_ONLY] = before


def figures(study: Study, notebooks: Sequence[Notebook]) -> None:
    # One campaign for all the notebooks, so that every figure gains its next seed together.
    grids = {notebook.path: plan(study, [notebook]) for notebook in notebooks}
    runs = [run for own in grids.values() for run in own]
    if study.measures:
        _say_price(study, runs)
    drawer = replace(study, compute=True, budget="0s", seeds=0)
    waiting = {each.path: each for each in notebooks if each.figures}
    keys = {path: {run.key for run in grids[path]} for path in waiting}
    first = [run for each in notebooks if 2 in each.figures for run in grids[each.path]]

    with drawing(study) as begin:

        def draw_the_finished(left: Set[str]) -> None:
            if left.isdisjoint(run.key for run in first):  # until then the cores are Figure 2's
                ready = [path for path in waiting if left.isdisjoint(keys[path])]
                for path in sorted(ready, key=lambda path: 2 not in waiting[path].figures):
                    begin(drawer, waiting.pop(path))

        progress = study.run(runs, first=first, on_progress=draw_the_finished)
        every = with_needs(run for runs in grids_of(study, notebooks).values() for run in runs)
        _report(study, progress, every)
        draw_the_finished(set())
    _compare(study, notebooks)


def _say_price(study: Study, runs: Sequence[Run]) -> None:
    wanted = [run for run in runs if not study.seeds or run.turn < study.seeds]
    new = missing(wanted, study.store)
    seconds = SECONDS_PER_COST * sum(run.cost for run in new)
    print(
        f"{len(new):,} runs are new, and the others have records. They take about "
        f"{duration(seconds)} of one core, or more if the measure is slow. "
        "SEEDS and BUDGET limit that.",
        flush=True,
    )


def _compare(study: Study, notebooks: Sequence[Notebook]) -> None:
    """A campaign into another folder ends with a verdict on each figure that it drew."""
    committed = Study().store
    if not study.records or study.store.folder.resolve() == committed.folder.resolve():
        return
    print("Against the committed records:")
    grids = {notebook.path.name: plan(study, [notebook]) for notebook in notebooks}
    verdicts = comparing.verdicts(comparing.by_figure(notebooks, grids), study.store, committed)
    for figure, verdict in verdicts.items():
        print(f"  {figure}: {verdict}")


def _report(study: Study, progress: Progress, runs: Sequence[Run]) -> None:
    left = sum(not study.store.read(run) for run in runs)
    print(f"Computed {progress.computed} runs; {left} are left.")
    if progress.paused:
        print(f"{progress.paused} runs stopped at a checkpoint. The same command resumes them.")
    elif progress.left and not progress.computed:
        print(f"BUDGET={study.budget} ran out before any run started, so this only redraws.")


def first_paper(study: Study, notebooks: Sequence[Notebook]) -> None:
    _only(first_papers_runs(study), study, [each for each in notebooks if each.is_numbered])


def first_papers_runs(study: Study) -> list[Run]:
    """Figures 2 to 11 under one protocol, with the largest zoo alone.

    The zoo's weights are not kept in git, so all else that reads them is computed too.
    """
    scale = study.scale
    largest = max(scale.zoo_sizes)

    def wanted(run: Any) -> bool:
        predictor = getattr(run, "predictor", None) or run
        zoo_size = getattr(predictor, "zoo_size", largest)
        return predictor.protocol == study.protocol and zoo_size == largest

    runs = plan(study, [each for each in all_notebooks() if each.is_numbered])
    runs = [run for run in runs if run.kind in ("chain", "sgd", "zoo")]
    rankings = plan(study, [each for each in all_notebooks() if "measure_ranks" in each.figures])
    runs += [run for run in rankings if run.kind == "measures"]
    runs += grids.learning_curve(scale, study.protocol)
    return with_needs(filter(wanted, runs + grids.pretrained(scale)))


def authors_learner(study: Study, notebooks: Sequence[Notebook]) -> None:
    drawn = [each for each in notebooks if "small_data_meta" in each.figures]
    _only(small_data_runs.authors_learner(), replace(study, profile="reduced"), drawn)


def _only(runs: Sequence[Run], study: Study, notebooks: Sequence[Notebook]) -> None:
    """Compute these runs alone, and draw these notebooks from whatever the store then has."""
    _report(study, study.run(runs), runs)
    drawer = replace(study, compute=True, budget="0s", seeds=0)
    draw(drawer, [(drawer, notebook) for notebook in notebooks])
    _compare(study, notebooks)


@_published_only()
def redraw(study: Study, notebooks: Sequence[Notebook]) -> None:
    store = study.store
    published = store.published() or frozenset()
    if lost := [r for r in every_run(study, notebooks) if r.key in published and not store.read(r)]:
        raise ValueError(
            f"{len(lost)} published records are missing or damaged, such as {lost[0].key} in "
            f"{store.pack_path(lost[0].kind)}. "
            "Restore them with git, or recompute them with `make figures` and their PROFILE."
        )
    drawings = []
    for notebook in notebooks:
        (usual, _), *others = variants(study, notebook)
        drawings.append((usual, notebook))
        for variant, suffix in others:  # only those that have been drawn before
            if any((study.home / f"{stem(f)}_{suffix}.csv").exists() for f in notebook.figures):
                drawings.append((variant, notebook))
    draw(study, drawings)


@_published_only()
def publish(study: Study, notebooks: Sequence[Notebook]) -> None:
    if study.changes:
        raise ValueError(
            f"only the usual figures are published: leave out {', '.join(study.changes)}"
        )
    print(f"Packed {study.store.publish(every_run(study, notebooks))} new runs.")
    redraw(study, notebooks)
    if study.store == Study().store:  # the store that the notebooks show by default
        from tools.pretrained import write_pretrained  # planning must not wait for torch

        write_pretrained(study)
        print("Refreshing the notebooks' outputs ...", flush=True)
        with side_by_side(study.jobs) as start:
            for notebook in notebooks:
                start(notebook.refresh)
        worksheet.write()


def variants(study: Study, notebook: Notebook) -> list[tuple[Study, str]]:
    """The ways to draw a notebook from one store, each with its suffix. The usual is first."""
    if study.profile == "paper" and notebook.defaults.get("profile") == "reduced":
        return [(replace(study, profile="reduced"), ""), (study, "paper")]
    others = PROTOCOLS.keys() - {study.protocol} if "protocol" in notebook.parameters else ()
    return [(study, ""), *((replace(study, protocol=name), name) for name in others)]


def every_run(study: Study, notebooks: Sequence[Notebook]) -> list[Run]:
    ways = ((variant, n) for n in notebooks for variant, _ in variants(study, n))
    return with_needs(run for variant, notebook in ways for run in plan(variant, [notebook]))


def grids_of(study: Study, notebooks: Sequence[Notebook]) -> dict[str, list[Run]]:
    """The runs behind each notebook's figures, by a label for them."""
    found = {}
    for notebook in (each for each in notebooks if each.figures):
        first = notebook.figures[0]
        label = (
            f"Figure {', '.join(map(str, notebook.figures))}" if isinstance(first, int) else first
        )
        for variant, _ in variants(study, notebook):
            if variant.protocol == study.protocol:
                scale = "" if variant.profile == study.profile else f" ({variant.profile})"
                found[label + scale] = with_needs(plan(variant, [notebook]))
    return found


def core_paces(runs: Sequence[Run], records: Mapping[str, Record]) -> dict[str, float]:
    """For each kind, the seconds that a unit of cost has taken on a CPU."""
    paces = defaultdict(list)
    for run in runs:
        if (record := records.get(run.key)) and not record.is_from_gpu:
            paces[run.kind].append(record.provenance["seconds"] / run.cost)
    return {kind: statistics.median(own) for kind, own in paces.items()}


def status(study: Study, notebooks: Sequence[Notebook]) -> None:
    by_figure = grids_of(study, notebooks)
    every = with_needs(run for runs in by_figure.values() for run in runs)
    store = study.store
    records = {run.key: record for run in every if (record := store.read(run))}
    paces = core_paces(every, records)
    # The work includes the finished runs whose lost weights are needed.
    rows = {
        label: (runs, missing((run for run in runs if run.key not in records), store))
        for label, runs in by_figure.items()
    }
    all_work = {run.key: run for _, work in rows.values() for run in work}
    rows["All, each run once"] = every, list(all_work.values())
    print(f"Profile {study.profile}, protocol {study.protocol}")
    width = max(map(len, rows))
    print(f"{'':{width}}{'done':>8}{'left':>8}{'core-hours left':>18}")
    for label, (runs, work) in rows.items():
        done = sum(run.key in records for run in runs)
        hours = sum(paces.get(run.kind, SECONDS_PER_COST) * run.cost for run in work) / 3600
        if runs:
            print(f"{label:{width}}{done:8}{len(runs) - done:8}{hours:18.2f}")
    print("Times are rough estimates, from the runs of each kind that a core has finished.")
    if study.device == "cuda" or (study.device == "auto" and shutil.which("nvidia-smi")):
        wide = [run for run in all_work.values() if run.suits_gpu]
        groups = planned_groups(wide, 1, {type(run): _GPU_ROOM for run in wide})
        price = duration(rough_seconds(groups, 1, on_gpu=True))
        print(f"{len(wide):,} of those runs suit a GPU, and would take about {price} of an H100.")
    if repeats := len(all_work.keys() & records.keys()):
        print(f"They include {repeats} finished runs to repeat, whose weights are not here.")
    if (packed := store.published()) is not None and (new := len(records.keys() - packed)):
        print(f"{new} finished runs await `make publish`.")


def data(study: Study, notebooks: Sequence[Notebook]) -> None:
    for name in DATASETS:
        train, test = load(Data(name, "full"))
        print(
            f"{name}: {len(train.labels):,} training and {len(test.labels):,} test images, verified"
        )


_COMMANDS = figures, first_paper, authors_learner, redraw, publish, status, data
COMMANDS = {command.__name__: command for command in _COMMANDS}


def plan(study: Study, notebooks: Sequence[Notebook]) -> list[Run]:
    return [run for notebook in notebooks for run in notebook.grid(overrides(study, notebook))]


def overrides(study: Study, notebook: Notebook) -> dict[str, Any]:
    given = {name: getattr(study, name) for name in PARAMETERS if name in notebook.parameters}
    return {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in given.items()
        if value or name not in VARIATIONS  # otherwise the notebook's own value stands
    }


def draw(study: Study, drawings: Sequence[Drawing]) -> None:
    with drawing(study) as begin:
        for variant, notebook in drawings:
            begin(variant, notebook)


@contextmanager
def drawing(study: Study) -> Iterator[Callable[[Study, Notebook], None]]:
    """Gives a function that starts on a notebook's figures. Leaving waits for them all."""
    output, begun = study.output or str(study.home), []
    with side_by_side(study.jobs) as start:

        def begin(variant: Study, notebook: Notebook) -> None:
            if notebook.figures:
                begun.append(notebook)
                start(
                    partial(_drawn, notebook, overrides(replace(variant, output=output), notebook))
                )

        yield begin
    if begun:
        varied = study.changes and Path(output, "varied").is_dir()
        print(f"The figures are in {Path(output, 'varied') if varied else output}")


def _drawn(notebook: Notebook, given: dict[str, Any]) -> None:
    began = time.time()
    notebook.execute(given, ROOT / "build" / "notebooks" / notebook.path.name)
    for figure in notebook.figures:
        pictures = Path(given["output"]).glob(f"**/{stem(figure)}.png")
        for path in (each for each in pictures if each.stat().st_mtime >= began):
            print(f"\rDrew {os.path.relpath(path)}".ljust(80), flush=True)  # over the bar


@contextmanager
def side_by_side(workers: int) -> Iterator[Callable[[Callable[[], None]], None]]:
    """Gives a function that starts a job. Leaving waits for them all."""
    # Processes, since papermill changes directory. The timeout ends them if this one is killed.
    # One thread each: torch's threads spin while they wait, and on shared cores that takes minutes.
    count, futures = min(workers or loky.cpu_count(), 4), []
    pool = loky.ProcessPoolExecutor(count, timeout=20, env={"OMP_NUM_THREADS": "1"})
    try:
        yield lambda job: futures.append(pool.submit(job))
        for future in futures:
            future.result()
    finally:
        pool.shutdown(kill_workers=True)


def parse(arguments: Sequence[str]) -> tuple[Study, list[Notebook]]:
    given: dict[str, Any] = dict(argument.partition("=")[::2] for argument in arguments)
    figure = given.pop("figure", "")
    require_declared(given, [name for name in PARAMETERS if name != "compute"])
    given = {name: value for name, value in given.items() if value}
    for name in given.keys() & {"jobs", "seeds", "epochs", "repeats"}:
        given[name] = int(given[name]) if given[name].isdigit() else given[name]
    for name in given.keys() & {"records", "output"}:  # notebooks run in another folder
        given[name] = str(Path(given[name]).expanduser().resolve())
    if "measures" in given:  # likewise for a file of measures
        parts = (each.rpartition(":") for each in own_measures.listed(given["measures"]))
        given["measures"] = [
            f"{Path(file).expanduser().resolve()}:{name}" if colon else name
            for file, colon, name in parts
        ]
    notebooks = all_notebooks()
    if given.get("profile") == "reduced":  # only the small-data paper has this scale
        notebooks = [each for each in notebooks if each.defaults.get("profile") == "reduced"]
    if figure:
        owners = {str(number): notebook for notebook in notebooks for number in notebook.figures}
        one_of("figure", figure.lstrip("0"), list(owners))
        notebooks = [owners[figure.lstrip("0")]]
    for name in given.keys() & VARIATIONS:
        if not any(name in notebook.parameters for notebook in notebooks):
            raise ValueError(f"{name.upper()} does not apply to these figures")
    for name in given.keys() & {"measures", "datasets"}:
        notebooks = [each for each in notebooks if name in each.parameters]
    return Study(**given), notebooks


def main(command: str, *arguments: str) -> None:
    try:
        one_of("command", command, COMMANDS)
        study, notebooks = parse(arguments)
        if study.device == "cuda" and not study.scheduler:
            from pacgibbs.engine.devices import require_cuda

            require_cuda()
        COMMANDS[command](study, notebooks)
    except (
        ValueError,
        OSError,
        ImportError,
        DataError,
        NewerFormatError,
        NotebookError,
        RunsFailedError,
    ) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        print("\nStopped. Finished runs are kept, and the same command resumes.", file=sys.stderr)
        sys.exit(130)


if __name__ == "__main__":
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    gc.set_threshold(100_000)  # a plan is many small objects, which all stay alive
    main(*sys.argv[1:])
