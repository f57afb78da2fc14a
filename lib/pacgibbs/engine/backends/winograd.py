"""Winograd's minimal filtering matrices, written out as a C header for the kernel.

A correlation of `taps` weights g with `outputs + taps - 1` inputs d is the transpose of a
polynomial product, so it can be done by evaluating at that many points:

    y = out.T @ ((weight @ g) * (into @ d))

This takes one multiplication per point instead of `outputs * taps` in all.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

# Small points keep float32 rounding near 1e-6. The kernel relies on the order: zero, three
# pairs of opposite sign, then the rest. The point at infinity is always added last.
POINTS = (0.0, 1.0, -1.0, 2.0, -2.0, 0.5, -0.5, 0.25)

# (outputs, taps) of layers 2 to 4. Each row is done in two halves, and the stride of layer 2
# turns its five taps into three on the even columns and two on the odd ones.
LAYERS = {2: (6, 3), 3: (5, 5), 4: (4, 5)}


@dataclass(frozen=True)
class Transforms:
    """The three matrices above, each with one row per point."""

    into: NDArray[np.float64]
    weight: NDArray[np.float64]
    out: NDArray[np.float64]


def transforms(outputs: int, taps: int) -> Transforms:
    count = outputs + taps - 1

    def evaluation(terms: int) -> NDArray[np.float64]:
        finite = np.vander(POINTS[: count - 1], terms, increasing=True)
        return np.vstack([finite, np.eye(terms)[-1]])

    # Rounding restores the exact zeros, which the compiler then skips.
    into = np.linalg.inv(evaluation(count)).T.round(13).astype(np.float64)
    return Transforms(into, evaluation(taps), evaluation(outputs))


def header() -> str:
    """One initialiser per layer for the kernel's `Transforms` struct."""

    def braces(matrix: NDArray[np.float64]) -> str:
        return str(matrix.tolist()).replace("[", "{").replace("]", "}")

    lines = []
    for layer, shape in LAYERS.items():
        t = transforms(*shape)
        matrices = ", ".join(braces(matrix) for matrix in (t.into, t.weight, t.out))
        lines.append(f"#define TRANSFORMS_{layer} {{{matrices}}}\n")
    return "".join(lines)
