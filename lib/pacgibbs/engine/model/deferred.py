"""Values that were computed without autograd, made differentiable to any order.

A derivative is computed only if someone asks for it, and then a part at a time. So the kernel can
supply a loss, and a whole data set needs no more memory than a block of it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

Term = Callable[..., Tensor]


def deferred(
    value: Tensor, terms: Sequence[Term], weights: Tensor, pullback: Term | None = None
) -> Tensor:
    """`value`, which equals the sum of term(weights), with that sum's derivatives.

    `pullback(weights, outer)` may give the first of them more quickly.
    """
    return _Sum.apply((terms, pullback), value, weights)


def with_gradient(
    value: Tensor, gradient: Tensor, terms: Sequence[Term], weights: Tensor
) -> Tensor:
    """The same for one value a row, whose gradient [rows, D] is known too."""
    return _KnownGradient.apply(terms, value, gradient, weights)


def is_transformed() -> bool:
    """Inside torch.func's transforms, only plain operations work."""
    return bool(torch._C._are_functorch_transforms_active())


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recipe: Any, value: Tensor | None, *tensors: Tensor) -> Tensor:
        ctx.terms, ctx.pullback = recipe
        ctx.save_for_backward(*tensors)
        if value is not None:
            return value.clone()
        return sum(term(*(each.detach() for each in tensors)) for term in ctx.terms)  # type: ignore[return-value]

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        def derivative(place: int) -> Tensor:
            terms = [partial(_pulled_back, term, place) for term in ctx.terms]
            tensors = (*ctx.saved_tensors, outer)
            known = ctx.pullback and ctx.pullback(*(each.detach() for each in tensors))
            return _Sum.apply((terms, None), known, *tensors)

        wanted = enumerate(ctx.needs_input_grad[2:])
        return None, None, *(derivative(place) if needed else None for place, needed in wanted)


class _KnownGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, terms: Any, value: Tensor, gradient: Tensor, weights: Tensor) -> Tensor:
        ctx.terms, ctx.gradient = terms, gradient
        ctx.save_for_backward(weights)
        return value

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[None, None, None, Tensor]:
        gradient = ctx.gradient
        if torch.is_grad_enabled():  # the gradient may be differentiated in its turn
            ones = torch.ones_like(outer)
            terms = [lambda w, term=term: _pulled_back(term, 0, w, ones) for term in ctx.terms]
            gradient = deferred(gradient, terms, *ctx.saved_tensors)
        return None, None, None, outer.unsqueeze(1) * gradient


def _pulled_back(term: Term, place: int, *given: Tensor) -> Tensor:
    """The last tensor, times the derivative of term(the others) in the one at `place`."""
    *tensors, outer = given
    nested = any(each.requires_grad for each in given)
    if not tensors[place].requires_grad:
        tensors[place] = tensors[place].detach().requires_grad_()
    with torch.enable_grad():
        value = term(*tensors)
        if not value.requires_grad:
            return torch.zeros_like(tensors[place])
        return torch.autograd.grad(
            value, tensors[place], outer, create_graph=nested, materialize_grads=True
        )[0]
