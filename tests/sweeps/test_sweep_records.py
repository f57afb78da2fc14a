"""A sweep's row belongs to the code that the call has now, and the sweep hides nothing."""

import io
import logging
import math
import shutil
import sys
import types
import warnings
from functools import partial

import matplotlib.pyplot as plt
import pandas as pd
import pytest
import torch
from torch import nn

from pacgibbs import CertificateWarning, certify_annealed, evaluate, sweep
from pacgibbs.support.randomness import stream
from tests import released
from tests.conftest import blobs
from tools.notebooks import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::pacgibbs.CertificateWarning")
DATA = blobs(150, 3)
METHODS = {"sgld": {"epochs": 3}, "annealed": {"method": "annealed", "steps": 40}}
both = pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)


def linear():
    return nn.Linear(4, 3)


@pytest.fixture
def run(tmp_path):
    usual = {"alphas": [500], "seeds": 1, "records": tmp_path / "store", "device": "cpu"}
    return partial(sweep, jobs=1, progress=False, **usual)


PROJECT = """
import os, pathlib, torch
from torch import nn
import outer.inner

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.squash = nn.Linear(4, 3), getattr(nn, outer.inner.SQUASH)()

    def reset_parameters(self):
        self.layer.weight.data *= float(os.environ.get("PACGIBBS_TEST_START", 1))

    def forward(self, x):
        from outer.inner import gain
        return gain() * self.squash(self.layer(x.clamp(max=outer.inner.CLIP)))

def measure(h):
    rate = float(pathlib.Path(outer.__path__[0], "rate.txt").read_text())
    return h.risk() + rate * h.weights.abs().pow(getattr(outer.inner, "POW" + "ER")).sum()
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A user's package, with changes to it that a reader of `Net` and `measure` would miss."""
    outer, inner = types.ModuleType("outer"), types.ModuleType("outer.inner")
    outer.inner, outer.__path__, outer.__version__ = inner, [str(tmp_path)], "1"  # as if installed
    vars(inner).update(SQUASH="Identity", POWER=2, CLIP=100, gain=lambda: 1)
    monkeypatch.setitem(sys.modules, "outer", outer)
    monkeypatch.setitem(sys.modules, "outer.inner", inner)
    (tmp_path / "rate.txt").write_text("0.001")
    exec(PROJECT, code := {"__name__": "__main__"})
    changes = {
        "a submodule's setting": lambda: setattr(inner, "SQUASH", "Tanh"),
        "an import in a function": lambda: setattr(inner, "gain", lambda: 2),
        "a name that is computed": lambda: setattr(inner, "POWER", 1.5),
        "a file": lambda: (tmp_path / "rate.txt").write_text("0.01"),
        "the environment": lambda: monkeypatch.setenv("PACGIBBS_TEST_START", "0.5"),
        "a library's function": lambda: monkeypatch.setattr(
            nn.Tanh, "forward", lambda _, x: x.sin()
        ),
    }
    return code["Net"], code["measure"], changes


@both
def test_no_change_to_a_model_or_a_measure_gets_the_old_row(run, project, method, tmp_path):
    factory, measure, changes = project
    call = partial(run, factory, DATA, measures=[measure], **method)
    last = call()
    for name, change in changes.items():
        assert call().computed == 0
        change()
        found = call()
        assert found.computed == 1 and found.table.key[0] == last.table.key[0], name
        assert found.table.complexity[0] != last.table.complexity[0], name
        pd.testing.assert_frame_equal(found.table, call(records=tmp_path / name).table)
        last = found
    assert len(list(tmp_path.glob("store/.stale/*.json"))) == len(changes)


@both
def test_a_change_that_touches_a_single_example_is_noticed(run, project, method):
    x = DATA[0].clone()
    outlier = int(torch.randperm(150, generator=stream(0, "split"))[0])  # not among the trial's
    x[outlier] = 50 * torch.eye(4)[DATA[1][outlier]] + 20 * torch.eye(4)[(DATA[1][outlier] + 1) % 3]
    call = partial(run, project[0], (x, DATA[1]), **method | {next(reversed(method)): 200})
    assert call().computed == 1
    sys.modules["outer.inner"].CLIP = 10
    assert call().computed == 1


@both
def test_a_later_change_never_gives_a_row_another_network(run, project, method):
    factory, _, changes = project
    first = run(factory, DATA, **method)
    outputs = first.model(0)(DATA[0])
    changes["a submodule's setting"]()
    assert torch.equal(first.model(0)(DATA[0]), outputs)
    assert not torch.equal(run(factory, DATA, **method).model(0)(DATA[0]), outputs)
    with pytest.raises(ValueError, match="has changed since"):  # its weights have been replaced
        first.model(0)


def test_a_random_measure_and_a_factory_that_logs_keep_their_records(run):
    log = logging.getLogger("a user's")

    def factory():
        log.debug("building")
        return linear()

    def sharpness(h):
        return h.risk(h.weights + 0.1 * torch.randn_like(h.weights))

    call = partial(run, factory, DATA, measures=[sharpness], epochs=2)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The workers")
        assert [call().computed, call().computed] == [1, 0]


def test_a_worker_that_would_build_another_model_leaves_the_run_to_the_caller(
    tmp_path, monkeypatch
):
    monkeypatch.setitem(released.SETTINGS, "activation", "Identity")  # a worker imports "ReLU"
    options = {"steps": 100, "device": "cpu", "progress": False}
    with pytest.warns(UserWarning, match="carried out in this process"):
        found = sweep(
            released.factory, released.DATA, records=tmp_path, jobs=2, **released.ANNEALED | options
        )
    direct = certify_annealed(released.factory, released.DATA, alpha=500, **options)
    assert found.table.bound[0] == pytest.approx(direct.bound) and found.computed == 1
    assert isinstance(found.model(0)[1], nn.Identity)


@pytest.fixture
def old_store(run, tmp_path):
    shutil.copytree(ROOT / "tests" / "stored" / "sweeps", tmp_path / "store")
    (tmp_path / "store" / "weights").rename(tmp_path / "store" / ".weights")
    return partial(
        run, released.factory, released.DATA, released.DATA, measures=["risk", released.decayed]
    )


def test_sound_records_of_release_0_2_are_reused(old_store):
    chains = old_store(**released.CHAINS)
    assert chains.computed == 0 and chains.table.measure_value.notna().all()
    assert chains.table.bound.tolist() == pytest.approx(
        [0.667306, 0.837394, 0.635885, 0.796807], abs=1e-6
    )
    annealed = old_store(**released.ANNEALED, measures=["risk"])
    assert annealed.computed == 0 and annealed.table.bound[0] == pytest.approx(0.652507, abs=1e-6)
    x, y = released.DATA
    assert (annealed.model(0)(x).argmax(1).numpy() != y).mean() == annealed.table.empirical_risk[0]
    assert old_store(**released.ANNEALED).computed == 1  # nothing was stored of its own measure


def test_stale_records_of_release_0_2_are_computed_again(old_store, monkeypatch):
    monkeypatch.setitem(released.SETTINGS, "activation", "Tanh")
    assert [old_store(**each).computed for each in (released.CHAINS, released.ANNEALED)] == [6, 2]


class Shifted(nn.Linear):
    shift = torch.full((4,), 0.5)

    def forward(self, x):
        return super().forward(x - self.shift)


@both
def test_a_sweep_gives_the_direct_calls_warnings_every_time(run, method):
    for _ in range(2):
        with pytest.warns(CertificateWarning, match="independent_weights=True"):
            (row,) = run(lambda: Shifted(4, 3), DATA, **method).table.itertuples()
        assert not row.rigorous and "independent_weights=True" in row.warnings
        assert ("SGLD" if "epochs" in method else "independent_weights=True") in row.reason


def test_chains_that_stay_put_or_disagree_are_named(run):
    with pytest.warns(CertificateWarning, match="barely moved"):
        run(linear, DATA, measures=[lambda h: 0 * h.risk()], alphas=[1e12], epochs=2)
    with pytest.warns(CertificateWarning, match="disagree"):
        run(linear, DATA, measures=[lambda h: 1e-3 * h.risk()], alphas=[1e9], epochs=2, seeds=4)


def test_a_row_with_a_negative_budget_has_no_bound_and_is_counted_everywhere(run):
    def uphill(h):
        return h.risk() if len(h.labels) < 100 else -h.risk()  # on the whole sample

    with pytest.warns(CertificateWarning, match="2 of 4 rows.*budget is negative"):
        found = run(linear, DATA, measures=["risk", uphill], alphas=[1e4], seeds=2, epochs=5)
    assert found.table.bound.isna().tolist() == found.table.negative_budget.tolist() == [0, 0, 1, 1]
    assert found.summary()[["runs", "negative_budget"]].values.tolist() == [[2, 0], [0, 2]]
    for text in (repr(found), found.to_latex(), found.plot().get_supxlabel()):
        assert "2 for a negative budget" in text
    assert (
        r"uphill & -- & --$^\dagger$" in found.to_latex() and found.model(2).weight.isfinite().all()
    )


def test_a_sweep_with_no_bounds_claims_none(run):
    found = run(linear, DATA, budget="0s", method="annealed")
    assert "holds" not in repr(found) and "1 for no run yet" in found.plot().get_supxlabel()


def test_bad_test_sets_and_stores_are_refused_before_any_run(run, tmp_path):
    with pytest.raises(ValueError, match="example 7 has NaN"):
        run(linear, DATA, (DATA[0].index_fill(0, torch.tensor(7), math.nan), DATA[1]))
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="cannot write to the store"):
        run(linear, DATA, records=tmp_path / "file" / "store")


def test_a_test_sets_columns_are_matched_by_name(run):
    table = pd.DataFrame(DATA[0].numpy(), columns=[*"abcd"])
    found = run(linear, (table, DATA[1]), (table[[*"cadb"]], DATA[1]), epochs=3)
    assert found.table.test_risk[0] == found.table.empirical_risk[0] < 0.3
    assert torch.equal(found.model(0)(table[[*"dcba"]]), found.model(0)(DATA[0]))


def test_a_measures_name_stays_text_and_measures_overlay_on_the_callers_axes(run):
    names = ["cost $5_$10", "weight_d", "_private"]
    measures = [lambda h, k=k: h.risk() + k * 1e-3 * h.weights.sum() ** 2 for k in range(3)]
    for measure, name in zip(measures, names, strict=True):
        measure.__name__ = name
    found = run(
        linear,
        DATA,
        measures=["risk", *measures],
        alphas=[50, 70, 500],
        betas=[0.9, 0.99],
        epochs=1,
    )
    (figure := found.plot()).savefig(io.BytesIO(), format="png")
    assert [each.get_title().replace("\\", "") for each in figure.axes] == ["risk", *names]
    own, axes = plt.subplots()
    assert found.plot(axes) is own and own.savefig(io.BytesIO(), format="png") is None
    shown = [each.get_text().replace("\\", "") for each in axes.get_legend().get_texts()]
    assert shown == ["risk", *(f"{name}, β = {beta}" for name in names for beta in (0.9, 0.99))]
    plt.close(own)
    rows = [line for line in found.to_latex().splitlines() if r"\pm" in line]
    assert (
        len(rows) == 7 and rows[1].startswith(r"cost \$5\_\$10 & 0.9 &") and rows[1].count("&") == 4
    )


@both
def test_the_table_has_the_measures_own_value(run, method):
    found = run(linear, DATA, measures=["par_norm", "margin"], betas=[0.99], **method)
    for row in found.table.itertuples():
        value = evaluate(found.model(row), DATA, measures=row.measure).iloc[0, 0]
        assert row.measure_value == pytest.approx(value, rel=1e-5)
