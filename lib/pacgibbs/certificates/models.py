"""Turning a user's module into one fixed classifier, and counting its errors."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from pacgibbs.certificates.examples import Block

Factory = Callable[[], nn.Module]

INDEPENDENT_EXAMPLES = (
    "The examples are independent draws from the distribution on which the model will be used, "
    "and any preprocessing was fixed without seeing those that were scored."
)
_DECLARE = "If they owe nothing to the data, pass independent_weights=True."


def frozen_copy(model: nn.Module) -> nn.Module:
    """A copy in evaluation mode: dropout is off, and batch normalisation no longer learns."""
    if not isinstance(model, nn.Module):
        raise ValueError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    # Weight normalisation and pruning keep computed tensors, which deepcopy refuses.
    attributes = (value for module in model.modules() for value in vars(module).values())
    computed = (value for value in attributes if isinstance(value, Tensor) and not value.is_leaf)
    copied = copy.deepcopy(model, {id(value): value.detach().clone() for value in computed})
    stop_training(copied)
    for parameter in copied.parameters():
        parameter.grad = None
    return copied


def stop_training(model: nn.Module) -> None:
    """What `model.eval()` does, unless the model has overridden that."""
    for module in model.modules():
        module.training = False


def as_inputs(model: nn.Module, x: Tensor) -> Tensor:
    """`x` on the model's device and in its precision. Token numbers stay whole."""
    tensors = chain(model.parameters(), model.buffers())
    like = next((each for each in tensors if each.is_floating_point()), torch.empty(0))
    embeds = any(isinstance(each, nn.Embedding | nn.EmbeddingBag) for each in model.modules())
    return x.to(like.device, torch.long if embeds and not x.is_floating_point() else like.dtype)


def as_scores(outputs: Any, count: int) -> Tensor:
    """Scores [count, classes]. A single logit z becomes the two scores (0, z)."""
    outputs = getattr(outputs, "logits", outputs)
    if not isinstance(outputs, Tensor) or not outputs.is_floating_point():
        found = getattr(outputs, "dtype", type(outputs).__name__)
        raise ValueError(f"the model's outputs must be a float tensor of scores, not {found}")
    if count == 1 and outputs.ndim < 2:  # the model squeezed the batch away
        outputs = outputs.reshape(1, -1)
    if outputs.shape[:1] != (count,) or outputs.shape[2:].numel() != 1:
        raise ValueError(
            f"the model's outputs must have one row for each of {count} inputs, "
            f"not the shape {tuple(outputs.shape)}"
        )
    scores = outputs.reshape(count, -1)
    return torch.cat([torch.zeros_like(scores), scores], 1) if scores.shape[1] == 1 else scores


def require_labels(labels: Tensor, classes: int) -> None:
    if (largest := int(labels.max())) >= classes:
        raise ValueError(
            f"label {largest} is out of range: the model has {classes} classes, 0 to {classes - 1}"
        )


def _scores(model: nn.Module, x: Tensor) -> Tensor:
    # The copy protects the data from a model that works in place.
    scores = as_scores(model(as_inputs(model, x).clone()), len(x))
    if not (scores < torch.inf).all():  # −∞ is a fair log-probability
        raise ValueError("the model's outputs contain NaN or infinity")
    return scores


@torch.no_grad()
def require_fixed_classifier(model: nn.Module, x: Tensor) -> int:
    """Check on `x` that a prediction depends on its own input alone. Returns the class count."""
    for name, module in model.named_modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.running_mean is None:
            raise ValueError(
                f"batch normalisation {name!r} has track_running_stats=False, so a prediction "
                "depends on the other examples in its batch"
            )
    scores = _scores(model, x)
    rounding = max(1e-4, 20 * torch.finfo(scores.dtype).eps, 1e-2 if scores.is_cuda else 0)
    tolerance = rounding * float(scores.nan_to_num(neginf=0).abs().max())
    if not torch.allclose(_scores(model, x), scores, rtol=0, atol=tolerance / 100):
        raise ValueError(
            "the model is random, or changes as it runs, even in evaluation mode. "
            "Look for dropout that is called with training=True."
        )
    half = (len(x) + 1) // 2
    if not torch.allclose(_scores(model, x[-half:]), scores[-half:], rtol=0, atol=tolerance):
        raise ValueError("the model's prediction depends on the other examples in its batch")
    return scores.shape[1]


@dataclass(frozen=True)
class Count:
    errors: int
    n: int
    warnings: tuple[str, ...]


@torch.no_grad()
def count_errors(model: nn.Module, blocks: Iterable[Block]) -> Count:
    """Score a frozen model. It predicts the first class that has the highest score."""
    errors = n = 0
    like_probabilities = True
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    for x, y in blocks:
        if not n:
            require_fixed_classifier(model, x)
        scores = _scores(model, x)
        require_labels(y, scores.shape[1])
        errors, n = errors + int((scores.argmax(1).cpu() != y.cpu()).sum()), n + len(y)
        single = scores.shape[1] == 2 and not scores[:, 0].any()
        like_probabilities &= single and bool(((scores >= 0) & (scores <= 1)).all())
    for name, buffer in model.named_buffers():
        if name in before and not torch.equal(buffer.nan_to_num(), before[name].nan_to_num()):
            raise ValueError(f"the model changed its buffer {name!r} while it was being scored")
    doubt = (
        "The model's single output always lay in [0, 1], but it is read as a logit, with class 1 "
        "above 0. If it is a probability, remove the final sigmoid."
    )
    return Count(errors, n, (doubt,) if like_probabilities else ())


def build(factory: Factory, x: Tensor, independent_weights: bool) -> nn.Module:
    """A private, frozen model from the factory, whose weights owe nothing to the data.

    A factory may well return a trained model, so every weight is drawn again unless the caller
    vouches for it. Call this inside `seeded`.
    """
    if not isinstance(independent_weights, bool):
        raise ValueError(f"independent_weights must be True or False, not {independent_weights!r}")
    if isinstance(factory, nn.Module) and not independent_weights:
        raise ValueError(
            "pass a factory, such as `lambda: MyModel()`, and not a model: weights trained on "
            f"the data would make the bound invalid. {_DECLARE}"
        )
    if not callable(factory):
        raise ValueError(f"factory must be a function, not a {type(factory).__name__}")
    with torch.random.fork_rng(()):  # the factory may set a seed of its own
        model = frozen_copy(factory if isinstance(factory, nn.Module) else factory())
    with torch.no_grad():
        model(as_inputs(model, torch.zeros_like(x[:2])))  # gives lazy layers their shapes
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError("the model has no parameter that requires a gradient")
    if not independent_weights:
        redraw(model, keep_fixed=False)
    return model


@torch.no_grad()
def redraw(model: nn.Module, keep_fixed: bool) -> None:
    """Initialise the model afresh. With `keep_fixed`, buffers and frozen parameters stay."""
    tensors = dict(chain(model.named_parameters(), model.named_buffers()))
    old = {name: tensor.clone() for name, tensor in tensors.items()}
    for tensor in tensors.values():  # marks whatever the resets below do not reach
        tensor.fill_(torch.nan if tensor.is_floating_point() else 1)
    model.apply(_reset)
    for name, tensor in tensors.items():
        missed = tensor.isnan().any() if tensor.is_floating_point() else (tensor == 1).all()
        neutral = (old[name] == 0).all() or (old[name] == 1).all()
        frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
        if (keep_fixed and not tensor.requires_grad) or (missed and neutral and tensor.ndim < 2):
            tensor.copy_(old[name])
        elif frozen or (missed and not tensor.requires_grad):
            raise ValueError(
                f"the fixed values in {name!r} cannot be drawn again, and may have come from "
                f"the data. {_DECLARE}"
            )
        elif missed:
            limit = tensor.shape[1:].numel() ** -0.5 if tensor.ndim > 1 else 0.1
            tensor.uniform_(-limit, limit)


def _reset(module: nn.Module) -> None:
    for name in ("reset_parameters", "_reset_parameters"):
        if callable(reset := getattr(module, name, None)):
            reset()
