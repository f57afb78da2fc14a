"""From a measure to a Gibbs law ∝ exp(−α ν): the shape ν, and where its chain starts."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from pacgibbs.hypotheses import Hypotheses
from pacgibbs.measures import Measure
from pacgibbs.protocols import Protocol


@dataclass(frozen=True)
class Nu:
    """ν = μ/α, the function that a chain descends. It is a measure in its turn.

    For many chains at once, `beta` and `anchor` may have an entry for each.
    """

    measure: Measure
    beta: Tensor | float | None = None
    anchor: Tensor | float | None = None

    def __call__(self, h: Hypotheses) -> Tensor:
        if self.anchor is not None:
            return distance(self.measure(h), self.anchor)
        if self.beta is not None:  # Section 4.3: a regularised risk
            return self.beta * h.risk() + (1 - self.beta) * self.measure(h)
        return self.measure(h)  # Section 4.2


def distance(value: Tensor, anchor: Tensor | float) -> Tensor:
    """Section 4.4's ν: how far f lies from its value at another network."""
    return (value - anchor).abs()


def is_ideal(measure: str, variant: str | None) -> bool:
    """Section 4.4's Gap reads the test set. It runs no chain, and bounds h_SGD itself."""
    return measure == "gap" and variant is not None


def start_name(role: str, protocol: Protocol) -> str:
    """The initialisation from which a "posterior" or a "prior" chain starts (Section 4.1)."""
    return "reference" if protocol.starts_at_reference else f"{role} start"


def anchor_and_start(
    f: Callable[[Tensor], float], variant: str, h_sgd: Tensor, reference: Tensor, protocol: Protocol
) -> tuple[float, Tensor]:
    """Section 4.4 samples ν = |f − anchor|, from the network that gives the anchor.

    The "D" variant anchors f at h_SGD, which was trained in the ordinary way.
    """
    if variant == "D":
        return f(h_sgd), h_sgd
    if protocol.anchors_plain:
        return f(reference), reference
    return 0.0, h_sgd  # no measure is negative, so |f − 0| is f
