"""What a certificate keeps of a model beside its weights: its operations, and its responses.

Responses to made-up inputs could be training targets, as a tree's are, so only a hash is stored.
They are reduced to a few numbers, and each is rounded on a grid that is placed far from it, so that
another processor's rounding gives the same hash.
"""

import hashlib
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from pacgibbs.certificates import operations, probes
from pacgibbs.intake import own_call
from pacgibbs.intake.calling import Call, uncompiled
from pacgibbs.intake.copying import moved, private_copy
from pacgibbs.intake.data import rows
from pacgibbs.intake.data.source import Block
from pacgibbs.intake.tally import CUTS
from pacgibbs.support.precision import exact_float32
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
    model: Any, call: Call, outline: probes.Outline, found: dict[int, Any], reading: str | None
) -> Behaviour:
    """`found` are the `responses` of `model`, which must be a copy. See `choices` for `reading`."""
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
    hashes = {"hash": _hash(grids, found), "choices": _choices_hash(grids, found, reading)}
    return {"call": way, "inputs": outline, "reading": reading, "probes": {"grids": grids} | hashes}


def trace_of(model: Any, behaviour: Behaviour) -> operations.Trace | None:
    """On the CPU, and on the first set of probes that the model takes, if it is a module."""
    if not isinstance(model, nn.Module) or "probes" not in behaviour:
        return None
    copied = moved(private_copy(model), "cpu")
    for number in range(probes.SETS):
        with suppress(Exception), quietly():  # the user's code may raise anything
            inputs = _probes(copied, behaviour["inputs"], number)
            return operations.traced(copied, call_of(behaviour), inputs)
    return None


def choices(values: Any, reading: str) -> list[Any]:
    """The class that each row of outputs stands for. A lone one is a label, or one of `CUTS`."""
    values = rows.as_numpy(values)
    if values.shape[1] > 1:
        return values.argmax(1).astype(float).tolist()
    if values.dtype.kind == "f" and reading in CUTS:
        values = values > CUTS[reading]
    return (values.astype(float) if values.dtype.kind in "biuf" else values)[:, 0].tolist()


def shareable(behaviour: Behaviour, model: Any) -> Behaviour:
    """Without what could give training values away: format 2's probes, and digests of values."""
    kept = {n: v for n, v in behaviour.items() if n not in ("held", "digests", "parameters")}
    if kept.pop("responses", None) is None:
        return kept
    call, outline = call_of(kept), probes.without_ranges(kept["inputs"])
    copied, sets = private_copy(model), () if model is None else usable_sets()
    return kept | behaviour_of(copied, call, outline, responses(copied, call, outline, sets), None)


def takes(model: Any, behaviour: Behaviour) -> bool:
    """Whether there are probes, and the model takes them all."""
    sets = [grid["set"] for grid in behaviour.get("probes", {}).get("grids", ())]
    found = sets and responses(private_copy(model), call_of(behaviour), behaviour["inputs"], sets)
    return 0 < len(found) == len(sets)


def responds_otherwise(behaviour: Behaviour, copied: Any, own: Any) -> bool:
    """Whether the probes show other outputs, from a copy or from `own`, the original."""
    known, call, outline = behaviour["probes"], call_of(behaviour), behaviour["inputs"]
    grids, sets = known["grids"], [grid["set"] for grid in known["grids"]]
    if sets:
        probes.require_narrow(outline)
    if len(found := responses(copied, call, outline, sets)) < len(sets):
        return False  # to refuse a made-up input is no evidence
    if _hash(grids, found) != known["hash"]:
        chosen = _choices_hash(grids, found, behaviour.get("reading"))
        if chosen is None or chosen != known["choices"]:
            return True
    with own_call.borrowed(own), quietly():
        for number in sets[:1]:
            inputs, spots = _probes(own, outline, number), own_call.Spots()
            spots.add(Block(inputs, np.zeros(rows.count_of(inputs))), found[number])
            try:
                own_call.alone(own, call, spots.chosen(16), rows.count_of(inputs))
            except ValueError:
                return True
        return not agree(found, responses(own, call, outline, sets))


def _probes(model: Any, outline: probes.Outline, number: int, jitter: float = 0) -> Any:
    most = 16 if isinstance(model, nn.Module) else 256  # a tree has many leaves, and is quick
    return probes.probe_set(outline, number, most, jitter)


def _sketch(values: Tensor) -> NDArray[np.float64]:
    """The logarithm of their size, and eight random projections of their direction."""
    flat = values.double().nan_to_num(0, 0, 0).flatten().numpy()
    size = math.sqrt(np.mean(flat**2)) + 1e-30
    directions = np.random.RandomState(0).choice((-1.0, 1.0), (8, len(flat)))
    return np.append(math.log(size), directions @ flat / (size * math.sqrt(len(flat))))


def _hash(grids: Sequence[Mapping[str, Any]], found: Mapping[int, Any]) -> str:
    parts: list[Any] = []
    for grid in grids:
        values = found[grid["set"]]
        if "step" in grid and isinstance(values, Tensor):
            places = _sketch(values) / grid["step"] - np.array([*map(int, grid["shifts"])]) / 4
            parts += [[*values.shape], places.round().astype(int).tolist()]
        else:
            parts.append(values.tolist())
    return _digest(parts)


def _choices_hash(
    grids: Sequence[Mapping[str, Any]], found: Mapping[int, Any], reading: str | None
) -> str | None:
    """Scores may change, as with a temperature, while no prediction does."""
    return _digest([choices(found[grid["set"]], reading) for grid in grids]) if reading else None


def _digest(parts: list[Any]) -> str:
    return hashlib.sha256(repr(parts).encode(errors="replace")).hexdigest()[:32]
