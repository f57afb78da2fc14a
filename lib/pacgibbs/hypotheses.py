"""The `h` that a measure reads: a network, or a batch of them, with its examples."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from pacgibbs.protocols import Protocol


@dataclass(frozen=True)
class Hypotheses:
    """What a measure may read. `weights`, `reference` and the risks have one row for each chain.

    The examples are a minibatch while sampling, and the chain's whole sample in a bound. The risks
    are bounded cross-entropies. They are functions so that a measure pays only for what it calls.
    """

    weights: Tensor  # w
    reference: Tensor  # v, drawn like an initialisation
    layer_sizes: tuple[int, ...]
    shapes: Mapping[str, tuple[int, ...]]  # of the tensors that make up w, by name
    protocol: Protocol
    risk: Callable[..., Tensor]  # of w, or of other weights
    test_risk: Callable[[], Tensor]
    response_to_ones: Callable[..., Tensor]  # any weights → summed logits for an input of ones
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
        """ln ‖·‖² of each layer's share. For a layer of zeros it is −∞, with a gradient of 0."""
        return 2 * self.layer_norms(values).relu().log()  # relu stops the NaN on its way back
