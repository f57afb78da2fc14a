"""Many chains at once: each one's batches and noise, its snapshots, and where it diverged."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import cycle

import torch
from torch import Tensor

from pacgibbs.engine.streams import CountedStreams, OwnStreams
from pacgibbs.protocols import Schedule
from pacgibbs.sampler import BATCH_SIZE, langevin_chain, later_epochs, search_step_size
from pacgibbs.support.randomness import seed_of, stream


@dataclass(frozen=True)
class Chain:
    start: Tensor  # [D]
    alpha: float
    examples: Tensor  # the indices of its sample; equally many for chains that run together
    seed: str  # names the chain's own random streams

    def __post_init__(self) -> None:
        if not self.alpha > 0:
            raise ValueError(f"alpha must be positive, not {self.alpha}")
        if not len(self.examples):
            raise ValueError("examples is empty")


@dataclass(frozen=True)
class Batch:
    """What an objective may need at one step, with one entry for each row of the weights."""

    chains: Tensor  # [rows]: the position of the row's chain in the list being sampled
    examples: Tensor  # [rows, batch size]
    streams: OwnStreams | CountedStreams  # for a measure that draws examples of its own


# Weights [rows, D] and a minibatch give ν for each row.
Objective = Callable[[Tensor, Batch], Tensor]


@dataclass(frozen=True)
class Draw:
    """Where a chain ended. If `diverged_in` is set, `weights` is not a sample of anything."""

    weights: Tensor
    step_size: float = 0.0  # of the first epoch; 0 if the search gave up
    trials: int = 0  # how many step sizes were tried
    diverged_in: int | None = None  # the epoch in which a value stopped being finite
    snapshots: dict[int, Tensor] = field(default_factory=dict)  # by epoch


def sample(
    objective: Objective,
    chains: Sequence[Chain],
    schedule: Schedule,
    epochs: int,
    *,
    snapshots: Collection[int] = (),
    reads_data: bool = True,
    trials_at_once: int = 1,
) -> list[Draw]:
    """Search for each chain's step size, then run it for `epochs` passes over its sample.

    The last two arguments change the cost and not the result. An objective that ignores the
    minibatch needs one evaluation at the start, and one that is bound by memory can try several
    step sizes for the price of one.
    """
    if epochs < 1:
        raise ValueError(f"epochs must be at least 1, not {epochs}")
    draws = _search(objective, chains, schedule, reads_data, trials_at_once)
    if not schedule.keeps_trial:
        draws = [
            Draw(chain.start, draw.step_size, draw.trials)
            for chain, draw in zip(chains, draws, strict=True)
        ]
    active = {}
    for i, draw in enumerate(draws):
        if draw.diverged_in:
            continue
        last = schedule.first_epoch - 1 if draw.step_size else epochs  # with no step it stays put
        draws[i] = replace(
            draw, snapshots={e: draw.weights for e in sorted(snapshots) if e <= last}
        )
        if draw.step_size:
            active[i] = draws[i]
    if active:
        ends = _continue(objective, chains, active, schedule, epochs, snapshots)
        draws = [ends.get(i, draw) for i, draw in enumerate(draws)]
    return draws


def _continue(
    objective: Objective,
    chains: Sequence[Chain],
    draws: Mapping[int, Draw],
    schedule: Schedule,
    epochs: int,
    snapshots: Collection[int],
) -> dict[int, Draw]:
    """The epochs after the search. On a GPU, nothing here is done chain by chain, or waits."""
    start = weights = torch.stack([draw.weights for draw in draws.values()])
    kept = {}
    cohort = _Cohort(chains, list(draws), weights)
    sizes = weights.new_tensor([[draw.step_size] for draw in draws.values()], dtype=torch.float64)
    diverged_in = torch.zeros(len(weights), dtype=torch.long, device=weights.device)

    def one_epoch(epoch: int, weights: Tensor, step_size: Tensor) -> Tensor:
        moved, means = cohort.epoch(objective, weights, step_size, [f"epoch {epoch}"])
        moved = moved.where(diverged_in[:, None] == 0, weights)
        diverged_in.masked_fill_((diverged_in == 0) & ~means.isfinite(), epoch)
        return moved

    for epoch, weights in later_epochs(one_epoch, start, sizes, schedule, epochs):
        if epoch in snapshots:
            kept[epoch] = weights
        if weights.is_cpu and diverged_in.all():
            break
    ends = {}
    for row, ((i, draw), epoch) in enumerate(zip(draws.items(), diverged_in.tolist(), strict=True)):
        own = draw.snapshots | {e: each[row] for e, each in kept.items() if not 0 < epoch <= e}
        ends[i] = replace(draw, weights=weights[row], diverged_in=epoch or None, snapshots=own)
    return ends


@dataclass(frozen=True)
class Row:
    """One chain's state on entering an epoch. A search gives a chain several rows."""

    chain: int
    weights: Tensor
    step_size: float
    purpose: str  # names this epoch's random stream


def _search(
    objective: Objective, chains: Sequence[Chain], schedule: Schedule, reads_data: bool, width: int
) -> list[Draw]:
    """Each chain after the trial epoch of the step size that its search ends with."""
    starts = _starting_objectives(objective, chains, reads_data)
    steps = [*schedule.trials, schedule.last_resort] if schedule.last_resort else schedule.trials
    tried: dict[tuple[int, int], tuple[Tensor, float]] = {}  # by chain and trial

    def is_searching(chain: int, number: int) -> bool:
        earlier = (tried[chain, each][1] for each in range(number) if (chain, each) in tried)
        return not any(schedule.accepts(mean, starts[chain]) for mean in earlier)

    def trial(chain: int, number: int, _: float) -> float:
        if (chain, number) not in tried:  # run it for all the chains that will ask for it
            numbers = range(number, min(number + width, len(steps)))
            others = [i for i in range(chain, len(chains)) if is_searching(i, number)]
            pairs = [(i, each) for i in others for each in numbers]
            rows = [Row(i, chains[i].start, steps[each], f"trial {each}") for i, each in pairs]
            tried.update(zip(pairs, run_epoch(objective, chains, rows), strict=True))
        return tried[chain, number][1]

    draws = []
    for i, chain in enumerate(chains):
        found = search_step_size(partial(trial, i), starts[i], schedule)
        weights, mean = tried[i, found.trials - 1] if found.step_size else (chain.start, 0.0)
        draws.append(
            Draw(weights, found.step_size, found.trials, None if math.isfinite(mean) else 1)
        )
    return draws


def _starting_objectives(
    objective: Objective, chains: Sequence[Chain], reads_data: bool
) -> list[float]:
    weights = torch.stack([chain.start for chain in chains])
    batches = _Cohort(chains, range(len(chains)), weights).batches(["start"])
    with torch.no_grad():
        values = [objective(weights, batch) for batch in (batches if reads_data else batches[:1])]
    if values[0].shape != (len(chains),):
        raise ValueError(
            f"the objective must give one value for each of {len(chains)} chains, "
            f"not a tensor of shape {tuple(values[0].shape)}"
        )
    means = torch.stack(values, 1).double().mean(1)
    if not means.isfinite().all():
        raise ValueError(f"the objective is not finite at the starting weights: {means.tolist()}")
    return means.tolist()


def run_epoch(
    objective: Objective, chains: Sequence[Chain], rows: Sequence[Row]
) -> list[tuple[Tensor, float]]:
    """Each row's weights and mean minibatch objective, which is NaN if the row diverged."""
    weights = torch.stack([row.weights for row in rows])
    step_size = weights.new_tensor([[row.step_size] for row in rows])
    cohort = _Cohort(chains, [row.chain for row in rows], weights)
    weights, means = cohort.epoch(objective, weights, step_size, [row.purpose for row in rows])
    return list(zip(weights, means.tolist(), strict=True))


class _Cohort:
    """The chains at these positions, as the rows of one batch."""

    def __init__(self, chains: Sequence[Chain], positions: Sequence[int], like: Tensor) -> None:
        own = [chains[i] for i in positions]
        self.seeds, self.noisy = [c.seed for c in own], [c.alpha < math.inf for c in own]
        self.positions = torch.tensor(positions, device=like.device)
        self.examples = torch.stack([chain.examples for chain in own])
        self.alpha = like.new_tensor([[chain.alpha] for chain in own])
        self.keys = self.positions.new_tensor([*map(seed_of, self.seeds)]) if like.is_cuda else None

    def batches(self, purposes: Sequence[str]) -> list[Batch]:
        """One pass over each row's sample in a fresh order. The last batch may be smaller."""
        streams = self._streams(purposes)
        shuffled = self.examples.gather(1, streams.orders(self.examples.shape[1]))
        return [Batch(self.positions, part, streams) for part in shuffled.split(BATCH_SIZE, 1)]

    def _streams(self, purposes: Sequence[str]) -> OwnStreams | CountedStreams:
        """`purposes` name this pass's random numbers: one for all the rows, or one for each."""
        if self.keys is None:
            names = zip(self.seeds, cycle(purposes))
            return OwnStreams([stream(seed, purpose) for seed, purpose in names])
        if len(purposes) == 1:  # which needs no upload
            return CountedStreams(self.keys ^ seed_of(purposes[0]))
        salts = self.keys.new_tensor([seed_of(each) for each in purposes])
        return CountedStreams(self.keys ^ salts)

    def epoch(
        self, objective: Objective, weights: Tensor, step_size: Tensor, purposes: Sequence[str]
    ) -> tuple[Tensor, Tensor]:
        batches, values = self.batches(purposes), []

        def noted(weights: Tensor, batch: Batch) -> Tensor:
            value = objective(weights, batch)
            values.append(value.detach())
            return value

        noises = batches[0].streams.normals(weights, self.noisy)
        weights = langevin_chain(noted, weights, batches, self.alpha, step_size, noises)
        # NaN and infinity never turn finite again, so one check an epoch finds them.
        means = torch.stack(values, 1).double().mean(1)
        return weights, means.where(weights.isfinite().all(1), math.nan)
