"""A model's head: a last step that turns its scores into probabilities, or their logarithms.

Training and measures read the scores before that step, as they would of a twin that lacks it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pacgibbs.intake.calling import as_matrix, output_parts
from pacgibbs.intake.reads import FunctionWatcher, Reads

READINGS = (None, "logit", "probability", "log_probability")  # the values of `single_output`
_STEPS: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda scores: scores.softmax(-1),
    "log_softmax": lambda scores: scores.log_softmax(-1),
    "probability": torch.sigmoid,
    "log_probability": functional.logsigmoid,
}
_WATCHED = ("softmax", "log_softmax", "sigmoid", "log_sigmoid", "expit")


@dataclass(frozen=True)
class Head:
    step: str | None = None
    separable: bool = True  # the step's input can be read. Otherwise a formula undoes the step.

    def applied(self, scores: Tensor) -> Tensor:
        """The model's outputs, from its scores."""
        return _STEPS[self.step](scores) if self.step else scores

    def scores(self, run: Callable[[], Any], count: int) -> Tensor:
        """The scores [count, outputs] of the model that `run` calls."""
        if not self.step:
            return as_matrix(run(), count)
        if self.separable:
            outputs, before = _watched(run, count)
            return outputs if before is None else before  # some skip their head while training
        outputs = as_matrix(run(), count)
        limits = torch.finfo(outputs.dtype)
        if self.step == "softmax":
            return outputs.clamp_min(limits.tiny).log()
        if self.step == "probability":
            return outputs.logit(limits.eps)
        if self.step == "log_probability":
            return outputs.exp().logit(limits.eps)
        return outputs  # log-probabilities are scores, up to a shift


@torch.no_grad()
def head_of(run: Callable[[], Any], count: int, reading: str | None) -> Head:
    """Found by trying each step on the outputs. `reading` says what a single output is."""
    outputs, before = _watched(run, count)
    steps = list(_STEPS)
    if outputs.shape[1] == 1:
        steps = [reading] if reading in _STEPS else []
    tolerance = max(1e-5, 4 * torch.finfo(outputs.dtype).eps)
    for step in steps:
        if before is not None and torch.allclose(_STEPS[step](before), outputs, atol=tolerance):
            return Head(step)
    if outputs.shape[1] == 1:
        return Head(steps[0], separable=False) if steps else Head()
    for step, chances in (("softmax", outputs), ("log_softmax", outputs.exp())):
        if (chances >= 0).all() and ((chances.sum(1) - 1).abs() <= tolerance).all():
            return Head(step, separable=False)
    return Head()


def reading_of(outputs: Any, reads: Reads) -> str | None:
    """What a single output is, if the operation that computed it tells."""
    output = output_parts(outputs)[0]
    if not isinstance(output, Tensor) or output.shape[1:].numel() != 1:
        return None
    by_origin = {"sigmoid": "probability", "log_sigmoid_forward": "log_probability"}
    return by_origin.get(reads.origin(output))


def _watched(run: Callable[[], Any], count: int) -> tuple[Tensor, Tensor | None]:
    """The outputs, and the input of the last softmax or sigmoid if that is as large."""
    inputs: list[Tensor] = []
    with FunctionWatcher(_WATCHED, lambda before, _: inputs.append(before)):
        found = run()
    outputs = as_matrix(found, count)
    if not inputs or inputs[-1].numel() != outputs.numel():
        return outputs, None
    return outputs, inputs[-1].reshape(outputs.shape).to(outputs.dtype)
