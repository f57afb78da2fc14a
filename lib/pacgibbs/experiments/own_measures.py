"""A reader's own measures, on their way into one of the paper's figures."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pacgibbs.engine.traits import BUILT_IN
from pacgibbs.intake.digest import CustomMeasure, digest

Compared = dict[str, str | CustomMeasure]  # by the name that a table of runs gives each


def listed(given: Any) -> tuple[str, ...]:
    """From a list, or the text "a, b" that make and papermill pass."""
    entries = re.split(r"\s*,\s*", given.strip()) if isinstance(given, str) else given or ()
    return tuple(dict.fromkeys(str(each) for each in entries if each))


def named_by(entries: tuple[str, ...]) -> dict[str, Any]:
    """Each entry is a built-in measure's name, or FILE.py:FUNCTION."""
    found: dict[str, Any] = {}
    for entry in entries:
        file, colon, name = entry.rpartition(":")
        if not colon and name not in BUILT_IN:
            raise ValueError(
                f"a measure must be FILE.py:FUNCTION, or one of {', '.join(BUILT_IN)}, "
                f"not {entry!r}"
            )
        if name in found:
            raise ValueError(f"two of the measures are called {name!r}")
        found[name] = _defined_in(Path(file).expanduser(), name) if colon else name
    return found


def _defined_in(path: Path, name: str) -> Any:
    if not path.is_file():
        raise ValueError(f"there is no file {path}, which should hold the measure {name}")
    # Under a name that cannot be imported, so that a worker is sent the function itself.
    namespace: dict[str, Any] = {"__name__": f"{path.stem} (measures)", "__file__": str(path)}
    try:
        exec(compile(path.read_bytes(), path, "exec"), namespace)
    except Exception as error:  # the user's code may raise anything
        raise ValueError(f"{path} raised {type(error).__name__}: {error}") from error
    if not callable(namespace.get(name)):
        own = [key for key, each in namespace.items() if callable(each)]
        raise ValueError(f"{path} has no measure {name!r}. It has {', '.join(own) or 'none'}.")
    return namespace[name]


def compared(measures: Mapping[str, Any], others: tuple[str, ...] = ()) -> Compared:
    """From a notebook's dict. A function goes by its key there, and a built-in by its own name."""
    found: Compared = {}
    for label, measure in measures.items():
        if callable(measure):
            if label in (*BUILT_IN, *others) or label.endswith(("_d", "_median")):
                raise ValueError(f"the figures use the name {label!r} themselves. Choose another.")
            require_usable(label, measure)
            found[label] = CustomMeasure(label, digest(measure, thorough=False), measure)
        elif measure in (*BUILT_IN, *others):
            found[measure] = measure
        else:
            known = ", ".join((*BUILT_IN, *others))
            raise ValueError(f"{label} must be a function, or one of {known}, not {measure!r}")
    return found


def require_usable(label: str, measure: Any) -> None:
    """Try it on the paper's network and a few made-up images, before any chain starts."""
    import torch

    from pacgibbs.engine.backends.grouped import Grouped
    from pacgibbs.engine.model.paper import PaperModel
    from pacgibbs.engine.one_at_a_time import one_at_a_time
    from pacgibbs.engine.task import Split, Task
    from pacgibbs.protocols import RELEASED
    from pacgibbs.support.randomness import stream

    examples = Split(torch.randn(10, 28, 28, generator=stream("images")), torch.arange(10))
    task = Task(PaperModel(Grouped(torch.device("cpu"))), examples, examples)
    start, reference = (task.model.initial(stream(role)) for role in ("start", "reference"))
    try:
        one_at_a_time(task, measure, start, reference, examples.every, RELEASED)
        task.whole(measure, start, reference, examples.every, RELEASED)
    except Exception as error:  # the user's code may raise anything
        raise ValueError(f"the measure {label} fails: {type(error).__name__}: {error}") from error
