"""Stored things have limits, and none is taken for today's."""

import itertools
import json
import shutil
import sys
from dataclasses import dataclass
from types import ModuleType

import numpy as np
import pytest
import torch
from torch import nn

import pacgibbs
from pacgibbs import Certificate, campaign, certify_holdout, sweep
from pacgibbs.campaign import worker
from pacgibbs.certificates import stored_json
from pacgibbs.checkpoints import DamagedCheckpointWarning, resumable
from pacgibbs.experiments.study import Study
from pacgibbs.support.files import OutOfTimeError
from tests.certificates.test_stored_certificates import resigned
from tests.conftest import blobs, compute_here
from tools.notebooks import ROOT

X, Y = blobs(120, 2)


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
    assert json.loads(text)["format"] == 5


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


@pytest.mark.parametrize("release", ["0_1", "0_2"])
def test_a_pickled_certificate_from_before_format_3_opens_and_vouches_for_no_model(release):
    path = ROOT / "tests" / "stored" / f"saved_by_release_{release}.pt"
    saved = torch.load(path, weights_only=False)
    certificate = saved["certificate"]
    assert torch.allclose(certificate.model(saved["inputs"]), saved["outputs"])
    assert "error rate at most" in str(certificate) and certificate.explain()
    assert pacgibbs.Certificate.from_json(certificate.to_json()).bound == saved["bound"]
    with pytest.raises(ValueError, match="names no data"):
        certificate.verify((saved["inputs"], saved["labels"]))


def test_what_torch_saved_of_release_0_3_opens():
    from tests.across_pythons import X, Y

    saved = torch.load(ROOT / "tests" / "stored" / "saved_by_torch.pt", weights_only=False)
    certificate, model, network = (saved[name] for name in ("certificate", "model", "network"))
    certificate.verify((X, Y))
    assert certificate.covers(model) and model(X).shape == (len(X), 2)
    assert isinstance(network, pacgibbs.PaperNetwork)
    assert network(torch.ones(3, 28, 28)).shape == (3, 10)
