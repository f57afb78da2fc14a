"""A notebook's parameters, checked: which records it reads, what it may compute, where it draws."""

import os
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import pandas as pd

from pacgibbs import campaign
from pacgibbs.campaign import Run, Store
from pacgibbs.campaign.planning import seconds
from pacgibbs.campaign.run import SECONDS_PER_COST
from pacgibbs.campaign.table import tabulate
from pacgibbs.data import DATASETS
from pacgibbs.experiments import own_measures
from pacgibbs.experiments.parameters import check_parameters
from pacgibbs.experiments.profiles import PROFILES, Profile
from pacgibbs.experiments.runs import ChainRun
from pacgibbs.protocols import PROTOCOLS
from pacgibbs.support.progress import duration
from pacgibbs.support.validation import checked, one_confidence, one_of

# The parameters that change what a figure shows, with the values that leave it as published.
VARIATIONS: Mapping[str, Any] = {
    "delta": 0.05,
    "alpha_indices": (),
    "epochs": 0,
    "repeats": 0,
    "measures": (),
    "datasets": (),
}
# While this is set, as by `make redraw` and the tests, runs that are not published do not count.
PUBLISHED_ONLY = "PACGIBBS_PUBLISHED_ONLY"
_PACKAGE = Path(__file__).resolve().parent
_MOST_REPEATS = 100  # with which the largest of the paper's grids has 90,000 runs
_MOST_INDICES = 50
_NO_RECORDS = (
    "The published records are in the project's repository, and not in the package: clone it, and "
    'point `records` at its paper_figures/records. Or set profile="quick" and compute=True, for a '
    "small run of your own. At full scale, compute=True takes hours to days."
)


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
    delta: float | None = None  # None if the notebook keeps its δ to itself
    alpha_indices: Any = ()
    epochs: int = 0
    repeats: int = 0
    measures: Any = ()
    datasets: Any = ()
    _changes: Mapping[str, Any] | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        one_of("profile", self.profile, PROFILES)
        one_of("protocol", self.protocol, PROTOCOLS)
        one_of("compute", self.compute, (True, False))
        one_of("device", self.device, ("auto", "cpu", "cuda"))
        for name in ("jobs", "seeds", "epochs", "repeats"):
            if not isinstance(value := getattr(self, name), int) or value < 0:
                raise ValueError(
                    f"{name} must be a whole number, or 0 for the usual, not {value!r}"
                )
        if self.repeats > _MOST_REPEATS:
            raise ValueError(f"repeats counts seeds, up to {_MOST_REPEATS}, not {self.repeats}")
        for name in ("records", "output", "scheduler"):  # papermill reads a folder 2026 as a number
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value or "", str | int | os.PathLike):
                raise ValueError(f"{name} must be text, not {value!r}. With papermill, use -r.")
            object.__setattr__(self, name, "" if value is None else str(value))
        if self.delta is not None:
            object.__setattr__(self, "delta", one_confidence(self.delta))
        object.__setattr__(self, "alpha_indices", _indices(self.alpha_indices))
        object.__setattr__(self, "measures", own_measures.listed(self.measures))
        chosen = own_measures.listed(self.datasets)
        for name in chosen:
            one_of("datasets", name, DATASETS)
        object.__setattr__(self, "datasets", chosen if len(chosen) < len(DATASETS) else ())
        seconds(self.budget)

    @classmethod
    def of(cls, namespace: Mapping[str, Any], **usual: Any) -> "Study":
        """From a notebook's `globals()`, in the cell after its parameters.

        `usual` gives the published value of any parameter of its own that changes its figures.
        """
        check_parameters(namespace)
        study = cls(**{name: namespace[name] for name in PARAMETERS if name in namespace})
        own = {name: namespace[name] for name in usual}
        changes = {n: v for n, v in study.changes.items() if n not in usual}
        return replace(study, _changes=changes | {n: v for n, v in own.items() if v != usual[n]})

    def comparing(
        self, measures: Mapping[str, Any], published: Sequence[str]
    ) -> tuple["Study", own_measures.Compared]:
        """A notebook's dict of measures, with any that the parameter `measures` adds.

        If they are not the `published` ones, the study that is returned replaces no such figure.
        """
        others = tuple(each for each in published if each == "neural")
        found = own_measures.compared(measures, others)
        found |= own_measures.compared(own_measures.named_by(self.measures), others)
        changes = {name: value for name, value in self.changes.items() if name != "compared"}
        if list(found) != list(published):
            changes["compared"] = tuple(found)
        return replace(self, _changes=changes), found

    @property
    def changes(self) -> Mapping[str, Any]:
        """How its figures differ from the published ones, apart from the profile and protocol."""
        if self._changes is not None:
            return self._changes
        given = {name: getattr(self, name) for name in VARIATIONS}
        return {
            name: value for name, value in given.items() if value not in (None, VARIATIONS[name])
        }

    @property
    def scale(self) -> Profile:
        scale = PROFILES[self.profile]
        if indices := self.alpha_indices:
            scale = replace(scale, alpha_indices=indices, sweep_alpha_indices=indices)
        if self.datasets:
            scale = replace(scale, data=tuple(d for d in scale.data if d.name in self.datasets))
        if self.repeats:
            scale = replace(scale, seeds=range(self.repeats), audit_seeds=range(self.repeats))
        return replace(scale, epochs=self.epochs) if self.epochs else scale

    @property
    def store(self) -> Store:
        return Store(Path(self.records) if self.records else self.home / "records")

    @property
    def home(self) -> Path:
        """The folder that holds this study's figures."""
        if self.records:
            return self.store.folder
        # The clone that holds this folder or this package. A stray paper_figures has no pack.
        here = Path.cwd()
        places = (place / "paper_figures" for place in (here, *here.parents, *_PACKAGE.parents))
        published = (each for each in places if Store(each / "records").was_published())
        home = next(published, here / "paper_figures")
        return home if self.profile in ("paper", "reduced") else home / self.profile

    def run(
        self, runs: Sequence[Run], with_arrays: Sequence[Run] = (), **options: Any
    ) -> campaign.Progress:
        """Compute those of `runs` that are missing, within the limits of `seeds` and `budget`.

        `options` are more of `campaign.compute`'s.
        """
        if self.seeds > len(self.scale.seeds):
            warnings.warn(
                f"seeds={self.seeds} counts turns of the grid, which has {len(self.scale.seeds)} "
                f"seeds at each point. For more, set repeats={self.seeds} (REPEATS with make).",
                stacklevel=2,
            )
        return campaign.compute(
            [run for run in runs if not self.seeds or run.turn < self.seeds],
            self.store,
            device=self.device,
            jobs=self.jobs,
            seconds=seconds(self.budget),
            scheduler=self.scheduler,
            with_arrays=with_arrays,
            **options,
        )

    def table(self, runs: Sequence[Run]) -> pd.DataFrame:
        """One row for each run, with NaN for the measurements that it lacks.

        With `compute`, missing runs are computed first.
        """
        store = self.store
        remedy = "Set compute=True to make them, or point `records` at a store that has them."
        if self.compute:
            self.run(runs)
        elif store.is_empty():
            is_full = self.profile in ("paper", "reduced")
            advice = _NO_RECORDS if is_full else remedy
            raise ValueError(f"there are no records in {store.folder}. {advice}")
        published = (
            store.published() if os.environ.get(PUBLISHED_ONLY) and not self.compute else None
        )
        found = [
            (run, store.read(run) if published is None or key in published else None)
            for key, run in {run.key: run for run in runs}.items()
        ]
        lacking = [run for run, record in found if not record]
        own = [run for run in lacking if getattr(run, "custom", None)]
        if not self.compute and own:
            price = duration(SECONDS_PER_COST * sum(run.cost for run in own))
            message = f"{len(own)} runs of your measures have no record. Set compute=True"
            warnings.warn(f"{message} to make them, in about {price} of a core.", stacklevel=2)
        elif not self.compute and len(lacking) == len(found):
            warnings.warn(f"none of these {len(found)} runs has a record. {remedy}", stacklevel=2)
        return tabulate(found)

    def replay(self, run: ChainRun) -> Any:
        """The network at which one of the paper's chains ended, by running that chain again."""
        from pacgibbs.experiments.replay import replayed

        replace(self, seeds=0, budget="").run(run.needs, with_arrays=run.needs)
        return replayed(run, self.store, self.device)


PARAMETERS = tuple(each.name for each in fields(Study) if not each.name.startswith("_"))


def _indices(given: Any) -> tuple[float, ...]:
    """From a list, one number, or the text "0, 2, 4" that make and papermill pass."""
    listed = re.findall(r"[^\s,\[\]()]+", given) if isinstance(given, str) else given
    must = "be finite numbers from −20 to 20, which are the i in α = m^(1/2 + i/8)"
    values = checked("alpha_indices", listed, must, lambda i: abs(i) <= 20).ravel().tolist()
    if len(values) > _MOST_INDICES:
        raise ValueError(f"alpha_indices has at most {_MOST_INDICES} entries, not {len(values)}")
    return tuple(int(value) if value.is_integer() else value for value in sorted(set(values)))


def stem(identifier: int | str) -> str:
    """The file name of a figure, which has either the paper's number or a name."""
    return f"figure_{identifier:02}" if isinstance(identifier, int) else identifier
