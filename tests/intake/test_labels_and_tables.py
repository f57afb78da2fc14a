"""Labels mean what the user or the model says, and a table's names and index count."""

import pickle
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pacgibbs import Certificate, certify_gaussian, certify_holdout
from tests.conftest import Function, blobs

pytestmark = pytest.mark.filterwarnings("ignore::pacgibbs.CertificateWarning")
X, Y = blobs(300, 3)
CODES, WORDS = Y.numpy(), np.array(["ash", "elm", "oak"])
FIRST_THREE = Function(lambda x: x[:, :3])
WRONG = (X[:, :3].argmax(1) != Y).numpy()
TABLE = pd.DataFrame(X.numpy(), columns=[*"abcd"])
LIBRARIES = {"pandas": lambda t: t, "polars": pl.from_pandas, "arrow": pa.Table.from_pandas}
gaussian = partial(certify_gaussian, epochs=30, lr=0.05, posterior_steps=2, device="cpu")


def errors(model, data, **options):
    found = certify_holdout(model, data, **options)
    assert found.rigorous
    return found.settings["errors"]


def test_labels_that_are_all_minus_one_may_be_withheld():
    withheld, model = (X, -torch.ones(300)), Function(lambda x: x[:, :2])
    for call in (partial(certify_holdout, model), partial(gaussian, lambda: nn.Linear(4, 2))):
        with pytest.raises(ValueError, match=r"withheld.*classes=\[-1, 1\]"):
            call(withheld)
    assert errors(model, withheld, classes=[-1, 1]) == (X[:, 1] > X[:, 0]).sum()


class TakesLabels(nn.Linear):
    def forward(self, x, labels=None):
        scores = super().forward(x)
        return scores if labels is None else (nn.functional.cross_entropy(scores, labels), scores)


def test_a_weight_after_the_label_is_not_taken_for_it():
    three = TensorDataset(X, Y, torch.ones(300))
    for data in (three, DataLoader(three, 32), three.tensors):
        for call in (
            partial(certify_holdout, TakesLabels(4, 3)),
            partial(gaussian, lambda: TakesLabels(4, 3)),
        ):
            with pytest.raises(ValueError, match="Either that is the label, or the last one is"):
                call(data)
    uses_both = Function(lambda x, group: x[:, :3] + 0.001 * group[:, None] * x[:, 3:])
    assert errors(uses_both, (X, Y % 2, Y)) == WRONG.sum()
    assert errors(Function(lambda x, number: x[:, :3]), (X, torch.arange(300), Y)) == WRONG.sum()


def test_the_categories_that_happen_to_occur_decide_nothing():
    kept = CODES != 1
    x, labels = X.numpy()[kept], pd.Series(WORDS[CODES[kept]], dtype="category")
    on_words, on_codes = (LogisticRegression().fit(X.numpy(), y) for y in (WORDS[CODES], CODES))
    expected = (on_words.predict(x) != labels).sum()
    assert errors(on_words, (x, labels)) == errors(on_codes, (x, labels), classes=WORDS) == expected
    assert errors(on_words.predict_proba, (x, labels)) == expected
    assert list(certify_holdout(on_words, (x, labels), per_class=True).class_bounds) == [*WORDS]
    for model in (on_codes, FIRST_THREE, lambda x: x[:, :3].argmax(1)):
        with pytest.raises(ValueError, match="classes"):
            certify_holdout(model, (x, labels))
    with pytest.raises(ValueError, match="per_class needs classes"):
        certify_holdout(lambda x: WORDS[x[:, :3].argmax(1)], (x, labels), per_class=True)


def test_a_label_that_the_model_could_never_predict_is_named():
    model = LogisticRegression().fit(X.numpy(), CODES)
    with pytest.raises(ValueError, match=r"has the label 3, .* never predict"):
        certify_holdout(model, (X.numpy(), CODES + 1))
    expected = (model.predict(X.numpy()) != CODES).sum()
    assert errors(model, (X.numpy(), CODES + 1), classes=[1, 2, 3]) == expected
    rare = np.where(np.arange(300) < 5, 3, CODES)  # a class that training never met
    assert (
        errors(model, (X.numpy(), rare), classes=range(4))
        == (model.predict(X.numpy()) != rare).sum()
    )


@pytest.mark.parametrize(
    ("predictions", "labels"),
    [
        (np.arange(3), CODES + 1),
        (np.array([0, 0, 1]), 2 * (CODES == 2) - 1),
        (WORDS, np.char.upper(WORDS)[CODES]),
    ],
)
def test_a_function_that_numbers_the_classes_otherwise_is_asked(predictions, labels):
    with pytest.raises(ValueError, match="which is never a label"):
        certify_holdout(lambda x: predictions[x[:, :3].argmax(1)], (X, labels))


def test_numbers_as_text_are_read_where_they_have_one_reading():
    kept = CODES != 1
    for form in (np.asarray, partial(pd.Series, dtype="category")):
        data = X[kept], form(CODES[kept].astype(str))
        assert errors(FIRST_THREE, data) == WRONG[kept].sum()
        assert gaussian(lambda: nn.Linear(4, 3), data).settings["classes"] == ["0", "1", "2"]
        with pytest.raises(ValueError, match="as numbers or as text"):
            certify_holdout(nn.Linear(4, 12), (X, form((np.arange(300) % 12).astype(str))))


@pytest.mark.parametrize("library", LIBRARIES.values(), ids=LIBRARIES)
@pytest.mark.parametrize("standardise", [False, True])
def test_a_returned_model_matches_columns_by_name(library, standardise):
    labels = library(pd.DataFrame({"y": WORDS[CODES]}))["y"]
    found = gaussian(lambda: nn.Linear(4, 3), (library(TABLE), labels), standardise=standardise)
    assert found == gaussian(
        lambda: nn.Linear(4, 3), (TABLE, WORDS[CODES]), standardise=standardise
    )
    restored = Certificate.from_json(found.to_json(), nn.Linear(4, 3)).model
    shuffled, expected = library(TABLE[[*"cadb"]]), found.model(X)
    for model in (found.model, restored, pickle.loads(pickle.dumps(found)).model):
        assert torch.allclose(model(shuffled), expected)
        assert errors(model, (shuffled, labels)) == (expected.argmax(1) != Y).sum()
        with pytest.raises(ValueError, match=r"lacks \['d'\] and it adds \['e'\]"):
            model(library(TABLE.rename(columns={"d": "e"})))
    found.verify((shuffled, labels))


@pytest.mark.parametrize("library", [LIBRARIES["pandas"], LIBRARIES["polars"]])
def test_an_estimator_gets_its_table_untouched(library):
    table = library(TABLE.assign(note="text"))
    model = make_pipeline(make_column_transformer(("passthrough", [*"abc"])), LogisticRegression())
    found = certify_holdout(model.fit(table, CODES), (table, CODES))
    assert found.rigorous and found.settings["errors"] == (model.predict(table) != CODES).sum()
    assert (
        found.covers(model)
        and errors(model, (library(TABLE[[*"dcba"]].assign(note="text")), CODES))
        == found.settings["errors"]
    )


def test_batches_of_tables_are_matched_with_the_first():
    batches = [(TABLE[:150], Y[:150]), (TABLE[150:][[*"dcba"]], Y[150:])]
    assert errors(FIRST_THREE, batches) == WRONG.sum()


def test_polars_has_an_order_of_categories_only_in_an_enum():
    order = ["oak", "ash", "elm"]
    words = np.array(order)[CODES]
    assert errors(FIRST_THREE, (X, pl.Series(words, dtype=pl.Enum(order)))) == WRONG.sum()
    with pytest.raises(ValueError, match="classes="):
        certify_holdout(FIRST_THREE, (X, pl.Series(words, dtype=pl.Categorical)))
    with pytest.raises(ValueError, match="collect"):
        certify_holdout(FIRST_THREE, (pl.from_pandas(TABLE).lazy(), Y))


def test_inputs_and_labels_must_agree_on_their_rows():
    labels, shuffled = pd.Series(CODES), TABLE.sample(frac=1, random_state=0)
    for data in ((shuffled, labels), (TABLE[100:200], labels[200:])):
        with pytest.raises(ValueError, match=r"disagree on their rows.*y\.loc.*to_numpy"):
            certify_holdout(FIRST_THREE, data)
    assert errors(FIRST_THREE, (shuffled, labels.loc[shuffled.index])) == WRONG.sum()
    assert (
        errors(FIRST_THREE, (TABLE[100:].reset_index(drop=True), labels[100:])) == WRONG[100:].sum()
    )


def test_rows_are_copies_if_their_inputs_are():
    random = np.random.default_rng(0)
    rows = np.repeat(np.arange(300), random.integers(1, 4, 300))
    noisy = np.where(random.random(len(rows)) < 0.3, 0, CODES[rows])
    with_ids = {"x": X[rows], "id": torch.arange(len(rows)), "label": noisy}
    for data in ((X[rows], noisy), with_ids):
        for found in (certify_holdout(FIRST_THREE, data), gaussian(lambda: Named(4, 3), data)):
            assert not found.rigorous and "copies of others" in found.warnings[0]


class Named(nn.Linear):
    def forward(self, x):
        return super().forward(x)


@pytest.mark.slow
def test_xgboost_gives_the_errors_of_its_own_calls():
    xgboost = pytest.importorskip("xgboost")
    for objective in ("multi:softprob", "multi:softmax"):
        settings = {"objective": objective, "num_class": 3, "nthread": 1}
        booster = xgboost.train(settings, xgboost.DMatrix(TABLE[:100], CODES[:100]), 5)
        own = booster.predict(xgboost.DMatrix(TABLE[100:]))
        expected = ((own.argmax(1) if own.ndim > 1 else own) != CODES[100:]).sum()
        for library in LIBRARIES.values():
            found = certify_holdout(
                booster, (library(TABLE[100:].reset_index(drop=True)), CODES[100:])
            )
            assert found.rigorous and found.settings["errors"] == expected and found.covers(booster)
    binary = xgboost.train({"objective": "binary:logistic"}, xgboost.DMatrix(TABLE, CODES > 0), 5)
    assert "single_output=" in certify_holdout(binary, (TABLE, CODES > 0)).warnings[0]
    expected = ((binary.predict(xgboost.DMatrix(TABLE)) > 0.5) != (CODES > 0)).sum()
    assert errors(binary, (TABLE, CODES > 0), single_output="probability") == expected
    wrapped = xgboost.XGBClassifier(n_estimators=5).fit(TABLE[:100], CODES[:100])
    expected = (wrapped.predict(TABLE) != CODES).sum()
    assert errors(wrapped, (TABLE, pd.Series(WORDS[CODES], dtype="category"))) == expected


@pytest.mark.slow
def test_lightgbm_gives_the_errors_of_its_own_calls_or_the_remedy():
    lightgbm = pytest.importorskip("lightgbm")
    settings = {"objective": "multiclass", "num_class": 3, "verbose": -1, "learning_rate": 1}
    train, valid = (
        lightgbm.Dataset(TABLE[rows], CODES[rows]) for rows in (slice(100), slice(100, 200))
    )
    stopping = {"valid_sets": [valid], "callbacks": [lightgbm.early_stopping(20, verbose=False)]}
    booster = lightgbm.train(settings, train, keep_training_booster=True, **stopping)
    held, expected = (
        (TABLE[200:], CODES[200:]),
        (booster.predict(TABLE[200:]).argmax(1) != CODES[200:]).sum(),
    )
    with pytest.raises(ValueError, match="Save the model and load it again"):
        certify_holdout(booster, held)
    assert errors(lightgbm.Booster(model_str=booster.model_to_string()), held) == expected
    best = booster.best_iteration
    assert errors(lambda x: booster.predict(x, num_iteration=best), held) == expected
    wrapped = lightgbm.LGBMClassifier(verbose=-1).fit(TABLE[:200], WORDS[CODES[:200]])
    for library in LIBRARIES.values():
        table = library(TABLE)
        assert (
            errors(wrapped, (table, WORDS[CODES])) == (wrapped.predict(TABLE) != WORDS[CODES]).sum()
        )
    for model in (wrapped, lightgbm.Booster(model_str=booster.model_to_string())):
        with pytest.raises(ValueError, match="reads columns by position"):
            certify_holdout(model, (TABLE[[*"badc"]], WORDS[CODES]), classes=WORDS)
