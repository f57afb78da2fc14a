"""Random streams that depend on a name alone, so order and grouping change nothing."""

import hashlib

import torch


def stream(*name: str | float, device: torch.device | str = "cpu") -> torch.Generator:
    """A generator seeded from the parts of `name`, such as ("mnist", 3, "split")."""
    digest = hashlib.sha256("/".join(map(str, name)).encode()).digest()
    return torch.Generator(device).manual_seed(int.from_bytes(digest[:8], "little") >> 1)
