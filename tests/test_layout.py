"""The library's shape, as docs/architecture.md gives it."""

import ast
import graphlib
import re
import subprocess
import sys

from tools.notebooks import ROOT

LIBRARY = ROOT / "lib" / "pacgibbs"
LAYOUT = (ROOT / "docs" / "architecture.md").read_text("utf-8").partition("## Layout")[2]
FILES = {
    ".".join(path.relative_to(LIBRARY).with_suffix("").parts).removesuffix(".__init__"): path
    for path in LIBRARY.rglob("*.py")
    if path != LIBRARY / "__init__.py"
}


def rows_of(text):
    return [re.findall(r"`([\w.]+)`", row) for row in re.findall(r"^\| (`.*?) \|", text, re.M)]


def imported_by(path):
    """Inside functions, and for type checkers, too."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            assert not [each for each in node.names if each.name.startswith("pacgibbs")]
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("pacgibbs"):
            for alias in node.names:
                whole = f"{node.module}.{alias.name}".removeprefix("pacgibbs.")
                yield whole if whole in FILES else whole.rpartition(".")[0]


IMPORTS = {name: set(imported_by(path)) - {name} for name, path in FILES.items()}


def test_imports_run_down_the_table_in_the_docs():
    depth = {name: place for place, row in enumerate(rows_of(LAYOUT)) for name in row}
    assert depth.keys() == {name.partition(".")[0] for name in FILES}
    upward = [
        (name, other)
        for name, others in IMPORTS.items()
        for other in others
        if depth[other.partition(".")[0]] < depth[name.partition(".")[0]]
    ]
    assert not upward


def test_no_files_import_each_other_in_a_circle():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(FILES)


SAMPLING = """
import importlib, sys
for name in sys.argv[1:]:
    importlib.import_module("pacgibbs." + name)

from pacgibbs.engine.backends import choose_backend
from pacgibbs.data import Data
from pacgibbs.engine.objective import Setting, nu_of, objective_of
from pacgibbs.protocols import PROTOCOLS
from pacgibbs.support.randomness import stream
from pacgibbs.engine.chains import sample
from pacgibbs.engine.task import load_task

task, rules = load_task(Data("mnist", "sample", 640), choose_backend("cpu")), PROTOCOLS["released"]
every, nu = task.train.every, nu_of("dist_l2", 0.99, rules)
setting = Setting(task, rules, every, every[:0], lambda role: task.model.initial(stream(role)))
chain = setting.chain("posterior", 1e5, "seed")
(draw,) = sample(objective_of(nu, [setting], [chain]), [chain], rules.schedule, 3)
assert setting.value(nu, draw.weights, every) < setting.value(nu, chain.start, every)
print(*{name.split(".")[1] for name in sys.modules if name.startswith("pacgibbs.")})
"""


def test_the_core_samples_without_loading_anything_above_it():
    core = {name for row in rows_of(LAYOUT.partition("The core is the rest")[2]) for name in row}
    modules = [name for name in FILES if name.partition(".")[0] in core]
    loaded = subprocess.check_output([sys.executable, "-c", SAMPLING, *modules], text=True)
    assert set(loaded.split()) == core and "intake" not in core
