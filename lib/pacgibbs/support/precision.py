"""What decides how a model's outputs are rounded."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

BLOCK = 128  # examples that are scored in one call


@contextmanager
def exact_float32() -> Iterator[None]:
    """Turn off whatever rounds products to fewer bits, or adds in another order on each call.

    torch's settings form a tree, in which one that was never set follows its parent, and cannot be
    unset again. So this goes from the root down, and touches only those that do not follow.
    """
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    with ExitStack() as undo:

        def put(owner: Any, name: str, value: Any) -> None:
            if (before := getattr(owner, name)) != value:
                undo.callback(setattr, owner, name, before)
                setattr(owner, name, value)

        if cudnn.fp32_precision == backends.fp32_precision:  # a model's `cudnn.flags` would set it
            undo.callback(setattr, cudnn, "fp32_precision", "none")
        put(backends, "fp32_precision", "ieee")
        put(cudnn, "fp32_precision", "ieee")
        if cudnn.conv.fp32_precision == cudnn.rnn.fp32_precision == "tf32":
            # As `cudnn.flags` leaves them. It raises unless they go off by this older switch.
            undo.callback(setattr, cudnn, "allow_tf32", True)
            cudnn.allow_tf32 = False
        leaves = cudnn.conv, cudnn.rnn, backends.cuda.matmul, mkldnn.conv, mkldnn.rnn, mkldnn.matmul
        for leaf in leaves:
            put(leaf, "fp32_precision", "ieee")
        put(cudnn, "deterministic", True)
        put(cudnn, "benchmark", False)
        yield
