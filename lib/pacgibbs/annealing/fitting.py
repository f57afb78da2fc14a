"""Fitting the Gaussian posterior, and the prior's scales, to make the bound small.

It descends E_q[ν] + KL(q‖π)/α with Adam. Nothing here needs to be right for the bound to hold.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import is_not
from typing import Any

import torch
from torch import Tensor

from pacgibbs.annealing.batches import pulls
from pacgibbs.annealing.start import WIDEST, Axes, Basis, PriorAndStart, plain_basis
from pacgibbs.annealing.target import Target
from pacgibbs.bounds import kl_inverse
from pacgibbs.engine.graphs import Captured, Slot
from pacgibbs.support.prices import SCALES

# These shape the posterior alone, so they were free to be tuned, on training examples.
_RATE = 0.1  # Adam's, for the mean, in units of the posterior's own width
ROTATIONS = (0.02, 0.05, 0.1, 0.2, 0.35, 0.5)  # when, as shares of the fit
_WARM_UP = 0.2  # the KL comes in gradually, or it would erase the network before that has learned
_LEAST_WARM_UP = 300  # in steps, which a network needs however short the fit is
_SETTLED = 0.8  # from here on the prior's scales stay on their grid
_REVIEWS = 25
_SAMPLED = 2048  # examples behind an estimate of the error


@dataclass(frozen=True)
class Fit:
    gaussians: PriorAndStart  # in float64
    alpha: float
    hardness: Tensor | None  # of each example, under q


def fit_gaussians(
    target: Target,
    start: Tensor,
    centre: Tensor,
    steps: int,
    price: float,
    generator: torch.Generator,
    alpha: float | None = None,
    tick: Callable[[], object] = lambda: None,
    widest_rotated: int = WIDEST,
) -> Fit:
    """q begins narrow, around `start`. Without `alpha`, it follows the bound's own trade-off."""
    exact = basis = plain_basis(target.task.model.shapes, start.device, widest_rotated)
    sizes = basis.means(basis.coordinates(start).square()).sqrt().clamp(0.01, 1)
    width = 0.05 if torch.equal(start, centre) else 0.3  # trained weights bear less noise
    # The mean and ln sd; then Adam's two moments for each.
    state = torch.stack([basis.coordinates(start - centre), (width * sizes).log()[basis.layer_of]])
    moments, curvature = state.new_zeros(2, *state.shape), _Curvature(basis)
    rotations = {round(share * steps) for share in ROTATIONS if share * steps >= 20}
    rate = _RATE * min(max(math.sqrt(1000 / max(steps, 1)), 1), 3)  # a short fit must hurry
    rate *= min(math.sqrt(12_000 / max(steps, 1)), 1)
    # Without this limit, jitter widens the prior, which widens q, which adds to the jitter.
    widest, sound = (2 * sizes).clamp_min(0.12)[basis.layer_of], (state.clone(), basis, exact)
    warm_up = max(_WARM_UP, min(_LEAST_WARM_UP / max(steps, 1), _SETTLED))
    review, scales = _Review(target, steps, price, generator, alpha), None

    def current(basis: Basis) -> PriorAndStart:
        mean, sd = state[0], state[1].exp()
        best = basis.means(mean.square() + sd.square()).sqrt().clamp(SCALES[0], SCALES[-1])
        return PriorAndStart(centre, basis, best if scales is None else scales, mean, sd)

    z, kl_weight, forgetting, of_mean, of_sd = (Slot(start.device) for _ in range(5))
    raw = torch.zeros_like(start)

    def pull() -> tuple[PriorAndStart, Tensor]:
        q = current(basis)
        weights = q.weights(z.value)
        torch.nan_to_num(review.gradient.at(weights[None])[0], 0, 0, 0, out=raw)
        return q, weights

    def update(q: PriorAndStart) -> None:
        pulled, precision = basis.coordinates(raw), q.scale**-2
        of_risk = torch.stack([pulled, pulled * z.value * q.sd])
        of_kl = torch.stack([precision * q.mean, precision * q.sd.square() - 1])
        gradient = _add(of_risk, kl_weight.value, of_kl)
        moments[0].lerp_(gradient, 0.1)
        moments[1].lerp_(gradient.square(), forgetting.value)
        direction = (moments[0] / (moments[1].sqrt() + 1e-20)).nan_to_num(0, 0, 0)
        _add(state[0], of_mean.value, direction[0], q.sd.minimum(widest))
        _add(state[1], of_sd.value, direction[1])

    advance, reading = None, (None, None, None)
    for step in range(steps):
        if step in rotations:
            exact = curvature.eigenbasis()
            _rotate(state, moments, basis, basis := exact.to(start.dtype))
        if scales is None and step >= _SETTLED * steps:
            # A little above their present best, since they are still growing.
            scales = _on_grid(1.15 * current(basis).scales).to(start.dtype)
        share, reviews = step / steps, (step + 1) % review.every == 0
        gathers = share < ROTATIONS[-1] and step % 4 == 0
        z.put(torch.randn(len(start), generator=generator, dtype=start.dtype, device=start.device))
        review.gradient.draw()
        if reviews:
            q, weights = pull()
            if review.relapsed(step + 1, q, weights):  # go back, and go on more gently
                state.copy_(sound[0])
                basis, exact, rate = *sound[1:], rate / 2
                if gathers:
                    curvature.add(raw)
                continue
            sound = state.clone(), basis, exact
        kl_weight.put(min(share / warm_up, 1) / review.alpha)
        forgetting.put(max(0.001, 1 / (step + 1)))
        of_mean.put(-rate * (1 - share))
        of_sd.put(-min(max(200 / steps, 0.01), 0.05) * (1 - share))
        if advance is None or any(map(is_not, reading, (basis, scales, review.gradient))):
            advance = Captured(
                lambda: update(pull()[0]), lambda: (state, moments, raw), start.device
            )
            reading = basis, scales, review.gradient  # type: ignore[assignment]
        if reviews:
            update(q)
        else:
            advance()
        if gathers:
            curvature.add(raw)
        tick()

    q = current(exact)
    fitted = replace(q.to(torch.float64), scales=_on_grid(q.scales))
    return Fit(fitted, review.alpha, review.hardness)


def _add(total: Tensor, factor: Any, one: Tensor, other: Tensor | None = None) -> Tensor:
    """total += factor × one × other. In a graph the factor is a tensor, which torch takes
    otherwise.
    """
    if isinstance(factor, Tensor):
        return total.addcmul_(one, factor if other is None else factor * other)
    return (
        total.add_(one, alpha=factor) if other is None else total.addcmul_(one, other, value=factor)
    )


class _Review:
    """Now and then: how often a draw errs, which sets α, and which examples are hard."""

    def __init__(
        self,
        target: Target,
        steps: int,
        price: float,
        generator: torch.Generator,
        alpha: float | None,
    ) -> None:
        self.target, self.steps, self.price, self.generator = target, steps, price, generator
        self.given, self.alpha = alpha, alpha or len(target.index) / (target.beta or 1)
        self.error, self.nats = 1.0, 0.0
        self.hardness: Tensor | None = None
        self.gradient = target.gradients(None, 1, generator)
        self.every = max(steps // _REVIEWS, 50)
        # Scoring the whole sample must stay a small part of the cost.
        reviews = math.ceil(4 * len(target.index) / (target.batch_size * self.every))
        self.whole_every = min(reviews * self.every, max(steps // self.every, 1) * self.every)

    def relapsed(self, step: int, q: PriorAndStart, weights: Tensor) -> bool:
        """Whether the error has leapt while the KL grew. Otherwise the review is taken in."""
        target, n = self.target, len(self.target.index)
        whole = step % self.whole_every == 0 and target.batch_size < n and target.beta > 0
        scores = target.scores(
            weights, target.index if whole else target.some(_SAMPLED, self.generator)
        )
        found = float(scores.error.nan_to_num(1).mean())
        nats = float(q.divergence()) + self.price + q.choices
        if found > self.error + 0.25 and not nats < 1.2 * self.nats:
            return True
        self.nats = nats
        self.error = (
            found if step < max(0.15 * self.steps, 2 * self.every) else (2 * self.error + found) / 3
        )
        self.alpha = self.given or _balanced_alpha(self.error, nats, n) / (target.beta or 1)
        if whole:
            squares, old = pulls(scores).square(), self.hardness
            self.hardness = (squares if old is None else 0.7 * old.square() + 0.3 * squares).sqrt()
            self.gradient = target.gradients(self.hardness, 1, self.generator)
        return False


def _balanced_alpha(error: float, nats: float, n: int) -> float:
    """How many nats the bound would trade for a unit of error, which the loss roughly equals."""
    risk = min(max(error, 0.5 / n, 1e-3), 0.3)
    bound = min(float(kl_inverse(risk, max(nats, 0) / n)) if math.isfinite(nats) else 1, 0.9)
    return 1.2 * n * max(math.log(bound * (1 - risk) / (risk * (1 - bound))), 0.2)


def _on_grid(scales: Tensor) -> Tensor:
    grid = torch.tensor(SCALES, dtype=torch.float64, device=scales.device)
    return grid[(scales.nan_to_num(1).log()[:, None] - grid.log()).abs().argmin(1)]


class _Curvature:
    """Running second moments of each layer's gradient, along its rows and along its columns.

    Their eigenvectors are the directions in which the loss is stiffest and slackest.
    """

    def __init__(self, basis: Basis) -> None:
        self.basis = basis
        self.sums: list[list[Tensor | None]] = [[None, None] for _ in basis.layers]

    def add(self, gradient: Tensor) -> None:
        parts = self.basis.coordinates(gradient).split(self.basis.sizes)
        for axes, part, sums in zip(self.basis.layers, parts, self.sums, strict=True):
            matrix = part.view(axes.shape)
            for side, factor in enumerate((matrix, matrix.T)):
                if axes.rotates[side]:
                    total = sums[side]
                    sums[side] = (
                        factor @ factor.T if total is None else total.addmm_(factor, factor.T)
                    )

    def eigenbasis(self) -> Basis:
        """In float64, so that it is orthogonal to 15 digits. Older gradients then count less."""

        def axes(total: Tensor | None) -> Tensor | None:
            if total is None:
                return None
            return torch.linalg.eigh(total.mul_(0.2).double().nan_to_num(0, 0, 0)).eigenvectors

        layers = zip(self.basis.layers, self.sums, strict=True)
        return replace(
            self.basis, layers=[replace(a, sides=(axes(s[0]), axes(s[1]))) for a, s in layers]
        )


def _rotate(state: Tensor, moments: Tensor, old: Basis, new: Basis) -> None:
    """Carry the mean over exactly, and each precision and second moment by its diagonal."""

    def overlap(before: Tensor | None, after: Tensor | None) -> Tensor | None:
        return None if after is None else (after if before is None else before.T @ after).square()

    pairs = zip(old.layers, new.layers, strict=True)
    layers = [
        Axes(a.shape, (overlap(a.sides[0], b.sides[0]), overlap(a.sides[1], b.sides[1])))
        for a, b in pairs
    ]
    spread = replace(new, layers=layers, order=torch.arange(len(new.order), device=state.device))
    state[0] = new.coordinates(old.weights(state[0]))
    state[1] = -spread.coordinates((-2 * state[1]).exp()).log() / 2
    moments[0], moments[1] = 0, spread.coordinates(moments[1])
