"""A reader's own measure in the paper's figures, and one data set alone."""

import copy
import shutil

import pandas as pd
import pytest

from pacgibbs.experiments.study import stem
from tests.conftest import execute_here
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
    shutil.copytree(ROOT / "paper_figures" / "records" / "chain", tmp_path / "records" / "chain")
    shutil.copy(ROOT / "paper_figures" / "records" / "manifest.txt", tmp_path / "records")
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
