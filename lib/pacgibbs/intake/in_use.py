"""The weights that a model uses, which are what a measure reads.

Pruning, a normalised weight and any other parametrisation compute them from the parameters.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from pacgibbs.intake.copying import copy_on

# What a 1 means in a mask that the model's own code applies. With None it is no mask of weights.
Masks = Literal["keep", "drop", None]
MASKS: tuple[Masks, ...] = ("keep", "drop", None)
_HOOKS = prune.BasePruningMethod, WeightNorm, SpectralNorm


def computes_weights(model: nn.Module) -> bool:
    """Whether a layer that trains uses other weights than its parameters."""
    return any(
        (_hooks(layer) or parametrize.is_parametrized(layer) or any(_own_masks(layer)))
        and any(each.requires_grad for each in layer.parameters())
        for layer in model.modules()
    )


def tensors_in_use(model: nn.Module, masks: Masks) -> dict[str, Tensor]:
    """By the names that they have after `fold`, and differentiable in the parameters."""
    found: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    for path, layer in model.named_modules():
        prefix = f"{path}." if path else ""
        for hook in _hooks(layer):
            if isinstance(hook, prune.BasePruningMethod):
                found[prefix + hook._tensor_name] = hook.apply_mask(layer)
            elif isinstance(hook, WeightNorm):
                found[prefix + hook.name] = hook.compute_weight(layer)
            else:
                found[prefix + hook.name] = hook.compute_weight(layer, do_power_iteration=False)
        for name in getattr(layer, "parametrizations", ()):
            found[prefix + name] = getattr(layer, name)
        for name, _, mask in _own_masks(layer) if masks else ():
            found[prefix + name] = found[prefix + name] * ((mask != 0) == (masks == "keep"))
    return found


@torch.no_grad()
def fold(model: nn.Module, masks: Masks = "keep") -> nn.Module:
    """Make the weights in use the parameters. This changes `model`, so pass a copy."""
    for layer in list(model.modules()):
        if isinstance(layer, torch.jit.ScriptModule):
            continue
        before = set(layer._parameters)
        _remove_hooks(layer)
        if parametrize.is_parametrized(layer):
            _remove_parametrisations(layer)
        for name, mask_name, mask in list(_own_masks(layer)) if masks else ():
            layer.get_parameter(name).mul_((mask != 0) == (masks == "keep"))
            setattr(layer, mask_name, torch.full_like(mask, masks == "keep"))
        if set(layer._parameters) != before:  # as in a plain layer, the weight comes first
            ordered = sorted(layer._parameters.items(), key=lambda item: "bias" in item[0])
            layer._parameters = dict(ordered)
    return model


def with_weights_in_use(model: nn.Module, masks: Masks = "keep") -> nn.Module:
    """A copy on the CPU that computes the same, with no mask or parametrisation in between."""
    return fold(copy_on(model, "cpu"), masks)


def _hooks(layer: nn.Module) -> list[prune.BasePruningMethod | WeightNorm | SpectralNorm]:
    """Pruning, and the older weight and spectral normalisation, work by a hook."""
    return [hook for hook in layer._forward_pre_hooks.values() if isinstance(hook, _HOOKS)]


def _remove_hooks(layer: nn.Module) -> None:
    for hook in _hooks(layer):
        if isinstance(hook, prune.BasePruningMethod):
            prune.remove(layer, hook._tensor_name)
            continue
        trains = any(each.requires_grad for each in layer.parameters(recurse=False))
        for remove in (nn.utils.remove_weight_norm, nn.utils.remove_spectral_norm):
            with suppress(ValueError):  # it is the other kind
                remove(layer, hook.name)
        getattr(layer, hook.name).requires_grad_(trains)


def _remove_parametrisations(layer: nn.Module) -> None:
    """torch's own function edits the layer's class, which the user's model shares."""
    originals: dict[str, nn.Module] = dict(layer.parametrizations.items())  # type: ignore[operator, union-attr]
    values = {name: getattr(layer, name).clone() for name in originals}
    layer.__class__ = parametrize.type_before_parametrizations(layer)
    del layer._modules["parametrizations"]
    for name, original in originals.items():
        trains = any(each.requires_grad for each in original.parameters())
        layer.register_parameter(name, nn.Parameter(values[name], trains))


def _own_masks(layer: nn.Module) -> Iterator[tuple[str, str, Tensor]]:
    """A mask that is written by hand is named so, and is shaped like a parameter of its layer.

    Gives that parameter's name, the mask's name, and the mask.
    """
    if isinstance(layer, torch.jit.ScriptModule) or _hooks(layer):
        return
    for mask_name, mask in (*layer._buffers.items(), *vars(layer).items()):
        if "mask" not in mask_name or not isinstance(mask, Tensor) or mask.ndim < 2:
            continue
        alike = [name for name, each in layer.named_parameters() if each.shape == mask.shape]
        if len(alike) == 1 and ((mask == 0) | (mask == 1)).all():
            yield alike[0], mask_name, mask
