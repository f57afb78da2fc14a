"""The paper's network on an image data set, as a worker holds it."""

import warnings

import torch

from pacgibbs.data import Data
from pacgibbs.engine.backends import Backend, SlowPathWarning, choose_backend, rough_backend
from pacgibbs.engine.task import Task, load_task

_loaded: dict[tuple[Data, Backend], Task] = {}


def backend_on(device: torch.device, rough: bool = False) -> Backend:
    with warnings.catch_warnings():  # the parent has said so once
        warnings.simplefilter("ignore", SlowPathWarning)
        exact = choose_backend(device.type)
        return rough_backend(exact) if rough else exact


def task_of(data: Data, device: torch.device) -> Task:
    key = data, backend_on(device)
    if key not in _loaded:  # one data set at a time keeps a worker small
        _loaded.clear()
        _loaded[key] = load_task(*key)
    return _loaded[key]
