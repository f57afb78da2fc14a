"""certify_holdout, which also stands for how all three functions read data and models."""

import copy
import json
import random
import weakref
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import binomtest
from torch import nn
from torch.utils import data as loading

from pacgibbs import Certificate, CertificateWarning, certify_holdout
from pacgibbs.support.files import NewerFormatError
from pacgibbs.support.randomness import seeded, stream
from tests.conftest import Function, blobs, global_state
from tools.notebooks import ROOT

X, Y = blobs(301, classes=3)
DATASET = loading.TensorDataset(X, Y)


@pytest.fixture
def model():
    with seeded(stream("model")):
        return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))


class Stream(loading.IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


def test_the_bound_is_clopper_and_pearsons(model):
    certificate = certify_holdout(model, (X, Y), 0.01)
    errors = int((model.eval()(X).argmax(1) != Y).sum())
    interval = binomtest(errors, 301, alternative="less").proportion_ci(0.99)
    assert certificate.bound == pytest.approx(interval.high, abs=1e-9)
    assert (certificate.empirical_risk, certificate.n) == (errors / 301, 301)
    assert certificate.rigorous and certificate.covers(model) and not certificate.model.training


@pytest.mark.parametrize(
    "data",
    [
        [X.double().numpy(), Y.numpy()],
        (X.tolist(), tuple(Y.tolist())),
        (X.numpy()[::-1], Y.numpy()[::-1]),
        (X, Y[:, None].float()),
        (pd.DataFrame(X.numpy(), index=range(301, 0, -1)), pd.Series(Y.numpy()).astype("category")),
        DATASET,
        list(DATASET),
        Stream(),
        loading.DataLoader(Stream(), 7, num_workers=2),
        loading.DataLoader(DATASET, 1),
        loading.DataLoader(DATASET, 100, shuffle=True),
        loading.DataLoader(DATASET, 1000),
        loading.ConcatDataset(loading.random_split(DATASET, [1, 300], stream(0))),
    ],
    ids=lambda data: type(data).__name__,
)
def test_every_form_of_the_same_examples_gives_the_same_certificate(model, data):
    assert certify_holdout(model, data) == certify_holdout(model, (X, Y))


def test_n_counts_the_examples_that_were_scored(model):
    part = loading.DataLoader(DATASET, 16, sampler=loading.SubsetRandomSampler(range(50)))
    assert certify_holdout(model, part) == certify_holdout(model, (X[:50], Y[:50]))
    assert certify_holdout(model, loading.DataLoader(DATASET, 100, drop_last=True)).n == 301
    assert certify_holdout(model, list(DATASET)[:2]).n == 2


@pytest.mark.parametrize("shape", [lambda z: z, lambda z: z[:, 0], lambda z: z.squeeze()])
def test_a_single_logit_predicts_by_its_sign(shape):
    x, y = X[:129], (Y[:129] > 0)
    certificate = certify_holdout(Function(lambda x: shape(x[:, :1])), (x, y))
    assert certificate.settings["errors"] == int(((x[:, 0] > 0) != y).sum())


def test_tokens_stay_whole_numbers_and_other_integers_do_not():
    with seeded(stream(0)):
        models = nn.EmbeddingBag(9, 3), nn.Linear(4, 3).double()
    tokens = torch.randint(9, (301, 4), generator=stream(1), dtype=torch.uint8)
    for model, x in zip(models, (tokens.long(), tokens.double()), strict=True):
        expected = (model(x).argmax(1) != Y).sum()
        assert certify_holdout(model, (tokens, Y)).settings["errors"] == expected


def test_nothing_of_the_callers_changes(model):
    model.insert(0, nn.ReLU(inplace=True))
    x, weights, state = X.clone(), copy.deepcopy(model.state_dict()), global_state()
    certificate = certify_holdout(model, loading.DataLoader(DATASET, 10, shuffle=True))
    certify_holdout(model, (x, Y))
    assert global_state() == state and torch.equal(x, X)
    assert all(module.training for module in model.modules())
    assert all(torch.equal(value, model.state_dict()[name]) for name, value in weights.items())
    nn.init.zeros_(model[1].weight)
    assert certificate.covers(certificate.model) and not certificate.covers(model)


def test_memory_does_not_grow_with_the_data(model):
    alive, most = weakref.WeakSet(), []

    class Endless(loading.IterableDataset):
        def __iter__(self):
            for i in range(5000):
                alive.add(x := X[i % 301] + random.random())
                most.append(len(alive))
                yield x, 0

    class Watcher(nn.Module):
        def forward(self, x):
            most.append(x.untyped_storage().nbytes() // 16)
            return x

    assert certify_holdout(nn.Sequential(Watcher(), model), Endless()).n == 5000
    assert max(most) < 300


def with_value(values, index, value):
    changed = values.clone().double()
    changed[index] = value
    return changed


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((X[:0], Y[:0]), "empty"),
        ([], "empty"),
        (X, "pair"),
        ((X, Y[1:]), "301 inputs but 300 labels"),
        ((with_value(X, 200, np.nan), Y), "example 200 has NaN"),
        ((with_value(X, 200, 1e300), Y), "outputs contain NaN"),
        ((X, with_value(Y, 299, 3)), "label 3 is out of range"),
        ((X, Y - 1), "labels must be whole numbers"),
        ((X, with_value(Y, 5, 0.5)), "example 5 has 0.5"),
        ((X, with_value(Y, 5, np.nan)), "example 5 has nan"),
        ((X, nn.functional.one_hot(Y)), "one-hot"),
        ((X, ["cat"] * 301), "labels must be numbers"),
        (loading.TensorDataset(X), "pair"),
        (loading.DataLoader(DATASET, sampler=loading.RandomSampler(DATASET, True, 2)), "resamples"),
        (
            loading.DataLoader(DATASET, 50, sampler=loading.RandomSampler(DATASET, False, 400)),
            "resamples",
        ),
        (
            loading.DataLoader(DATASET, sampler=loading.WeightedRandomSampler(Y + 1, 9, False)),
            "resamples",
        ),
        (loading.DataLoader(DATASET, batch_sampler=[[0, 300], [-1]]), "resamples"),
        (loading.Subset(DATASET, [1, 2, 1]), "resamples"),
        (DATASET + DATASET, "resamples"),
    ],
)
def test_bad_data_is_refused_by_its_cause(model, data, message):
    with pytest.raises(ValueError, match=message):
        certify_holdout(model, data)


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.seen += len(x)
        return x


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ("model.pt", "torch.nn.Module"),
        (nn.Linear, "not Linear"),
        (nn.BatchNorm1d(4, track_running_stats=False), "track_running_stats"),
        (Function(nn.functional.dropout), "random"),
        (Function(lambda x: x - x.mean(0)), "other examples in its batch"),
        (Function(torch.log), "NaN"),
        (Function(lambda x: x.argmax(1)), "float tensor"),
        (Function(lambda x: None), "not NoneType"),
        (nn.Linear(5, 3), "cannot be called on these inputs.*shapes"),
        (Function(lambda x: x.T), "one row for each"),
        (Remembers(), "changed its buffer"),
    ],
)
def test_a_model_that_is_no_fixed_classifier_is_refused(bad, message):
    with pytest.raises(ValueError, match=message):
        certify_holdout(bad, (X, Y))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_json_round_trips_with_the_very_model(model, dtype):
    certificate = certify_holdout(model.to(dtype), (X, Y), name="δ net")
    text = certificate.to_json()
    bare = Certificate.from_json(text)
    assert bare == certificate and bare.model is None and bare.to_json() == text
    nn.init.zeros_(model[0].weight)
    restored = Certificate.from_json(text, model)
    assert torch.equal(restored.model(X.to(dtype)), certificate.model(X.to(dtype)))
    assert not model[0].weight.any()


def test_json_that_cannot_be_trusted_is_refused(model):
    content = json.loads(certify_holdout(model, (X, Y)).to_json())
    for text, message in [
        ("{", "not a cert"),
        ("[]", "no format"),
        ("[" * 100_000, "not a cert"),
        (content | {"bound": 0}, "edited"),
    ]:
        with pytest.raises(ValueError, match=message):
            Certificate.from_json(text if isinstance(text, str) else json.dumps(text))
    with pytest.raises(NewerFormatError, match="Upgrade"):
        Certificate.from_json(json.dumps(content | {"format": 6}))
    for other in (nn.Linear(4, 3), model.half()):
        with pytest.raises(ValueError, match="does not fit"):
            Certificate.from_json(json.dumps(content), other)


def test_a_users_text_stays_text_and_the_shown_bound_is_rounded_up():
    name, parser, texts = '<img src=x onerror="go()">&\x1b[2J', HTMLParser(), []
    fields = dict(empirical_risk=0, n=9, delta=0.05, rigorous=True, complexity=0, bound=0.12341)
    certificate = Certificate(
        method=name, name=name, assumptions=(name,), warnings=(name,), **fields
    )
    parser.handle_data = texts.append
    parser.feed(certificate._repr_html_())
    assert sum(name in text for text in texts) == 4 and "<img" not in certificate._repr_html_()
    assert "at most 0.1235" in repr(certificate) and "\x1b" not in repr(certificate)


def test_a_certificate_stored_in_format_1_still_opens_and_vouches_for_no_model():
    path = ROOT / "tests" / "stored" / "certificate_format_1.json"
    with pytest.warns(CertificateWarning, match="names no data"):
        found = Certificate.from_json(path, nn.Linear(2, 1))
    assert found.model.weight.tolist() == [[1, -0.5]] and found.n == 3 and found.assumptions
    assert found.bound == pytest.approx(0.86465, abs=1e-5) and not found.rigorous
    with pytest.warns(CertificateWarning, match="names no data"):
        assert not found.covers(found.model) and not found.covers(nn.Linear(2, 1))
    assert Certificate.from_json(found.to_json()) == Certificate.from_json(path)
    assert "0.3333" in found.explain()


def test_a_certificate_stored_in_format_2_still_opens_and_its_probes_still_tell():
    path = ROOT / "tests" / "stored" / "certificate_format_2.json"
    with pytest.warns(CertificateWarning, match="names no data"):
        found = Certificate.from_json(path, nn.Sequential(nn.Linear(2, 1), nn.Identity()))
    assert found.model[0].weight.tolist() == [[1, -0.5]] and set(found.class_bounds) == {"a", "b"}
    with pytest.raises(ValueError, match="other outputs"):
        Certificate.from_json(path, nn.Sequential(nn.Linear(2, 1), nn.ReLU()))
