"""make figures, figure-N, redraw, publish, status and data.

Usage: python -m tools.figures COMMAND [figure=N] [parameter=value ...]
"""

import statistics
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import loky
from papermill.exceptions import PapermillExecutionError

from pacgibbs.data import DATASETS, Data, load
from pacgibbs.data.formats import DataError
from pacgibbs.experiments.campaign import RunsFailedError, with_needs
from pacgibbs.experiments.parameters import require_declared
from pacgibbs.experiments.runs import Run
from pacgibbs.experiments.store import NewerFormatError
from pacgibbs.experiments.study import Study
from pacgibbs.protocols import PROTOCOLS
from pacgibbs.validation import one_of
from tools.notebooks import ROOT, Notebook, all_notebooks

# Used until a store has records to calibrate against.
SECONDS_PER_STEP = 0.0025


def figures(study: Study, notebooks: Sequence[Notebook]) -> None:
    # One campaign for all the notebooks, so that every figure gains its next seed together.
    progress = study.run(plan(study, notebooks))
    print(f"Computed {progress.computed} runs; {progress.left} are left.")
    draw(replace(study, compute=True, budget="0s"), notebooks)


def redraw(study: Study, notebooks: Sequence[Notebook]) -> None:
    store = study.store
    published = store.manifest() or frozenset()
    runs = with_needs(plan(study, notebooks))
    if lost := [run for run in runs if run.key in published and not store.read(run)]:
        raise ValueError(
            f"{len(lost)} published records are missing or damaged, such as {store.path(lost[0])}. "
            f"Restore them with git, or recompute them with `make figures PROFILE={study.profile}`."
        )
    for protocol in PROTOCOLS:
        earlier = [
            n
            for n in notebooks
            if any((study.home / f"figure_{i:02}_{protocol}.csv").exists() for i in n.figures)
            and "protocol" in n.parameters
        ]
        draw(
            replace(study, protocol=protocol), notebooks if protocol == study.protocol else earlier
        )


def publish(study: Study, notebooks: Sequence[Notebook]) -> None:
    runs = [run for name in PROTOCOLS for run in plan(replace(study, protocol=name), notebooks)]
    print(f"Took {study.store.publish(with_needs(runs))} new runs into the manifest.")
    redraw(study, notebooks)
    if study.store == Study().store:  # the store that the notebooks show by default
        print("Refreshing the notebooks' outputs ...", flush=True)
        side_by_side([notebook.refresh for notebook in notebooks], study.jobs)


def status(study: Study, notebooks: Sequence[Notebook]) -> None:
    grids = {
        f"Figure {', '.join(map(str, n.figures))}": with_needs(plan(study, [n]))
        for n in notebooks
        if n.figures
    }
    grids["All, each run once"] = with_needs(run for runs in grids.values() for run in runs)
    store = study.store
    records = {
        run.key: record for run in grids["All, each run once"] if (record := store.read(run))
    }
    timed = [run for run in grids["All, each run once"] if run.key in records]
    paces = [records[run.key].provenance["seconds"] / run.cost for run in timed]
    pace = statistics.median(paces or [SECONDS_PER_STEP])
    print(f"Profile {study.profile}, protocol {study.protocol}")
    print(f"{'':24}{'done':>8}{'left':>8}{'core-hours left':>18}")
    for label, runs in grids.items():
        left = [run for run in runs if run.key not in records]
        hours = pace * sum(run.cost for run in left) / 3600
        if runs:
            print(f"{label:24}{len(runs) - len(left):8}{len(left):8}{hours:18.2f}")
    print("Times are rough estimates" + (", from the pace of the finished runs." if timed else "."))
    if (manifest := store.manifest()) is not None and (new := len(records.keys() - manifest)):
        print(f"{new} finished runs await `make publish`.")


def data(study: Study, notebooks: Sequence[Notebook]) -> None:
    for name in DATASETS:
        train, test = load(Data(name, "full"))
        print(
            f"{name}: {len(train.labels):,} training and {len(test.labels):,} test images, verified"
        )


COMMANDS = {command.__name__: command for command in (figures, redraw, publish, status, data)}


def plan(study: Study, notebooks: Sequence[Notebook]) -> list[Run]:
    return [run for notebook in notebooks for run in notebook.grid(overrides(study, notebook))]


def overrides(study: Study, notebook: Notebook) -> dict[str, Any]:
    return {name: value for name, value in asdict(study).items() if name in notebook.parameters}


def draw(study: Study, notebooks: Sequence[Notebook]) -> None:
    study = replace(study, output=study.output or str(study.home))
    jobs = [
        partial(notebook.execute, given, ROOT / "build" / "notebooks" / notebook.path.name)
        for notebook in notebooks
        if (given := overrides(study, notebook))
    ]
    if jobs:
        print(f"Drawing {study.profile} figures with papermill ...", flush=True)
        side_by_side(jobs, study.jobs)
        print(f"The figures are in {study.output}")


def side_by_side(jobs: Sequence[Callable[[], None]], workers: int) -> None:
    # Processes, since papermill changes directory. The timeout ends them if this one is killed.
    pool = loky.ProcessPoolExecutor(min(workers or loky.cpu_count(), len(jobs), 4), timeout=20)
    try:
        for future in [pool.submit(job) for job in jobs]:
            future.result()
    finally:
        pool.shutdown(kill_workers=True)


def parse(arguments: Sequence[str]) -> tuple[Study, list[Notebook]]:
    given: dict[str, Any] = dict(argument.partition("=")[::2] for argument in arguments)
    figure = given.pop("figure", "")
    require_declared(given, [field.name for field in fields(Study) if field.name != "compute"])
    given = {name: value for name, value in given.items() if value}
    for name in given.keys() & {"jobs", "seeds"}:
        given[name] = int(given[name]) if given[name].isdigit() else given[name]
    for name in given.keys() & {"records", "output"}:  # notebooks run in another folder
        given[name] = str(Path(given[name]).expanduser().resolve())
    notebooks = all_notebooks()
    if figure:
        owners = {str(number): notebook for notebook in notebooks for number in notebook.figures}
        one_of("figure", figure.lstrip("0"), sorted(owners, key=int))
        notebooks = [owners[figure.lstrip("0")]]
    return Study(**given), notebooks


def main(command: str, *arguments: str) -> None:
    try:
        one_of("command", command, COMMANDS)
        study, notebooks = parse(arguments)
        if study.device == "cuda":
            from pacgibbs.backends import choose_device

            choose_device(study.device)
        COMMANDS[command](study, notebooks)
    except (ValueError, OSError, DataError, NewerFormatError, RunsFailedError) as error:
        sys.exit(f"Error: {error}")
    except PapermillExecutionError as error:
        sys.exit(f"Error in a notebook, whose copy is in build/notebooks: {error}")
    except KeyboardInterrupt:
        print("\nStopped. Finished runs are kept, and the same command resumes.", file=sys.stderr)
        sys.exit(130)


if __name__ == "__main__":
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    main(*sys.argv[1:])
