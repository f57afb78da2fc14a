"""What a bound counts, and the smooth stand-ins that training descends."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from pacgibbs.network import bounded_cross_entropy

# Outputs [..., examples, K] and the examples' labels give a value for each, [..., examples].
EachExample = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Losses:
    counted: EachExample  # in [0, 1]: the loss whose mean is bounded
    smooth: EachExample  # in [0, 1], with a gradient: a measure's `risk`
    fitting: EachExample  # for ordinary training, so it need not be bounded


def mistakes(logits: Tensor, labels: Tensor) -> Tensor:
    """Overflowed logits predict nothing, so they must not count as right or as wrong."""
    usable = (logits < math.inf).all(-1) & logits.isfinite().any(-1)
    return (logits.argmax(-1) != labels).to(logits.dtype).where(usable, torch.nan)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits.movedim(-1, 1), labels, reduction="none")


CLASSIFICATION = Losses(mistakes, bounded_cross_entropy, cross_entropy)
