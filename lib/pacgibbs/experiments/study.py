"""A notebook's parameters, checked: which records it reads, what it may compute, where it draws."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from pacgibbs.experiments import campaign, tables
from pacgibbs.experiments.description import Run
from pacgibbs.experiments.profiles import PROFILES, Profile
from pacgibbs.experiments.small_data_runs import SCALES, SmallDataScale
from pacgibbs.experiments.store import Store
from pacgibbs.protocols import PROTOCOLS
from pacgibbs.validation import one_of


@dataclass(frozen=True)
class Study:
    """The fields are the notebooks' parameters. docs/running.md describes them."""

    profile: str = "paper"
    protocol: str = "released"
    compute: bool = False
    device: str = "auto"
    jobs: int = 0
    budget: str = ""
    seeds: int = 0
    records: str = ""
    output: str = ""
    scheduler: str = ""

    def __post_init__(self) -> None:
        one_of("profile", self.profile, SCALES)
        one_of("protocol", self.protocol, PROTOCOLS)
        one_of("compute", self.compute, (True, False))
        one_of("device", self.device, ("auto", "cpu", "cuda"))
        for name, value in (("jobs", self.jobs), ("seeds", self.seeds)):
            if not isinstance(value, int) or value < 0:
                raise ValueError(f"{name} must be a whole number, or 0 for all, not {value!r}")
        seconds(self.budget)

    @property
    def scale(self) -> Profile:
        if self.profile not in PROFILES:
            raise ValueError(f"profile {self.profile} is for the small-data notebooks only")
        return PROFILES[self.profile]

    @property
    def small_data(self) -> SmallDataScale:
        return SCALES[self.profile]

    @property
    def store(self) -> Store:
        return Store(Path(self.records).expanduser() if self.records else self.home / "records")

    @property
    def home(self) -> Path:
        """The folder that holds this study's figures."""
        if self.records:
            return self.store.folder
        here = Path.cwd()
        root = next((p for p in (here, *here.parents) if (p / "paper_figures").is_dir()), here)
        return (
            root / "paper_figures" / ("" if self.profile in ("paper", "reduced") else self.profile)
        )

    def run(self, runs: Sequence[Run]) -> campaign.Progress:
        """Compute those of `runs` that are missing, within the limits of `seeds` and `budget`."""
        wanted = [run for run in runs if not self.seeds or run.turn < self.seeds]
        return campaign.compute(
            wanted,
            self.store,
            device=self.device,
            jobs=self.jobs,
            seconds=seconds(self.budget),
            scheduler=self.scheduler,
        )

    def table(self, runs: Sequence[Run]) -> pd.DataFrame:
        """One row for each run, with NaN for the measurements that it lacks.

        With `compute`, missing runs are computed first. Without it, only published runs count.
        """
        if self.compute:
            self.run(runs)
        store = self.store
        published = None if self.compute else store.manifest()
        unique = {run.key: run for run in runs}
        return tables.tabulate(
            (run, store.read(run) if published is None or key in published else None)
            for key, run in unique.items()
        )


def stem(identifier: int | str) -> str:
    """The file name of a figure, which has either the paper's number or a name."""
    return f"figure_{identifier:02}" if isinstance(identifier, int) else identifier


def seconds(budget: str) -> float:
    """The length of a budget such as "2h", "90m" or "1h30m". An empty one is unlimited."""
    if budget == "":
        return math.inf
    if not re.fullmatch(r"(\d+(\.\d+)?[dhms])+", str(budget)):
        raise ValueError(f"budget must look like 2h, 90m or 1h30m, not {budget!r}")
    units = {"d": 86400, "h": 3600, "m": 60, "s": 1}
    return sum(float(number) * units[unit] for number, unit in re.findall(r"([\d.]+)(\w)", budget))
