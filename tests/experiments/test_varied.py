"""Figures with other settings, and the files and folders around them."""

import shutil
from contextlib import nullcontext
from dataclasses import replace

import pandas as pd
import pytest
import torch

from pacgibbs.campaign.store import Record
from pacgibbs.experiments import grids, plots, tables
from pacgibbs.experiments.gallery import present
from pacgibbs.experiments.profiles import SMOKE
from pacgibbs.experiments.study import Study
from tests.conftest import TINY, compute_here
from tools import figures, notebooks
from tools.notebooks import ROOT, Notebook

COMMITTED = ROOT / "paper_figures"
FIGURE_2 = Notebook(ROOT / "notebooks" / "04_section_4_2_empirical_risk.ipynb")


def draw(study, runs=None):
    figure, _ = plots.panels()
    present(
        study, 2, "title", "notebook", figure, pd.DataFrame({"x": [1]}), runs=runs, footnote="-"
    )
    plots.close(figure)
    return figure


def test_every_variation_reaches_the_runs_the_csv_and_the_gallery(tmp_path, drawing_here):
    given = ["profile=smoke", "figure=2", "device=cpu", "jobs=1", f"records={tmp_path}"]
    figures.main("figures", *given, "delta=0.01", "alpha_indices=2.6,3", "epochs=1", "repeats=2")
    values = pd.read_csv(tmp_path / "figure_02.csv")
    assert set(values.alpha_index) == {2.6, 3} and set(values.delta) == {0.01}
    assert (
        values.runs.max() == 2
        and "DELTA=0.01 ALPHA_INDICES=2.6,3" in (tmp_path / "README.md").read_text()
    )
    study = Study("smoke", records=tmp_path, epochs=1, repeats=2)
    rows = tables.corollary_4(study.table(grids.chains(study.scale, "released", [3])), 0.01)
    drawn = values.query("bound == 'corollary4' and alpha_index == 3").bound_mean
    assert drawn.mean() == pytest.approx(rows.bound.mean(), abs=1e-6)


@pytest.mark.parametrize(
    ("sizes", "stated"), [([1000, 1000, None], "1,000"), ([300, 1000, None], "up to 1,000")]
)
def test_the_coverage_credits_no_predictor_with_a_larger_zoo_than_it_had(tmp_path, sizes, stated):
    runs = pd.DataFrame({"status": ["done"] * 3 + ["missing"], "zoo_size": [*sizes, 5000]})
    draw(Study(output=tmp_path), runs)
    assert f"learned from {stated} trainings" in (tmp_path / "README.md").read_text()


def test_a_figure_states_the_delta_of_the_bounds_that_it_draws(tmp_path):
    Study(records=tmp_path).store.publish([])
    study, (figure, _) = Study(records=tmp_path, output=tmp_path, delta=0.05), plots.panels()
    rows = pd.DataFrame({"x": [1, 2], "bound": 0.5, "test_error": 0.1, "delta": 0.01})
    present(study, 2, "title", "notebook", figure, tables.summarise(rows, ["x"]), footnote="Note.")
    assert figure.get_supxlabel() == "δ = 0.01. Note.\nThe published marks are for δ = 0.05."
    plots.close(figure)
    with pytest.raises(ValueError, match="several δ"):
        tables.summarise(rows.assign(delta=[0.01, 0.05]), ["x"])


def test_every_committed_csv_states_its_delta():
    found = {path.stem: set(pd.read_csv(path).delta) for path in COMMITTED.glob("*.csv")}
    assert found.pop("pick_to_learn") == {0.005}  # as for the published figure beside it
    assert all(each == {0.1 if "small" in name else 0.05} for name, each in found.items())


@pytest.mark.parametrize(
    ("changes", "place"),
    [
        ({}, "."),
        ({"delta": 0.01}, "varied"),
        ({"repeats": 2}, "varied"),
        ({"records": "elsewhere"}, "varied"),
        ({"profile": "smoke"}, "smoke"),
    ],
)
def test_only_the_usual_run_replaces_a_published_figure(tmp_path, monkeypatch, changes, place):
    monkeypatch.chdir(tmp_path)
    ((folder := tmp_path / "paper_figures") / "records").mkdir(parents=True)
    (folder / "records" / "chain.jsonl").touch()
    study = replace(Study(output=folder, delta=0.05), **changes)
    figure = draw(study, pd.DataFrame({"status": ["done"]}))
    assert list(folder.rglob("*.csv")) == [folder / place / "figure_02.csv"]
    assert f"δ = {study.delta}" in figure.get_supxlabel()


def test_a_users_readme_is_left_alone(tmp_path):
    (tmp_path / "README.md").write_bytes(own := b"# Figures\n\nMy notes, \xe9")
    for _ in range(2):
        draw(Study(output=tmp_path))
    assert (tmp_path / "README.md").read_bytes() == own
    assert (tmp_path / "GALLERY.md").read_text().count("## Figure 2") == 1


def test_a_copy_of_a_notebook_does_not_take_over_its_figure(tmp_path, monkeypatch):
    monkeypatch.setattr(notebooks, "ROOT", tmp_path)
    (tmp_path / "notebooks").mkdir()
    for name in ("00_mine", FIGURE_2.path.stem, f"{FIGURE_2.path.stem}-Copy1"):
        shutil.copy(FIGURE_2.path, tmp_path / "notebooks" / f"{name}.ipynb")
    assert [each.path.name for each in notebooks.all_notebooks()] == [FIGURE_2.path.name]


def test_a_study_with_no_records_in_reach_says_so(store):
    study = Study("smoke", records=store.folder)
    first, second = grids.chains(study.scale, "released", [4])
    with pytest.raises(ValueError, match=r"no records in .* compute=True"):
        study.table([first])
    compute_here([first], store)
    with pytest.warns(UserWarning, match="none of these 1 runs"):
        study.table([second])
    with pytest.warns(UserWarning, match="REPEATS"):
        replace(study, seeds=6).run([first])


@pytest.mark.slow
def test_with_no_time_to_compute_every_figure_is_drawn_as_missing(tmp_path, drawing_here):
    figures.main("figures", "profile=smoke", "budget=0s", f"records={tmp_path}")
    assert len(list(tmp_path.glob("*.csv"))) == 26 and Study(records=tmp_path).store.is_empty()
    assert "runs missing" in (tmp_path / "README.md").read_text()


def test_a_spent_budget_is_said_and_the_runs_left_are_those_of_status(
    capsys, monkeypatch, tmp_path
):
    monkeypatch.setattr(figures, "drawing", lambda _: nullcontext(lambda *_: None))
    for command in ("figures", "status"):
        figures.main(command, "profile=paper", "figure=5", "budget=0s", f"records={tmp_path}")
    said, _, counted = capsys.readouterr().out.partition("Profile paper")
    left = counted.partition("each run once")[2].split()[1]
    assert left == "4500"  # Figures 5 and 6 share a notebook
    assert f"{left} are left" in said and "only redraws" in said


def test_status_counts_the_time_to_recompute_lost_weights(capsys, monkeypatch, tmp_path):
    study, scale = Study(records=tmp_path), replace(SMOKE, data=(TINY,))
    done, left = grids.variants(scale, "released", "dist_l2")
    for run in (done.sgd, done):  # at an hour for each unit of cost
        study.store.write(run, Record({}, {"seconds": 3600 * run.cost}))
    runs = [done.sgd, done, left]
    monkeypatch.setattr(figures, "grids_of", lambda *_: {"Done": runs[:2], "Left": runs})

    def hours_and_notice():
        figures.status(study, [])
        said = capsys.readouterr().out
        hours = [float(line.split()[-1]) for line in said.splitlines()[2:5]]
        return hours, "1 finished runs to repeat" in said

    both = left.cost + done.sgd.cost
    assert hours_and_notice() == (pytest.approx([0, both, both], abs=0.01), True)
    study.store.write_weights(done.sgd, {"weights": torch.zeros(1).numpy()})
    assert hours_and_notice() == (pytest.approx([0, left.cost, left.cost], abs=0.01), False)


def test_papermills_values_are_understood_or_refused():
    assert Study(output=2026, records=2026).store.folder.name == Study(output=2026).output == "2026"
    assert [Study(alpha_indices=a).alpha_indices for a in (4, "[4, 0.5]")] == [(4,), (0.5, 4)]
    for name, value in [
        ("output", 1.5),
        ("delta", "small"),
        ("alpha_indices", "a"),
        ("epochs", -1),
    ]:
        with pytest.raises(ValueError, match=name):
            Study(**{name: value})


def test_a_chain_is_replayed_to_its_network(store, task):
    study = Study("smoke", records=store.folder, device="cpu", jobs=1)
    run = grids.variants(replace(study.scale, data=(TINY,)), "released", "dist_l2")[0]
    compute_here([run], store)
    network, measured = study.replay(run), store.read(run).measurements
    weights = torch.nn.utils.parameters_to_vector(network.parameters()).double()
    assert (weights @ weights).item() == pytest.approx(measured["par_norm"], rel=1e-9)


def test_a_gpus_records_do_not_set_the_pace_of_a_core():
    runs = grids.chains(SMOKE, "released", (2, 3, 4))
    seconds = {"NVIDIA H100 80GB HBM3": 0.001, "AMD EPYC, AVX2": 30}
    records = {
        run.key: Record({}, {"processor": name, "seconds": seconds[name]})
        for run, name in zip(runs, 5 * [*seconds][:1] + [*seconds][1:], strict=True)
    }
    assert figures.core_paces(runs, records) == {"chain": 30 / runs[-1].cost}
