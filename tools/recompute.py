"""make recompute: replace the published chains that do not repeat exactly by ones that do.

They are replaced in whole groups, which their descriptions and provenance decide, and never their
results. Until its group is whole, a new record waits in build/recomputed.

Usage: python -m tools.recompute [budget=2h] [jobs=N]
"""

import sys
import time
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from pacgibbs import campaign
from pacgibbs.campaign import Run, Store
from pacgibbs.campaign.planning import seconds
from tools import figures
from tools.notebooks import ROOT


def inexact_groups(runs: Iterable[Any], store: Store) -> list[list[Run]]:
    """Those of the main figures come first."""
    groups = defaultdict(list)
    for run in runs:
        is_chain = run.kind in ("chain", "sgd", "stuck_chain") and run.can_be_exact
        if is_chain and (record := store.read(run)) and not record.provenance.get("exact"):
            measure, protocol = getattr(run, "measure", ""), getattr(run, "protocol", "")
            order = protocol != "released", measure != "risk", getattr(run, "beta", 0) or 0
            groups[*order, measure, record.provenance["processor"]].append(run)
    return [groups[each] for each in sorted(groups)]


def replace_whole(groups: Iterable[list[Run]], new: Store, published: Store) -> int:
    whole = {}
    for group in groups:
        records = {run: new.read(run) for run in group}
        if all(record and record.provenance.get("exact") for record in records.values()):
            whole |= records
    published.replace(whole)
    return len(whole)


def main(*arguments: str) -> None:
    from pacgibbs.engine.exactness import obstacle

    if why := obstacle():
        sys.exit(f"Error: this machine's records would not be exact, since {why}.")
    study, notebooks = figures.parse(arguments)
    groups = inexact_groups(figures.every_run(study, notebooks), study.store)
    new, left = Store(ROOT / "build" / "recomputed"), sum(map(len, groups))
    deadline = time.monotonic() + seconds(study.budget)
    for group in groups:
        campaign.compute(
            group, new, device="cpu", jobs=study.jobs, seconds=deadline - time.monotonic()
        )
        left -= replace_whole([group], new, study.store)
    print(f"{left:,} chains are left to replace. `make publish` brings the figures up to date.")


if __name__ == "__main__":
    main(*sys.argv[1:])
