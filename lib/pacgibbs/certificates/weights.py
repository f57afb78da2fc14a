"""A module's tensors as JSON, and back."""

import base64
import hashlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

Weights = dict[str, dict[str, Any]]  # for each tensor: its dtype, shape and little-endian bytes


def encoded(model: Any, extra: Collection[str] = (), version: int = 2) -> Weights:
    """The state dict, and the `extra` buffers that it leaves out. Other predictors have none."""
    if not isinstance(model, nn.Module):
        return {}
    state = model.state_dict()
    tensors = dict(_tensors(state, nested=version > 1))
    tensors |= {name: buffer for name, buffer in model.named_buffers() if name in extra}
    return {name: encode(tensor, version) for name, tensor in tensors.items()}


def raw_bytes(tensor: Tensor) -> bytes:
    dense = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    return dense.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()


def encode(tensor: Tensor, version: int = 2) -> dict[str, Any]:
    dtype = "float32" if tensor.is_quantized else str(tensor.dtype).removeprefix("torch.")
    data = base64.b64encode(raw_bytes(tensor)).decode()
    entry: dict[str, Any] = {"dtype": dtype, "shape": [*tensor.shape], "data": data}
    if tensor.is_quantized and version > 1:
        if tensor.qscheme() == torch.per_tensor_affine:
            entry["grid"] = [tensor.q_scale(), tensor.q_zero_point()]
        else:
            grid = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
            entry["grid"] = [*(each.tolist() for each in grid), tensor.q_per_channel_axis()]
    return entry


def abridged(weights: Weights, names: Collection[str]) -> Weights:
    """With a digest in place of the data of these tensors."""

    def short(entry: dict[str, Any]) -> dict[str, Any]:
        rest = {key: value for key, value in entry.items() if key != "data"}
        return rest | {"sha256": hashlib.sha256(base64.b64decode(entry["data"])).hexdigest()}

    return {n: short(e) if n in names and "data" in e else e for n, e in weights.items()}


def left_out(weights: Weights) -> list[str]:
    return [name for name, entry in weights.items() if "data" not in entry]


def differing(found: Weights, stored: Weights) -> list[str]:
    found = abridged(found, left_out(stored))
    return sorted(
        name for name in found.keys() | stored.keys() if found.get(name) != stored.get(name)
    )


def completed(stored: Weights, found: Weights) -> Weights:
    """With the data that were left out, wherever `found` has the same."""
    odd = differing(found, stored)
    return {name: entry if name in odd else found[name] for name, entry in stored.items()}


def decode(entry: Mapping[str, Any]) -> Tensor:
    dtype, raw = getattr(torch, entry["dtype"]), bytearray(base64.b64decode(entry["data"]))
    values = torch.frombuffer(raw, dtype=dtype) if raw else torch.empty(0, dtype=dtype)
    return values.reshape(entry["shape"])


@torch.no_grad()
def load(model: nn.Module, weights: Weights, extra: Collection[str], version: int) -> None:
    def replaced(name: str, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(replaced(f"{name}.{i}", each) for i, each in enumerate(value))
        return _like(value, weights[name]) if "data" in weights.get(name, ()) else value

    state = model.state_dict()
    names = {name for name, _ in _tensors(state, nested=version > 1)} | set(extra)
    if odd := sorted(names ^ weights.keys()):
        raise ValueError(f"model does not fit the certified weights: only one has {odd[0]!r}")
    try:
        for name, value in state.items():
            state[name] = replaced(name, value)
        model.load_state_dict(state)
        for name in extra:
            model.get_buffer(name).copy_(decode(weights[name]))
    except (RuntimeError, AttributeError) as error:
        raise ValueError(f"model does not fit the certified weights: {error}") from error


def _tensors(state: Mapping[str, Any], nested: bool) -> Iterator[tuple[str, Tensor]]:
    for name, value in state.items():
        if isinstance(value, Tensor):
            yield name, value
        elif nested and isinstance(value, tuple):  # a quantised layer's weight and bias
            yield from _tensors({f"{name}.{i}": each for i, each in enumerate(value)}, nested)


def _like(old: Tensor, entry: Mapping[str, Any]) -> Tensor:
    values = decode(entry)
    if nn.parameter.is_lazy(old):
        return values
    if old.is_quantized and len(grid := entry.get("grid", ())) == 2:
        return torch.quantize_per_tensor(values, *grid, old.dtype)  # type: ignore[call-overload]
    if old.is_quantized and grid:
        scales, zeros = torch.tensor(grid[0], dtype=torch.float64), torch.tensor(grid[1])
        return torch.quantize_per_channel(values, scales, zeros, grid[2], old.dtype)
    return values if old.layout == torch.strided else values.to_sparse(layout=old.layout)
