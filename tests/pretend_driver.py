"""NVIDIA's driver, as far as the back ends use it. The kernels' own sources run on the CPU."""

import contextlib
import ctypes
import functools
import re
import shutil
import subprocess
import warnings
from types import SimpleNamespace

import pytest
import torch

from pacgibbs.engine import backends, gpu_norms, graphs
from pacgibbs.engine.backends import SlowPathWarning, fused
from pacgibbs.experiments import loaded_task
from tests.pretend_cuda import pretend_cuda
from tools.notebooks import ROOT


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    if not shutil.which("c++"):
        pytest.skip("there is no C++ compiler")
    folder = tmp_path_factory.mktemp("emulator")
    flags = [
        "-O2",
        "-std=c++17",
        "-shared",
        "-fPIC",
        "-fno-strict-aliasing",
        "-w",
        "-U_FORTIFY_SOURCE",
    ]
    checks = ["-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"]

    @functools.cache
    def built(kernel):
        source = (
            ROOT
            / "tests"
            / {"fused.cu": "emulator.cpp", "tensor.cu": "tensor_emulator.cpp"}[kernel]
        )
        paths = [source, "-I", fused.SOURCE.parent, "-o", folder / f"{kernel}.so"]
        subprocess.run(["c++", *flags, *checks, *paths], check=True)
        return ctypes.CDLL(str(paths[-1]))

    return built


class Driver:
    """The calls of cuda.bindings.driver that the back end makes, and their rules."""

    CUfunction_attribute = SimpleNamespace(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES=8)
    CUstream = staticmethod(lambda handle: ("stream", handle))
    cuInit = staticmethod(lambda flags: (0,))
    cuDeviceGet = staticmethod(lambda number: (0, number))
    cuDevicePrimaryCtxRetain = staticmethod(lambda gpu: (0, 100 + gpu))
    cuModuleGetFunction = staticmethod(lambda module, name: (0, (module, name)))

    def __init__(self, emulator):
        self.emulator, self.limits, self.context = emulator, {}, None
        self.reversed, self.runs, self.status = False, True, 0

    def cuCtxGetCurrent(self):
        return 0, self.context or 0

    def cuCtxSetCurrent(self, context):
        self.context = context
        return (0,)

    def cuModuleLoadData(self, binary):
        assert binary[0] == "sm_90" and self.context
        return self.status, (binary[1], self.context)

    def cuFuncSetAttribute(self, function, attribute, value):
        self.limits[function] = value
        return (0,)

    def cuLaunchKernel(self, function, *arguments):
        (x, y, z, threads, *others, shared, queue, (values, types), extra) = arguments
        assert (z, *others, queue, extra) == (1, 1, 1, ("stream", 77), 0) and 0 < y < 2**16
        assert shared <= self.limits.get(function, 48 * 1024)
        (source, context), function = function
        assert self.context == context
        declared = re.search(rf"\s{function.decode()}\(([^)]*)\)", source.read_text())[1]
        kinds = [
            ctypes.c_void_p if "*" in each else ctypes.c_longlong for each in declared.split(",")
        ]
        assert list(types) == kinds and len(values) == len(kinds)
        self.context = None  # as on another thread
        packed = (ctypes.c_longlong * len(values))(*values)
        return (
            self.runs
            and self.emulator(source.name).launch(
                function, x, y, threads, shared, self.reversed, packed
            ),
        )


@pytest.fixture
def gpu(monkeypatch):
    """CUDA's rules, on the CPU. It counts the places that wait for the host."""

    def forget():
        backends._cuda_backend.cache_clear(), gpu_norms._membership.cache_clear()
        loaded_task._loaded.clear(), backends.rough_backend.cache_clear()

    forget()
    monkeypatch.setattr(graphs, "lane", lambda device: contextlib.nullcontext())
    monkeypatch.setattr(graphs, "join_lanes", lambda device: None)
    with pretend_cuda() as mode, warnings.catch_warnings(action="ignore", category=SlowPathWarning):
        warnings.simplefilter("ignore", graphs.EagerWarning)
        yield mode
    forget()


@pytest.fixture
def driver(gpu, emulator, monkeypatch):
    driver = Driver(emulator)
    monkeypatch.setattr(fused, "bindings", lambda: (driver, None))
    monkeypatch.setattr(fused, "compiled", lambda *given: (given, ""))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=77))
    driver.gpu = SimpleNamespace(major=9, shared_memory_per_block_optin=99 * 1024)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: driver.gpu)
    return driver
