"""Complexity measures. Each is a plain function from networks to one value apiece.

The paper's measures take any number of chains at once. Yours, like the last four here, is shown one
network at a time.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.linalg import matrix_norm, vector_norm
from torch.nn import functional

from pacgibbs.measure_names import BUILT_IN, NORMS
from pacgibbs.protocols import Protocol
from pacgibbs.validation import one_of


@dataclass(frozen=True)
class Hypotheses:
    """What a measure may read. `weights`, `reference` and the risks have one row for each chain.

    The examples are a minibatch while sampling, and the chain's whole sample in a bound. The risks
    are bounded cross-entropies. They are functions so that a measure pays only for what it calls.
    """

    weights: Tensor  # w
    reference: Tensor  # v, drawn like an initialisation
    layer_sizes: tuple[int, ...]
    risk: Callable[..., Tensor]  # of w, or of other weights
    test_risk: Callable[[], Tensor]
    response_to_ones: Callable[[Tensor], Tensor]  # any weights → summed logits for an input of ones
    logits: Callable[..., Tensor]  # [examples, classes], of w or other weights
    _layers: Callable[[], Mapping[str, Tensor]]
    _inputs: Callable[[], Any]
    _labels: Callable[[], Tensor]

    @property
    def layers(self) -> Mapping[str, Tensor]:
        """The trainable parameters by name, in their own shapes."""
        return self._layers()

    @property
    def inputs(self) -> Any:
        return self._inputs()

    @property
    def labels(self) -> Tensor:
        return self._labels()

    def layer_norms(self, values: Tensor) -> Tensor:
        """The Euclidean norm of each layer's share of `values`, as [chains, layers]."""
        if (squares := _squares_on_gpu(self, values)) is not None:
            return squares.sqrt()
        # vector_norm has gradient 0 at 0, where the square root of a sum would give NaN.
        return torch.stack(
            [vector_norm(part, dim=1) for part in values.split(self.layer_sizes, 1)], 1
        )


def _squares_on_gpu(h: Hypotheses, values: Tensor) -> Tensor | None:
    """Each layer's squared norm in one product, since a GPU pays for every operation."""
    if not values.is_cuda or len(h.layer_sizes) > 16:
        return None
    squares = values.square() @ _membership(h.layer_sizes, values.dtype, values.device)
    return squares + torch.finfo(values.dtype).tiny


@lru_cache(maxsize=8)
def _membership(sizes: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """1 where a weight belongs to a layer, as [weights, layers]."""
    return torch.block_diag(*(torch.ones(size, 1, dtype=dtype) for size in sizes)).to(device)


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
    if (squares := _squares_on_gpu(h, h.weights)) is not None:
        return len(h.layer_sizes) * squares.log().mean(1).exp()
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


def margin(h: Hypotheses) -> Tensor:
    """The hinge loss: by how much, on average, the right class fails to lead the next by 1."""
    logits = h.logits()
    right = functional.one_hot(h.labels, logits.shape[1]).bool()
    lead = logits.where(right, 0).sum(1) - logits.masked_fill(right, -torch.inf).amax(1)
    return (1 - lead).relu().mean()


def gradient_norm(h: Hypotheses) -> Tensor:
    """‖∇ risk‖: to first order, how fast the risk can rise around w. A measure of sharpness."""
    (gradient,) = torch.autograd.grad(h.risk().sum(), h.weights, create_graph=True)
    return vector_norm(gradient)


def fisher_rao(h: Hypotheses) -> Tensor:
    """The examples' mean of ⟨w, ∇ cross-entropy⟩²: the squared empirical Fisher-Rao norm."""
    losses = functional.cross_entropy(h.logits(), h.labels, reduction="none")
    # Each ⟨w, ∇ loss⟩ is the derivative, in that example's share, of ⟨w, ∇ Σ share × loss⟩.
    shares = torch.ones_like(losses, requires_grad=True)
    (gradient,) = torch.autograd.grad(losses, h.weights, shares, create_graph=True)
    (products,) = torch.autograd.grad((gradient * h.weights).sum(), shares, create_graph=True)
    return products.square().mean()


def spectral_product(h: Hypotheses) -> Tensor:
    """The product of the weight matrices' largest singular values. A filter counts as one row."""
    matrices = [layer.flatten(1) for layer in h.layers.values() if layer.ndim > 1]
    if not matrices:
        raise ValueError("the spectral product needs a matrix of weights")
    return torch.stack([matrix_norm(matrix, 2) for matrix in matrices]).prod()


def named(name: str, protocol: Protocol) -> Measure:
    """The built-in measure of that name, as this protocol has it."""
    one_of("measure", name, BUILT_IN)
    return squared_dist_fro if name == "dist_fro" and protocol.squares_dist_fro else globals()[name]


def norms(protocol: Protocol) -> dict[str, Measure]:
    """The five measures that read the weights alone, by name."""
    return {name: named(name, protocol) for name in NORMS}
