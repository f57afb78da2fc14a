"""Carrying out the certificates of the audit and of the annealing notebook."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pacgibbs import network
from pacgibbs.bounds import gibbs_bound
from pacgibbs.campaign.run import Arrays, Outcome
from pacgibbs.certificates.annealed import certify_annealed
from pacgibbs.certificates.certificate import Certificate, CertificateWarning
from pacgibbs.certificates.explanation import LEARNED_NOTHING
from pacgibbs.certificates.gaussian import certify_gaussian
from pacgibbs.certificates.holdout import certify_holdout
from pacgibbs.certificates.sgld import SamplingError, certify_gibbs
from pacgibbs.certificates.training import fit
from pacgibbs.data import Data, load
from pacgibbs.engine.neural import predictor_from
from pacgibbs.experiments import features
from pacgibbs.experiments.feature_family import PREPARATIONS, USUAL_DESIGN, Design, Preparation
from pacgibbs.intake.data.examples import gathered
from pacgibbs.intake.fresh import Factory
from pacgibbs.intake.problem import Options, prepared
from pacgibbs.predictor import neural_measure
from pacgibbs.sampler import BATCH_SIZE
from pacgibbs.support.randomness import stream


class BatchNormCnn(nn.Module):
    """Three 3 × 3 convolutions with batch normalisation: 54,778 parameters."""

    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Conv2d(1, 16, 3, padding=1)
        self.rest = nn.Sequential(
            *(nn.MaxPool2d(2), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 32, 3, padding=1)),
            *(nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 64, 3, padding=1), nn.MaxPool2d(2)),
            *(nn.BatchNorm2d(64), nn.ReLU(), nn.Flatten(), nn.Dropout(0.4), nn.Linear(3136, 10)),
        )

    def forward(self, images: Tensor) -> Tensor:
        maps = self.first(images.unsqueeze(1))
        return self.rest(maps.contiguous(memory_format=torch.channels_last))  # pools far faster


# The fit is one of two versions that were tried on these seeds, so the bounds pay for both.
_VERSIONS = 2
_NETWORKS: dict[str, Factory] = {
    "paper": network.PaperNetwork,
    "batch_norm_cnn": BatchNormCnn,
    "scattering": features.head,
}


def run_certificate(
    certify: Callable[..., Certificate],
    data: Data,
    architecture: str,
    preparation: Preparation | None,
    design: Design | None,
    **settings: Any,
) -> Outcome:
    """`certify` is one of the two functions below, and `settings` are its keywords."""
    design = design or USUAL_DESIGN
    train, test = (
        features.of_data(data, preparation or Preparation(), design)
        if architecture == "scattering"
        else [(part.images, part.labels) for part in load(data, fixed_scale=True)]
    )
    if architecture == "scattering":
        settings["design"] = design
    if preparation:
        settings["preparations"] = len(PREPARATIONS)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", CertificateWarning)  # they are recorded instead
            certificate = certify(architecture, train, **settings)
            tested = certify_holdout(certificate.model, test, progress=False)
    except SamplingError as error:
        return Outcome({"diverged": False, "refusal": str(error)})
    found = {n: getattr(certificate, n) for n in ("bound", "empirical_risk", "n", "complexity")}
    found["test_error"] = tested.empirical_risk
    if certify is with_no_prior_data:
        found["rigorous"] = certificate.rigorous
        found["parts"] = certificate.settings.get("complexity_parts")
        found["chosen_alpha"] = certificate.settings.get("alpha")
    said = [
        each for each in certificate.warnings if each != LEARNED_NOTHING
    ]  # its errors show that
    return Outcome({"diverged": False, **found, "warnings": said})


def with_no_prior_data(
    architecture: str,
    data: Any,
    *,
    certifier: str,
    delta: float,
    seed: int,
    device: str,
    steps: int,
    alpha: float | None,
    measure: Any,
    weight: float | None,
    predictor: Arrays | None,
    preparations: int = 1,
    design: Design | None = None,
) -> Certificate:
    factory = partial(features.head, design) if design else _NETWORKS[architecture]
    options: dict[str, Any] = {"seed": seed, "device": device, "progress": False}
    # The architecture and the scaling of the pixels were choices too, and each gets a share of δ.
    designs = features.FAMILY if architecture == "scattering" else features.PIXEL_SCALES
    designs *= _VERSIONS * preparations
    if certifier == "gaussian":
        share = delta / designs
        return certify_gaussian(
            factory, data, share, prior_ratio=0, posterior_steps=steps, **options
        )
    if predictor:
        measure = neural_measure(predictor_from(predictor, device), normalise=True)
    beta = None if weight is None else 1 / (1 + weight)
    options |= {"measure": measure or "risk", "beta": beta, "alpha": alpha, "steps": steps}
    return certify_annealed(factory, data, delta, alternatives=designs, **options)


def with_a_split(
    architecture: str,
    data: Any,
    *,
    certifier: str,
    delta: float,
    seed: int,
    device: str,
    prior_ratio: float,
    epochs: int,
    least_steps: int,
) -> Certificate:
    factory, stuck = _NETWORKS[architecture], certifier == "stuck"
    trained_on = round(len(data[1]) * (1 if stuck else prior_ratio))
    epochs = max(epochs, math.ceil(least_steps / math.ceil(trained_on / BATCH_SIZE)))
    options: dict[str, Any] = dict(
        prior_ratio=prior_ratio, epochs=epochs, seed=seed, device=device, progress=False
    )
    if certifier == "gaussian":
        options["prior_scales"] = None if prior_ratio else (0.03, 0.1, 0.3, 1.0)
        return certify_gaussian(factory, data, delta, posterior_steps=least_steps // 5, **options)
    if certifier == "gibbs":
        return certify_gibbs(factory, data, delta, **options)

    # The Gaussian's own stream, so that both methods start from one split and one trained model.
    generator = stream(seed, "gaussian")
    examples, split = gathered(data), Options(0 if stuck else prior_ratio, device=device)
    with prepared(factory, examples, split, generator) as problem:
        own = problem.sample.cpu()
        weights = fit(problem, problem.readable, epochs, 0.01, generator)
    held_out = examples.inputs[own], examples.labels[own.numpy()]
    scored = certify_holdout(problem.module(weights).to(device), held_out, delta, progress=False)
    if not stuck:
        return scored
    # A constant μ has no complexity, whatever the chain does.
    bound = float(gibbs_bound(scored.empirical_risk, 0, scored.n, delta))
    return replace(scored, bound=bound, rigorous=False)
