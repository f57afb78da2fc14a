"""A progress bar that appears only if the work takes a while, and a word before long work."""

import sys
import time
from collections.abc import Callable
from typing import Any

from tqdm import tqdm

_PATIENCE_SECONDS = 2
LONG_SECONDS = 600


def bar(label: str, total: int | None, shown: bool, unit: str = "step") -> Any:
    hidden = {} if shown else {"disable": True}  # left unset, so that TQDM_DISABLE works too
    return tqdm(desc=label, total=total, unit=unit, delay=_PATIENCE_SECONDS, leave=False, **hidden)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:,.0f} hours"


class Forecast:
    """Times the first of `steps` steps, and says so once if all will take over ten minutes."""

    def __init__(self, steps: float, remedy: str, shown: bool) -> None:
        self.steps, self.remedy, self._waiting = steps, remedy, shown
        self._began, self._done = 0.0, -1

    def tick(self) -> None:
        if not self._waiting:
            return
        self._done += 1
        self._began = self._began or time.monotonic()  # the first step may set much up
        if self._done >= 3 and (spent := time.monotonic() - self._began) > _PATIENCE_SECONDS:
            self._waiting, total = False, spent * self.steps / self._done
            if total > LONG_SECONDS:
                tqdm.write(f"This will take about {duration(total)}. {self.remedy}", sys.stderr)


def ticking(shown: Any, forecast: Forecast) -> Callable[[], None]:
    """A function that counts one step on both."""

    def tick() -> None:
        shown.update()
        forecast.tick()

    return tick
