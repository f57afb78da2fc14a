"""Builds a C kernel on first use, once for each processor type."""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

from pacgibbs.engine.backends import winograd
from pacgibbs.support.files import cache_folder, write_atomically

SOURCES = Path(__file__).parent
FLAGS = ("-O3", "-std=gnu11", "-ffp-contract=fast", "-fPIC")
NATIVE = "-mcpu=native" if platform.machine() in ("arm64", "aarch64") else "-march=native"


class KernelUnavailableError(RuntimeError):
    """The kernel cannot be built on this machine."""


class SlowPathWarning(UserWarning):
    """A kernel could not be built, or is not to be trusted on this device."""


def _compile(*arguments: str, text: str = "") -> str:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    try:
        done = subprocess.run([*compiler, *arguments], capture_output=True, text=True, input=text)
    except OSError as error:
        raise KernelUnavailableError(f"no C compiler named {compiler[0]!r}") from error
    if done.returncode:
        raise KernelUnavailableError(f"{compiler[0]} failed: {done.stderr.strip()[-300:]}")
    return done.stdout


def name() -> str:
    """The C compiler's family and major version, such as "GCC 12"."""
    try:
        clang, gcc = _compile("-E", "-P", "-x", "c", "-", text="__clang_major__ __GNUC__").split()
    except KernelUnavailableError:
        return "missing"
    return f"Clang {clang}" if clang.isdigit() else f"GCC {gcc}"


def _name(key: str, content: bytes) -> str:
    return f"{key}-{hashlib.sha256(content).hexdigest()[:12]}.so"


def load_library(target: str = NATIVE, source: str = "kernel.c") -> ctypes.CDLL:
    """The kernel in `source`, for the processor that the compiler flag `target` names."""
    # The predefined macros spell out the compiler and every instruction set that it will use,
    # so machines that share a home folder never load each other's binaries.
    macros = sorted(_compile(*FLAGS, target, "-dM", "-E", "-x", "c", "-").splitlines())
    sources = [(SOURCES / name).read_text() for name in (source, "simd.h")]
    digest = hashlib.sha256(repr((macros, sources, winograd.header(), FLAGS)).encode())
    kernels, key = cache_folder() / "kernels", digest.hexdigest()[:20]
    for cached in sorted(kernels.glob(f"{key}-*.so")):
        with suppress(OSError):  # loading a truncated library would crash the process
            if cached.name == _name(key, cached.read_bytes()):
                return ctypes.CDLL(str(cached))
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "kernel.so")
        Path(folder, "winograd.h").write_text(winograd.header())
        files = str(SOURCES / source), "-o", str(built)
        _compile(*FLAGS, target, "-shared", "-I", folder, *files, "-lm")
        with suppress(OSError):  # a read-only cache only costs a build per process
            cached = kernels / _name(key, built.read_bytes())
            write_atomically(cached, built.read_bytes())
            built = cached
        try:
            return ctypes.CDLL(str(built))
        except OSError as error:
            raise KernelUnavailableError(f"the built kernel does not load: {error}") from error


def library_or_warning(source: str, instead: str) -> ctypes.CDLL | None:
    try:
        return load_library(source=source)
    except KernelUnavailableError as error:
        message = f"{error}. Using {instead}, at a fraction of the speed. "
        warnings.warn(message + "Install GCC or Clang, or set CC.", SlowPathWarning, stacklevel=4)
        return None
