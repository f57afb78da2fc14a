"""A certificate's JSON: what it may hold, what it still notices, and what a reviewer can check."""

import base64
import json
import os
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from sklearn.dummy import DummyRegressor
from sklearn.neighbors import KNeighborsClassifier
from sklearn.tree import DecisionTreeRegressor
from torch import nn

from pacgibbs import Certificate, certify_annealed, certify_gaussian, certify_gibbs, certify_holdout
from pacgibbs.certificates.stored_json import checksum
from pacgibbs.intake.data.examples import scored_rows
from pacgibbs.support.randomness import seeded, stream
from tests import released
from tests.conftest import Function, blobs
from tools.notebooks import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::pacgibbs.CertificateWarning")
X, Y = blobs(200, 3)
STORED = ROOT / "tests" / "stored"


def linear():
    with seeded(stream(0)):
        return nn.Linear(4, 3)


def costly(scores, labels):
    return (scores.argmax(1) != labels) * (1 + labels) / 3


def without_digests(certificate):
    content = json.loads(certificate.to_json())
    del content["checksum"], content["provenance"]["data"]
    return content


def test_other_examples_with_the_same_counts_give_the_same_json():
    def summed(x):
        return x.sum(1)[:, :3]

    lengths = torch.randint(3, 9, (200,), generator=stream(0)).tolist()
    ragged = [row.expand(n, 4) for row, n in zip(X, lengths, strict=True)]
    others = [(777 * row + 5).expand(20 - n, 4) for row, n in zip(X, lengths, strict=True)]
    one, two = (certify_holdout(Function(summed), (x, Y)) for x in (ragged, others))
    assert without_digests(one) == without_digests(two)


def test_no_output_of_a_tree_is_stored_and_another_tree_is_still_noticed():
    x = X.double().numpy()
    salaries = (6e4 + 1e4 * x[:, 0]).round(2)
    trees = [
        DecisionTreeRegressor(random_state=0).fit(x[:100], y[:100])
        for y in (salaries, salaries + 1)
    ]
    given = {"data": (x[100:], salaries[100:]), "loss": lambda p, y: (abs(p - y) / 5e4).clip(0, 1)}
    found = certify_holdout(trees[0], **given)
    text = found.to_json()
    assert len(text) < 5000 and not any(f"{each:.0f}" in text for each in salaries)
    stored = Certificate.from_json(text)
    assert stored.covers(trees[0], **given) and not stored.covers(trees[1], **given)


def test_a_constant_output_leaves_no_hash_to_search():
    model = DummyRegressor().fit([[0]], [0.4321])
    found = certify_holdout(model, (X.numpy(), np.zeros(200)), loss=released.distance)
    assert json.loads(found.to_json())["behaviour"]["probes"]["grids"] == []
    assert found.covers(model) and not found.covers(DummyRegressor().fit([[0]], [0.4322]))


def test_rounding_is_not_another_model_but_a_small_change_of_a_loss_is(monkeypatch):
    class Rounding(nn.Module):
        """It stands for another processor, so its error is no value of the model's."""

        def forward(self, x):
            gain, noise = float(os.environ["GAIN"]), float(os.environ["NOISE"])
            return gain * x[:, :3] * (1 + noise * (1e3 * x[:, 1:]).sin())

    def computing(gain, noise=0):
        monkeypatch.setenv("GAIN", str(gain))
        monkeypatch.setenv("NOISE", str(noise))
        return Rounding()

    for gain in (1, 0.37, 55):
        text = certify_holdout(computing(gain), (X, Y), loss=costly).to_json()
        assert Certificate.from_json(text, computing(gain, 1e-5)).model
        with pytest.raises(ValueError, match="other outputs"):
            Certificate.from_json(text, computing(1.01 * gain))
    near, far = (KNeighborsClassifier(k).fit(X.numpy(), Y) for k in (5, 7))
    assert not certify_holdout(near, (X.numpy(), Y)).covers(far)


def test_covers_calls_the_model_on_one_example_at_a_time():
    found = certify_holdout(Function(lambda x: x[:, :3]), (X, Y))
    assert not found.covers(Function(lambda x: x[:, :3] if len(x) > 1 else -x[:, :3]))


METHODS = {
    "holdout": lambda data: certify_holdout(linear(), data, per_class=True),
    "holdout with a loss": lambda data: certify_holdout(
        linear(), data, loss=costly, per_class=True
    ),
    "gaussian": partial(certify_gaussian, linear, epochs=5, posterior_steps=5, standardise=True),
    "by layer": partial(certify_gaussian, linear, prior_ratio=0, posterior_steps=60),
    "annealed": partial(certify_annealed, linear, steps=100, prior_ratio=0.3, epochs=3, seed=4),
    "annealed with a loss": partial(certify_annealed, linear, steps=100, loss=costly),
    "gibbs": partial(certify_gibbs, linear, epochs=3),
}


def resigned(text, change):
    """As someone would edit it who knows that the checksum is no signature."""
    content = json.loads(text)
    del content["checksum"]
    change(content)
    return json.dumps(content | {"checksum": checksum(content)})


@pytest.mark.parametrize("method", METHODS)
def test_verify_passes_after_json_and_fails_for_any_change(method):
    made = METHODS[method]((X / 64 if method == "by layer" else X, Y))
    x, loss = X / 64 if method == "by layer" else X, {"loss": costly} if "loss" in method else {}
    found = Certificate.from_json(text := made.to_json(), linear())
    assert made.verify((x, Y)) is found.verify((x.double().numpy(), Y.tolist()), **loss) is None
    assert found.provenance["threads"] == torch.get_num_threads() and found == made

    for data in (
        (x, Y.where(torch.arange(200) != 7, (Y + 1) % 3)),
        (x + 1e-3 * torch.eye(200, 4), Y),
        (x[1:], Y[1:]),
    ):
        with pytest.raises(ValueError, match="not the 200 examples"):
            found.verify(data, **loss)
    for change in ({"bound": 0.9 * made.bound}, {"delta": 0.001}, {"n": 2 * made.n}):
        with pytest.raises(ValueError, match=r"its parts give|counts"):
            replace(found, **change).verify((x, Y), **loss)
        with pytest.raises(ValueError, match=r"its parts give|counts"):
            Certificate.from_json(replace(made, **change).to_json())
    next(found.model.parameters()).data[0, 0] *= 1 + 1e-6
    with pytest.raises(ValueError, match="weight' has other values"):
        found.verify((x, Y), **loss)
    with pytest.raises(ValueError, match="no model"):
        Certificate.from_json(text).verify((x, Y))
    with pytest.raises(ValueError, match="loss"):
        Certificate.from_json(text, linear()).verify((x, Y), loss=None if loss else costly)


def test_verify_notices_a_consistent_lie_and_chosen_rows():
    honest = certify_holdout(linear(), (X, Y))
    better = json.loads(certify_holdout(Function(lambda x: x[:, :3]), (X, Y)).to_json())
    lie = {name: better[name] for name in ("bound", "empirical_risk", "settings", "parts")}
    forged = Certificate.from_json(resigned(honest.to_json(), lambda c: c.update(lie)), linear())
    with pytest.raises(ValueError, match="the empirical risk is"):
        forged.verify((X, Y))
    honest.verify((X.flip(0), Y.flip(0)))

    split = METHODS["gaussian"]((X, Y))
    marked = np.unpackbits(np.frombuffer(base64.b64decode(split.provenance["scored_rows"]), "u1"))
    assert marked.nonzero()[0].tolist() == sorted(scored_rows(200, 100, 0, "gaussian").tolist())
    assert (split.model(X).argmax(1) != Y)[marked == 1].double().mean() == split.empirical_risk
    with pytest.raises(ValueError, match="another order"):
        split.verify((X.flip(0), Y.flip(0)))
    with pytest.raises(ValueError, match="not those that the seed gives"):
        replace(split, settings={**split.settings, "seed": 1}).verify((X, Y))


def test_an_estimate_cannot_be_reloaded_as_a_guarantee():
    with pytest.raises(ValueError, match="says that it is rigorous"):
        Certificate.from_json(replace(METHODS["gibbs"]((X, Y)), rigorous=True).to_json())


def test_frozen_weights_can_be_left_out_and_are_then_checked_by_their_digest():
    def pretrained(seed):
        with seeded(stream(seed)):
            body = nn.Sequential(nn.Linear(4, 2000), nn.Linear(2000, 4)).requires_grad_(False)
            return nn.Sequential(body, nn.Linear(4, 3))

    found = certify_gaussian(
        pretrained(0), (X, Y), independent_weights=True, epochs=3, posterior_steps=1
    )
    short = found.to_json(frozen=False)
    assert len(short) < len(found.to_json()) / 15 and Certificate.from_json(short).covers(
        found.model
    )
    restored = Certificate.from_json(short, pretrained(0))
    assert restored == found and restored.verify((X, Y)) is None
    with pytest.raises(ValueError, match=r"does not fit.*0.0.bias"):
        Certificate.from_json(short, pretrained(1))


def test_format_2_opens_and_is_rewritten_without_its_examples():
    path, tree = STORED / "certificate_format_2_tree.json", released.tree()
    old, other = Certificate.from_json(path, tree), DecisionTreeRegressor().fit(*released.HELD_OUT)
    assert old.bound == json.loads(path.read_text())["bound"] and not old.rigorous
    for text in (old.to_json(), Certificate.from_json(path).to_json()):
        assert "ranges" not in text and "responses" not in text and len(text) < 3000
        assert Certificate.from_json(text, tree) == old
    with pytest.raises(ValueError, match="other outputs"):
        Certificate.from_json(old.to_json(), other)
    with pytest.raises(ValueError, match="names no data"):
        old.verify(released.HELD_OUT)

    path = STORED / "certificate_format_2.json"
    text = Certificate.from_json(path, nn.Sequential(nn.Linear(2, 1), nn.Identity())).to_json()
    assert Certificate.from_json(text) == Certificate.from_json(path)
    with pytest.raises(ValueError, match="other outputs"):
        Certificate.from_json(text, nn.Sequential(nn.Linear(2, 1), nn.ReLU()))
