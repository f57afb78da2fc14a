"""The complexity measures of Sections 4.2 to 4.4. Each is a plain function of a hypothesis `h`.

The weights have a row for each network, so the paper's measures take many chains at once. Yours,
like the last four here, is shown one network at a time.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.linalg import matrix_norm, vector_norm
from torch.nn import functional

from pacgibbs.network import bounded_cross_entropy
from pacgibbs.protocols import Protocol
from pacgibbs.support.validation import one_of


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
        # vector_norm has gradient 0 at 0, where the square root of a sum would give NaN.
        parts = values.split(self.layer_sizes, 1)
        return torch.stack([vector_norm(part, dim=1) for part in parts], 1)

    def log_squared_norms(self, values: Tensor) -> Tensor:
        """ln ‖·‖² of each layer's share, which is finite even for a layer of zeros."""
        return 2 * self.layer_norms(values).clamp_min(torch.finfo(values.dtype).tiny).log()


def hypothesis_of(
    model: nn.Module,
    inputs: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    reference: Tensor | None = None,
) -> Hypotheses:
    """The `h` that a measure reads: one network on some examples, in plain torch.

    Args:
        model: A module that gives a row of scores for each input, with no softmax. It is run as it
            is, so call its `eval()` first if it has dropout or batch normalisation.
        inputs: What the model takes, for a minibatch or for a whole sample.
        labels: Each example's class, counted from 0.
        weights: Its trainable parameters as one flat tensor. By default the model's own.
        reference: The point v from which distances are taken. By default the model's own weights.

    Returns:
        The hypothesis, whose values are differentiable in `weights`.

    Example:
        >>> import torch
        >>> model, x, y = torch.nn.Linear(3, 2), torch.ones(5, 3), torch.zeros(5, dtype=torch.long)
        >>> h = hypothesis_of(model, x, y, weights=torch.full((8,), 0.5))
        >>> measures.par_norm(h).item(), round(measures.risk(h).item(), 3)
        (2.0, 0.173)
    """
    parameters = {name: each for name, each in model.named_parameters() if each.requires_grad}
    sizes = tuple(each.numel() for each in parameters.values())
    own = nn.utils.parameters_to_vector(parameters.values()).detach()

    def as_row(given: Tensor | Mapping[str, Tensor]) -> Tensor:
        if isinstance(given, Mapping):
            given = torch.cat([given[name].flatten() for name in parameters])
        if given.numel() != len(own):
            raise ValueError(f"the model has {len(own):,} weights, and not {given.numel():,}")
        return given.reshape(1, -1)

    row = as_row(own if weights is None else weights)
    if not row.requires_grad:  # a measure may take a gradient
        row = row.detach().requires_grad_()

    def layers(values: Tensor) -> dict[str, Tensor]:
        parts = zip(parameters.items(), values[0].split(sizes), strict=True)
        return {name: part.view_as(like).to(like.dtype) for (name, like), part in parts}

    def logits(other: Any = None, inputs: Tensor = inputs) -> Tensor:
        scores = functional_call(model, layers(row if other is None else as_row(other)), inputs)
        return _as_scores(scores)

    def risk(other: Any = None) -> Tensor:
        return bounded_cross_entropy(logits(other), labels.long().flatten()).mean(0, keepdim=True)

    def test_risk() -> Tensor:
        raise ValueError("the measure reads a test set, and this hypothesis has none")

    return Hypotheses(
        weights=row,
        reference=as_row(own if reference is None else reference),
        layer_sizes=sizes,
        risk=risk,
        test_risk=test_risk,
        response_to_ones=lambda values: logits(values, torch.ones_like(inputs[:1])).sum(1),
        logits=logits,
        _layers=lambda: layers(row),
        _inputs=lambda: inputs,
        _labels=lambda: labels.long().flatten(),
    )


def _as_scores(outputs: Tensor) -> Tensor:
    if type(outputs.grad_fn).__name__.startswith(("Softmax", "Sigmoid", "LogSigmoid")):
        raise ValueError("the model ends in a softmax or a sigmoid. Leave that step out.")
    if outputs.ndim == 1 or outputs.shape[1] == 1:  # a single score is class 1's lead over class 0
        return functional.pad(outputs.reshape(-1, 1), (1, 0))
    return outputs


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


NORMS = dist_fro, dist_l2, par_norm, path_norm, sum_fro  # these read the weights alone
_OTHERS = risk, gap, margin, gradient_norm, fisher_rao, spectral_product
_BY_NAME = {measure.__name__: measure for measure in (*NORMS, *_OTHERS)}


def named(name: str, protocol: Protocol) -> Measure:
    """The built-in measure of that name, as this protocol has it."""
    one_of("measure", name, _BY_NAME)
    if name == "dist_fro" and protocol.squares_dist_fro:
        return squared_dist_fro
    return _BY_NAME[name]


def norms(protocol: Protocol) -> dict[str, Measure]:
    return {measure.__name__: named(measure.__name__, protocol) for measure in NORMS}
