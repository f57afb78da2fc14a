"""The library's shape, as docs/architecture.md gives it."""

import ast
import graphlib
import re
import subprocess
import sys
import tomllib

import pytest
import torch
from packaging.requirements import Requirement

from pacgibbs import gibbs_bound, sampler
from pacgibbs.engine.chains import Row, run_epoch
from pacgibbs.engine.objective import Setting, nu_of, objective_of
from pacgibbs.protocols import RELEASED
from pacgibbs.support.randomness import stream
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
    """Inside functions too, but not what only a type checker reads."""
    tree = ast.parse(path.read_text("utf-8"))
    tree.body = [each for each in tree.body if not ast.unparse(each).startswith("if TYPE_CHECKING")]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            assert not [each for each in node.names if each.name.startswith("pacgibbs")]
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("pacgibbs"):
            for alias in node.names:
                whole = f"{node.module}.{alias.name}".removeprefix("pacgibbs.")
                yield whole if whole in FILES else whole.rpartition(".")[0]


METHOD = rows_of(LAYOUT.partition("### Around it")[0])
IMPORTS = {name: set(imported_by(path)) - {name} for name, path in FILES.items()}


def test_imports_run_down_the_table_in_the_docs():
    *above, support = rows_of(LAYOUT.partition("### Around it")[2].partition("\n## ")[0])
    depth = {
        name: place for place, row in enumerate([*above, *METHOD[::-1], support]) for name in row
    }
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


ALONE = """
import importlib, sys
for name in sys.argv[2:]:
    importlib.import_module("pacgibbs." + name)

import torch
from pacgibbs import gibbs_bound, network, sgld

x, y, batches, noises, start, reference, h_prime = torch.load(sys.argv[1])


def nu(weights, batch):
    risk = network.bounded_cross_entropy(network.logits(weights, x[batch]), y[batch]).mean()
    return 0.99 * risk + 0.01 * (weights - reference).norm()


end = sgld(nu, start, batches, alpha=200, step_size=0.05, generator=iter(noises))
c = 200 * (nu(h_prime, slice(None)) - nu(end, slice(None))).item()
error = (network.logits(end, x).argmax(1) != y).double().mean().item()
torch.save((end, float(gibbs_bound(error, c, len(y), 0.05))), sys.argv[1])
print(*{name.split(".")[1] for name in sys.modules if name.startswith("pacgibbs.")})
"""


def test_the_method_alone_gives_the_engines_chain_and_bound(task, tmp_path, monkeypatch):
    every, nu = task.train.every, nu_of("dist_l2", 0.99, RELEASED)
    setting = Setting(
        task, RELEASED, every, every[:0], lambda role: task.model.initial(stream(role))
    )
    chain, batches, noises = setting.chain("posterior", 200, "seed"), [], []
    objective, step = objective_of(nu, [setting], [chain]), sampler.langevin_step

    def watched_objective(weights, batch):
        batches.append(batch.examples[0].clone())
        return objective(weights, batch)

    def watched_step(*given):
        noises.append(given[4][0].clone())
        return step(*given)

    monkeypatch.setattr(sampler, "langevin_step", watched_step)
    ((end, _),) = run_epoch(watched_objective, [chain], [Row(0, chain.start, 0.05, "epoch")])
    h_prime, reference = (task.model.initial(stream(role)) for role in ("other", "reference"))
    c = 200 * (setting.value(nu, h_prime, every) - setting.value(nu, end, every))
    bound = gibbs_bound(task.scores(end, task.train).error.mean().item(), c, len(every), 0.05)

    given = task.train.inputs, task.train.labels, batches, noises, chain.start, reference, h_prime
    torch.save(given, path := tmp_path / "chain.pt")
    names = [name for row in METHOD for name in row]
    loaded = subprocess.check_output([sys.executable, "-c", ALONE, path, *names], text=True)
    assert set(loaded.split()) == {*names, "support"} and len(batches) > 2
    own_end, own_bound = torch.load(path)
    assert torch.allclose(own_end, end, atol=1e-5) and own_bound == pytest.approx(bound, abs=1e-5)


def test_the_loose_files_are_the_method_and_know_of_no_device():
    loose = {path.stem for path in LIBRARY.glob("*.py")} - {"__init__", "checkpoints"}
    assert loose == {name for row in METHOD for name in row}
    assert not [
        name for name in loose if re.search("cuda|checkpoint", FILES[name].read_text("utf-8"))
    ]


def test_the_locks_pin_every_package_as_pyproject_asks_and_name_no_address():
    locks = {path.stem: path.read_text().splitlines() for path in ROOT.glob("locks/*.txt")}
    assert all(
        re.fullmatch(r"[\w.-]+==[\w.]+( ; [^/]+)?", line) for own in locks.values() for line in own
    )
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for name, lines in locks.items():
        locked = {each.name: str(each.specifier)[2:] for each in map(Requirement, lines)}
        for wanted in map(
            Requirement, project["dependencies"] + project["optional-dependencies"][name]
        ):
            assert locked[wanted.name] in wanted.specifier, "run `make lock`"


def test_a_hold_out_loads_no_engine():
    program = (
        "import sys, numpy, pacgibbs; x = numpy.arange(50.0); "
        "assert pacgibbs.certify_holdout(lambda x: x > 9, (x, x > 9)).rigorous; print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "pacgibbs.intake" in loaded and not re.search(r"pacgibbs\.(engine|annealing)", loaded)


def test_the_engine_imports_neither_paper():
    pytest.importorskip("distributed")
    program = (
        "import sys; from pacgibbs.campaign import cluster, executors, worker; "
        "print(*(m.removeprefix('pacgibbs.') for m in sys.modules if m.startswith('pacgibbs.')))"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    loaded = {name for name in loaded if not name.startswith(("campaign", "support"))}
    bounds = {"bounds", "small_data", "small_data.generic", "small_data.holdout_bounds"}
    digest = {"intake", "intake.digest", "intake.usercode"}  # of the code behind a checkpoint
    assert loaded <= {"checkpoints", "engine", "engine.devices", *bounds, *digest}
