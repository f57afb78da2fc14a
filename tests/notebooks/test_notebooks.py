"""The notebooks' structure, and the committed figures against the records."""

import ast
import json
import linecache
import re
import subprocess
import sys
import warnings
from dataclasses import replace
from functools import partial

import nbformat
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LinearRegression

import pacgibbs
from pacgibbs import PaperNetwork, binomial_tail_bound, gibbs_bound, kl_inverse
from pacgibbs.campaign.planning import with_needs
from pacgibbs.data import DATASETS
from pacgibbs.engine.traits import BUILT_IN, NORMS
from pacgibbs.engine.zoo import start_and_order
from pacgibbs.experiments import small_data_runs, tables
from pacgibbs.experiments.gallery import Claim
from pacgibbs.experiments.parameters import assigned_names
from pacgibbs.experiments.study import PARAMETERS, Study, stem
from pacgibbs.experiments.tables import published
from tests.conftest import compute_here, execute_here
from tools import figures, quotes
from tools.notebooks import ROOT, Notebook, NotebookError, all_notebooks, drawing

NOTEBOOKS = all_notebooks()
COMMITTED = ROOT / "paper_figures"
every_notebook = pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda each: each.path.stem)


def cells(notebook, kind):
    every = nbformat.read(notebook.path, as_version=4).cells
    return [cell for cell in every if cell.cell_type == kind]


@every_notebook
def test_parameters_are_literals_that_are_checked_and_used(notebook):
    setup, *others = cells(notebook, "code")
    first, second, *rest = others[bool(notebook.source("choices")) :]
    assert setup.source == NOTEBOOKS[0].source("setup") != ""
    assert first.source == notebook.source("parameters") and re.search(
        r"(check_parameters|Study\.of)\(globals\(\)", second.source
    )
    defaults = notebook.defaults
    assert set(assigned_names(first.source)) == set(defaults)
    visible = notebook.source("choices") or first.source
    assert len([ast.literal_eval(node.value) for node in ast.parse(visible).body]) <= 6
    code = ast.parse("\n".join(cell.source for cell in (second, *rest)))
    used = {node.id for node in ast.walk(code) if isinstance(node, ast.Name)}
    assert set(defaults) <= used | set(PARAMETERS if "Study.of" in second.source else ())
    usual = Study("reduced" if "small_data" in notebook.path.name else "paper")
    own = Study(**{name: defaults[name] for name in PARAMETERS if name in defaults})
    assert replace(own, delta=None, profile=defaults.get("profile", usual.profile)) == usual


@every_notebook
def test_outputs_are_committed_and_clean(notebook):
    code = cells(notebook, "code")
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    assert not [out for cell in code for out in cell.outputs if out.get("name") == "stderr"]
    assert notebook.content["metadata"]["kernelspec"]["name"] == "python3"
    assert str(ROOT) not in json.dumps(notebook.content)


def test_links_lead_somewhere():
    pages = {
        path: path.read_text()
        for path in [
            ROOT / "README.md",
            ROOT / "CHANGELOG.md",
            COMMITTED / "README.md",
            *ROOT.glob("docs/*.md"),
        ]
    }
    pages |= {n.path: "\n".join(c.source for c in cells(n, "markdown")) for n in NOTEBOOKS}
    links = [
        (path, link)
        for path, text in pages.items()
        for link in re.findall(r"\]\(([\w./-]+\.\w+)[)#]", text)
    ]
    assert len(links) > 50 and not [
        (path.name, link) for path, link in links if not (path.parent / link).exists()
    ]


def test_the_paper_profile_is_the_papers_whole_grid():
    def count(number, kind="chain"):
        runs = with_needs(figures.plan(Study(), [drawing(number)]))
        return [run for run in runs if run.kind == kind and run.protocol == "released"]

    assert sorted(
        f for notebook in NOTEBOOKS for f in notebook.figures if isinstance(f, int)
    ) == list(range(1, 12))
    assert sum(run.chain_examples for run in count(2)) == 150 * 60000
    assert sum(run.chain_examples for run in count(5)) == 3000 * 60000
    assert set(count(3)) < set(count(5))
    assert sum(not run.held_out for run in count(7, "zoo")) == 2 * 5000
    assert sum(run.predictor.zoo_size == 5000 for run in count(8)) == 360
    assert sum(not run.predictor and run.sgd.least_epochs == 2 for run in count(4)) == 2 * 5 * 12


def test_planning_loads_neither_torch_nor_jupyter():
    program = (
        "import sys; from tools import figures; "
        "assert figures.plan(figures.Study('smoke'), figures.all_notebooks()); "
        "print(sorted({'torch', 'nbformat'} & set(sys.modules)))"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "[]\n", done.stderr


def test_every_published_run_is_in_a_grid_and_has_a_record():
    store = Study(records=str(COMMITTED / "records")).store
    runs = figures.every_run(Study(), NOTEBOOKS)
    assert store.published() <= {run.key for run in runs if store.read(run)}
    assert sum(path.stat().st_size for path in store.folder.glob("*.jsonl")) < 30e6


def test_the_committed_figures_follow_from_the_records(tmp_path, monkeypatch, drawing_here):
    monkeypatch.setenv("PACGIBBS_DATA", str(tmp_path / "no data here"))
    misquoted, checked = [], []

    def execute(notebook, overrides, copy):
        def on_text(cell, namespace):
            if (quoted := cell["metadata"].get("quotes")) and usual:
                checked.extend(quoted)
                lacking = quotes.stale("".join(cell["source"]), quoted, namespace)
                misquoted.extend(f"{notebook.path.name}: {each}" for each in lacking)

        usual = all(overrides.get(n) == notebook.defaults.get(n) for n in ("profile", "protocol"))
        execute_here(notebook, overrides, on_text=on_text)

    monkeypatch.setattr(Notebook, "execute", execute)
    figures.redraw(
        Study(output=str(tmp_path)), [notebook for notebook in NOTEBOOKS if notebook.figures]
    )
    names = ["README.md", *(path.name for path in COMMITTED.glob("*.csv"))]
    assert len(names) > 11
    stale = [
        name for name in names if (tmp_path / name).read_text() != (COMMITTED / name).read_text()
    ]
    assert not stale, "run `make publish` if the records or a notebook changed on purpose"
    every = [
        q for n in NOTEBOOKS for c in cells(n, "markdown") for q in c.metadata.get("quotes", ())
    ]
    assert not misquoted and sorted(checked) == sorted(every) and len(every) > 100


def test_a_stale_number_is_noticed():
    text, names = "From 0.15 to 0.962, on −3 of 1,000.", {"low": 0.151, "high": 0.96}
    assert quotes.stale(text, ["low:.2f", "-3:d", "1000:,d"], names) == []
    for quoted in (["high:.2f"], ["3:d"], ["1:d"], ["1000:,d", "low:.2f"]):
        assert len(quotes.stale(text, quoted, names)) == 1


def test_the_readmes_numbers_are_those_of_the_figures():
    def certificates(network, method):
        where = f"m=60000, network={network!r}, method={method!r}"
        return [f"up(plotted('certificates', dataset={name!r}, {where})):.3f" for name in DATASETS]

    where = "learner=\"authors' CNN\", post_hoc='yes', N=30, quantity='bound'"
    quoted = [
        f"plotted('small_data_meta', 'mean', method={method!r}, {where}).min():.3f"
        for method in ("catoni", "binomial_tail")
    ]
    quoted += [
        f"plotted('small_data_exact', n=30, method={method!r}, proportion={share}):.3f"
        for method, share in (("catoni", 0.2), ("binomial_tail", 0.4))
    ]
    best = published("figure_02").groupby("dataset").bound_mean.min()
    quoted += [f"{best[name]}:.3f" for name in DATASETS]
    quoted += certificates("paper", "annealed") + certificates("prepared_scattering", "annealed")
    quoted += ["up(plotted('pick_to_learn', method='Pick-to-Learn')):.3f"]
    quoted += certificates("paper", "holdout")
    assert quotes.stale((ROOT / "README.md").read_text("utf-8"), quoted, {}) == []


@pytest.mark.slow
def test_another_delta_keeps_every_figure_and_needs_no_run(tmp_path, drawing_here):
    varied = [each for each in NOTEBOOKS if "delta" in each.parameters and each.figures]
    figures.redraw(Study(output=str(tmp_path), delta=0.01), varied)
    for name in (stem(figure) for each in varied for figure in each.figures):
        new, old = (pd.read_csv(folder / f"{name}.csv") for folder in (tmp_path, COMMITTED))
        assert set(new.delta) == {0.01} and new.notna().equals(old.notna()), name
        if "bound_mean" in new:
            rise = (new.bound_mean - old.bound_mean).dropna()
            assert rise.min() >= 0 and rise.max() > 0, name


@pytest.mark.parametrize("certifier", ["holdout", "stuck", "gibbs", "gaussian", "annealed"])
def test_a_certificates_record_gives_the_bound_at_another_delta(certifier):
    def bound(delta):
        own = {
            "holdout": binomial_tail_bound(30, 1000, delta),
            "stuck": gibbs_bound(0.03, 0, 1000, delta),
            "gibbs": gibbs_bound(0.03, 40, 1000, delta),
        }
        return own.get(certifier, kl_inverse(0.03, (40 + np.log(2 * 1000**0.5 / delta)) / 1000))

    record = {"certifier": certifier, "delta": 0.05, "bound": bound(0.05), "n": 1000}
    rows = pd.DataFrame(
        [record | {"empirical_risk": 0.03}, {"certifier": certifier, "delta": 0.05}]
    )
    for delta, alternatives in ((0.001, 1), (0.3, 1), (0.05, 29)):
        found = tables.certificates_at(rows, delta, alternatives)
        assert found.bound[0] == pytest.approx(bound(delta / alternatives), abs=1e-8)
        assert np.isnan(found.bound[1]) and set(found.delta) == {delta}


def test_the_ranked_measures_are_evaluates_on_the_zoos_own_snapshots(store, task):
    run = drawing("measure_ranks").grid({"profile": "smoke"})[0]
    compute_here([run], store)
    rows = pd.DataFrame(store.read(run).measurements)
    training = [each for each in run.needs if getattr(each, "held_out", False)][1]
    own, recorded = rows[rows.training == 1], store.read(training).measurements
    start, order = start_and_order(training.key, task)
    models, sample = [PaperNetwork(), PaperNetwork()], order[: int(own["size"].iloc[0])]
    final = torch.from_numpy(store.read_weights(training)["weights"][-1])
    for model, weights in zip(models, (final, start), strict=True):
        torch.nn.utils.vector_to_parameters(weights, model.parameters())
    data = (
        (task.train.inputs[sample], task.train.labels[sample]),
        (task.test.inputs, task.test.labels),
    )
    expected = pacgibbs.evaluate(models[0], *data, references=models[1]).iloc[0]
    assert expected.empirical_risk == pytest.approx(recorded["train_errors"][-1], abs=1e-6)
    assert dict(own.iloc[-1][list(BUILT_IN)]) == pytest.approx(
        dict(expected[list(BUILT_IN)]), rel=1e-3
    )
    gaps = np.abs(np.subtract(recorded["validation_errors"], recorded["train_errors"]))
    assert list(own.true_gap) == pytest.approx(gaps[1:], abs=1e-6)


def test_figure_2_reproduces_the_published_one():
    ours, theirs = pd.read_csv(COMMITTED / "figure_02.csv"), published("figure_02")
    assert list(ours) == [*theirs, "delta"] and (ours.runs == 5).all()
    both = ours.merge(theirs, on=["dataset", "bound", "alpha_index"]).query("alpha_index >= 3")
    assert len(both) == 16
    assert (
        (both.bound_mean_x - both.bound_mean_y).abs() <= (2 * both.bound_sd_y).clip(lower=0.03)
    ).all()


def test_figure_4s_d_norms_keep_the_published_test_risk():
    rows = pd.read_csv(COMMITTED / "figure_04.csv")
    rows = rows[rows.measure.isin([f"{name}_d" for name in NORMS])]
    worst = rows.groupby("dataset").test_risk_mean.max()
    assert list(rows.runs) == [5] * 10 and worst["mnist"] <= 0.04 and worst["fashion-mnist"] <= 0.18


@pytest.mark.parametrize("number", range(8, 12))
def test_the_neural_figures_have_every_predictor_and_seed_at_the_papers_zoo(number):
    assert list(pd.read_csv(COMMITTED / f"figure_{number:02}.csv").runs) == [5] * 18
    entry = (COMMITTED / "README.md").read_text().split(f"## Figure {number}:")[1].split("## ")[0]
    assert "learned from 5,000 trainings" in entry and "not tested at" not in entry


def test_the_small_data_bounds_reach_their_targets():
    ours, theirs = pd.read_csv(COMMITTED / "small_data_meta.csv"), published("small_data_meta")
    assert list(ours) == [*list(theirs)[1:-1], "delta"]
    main = ours.query("learner == 'CNN' and post_hoc == 'yes' and N == 30 and quantity == 'bound'")
    best = main.groupby("method")["mean"].agg(["min", "count"])
    assert best["min"].binomial_tail <= 0.22 and best["min"].catoni <= 0.245
    assert best["count"].binomial_tail == best["count"].catoni == 5

    done = ours.dropna(subset="mean").groupby(["learner", "N"]).method.agg(set)
    assert done["CNN", 30] == set(ours.method)
    assert done["CNN", 60] & done["MLP", 30] >= {"catoni", "binomial_tail", "chernoff"}


def test_the_authors_learner_joins_the_main_figure_once_it_has_records(
    tmp_path, monkeypatch, drawing_here
):
    first = [run for run in small_data_runs.SCALES["reduced"].meta_runs() if run.turn == 0]
    stand_ins = [next(run for run in first if run.objective == o) for o in ("catoni", "test_set")]
    monkeypatch.setattr(small_data_runs, "authors_learner", lambda: stand_ins)
    figures.main("authors_learner", f"output={tmp_path}")
    rows = pd.read_csv(tmp_path / "small_data_meta.csv").set_index("learner")
    assert (
        len(rows.loc["authors' CNN"].merge(rows.loc["CNN"])) == len(rows.loc["authors' CNN"]) == 12
    )


def test_the_first_paper_alone_needs_one_protocol_and_draws_its_eleven_figures(
    tmp_path, drawing_here
):
    figures.main("first_paper", "profile=smoke", "budget=0s", f"records={tmp_path}")
    assert {path.stem for path in tmp_path.glob("*.csv")} == {stem(n) for n in range(1, 12)}
    runs = figures.first_papers_runs(Study())
    assert {(getattr(run, "predictor", None) or run).protocol for run in runs} == {"released"}
    assert {run.zoo_size for run in runs if run.kind == "predictor"} == {5000}


def test_the_gaussian_certificates_reach_their_targets():
    rows = pd.read_csv(COMMITTED / "certificates.csv").query("m == 60000 and network == 'paper'")
    gaussian = rows.query("method == 'gaussian' and prior_ratio > 0 and runs == 3").set_index(
        "dataset"
    )
    assert gaussian.bound_mean["mnist"] <= 0.035 and gaussian.bound_mean["fashion-mnist"] <= 0.17


def test_the_learning_curves_errors_agree_with_the_predictors_record_and_scikit_learn(store):
    run = next(r for r in drawing("neural_curve").grid({"profile": "smoke"}) if r.kind == "rivals")
    predictor = replace(run.predictor, zoo_size=8)
    compute_here([run := replace(run, predictor=predictor)], store)
    found, own = (store.read(each).measurements for each in (run, predictor))
    assert len(found["neural"]) == predictor.held_out_size
    assert np.mean(found["neural"]) == pytest.approx(own["held_out_mae"], rel=1e-4)
    assert np.mean(found["constant"]) == pytest.approx(own["constant_mae"], abs=0.005)

    def examples(held_out):
        trainings = [store.read_weights(n) for n in predictor.needs if n.held_out == held_out]
        weights, gaps = (np.concatenate([t[name] for t in trainings]) for name in trainings[0])
        layers = np.split(weights.astype(float), [260, 2770, 5280], axis=1)
        statistics = np.mean, np.std, *(partial(np.quantile, q=q / 4) for q in range(5))
        return np.column_stack([f(w, axis=1) for w in layers for f in statistics]), gaps

    x, gaps = examples(True)
    expected = abs(
        LinearRegression(tol=0).fit(*examples(False)).predict(x).clip(0, 1) - gaps
    ).mean()
    assert np.mean(found["linear"]) == pytest.approx(expected, rel=0.01)


def test_papermill_overrides_make_a_notebook_compute(tmp_path):
    folders = {"records": str(tmp_path / "records"), "output": str(tmp_path)}
    settings = {
        "profile": "smoke",
        "protocol": "described",
        "compute": True,
        "device": "cpu",
        "jobs": 1,
    }
    drawing(2).execute(settings | folders, tmp_path / "copy.ipynb")
    assert (pd.read_csv(tmp_path / "figure_02_described.csv").runs == 1).all()
    assert (tmp_path / "figure_02_described.pdf").read_bytes().startswith(b"%PDF")


def test_a_notebook_refuses_an_unknown_parameter_from_bare_papermill(tmp_path, monkeypatch):
    monkeypatch.setattr("tools.notebooks.require_declared", lambda *_: None)
    given = {"profile": "smoke", "compute": True, "records": str(tmp_path / "records"), "epoch": 3}
    with pytest.raises(NotebookError, match="unknown parameter epoch"):
        drawing(2).execute(given, tmp_path / "copy.ipynb")
    assert not (tmp_path / "records").exists()


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("profile=huge", "profile must be one of"),
        ("colour=red", "unknown parameter colour"),
        ("figure=12", "figure must be"),
        ("jobs=many", "jobs must"),
    ],
)
def test_the_driver_refuses_bad_arguments_before_any_work(tmp_path, argument, message):
    with pytest.raises(SystemExit, match=message):
        figures.main("figures", argument, f"records={tmp_path}")
    assert not any(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore:.*is damaged")
def test_redrawing_refuses_a_store_that_has_lost_a_published_record(tmp_path):
    pack = (COMMITTED / "records" / "sgd.jsonl").read_text()
    (tmp_path / "sgd.jsonl").write_text(pack.replace('"trials": 1', '"trials": 2', 1))
    with pytest.raises(SystemExit, match=r"published records are missing or damaged.*\.json"):
        figures.main("redraw", f"records={tmp_path}")


@every_notebook
def test_each_notebook_ends_with_exercises_whose_folded_answers_check_something(notebook):
    answers = [
        cell for cell in cells(notebook, "code") if "answer" in cell.metadata.get("tags", ())
    ]
    assert 2 <= len(answers) <= 3 and answers[-1] == cells(notebook, "code")[-1]
    assert all("assert" in cell.source and cell.metadata.jupyter.source_hidden for cell in answers)
    assert {cell.source.partition("\n")[0] for cell in answers} == {"# The answer is folded here."}


def linked_cell(name, identifier):
    content = Notebook(ROOT / "notebooks" / name).content
    (cell,) = (each for each in content["cells"] if each["id"] == identifier)
    return "".join(cell["source"])


def test_the_index_leads_to_the_very_cell_of_every_numbered_statement():
    index = "\n".join(cell.source for cell in cells(NOTEBOOKS[0], "markdown"))
    kinds = "Theorem|Definition|Corollary|Lemma|Proposition"
    link = rf"\[({kinds}) (\d+)\]\((\w+\.ipynb)#cell-id=([\w-]+)\)"
    papers = index.partition("## Where each")[2].split("## And those of Foong")
    for text, numbers in zip(papers, (set(range(1, 24)), {3, 4}), strict=True):
        found = re.findall(link, text)
        for kind, number, *place in found:
            assert re.search(rf"{kind[:7]}\w* (\d+(,| and) )*{number}\b", linked_cell(*place))
        assert {int(number) for _, number, *_ in found} == numbers


def test_every_link_into_a_notebook_names_a_cell():
    """JupyterLab and the site spell a heading's anchor differently."""
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *(each.path for each in NOTEBOOKS)]
    links = [
        link for page in pages for link in re.findall(r"(\d\w+\.ipynb)#([\w=-]+)", page.read_text())
    ]
    assert len(links) > 40
    assert all(linked_cell(name, anchor.removeprefix("cell-id=")) for name, anchor in links)


def test_a_difference_gets_a_verdict_only_if_it_is_told_from_noise():
    noise = np.random.default_rng(0).normal(size=(400, 6))
    verdicts = [Claim.positive("", "", "", row).holds for row in noise]
    assert 0.92 < verdicts.count(None) / 400 < 0.98
    rows = [Claim.positive("", "", "", noise[0] + shift).row() for shift in (9, -9, 0)]
    assert [row.split(" | ")[-1] for row in rows] == [
        f"{verdict} |" for verdict in ("holds", "does not hold", "within noise")
    ]


def test_the_certificates_with_no_prior_data_reach_their_targets():
    rows = pd.read_csv(COMMITTED / "certificates.csv").query("prior_ratio == 0 and runs > 0")
    assert rows.rigorous.all() and (rows.test_risk_mean < rows.bound_mean).all()
    annealed = rows.query("network == 'paper' and method == 'annealed'").set_index("dataset")
    assert (annealed.runs == 5).all()
    assert annealed.bound_mean["mnist"] <= 0.069 and annealed.bound_mean["fashion-mnist"] <= 0.219
    linear = rows.query("network == 'scattering'").set_index("dataset")
    assert (linear.runs == 5).all()
    assert linear.bound_mean["mnist"] < 0.05 and linear.bound_mean["fashion-mnist"] < 0.20


@pytest.mark.parametrize(
    ("name", "axis"), [("alpha", "alpha_index"), ("measures", "strength"), ("sizes", "m")]
)
def test_the_annealed_figures_have_three_seeds_and_four_values(name, axis):
    rows = pd.read_csv(COMMITTED / f"annealed_{name}.csv")
    assert (rows.runs >= 3).all()
    assert (rows.groupby("dataset")[axis].nunique() >= 4).all()


def test_the_upright_digits_reach_their_target():
    rows = pd.read_csv(COMMITTED / "certificates.csv").query("network == 'prepared_scattering'")
    assert list(rows.runs) == [5, 5] and rows.rigorous.all() and (rows.prior_ratio == 0).all()
    assert rows.set_index("dataset").bound_mean["mnist"] <= 0.031


@pytest.mark.slow
@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda each: each.path.stem)
def test_a_figures_cell_draws_the_same_again_after_the_last_cell(notebook, monkeypatch):
    import matplotlib.pyplot as plt

    def pictures_of(source):
        *statements, last = ast.parse(source).body
        ends_in_value = isinstance(last, ast.Expr)
        exec(
            compile(ast.Module([*statements, *[last] * (not ends_in_value)], []), name, "exec"),
            names,
        )
        shown = (
            eval(compile(ast.Expression(last.value), name, "eval"), names)
            if ends_in_value
            else None
        )
        found = list(getattr(shown, "frames", {}).values())
        for figure in map(plt.figure, plt.get_fignums()):
            figure.canvas.draw()
            found.append(bytes(figure.canvas.buffer_rgba()))
        plt.close("all")
        return found and [*found, repr(shown)]

    monkeypatch.chdir(notebook.path.parent)
    monkeypatch.setattr(plt, "show", lambda: None)
    plt.close("all")
    names, drawn = {"__name__": "__main__"}, {}
    with plt.rc_context(), warnings.catch_warnings(action="ignore"):
        for number, cell in enumerate(cells(notebook, "code")):
            name = f"<cell {number} of {notebook.path}>"
            linecache.cache[name] = (0, None, cell.source.splitlines(keepends=True), name)
            if pictures := pictures_of(cell.source):
                drawn[number] = cell.source, pictures
        changed = [n for n, (source, first) in drawn.items() if pictures_of(source) != first]
    assert not changed
