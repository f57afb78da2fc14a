"""The runs of the Gibbs paper's experiments."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cache
from typing import Any

from pacgibbs.data import Data
from pacgibbs.experiments.custom import CustomMeasure
from pacgibbs.experiments.description import Run
from pacgibbs.protocols import PROTOCOLS
from pacgibbs.validation import one_of

NORMS = ("dist_fro", "dist_l2", "par_norm", "path_norm", "sum_fro")
MEASURES = ("risk", *NORMS, "gap", "neural", "custom")

# How many trainings Appendix D.3.1 runs at each share of validation data.
ZOO_SHARES = {0.99: 1000, 0.97: 1000, 0.95: 1000, 0.93: 1000, 0.9: 120} | dict.fromkeys(
    (0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1), 110
)


@dataclass(frozen=True, kw_only=True)
class ImageRun(Run):
    """A run on one of the two image data sets."""

    data: Data
    protocol: str = "released"

    def __post_init__(self) -> None:
        one_of("protocol", self.protocol, PROTOCOLS)

    @property
    def images(self) -> Data:
        return self.data


@dataclass(frozen=True, kw_only=True)
class SgdRun(ImageRun):
    """h_SGD of Section 4.4, trained for a random number of epochs from 1 to `most_epochs`."""

    kind = "sgd"
    measured = ("epochs_run", "step_size", "sample_error", "test_error")
    seed: int
    most_epochs: int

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
    measured = ("step_size", "snapshot_epochs", "train_errors", "validation_errors")
    validation_ratio: float
    number: int
    iterations: int
    held_out: bool = False  # kept from every predictor, to measure its error

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("validation_ratio", self.validation_ratio, ZOO_SHARES)

    @property
    def family(self) -> Hashable:
        return (self.data, self.protocol, self.validation_ratio, self.iterations, self.turn)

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
    """The first `size` trainings, in an order that lets a zoo grow without changing.

    Each ratio comes once, and from then on every prefix keeps the paper's proportions.
    """
    order = sorted(
        (number and (number + 0.5) / count, -ratio, number)
        for ratio, count in ZOO_SHARES.items()
        for number in range(count)
    )
    if not 1 <= size <= len(order):
        raise ValueError(f"a zoo's size must lie in 1..{len(order)}, not {size}")
    shared: dict[str, Any] = dict(
        data=data, protocol=protocol, iterations=iterations, held_out=held_out
    )
    return tuple(
        ZooRun(validation_ratio=-ratio, number=n, **shared) for _, ratio, n in order[:size]
    )


@dataclass(frozen=True, kw_only=True)
class PredictorRun(ImageRun):
    """One NEURAL network, trained on the first `zoo_size` trainings of the zoo."""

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

    @property
    def needs(self) -> tuple[ZooRun, ...]:
        seen = zoo(self.data, self.protocol, self.zoo_size, self.zoo_iterations)
        return seen + zoo(self.data, self.protocol, self.held_out_size, self.zoo_iterations, True)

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
    custom: CustomMeasure | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("measure", self.measure, MEASURES)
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

    @property
    def chain_examples(self) -> int:
        """The size of the set that the chain runs on."""
        on_prior_sample = self.role == "prior" and self.prior_ratio > 0
        return self.data.examples - self.m if on_prior_sample else self.m

    @property
    def reads_data(self) -> bool:
        return self.beta is not None or self.measure in ("risk", "gap", "custom")

    @property
    def needs(self) -> tuple[Run, ...]:
        return tuple(run for run in (self.sgd, self.predictor) if run)

    @property
    def family(self) -> Hashable:
        if self.custom:  # alone, so that a measure cannot mix chains by mistake
            return self
        form = (self.measure, self.predictor, self.beta is None, self.variant is None)
        return (self.data, self.protocol, self.epochs, self.chain_examples, self.turn, form)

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
