"""The two experimental protocols, as data.

`released` is what the authors' code does, and it produced the published figures. `described`
is what the text says. docs/differences.md sets them side by side.
"""

import math
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Schedule:
    """How a chain finds its first step size, and how the step then shrinks."""

    trials: tuple[float, ...]  # tried in order, each for one epoch from the same start
    tolerance: float  # a trial's mean objective must be under the starting one plus this
    last_resort: float | None  # taken if every trial fails; None leaves the chain at its start
    keeps_trial: bool  # the accepted trial counts as epoch 1
    halves: bool  # halve after each epoch, instead of scaling epoch e by (e + 1)^-1/2

    @property
    def first_epoch(self) -> int:
        """The first that is left to run after the search."""
        return 2 if self.keeps_trial else 1

    def accepts(self, objective: float, start: float) -> bool:
        if not math.isfinite(objective):
            return False
        if self.tolerance:
            return objective <= start + self.tolerance
        return objective < start

    def decay(self, epoch: int) -> float:
        """The factor on the step size in this epoch, counted from 1."""
        if epoch == 1:
            return 1.0
        return 0.5 ** (epoch - 1) if self.halves else float((epoch + 1) ** -0.5)


@dataclass(frozen=True)
class Protocol:
    name: str
    schedule: Schedule
    schedule_4_4: Schedule  # for the chains of Section 4.4
    splits_biases: bool  # a bias vector is a layer of its own in the norms
    squares_dist_fro: bool
    starts_at_reference: bool  # prior and posterior chains both start at v
    anchors_plain: bool  # the plain form is |f(h) - f(v)| from v, instead of f(h) from h_SGD
    normalises_predictor_input: bool  # while sampling; training always normalises
    keeps_initial_snapshot: bool


_FROM_ONE = tuple(float(f"1e-{power}") for power in range(11))
_RELEASED = Schedule(_FROM_ONE, tolerance=1e-4, last_resort=0.1, keeps_trial=True, halves=False)
_DESCRIBED = Schedule(_FROM_ONE[1:], tolerance=0, last_resort=None, keeps_trial=False, halves=True)

RELEASED = Protocol(
    name="released",
    schedule=_RELEASED,
    schedule_4_4=replace(_RELEASED, tolerance=0.01, last_resort=None),
    splits_biases=True,
    squares_dist_fro=True,
    starts_at_reference=False,
    anchors_plain=False,
    normalises_predictor_input=False,
    keeps_initial_snapshot=True,
)
DESCRIBED = Protocol(
    name="described",
    schedule=replace(_DESCRIBED, trials=2 * _DESCRIBED.trials),
    schedule_4_4=_DESCRIBED,
    splits_biases=False,
    squares_dist_fro=False,
    starts_at_reference=True,
    anchors_plain=True,
    normalises_predictor_input=True,
    keeps_initial_snapshot=False,
)
PROTOCOLS = {protocol.name: protocol for protocol in (RELEASED, DESCRIBED)}

# How many trainings Appendix D.3.1 runs at each share of validation data.
ZOO_SHARES = {0.99: 1000, 0.97: 1000, 0.95: 1000, 0.93: 1000, 0.9: 120}
ZOO_SHARES |= dict.fromkeys((0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1), 110)


def zoo_order(size: int) -> list[tuple[float, int]]:
    """Each training's share and number, in an order that lets a zoo grow without changing.

    Each share comes once, and from then on every prefix keeps the paper's proportions.
    """

    def place(training: tuple[float, int]) -> tuple[float, float]:
        share, number = training
        return (number + 0.5) / ZOO_SHARES[share] if number else 0, -share

    every = [(share, number) for share, count in ZOO_SHARES.items() for number in range(count)]
    if not 1 <= size <= len(every):
        raise ValueError(f"a zoo's size must lie in 1..{len(every)}, not {size}")
    return sorted(every, key=place)[:size]
