"""The GPU back end: fused.cu, compiled by the NVRTC that comes with torch's wheel."""

import ctypes
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pacgibbs.engine.backends.compiler import KernelUnavailableError
from pacgibbs.engine.backends.kernel import checked_arguments
from pacgibbs.network import CLASSES, PARAMETERS

SOURCE = Path(__file__).with_name("fused.cu")
THREADS, SHARED_BYTES = 192, 62_160
_SHARE = 8  # examples a block. It must not depend on the number of chains, or rounding would.
_MOST_PARTS = 256


def bindings() -> tuple[Any, Any]:
    """NVIDIA's driver and compiler modules."""
    if torch.version.hip:
        raise KernelUnavailableError("it is written for NVIDIA's GPUs, and this is ROCm")
    try:
        from cuda.bindings import driver, nvrtc
    except ImportError as error:
        raise KernelUnavailableError("the package cuda-bindings is not installed") from error
    return driver, nvrtc


def compiled(architecture: str, source: Path = SOURCE) -> tuple[bytes, str]:
    """The binary for a GPU such as "sm_90", and the compiler's report of registers and spills."""
    nvrtc = bindings()[1]
    program = _result(
        nvrtc.nvrtcCreateProgram(source.read_bytes(), source.name.encode(), 0, [], [])
    )
    try:
        options = [f"--gpu-architecture={architecture}".encode(), b"--ptxas-options=-v"]
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        # NVRTC writes into these. Python shares bytes of length 1, which an empty log has.
        log = bytearray(_result(nvrtc.nvrtcGetProgramLogSize(program)))
        _result(nvrtc.nvrtcGetProgramLog(program, log))
        if failed:
            raise KernelUnavailableError(f"NVRTC failed: {log.decode().strip()[-300:]}")
        binary = bytearray(_result(nvrtc.nvrtcGetCUBINSize(program)))
        _result(nvrtc.nvrtcGetCUBIN(program, binary))
        return bytes(binary), log.decode()
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Program:
    """A source's kernels, loaded on one GPU. `shared` gives each one's shared memory."""

    def __init__(
        self, source: Path, threads: int, shared: Mapping[str, int], device: torch.device
    ) -> None:
        self._number, self._threads, self._shared = device.index or 0, threads, shared
        self._driver = driver = bindings()[0]
        architecture = "sm_{}{}".format(*torch.cuda.get_device_capability(self._number))
        binary, _ = compiled(architecture, source)
        _result(driver.cuInit(0))
        gpu = _result(driver.cuDeviceGet(self._number))
        self._context = _result(driver.cuDevicePrimaryCtxRetain(gpu))  # the one that torch uses
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self._functions = {}
        with self._on_its_gpu():
            module = _result(driver.cuModuleLoadData(binary))
            for name, size in shared.items():
                self._functions[name] = _result(driver.cuModuleGetFunction(module, name.encode()))
                if size:  # more than 48 KB must be asked for
                    _result(driver.cuFuncSetAttribute(self._functions[name], limit, size))

    @contextmanager
    def _on_its_gpu(self) -> Iterator[None]:
        """The thread may be one of autograd's, or have another GPU, which it gets back."""
        before = _result(self._driver.cuCtxGetCurrent())
        _result(self._driver.cuCtxSetCurrent(self._context))
        try:
            yield
        finally:
            if int(before):  # a thread that had none keeps this one, as torch would leave it
                _result(self._driver.cuCtxSetCurrent(before))

    def launch(
        self, name: str, grid: tuple[int, int], tensors: Sequence[Tensor | None], *sizes: int
    ) -> None:
        """On torch's own stream, so that it keeps its place among torch's operations."""
        if 0 in grid:
            return
        values = (*(0 if each is None else each.data_ptr() for each in tensors), *sizes)
        types = (ctypes.c_void_p,) * len(tensors) + (ctypes.c_longlong,) * len(sizes)
        stream = self._driver.CUstream(torch.cuda.current_stream(self._number).cuda_stream)
        shape = (*grid, 1, self._threads, 1, 1, self._shared[name])
        function = self._functions[name]
        with self._on_its_gpu():
            _result(self._driver.cuLaunchKernel(function, *shape, stream, (values, types), 0))


class Fused:
    name = "fused"

    def __init__(self, device: torch.device) -> None:
        shared = {"logits": SHARED_BYTES, "loss_and_gradient": SHARED_BYTES, "total": 0}
        self.device, self._program = device, Program(SOURCE, THREADS, shared, device)

    def logits(self, weights: Tensor, images: Tensor, index: Tensor) -> Tensor:
        given = checked_arguments("cuda", weights, images, index)[:3]
        scores, count = weights.new_empty(*index.shape, CLASSES), index.shape[1]
        grid = math.ceil(count / _SHARE), len(weights)
        self._program.launch("logits", grid, (*given, scores), len(images), count, _SHARE)
        return scores

    def loss_and_gradient(
        self,
        weights: Tensor,
        images: Tensor,
        labels: Tensor | None,
        index: Tensor,
        factors: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        given = checked_arguments("cuda", weights, images, index, labels, factors)
        chains, count = index.shape
        share = max(_SHARE, math.ceil(count / _MOST_PARTS))
        blocks = math.ceil(count / share)
        parts = weights.new_empty(chains, blocks, PARAMETERS + 1)
        self._program.launch(
            "loss_and_gradient", (blocks, chains), (*given, parts), len(images), count, share
        )
        return self.total(parts)

    def total(self, parts: Tensor) -> tuple[Tensor, Tensor]:
        """The loss and the gradient, from each block's part [chains, blocks, D + 1]."""
        chains, blocks, _ = parts.shape
        loss, gradient = parts.new_empty(chains), parts.new_empty(chains, PARAMETERS)
        grid = math.ceil((PARAMETERS + 1) / THREADS), chains
        self._program.launch("total", grid, (parts, loss, gradient), blocks)
        return loss, gradient


def _result(returned: tuple[Any, ...]) -> Any:
    """Each of NVIDIA's calls returns a status first."""
    status, *values = returned
    if status:
        raise KernelUnavailableError(f"CUDA reported {getattr(status, 'name', status)}")
    return values[0] if values else None
