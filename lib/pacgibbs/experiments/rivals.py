"""Judging predictors of the gap on the zoo's held-out trainings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pacgibbs.campaign.run import Arrays, Outcome, Run
from pacgibbs.engine.rivals import by_size, linear_rival
from pacgibbs.experiments.runs import DataRun, PredictorRun, ZooRun

if TYPE_CHECKING:
    import torch

Rival = Callable[[Any], Any]  # weights [snapshots, parameters] → predicted gaps


@dataclass(frozen=True, kw_only=True)
class OnHeldOut(DataRun):
    """A run that reads a predictor, its zoo, and the trainings that were kept from it."""

    predictor: PredictorRun

    @property
    def needs(self) -> tuple[Run, ...]:
        return self.predictor, *self.predictor.needs

    @property
    def suits_gpu(self) -> bool:
        return False

    @property
    def turn(self) -> int:
        return self.predictor.turn

    @property
    def labels(self) -> dict[str, Any]:
        own = {name: getattr(self.predictor, name) for name in ("protocol", "zoo_size", "lr")}
        return super().labels | own | {"stopping": self.predictor.stopping or "sound"}

    def trainings(self, inputs: Mapping[Run, Arrays], held_out: bool) -> dict[ZooRun, Arrays]:
        """One side of the zoo, without the trainings that diverged."""
        side = (run for run in self.predictor.needs if run.held_out == held_out)
        return {run: inputs[run] for run in side if len(inputs[run]["gaps"])}

    def neural(self, inputs: Mapping[Run, Arrays]) -> Rival:
        import torch

        from pacgibbs.engine.neural import predictor_from

        learned = predictor_from(inputs[self.predictor])
        return lambda weights: learned.predict(torch.from_numpy(weights)).numpy()

    def simple_rivals(self, inputs: Mapping[Run, Arrays]) -> dict[str, Rival]:
        from pacgibbs.network import LAYER_SIZES

        seen = self.trainings(inputs, False).values()
        gaps = np.concatenate([each["gaps"] for each in seen])
        median, linear = (
            np.median(gaps),
            linear_rival([t["weights"] for t in seen], gaps, LAYER_SIZES),
        )
        return {"constant": lambda weights: median, "linear": linear}


@dataclass(frozen=True, kw_only=True)
class RivalsRun(OnHeldOut):
    """The mean error of NEURAL, a constant and a linear model on each held-out training."""

    kind = "rivals"
    measured = ("neural", "constant", "linear")

    @classmethod
    def execute(
        cls, runs: Sequence[Any], inputs: Mapping[Run, Arrays], device: "torch.device"
    ) -> list[Outcome]:
        new = runs[0].trainings(inputs, True).values()

        def errors(rival: Rival) -> list[float]:
            return [abs(rival(each["weights"]) - each["gaps"]).mean() for each in new]

        simple = {name: errors(rival) for name, rival in runs[0].simple_rivals(inputs).items()}
        return [Outcome({"neural": errors(run.neural(inputs))} | simple) for run in runs]

    @property
    def family(self) -> Any:
        """All that read one zoo, to which the linear model is then fitted once."""
        return self.predictor.wide_family

    @property
    def least_batch(self) -> int:
        return 8


def size_rivals(trainings: pd.DataFrame) -> pd.DataFrame:
    """From the table of a predictor's `needs`: each held-out snapshot, with two guesses of its gap.

    These rivals read no weights, so the records are enough.
    """
    done = trainings[trainings.status == "done"]
    done = done.assign(training=done.groupby("held_out").cumcount())
    lists = ["snapshot_epochs", "train_errors", "validation_errors"]
    rows = done.explode(lists).astype(dict.fromkeys(lists, float))
    rows["gap"] = (rows.validation_errors - rows.train_errors).abs()
    rows["examples"] *= 1 - rows.validation_ratio
    seen, new = rows[~rows.held_out], rows[rows.held_out]
    guesses = by_size(
        seen.examples.to_numpy(),
        seen.train_errors.to_numpy(),
        seen.gap.to_numpy(),
        new.examples.to_numpy(),
        new.train_errors.to_numpy(),
    )
    return new[["training", "snapshot_epochs", "gap"]].assign(**guesses)


def errors_by_training(guesses: pd.DataFrame) -> pd.DataFrame:
    """The mean absolute error of each of `size_rivals` on each held-out training."""
    misses = guesses[["size", "size_and_error"]].sub(guesses.gap, axis=0).abs()
    return misses.groupby(guesses.training).mean()
