"""Random streams that depend on a name alone, so order and grouping change nothing."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_of(*name: str | float) -> int:
    digest = hashlib.sha256("/".join(map(str, name)).encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1


def stream(*name: str | float, device: torch.device | str = "cpu") -> torch.Generator:
    """A generator seeded from the parts of `name`, such as ("mnist", 3, "split")."""
    return torch.Generator(device).manual_seed(seed_of(*name))


@contextmanager
def seeded(generator: torch.Generator) -> Iterator[None]:
    """Seed the global generators from `generator`, and afterwards put them back as they were.

    This is for code that takes no generator, such as a module's constructor or dropout.
    """
    seed = int(torch.randint(2**32, (), generator=generator))
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(gpus, device_type="cuda"):
        try:
            random.seed(seed)
            np.random.seed(seed)  # noqa: NPY002
            # torch.manual_seed would also queue a seed for a GPU that has not started yet.
            for each in (
                torch.default_generator,
                *(torch.cuda.default_generators[i] for i in gpus),
            ):
                each.manual_seed(seed)
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)  # noqa: NPY002
