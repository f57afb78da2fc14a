"""A certificate covers one model, and nothing that was stored is taken for today's."""

import itertools
import json
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import pacgibbs
from pacgibbs import Certificate, CertificateWarning, campaign, certify_holdout, sweep
from pacgibbs.campaign import worker
from pacgibbs.certificates import held, stored_json
from pacgibbs.checkpoints import DamagedCheckpointWarning, resumable
from pacgibbs.experiments.study import Study
from pacgibbs.support.files import OutOfTimeError
from tests import across_pythons
from tests.conftest import blobs, compute_here
from tests.test_stored_certificates import resigned
from tools.notebooks import ROOT

X, Y = blobs(120, 2)


class Rare(nn.Module):
    """`held` matters only on an input that no probe has."""

    def __init__(self, held):
        super().__init__()
        self.held, self.calls = held, 0

    def forward(self, x):
        self.calls += 1
        return x[:, :2] * (-1 if x[0, 0] == len(repr(self.held)) + 0.123 else 1)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (512, 64),
        ("basic", "pro"),
        (True, False),
        ({"version": 1}, {"version": 2}),
        ((1, (2, 3)), ((1, 2), 3)),
        (np.arange(3), np.arange(4)),
        (torch.tensor(140.0), torch.tensor(135.0)),
        (SimpleNamespace(cut=1), SimpleNamespace(cut=2)),
        (re.compile("a+"), re.compile("b+")),
        (nn.AvgPool1d(2), nn.AvgPool1d(3)),
        (lambda x: x > 140, lambda x: x >= 140),
    ],
)
def test_every_plain_value_counts_and_a_counter_does_not(one, other):
    text, used = certify_holdout(Rare(one), (X, Y)).to_json(), Rare(one)
    used(X)
    assert Certificate.from_json(text, used).covers(Rare(one))
    with pytest.raises(ValueError, match=r"another value|other code|lacks a value"):
        Certificate.from_json(text, Rare(other))


def test_functions_and_estimators_are_told_apart(tmp_path):
    across_pythons.main("save", tmp_path)
    across_pythons.main("open", tmp_path)


def test_another_python_compares_the_source_or_says_that_it_cannot(tmp_path):
    def elsewhere(content):
        content["behaviour"]["held"]["code"] |= {"python": "3.99", "bytecode": "other"}

    across_pythons.main("save", tmp_path)
    texts = {path.stem: resigned(path.read_text(), elsewhere) for path in tmp_path.iterdir()}
    for name in ("function", "closure"):
        assert Certificate.from_json(texts[name]).covers(across_pythons.PAIRS[name][0])
    model, other = across_pythons.PAIRS["no source"]
    with pytest.warns(CertificateWarning, match="only the constants and names were compared"):
        stored = Certificate.from_json(texts["no source"], model)
    assert not stored.covers(other)


def test_a_newer_library_may_add_a_setting_and_is_named_if_one_differs(monkeypatch):
    tree = across_pythons.tree(300)
    text = certify_holdout(tree, (X[:, :2].numpy(), Y.numpy() > 0)).to_json()
    tree.new_setting = "auto"
    assert not Certificate.from_json(text).covers(tree)
    monkeypatch.setattr("sklearn.__version__", "9.0")
    assert Certificate.from_json(text, tree).rigorous
    tree.criterion = "renamed"
    with pytest.raises(held.IncomparableError, match=r"cannot be compared.*sklearn 1"):
        Certificate.from_json(text, tree)


def test_format_3_opens_and_does_not_blame_a_function_for_another_python():
    path = ROOT / "tests" / "stored" / "certificate_format_3.json"
    old = Certificate.from_json(path, nn.Linear(2, 2))
    old.verify((across_pythons.X, across_pythons.Y))
    assert Certificate.from_json(old.to_json(), nn.Linear(2, 2)) == old

    def elsewhere(content):
        content["behaviour"]["digests"] = ["other"]
        content["provenance"]["python"] = "3.99.0"

    text = resigned(path.with_stem("certificate_format_3_function").read_text(), elsewhere)
    with pytest.raises(ValueError, match="cannot be compared"):
        Certificate.from_json(text, across_pythons.high)


def test_a_json_has_limits_and_a_path_must_be_a_path(monkeypatch):
    text = certify_holdout(nn.Linear(4, 2), (X, Y)).to_json()
    assert Certificate.from_json("\ufeff" + text) == Certificate.from_json(text.encode("utf-16"))
    for depth in (70, 990, 100_000):
        with pytest.raises(ValueError, match="nested more than 64"):
            Certificate.from_json('{"a":' * depth + "0" + "}" * depth)
    with pytest.raises(ValueError, match=r"pass Path\('mine.json'\)"):
        Certificate.from_json("mine.json")
    wide = resigned(text, lambda content: content["behaviour"]["inputs"].update(shape=[10**12]))
    with pytest.raises(ValueError, match="does not fit"):
        Certificate.from_json(wide, nn.Linear(4, 2))
    monkeypatch.setattr(stored_json, "MOST_BYTES", 1000)
    with pytest.raises(ValueError, match="at most"):
        Certificate.from_json(text)
    assert json.loads(text)["format"] == 4


@pytest.mark.parametrize(
    "grid", [{"seeds": itertools.count()}, {"seeds": 999, "alphas": np.arange(1, 200)}]
)
def test_a_huge_sweep_is_refused(grid):
    with pytest.raises(ValueError, match="at most 100,000 rows"):
        sweep(lambda: nn.Linear(4, 2), (X, Y), **grid)


@pytest.mark.parametrize("given", [{"repeats": 2024}, {"alpha_indices": 245}])
def test_a_huge_study_is_refused(given):
    with pytest.raises(ValueError, match=next(iter(given))):
        Study(**given)


def test_a_record_without_its_weights_is_computed_again(tmp_path, workers_here):
    def swept():
        return sweep(lambda: nn.Linear(4, 2), (X, Y), seeds=1, epochs=1, records=tmp_path)

    assert (swept().computed, swept().computed) == (5, 0)
    shutil.rmtree(tmp_path / ".weights")
    assert swept().computed == 5


@dataclass(frozen=True, kw_only=True)
class Importing(campaign.Run):
    kind = "importing"

    @classmethod
    def execute(cls, runs, inputs, device):
        from my_helpers import increment

        totals = []
        for _ in resumable(4, totals=totals):
            totals.append(increment())
        return [campaign.Outcome({"total": sum(totals)})]


@pytest.mark.parametrize("edited", [False, True])
def test_a_checkpoint_does_not_outlive_an_edit(edited, store, monkeypatch, recwarn):
    monkeypatch.setitem(sys.modules, "my_helpers", helpers := ModuleType("my_helpers"))
    helpers.increment, run = lambda: 1, Importing()
    store.prepare()
    with pytest.raises(OutOfTimeError):
        worker.execute([run], {}, "cpu", False, store.checkpoint_folder([run]), 0)
    if edited:
        helpers.increment = lambda: 10
    compute_here([run], store)
    assert store.read(run).measurements == {"total": 40 if edited else 4}
    assert any(each.category is DamagedCheckpointWarning for each in recwarn) == edited


def test_a_stray_folder_does_not_hide_the_records_and_none_does_not_start_the_grid(
    tmp_path, monkeypatch
):
    (tmp_path / "paper_figures").mkdir()
    monkeypatch.chdir(tmp_path)
    assert Study().store.folder == ROOT / "paper_figures" / "records"
    monkeypatch.setattr("pacgibbs.experiments.study._PACKAGE", tmp_path)
    with pytest.raises(ValueError, match=r'clone it.*profile="quick"'):
        Study().table([])


def test_what_torch_saved_of_release_0_3_opens():
    from tests.across_pythons import X

    saved = torch.load(Path(__file__).parent / "stored" / "saved_by_torch.pt", weights_only=False)
    certificate, model, network = (saved[name] for name in ("certificate", "model", "network"))
    assert certificate.covers(model) and model(X).shape == (len(X), 2)
    assert isinstance(network, pacgibbs.PaperNetwork)
    assert network(torch.ones(3, 28, 28)).shape == (3, 10)
