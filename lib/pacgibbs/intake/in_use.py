"""A trained model with the weights that it uses as its parameters, for measures to read."""

from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune

from pacgibbs.intake.copying import copy_on


@torch.no_grad()
def with_weights_in_use(model: nn.Module) -> nn.Module:
    """A copy on the CPU that computes the same, with no mask or parametrisation in between."""
    copied = copy_on(model, "cpu")
    for layer in list(copied.modules()):
        before = set(layer._parameters)
        _remove_hooks(layer)
        if parametrize.is_parametrized(layer):
            _remove_parametrisations(layer)
        _apply_own_masks(layer)
        if set(layer._parameters) != before:  # as in a plain layer, the weight comes first
            ordered = sorted(layer._parameters.items(), key=lambda item: "bias" in item[0])
            layer._parameters = dict(ordered)
    if not any(each.requires_grad for each in copied.parameters()):  # frozen for inference
        copied.requires_grad_(True)
    return copied


def _remove_hooks(layer: nn.Module) -> None:
    """Pruning, and the older weight and spectral normalisation, work by a hook."""
    for hook in list(layer._forward_pre_hooks.values()):
        if isinstance(hook, prune.BasePruningMethod):
            prune.remove(layer, hook._tensor_name)
        elif type(hook).__module__.startswith("torch.nn.utils") and hasattr(hook, "name"):
            for remove in (nn.utils.remove_weight_norm, nn.utils.remove_spectral_norm):
                with suppress(ValueError):  # it is the other kind
                    remove(layer, hook.name)


def _remove_parametrisations(layer: nn.Module) -> None:
    """torch's own function edits the layer's class, which the user's model shares."""
    originals: dict[str, nn.Module] = dict(layer.parametrizations.items())  # type: ignore[operator, union-attr]
    values = {name: getattr(layer, name).clone() for name in originals}
    layer.__class__ = parametrize.type_before_parametrizations(layer)
    del layer._modules["parametrizations"]
    for name, original in originals.items():
        trains = any(each.requires_grad for each in original.parameters())
        layer.register_parameter(name, nn.Parameter(values[name], trains))


def _apply_own_masks(layer: nn.Module) -> None:
    """A mask that is written by hand is named so, and is shaped like a parameter of its layer."""
    for name, mask in (*layer._buffers.items(), *vars(layer).items()):
        if "mask" not in name or not isinstance(mask, Tensor) or mask.ndim < 2:
            continue
        alike = [each for each in layer.parameters() if each.shape == mask.shape]
        if len(alike) == 1 and ((mask == 0) | (mask == 1)).all():
            alike[0].mul_(mask)
            mask.fill_(1)
