from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import settings

from pacgibbs.backends import choose_backend
from pacgibbs.data import Data
from pacgibbs.experiments import campaign
from pacgibbs.experiments.store import Store
from pacgibbs.task import load_task

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=100, database=None
)
settings.load_profile("seeded")
torch.set_num_threads(1)

TINY = Data("mnist", "sample", 200)


@pytest.fixture(scope="session")
def task():
    return load_task(TINY, choose_backend("cpu"))


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "records")


def compute_here(runs, store, **options):
    """A campaign on a thread of this process, which saves starting workers."""
    with ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,)) as executor:
        return campaign.compute(
            runs, store, device="cpu", executor=executor, **{"jobs": 1, **options}
        )
