"""A reader's own measure in the paper's figures, and one data set alone."""

import copy
import shutil
import subprocess
import sys

import cloudpickle
import pandas as pd
import pytest

from pacgibbs.experiments import grids, own_measures
from pacgibbs.experiments.profiles import SMOKE
from pacgibbs.experiments.study import stem
from tests.conftest import compute_here, execute_here
from tools import figures
from tools.notebooks import ROOT, Notebook, drawing

OWN = "def spread(h):\n    return h.risk() + 0.01 * h.weights.abs().mean()\n"


@pytest.mark.slow
@pytest.mark.parametrize("figure", [2, 3, 4, 5, "measure_ranks"])
def test_a_measure_added_to_a_notebooks_dict_is_in_its_figure(figure, tmp_path, workers_here):
    notebook = Notebook(drawing(figure).path)
    content = copy.deepcopy(notebook.content)
    (cell,) = (each for each in content["cells"] if "measures" in each["metadata"].get("tags", ()))
    cell["source"] = [line.replace('# "mine"', '"mine"') for line in cell["source"]]
    vars(notebook)["content"] = content
    folders = {"records": str(tmp_path / "records"), "output": str(tmp_path)}
    execute_here(notebook, {"profile": "smoke", "compute": True, "datasets": "mnist"} | folders)
    for name in notebook.figures:
        rows = pd.read_csv(tmp_path / f"{stem(name)}.csv")
        values = rows[rows.measure == "mine"].filter(regex="^(bound_mean|tau)$")
        assert set(rows.dataset) == {"mnist"} and values.notna().any(axis=None)


def test_a_measure_from_a_file_gets_a_panel_and_replaces_no_published_figure(
    tmp_path, drawing_here, capsys
):
    (tmp_path / "own.py").write_text(OWN)
    (tmp_path / "records").mkdir()
    shutil.copy(ROOT / "paper_figures" / "records" / "chain.jsonl", tmp_path / "records")
    given = f"measures={tmp_path}/own.py:spread", f"records={tmp_path}/records", "budget=0s"
    figures.main("figures", "figure=3", "datasets=mnist", *given)
    assert "175 runs are new" in capsys.readouterr().out
    assert not list(tmp_path.glob("records/*.csv"))
    rows = pd.read_csv(tmp_path / "records" / "varied" / "figure_03.csv")
    committed = pd.read_csv(ROOT / "paper_figures" / "figure_03.csv").query("dataset == 'mnist'")
    assert len(rows.merge(committed)) == len(committed) == 60 and len(rows) == 70
    assert "spread" in (tmp_path / "records" / "varied" / "figure_03.tex").read_text()


@pytest.mark.parametrize(
    ("measure", "message"),
    [
        ("sharpnes", "must be FILE.py:FUNCTION"),
        ("{}/absent.py:spread", "there is no file"),
        ("{}/own.py:spred", "has no measure 'spred'. It has spread"),
        ("{}/own.py:broken", "the measure broken fails: AttributeError"),
    ],
)
def test_a_wrong_measure_is_an_error_before_any_work(tmp_path, measure, message):
    (tmp_path / "own.py").write_text(f"{OWN}def broken(h):\n    return h.wieghts.sum()\n")
    given = f"measures={measure.format(tmp_path)}", f"records={tmp_path}/records"
    with pytest.raises(SystemExit, match=message):
        figures.main("figures", "figure=3", *given)
    assert not (tmp_path / "records").exists()


EDITS = {
    "a class constant": ("class Config:\n    strength = {}\n", "Config.strength"),
    "a neighbour": ("import helper\n", "helper.strength"),
    "a file": (
        "from pathlib import Path\n",
        "float(Path(__file__).with_name('number.txt').read_text())",
    ),
}


@pytest.mark.parametrize("edit", EDITS)
def test_the_chains_of_an_edited_measure_are_stale(edit, tmp_path, store):
    opening, strength = EDITS[edit]

    def run_with(number):
        source = (
            f"{opening.format(number)}def own(h):\n    return {strength} * h.weights.abs().sum()\n"
        )
        (tmp_path / "mine.py").write_text(source)
        (tmp_path / "helper.py").write_text(f"strength = {number}\n")
        (tmp_path / "number.txt").write_text(str(number))
        (own,) = own_measures.compared(own_measures.named_by((f"{tmp_path}/mine.py:own",))).values()
        return grids.chains(SMOKE, "released", (4,), measure=own)[0]

    compute_here([first := run_with(0.1)], store)
    before = store.read(first).measurements["uniform_nu"]
    assert store.read(run_with(0.1)) and not store.read(edited := run_with(0.3))
    assert edited.key == first.key and compute_here([edited], store).computed == 1
    assert store.read(edited).measurements["uniform_nu"] == pytest.approx(3 * before)
    assert len(list(store.folder.glob(".stale/*.json"))) == 1


def test_a_measure_in_a_package_is_imported_and_sent_whole(tmp_path):
    (package := tmp_path / "my_study").mkdir()
    (package / "__init__.py").touch()
    (package / "parts.py").write_text("def twice(x):\n    return 2 * x\n")
    (package / "random.py").write_text(
        "from __future__ import annotations\nfrom dataclasses import dataclass\n"
        "from .parts import twice\n@dataclass\nclass Settings:\n    scale: float = 3\n"
        "def own(h):\n    return twice(Settings().scale * h)\n"
    )
    sent = cloudpickle.dumps(own_measures.named_by((f"{package}/random.py:own",))["own"])
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer)(7))"
    assert subprocess.check_output([sys.executable, "-c", program], input=sent) == b"42\n"


@pytest.mark.parametrize("label", ["Gap", "ParNorm", "par_norm", "NEURAL", "Fisher-Rao"])
def test_a_function_cannot_take_a_built_in_panels_name(label):
    with pytest.raises(ValueError, match="use the name"):
        own_measures.compared({label: lambda h: h.risk()})
