"""What identifies a model beyond its state dict: one hash of its outputs on made-up inputs.

The outputs themselves could be training targets, as a tree's are, so they are never stored. They
are reduced to a few numbers, and each is rounded on a grid that is placed far from it, so that
another processor's rounding gives the same hash.
"""

import hashlib
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from pacgibbs.certificates import probes
from pacgibbs.engine.devices import exact_float32
from pacgibbs.intake import own_call, rows
from pacgibbs.intake.calling import Call, uncompiled
from pacgibbs.intake.source import Block
from pacgibbs.support.randomness import seeded, stream

Behaviour = dict[str, Any]
_STEP = 4e-3  # of the grid, relative to the outputs' size
_JITTER = 1e-6


@contextmanager
def quietly() -> Iterator[None]:
    """For calls on made-up inputs."""
    ignoring = warnings.catch_warnings(action="ignore")
    with ignoring, seeded(stream("probes")), uncompiled(), exact_float32(), torch.no_grad():
        yield


def call_of(behaviour: Mapping[str, Any]) -> Call:
    way = behaviour["call"]
    return Call(**way | {"keys": way["keys"] and tuple(way["keys"])})


def usable_sets() -> range:
    """On a GPU an index out of range would end the process, so there only 0 and 1 are tried."""
    return range(1 if torch.cuda.is_initialized() else probes.SETS)


def responses(
    model: Any, call: Call, outline: probes.Outline, sets: Sequence[int], jitter: float = 0
) -> dict[int, Any]:
    """The outputs on each set that the model takes. That may fill a cache, so pass a copy."""
    found = {}
    for number in sets:
        try:
            inputs = _probes(model, outline, number, jitter)
            with quietly():
                found[number] = own_call.values_of(call(model, inputs), rows.count_of(inputs))
        except Exception:  # the user's code may raise anything on inputs that it was not made for
            continue
    return found


def agree(expected: Mapping[int, Any], found: Mapping[int, Any]) -> bool:
    return all(
        number in found and own_call.same(each, found[number]) for number, each in expected.items()
    )


def behaviour_of(
    model: Any, call: Call, outline: probes.Outline, found: dict[int, Any]
) -> Behaviour:
    """`found` are the `responses` of `model`, which must be a copy."""
    nudged = responses(model, call, outline, list(found), _JITTER)
    grids: list[dict[str, Any]] = []
    for number, values in found.items():
        if not isinstance(values, Tensor):
            grids.append({"set": number})
            continue
        step = max(_STEP, 32 * torch.finfo(values.dtype).eps)
        places = _sketch(values) / step
        # A set on which rounding decides the outputs could not be repeated elsewhere.
        if number in nudged and np.abs(_sketch(nudged[number]) / step - places).max() < 1 / 8:
            shifts = (4 * places).round().astype(int) % 4
            grids.append({"set": number, "step": step, "shifts": "".join(map(str, shifts))})
    # A hash of one number could be searched for it, and a constant may well be a target.
    floats = [found[grid["set"]].flatten() for grid in grids if "step" in grid]
    if floats and len(torch.cat(floats).unique()) == 1:
        grids = []
    way = asdict(call) | {"keys": call.keys and list(call.keys)}
    return {"call": way, "inputs": outline, "probes": {"grids": grids, "hash": _hash(grids, found)}}


def is_of_function(behaviour: Behaviour) -> bool:
    """Or of an estimator. Before format 4, only those had digests."""
    return bool(behaviour.get("function", "digests" in behaviour))


def secret_of(behaviour: Behaviour, found: Mapping[int, Any]) -> str:
    """Another hash of the model's responses, which the certificate does not store."""
    return _hash(behaviour["probes"]["grids"], found, "secret")


def responses_for(behaviour: Behaviour, copied: Any) -> dict[int, Any]:
    sets = [grid["set"] for grid in behaviour["probes"]["grids"]]
    return responses(copied, call_of(behaviour), behaviour["inputs"], sets)


def responds_alike(behaviour: Behaviour, found: Mapping[int, Any], own: Any) -> bool:
    """Whether a copy's responses show this behaviour, and `own`, the original, gives the same."""
    grids, call, outline = behaviour["probes"]["grids"], call_of(behaviour), behaviour["inputs"]
    sets = [grid["set"] for grid in grids]
    if len(found) < len(sets) or _hash(grids, found) != behaviour["probes"]["hash"]:
        return False
    with own_call.borrowed(own), quietly():
        for number in sets[:1]:
            inputs, spots = _probes(own, outline, number), own_call.Spots()
            spots.add(Block(inputs, np.zeros(rows.count_of(inputs))), found[number])
            try:
                own_call.alone(own, call, spots.chosen(16), rows.count_of(inputs))
            except ValueError:
                return False
        return agree(found, responses(own, call, outline, sets))


def _probes(model: Any, outline: probes.Outline, number: int, jitter: float = 0) -> Any:
    most = 16 if isinstance(model, nn.Module) else 256  # a tree has many leaves, and is quick
    return probes.probe_set(outline, number, most, jitter)


def _sketch(values: Tensor) -> NDArray[np.float64]:
    """The logarithm of their size, and eight random projections of their direction."""
    flat = values.double().nan_to_num(0, 0, 0).flatten().numpy()
    size = math.sqrt(np.mean(flat**2)) + 1e-30
    directions = np.random.RandomState(0).choice((-1.0, 1.0), (8, len(flat)))
    return np.append(math.log(size), directions @ flat / (size * math.sqrt(len(flat))))


def _hash(grids: Sequence[Mapping[str, Any]], found: Mapping[int, Any], *salt: str) -> str:
    parts: list[Any] = [*salt]
    for grid in grids:
        values = found[grid["set"]]
        if "step" in grid and isinstance(values, Tensor):
            places = _sketch(values) / grid["step"] - np.array([*map(int, grid["shifts"])]) / 4
            parts += [[*values.shape], places.round().astype(int).tolist()]
        else:
            parts.append(values.tolist())
    return hashlib.sha256(repr(parts).encode(errors="replace")).hexdigest()[:32]
