"""A run is a frozen description of one computation. The description's hash is its key."""

import hashlib
import json
from collections.abc import Hashable
from dataclasses import dataclass, fields, is_dataclass
from functools import cache, cached_property
from typing import Any, ClassVar

import numpy as np

from pacgibbs.data import Data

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
    if isinstance(value, tuple):
        return [_describe(entry) for entry in value]
    if isinstance(value, float):  # 60000 and 60000.00000000002 are the same α
        value = float(f"{value:.9g}")
        return int(value) if value.is_integer() else value
    return value


def key_of(description: dict[str, Any]) -> str:
    return hashlib.sha256(_sorted_json(description).encode()).hexdigest()[:20]


@dataclass(frozen=True, kw_only=True)
class Run:
    kind: ClassVar[str]
    method: ClassVar[int] = 1  # raised when a change to the code changes this kind's results
    measured: ClassVar[tuple[str, ...]] = ()  # a table has these columns even with no record

    @cached_property
    def description(self) -> dict[str, Any]:
        return {"kind": self.kind, "method": self.method, **_describe_fields(self)}

    @cached_property
    def key(self) -> str:
        return key_of(self.description)

    @property
    def images(self) -> Data | None:
        """The data set that it reads, if any."""
        return None

    @property
    def labels(self) -> dict[str, Any]:
        """Columns for a table, beyond the description's plain fields."""
        return {}

    @property
    def needs(self) -> tuple["Run", ...]:
        """The runs whose weights this one reads."""
        return ()

    @property
    def family(self) -> Hashable:
        """Equal for runs that can advance together as one batch."""
        return self

    @property
    def turn(self) -> int:
        """Lower turns go first. Each turn adds a seed, and a hundred trainings to the zoo."""
        return 0

    @property
    def cost(self) -> float:
        """Its rough cost, in minibatch gradients of the paper's network, for time estimates."""
        raise NotImplementedError
