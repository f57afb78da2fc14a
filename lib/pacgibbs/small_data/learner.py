"""A learner for tasks of n points, meta-trained so that its own bound comes out tight.

The first `split` points go to the prior, and only the others enter the bound. A PAC-Bayes
learner's posterior reads all n. The test-set learner has no prior, and reads the first `split`.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from pacgibbs.checkpoints import resumable
from pacgibbs.engine import graphs
from pacgibbs.small_data import gaussians, objectives, processes
from pacgibbs.small_data.gaussians import Gaussians
from pacgibbs.small_data.settings import Cnn, Mlp, Recipe, require_objective
from pacgibbs.small_data.tasks import Tasks
from pacgibbs.support.randomness import seeded

_PATIENCE, _PROGRESS = 100, 1e-4


class Learner(nn.Module):
    def __init__(
        self,
        design: Cnn | Mlp,
        recipe: Recipe,
        objective: str,
        n: int,
        split: int,
        generator: torch.Generator,
    ) -> None:
        super().__init__()
        require_objective(objective)
        if not 0 <= split < n:
            raise ValueError(f"split must leave the bound some of the {n} points, not be {split}")
        self.n, self.split, self.recipe = n, split, recipe
        self.holds_out = objective == "test_set"
        with seeded(generator):
            self.features = processes.feature_map(design)
            self.posterior_process = processes.process(design)
            if not self.holds_out:
                fixed = processes.FixedGaussian(design.features)
                self.prior_process = processes.process(design) if split else fixed
                self.bound = objectives.objective(objective, n - split, recipe, generator)

    def prior(self, tasks: Tasks) -> Gaussians:
        return self.prior_process(tasks.points(0, self.split))

    def posterior(self, tasks: Tasks) -> Gaussians:
        return self.posterior_process(tasks.points(0, self.split if self.holds_out else self.n))

    def risk(self, q: Gaussians, points: Tasks) -> Tensor:
        return gaussians.gibbs_risk(q, self.features(points.x), points.y)

    def loss(self, tasks: Tasks) -> Tensor:
        q = self.posterior(tasks)
        if self.holds_out:
            return self.risk(q, tasks.points(self.split)).mean()
        kl = gaussians.divergence(q, self.prior(tasks)).clamp_min(0)
        return self.bound(self.risk(q, tasks.points(self.split, self.n)), kl).mean().log()

    def log_loss(self, tasks: Tasks) -> Tensor:
        """A warm-up whose gradient, unlike the risk's, survives a confident mistake."""
        q, rest = self.posterior(tasks), tasks.points(self.split)
        margins = rest.y * gaussians.margins(q, self.features(rest.x))
        loss = nn.functional.softplus(-1.7 * margins).mean()  # Φ(t) is about sigmoid(1.7 t)
        if self.holds_out:
            return loss
        return loss + gaussians.divergence(q, self.prior(tasks)).mean() / (
            2 * (self.n - self.split)
        )


def meta_train(learner: Learner, tasks: Tasks, generator: torch.Generator) -> list[float]:
    """Train in place. Returns the mean loss in each twentieth of the steps."""
    recipe, device = learner.recipe, tasks.x.device
    optimiser = graphs.adam(learner.parameters(), recipe.lr, weight_decay=1e-5)
    per_epoch, losses = len(tasks) // recipe.batch_size, tasks.x.new_zeros(recipe.steps)
    order, rows, last = (
        torch.arange(len(tasks), device=device),
        graphs.Slot(device),
        losses.new_zeros(()),
    )
    batches = order.split(recipe.batch_size)

    def descend(loss_of: Callable[[Tasks], Tensor]) -> None:
        loss = loss_of(tasks.rows(rows.value))
        optimiser.zero_grad()
        loss.backward()
        if recipe.anneals:
            nn.utils.clip_grad_norm_(learner.parameters(), 1.0, foreach=True)
        optimiser.step()
        last.copy_(loss.detach())

    warm_up, main = (
        graphs.Captured(partial(descend, each), lambda: [last, *graphs.state_of(optimiser)], device)
        for each in (learner.log_loss, learner.loss)
    )
    state = {"learner": learner, "optimiser": optimiser, "generator": generator}
    for step in resumable(recipe.steps, order=order, losses=losses, **state):
        if step % per_epoch == 0:
            order.copy_(torch.randperm(len(tasks), generator=generator))
        rows.put(batches[step % per_epoch])
        progress = step / recipe.steps
        if recipe.anneals:
            factor = min((step + 1) / (0.02 * recipe.steps), 1, (1 - progress) / 0.7)
            graphs.set_rate(optimiser, recipe.lr * factor)
        (warm_up if progress < recipe.warm_up else main)()
        losses[step] = last
    parts = losses.split(math.ceil(recipe.steps / 20))
    return torch.stack([part.mean() for part in parts]).tolist()


def refine(learner: Learner, tasks: Tasks) -> Gaussians:
    """Optimise each task's posterior directly, with everything else frozen.

    A PAC-Bayes bound holds for all posteriors at once, so it may be minimised itself. The test-set
    learner minimises its training risk, and reads no held-out point, even to decide when to stop.
    """
    recipe, split = learner.recipe, learner.split
    seen = tasks.points(0, split) if learner.holds_out else tasks.points(split, learner.n)
    with torch.no_grad():
        start, features = learner.posterior(tasks), learner.features(seen.x)
        prior = None if learner.holds_out else learner.prior(tasks)
    if not seen.x.shape[1]:
        return start
    if prior is None:
        return _descend(start, lambda q: gaussians.gibbs_risk(q, features, seen.y), recipe)
    if not recipe.whitens:

        def bound(q: Gaussians) -> Tensor:
            kl = gaussians.divergence(q, prior).clamp_min(0)
            return learner.bound(gaussians.gibbs_risk(q, features, seen.y), kl)

        return _descend(start, bound, recipe)

    white_features, offset = features @ prior.factor, (features * prior.mean[:, None]).sum(-1)

    def white_bound(q: Gaussians) -> Tensor:
        risk = torch.special.ndtr(-seen.y * gaussians.margins(q, white_features, offset)).mean(-1)
        return learner.bound(risk, gaussians.standard_divergence(q).clamp_min(0))

    white = _descend(gaussians.whitened(start, prior), white_bound, recipe)
    mean = prior.mean + (prior.factor @ white.mean[..., None])[..., 0]
    return Gaussians(mean, prior.factor @ white.factor)


def _descend(start: Gaussians, value: Callable[[Gaussians], Tensor], recipe: Recipe) -> Gaussians:
    """Adam on each task's ln(value), until a hundred steps no longer lower the mean value."""
    free = [
        each.requires_grad_() for each in (start.mean.clone(), gaussians.to_square(start.factor))
    ]
    optimiser = torch.optim.Adam(free, recipe.post_hoc_lr, fused=True)
    earlier = math.inf
    for step in range(recipe.post_hoc_steps):
        if recipe.anneals:
            optimiser.param_groups[0]["lr"] = recipe.post_hoc_lr * (
                1 - step / recipe.post_hoc_steps
            )
        values = value(gaussians.from_square(*free))
        if step % _PATIENCE == 0:
            now = float(values.detach().mean())
            if not now < earlier - _PROGRESS:
                break
            earlier = now
        optimiser.zero_grad()
        (values + 1e-6).log().sum().backward(inputs=free)
        optimiser.step()
    return gaussians.from_square(*(each.detach() for each in free))
