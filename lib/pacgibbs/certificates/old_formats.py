"""Comparing a model with a certificate of format 2 or 3.

Format 2 drew its probes from the data's ranges, and stored them whole. Both keep one digest of an
estimator or a function, which depends on the versions of Python and of its library.
"""

import hashlib
from collections.abc import Mapping
from types import CodeType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from pacgibbs.certificates import probes, weights
from pacgibbs.certificates.behaviour import call_of, quietly
from pacgibbs.intake import rows
from pacgibbs.intake.calling import output_parts
from pacgibbs.intake.copying import contents
from pacgibbs.intake.own_call import same
from pacgibbs.intake.usercode import nested_code

_STORED_OUTPUTS = 8192


def responds_alike(behaviour: Mapping[str, Any], model: Any) -> bool:
    """Running the probes may fill a cache in `model`, so pass a copy."""
    pairs = enumerate(behaviour["responses"])
    return all(each is None or _agrees(each, behaviour, model, bool(far)) for far, each in pairs)


@torch.no_grad()
def _agrees(
    expected: Mapping[str, Any], behaviour: Mapping[str, Any], model: Any, far: bool
) -> bool:
    random, most = np.random.RandomState(int(far)), 128 if isinstance(model, nn.Module) else 1024

    def numbers(column: probes.Outline, size: tuple[int, int]) -> NDArray[Any]:
        low, high, whole = np.array(column["ranges"], np.float64).T
        share = random.random_sample(size)
        stretch = 10 ** random.uniform(-1.5, 1.5, (size[0], 1)) if far else 1
        floats = (low + high) / 2 + (high - low) * (share - 0.5) * stretch
        values = np.where(whole, np.floor(low + (high - low + 1) * share), floats)
        if column["kind"].startswith("sparse"):
            values = values * (random.random_sample(size) < (0.5 if far else 0.05))
        return values

    try:
        inputs = probes.drawn(behaviour["inputs"], most // (1 + far), numbers, random)
        with quietly():
            output = output_parts(call_of(behaviour)(model, inputs))[0]
    except Exception:  # the user's code may raise anything on inputs that it was not made for
        return False
    values = output if isinstance(output, Tensor) else rows.as_tensor(output)
    if not isinstance(values, Tensor) or not values.is_floating_point():
        text = repr(rows.as_numpy(output).tolist()).encode(errors="replace")
        return expected == {"labels": hashlib.sha256(text).hexdigest()[:32]}
    values = values.reshape(len(values), -1)
    values = values[:, :: 1 + values.numel() // _STORED_OUTPUTS]
    precision = 1e-2 if values.is_cuda else 1e-3
    return "labels" not in expected and same(weights.decode(expected), values.cpu(), precision)


def parameters_hash(estimator: Any) -> str:
    """Of scikit-learn's `get_params`, whose whole numbers `contents_hash` passes over."""
    given = estimator.get_params() if hasattr(estimator, "get_params") else {}
    # How many threads it takes, and how much it says, change no prediction.
    whole = {
        n: v for n, v in given.items() if type(v) is int and not n.endswith(("jobs", "verbose"))
    }
    return hashlib.sha256(repr(sorted(whole.items())).encode()).hexdigest()[:32]


def contents_hash(predictor: Any) -> str:
    """Of what an estimator or a function holds, since it has no state dict."""
    hasher = hashlib.sha256()
    for value in contents(predictor):
        if isinstance(value, CodeType):  # its operations vary with the version of Python
            parts = [(code.co_names, _constants(code)) for code in nested_code(value)]
            hasher.update(repr(parts).encode())
        elif isinstance(value, Tensor):
            if not nn.parameter.is_lazy(value):
                hasher.update(weights.encode(value)["data"].encode())
        elif isinstance(value, np.ndarray):
            hasher.update(_array_bytes(value))
        elif isinstance(value, bytes | bytearray):
            hasher.update(value)
        elif not isinstance(value, int | np.integer):  # which may be a count of calls
            hasher.update(repr(value).encode(errors="replace"))
    return hasher.hexdigest()[:32]


def _constants(code: CodeType) -> list[Any]:
    return [each for each in code.co_consts if isinstance(each, int | float | str) and each]


def _array_bytes(values: Any) -> bytes:
    if values.dtype.names:  # the padding between fields holds anything
        return b"".join(_array_bytes(values[name]) for name in values.dtype.names)
    return contents_hash(values.tolist()).encode() if values.dtype == object else values.tobytes()
