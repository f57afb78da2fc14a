"""Carrying out the small-data paper's runs."""

import math
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pacgibbs.campaign.run import Outcome
from pacgibbs.checkpoints import resumable
from pacgibbs.small_data import convex, gaussians, objectives
from pacgibbs.small_data.gaussians import Gaussians
from pacgibbs.small_data.generic import generic_bound
from pacgibbs.small_data.learner import Learner, meta_train, refine
from pacgibbs.small_data.settings import DELTA, Atoms, Recipe
from pacgibbs.small_data.tasks import Tasks, draw_tasks
from pacgibbs.support.randomness import stream

RISK_POINTS = 300  # a scored task's extra points, which estimate the true risk
EXAMPLES, CURVE_POINTS = 3, 81
_CHUNK = 128  # tasks refined together


def run_convex(
    key: str, atoms: Atoms, width: int, steps: int, points: int, anneals: bool, device: torch.device
) -> Outcome:
    """Train on a coarse grid, but record the theorem's own value, with I_Δ enclosed from above."""
    network = convex.ConvexNetwork(width, stream(key)).to(device)
    count = math.ceil(4 * math.log10(steps)) + 1
    measured_at = sorted({round(step) for step in np.geomspace(1, steps, count)})
    bounds: list[float] = []
    for step in convex.descend(atoms, network, steps, points, anneals, bounds=bounds):
        if step in measured_at:
            if not all(map(math.isfinite, values := network.values())):
                return Outcome({"diverged": True})
            each = generic_bound(atoms.risks, atoms.kls, atoms.n, DELTA, convex.comparator(values))
            bounds.append(float(np.mean(each)))
    with torch.no_grad():
        on_grid = float(convex.training_bounds(atoms, network, points).clamp_max(1).mean())
    found = {"checkpoints": measured_at, "bounds": bounds, "grid_bound": on_grid}
    return Outcome({"diverged": False, **found})


@lru_cache(maxsize=2)
def shared_tasks(role: str, n: int, count: int, extra: int) -> Tasks:
    """The same for every learner, so that their results can be paired."""
    return draw_tasks(count, n + extra, stream("tasks", role, n))


def run_meta(
    learner: Learner, generator: torch.Generator, scored_on: str, count: int, device: torch.device
) -> Outcome:
    """Meta-train, and then score on `count` tasks of the stream `scored_on`."""
    recipe, n, learner = learner.recipe, learner.n, learner.to(device)
    training = shared_tasks("training", n, recipe.tasks, recipe.extra_targets).to(device)
    losses = meta_train(learner, training, generator)
    if not all(map(math.isfinite, losses)):
        return Outcome({"diverged": True})

    learner.requires_grad_(False)
    if learner.holds_out:  # it has no prior to hold it back, so it keeps the paper's gentle rate
        learner.recipe = replace(recipe, post_hoc_lr=Recipe.post_hoc_lr)
    tasks = shared_tasks(scored_on, n, count, RISK_POINTS).to(device)
    stages: dict[str, list[dict[str, Tensor]]] = {"trained": [], "refined": []}
    examples: dict[str, Any] = {}
    chunks = math.ceil(len(tasks) / _CHUNK)
    for number in resumable(chunks, learner=learner, stages=stages, examples=examples):
        chunk = tasks.rows(slice(number * _CHUNK, (number + 1) * _CHUNK))
        refined = refine(learner, chunk.points(0, n))
        stages["trained"].append(_score(learner, learner.posterior(chunk), chunk))
        stages["refined"].append(_score(learner, refined, chunk))
        if not number:
            examples |= _examples(learner, refined, chunk)
    if not all(v.isfinite().all() for parts in stages.values() for p in parts for v in p.values()):
        return Outcome({"diverged": True})

    found: dict[str, Any] = {
        stage: {name: _rounded_up(torch.cat([part[name] for part in parts])) for name in parts[0]}
        for stage, parts in stages.items()
    }
    if isinstance(bound := getattr(learner, "bound", None), objectives.Catoni):
        found["beta"] = float(bound.log_beta.exp())
    if isinstance(bound, objectives.LearnedConvex):
        found["convex"] = bound.network.values()
    losses = [round(loss, 4) for loss in losses]
    return Outcome({"diverged": False, **found, "examples": examples, "losses": losses})


def _rounded_up(values: Tensor) -> list[float]:
    """Five decimals keep a record small, and rounding up keeps a bound true."""
    return (
        np.ceil(values.cpu().numpy() * 1e5) / 1e5 if values.is_floating_point() else values
    ).tolist()


def _score(learner: Learner, q: Gaussians, tasks: Tasks) -> dict[str, Tensor]:
    """What each task's bound needs, and its true risk, in float64."""
    q, parts = q.double(), (tasks.points(learner.split, learner.n), tasks.points(learner.n))
    scored, fresh = ((learner.features(part.x).double(), part.y) for part in parts)
    if learner.holds_out:
        true_risk = gaussians.mean_errors(q, *fresh).double() / RISK_POINTS
        return {"errors": gaussians.mean_errors(q, *scored), "true_risk": true_risk}
    return {
        "empirical_risk": gaussians.gibbs_risk(q, *scored),
        "kl": gaussians.divergence(q, learner.prior(tasks).double()).clamp_min(0),
        "true_risk": gaussians.gibbs_risk(q, *fresh),
    }


def _examples(learner: Learner, refined: Gaussians, tasks: Tasks) -> dict[str, Any]:
    """The first tasks' points, and the chance of predicting +1 along the line."""
    line = torch.linspace(-2, 2, CURVE_POINTS, device=tasks.x.device).expand(len(tasks), -1)
    laws = {"posterior": refined} | ({} if learner.holds_out else {"prior": learner.prior(tasks)})
    features = learner.features(line)
    shown = {"x": tasks.x[:, : learner.n], "y": tasks.y[:, : learner.n]}
    shown |= {name: torch.special.ndtr(gaussians.margins(q, features)) for name, q in laws.items()}
    return {
        name: each[:EXAMPLES].double().round(decimals=3).tolist() for name, each in shown.items()
    }
