"""What a campaign has to do, in which batches, and about how long that will take."""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence

from pacgibbs.campaign.run import SECONDS_PER_COST, Run
from pacgibbs.campaign.store import Store

Group = tuple[Run, ...]
_WIDE = 32
# On an H100: the least that a step takes, and a unit of cost in float32.
_GPU_STEP_SECONDS, _GPU_COST_SECONDS = 7e-4, 2e-5


def with_needs(runs: Iterable[Run]) -> list[Run]:
    """The runs and everything that they rest on, each once, needed runs first."""
    found: dict[str, Run] = {}

    def visit(run: Run) -> None:
        for need in run.needs:
            if need.key not in found:
                visit(need)
        found[run.key] = run

    for run in runs:
        if run.key not in found:
            visit(run)
    return list(found.values())


def missing(runs: Iterable[Run], store: Store, with_arrays: Iterable[Run] = ()) -> list[Run]:
    """The runs with no record, and the finished ones whose lost arrays are needed."""
    planned, needed = with_needs(runs), {run.key for run in with_arrays}
    left = []
    for run in reversed(planned):
        if not store.read(run) or (run.key in needed and store.read_weights(run) is None):
            left.append(run)
            needed.update(need.key for need in run.needs)
    return left[::-1]


def planned_groups(todo: Sequence[Run], jobs: int, rooms: Mapping[type[Run], int]) -> list[Group]:
    """Batches of one family each, in the order in which to start them."""
    families: dict[tuple[type, Hashable], list[Run]] = defaultdict(list)
    for run in todo:
        # With little room, a turn is finished before the next begins. A GPU needs them together.
        wide = rooms[type(run)] >= _WIDE
        families[type(run), run.wide_family if wide else (run.family, run.turn)].append(run)
    groups = []
    for family in families.values():
        share = min(rooms[type(family[0])], math.ceil(len(todo) / jobs))
        limit = max(share, family[0].least_batch)
        size = math.ceil(len(family) / math.ceil(len(family) / limit))
        groups += [tuple(family[first : first + size]) for first in range(0, len(family), size)]
    position = {run.key: place for place, run in enumerate(todo)}
    return sorted(groups, key=lambda group: position[group[0].key])


def rough_seconds(groups: Sequence[Group], workers: int, on_gpu: bool) -> float:
    def seconds(group: Group) -> float:
        costs = [run.cost for run in group]
        if on_gpu:
            return max(_GPU_STEP_SECONDS * max(costs), _GPU_COST_SECONDS * sum(costs))
        return SECONDS_PER_COST * sum(costs)

    each = [0.0, *map(seconds, groups)]
    return max(sum(each) / max(workers, 1), max(each))


def seconds(budget: str) -> float:
    """The length of a budget such as "2h", "90m" or "1h30m". An empty one is unlimited."""
    if budget == "":
        return math.inf
    if not re.fullmatch(r"(\d+(\.\d+)?[dhms])+", str(budget)):
        raise ValueError(f"budget must look like 2h, 90m or 1h30m, not {budget!r}")
    units = {"d": 86400, "h": 3600, "m": 60, "s": 1}
    return sum(float(number) * units[unit] for number, unit in re.findall(r"([\d.]+)(\w)", budget))
