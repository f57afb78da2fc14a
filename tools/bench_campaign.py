"""make bench-campaign: what planning and scheduling cost. It writes build/bench_campaign.json."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from unittest import mock

import distributed

from pacgibbs import campaign
from pacgibbs.campaign.planning import planned_groups
from pacgibbs.campaign.store import Record, Store
from pacgibbs.data import Data
from pacgibbs.experiments.runs import ChainRun
from pacgibbs.experiments.study import Study
from pacgibbs.support.files import write_atomically
from tools import figures
from tools.notebooks import ROOT, all_notebooks

TINY = ChainRun(data=Data("mnist", "sample", 64), seed=0, epochs=1, alpha=64)


def timed(job: Callable[[], object]) -> float:
    began = time.perf_counter()
    job()
    return time.perf_counter() - began


def filled(folder: Path, runs: Sequence[campaign.Run], record: Record) -> Store:
    """A scratch store in which every run has a copy of one real record."""
    with mock.patch("os.fsync"):
        for run in runs:
            Store(folder).write(run, record)
    return Store(folder)


def planning(folder: Path, record: Record) -> dict[str, float]:
    grid = campaign.with_needs(figures.plan(Study(), all_notebooks()))
    filled(folder / "whole", grid, record)
    status = [sys.executable, "-m", "tools.figures", "status", f"records={folder / 'whole'}"]
    result = {
        "runs_in_the_grid": len(grid),
        "status_seconds": timed(lambda: subprocess.run(status, check=True, capture_output=True)),
    }
    for factor in (1, 10):
        runs = [replace(TINY, seed=i // 10, alpha=1 + i % 10) for i in range(factor * len(grid))]
        store = filled(folder / str(factor), runs[::2], record)
        fresh = [replace(run) for run in runs]  # with no key worked out yet
        result[f"planning_seconds_x{factor}"] = timed(
            lambda fresh=fresh, store=store: planned_groups(
                campaign.missing(fresh, store), 2, {ChainRun: 5}
            )
        )
    return result


def scheduling(folder: Path, scheduler: str = "") -> float:
    """The time that a run takes beyond its own computing. Each is sent alone, the worst case."""
    runs, store = [replace(TINY, seed=seed) for seed in range(200)], Store(folder)
    campaign.compute(runs, store, device="cpu", jobs=1, scheduler=scheduler)
    ends = sorted(store.path(run).stat().st_mtime for run in runs)
    computing = statistics.mean(store.read(run).provenance["seconds"] for run in runs[1:])
    return (ends[-1] - ends[0]) / (len(runs) - 1) - computing


def main() -> None:
    store = Study().store
    chains = [
        replace(TINY, data=Data("mnist", "full"), seed=s, epochs=10, alpha=60000) for s in range(5)
    ]
    records = [store.read(run) for run in chains]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        result = planning(folder, records[0])
        result["full_chain_seconds"] = min(record.provenance["seconds"] for record in records)
        result["local_overhead_seconds"] = scheduling(folder / "local")
        loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
        with distributed.LocalCluster(n_workers=1, threads_per_worker=1, **loopback) as cluster:
            result["dask_overhead_seconds"] = scheduling(folder / "dask", cluster.scheduler_address)
    write_atomically(ROOT / "build" / "bench_campaign.json", json.dumps(result, indent=1) + "\n")
    for label, value in result.items():
        print(f"{label:26}{value:10.5g}")


if __name__ == "__main__":
    main()
