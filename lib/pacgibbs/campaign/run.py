"""A run is a frozen description of one computation. The description's hash is its key."""

import hashlib
import json
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import numpy as np

from pacgibbs.support.files import Arrays as Arrays

if TYPE_CHECKING:  # planning must not wait for torch
    import torch

SECONDS_PER_COST = 0.002
GPU_COST = 3000  # a shorter run is over on a core before a GPU has started and compiled its kernel

_sorted_json = json.JSONEncoder(sort_keys=True).encode


@cache
def _described_fields(kind: type) -> tuple[str, ...]:
    return tuple(each.name for each in fields(kind) if each.compare)


def _describe_fields(value: Any) -> dict[str, Any]:
    # Leaving out None means that a new optional field changes no old key.
    entries = ((name, getattr(value, name)) for name in _described_fields(value.__class__))
    return {name: _describe(entry) for name, entry in entries if entry is not None}


def _describe(value: Any) -> Any:
    if type(value) in (str, int, bool):
        return value
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Run):
        return value.description
    if is_dataclass(value):
        return _describe_fields(value)
    if isinstance(value, tuple | list):
        return [_describe(entry) for entry in value]
    if isinstance(value, float):  # 60000 and 60000.00000000002 are the same α
        value = float(f"{value:.9g}")
        return int(value) if value.is_integer() else value
    return value


def key_of(description: dict[str, Any]) -> str:
    return hashlib.sha256(_sorted_json(description).encode()).hexdigest()[:20]


@dataclass(frozen=True)
class Outcome:
    """What carrying out a run gives."""

    measurements: dict[str, Any]  # whatever JSON can hold
    arrays: Arrays = field(default_factory=dict)  # for the runs that need this one


class Resource(Protocol):
    """Something large that many runs read. Each of a cluster's workers is sent it once."""

    @property
    def name(self) -> str: ...

    def fetch(self) -> Any:
        """On the machine that plans the runs."""

    def receive(self, content: Any) -> None:
        """On a worker."""


@dataclass(frozen=True, kw_only=True)
class Run:
    """A kind of run is a frozen dataclass with a `kind` and an `execute`. The rest is optional."""

    kind: ClassVar[str]
    method: ClassVar[int] = 1  # raised when a change to the code changes this kind's results
    measured: ClassVar[tuple[str, ...]] = ()  # a table has these columns even with no record
    keeps_arrays: ClassVar[bool] = True

    @classmethod
    def execute(
        cls, runs: Sequence[Any], inputs: Mapping["Run", Arrays], device: "torch.device"
    ) -> list[Outcome]:
        """Carry out runs of one family, given the arrays of the runs that they need."""
        raise NotImplementedError(f"{cls.__name__} has no execute method")

    @classmethod
    def prepare(cls, device: "torch.device") -> None:
        """Work to do once before local workers start, such as building a kernel."""

    @classmethod
    def room(cls, device: "torch.device") -> int:
        """How many runs of a family to give a worker at once."""
        return 8

    def backend(self, device: "torch.device") -> str:
        """For a record's provenance."""
        return "torch"

    def is_exact(self, device: "torch.device") -> bool:
        """Whether its record, if made here, has the same bits as on any platform that says so."""
        return False

    def is_stale(self, measurements: Mapping[str, Any], published: bool) -> bool:
        """Whether its record came from other code, in a way that its key does not show."""
        return False

    @cached_property
    def description(self) -> dict[str, Any]:
        return {"kind": self.kind, "method": self.method, **_describe_fields(self)}

    @cached_property
    def key(self) -> str:
        return key_of(self.description)

    @property
    def resources(self) -> tuple[Resource, ...]:
        return ()

    @property
    def labels(self) -> dict[str, Any]:
        """Columns for a table, beyond the description's plain fields."""
        return {}

    @property
    def needs(self) -> tuple["Run", ...]:
        """The runs whose arrays this one reads."""
        return ()

    @property
    def family(self) -> Hashable:
        """Equal for runs that can advance together as one batch."""
        return self

    @property
    def wide_family(self) -> Hashable:
        """The same on a GPU, where `execute` may be given more at once."""
        return self.family

    @property
    def suits_gpu(self) -> bool:
        """Whether `auto` gives it a GPU. Size decides, and never a clock, so results repeat."""
        return True

    @property
    def turn(self) -> int:
        """Lower turns go first, so that a campaign that is cut short is whole up to some turn."""
        return 0

    @property
    def least_batch(self) -> int:
        """So many of its family cost little more than one, and are not worth sharing out."""
        return 1

    @property
    def cost(self) -> float:
        """Its rough cost, for time estimates. One unit takes about 2 ms of a core."""
        return 1000
