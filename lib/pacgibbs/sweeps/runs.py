"""The two kinds of run in a sweep: an SGLD chain, and an annealed certificate."""

import math
import warnings
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pacgibbs.campaign.run import Arrays, Outcome, Run
from pacgibbs.certificates import annealed
from pacgibbs.certificates.certificate import Certificate, CertificateWarning
from pacgibbs.engine.chains import sample
from pacgibbs.engine.objective import Setting, TaskNu, nu_of, objective_of, summary
from pacgibbs.engine.signature import OtherCodeError, Signature, matches, signature_of, sketch
from pacgibbs.engine.task import Split, Task
from pacgibbs.intake.calling import as_matrix, uncompiled
from pacgibbs.intake.copying import evaluated_copy, moved, private_copy
from pacgibbs.intake.data.examples import scored_rows, split_order
from pacgibbs.intake.digest import CustomMeasure
from pacgibbs.intake.module import ModuleModel
from pacgibbs.intake.problem import Problem, split_for, training_context
from pacgibbs.protocols import PROTOCOLS
from pacgibbs.sampler import BATCH_SIZE
from pacgibbs.support.precision import exact_float32
from pacgibbs.support.randomness import seeded, stream
from pacgibbs.sweeps.subject import Subject


@dataclass(frozen=True, kw_only=True)
class SweepRun(Run):
    subject: Subject
    measure: str | CustomMeasure
    alpha: float | None
    beta: float | None
    prior_ratio: float
    seed: int
    protocol: str
    signature: Signature = field(default_factory=list, compare=False, repr=False)  # the caller's
    is_random: bool = field(default=False, compare=False)  # its measure

    @classmethod
    def room(cls, device: torch.device) -> int:
        return 256 if device.type == "cuda" else 16

    @classmethod
    def execute(
        cls, runs: Sequence[Any], inputs: Mapping[Run, Arrays], device: torch.device
    ) -> list[Outcome]:
        first = runs[0]
        if not matches(first.signature_on(first.subject.trial()), first.signature):
            raise OtherCodeError("the model or the measure is not the one that `sweep` was given")
        signed = {"signature": first.signature}
        return [
            replace(o, measurements=o.measurements | signed) for o in cls.carry_out(runs, device)
        ]

    @classmethod
    def carry_out(cls, runs: Sequence[Any], device: torch.device) -> list[Outcome]:
        raise NotImplementedError

    def measured_again(self, problem: Problem, arrays: Arrays) -> dict[str, float]:
        """Its measurements, from the arrays that it left and from the code of today."""
        raise NotImplementedError

    def network(self, problem: Problem, arrays: Arrays) -> nn.Module:
        raise NotImplementedError

    def signature_on(self, trial: Problem, seed: int = 0) -> Signature:
        with uncompiled(), torch.inference_mode(False):
            found = signature_of(trial.task, replace(self.nu, beta=None), seed)
            # A prior's training sees dropout too. It may not train on a batch of 1.
            training = private_copy(trial.model.module).train()
            few = trial.examples.some(len(trial.task.train.labels))
            with suppress(ValueError), seeded(stream("signature")):
                found.append(sketch(as_matrix(trial.fresh.call(training, few.inputs), len(few))))
        return found

    def measure_value(self, setting: Setting, weights: Tensor) -> float:
        """Without the risk that β adds."""
        return setting.value(self.nu.measure, weights)

    @property
    def m(self) -> int:
        count = len(self.subject.examples.labels)
        return count - round(self.prior_ratio * count)

    @property
    def split(self) -> Hashable:
        """Equal for runs that share a model. Standardising reads the prior's share, as a loss's
        stand-in does. Otherwise seeds run together.
        """
        options = self.subject.options
        reads = options.standardise or (options.loss and self.prior_ratio)
        return (self.prior_ratio, self.seed) if reads else None

    @property
    def nu(self) -> TaskNu:
        measure = self.measure if isinstance(self.measure, str) else self.measure.function
        has_test = self.subject.test is not None and self.kind == "sweep_chain"
        return nu_of(measure, self.beta, PROTOCOLS[self.protocol], has_test)

    @property
    def labels(self) -> dict[str, Any]:
        return {
            "measure": getattr(self.measure, "name", self.measure),
            "code": getattr(self.measure, "digest", ""),
            "alpha": math.nan if self.alpha is None else float(self.alpha),
            "beta": math.nan if self.beta is None else float(self.beta),
            "prior_ratio": float(self.prior_ratio),
            "m": self.m,
        }


@dataclass(frozen=True, kw_only=True)
class SweepChain(SweepRun):
    kind = "sweep_chain"
    measured = (
        *("sample_error", "test_error", "nu", "prior_nu", "uniform_nu", "step_size"),
        *("distance_moved", "measure_value"),
    )
    role: str
    epochs: int

    @property
    def family(self) -> Hashable:
        form = self.measure, self.beta, self.prior_ratio, self.role, self.protocol, self.epochs
        return self.subject, form, self.split

    @property
    def cost(self) -> float:
        return 1 + self.epochs * self.m / BATCH_SIZE / 10

    @classmethod
    def carry_out(cls, runs: Sequence["SweepChain"], device: torch.device) -> list[Outcome]:
        first, nu, outcomes = runs[0], runs[0].nu, []
        task = first.subject.problem(first.prior_ratio, first.seed, device).task
        with training_context(stream("chains")), exact_float32():
            settings = [run.setting(task) for run in runs]
            chains = [
                setting.chain(run.role, run.description["alpha"], run.key)
                for run, setting in zip(runs, settings, strict=True)
            ]
            objective = objective_of(nu, settings, chains)
            ends = sample(objective, chains, nu.protocol.schedule, first.epochs)
            for setting, end in zip(settings, ends, strict=True):
                values = {} if end.diverged_in else first.values(setting, end.weights)
                outcomes.append(
                    Outcome(summary(end, values), {"weights": end.weights.cpu().numpy()})
                )
        return outcomes

    def setting(self, task: Task) -> Setting:
        order = split_order(len(task.train.labels), stream(self.seed, "split")).to(task.device)
        prior, own = order.split([len(order) - self.m, self.m])
        initial = cache(lambda name: task.model.initial(stream(self.seed, name)))
        return Setting(task, PROTOCOLS[self.protocol], own, prior, initial)

    def values(self, setting: Setting, weights: Tensor) -> dict[str, float]:
        found = setting.measured(self.nu, weights, setting.start(self.role), self.role)
        value = found["nu"] if self.beta is None else self.measure_value(setting, weights)
        return found | {"measure_value": value}

    def measured_again(self, problem: Problem, arrays: Arrays) -> dict[str, float]:
        return self.values(self.setting(problem.task), torch.from_numpy(arrays["weights"]))

    def network(self, problem: Problem, arrays: Arrays) -> nn.Module:
        return problem.remind(problem.module(torch.from_numpy(arrays["weights"])))


@dataclass(frozen=True, kw_only=True)
class SweepCertificate(SweepRun):
    """Its record holds the parts of the bound, so that another δ costs nothing."""

    kind = "sweep_certificate"
    measured = (
        *("sample_error", "test_error", "complexity", "rigorous", "chosen_alpha", "warnings"),
        "measure_value",
    )
    steps: int | None
    independent_examples: bool

    @property
    def cost(self) -> float:
        return self.steps or 10_000

    @classmethod
    def carry_out(cls, runs: Sequence["SweepCertificate"], device: torch.device) -> list[Outcome]:
        (run,), subject = runs, runs[0].subject
        options = replace(subject.options, prior_ratio=run.prior_ratio, device=device.type)
        plan = annealed.Plan(run.nu, run.labels["measure"], run.alpha, run.steps)
        with warnings.catch_warnings(action="ignore", category=CertificateWarning):  # recorded
            found, problem = annealed.certified(
                subject.factory, subject.examples, options, plan, run.seed
            )
        test = problem.split_of(subject.test) if subject.test else None
        with training_context(stream("chains")), exact_float32():
            values: dict[str, Any] = run.values(problem, test, found.model)
        values |= {"sample_error": found.empirical_risk, "complexity": found.complexity}
        values |= {"rigorous": found.rigorous, "chosen_alpha": found.settings["alpha"]}
        text = np.frombuffer(found.to_json().encode(), np.uint8)
        return [Outcome(values | {"warnings": list(found.warnings)}, {"certificate": text})]

    def values(self, problem: Problem, test: Split | None, module: nn.Module) -> dict[str, float]:
        """Of the certified module itself, whose buffers the prior's training may have set."""
        known, device, examples = problem.model, problem.task.device, problem.examples
        own = moved(private_copy(module), device)
        model = ModuleModel(own, known.call, known.head, known.losses, known.way)
        weights = model.weights()
        task = Task(model, split_for(model, examples, problem.task.train.labels), test)
        rows = scored_rows(len(examples.labels), self.m, self.seed, "annealed").to(device)
        train, tested = task.all_scores(weights)
        found = {"sample_error": float(train.on(rows).error.mean())}
        found |= {"test_error": float(tested.error.nan_to_num(1).mean())} if tested else {}
        reference = known.initial(stream(self.seed, "reference"))
        setting = Setting(task, PROTOCOLS[self.protocol], rows, rows[:0], lambda _: reference)
        value = self.measure_value(setting, weights)
        return found | ({"measure_value": value} if math.isfinite(value) else {})

    def measured_again(self, problem: Problem, arrays: Arrays) -> dict[str, float]:
        return self.values(problem, problem.task.test, self.network(problem, arrays))

    def network(self, problem: Problem, arrays: Arrays) -> nn.Module:
        # Only the weights are wanted. The sweep's own signature has tested today's model.
        stored = Certificate.from_json(arrays["certificate"].tobytes())
        return problem.remind(stored._loaded(evaluated_copy(problem.fresh.module)))
