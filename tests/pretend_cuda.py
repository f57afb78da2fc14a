"""Run device="cuda" code on a CPU, with real values, under CUDA's rules for mixing devices.

A storage is marked as on the GPU. Mixing marked and unmarked tensors or generators, or .numpy(),
raises as CUDA would. Host waits are counted by source line. Of cuDNN, only the limits on the
derivatives of its recurrent layers are modelled. Rounding is not.
"""

import collections
import contextlib
import sys
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CUDA, RealGenerator = torch.device("cuda", 0), torch.Generator
READS = {
    "item",
    "tolist",
    "__float__",
    "__int__",
    "__bool__",
    "__index__",
    "nonzero",
    "bincount",
    "equal",
    "allclose",
}
FREE = {
    "copy_",
    "__set__",
    "_has_compatible_shallow_copy_type",
    "view_as",
    "expand_as",
    "__deepcopy__",
}


RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}


class ByCudnn(torch.autograd.Function):
    """A recurrent layer's result: one derivative in training mode, and none otherwise."""

    @staticmethod
    def forward(ctx, values, training):
        ctx.training = training
        return values.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, outer):
        if not ctx.training:
            raise RuntimeError("cudnn RNN backward can only be called in training mode")
        return outer, None


class Generator(RealGenerator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls, "cpu")

    def __init__(self, device="cpu"):
        self.pretends = torch.device(device).type == "cuda"

    device = property(lambda self: CUDA if self.pretends else torch.device("cpu"))


def marked(t):
    return t.layout == torch.strided and getattr(t.untyped_storage(), "on_gpu", False)


def mark(out):
    for t in tree_leaves(out):
        if isinstance(t, torch.Tensor):
            t.untyped_storage().on_gpu = True
    return out


class PretendCuda(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.waits = collections.Counter()

    def wait(self, why):
        f = sys._getframe()
        while f and "/pacgibbs/" not in f.f_code.co_filename:
            # torch groups tensors by device in C++, which sees the CPU here, and moves them to it.
            if f.f_globals["__name__"].startswith(("torch.optim.adam", "torch.nn.utils.clip_grad")):
                return
            f = f.f_back
        if f:
            self.waits[f"{f.f_code.co_filename.split('/pacgibbs/')[-1]}:{f.f_lineno} {why}"] += 1

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        gpu = any(map(marked, tensors))
        if name == "__get__":
            told = {"device": CUDA, "is_cuda": True, "is_cpu": False}
            if gpu and func.__self__.__name__ in told:
                return told[func.__self__.__name__]
            return mark(func(*args)) if gpu else func(*args)
        if name == "_cudnn_rnn_flatten_weight":  # it only moves the weights next to each other
            return None
        if name in ("device", "_parse_to"):
            return func(*args, **kwargs)
        if name in ("to", "cpu", "cuda"):
            target, dtype = (
                (torch.device(name), None)
                if name != "to"
                else torch._C._nn._parse_to(
                    *args[1:], **{k: v for k, v in kwargs.items() if k != "copy"}
                )[:2]
            )
            if (
                name == "to"
                and len(args) > 1
                and isinstance(args[1], torch.Tensor)
                and marked(args[1])
            ):
                target = CUDA
            was = marked(args[0])
            now = was if target is None else target.type == "cuda"
            if was != now:
                self.wait("upload" if now else "download")
            out = args[0].to(dtype or args[0].dtype, copy=was != now)
            return mark(out) if now else out
        if gpu and name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        on_host = [t for t in tensors if not marked(t) and t.ndim]
        if name in ("__getitem__", "__setitem__"):
            if gpu and not marked(args[0]):
                raise RuntimeError("indices should be on cpu or the indexed tensor's device")
            if gpu and (on_host or any(t.dtype == torch.bool for t in tensors[1:])):
                self.wait("index")
        elif gpu and on_host and name not in FREE:
            raise RuntimeError(f"{name}: expected all tensors to be on the same device")
        if kwargs.get("device") is not None:
            gpu, kwargs["device"] = torch.device(kwargs["device"]).type == "cuda", "cpu"
        if (g := kwargs.get("generator")) is not None and (g.device.type == "cuda") != gpu:
            raise RuntimeError(f"{name}: the generator is on {g.device}")
        if gpu and (name in READS or name in ("tensor", "new_tensor")):
            self.wait(name)
        out = func(*args, **kwargs)
        if gpu and name in RECURRENT and torch.backends.cudnn.enabled and out[0].requires_grad:
            training = args[6] if isinstance(args[3], bool) else args[7]  # plain, or packed
            out = tuple(ByCudnn.apply(each, training) for each in out)
        return mark(out) if gpu and name != "copy_" else out


@contextlib.contextmanager
def pretend_cuda():
    def ours():
        return sys._getframe(1).f_globals["__name__"].startswith("pacgibbs")

    with (
        mock.patch.multiple(
            torch.cuda,
            is_available=ours,
            current_device=lambda: 0,
            mem_get_info=lambda d: (15 << 30, 16 << 30),
            get_device_name=lambda d: "pretend",
        ),
        mock.patch.object(torch, "Generator", Generator),
        PretendCuda() as mode,
    ):
        yield mode
