"""The platforms on which the paper's runs give the published bits. See docs/records.md."""

import platform
from functools import cache
from pathlib import Path

import torch

from pacgibbs.engine.backends import Backend, compiler

TORCH = "2.14.1"
GCC = range(11, 16)  # these fuse the same products with sums in the kernel, and Clang others
MAKER = "AuthenticAMD"  # MKL's square root starts from an estimate that the makers round apart


def is_exact(backend: Backend) -> bool:
    return backend.name == "kernel" and not obstacle()


@cache
def obstacle() -> str:
    """Why this machine may round otherwise, if it may. No result has a say in that."""
    info = Path("/proc/cpuinfo")
    if not info.exists() or MAKER not in info.read_text() or platform.libc_ver()[0] != "glibc":
        return "it is not an AMD processor under Linux with glibc"
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return "torch does not use AVX2 here"
    if not (torch.__version__.startswith(f"{TORCH}+") and torch.backends.mkl.is_available()):
        return f"its torch is {torch.__version__}, and not the wheel of {TORCH}"
    if (name := compiler.name()) not in [f"GCC {version}" for version in GCC]:
        return f"its C compiler is {name}, and not GCC {GCC[0]} to {GCC[-1]}"
    return ""
