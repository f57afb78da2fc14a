"""A sweep's records, held to the model and the measures that the call has now."""

import time
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from pacgibbs import campaign
from pacgibbs.campaign import worker
from pacgibbs.campaign.executors import Here
from pacgibbs.campaign.run import Arrays
from pacgibbs.campaign.store import Record
from pacgibbs.engine.signature import OtherCodeError, matches
from pacgibbs.intake.problem import Problem, training_context
from pacgibbs.support.precision import exact_float32
from pacgibbs.support.randomness import stream
from pacgibbs.sweeps.runs import SweepChain, SweepRun
from pacgibbs.sweeps.subject import CPU

_OF_THE_MEASURE = ("nu", "prior_nu", "uniform_nu", "measure_value")
_ELSEWHERE = (
    "The workers' model or measure computes something else than yours, so the runs are carried out "
    "in this process. A worker imports your modules afresh, and misses what you set afterwards."
)
_CHANGED = "the model or the measure has changed since this sweep was made. Call sweep again."


class Records:
    """The models are built now, so that a later change to the factory cannot reach them."""

    def __init__(
        self, runs: Sequence[SweepRun], first: Problem, store: campaign.Store, device: str
    ) -> None:
        self.runs, self.store, self.device = {run.key: run for run in runs}, store, device
        self.found: dict[str, Record] = {}
        self._problems = {
            replace(runs[0], prior_ratio=first.options.prior_ratio, seed=0).split: first
        }
        for run in runs:
            if run.split not in self._problems:
                self._problems[run.split] = run.subject.problem(run.prior_ratio, run.seed, CPU)

    def problem(self, run: SweepRun) -> Problem:
        return self._problems[run.split]

    def compute(self, seconds: float, **where: Any) -> int:
        """Carry out the runs whose records are missing or stale. Returns how many that were."""
        where["device"] = self.device
        deadline, todo = time.monotonic() + seconds, self._take(self.runs.values())
        if not todo:
            return 0
        try:
            campaign.compute(todo, self.store, seconds=deadline - time.monotonic(), **where)
            refused = False
        except campaign.RunsFailedError as failure:
            if {type(error) for error in failure.errors} != {OtherCodeError}:
                raise
            refused = True
        finished = [run for run in todo if self.store.read(run)]
        if (wrong := self._take(finished, are_new=True)) or refused:
            warnings.warn(_ELSEWHERE, stacklevel=3)
            here: dict[str, Any] = where | {"scheduler": "", "jobs": 1, "executor": Here()}
            again = [run for run in todo if run.key not in self.found] if refused else wrong
            campaign.compute(again, self.store, seconds=deadline - time.monotonic(), **here)
            self.found |= {run.key: record for run in again if (record := self.store.read(run))}
        return sum(run.key in self.found for run in todo)

    def network(self, key: str) -> nn.Module:
        """Its weights may have been lost or replaced since, and then the run is repeated here."""
        run, record = self.runs[key], self.found[key]
        arrays = self.store.read_weights(run)
        if arrays is None or self._again(run, record, arrays, with_measure=False) is None:
            try:
                ((_, arrays),) = worker.execute([run], {}, self.device)
            except OtherCodeError:
                raise ValueError(_CHANGED) from None
            if self._again(run, record, arrays, with_measure=False) is None:
                raise ValueError(f"this row's network cannot be made again. Perhaps {_CHANGED}")
        return run.network(self.problem(run), arrays)

    def _take(self, runs: Any, are_new: bool = False) -> list[SweepRun]:
        """Keep the records that are true today, and set the others aside. Returns the runs left."""
        for run in (runs := list(runs)):
            record = self.store.read(run)
            if record and (checked := self._checked(run, record, are_new)):
                self.found[run.key] = checked
            elif record:
                self.store.set_aside(run)
        return [run for run in runs if run.key not in self.found]

    def _checked(self, run: SweepRun, record: Record, is_new: bool) -> Record | None:
        signed, arrays = record.measurements.get("signature"), self.store.read_weights(run)
        if signed is not None and not matches(signed, run.signature):
            return None
        if record.measurements.get("diverged"):  # there is no network to test it on
            return record if is_new else None
        if arrays is None:
            return None
        # Release 0.2.0 signed nothing, and only its chains recorded what their measure gave.
        if not (signed or isinstance(run, SweepChain) or isinstance(run.measure, str)):
            return None
        values = self._again(run, record, arrays, with_measure=not (signed and run.is_random))
        return (
            None if values is None else replace(record, measurements=values | record.measurements)
        )

    def _again(
        self, run: SweepRun, record: Record, arrays: Arrays, with_measure: bool
    ) -> dict[str, float] | None:
        """What today's code measures on the stored weights, if that is what the record says."""
        try:
            with training_context(stream("chains")), exact_float32(), worker.worker_arithmetic():
                values = run.measured_again(self.problem(run), arrays)
        except (ValueError, RuntimeError):  # the weights do not fit today's model
            return None
        for name in values.keys() & record.measurements.keys():
            old, new = record.measurements[name], values[name]
            # Another processor may break a tie otherwise, in one of ten thousand examples.
            slack = 1e-4 if name.endswith("error") else 1e-7 + 1e-5 * abs(old)
            if (with_measure or name not in _OF_THE_MEASURE) and not abs(old - new) <= slack:
                return None
        return values
