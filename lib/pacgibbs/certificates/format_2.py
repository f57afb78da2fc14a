"""Comparing a model with a certificate of format 2, which stored its probes' outputs whole."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from pacgibbs.certificates import probes, weights
from pacgibbs.certificates.behaviour import call_of, quietly
from pacgibbs.intake.calling import output_parts
from pacgibbs.intake.data import rows
from pacgibbs.intake.own_call import same

_STORED_OUTPUTS = 8192


def responds_otherwise(behaviour: Mapping[str, Any], copied: Any, _own: Any) -> bool:
    pairs = enumerate(behaviour["responses"])
    return any(each and not _agrees(each, behaviour, copied, bool(far)) for far, each in pairs)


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
