"""A reader's own measures, on their way into one of the paper's figures."""

import dis
import importlib.util
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

import cloudpickle

from pacgibbs.campaign.run import Outcome
from pacgibbs.engine.traits import BUILT_IN, by_name
from pacgibbs.intake.digest import CustomMeasure, digest
from pacgibbs.intake.usercode import global_names, nested_code

if TYPE_CHECKING:  # planning must not wait for torch
    from pacgibbs.engine.signature import Signature

Compared = dict[str, "str | OwnMeasure"]  # by the name that a table of runs gives each
_imported: dict[str, ModuleType] = {}  # from readers' folders


@dataclass(frozen=True)
class OwnMeasure(CustomMeasure):
    """A record of it counts only if it has this measure's signature, as in a sweep."""

    @classmethod
    def of(cls, name: str, function: Any) -> "OwnMeasure":
        return cls(name, digest(function, thorough=False), function)

    @cached_property
    def signature(self) -> "Signature":
        return self.signed_here()

    def signed_here(self) -> "Signature":
        """From the paper's network on a few made-up images. A bad measure is refused."""
        import torch

        from pacgibbs.engine.backends.grouped import Grouped
        from pacgibbs.engine.model.paper import PaperModel
        from pacgibbs.engine.objective import nu_of
        from pacgibbs.engine.signature import signature_of
        from pacgibbs.engine.task import Split, Task
        from pacgibbs.protocols import RELEASED
        from pacgibbs.support.randomness import stream

        examples = Split(torch.randn(10, 28, 28, generator=stream("images")), torch.arange(10))
        task = Task(PaperModel(Grouped(torch.device("cpu"))), examples, examples)
        start, reference = (task.model.initial(stream(role)) for role in ("start", "reference"))
        try:
            task.whole(self.function, start, reference, examples.every, RELEASED)
            return signature_of(task, nu_of(self.function, None, RELEASED))
        except Exception as error:  # the user's code may raise anything
            reason = f"{type(error).__name__}: {error}"
            raise ValueError(f"the measure {self.name} fails: {reason}") from error

    def signed(self, outcomes: Sequence[Outcome]) -> list[Outcome]:
        """On a worker, which may have imported other code than the caller did."""
        signature = {"signature": self.signed_here()}
        if "signature" in vars(self) and self.rejects(signature, published=False):
            raise ValueError(
                f"a worker's measure {self.name} computes something else than yours. It imports "
                "your modules afresh, so set their variables in the files themselves."
            )
        return [replace(each, measurements=each.measurements | signature) for each in outcomes]

    def rejects(self, measurements: Mapping[str, Any], published: bool) -> bool:
        """A record with no signature counts only if it is published, or its key tells all."""
        if "signature" not in measurements:
            return not (published or _is_self_contained(self.function))
        from pacgibbs.engine.signature import matches

        return not matches(measurements["signature"], self.signature)


def _is_self_contained(function: Any) -> bool:
    """Whether it reads nothing but its argument and torch, so that any edit shows in its source."""
    if not isinstance(function, FunctionType) or function.__closure__ or function.__defaults__:
        return False
    steps = (step for code in nested_code(function.__code__) for step in dis.get_instructions(code))
    reaches_out = any(step.opname == "IMPORT_NAME" or step.argval == "load" for step in steps)
    return global_names(function.__code__) <= {"torch"} and not reaches_out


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
    try:
        namespace = vars(_import(path.resolve()))
    except Exception as error:  # the user's code may raise anything
        raise ValueError(f"{path} raised {type(error).__name__}: {error}") from error
    if not callable(namespace.get(name)):
        own = [key for key, each in namespace.items() if callable(each)]
        raise ValueError(f"{path} has no measure {name!r}. It has {', '.join(own) or 'none'}.")
    return namespace[name]


def _import(path: Path) -> ModuleType:
    """As `import` would from the folder above its package. It and its neighbours are read anew."""
    root = next(each for each in path.parents if not (each / "__init__.py").exists())
    for name, module in list(_imported.items()):
        if Path(str(module.__file__)).is_relative_to(root):
            del _imported[name]
            sys.modules.pop(name, None)
    name = ".".join(path.relative_to(root).with_suffix("").parts)
    if name in sys.modules or name in sys.stdlib_module_names:  # it must not replace that one
        name += "_measures"
    spec = importlib.util.spec_from_file_location(name, path)
    if not (spec and spec.loader):
        raise ImportError("it is not a .py file")
    before, writes, sys.dont_write_bytecode = set(sys.modules), sys.dont_write_bytecode, True
    sys.path.insert(0, str(root))
    try:
        importlib.invalidate_caches()
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    finally:
        sys.dont_write_bytecode = writes  # cached bytecode misses an edit within the same second
        with suppress(ValueError):
            sys.path.remove(str(root))
        if str(root) not in sys.path:  # for the imports inside its functions
            sys.path.append(str(root))
        for new in sys.modules.keys() - before:
            file = Path(getattr(sys.modules[new], "__file__", None) or "/")
            if file.is_relative_to(root) and file.relative_to(root).parts[0].removesuffix(
                ".py"
            ) in (new.partition(".")[0], path.stem):
                _imported[new] = sys.modules[new]
                cloudpickle.register_pickle_by_value(sys.modules[new])  # a worker may lack the file
    return module


def compared(measures: Mapping[str, Any], others: tuple[str, ...] = ()) -> Compared:
    """From a notebook's dict. A function goes by its key there, and a built-in by its own name."""
    found: Compared = {}
    taken = {each.replace("_", "") for each in (*BUILT_IN, *others, "neural")}
    for label, measure in measures.items():
        if callable(measure := by_name(measure)):
            if re.sub(r"[\W_]", "", label).lower() in taken or label.endswith(("_d", "_median")):
                raise ValueError(f"the figures use the name {label!r} themselves. Choose another.")
            found[label] = own = OwnMeasure.of(label, measure)
            assert own.signature  # before any chain starts
        elif measure in (*BUILT_IN, *others):
            found[measure] = measure
        else:
            known = ", ".join((*BUILT_IN, *others))
            raise ValueError(f"{label} must be a function, or one of {known}, not {measure!r}")
    return found
