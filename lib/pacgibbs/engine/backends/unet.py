"""The small-data paper's U-Net on a CPU: a checked and differentiable wrapper around unet.c."""

import ctypes
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from pacgibbs.engine.backends.compiler import library_or_warning

Kernel = ctypes.CDLL
_TAPS = 5


class _Network(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("tasks", "height", "width", "filter_rows", "levels")),
        ("channels", ctypes.POINTER(ctypes.c_int64)),
        ("parameters", ctypes.POINTER(ctypes.c_void_p)),
    )


def has_room(channels: Sequence[int]) -> bool:
    """For these channels, layer by layer. The kernel marks each with one bit of a word."""
    return max(channels) <= 64 and channels[-1] <= 32


def kernel_for(like: Tensor) -> Kernel | None:
    """The kernel, if it can be built and serves tensors of this type and device."""
    return _built() if like.is_cpu and like.dtype == torch.float32 else None


@cache
def _built() -> Kernel | None:
    return library_or_warning("unet.c", "PyTorch's convolutions")


def run(kernel: Kernel, planes: Sequence[Tensor], parameters: Sequence[Tensor]) -> Tensor:
    """From input channels, each [tasks, width] or [tasks, height, width], to one more like them.

    `parameters` are each strided layer's filters and biases, and then the read-out's weights.
    """
    _check(planes, parameters)
    return _UNet.apply(kernel, len(planes), *planes, *parameters)


def _channels(planes: Sequence[Tensor], parameters: Sequence[Tensor]) -> list[int]:
    return [len(planes), *(len(biases) for biases in parameters[1::2])]


def _check(planes: Sequence[Tensor], parameters: Sequence[Tensor]) -> None:
    """The kernel trusts its pointers."""
    channels, shape = _channels(planes, parameters), planes[0].shape
    levels, sides = len(channels) // 2, shape[1:]
    if len(sides) not in (1, 2) or any(side < 1 or side % 2**levels for side in sides):
        raise ValueError(f"{levels} levels must each halve a line or an image, not {tuple(sides)}")
    if not has_room(channels):
        raise ValueError(f"the kernel has no room for the channels {channels}")
    wanted: list[Sequence[int]] = [shape] * len(planes)
    for layer, (into, out) in enumerate(pairwise(channels)):
        mirrored = channels[2 * levels - layer] if layer > levels else 0
        coarse_and_fine = (out, into) if layer < levels else (into + mirrored, out)
        wanted += [(*coarse_and_fine, *[_TAPS] * len(sides)), (out,)]
    wanted.append((1, channels[-1], *[1] * len(sides)))
    for tensor, own in zip([*planes, *parameters], wanted, strict=True):
        if tensor.shape != own or tensor.dtype != torch.float32 or not tensor.is_cpu:
            found = f"{tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
            raise ValueError(f"the U-Net needs float32 of shape {tuple(own)} on a CPU, not {found}")


class _UNet(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, inputs: int, *tensors: Tensor) -> Tensor:
        # A plane that the tasks share is not copied for each.
        planes = [p if p[0].is_contiguous() else p.contiguous() for p in tensors[:inputs]]
        parameters = [each.contiguous() for each in tensors[inputs:]]
        ctx.kernel, ctx.channels = kernel, _channels(planes, parameters)
        network = _described(planes[0].shape, ctx.channels, parameters)
        kernel.block_bytes.restype = kernel.blocks.restype = ctypes.c_int64
        memory = torch.empty(kernel.blocks(network), kernel.block_bytes(network), dtype=torch.uint8)
        image, steps = planes[0].new_empty(planes[0].shape), [each.stride(0) for each in planes]
        kernel.forward(
            network, _pointers(planes), _numbers(steps), _pointer(image), _pointer(memory)
        )
        ctx.save_for_backward(memory, *parameters)
        return image

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        (memory, *earlier, filters, biases, read_out), outer = ctx.saved_tensors, outer.contiguous()
        wanted = ctx.needs_input_grad[2 : 2 + ctx.channels[0]]
        inner = [torch.empty_like(outer) if each else None for each in wanted]
        # With its gates fixed, the last layer is linear in these two products.
        parameters = [*earlier, filters * read_out, biases * read_out.flatten()]
        gradients, scratch = [*map(torch.zeros_like, parameters)], torch.empty_like(memory[0])
        ctx.kernel.backward(
            _described(outer.shape, ctx.channels, parameters),
            *(_pointer(outer), _pointers(inner), _pointers(gradients)),
            *(_pointer(memory), _pointer(scratch)),
        )
        *gradients, of_filters, of_biases = gradients
        of_read_out = (of_filters * filters).sum_to_size(read_out.shape)
        of_read_out += (of_biases * biases).view_as(read_out)
        last = of_filters * read_out, of_biases * read_out.flatten(), of_read_out
        return None, None, *inner, *gradients, *last


def _described(shape: torch.Size, channels: Sequence[int], parameters: Sequence[Tensor]) -> Any:
    height, filter_rows = (shape[1], _TAPS) if len(shape) == 3 else (1, 1)
    sizes = shape[0], height, shape[-1], filter_rows, len(channels) // 2
    return ctypes.byref(_Network(*sizes, _numbers(channels), _pointers(parameters)))


def _numbers(values: Sequence[int]) -> "ctypes.Array[ctypes.c_int64]":
    return (ctypes.c_int64 * len(values))(*values)


def _pointer(tensor: Tensor | None) -> ctypes.c_void_p:
    return ctypes.c_void_p(None if tensor is None else tensor.data_ptr())


def _pointers(tensors: Sequence[Tensor | None]) -> "ctypes.Array[ctypes.c_void_p]":
    return (ctypes.c_void_p * len(tensors))(*map(_pointer, tensors))
