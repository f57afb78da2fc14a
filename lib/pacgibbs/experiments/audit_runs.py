"""The runs that ask what a Gibbs bound is worth."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pacgibbs.campaign.run import Arrays, Outcome, Run
from pacgibbs.experiments.feature_family import DESIGNS, PREPARATIONS, Design, Preparation
from pacgibbs.experiments.runs import DataRun, PredictorRun
from pacgibbs.support.validation import one_of

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, kw_only=True)
class CertificateRun(DataRun):
    """One certificate on all of `data`, and its model's test risk.

    A share `prior_ratio` trains the model or its prior, and the rest is scored. The "stuck"
    certifier is a warning: it trains on everything, and passes the result off as a Gibbs draw.
    """

    kind = "certificate"
    measured = ("bound", "empirical_risk", "n", "complexity", "test_error", "refusal", "warnings")
    certifier: str
    network: str = "paper"
    seed: int
    epochs: int  # at least; a small sample gets enough to make `least_steps`
    least_steps: int = 1000
    prior_ratio: float = 0.5
    delta: float = 0.05
    # For a posterior with no prior data, and for annealing: ν = risk + weight × measure.
    steps: int | None = None
    alpha: float | None = None
    measure: str | None = None
    weight: float | None = None
    predictor: PredictorRun | None = None  # if the measure is "neural"
    preparation: Preparation | None = None  # if the network is "scattering"
    design: Design | None = None  # likewise; None for the usual one

    def __post_init__(self) -> None:
        one_of("certifier", self.certifier, ("holdout", "gaussian", "gibbs", "stuck", "annealed"))
        one_of("network", self.network, ("paper", "batch_norm_cnn", "scattering"))
        one_of("preparation", self.preparation, (None, *PREPARATIONS))
        one_of("design", self.design, (None, *DESIGNS))

    @property
    def needs(self) -> tuple[Run, ...]:
        return (self.predictor,) if self.predictor else ()

    @classmethod
    def execute(
        cls, runs: Sequence[Any], inputs: Mapping[Run, Arrays], device: "torch.device"
    ) -> list[Outcome]:
        from pacgibbs.experiments import audit

        (run,) = runs
        names = ["certifier", "delta", "seed"]
        given: dict[str, Any] = {"device": device.type}
        if run.steps:
            names += ["steps", "alpha", "measure", "weight"]
            given["predictor"] = inputs.get(run.predictor)
        else:
            names += ["prior_ratio", "epochs", "least_steps"]
        given |= {name: getattr(run, name) for name in names}
        certify = audit.with_no_prior_data if run.steps else audit.with_a_split
        return [
            audit.run_certificate(
                certify, run.data, run.network, run.preparation, run.design, **given
            )
        ]

    @property
    def labels(self) -> dict[str, Any]:
        if not self.preparation:
            return super().labels
        is_upright = self.preparation.upright is not None
        return super().labels | {"network": "prepared_scattering", "is_upright": is_upright}

    @property
    def is_rough(self) -> bool:
        return self.network == "paper" and self.certifier != "gibbs"

    @property
    def turn(self) -> int:
        return self.seed

    @property
    def cost(self) -> float:
        if self.steps:
            return 1000 + self.steps * (2 + 4 * bool(self.predictor) + (self.measure == "margin"))
        steps = max(self.least_steps, self.epochs * self.data.examples * self.prior_ratio / 64)
        chains = {"gibbs": 4, "gaussian": 2}.get(self.certifier, 1)
        return 1000 + steps * chains * (1 if self.network == "paper" else 5)
