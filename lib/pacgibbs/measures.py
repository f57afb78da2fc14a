"""The complexity measures of Sections 4.2 to 4.4. Each is a plain function of a hypothesis `h`.

The weights have a row for each network, so the paper's measures take many chains at once. Yours,
like the last four here, is shown one network at a time.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.linalg import matrix_norm, vector_norm
from torch.nn import functional

from pacgibbs.hypotheses import Hypotheses
from pacgibbs.support.validation import one_of

Measure = Callable[[Hypotheses], Tensor]


def risk(h: Hypotheses) -> Tensor:
    return h.risk()


def dist_fro(h: Hypotheses) -> Tensor:
    """Σ_i ‖w_i − v_i‖, over the layers. The released code squares each term."""
    if h.protocol.squares_dist_fro:
        return (h.weights - h.reference).square().sum(1)
    return h.layer_norms(h.weights - h.reference).sum(1)


def dist_l2(h: Hypotheses) -> Tensor:
    """‖w − v‖."""
    return vector_norm(h.weights - h.reference, dim=1)


def par_norm(h: Hypotheses) -> Tensor:
    """Σ_i ‖w_i‖²."""
    return h.weights.square().sum(1)


def path_norm(h: Hypotheses) -> Tensor:
    """The summed logits of the squared-weight network on an all-ones input.

    A layer that subtracts, as normalisation does, can make that negative. It is then NaN.
    """
    response = h.response_to_ones(h.weights.square(), squares_frozen=True)
    return response.where(response >= 0, torch.nan)


def sum_fro(h: Hypotheses) -> Tensor:
    """L times the geometric mean of the L layers' squared norms."""
    return len(h.layer_sizes) * h.log_squared_norms(h.weights).mean(1).exp()


def gap(h: Hypotheses) -> Tensor:
    """|test risk − empirical risk|: an ideal, since it reads the test set."""
    return (h.test_risk() - h.risk()).abs()


def margin(h: Hypotheses) -> Tensor:
    """The hinge loss: by how much, on average, the right class fails to lead the next by 1."""
    logits = h.logits()
    right = functional.one_hot(h.labels, logits.shape[1]).bool()
    lead = logits.where(right, 0).sum(1) - logits.masked_fill(right, -torch.inf).amax(1)
    return (1 - lead).relu().mean()


@torch.inference_mode(False)  # which turns gradients on
def gradient_norm(h: Hypotheses) -> Tensor:
    """‖∇ risk‖: to first order, how fast the risk can rise around w. A measure of sharpness."""
    (gradient,) = torch.autograd.grad(h.risk().sum(), h.weights, create_graph=True)
    return vector_norm(gradient)


@torch.inference_mode(False)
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


_NORMS = dist_fro, dist_l2, par_norm, path_norm, sum_fro  # these read the weights alone
_OTHERS = risk, gap, margin, gradient_norm, fisher_rao, spectral_product
NORMS = {measure.__name__: measure for measure in _NORMS}
_BY_NAME = NORMS | {measure.__name__: measure for measure in _OTHERS}


def named(name: str) -> Measure:
    one_of("measure", name, _BY_NAME)
    return _BY_NAME[name]
