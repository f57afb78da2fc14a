"""The runs of the Gibbs paper's experiments."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any

from pacgibbs.campaign.run import GPU_COST, Arrays, Outcome, Run
from pacgibbs.data import RECEIVED, Data, raw
from pacgibbs.engine.traits import BUILT_IN, NEURAL, NORMS, Traits
from pacgibbs.experiments.own_measures import OwnMeasure
from pacgibbs.protocols import PROTOCOLS, ZOO_SHARES, zoo_order
from pacgibbs.support.validation import one_of

if TYPE_CHECKING:  # torch loads only when a run is carried out, so that planning is quick
    import torch

    from pacgibbs.engine.task import Task

_TRAITS = BUILT_IN | {"neural": NEURAL, "custom": Traits()}


@dataclass(frozen=True)
class _Files:
    """An image data set, as something to send to a cluster."""

    dataset: str
    source: str

    @property
    def name(self) -> str:
        return f"{self.dataset}-{self.source}"

    def fetch(self) -> Any:
        return raw(self.dataset, self.source)

    def receive(self, content: Any) -> None:
        RECEIVED[self.dataset, self.source] = content


@dataclass(frozen=True, kw_only=True)
class DataRun(Run):
    """A run on one of the two image data sets.

    Each turn adds a seed, and a hundred trainings to the zoo. The unit of cost is a minibatch
    gradient of the paper's network.
    """

    data: Data

    @classmethod
    def prepare(cls, device: "torch.device") -> None:
        from pacgibbs.engine.backends import choose_backend, rough_backend

        rough_backend(choose_backend(device.type))

    @classmethod
    def room(cls, device: "torch.device") -> int:
        from pacgibbs.engine.backends import largest_batch
        from pacgibbs.experiments.loaded_task import backend_on

        return largest_batch(backend_on(device))

    def backend(self, device: "torch.device") -> str:
        from pacgibbs.experiments.loaded_task import backend_on

        return backend_on(device, self.is_rough).name

    @property
    def can_be_exact(self) -> bool:
        """Whether the kernel does all its sums. A library's products add in an order of its own."""
        return False

    def is_exact(self, device: "torch.device") -> bool:
        from pacgibbs.engine.exactness import is_exact
        from pacgibbs.experiments.loaded_task import backend_on

        return self.can_be_exact and is_exact(backend_on(device))

    @property
    def is_rough(self) -> bool:
        """Whether its gradients may come from tensor cores."""
        return False

    @property
    def suits_gpu(self) -> bool:
        return self.cost >= GPU_COST

    def task(self, device: "torch.device") -> "Task":
        """The paper's network on this run's data."""
        from pacgibbs.experiments.loaded_task import task_of

        return task_of(self.data, device)

    @property
    def resources(self) -> tuple[_Files]:
        return (_Files(self.data.name, self.data.source),)

    @property
    def labels(self) -> dict[str, Any]:
        return {
            "dataset": self.data.name,
            "source": self.data.source,
            "examples": self.data.examples,
        }


@dataclass(frozen=True, kw_only=True)
class ImageRun(DataRun):
    """One that follows a protocol of the paper's."""

    protocol: str = "released"

    def __post_init__(self) -> None:
        one_of("protocol", self.protocol, PROTOCOLS)


@dataclass(frozen=True, kw_only=True)
class SgdRun(ImageRun):
    """h_SGD of Section 4.4, trained for a random number of epochs from 1 to `most_epochs`.

    The authors' code makes two passes when it is asked for one, which is `least_epochs=2`.
    """

    kind = "sgd"
    can_be_exact = True
    measured = ("epochs_run", "step_size", "sample_error", "test_error")
    seed: int
    most_epochs: int
    least_epochs: int | None = None

    @classmethod
    def execute(
        cls, runs: Sequence[Any], inputs: Mapping[Run, Arrays], device: "torch.device"
    ) -> list[Outcome]:
        from pacgibbs.experiments.chains import run_sgd

        return run_sgd(runs, device)

    @property
    def is_rough(self) -> bool:
        return True

    @property
    def wide_family(self) -> Hashable:
        return self.data, self.protocol, self.most_epochs

    @property
    def turn(self) -> int:
        return self.seed

    @property
    def cost(self) -> float:
        return (self.most_epochs / 2 + 1) * self.data.examples / 64


@dataclass(frozen=True, kw_only=True)
class ZooRun(ImageRun):
    """One SGD training whose snapshots and gaps teach the predictor (Appendix D.3.1)."""

    kind = "zoo"
    can_be_exact = True
    measured = ("step_size", "snapshot_epochs", "train_errors", "validation_errors")
    validation_ratio: float
    number: int
    iterations: int
    held_out: bool = False  # kept from every predictor, to measure its error

    @classmethod
    def execute(
        cls, runs: Sequence[Any], inputs: Mapping[Run, Arrays], device: "torch.device"
    ) -> list[Outcome]:
        from pacgibbs.experiments.neural import run_zoo

        return run_zoo(runs, device)

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("validation_ratio", self.validation_ratio, ZOO_SHARES)

    @property
    def is_rough(self) -> bool:
        return True

    @property
    def family(self) -> Hashable:
        return (self.data, self.protocol, self.validation_ratio, self.iterations)

    @property
    def turn(self) -> int:
        return 50 * self.number // ZOO_SHARES[self.validation_ratio]

    @property
    def cost(self) -> float:
        return self.iterations + 4 * self.data.examples / 64


@cache
def zoo(
    data: Data, protocol: str, size: int, iterations: int, held_out: bool = False
) -> tuple[ZooRun, ...]:
    """The first `size` trainings."""
    shared: dict[str, Any] = dict(
        data=data, protocol=protocol, iterations=iterations, held_out=held_out
    )
    return tuple(ZooRun(validation_ratio=ratio, number=n, **shared) for ratio, n in zoo_order(size))


@dataclass(frozen=True, kw_only=True)
class PredictorRun(ImageRun):
    """One NEURAL network, trained on the first `zoo_size` trainings of the zoo.

    It keeps the epoch with the least validation error. With `stopping="mismatched"` that error
    compares predictions with the labels of other snapshots, as the authors' code does.
    """

    kind = "predictor"
    measured = (
        *("best_epoch", "validation_mae", "held_out_mae", "constant_mae"),
        *("balanced_held_out_mae", "balanced_constant_mae"),
    )
    zoo_size: int
    zoo_iterations: int
    held_out_size: int
    width: int
    epochs: int
    batch_size: int
    val_ratio: float
    lr: float
    stopping: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("stopping", self.stopping, (None, "mismatched"))

    @classmethod
    def execute(
        cls, runs: Sequence[Any], inputs: Mapping[Run, Arrays], device: "torch.device"
    ) -> list[Outcome]:
        from pacgibbs.experiments.neural import run_predictors

        return run_predictors(runs, inputs, device)

    @property
    def wide_family(self) -> Hashable:
        """All that read one zoo, which is then uploaded once."""
        zoo = self.data, self.protocol, self.zoo_size, self.zoo_iterations, self.held_out_size
        return zoo, self.epochs

    @property
    def needs(self) -> tuple[ZooRun, ...]:
        seen = zoo(self.data, self.protocol, self.zoo_size, self.zoo_iterations)
        return seen + zoo(self.data, self.protocol, self.held_out_size, self.zoo_iterations, True)

    @property
    def family(self) -> "PredictorRun":
        """Both ways of stopping choose among the epochs of one training."""
        return replace(self, stopping=None)

    @property
    def least_batch(self) -> int:
        return 2

    @property
    def turn(self) -> int:
        return (self.zoo_size - 1) // 100

    @property
    def cost(self) -> float:
        snapshots = 11 * self.zoo_size * self.epochs
        return snapshots * self.width / 1024 * (0.2 + 8 / self.batch_size)


@dataclass(frozen=True, kw_only=True)
class ChainRun(ImageRun):
    """One SGLD chain aimed at the Gibbs law ∝ exp(−α ν).

    ν is the measure f itself; or β risk + (1 − β) f if `beta` is given (Section 4.3); or the
    "plain" or "D" `variant` of f, which needs `sgd` (Section 4.4).

    A share `prior_ratio` of the training set forms S′, and the rest S. A "posterior" chain runs
    on S. A "prior" chain runs on S′, or on S if there is no S′: Equation 9's private prior.
    """

    kind = "chain"
    keeps_arrays = False  # `Study.replay` runs it again instead
    measured = (
        *("sample_error", "sample_loss", "prior_sample_error", "prior_sample_loss"),
        *("test_error", "test_loss", "nu", "prior_nu", "uniform_nu"),
        *("step_size", "trials", "distance_moved", "largest_weight", *NORMS),
    )
    seed: int
    epochs: int
    alpha: float
    measure: str = "risk"
    role: str = "posterior"
    prior_ratio: float = 0.0
    beta: float | None = None
    variant: str | None = None
    sgd: SgdRun | None = None
    predictor: PredictorRun | None = None
    custom: OwnMeasure | None = None

    @classmethod
    def execute(
        cls, runs: Sequence[Any], inputs: Mapping[Run, Arrays], device: "torch.device"
    ) -> list[Outcome]:
        from pacgibbs.experiments.chains import run_chains

        outcomes = run_chains(runs, inputs, device)
        return runs[0].custom.signed(outcomes) if runs[0].custom else outcomes

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("measure", self.measure, _TRAITS)
        one_of("role", self.role, ("posterior", "prior"))
        one_of("variant", self.variant, (None, "plain", "D"))
        rules = {
            "alpha must be positive and finite": 0 < self.alpha < math.inf,
            "epochs must be at least 1": self.epochs >= 1,
            "prior_ratio must lie in [0, 1)": 0 <= self.prior_ratio < 1,
            "beta must lie in [0, 1]": self.beta is None or 0 <= self.beta <= 1,
            "variant and sgd go together": (self.variant is None) == (self.sgd is None),
            "variant takes no beta and no prior_ratio": (
                self.variant is None or (self.beta is None and not self.prior_ratio)
            ),
            "predictor goes with the neural measure": (
                (self.measure == "neural") == (self.predictor is not None)
            ),
            "custom goes with the custom measure": (
                (self.measure == "custom") == (self.custom is not None)
            ),
        }
        for rule, holds in rules.items():
            if not holds:
                raise ValueError(f"{rule}: {self}")

    @property
    def m(self) -> int:
        """The size of S."""
        return self.data.examples - round(self.prior_ratio * self.data.examples)

    def is_stale(self, measurements: Mapping[str, Any], published: bool) -> bool:
        return bool(self.custom and self.custom.rejects(measurements, published))

    @property
    def can_be_exact(self) -> bool:
        return self.predictor is None and _TRAITS[self.measure].batched

    @property
    def chain_examples(self) -> int:
        """The size of the set that the chain runs on."""
        on_prior_sample = self.role == "prior" and self.prior_ratio > 0
        return self.data.examples - self.m if on_prior_sample else self.m

    @property
    def reads_data(self) -> bool:
        return self.beta is not None or _TRAITS[self.measure].reads_data

    @property
    def labels(self) -> dict[str, Any]:
        index = 8 * math.log(self.alpha, self.m) - 4 if self.m > 1 else 0
        measure = self.custom.name if self.custom else self.measure
        axes = ("zoo_size", "batch_size", "val_ratio", "lr")
        return super().labels | {
            "m": self.m,
            "alpha": float(self.alpha),
            "alpha_index": round(index) if abs(index - round(index)) < 1e-6 else round(index, 6),
            "prior_ratio": float(self.prior_ratio),
            "beta": math.nan if self.beta is None else self.beta,
            "measure": measure + ("_d" if self.variant == "D" else ""),
            "code": self.custom.digest if self.custom else "",
            "needs": " ".join(run.key for run in self.needs),
            "h_sgd": self.sgd.key if self.sgd else "",
            **{axis: getattr(self.predictor, axis, math.nan) for axis in axes},
        }

    @property
    def least_batch(self) -> int:
        return 16 if self.predictor else 1  # they share the reading of its weights

    @property
    def needs(self) -> tuple[Run, ...]:
        return tuple(run for run in (self.sgd, self.predictor) if run)

    @property
    def family(self) -> Hashable:
        if not _TRAITS[self.measure].batched:  # the kernel gains nothing from a batch on a CPU
            return self
        form = (self.measure, self.predictor, self.beta is None, self.variant is None)
        return (self.data, self.protocol, self.epochs, self.chain_examples, form)

    @property
    def wide_family(self) -> Hashable:
        if self.predictor and self.variant:  # predictors of one shape share each product
            return self.epochs, self.predictor.wide_family, self.predictor.width
        return self.family, self.is_rough

    @property
    def is_rough(self) -> bool:
        """Only where rounding has been seen to do no harm: docs/performance.md."""
        plain_risk = self.measure == "risk" and self.beta is None and self.variant is None
        return plain_risk and self.alpha >= (1 - 1e-9) * self.m ** (5 / 8)

    @property
    def turn(self) -> int:
        # All of a predictor's seeds cost little more than one, if they share its memory traffic.
        return self.predictor.turn if self.predictor else self.seed

    @property
    def cost(self) -> float:
        passes = (self.epochs + 2) * self.chain_examples / 64
        if self.predictor:
            return passes * (0.1 + self.predictor.width / 2048)
        if self.measure == "gap":
            return passes * (0.1 if self.variant else 2)
        return passes * ((1 if self.reads_data else 0.1) + 0.3 * (self.measure == "path_norm"))
