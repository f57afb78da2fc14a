"""The runs that judge NEURAL, its rivals and the other measures on held-out trainings."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pacgibbs.campaign.run import Arrays, Outcome, Run
from pacgibbs.experiments.runs import DataRun, PredictorRun, ZooRun
from pacgibbs.measure_names import BUILT_IN
from pacgibbs.protocols import PROTOCOLS

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, kw_only=True)
class _OnHeldOut(DataRun):
    predictor: PredictorRun

    @property
    def needs(self) -> tuple[Run, ...]:
        return self.predictor, *self.predictor.needs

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


@dataclass(frozen=True, kw_only=True)
class RivalsRun(_OnHeldOut):
    """The mean error of NEURAL, a constant and a linear model on each held-out training."""

    kind = "rivals"
    measured = ("neural", "constant", "linear")

    @classmethod
    def execute(
        cls, runs: Sequence[Any], inputs: Mapping[Run, Arrays], device: "torch.device"
    ) -> list[Outcome]:
        from pacgibbs.experiments.rivals import held_out_errors

        seen, new = ([*runs[0].trainings(inputs, side).values()] for side in (False, True))
        return held_out_errors([inputs[run.predictor] for run in runs], seen, new)

    @property
    def family(self) -> Hashable:
        """All that read one zoo, to which the linear model is then fitted once."""
        return self.predictor.wide_family

    @property
    def least_batch(self) -> int:
        return 8


@dataclass(frozen=True, kw_only=True)
class MeasuresRun(_OnHeldOut):
    """The gap and every measure, at each trained snapshot of each held-out training."""

    kind = "measures"
    measured = ("training", "size", "true_gap", "neural", "linear", *BUILT_IN)

    @classmethod
    def execute(
        cls, runs: Sequence[Any], inputs: Mapping[Run, Arrays], device: "torch.device"
    ) -> list[Outcome]:
        from pacgibbs.experiments.rivals import held_out_measures

        (run,) = runs
        seen, new = [*run.trainings(inputs, False).values()], run.trainings(inputs, True)
        named = {(each.key, each.validation_ratio): arrays for each, arrays in new.items()}
        task, protocol = run.task(device), PROTOCOLS[run.predictor.protocol]
        return [held_out_measures(inputs[run.predictor], seen, named, task, protocol)]

    @property
    def suits_gpu(self) -> bool:
        return False  # it reads one network at a time

    @property
    def cost(self) -> float:
        return self.predictor.held_out_size * (1000 + self.data.examples / 64)
