"""Corollaries 4 and 5 for your own model and measure, with SGLD standing in for exact draws."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import Tensor

from pacgibbs.bounds import gibbs_budget, gibbs_complexity
from pacgibbs.certificates.certificate import Certificate
from pacgibbs.certificates.issuing import INDEPENDENT_EXAMPLES
from pacgibbs.certificates.trained import issue_trained, score_trained
from pacgibbs.certificates.training import default_epochs, steps_of
from pacgibbs.engine.chains import Batch, Chain, sample
from pacgibbs.engine.objective import Setting, TaskNu, nu_of, objective_of
from pacgibbs.intake.data.examples import gathered
from pacgibbs.intake.digest import name_of
from pacgibbs.intake.fresh import Factory
from pacgibbs.intake.problem import Options, Problem, prepared
from pacgibbs.intake.seen import SEEN, require_unseen
from pacgibbs.measures import Measure
from pacgibbs.protocols import PROTOCOLS, Protocol
from pacgibbs.support.arguments import explained
from pacgibbs.support.progress import Forecast, bar
from pacgibbs.support.randomness import stream
from pacgibbs.support.validation import one_confidence, one_of, positive, whole_number

_APPROXIMATE = (
    "The theorem needs exact draws from the Gibbs distribution and from the prior. These came "
    "from SGLD, which is approximate by an unknown margin, so the bound may be too low."
)
NEGATIVE_BUDGET = (
    "the kl budget is negative{}, which exact draws almost never give. "
    "SGLD has not sampled the Gibbs distribution: try more epochs or another alpha."
)


class SamplingError(ValueError):
    """The chains plainly did not sample their distribution, so there is no bound."""


@explained
def certify_gibbs(
    factory: Factory,
    data: Any,
    delta: float = 0.05,
    *,
    measure: str | Measure = "risk",
    beta: float | None = None,
    alpha: float | None = None,
    prior_ratio: float = 0.0,
    prior_alpha: float | None = None,
    independent_weights: bool = False,
    epochs: int | None = None,
    protocol: str = "released",
    seed: int = 0,
    device: str = "auto",
    name: str | None = None,
    classes: Iterable[Any] | None = None,
    standardise: bool = False,
    single_output: str | None = None,
    independent_examples: bool = False,
    progress: bool = True,
) -> Certificate:
    """Sample a model ∝ exp(−α ν) by SGLD, and estimate its bound. This is never a guarantee.

    With `prior_ratio` 0 the prior is a fresh initialisation (Corollary 4). Otherwise it is
    ∝ exp(−α′ ν) on that share of the examples (Corollary 5).

    Args:
        alpha: The concentration α. By default the number of examples that are scored.
        prior_alpha: The prior's α′. By default the number of examples that it reads.
        independent_weights: Declares that the factory's buffers and frozen parameters owe nothing
            to `data`. They are then kept.
        epochs: The length of a chain: by default 10, or enough for 1,000 steps.

    Returns:
        A `Certificate` with `rigorous=False`. A chain that diverges, or gives a negative budget,
        raises a `SamplingError`.

    Example:
        >>> import torch
        >>> x = torch.randn(600, 3, generator=torch.Generator().manual_seed(0))
        >>> data = x, x[:, 0] > 0
        >>> certify_gibbs(lambda: torch.nn.Linear(3, 2), data, epochs=10).rigorous
        False
    """
    delta, seed = one_confidence(delta), whole_number("seed", seed)
    one_of("protocol", protocol, PROTOCOLS)
    rules = PROTOCOLS[protocol]
    nu = nu_of(measure, beta, rules)
    epochs = None if epochs is None else whole_number("epochs", epochs, least=1)
    if prior_alpha is not None and not prior_ratio:
        raise ValueError("prior_alpha needs a prior_ratio above 0")

    options = Options(
        prior_ratio=prior_ratio,
        independent_weights=independent_weights,
        classes=classes,
        standardise=standardise,
        single_output=single_output,
        device=device,
        progress=progress,
    )
    examples, generator = gathered(data, independent_examples, progress), stream(seed, "gibbs")
    unseen = require_unseen(measure, examples) if prior_ratio else []
    with prepared(factory, examples, options, generator) as problem:
        setting, own, other = _setting(problem, rules), problem.sample, problem.prior_sample
        alpha = float(positive("alpha", len(own) if alpha is None else alpha))
        if len(other):
            prior_alpha = float(
                positive("prior_alpha", len(other) if prior_alpha is None else prior_alpha)
            )
        epochs = epochs or default_epochs(len(own))
        h, complexity, cautions = _sampled(setting, nu, alpha, prior_alpha, epochs, seed, progress)
        if (budget := float(gibbs_budget(complexity, len(own), delta))) < 0:
            raise SamplingError(NEGATIVE_BUDGET.format(f" ({budget:.3g})"))
        scored = score_trained(problem, h)

    declared = (
        "The caller declared that the buffers and frozen weights are independent of the data."
    )
    prior = (
        f"The prior is a Gibbs distribution on {len(other):,} other examples (Corollary 5)."
        if len(other)
        else "A fresh initialisation stands in for a draw from a uniform prior (Corollary 4)."
    )
    return issue_trained(
        problem,
        scored,
        method="gibbs",
        name=name,
        delta=delta,
        proven=False,
        complexity=complexity,
        assumptions=(
            _APPROXIMATE,
            INDEPENDENT_EXAMPLES,
            prior,
            f"The measure ({name_of(measure)}) and α were chosen without looking at the "
            "scored examples."
            if len(other) or measure not in list(SEEN)
            else "α was chosen without looking at the scored examples. The measure is learned, "
            "and Corollary 4 allows it to have seen them.",
            *([declared] if independent_weights else []),
        ),
        cautions=[*unseen, *cautions],
        settings={
            "measure": name_of(measure),
            "beta": None if beta is None else float(beta),
            "alpha": alpha,
            "prior_alpha": prior_alpha,
            "epochs": epochs,
            "protocol": protocol,
            "seed": seed,
        },
    )


def _setting(problem: Problem, protocol: Protocol) -> Setting:
    """Call this inside `prepared`, whose generators draw the initialisations."""
    names = "reference", "posterior start", "second start", "prior start"
    drawn = {name: problem.model.redrawn() for name in names}
    drawn["uniform draw"] = drawn["prior start"]  # a call needs only one of the two
    return Setting(problem.task, protocol, problem.sample, problem.prior_sample, drawn.__getitem__)


def _sampled(
    setting: Setting,
    nu: TaskNu,
    alpha: float,
    prior_alpha: float | None,
    epochs: int,
    seed: int,
    progress: bool,
) -> tuple[Tensor, float, tuple[str, ...]]:
    """The draw, its complexity, and what a second chain from another start says of it."""
    own, other = setting.sample, setting.prior_sample
    steps = steps_of(epochs + 2, 2 * len(own) + len(other))
    forecast = Forecast(steps, "`epochs` sets the budget.", progress)
    draw = partial(_draw, setting, nu, epochs, progress, forecast)
    whole = partial(_whole, setting, nu)
    start, second_start = setting.start("posterior"), setting.initial("second start")
    h = draw(setting.chain("posterior", alpha, f"{seed} posterior"))
    second = draw(setting.chain("posterior", alpha, f"{seed} second", second_start))
    h_prime, prior_nu, prior_nu_prime = setting.initial("uniform draw"), 0.0, 0.0
    if prior_alpha is not None:
        h_prime = draw(setting.chain("prior", prior_alpha, f"{seed} prior"))
        prior_nu, prior_nu_prime = whole(h, other), whole(h_prime, other)
    at_h, at_second, at_prime = (whole(each, own) for each in (h, second, h_prime))
    risks = [float(setting.task.all_scores(each)[0].on(own).error.mean()) for each in (h, second)]
    cautions = disagreement(alpha * (at_h - at_second), risks[0], risks[1], len(h))
    cautions += stillness(float((h - start).norm()), float((second_start - start).norm()))
    complexity = gibbs_complexity(
        alpha=alpha,
        nu=at_h,
        nu_prime=at_prime,
        prior_alpha=prior_alpha or 0,
        prior_nu=prior_nu,
        prior_nu_prime=prior_nu_prime,
    )
    return h, complexity, cautions


def _draw(
    setting: Setting, nu: TaskNu, epochs: int, progress: bool, forecast: Forecast, chain: Chain
) -> Tensor:
    evaluate = objective_of(nu, [setting], [chain])
    steps = steps_of(epochs + 2, len(chain.examples))  # with the search
    with bar(f"{chain.seed.partition(' ')[2]} chain", steps, progress) as shown:

        def objective(weights: Tensor, batch: Batch) -> Tensor:
            shown.update()
            forecast.tick()
            return evaluate(weights, batch)

        (end,) = sample(objective, [chain], nu.protocol.schedule, epochs)
    if end.diverged_in:
        raise SamplingError(
            f"a chain diverged in epoch {end.diverged_in}, from a first step size of "
            f"{end.step_size:g}. Check that the measure is bounded below, and scale the inputs."
        )
    return end.weights


def _whole(setting: Setting, nu: TaskNu, h: Tensor, index: Tensor) -> float:
    value, (scores, _) = setting.value(nu, h, index), setting.task.all_scores(h)
    if not (math.isfinite(value) and scores.on(index).loss.isfinite().all()):
        raise SamplingError(
            "a chain diverged: the measure or the outputs are not finite at its end"
        )
    return value


def disagreement(mu_gap: float, risk: float, second_risk: float, size: int) -> tuple[str, ...]:
    # If μ is convex in d weights, its variance under exact draws is at most d.
    if abs(mu_gap) <= 4 * math.sqrt(2 * size) and abs(risk - second_risk) <= 0.1:
        return ()
    return (
        f"Two chains from different starts disagree: their errors are {risk:.3f} and "
        f"{second_risk:.3f}, and their μ differ by {abs(mu_gap):.0f}. They have not mixed.",
    )


def stillness(moved: float, between_starts: float) -> tuple[str, ...]:
    if moved > 0.05 * between_starts:
        return ()
    return (
        f"The chain has barely moved: by {moved:.2g}, where two initialisations lie "
        f"{between_starts:.2g} apart. Its end is no draw from the Gibbs distribution.",
    )
