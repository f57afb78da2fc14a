"""Complexity measures. Each is a plain function from a batch of networks to one value apiece."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import vector_norm

from pacgibbs.protocols import Protocol


@dataclass(frozen=True)
class Hypotheses:
    """What a measure may read. Every tensor has one row for each chain.

    The risks are bounded cross-entropies: on a minibatch while sampling, and on the whole set
    in a bound. They are functions so that a measure pays only for those that it calls.
    """

    weights: Tensor  # w
    reference: Tensor  # v, drawn like an initialisation
    layer_sizes: tuple[int, ...]
    risk: Callable[[], Tensor]
    test_risk: Callable[[], Tensor]
    response_to_ones: Callable[
        [Tensor], Tensor
    ]  # any weights → summed logits for an all-ones input

    def layer_norms(self, values: Tensor) -> Tensor:
        """The Euclidean norm of each layer's share of `values`, as [chains, layers]."""
        # vector_norm has gradient 0 at 0, where the square root of a sum would give NaN.
        return torch.stack(
            [vector_norm(part, dim=1) for part in values.split(self.layer_sizes, 1)], 1
        )


Measure = Callable[[Hypotheses], Tensor]


def risk(h: Hypotheses) -> Tensor:
    return h.risk()


def dist_fro(h: Hypotheses) -> Tensor:
    """Σ_i ‖w_i − v_i‖, over the layers."""
    return h.layer_norms(h.weights - h.reference).sum(1)


def squared_dist_fro(h: Hypotheses) -> Tensor:
    """Σ_i ‖w_i − v_i‖², which is DistFro in the released code."""
    return (h.weights - h.reference).square().sum(1)


def dist_l2(h: Hypotheses) -> Tensor:
    """‖w − v‖."""
    return vector_norm(h.weights - h.reference, dim=1)


def par_norm(h: Hypotheses) -> Tensor:
    """Σ_i ‖w_i‖²."""
    return h.weights.square().sum(1)


def path_norm(h: Hypotheses) -> Tensor:
    """The summed logits of the squared-weight network on an all-ones input."""
    return h.response_to_ones(h.weights.square())


def sum_fro(h: Hypotheses) -> Tensor:
    """L times the geometric mean of the L layers' squared norms."""
    norms = h.layer_norms(h.weights)
    smallest = torch.finfo(norms.dtype).tiny  # keeps the gradient finite if a layer is zero
    return len(h.layer_sizes) * torch.exp(2 * norms.clamp_min(smallest).log().mean(1))


def gap(h: Hypotheses) -> Tensor:
    """|test risk − empirical risk|: an ideal, since it reads the test set."""
    return (h.test_risk() - h.risk()).abs()


def regularised(measure: Measure, beta: Tensor | float) -> Measure:
    """β risk + (1 − β) measure, as in Section 4.3."""
    return lambda h: beta * h.risk() + (1 - beta) * measure(h)


def anchored(measure: Measure, anchor: Tensor | float) -> Measure:
    """|measure − anchor|. With the measure of h_SGD as anchor, this is Section 4.4's D variant."""
    return lambda h: (measure(h) - anchor).abs()


def single_valued(measure: Measure) -> Measure:
    """A user's measure of one network, whose result is checked and given the shape [1]."""

    def checked(h: Hypotheses) -> Tensor:
        value = measure(h)
        if not isinstance(value, Tensor) or not value.is_floating_point():
            found = getattr(value, "dtype", type(value).__name__)
            raise ValueError(f"the measure must return a differentiable float tensor, not {found}")
        if value.numel() != 1:
            raise ValueError(f"the measure must return a scalar, not shape {tuple(value.shape)}")
        return value.reshape(1)

    return checked


def norms(protocol: Protocol) -> dict[str, Measure]:
    """The five measures that read the weights alone, by name."""
    return {
        "dist_fro": squared_dist_fro if protocol.squares_dist_fro else dist_fro,
        "dist_l2": dist_l2,
        "par_norm": par_norm,
        "path_norm": path_norm,
        "sum_fro": sum_fro,
    }
