"""Loops that survive a stop. A campaign's worker says where their state goes: docs/records.md."""

import json
import math
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pacgibbs.support.files import Arrays, OutOfTimeError, read_arrays, write_arrays

FORMAT = 1
SECONDS_BETWEEN = 60.0
_USUAL_SAVE_SECONDS = 2.0


class DamagedCheckpointWarning(UserWarning):
    """A checkpoint cannot be used, so its loop starts again."""


@dataclass
class Keeper:
    """The checkpoints of one job: a file in `folder` for each of its loops."""

    folder: Path
    origin: str  # the job's code, inputs and device. A checkpoint of another origin is not used.
    deadline: float = math.inf  # by time.monotonic
    loops: int = 0
    in_loop: bool = False
    opened: float = field(default_factory=time.monotonic)
    began: float = field(default_factory=time.process_time)

    def seconds(self) -> float:
        """The processor time behind the present state, that of earlier attempts included."""
        return time.process_time() - self.began


_keeper: ContextVar[Keeper | None] = ContextVar("keeper", default=None)


@contextmanager
def kept_by(keeper: Keeper | None) -> Iterator[None]:
    token = _keeper.set(keeper)
    try:
        yield
    finally:
        _keeper.reset(token)


def resumable(count: int, **state: Any) -> Iterator[int]:
    """`range(count)`, for a loop that a campaign may stop and take up again.

    `state` names everything that the loop changes: modules, optimisers, schedulers, generators of
    torch or numpy, tensors, arrays, and lists or dicts of plain values and tensors. Each is put
    back in place. Outside a campaign, and inside another such loop, nothing is saved.
    """
    keeper = _keeper.get()
    if keeper is None or keeper.in_loop:
        yield from range(count)
        return
    path = keeper.folder / f"loop-{keeper.loops}.npz"
    keeper.loops, keeper.in_loop = keeper.loops + 1, True
    try:
        due = time.monotonic() + SECONDS_BETWEEN
        for step in range(_restore(path, keeper, state), count):
            yield step
            now, last = time.monotonic(), step + 1 == count
            stops = now >= keeper.deadline and not last
            # A job of many short loops must not lose those that it has finished.
            ends = last and (path.exists() or now - keeper.opened >= SECONDS_BETWEEN)
            if stops or ends or now >= due:
                _save(path, keeper, step + 1, state)
                saved = time.monotonic()
                # A state of gigabytes takes seconds to write, and is written less often.
                due = saved + SECONDS_BETWEEN * max(1, (saved - now) / _USUAL_SAVE_SECONDS)
            if stops:
                raise OutOfTimeError(f"stopped after step {step + 1} of {count}")
    finally:
        keeper.in_loop = False


def _save(path: Path, keeper: Keeper, done: int, state: Mapping[str, Any]) -> None:
    arrays: Arrays = {}
    tree = _packed({name: _value_of(each) for name, each in state.items()}, arrays)
    outline = {"origin": keeper.origin, "done": done, "seconds": keeper.seconds(), "state": tree}
    text = np.frombuffer(json.dumps(outline).encode(), np.uint8)
    write_arrays(path, arrays | {"outline": text}, FORMAT)


def _restore(path: Path, keeper: Keeper, state: Mapping[str, Any]) -> int:
    """Returns how many steps are done."""
    try:
        arrays = read_arrays(path, FORMAT)
        outline = json.loads(arrays["outline"].tobytes())
        if outline["origin"] != keeper.origin:
            raise ValueError("it was made by other code, from other inputs or on another device")
        values = _unpacked(outline["state"], arrays)
        if values.keys() != state.keys():
            raise ValueError(f"it holds {', '.join(values)}, and the loop has {', '.join(state)}")
    except FileNotFoundError:
        return 0
    except (ValueError, KeyError) as error:
        message = f"{path} cannot be used ({error}). Its run starts again."
        warnings.warn(message, DamagedCheckpointWarning, stacklevel=3)
        # What later loops saved rests on what this one did.
        for each in path.parent.glob("loop-*.npz"):
            if int(each.stem.removeprefix("loop-")) >= keeper.loops - 1:
                each.unlink(missing_ok=True)
        return 0
    for name, each in state.items():
        _put_back(each, values[name])
    keeper.began = min(keeper.began, time.process_time() - outline["seconds"])
    return outline["done"]


def _value_of(thing: Any) -> Any:
    if hasattr(thing, "state_dict"):
        return thing.state_dict()
    if isinstance(thing, torch.Generator):
        return thing.get_state()
    if isinstance(thing, np.random.Generator):
        return thing.bit_generator.state
    if isinstance(thing, torch.Tensor | np.ndarray | list | dict):
        return thing
    raise TypeError(f"a {type(thing).__name__} cannot be put back in place. Keep it in a dict.")


def _put_back(thing: Any, value: Any) -> None:
    if hasattr(thing, "load_state_dict"):
        thing.load_state_dict(value)
    elif isinstance(thing, torch.Generator):
        thing.set_state(value)
    elif isinstance(thing, np.random.Generator):
        thing.bit_generator.state = value
    elif isinstance(thing, torch.Tensor):
        thing.detach().copy_(value)
    elif isinstance(thing, np.ndarray):
        thing[...] = value
    elif isinstance(thing, list):
        thing[:] = value
    else:
        thing.clear()
        thing.update(value)


def _packed(value: Any, arrays: Arrays) -> Any:
    """`value` as JSON can hold it, with its tensors and arrays moved to `arrays`."""
    name = f"array_{len(arrays)}"
    if isinstance(value, torch.Tensor):
        arrays[name] = value.detach().cpu().numpy()
        return {"tensor": name, "device": value.device.type}
    if isinstance(value, np.ndarray | np.generic):
        arrays[name] = np.asarray(value)
        return {"array" if isinstance(value, np.ndarray) else "scalar": name}
    if isinstance(value, Mapping):
        return {"dict": [_packed(pair, arrays) for pair in value.items()]}
    if isinstance(value, tuple):
        return {"tuple": [_packed(each, arrays) for each in value]}
    return [_packed(each, arrays) for each in value] if isinstance(value, list) else value


def _unpacked(tree: Any, arrays: Arrays) -> Any:
    match tree:
        case {"tensor": name, "device": device}:
            return torch.tensor(arrays[name], device=device)
        case {"array": name}:
            return arrays[name]
        case {"scalar": name}:
            return arrays[name][()]
        case {"dict": pairs}:
            return dict(_unpacked(pairs, arrays))
        case {"tuple": entries}:
            return tuple(_unpacked(entries, arrays))
        case list():
            return [_unpacked(each, arrays) for each in tree]
    return tree
