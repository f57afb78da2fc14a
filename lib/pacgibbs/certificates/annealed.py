"""A rigorous certificate for the end of a chain that heads for a Gibbs law, mixed or not.

With c as in `annealing.chain`, Maurer's lemma and Markov's inequality give, with probability at
least 1 − δ over the n examples and the chain,

    kl(R_S(h)‖R_D(h)) ≤ (c + ln k + ln(2√n/δ))/n,

where the prior is one of k that were fixed before the examples were seen.
"""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from pacgibbs.annealing.fitting import fit_gaussians
from pacgibbs.annealing.path import PILOT_FACTORS, run_path, tuned_path
from pacgibbs.annealing.start import WIDEST
from pacgibbs.annealing.target import Target
from pacgibbs.certificates import timing, training
from pacgibbs.certificates.certificate import Certificate
from pacgibbs.certificates.issuing import INDEPENDENT_EXAMPLES
from pacgibbs.certificates.trained import issue_trained, score_trained, start_assumption
from pacgibbs.certificates.units import Units, units_of
from pacgibbs.engine.objective import TaskNu, nu_of
from pacgibbs.intake.data.examples import Examples, gathered
from pacgibbs.intake.digest import name_of
from pacgibbs.intake.fresh import Factory
from pacgibbs.intake.problem import Options, Problem, prepared
from pacgibbs.intake.user_loss import Loss
from pacgibbs.measures import Measure
from pacgibbs.protocols import DESCRIBED
from pacgibbs.support.arguments import explained
from pacgibbs.support.prices import price
from pacgibbs.support.progress import Forecast, bar, ticking
from pacgibbs.support.randomness import seeded, stream
from pacgibbs.support.validation import one_confidence, positive, whole_number

_FIT, _PILOTS = 0.4, 0.06  # shares of the steps; the certified chain has the rest
_ARITHMETIC = (
    "The proof is in real arithmetic. The chain and its work are kept in float64, and the errors "
    "are those of the model after rounding to its own precision."
)
_MEMORY = (
    "The measure gave another gradient for the same weights and examples after the chain had run. "
    "If it remembers earlier weights, the proof does not hold. Make it a function of `h` alone."
)


@dataclass(frozen=True)
class Plan:
    nu: TaskNu
    measure_name: str
    alpha: float | None = None
    steps: int | None = None
    seconds: float | None = None
    alternatives: int = 1
    delta: float = 0.05
    epochs: int | None = None
    lr: float = 0.01
    began: float = field(default_factory=time.monotonic)

    def seconds_left(self) -> float:
        return math.inf if self.seconds is None else self.began + self.seconds - time.monotonic()


@explained
def certify_annealed(
    factory: Factory,
    data: Any,
    delta: float = 0.05,
    *,
    measure: str | Measure = "risk",
    beta: float | None = None,
    alpha: float | None = None,
    prior_ratio: float = 0.0,
    seed: int = 0,
    steps: int | None = None,
    seconds: float | None = None,
    alternatives: int = 1,
    loss: Loss | None = None,
    epochs: int | None = None,
    lr: float = 0.01,
    independent_weights: bool = False,
    device: str = "auto",
    name: str | None = None,
    classes: Iterable[Any] | None = None,
    standardise: bool = False,
    single_output: str | None = None,
    independent_examples: bool = False,
    progress: bool = True,
) -> Certificate:
    """Train a model on all of `data`, and bound its risk, for any measure.

    It fits a Gaussian, draws from it exactly, and anneals towards the Gibbs law ∝ π exp(−α ν), for
    the measure ν. The bound holds whether or not the chain gets there.

    Args:
        alpha: The concentration α. By default short trial chains choose it.
        steps: The budget, in gradients: by default 20,000, or 6,000 if a batch holds the whole
            sample. More gives a tighter bound.
        seconds: A budget of time for the whole call, in place of `steps`.
        alternatives: If the model or its preprocessing was one of k that you considered, k pays for
            that.
        epochs: The passes that train the prior's centre: by default 10, or enough for 1,000 steps.
            It needs a `prior_ratio`.

    Returns:
        A `Certificate`, whose `model` is the network that was drawn.

    Example:
        >>> import torch
        >>> x = torch.randn(600, 3, generator=torch.Generator().manual_seed(0))
        >>> data = x, x[:, 0] > 0
        >>> certificate = certify_annealed(lambda: torch.nn.Linear(3, 2), data, steps=600)
        >>> certificate.rigorous and certificate.bound < 0.3
        True
    """
    if steps is not None and seconds is not None:
        raise ValueError("give a budget of steps or of seconds, and not both")
    if epochs is not None and not prior_ratio:
        raise ValueError("epochs is for the prior's training, so it needs a prior_ratio above 0")
    plan = Plan(
        nu_of(measure, beta, DESCRIBED),
        name_of(measure),
        None if alpha is None else float(positive("alpha", alpha)),
        None if steps is None else whole_number("steps", steps),
        None if seconds is None else float(positive("seconds", seconds)),
        whole_number("alternatives", alternatives, least=1),
        one_confidence(delta),
        None if epochs is None else whole_number("epochs", epochs, least=1),
        float(positive("lr", lr)),
    )
    options = Options(
        prior_ratio=prior_ratio,
        independent_weights=independent_weights,
        classes=classes,
        standardise=standardise,
        single_output=single_output,
        device=device,
        progress=progress,
        loss=loss,
    )
    seed, examples = whole_number("seed", seed), gathered(data, independent_examples, progress)
    return certified(factory, examples, options, plan, seed, name)[0]


def certified(
    factory: Factory,
    examples: Examples,
    options: Options,
    plan: Plan,
    seed: int,
    name: str | None = None,
) -> tuple[Certificate, Problem]:
    generator = stream(seed, "annealed")
    with prepared(factory, examples, options, generator) as problem:
        problem.require_suits(plan.measure_name, plan.nu.traits)
        units = units_of(problem)
        start, centre = _start_and_centre(problem, plan, units, generator)
        target = _target(problem, plan.nu, start, units, seed)
        before = _fingerprint(target, start)
        weights, parts, settings = _annealed(problem, target, plan, start, centre, seed)
        diverged = not (
            math.isfinite(parts["start"] + parts["work"])
            and target.scores(weights, target.index[:64]).loss.isfinite().all()
        )
        scored = score_trained(problem, units.apply(start if diverged else weights))
        after = _fingerprint(target, start)
        if not torch.allclose(before, after, 1e-3, 1e-4 * float(before.abs().max())):
            scored = replace(scored, doubts=(*scored.doubts, _MEMORY))

    if diverged:  # it may not be drawn again
        parts = {"divergence": 1e3 * len(problem.sample), "choices": parts["choices"]}
    parts["choices"] += math.log(plan.alternatives) + units.price
    if (total := sum(parts.values())) < 0:
        parts["clipping"] = -total
    other = len(problem.prior_sample)
    among = f"one of {plan.alternatives:,} that were " if plan.alternatives > 1 else ""
    settings |= {"alternatives": plan.alternatives, "complexity_parts": parts, "seed": seed}
    certificate = issue_trained(
        problem,
        scored,
        method="annealed",
        name=name,
        delta=plan.delta,
        proven=True,
        complexity=max(total, 0.0),
        assumptions=(
            INDEPENDENT_EXAMPLES,
            start_assumption(problem),
            f"The prior read {f'{other:,} other' if other else 'no'} examples. Its scales are paid "
            f"for. The model and its preprocessing were {among}fixed "
            "beforehand. To pick among k calls, with other settings or seeds, give each δ/k.",
            f"The measure ({plan.measure_name}) remembers nothing from one call to the next.",
            _ARITHMETIC,
        ),
        cautions=["The chain diverged, so the bound is 1."] if diverged else [],
        settings={"measure": plan.measure_name, "beta": plan.nu.beta} | settings | units.settings,
    )
    return certificate, problem


def _start_and_centre(
    problem: Problem, plan: Plan, units: Units, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Where the fit starts, and the centre of the prior."""
    if not len(index := problem.prior_sample):
        start = training.first_weights(problem, units)
        return start, training.untrained_centre(problem, start)
    epochs = plan.epochs or training.default_epochs(len(index))
    seconds = math.inf if plan.epochs or not plan.seconds else timing.PRIOR_SHARE * plan.seconds
    shown = problem.options.progress and seconds == math.inf
    remedy = "That is the prior's training alone, which `epochs` or `seconds` can shorten."
    forecast = Forecast(training.steps_of(epochs, len(index)), remedy, shown)
    trained = training.fit(problem, index, epochs, plan.lr, generator, units, forecast, seconds)
    return trained, trained


def _target(problem: Problem, nu: TaskNu, start: Tensor, units: Units, seed: int) -> Target:
    task, (beta, rest) = problem.task, nu.split()
    if rest is None:
        return Target(task, problem.sample, units=units.factors)
    # The reference owes nothing to the chain's start.
    reference = units.apply(task.model.initial(stream(seed, "reference")))
    evaluate = rest.on_batches(task, units.apply(start), reference, problem.sample)
    return Target(task, problem.sample, beta, evaluate, reference, units.factors)


def _annealed(
    problem: Problem, target: Target, plan: Plan, start: Tensor, centre: Tensor, seed: int
) -> tuple[Tensor, dict[str, float], dict[str, Any]]:
    """The fit, the pilots and the chain. Returns its end, its complexity's parts, and settings."""
    tuning, noise, batches = (
        stream(seed, role, device=start.device) for role in ("tuning", "the path", "batches")
    )
    paid, progress = price(len(target.index), plan.delta), problem.options.progress
    usual = 6000 if target.batch_size >= len(target.index) else 20_000
    steps, widest = usual if plan.steps is None else plan.steps, WIDEST
    fit_steps = round(_FIT * steps)
    kept = 0.0
    if plan.seconds:
        kept = timing.scoring_seconds(problem)
        fit_steps, widest = timing.fit_within(
            target, start, centre, _FIT * (plan.seconds_left() - kept)
        )
        steps = round(fit_steps / _FIT)
    forecast = Forecast(steps, "`steps` or `seconds` sets a budget.", progress and not plan.seconds)
    with bar("fitting", steps, progress) as shown:
        tick = ticking(shown, forecast)
        fit = fit_gaussians(
            target, start, centre, fit_steps, paid, tuning, plan.alpha, tick, widest
        )
        if plan.seconds:
            steps = shown.total = fit_steps + timing.chain_within(
                target, fit, plan.seconds_left() - kept
            )
        pilots = 0 if plan.alpha else int(_PILOTS * steps / len(PILOT_FACTORS))
        pilots = min(pilots, (steps - fit_steps) // (2 * len(PILOT_FACTORS)))
        chain_steps = steps - fit_steps - pilots * len(PILOT_FACTORS)
        shown.total = fit_steps + pilots + chain_steps
        shown.set_description("annealing", refresh=False)
        path = tuned_path(target, fit, chain_steps, pilots, paid, tuning, tick)
        # Everything is settled. This chain is the one that is certified, whatever it gives.
        (weights,), work, log_ratio = run_path(target, fit, path, noise, batches, tick)
    parts = {"start": float(log_ratio), "work": float(work), "choices": fit.gaussians.choices}
    settings: dict[str, Any] = {
        "alpha": float(path.alpha),
        "step_size": float(path.step_size),
        "reach": path.reach,
    }
    return (
        weights,
        parts,
        settings | {"steps": steps, "layer_scales": fit.gaussians.scales.tolist()},
    )


def _fingerprint(target: Target, weights: Tensor) -> Tensor:
    """A gradient on fixed examples, with fixed random numbers."""
    with seeded(stream("fingerprint")):
        fixed = stream("fingerprint", device=weights.device)
        return target.gradients(None, 1, fixed)(weights[None]).nan_to_num(0, 0, 0)
