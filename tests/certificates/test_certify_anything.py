"""The forms in which people have their data and their models."""

import math
import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy import sparse
from scipy.stats import beta
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch import nn
from torch.utils.data import DataLoader

from pacgibbs import Certificate, certify_gaussian, certify_gibbs, certify_holdout, kl
from pacgibbs.intake.data.examples import scored_rows
from pacgibbs.support.randomness import seeded, stream
from tests.conftest import Function, blobs

X, Y = blobs(300, 3)
WORDS = np.array(["oak", "ash", "elm"])
FIRST_THREE = Function(lambda x: x[:, :3])
ERRORS = int((X[:, :3].argmax(1) != Y).sum())
gaussian = partial(certify_gaussian, epochs=30, lr=0.05, posterior_steps=2, device="cpu")


def limit(errors, n, delta=0.05):
    return pytest.approx(beta.ppf(1 - delta, errors + 1, n - errors), abs=1e-9)


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(20, 2)

    def forward(self, input_ids, attention_mask):
        return {
            "logits": (self.words(input_ids) * attention_mask[..., None]).sum(1),
            "x": input_ids,
        }


LENGTHS = torch.randint(4, 12, (300,), generator=stream("lengths"))
MASK = (torch.arange(11) < LENGTHS[:, None]).long()
TOKENS = torch.randint(1, 20, (300, 11), generator=stream("tokens")) * MASK
TOPIC = ((TOKENS > 9).sum(1) > LENGTHS / 2).long()
ROWS = list(zip(TOKENS, MASK, TOPIC, strict=True))
DICTS = [{"input_ids": i, "attention_mask": m, "labels": c} for i, m, c in ROWS]


def padded(rows):
    ids, mask, y = map(torch.stack, zip(*rows, strict=True))
    longest = int(mask.sum(1).max())
    return {"input_ids": ids[:, :longest], "attention_mask": mask[:, :longest], "label": y}


@pytest.mark.parametrize(
    "data",
    [
        DataLoader(DICTS, 32),
        DICTS,
        [row | {"id": f"row {i}"} for i, row in enumerate(DICTS)],
        [{name: value.tolist() for name, value in row.items()} for row in DICTS],
        ({"attention_mask": MASK, "input_ids": TOKENS}, TOPIC),
        {"attention_mask": MASK, "input_ids": TOKENS, "labels": TOPIC},
        ((TOKENS.numpy(), MASK.numpy()), TOPIC),
        (TOKENS, MASK, TOPIC),
        ROWS,
        DataLoader([((i, m), c) for i, m, c in ROWS], 298),
        DataLoader(ROWS, 4, collate_fn=padded),
        list(DataLoader(ROWS, 4, collate_fn=padded)),
        [((i[:n], m[:n]), c) for (i, m, c), n in zip(ROWS, LENGTHS, strict=True)],
    ],
    ids=lambda data: type(data).__name__,
)
def test_several_inputs_in_any_form(data):
    def errors(model):
        return int((model(TOKENS, MASK)["logits"].argmax(1) != TOPIC).sum())

    with seeded(stream(0)):
        model = Text()
    found = certify_holdout(model, data)
    assert found.rigorous and found.bound == limit(errors(model), 300) and found.covers(model)
    trained = gaussian(Text, data, epochs=8, lr=0.3, prior_scales=[0.01])
    assert trained.rigorous and errors(trained.model) < 60


def test_a_batch_with_no_rows_is_passed_whole():
    class Bag(nn.EmbeddingBag):
        def forward(self, text, offsets):
            return super().forward(text, offsets)

    def flattened(rows):
        lengths = torch.tensor([0, *(int(mask.sum()) for _, mask, _ in rows)])
        text = torch.cat([ids[mask > 0] for ids, mask, _ in rows])
        return text, lengths.cumsum(0)[:-1], torch.stack([y for *_, y in rows])

    model, loader = Bag(20, 2), DataLoader(ROWS, 32, collate_fn=flattened)
    errors = sum(int((model(text, offsets).argmax(1) != y).sum()) for text, offsets, y in loader)
    assert certify_holdout(model, loader).bound == limit(errors, 300)
    with pytest.raises(ValueError, match="batch axis first"):
        gaussian(lambda: model, loader)


@pytest.mark.parametrize(
    "pack", [lambda z: (z, z * 0), lambda z: {"scores": z, "h": -z}, lambda z: [z.sum(), z]]
)
def test_scores_are_found_among_several_outputs(pack):
    found = certify_holdout(Function(lambda x: pack(x[:, :3])), (X, Y))
    assert found.rigorous and found.bound == limit(ERRORS, 300)


def test_features_that_come_before_the_scores_are_doubted():
    with pytest.warns(UserWarning, match="Return the scores first"):
        assert not certify_holdout(Function(lambda x: (x, x[:, :3])), (X, Y)).rigorous


@pytest.mark.parametrize("form", [sparse.csr_matrix, sparse.coo_array, torch.Tensor.to_sparse])
def test_sparse_features_give_the_dense_certificate(form):
    x = X.relu()
    dense, other = (gaussian(lambda: nn.Linear(4, 3), (each, Y)) for each in (x, form(x)))
    assert other == dense
    assert certify_holdout(dense.model, (form(x), Y)) == certify_holdout(dense.model, (x, Y))


def test_pictures_with_no_transform_are_refused_with_the_remedy():
    pictures = [(Image.new("L", (2, 2), shade), 0) for shade in range(5)]
    for data in (pictures, DataLoader(pictures)):
        with pytest.raises(ValueError, match="ToTensor"):
            certify_holdout(nn.Sequential(nn.Flatten(), nn.Linear(4, 2)), data)


def test_labels_may_be_words_categories_or_signs():
    categorical = pd.Series(pd.Categorical.from_codes(Y, WORDS))
    for labels, classes in [(WORDS[Y], WORDS), (categorical, None), (7 - Y, [7, 6, 5])]:
        found = certify_holdout(FIRST_THREE, (pd.DataFrame(X.numpy()), labels), classes=classes)
        assert found.bound == limit(ERRORS, 300) and found == Certificate.from_json(found.to_json())
    order = X[:, 0].argsort(descending=True)  # so that the first block has no −1
    assert certify_holdout(Function(lambda x: x[:, 0]), (X[order], X[order, 0].sign())).bound < 0.01
    trained = gaussian(lambda: nn.Linear(4, 3), (X, WORDS[Y]))
    assert (
        np.array(trained.settings["classes"])[trained.model(X).argmax(1)] == WORDS[Y]
    ).mean() > 0.9


@pytest.mark.parametrize(
    ("labels", "classes", "message"),
    [
        (WORDS[Y], None, "classes="),
        (WORDS[Y], ["oak", "ash", "yew"], "label 'elm', which is not among"),
        (WORDS[Y], [*WORDS, "yew"], "scores 3 classes, but there are 4"),
        (WORDS[Y], set(WORDS), "in order"),
        (WORDS[Y], ["oak", "oak", "ash"], "each once"),
        (pd.Series([*WORDS[Y[1:]], None]), WORDS, "missing: example 299"),
    ],
)
def test_labels_that_do_not_match_the_classes_are_refused(labels, classes, message):
    with pytest.raises(ValueError, match=message):
        certify_holdout(FIRST_THREE, (X, labels), classes=classes)


TABLE = pd.DataFrame(X.numpy(), columns=[*"abcd"]).assign(
    soil=np.where(X[:, 3] > 0, "clay", "sand"),
    note=[f"{w} row {i}" for i, w in enumerate(WORDS[Y])],
)
NUMBERS = TABLE[[*"abcd"]]
ENCODED = make_column_transformer((OneHotEncoder(), ["soil"]), (StandardScaler(), [*"abcd"]))


@pytest.mark.parametrize(
    ("estimator", "x"),
    [
        (make_pipeline(ENCODED, LogisticRegression()), TABLE),
        (HistGradientBoostingClassifier(max_iter=5), NUMBERS.mask(NUMBERS > 4)),
        (RandomForestClassifier(3, random_state=0), sparse.csr_matrix(X.numpy())),
        (KNeighborsClassifier(), X.numpy()),
        (make_pipeline(TfidfVectorizer(), LogisticRegression()), list(TABLE.note)),
    ],
)
def test_a_fitted_estimator_is_certified_by_its_own_predictions(estimator, x):
    x, held, y, truth = train_test_split(x, WORDS[Y], test_size=0.5, random_state=0)
    found = certify_holdout(estimator.fit(x, y), (held, truth))
    predictions, text = estimator.predict(held), found.to_json()
    assert found.rigorous and found.bound == limit((predictions != truth).sum(), 150)
    assert found.covers(estimator) and found.covers(found.model) and "row 1" not in text
    assert (
        Certificate.from_json(text, pickle.loads(pickle.dumps(estimator)), (held, truth)) == found
    )
    estimator.fit(x, y[::-1])
    assert not found.covers(estimator) and (found.model.predict(held) == predictions).all()
    with pytest.raises(ValueError, match="does not fit"):
        Certificate.from_json(text, estimator, (held, truth))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[:, :3],
        lambda x: x[:, :3].argmax(1),
        lambda x: [float(row[:3].argmax()) for row in x],
    ],
)
def test_a_function_may_return_scores_or_labels(function):
    for x in (X, X.numpy()):
        assert certify_holdout(function, (x, Y)).bound == limit(ERRORS, 300)
    assert certify_holdout(function, (X, WORDS[Y]), classes=WORDS).bound == limit(ERRORS, 300)


def test_a_function_takes_its_weights_along():
    weights = np.eye(4, 3)
    found = certify_holdout(predict := lambda x: (x @ weights).argmax(1), (X.numpy(), Y))
    weights *= -1
    assert (found.model(X.numpy()) != Y.numpy()).sum() == ERRORS and not found.covers(predict)


def test_regression_with_a_clipped_loss_gets_a_bound_on_its_mean():
    y = X[:, 0] + 0.3 * X[:, 1]
    expected = float((0.3 * X[:, 1]).abs().clamp_max(1).mean())
    fitted = LinearRegression().fit(X.numpy(), X[:, 0].numpy())
    for model in (fitted, Function(lambda x: x[:, :1]), lambda x: x[:, 0]):
        found = certify_holdout(model, (X.numpy(), y), loss=lambda p, y: abs(p - y).clip(0, 1))
        assert found.rigorous and found.empirical_risk == pytest.approx(expected, abs=1e-5)
        assert 0 < kl(found.empirical_risk, found.bound) < math.log(20) / 300  # Chernoff's
        assert "mean loss at most" in repr(found)
    for loss, message in [
        (lambda p, y: abs(p - y), r"lie in \[0, 1\]"),
        (lambda p, y: 0.5, "one value for each"),
        (None, "pass a loss"),
    ]:
        with pytest.raises(ValueError, match=message):
            certify_holdout(fitted, (X.numpy(), y), loss=loss)


def test_each_class_gets_its_share_of_delta_even_if_it_is_absent():
    names = [*WORDS, "yew"]
    found = certify_holdout(Function(lambda x: x), (X, WORDS[Y]), classes=names, per_class=True)
    wrong = X.argmax(1) != Y
    assert found.bound == limit(int(wrong.sum()), 300, 0.01) and found.class_bounds["yew"] == 1
    for label, name in enumerate(WORDS):
        own = wrong[label == Y]
        assert found.class_bounds[name] == limit(int(own.sum()), len(own), 0.01)
    assert Certificate.from_json(found.to_json()) == found
    with pytest.raises(ValueError, match="per_class needs classes"):
        certify_holdout(lambda x: x.argmax(1), (X, Y), per_class=True)


class Backbone(nn.Sequential):
    rows = 0

    def forward(self, x):
        Backbone.rows += len(x)
        return super().forward(x)


@pytest.mark.parametrize("certify", [gaussian, partial(certify_gibbs, epochs=10, prior_ratio=0.5)])
def test_a_frozen_backbone_stays_frozen_and_is_computed_once(certify, monkeypatch):
    x, y = blobs(2000, 3)
    with seeded(stream(0)):
        body = Backbone(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout()).requires_grad_(False)
        body(x[:50] + 1)
        model = nn.Sequential(body, nn.ReLU(inplace=True), nn.Dropout(0.1), nn.Linear(16, 3))
    Backbone.rows = 0
    found = certify(model, (x, y), independent_weights=True)
    assert Backbone.rows < 2000 + 1000 + 1000  # once, the scored half again, and the checks
    assert all(map(torch.equal, body.state_dict().values(), found.model[0].state_dict().values()))
    monkeypatch.setattr("pacgibbs.intake.frozen.MEMORY", 0)
    slow = certify(model, (x, y), independent_weights=True)
    assert Backbone.rows > 20_000 and found.bound == pytest.approx(slow.bound, abs=0.003)


def cancer():
    table = load_breast_cancer(as_frame=True)
    return table.data, table.target.map({0: "malignant", 1: "benign"})


def test_standardisation_reads_the_priors_share_alone_and_is_part_of_the_model():
    x, y = cancer()
    found = gaussian(lambda: nn.Linear(30, 1), (x, y), standardise=True)
    scored = scored_rows(569, found.n, 0, "gaussian").numpy()
    prior, changed = x.drop(scored), x.copy()
    assert (abs(found.model.mean.numpy() - prior.mean()) <= found.model.scale.numpy() / 8).all()
    assert (abs(np.log2(found.model.scale.numpy() / prior.std(ddof=0))) <= 0.5).all()
    changed.iloc[scored] *= 100
    other = gaussian(lambda: nn.Linear(30, 1), (changed, y), standardise=True, epochs=1).model
    assert torch.equal(other.mean, found.model.mean) and torch.equal(other.scale, found.model.scale)
    restored = Certificate.from_json(found.to_json(), nn.Linear(30, 1))
    assert torch.equal(restored.model(x), found.model(torch.tensor(x.to_numpy())))
    with pytest.raises(ValueError, match="needs a prior_ratio"):
        gaussian(lambda: nn.Linear(30, 1), (x, y), standardise=True, prior_ratio=0)


def test_the_breast_cancer_table_reaches_its_targets():
    (x, y), held_out, drawn = cancer(), [], []
    for seed in range(5):
        train, test, known, truth = train_test_split(x, y, test_size=0.5, random_state=seed)
        pipeline = make_pipeline(StandardScaler(), LogisticRegression()).fit(train, known)
        held_out.append(certify_holdout(pipeline, (test, truth)))
        drawn.append(
            certify_gaussian(lambda: nn.Linear(30, 2), (x, y), standardise=True, seed=seed)
        )
    assert all(each.rigorous for each in held_out + drawn)
    assert np.mean([each.bound for each in held_out]) <= 0.06
    assert np.mean([each.bound for each in drawn]) <= 0.085


def test_an_explanation_adds_up_and_names_the_remedy():
    found = gaussian(lambda: nn.Linear(4, 3), (X, Y), prior_ratio=0, posterior_steps=100)
    parts = [float(line[19:25]) for line in found.explain().splitlines()[1:4]]
    assert sum(parts) == pytest.approx(found.bound, abs=2e-4) and min(parts) > 0
    held_out = beta.ppf(0.95, (errors := 300 * found.empirical_risk) + 1, 300 - errors)
    assert f"would give {math.ceil(held_out * 1e4) / 1e4:.4f}" in found.explain()
    stuck = gaussian(lambda: nn.Linear(4, 2), (1e4 + X, Y > 0), epochs=3)
    assert "one class" in repr(stuck) and "standardise=True" in stuck.explain().replace("\n", " ")
    assert "majority class" in certify_holdout(lambda x: np.ones(len(x)), (X, Y > 0)).explain()


def test_progress_is_shown_and_can_be_turned_off(monkeypatch, capsys):
    monkeypatch.setattr("pacgibbs.support.progress._PATIENCE_SECONDS", 0)
    for certify in (gaussian, partial(certify_gibbs, epochs=5)):
        certify(lambda: nn.Linear(4, 3), (X, Y), progress=False)
        assert not capsys.readouterr().err
        certify(lambda: nn.Linear(4, 3), (X, Y))
        assert "scoring" in capsys.readouterr().err
