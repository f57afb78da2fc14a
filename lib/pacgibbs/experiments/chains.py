"""Carrying out the paper's SGLD and SGD runs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from pacgibbs import measures
from pacgibbs.campaign.run import Arrays, Outcome, Run
from pacgibbs.engine import traits
from pacgibbs.engine.chains import Batch, Chain, Draw, Objective, sample
from pacgibbs.engine.neural import predictor_from, side_by_side
from pacgibbs.engine.objective import (
    Setting,
    TaskNu,
    nu_of,
    objective_of,
    risk_objective,
    risks,
    summary,
)
from pacgibbs.engine.task import Task, roughened
from pacgibbs.gibbs import anchor_and_start, distance, is_ideal
from pacgibbs.predictor import Predictor, neural_measure
from pacgibbs.protocols import PROTOCOLS
from pacgibbs.support.randomness import stream

if TYPE_CHECKING:
    from pacgibbs.experiments.runs import ChainRun, PredictorRun, SgdRun

_TRIALS = 3  # step sizes at once, for chains whose cost is in reading a predictor


def run_chains(
    runs: Sequence["ChainRun"], inputs: Mapping[Run, Arrays], device: torch.device
) -> list[Outcome]:
    """Sample one family of chains together. Their weights come back too, but are not kept."""
    first, task, protocol = runs[0], runs[0].task(device), PROTOCOLS[runs[0].protocol]
    needed = dict.fromkeys(run.predictor for run in runs if run.predictor)
    predictors = {each: predictor_from(inputs[each], device) for each in needed}
    settings, nus, chains = [], [], []
    for run in runs:
        setting = _setting(run, run.m, task)
        nu, start = _nu(run, predictors), None
        if run.variant and run.sgd:
            h_sgd = torch.from_numpy(inputs[run.sgd]["weights"]).to(device)
            f, reference = partial(setting.value, nu), setting.initial("reference")
            anchor, start = anchor_and_start(f, run.variant, h_sgd, reference, protocol)
            nu = replace(nu, anchor=anchor)
            if is_ideal(run.measure, run.variant):
                start = h_sgd
        settings.append(setting)
        nus.append(nu)
        chains.append(setting.chain(run.role, run.description["alpha"], run.key, start))

    together = _batched(nus, chains[0].start)
    if len(predictors) > 1:
        owners = [list(predictors).index(run.predictor) for run in runs if run.predictor]
        objective = _of_many_predictors(list(predictors.values()), owners, together)
    else:
        objective = objective_of(together, settings, chains, all(run.is_rough for run in runs))
    if is_ideal(first.measure, first.variant):
        ends = [Draw(chain.start) for chain in chains]
    else:
        ends = sample(
            objective,
            chains,
            protocol.schedule_4_4 if first.variant else protocol.schedule,
            first.epochs,
            reads_data=first.reads_data,
            trials_at_once=_TRIALS if predictors else 1,
        )
    return list(map(_outcome, runs, settings, nus, chains, ends))


def run_sgd(runs: Sequence["SgdRun"], device: torch.device) -> list[Outcome]:
    """Train each for a random number of epochs. All go on together, and each keeps its own last."""
    task, schedule = runs[0].task(device), PROTOCOLS[runs[0].protocol].schedule
    chains, lengths, outcomes = [], [], []
    for run in runs:
        generator = stream(run.data.name, run.seed, "sgd epochs")
        drawn = torch.randint(1, run.most_epochs + 1, (), generator=generator)
        lengths.append(max(int(drawn), run.least_epochs or 1))
        # The shuffles are those of the run with no least, so a second pass is all that differs.
        shuffles = replace(run, least_epochs=None).key
        start = _setting(run, run.data.examples, task).start("sgd")
        chains.append(Chain(start, math.inf, task.train.every, shuffles))
    draws = sample(
        risk_objective(roughened(task)), chains, schedule, max(lengths), snapshots={*lengths}
    )
    for draw, epochs in zip(draws, lengths, strict=True):
        if epochs in draw.snapshots:
            draw = replace(draw, weights=draw.snapshots[epochs], diverged_in=None)
        values = risks("sample", task.scores(draw.weights, task.train))
        values |= risks("test", task.scores(draw.weights, task.test_set))
        weights = {"weights": draw.weights.cpu().numpy()}
        outcomes.append(Outcome({"epochs_run": epochs, **summary(draw, values)}, weights))
    return outcomes


def _nu(run: "ChainRun", predictors: Mapping["PredictorRun", Predictor]) -> TaskNu:
    protocol = PROTOCOLS[run.protocol]
    if not run.predictor:
        given = run.custom.function if run.custom else run.measure
        return nu_of(given, run.beta, protocol, has_test_set=True)
    measure = neural_measure(predictors[run.predictor], protocol.normalises_predictor_input)
    return TaskNu(measure, run.beta, traits=traits.NEURAL, protocol=protocol)


def _of_many_predictors(
    predictors: Sequence[Predictor], owners: Sequence[int], nu: TaskNu
) -> Objective:
    """|f − anchor|, where chain i has predictor `owners[i]`. A chain has a seat a trial."""
    normalise = nu.protocol.normalises_predictor_input
    predict = partial(side_by_side(predictors).predict, normalise=normalise)
    anchors, most = torch.as_tensor(nu.anchor), max(map(owners.count, owners))
    places = [owner * most + owners[:i].count(owner) for i, owner in enumerate(owners)]
    first_seats = _TRIALS * torch.tensor(places, device=anchors.device)

    def objective(weights: Tensor, batch: Batch) -> Tensor:
        # A chain's rows are next to each other, so these differ.
        seats = (
            first_seats[batch.chains] + torch.arange(len(weights), device=weights.device) % _TRIALS
        )
        seated = weights.new_zeros(len(predictors) * most * _TRIALS, weights.shape[1])
        gaps = predict(
            seated.index_copy(0, seats, weights).view(len(predictors), -1, weights.shape[1])
        )
        return distance(gaps.flatten().index_select(0, seats), anchors[batch.chains])

    return objective


def _setting(run: "ChainRun | SgdRun", m: int, task: Task) -> Setting:
    """A data set's name and a seed name all that their runs share."""
    order = torch.randperm(run.data.examples, generator=stream(run.data.name, run.seed, "split"))
    order = order.to(task.device)
    initial = cache(lambda name: task.model.initial(stream(run.data.name, run.seed, name)))
    return Setting(task, PROTOCOLS[run.protocol], order[:m], order[m:], initial)


def _batched(nus: Sequence[TaskNu], like: Tensor) -> TaskNu:
    """One ν for a batch. A measure of one network runs alone."""
    if not nus[0].traits.batched:
        return nus[0]
    columns = {name: [getattr(nu, name) for nu in nus] for name in ("beta", "anchor")}
    given = {name: like.new_tensor(each) for name, each in columns.items() if None not in each}
    return replace(nus[0], **given)  # type: ignore[arg-type]


def _outcome(run: "ChainRun", setting: Setting, nu: TaskNu, chain: Chain, end: Draw) -> Outcome:
    values = {}
    if not end.diverged_in:
        values = setting.measured(nu, end.weights, chain.start, run.role)
        for name, norm in measures.NORMS.items():
            values[name] = setting.value(norm, end.weights)
        values["largest_weight"] = float(end.weights.abs().max())
    return Outcome(summary(end, values), {"weights": end.weights.cpu().numpy()})
