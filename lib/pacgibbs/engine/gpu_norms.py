"""Each layer's norm in one product, since a GPU pays for every operation."""

from functools import lru_cache

import torch
from torch import Tensor

from pacgibbs.hypotheses import Hypotheses

MOST_LAYERS = 16


class OnGpu(Hypotheses):
    def layer_norms(self, values: Tensor) -> Tensor:
        return self._squares(values).sqrt()

    def log_squared_norms(self, values: Tensor) -> Tensor:
        squares = self._squares(values)
        if len(values) > 1:  # chains that are stepping need only the gradient
            return squares.log()
        return squares.log().where(squares > torch.finfo(values.dtype).tiny, -torch.inf)

    def _squares(self, values: Tensor) -> Tensor:
        values = values.to(self.weights.device)
        squares = values.square() @ _membership(self.layer_sizes, values.dtype, values.device)
        return squares + torch.finfo(values.dtype).tiny


@lru_cache(maxsize=8)
def _membership(sizes: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """1 where a weight belongs to a layer, as [weights, layers]."""
    return torch.block_diag(*(torch.ones(size, 1, dtype=dtype) for size in sizes)).to(device)
