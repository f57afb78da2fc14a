"""Large dense layers on a CPU, through oneDNN where torch has it.

torch sends a float32 product to MKL, which leaves AVX-512 unused on AMD processors and rearranges
the matrix on every call. Both functions here equal `functional.linear` up to rounding.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Layer = Callable[[Tensor], Tensor]
_WORTHWHILE = 2**16  # entries of a matrix; below this the call costs more than it saves


def linear(inputs: Tensor, matrix: Tensor, bias: Tensor) -> Tensor:
    """A layer that is being trained, on inputs [rows, features]."""
    if not _suits(matrix):
        return functional.linear(inputs, matrix, bias)
    return _Trained.apply(inputs, matrix) + bias


def frozen_linear(matrix: Tensor, bias: Tensor, rows: int) -> Layer:
    """A fixed layer, arranged once for batches of `rows`. It passes gradients to its inputs."""
    if not _suits(matrix):
        return lambda inputs: functional.linear(inputs, matrix, bias)
    forward, backward = _multiplier(matrix, rows), _multiplier(matrix.T, rows)
    return lambda inputs: _Frozen.apply(inputs, forward, backward) + bias


def _product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right.T"""
    return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")


def _multiplier(matrix: Tensor, rows: int) -> Layer:
    """The function from inputs to inputs @ matrix.T."""
    if torch.backends.cpu.get_cpu_capability() == "AVX2":
        # Streaming the matrix past the few inputs takes a third less time there than packing it.
        plain = matrix.detach().contiguous()
        return lambda inputs: _product(plain, inputs.contiguous()).T
    packed = _packed(matrix, rows)
    return lambda inputs: _product(inputs, packed)


def _packed(matrix: Tensor, rows: int) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(matrix.detach().contiguous(), rows)


def _suits(matrix: Tensor) -> bool:
    usual = matrix.is_cpu and matrix.dtype == torch.float32
    return usual and matrix.numel() >= _WORTHWHILE and _available()


@cache
def _available() -> bool:
    """These operators are torch's private ones, so try them before relying on them."""
    matrix = torch.arange(6, dtype=torch.float32).view(2, 3)
    try:
        products = _product(matrix, _packed(matrix, 2)), _product(matrix, matrix.T.contiguous().T)
    except (AttributeError, RuntimeError):
        return False
    return all(torch.equal(product, matrix @ matrix.T) for product in products)


class _Trained(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, matrix: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, matrix)
        return _product(inputs, matrix)

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, Tensor]:
        inputs, matrix = ctx.saved_tensors
        return _product(outer, matrix.T), _product(outer.T, inputs.contiguous().T)


class _Frozen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, product: Layer, transposed: Layer) -> Tensor:
        ctx.transposed = transposed
        return product(inputs)

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transposed(outer), None, None
