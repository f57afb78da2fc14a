"""The errors that are counted are those of the user's own object, on one example at a time."""

import copy
import json
import subprocess
import sys
import warnings
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn
from torch.utils.data import DataLoader, default_collate

from pacgibbs import Certificate, certify_gaussian, certify_holdout
from pacgibbs.support.randomness import seeded, stream
from tests.conftest import Function, blobs

pytestmark = pytest.mark.filterwarnings("ignore::pacgibbs.CertificateWarning")
X, Y = blobs(300, 3)
ERRORS = int((X[:, :3].argmax(1) != Y).sum())
WORDS = np.array(["oak", "ash", "elm"])
gaussian = partial(certify_gaussian, epochs=30, lr=0.05, posterior_steps=2, device="cpu")


class Forgetful:
    """Its copies lose the round at which it stopped, as a LightGBM Booster's do."""

    def __init__(self, best=None):
        self.best = best

    def __deepcopy__(self, memo):
        return Forgetful()

    def predict(self, x):
        return np.asarray(x)[:, : self.best or 3].argmax(1)


def test_a_copy_that_loses_something_is_refused_and_not_covered():
    with pytest.raises(ValueError, match="copying loses something"):
        certify_holdout(Forgetful(2), (X, Y))
    found = certify_holdout(Forgetful(), (X, Y))
    assert found.rigorous and found.covers(Forgetful()) and not found.covers(Forgetful(2))
    with pytest.raises(ValueError, match="does not fit"):
        Certificate.from_json(found.to_json(), Forgetful(2))


def normalised(x):
    return ((x - x.mean(0)) / (x.std(0) + 1e-6))[:, :3]  # NaN for a lone row


def by_batch_late(x):
    """Only rows that come after the first blocks depend on their neighbours."""
    return torch.where(x[:, 3:] > 50, x[:, :3] - x[:, :3].mean(0), x[:, :3])


def needs_two(function):
    return lambda x: function(x) if len(x) > 1 else 1 / 0


FORMS = {
    "arrays": lambda x, y: (x, y),
    "examples": lambda x, y: list(zip(x, y, strict=True)),
    "loader": lambda x, y: DataLoader(list(zip(x, y, strict=True)), 64),
    "batches": lambda x, y: [(x[i : i + 64], y[i : i + 64]) for i in range(0, len(y), 64)],
    "collate_fn": lambda x, y: DataLoader(
        list(zip(x, y, strict=True)), 64, collate_fn=lambda rows: default_collate(rows)
    ),
}


@pytest.mark.filterwarnings("ignore:std")
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("wrapped", [Function, lambda f: lambda x: f(x).argmax(1)])
@pytest.mark.parametrize("function", [normalised, needs_two(normalised), by_batch_late])
def test_a_prediction_that_depends_on_its_batch_is_refused_in_any_form(form, wrapped, function):
    x = torch.cat([X, X + torch.tensor([0, 0, 0, 100]) + 0.01])
    with pytest.raises(ValueError, match="other examples in its batch"):
        certify_holdout(wrapped(function), form(x, Y.repeat(2)))


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_model_that_cannot_take_one_example_is_tried_in_other_groupings(form):
    found = certify_holdout(Function(needs_two(lambda x: x[:, :3])), form(X, Y))
    assert found.rigorous and found.settings["errors"] == ERRORS


def test_a_check_that_cannot_run_is_a_doubt():
    def distinct_rows_only(x):
        assert len(x.unique(dim=0)) > 1
        return x[:, :3]

    time_first = [[X[i : i + 50].T, Y[i : i + 50]] for i in range(0, 300, 50)]
    for model, data in ((distinct_rows_only, (X, Y)), (lambda x: x.T[:, :3], iter(time_first))):
        found = certify_holdout(Function(model), data)
        assert not found.rigorous and "could not be tried" in found.warnings[0]


def test_padding_in_ready_made_batches_is_noticed():
    rows = [(X[i, : 2 + i % 3] + 9, Y[i]) for i in sorted(range(300), key=lambda i: i % 3)]

    def padded(some):
        return nn.utils.rnn.pad_sequence([x for x, _ in some], True), Y[: len(some)]

    batches = list(DataLoader(rows, 70, collate_fn=padded))
    summed, averaged = (
        Function(lambda x, f=f: f(x, 1, True) * torch.arange(3)) for f in (torch.sum, torch.mean)
    )
    assert certify_holdout(summed, batches).rigorous
    assert "batched alone" in certify_holdout(averaged, batches).warnings[0]


class Adapted(nn.Linear):
    """A low-rank adapter, which `eval()` merges into the frozen weights."""

    def __init__(self):
        super().__init__(4, 3)
        self.requires_grad_(False)
        self.down, self.up = nn.Parameter(torch.eye(4)), nn.Parameter(torch.zeros(3, 4))
        self.merged = False

    def train(self, mode=True):
        self.weight.data += (int(not mode) - self.merged) * (self.up @ self.down).data
        self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.down.T @ self.up.T)


@pytest.mark.parametrize("mode", [True, False])
def test_an_adapter_that_eval_merges_learns_from_either_mode(mode):
    with seeded(stream(0)):
        model = Adapted().train(mode)
    found = gaussian(model, (X, Y), independent_weights=True)
    assert found.rigorous and found.empirical_risk < 0.1 and found.model.merged
    for text in (found.to_json(), found.to_json(frozen=False)):
        assert torch.equal(Certificate.from_json(text, model).model(X), found.model(X))
    trained = copy.deepcopy(found.model).train()
    before = copy.deepcopy(trained.state_dict())
    assert certify_holdout(trained, (X, Y)).covers(trained) and not trained.merged
    assert all(map(torch.equal, before.values(), trained.state_dict().values()))


class Switched(nn.Linear):
    noise = 1.0

    def eval(self):
        self.noise = 0.0
        return super().eval()

    def forward(self, x):
        return super().forward(x + self.noise * torch.randn_like(x))


def test_a_models_own_eval_is_called_and_undone():
    model = Switched(4, 3)
    assert certify_holdout(model, (X, Y)).rigorous and model.noise == 1 and model.training
    assert gaussian(lambda: Switched(4, 3), (X, Y)).empirical_risk < 0.15


def test_a_lazy_batch_normalisation_is_trained():
    found = gaussian(
        lambda: nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.LazyLinear(3)), (X, Y)
    )
    assert found.rigorous and found.empirical_risk < 0.1


@pytest.mark.parametrize("x", [X.double().numpy(), X.double(), pd.DataFrame(X.numpy()), X.tolist()])
def test_the_returned_model_takes_the_very_data_that_it_was_certified_on(x):
    trained = gaussian(lambda: nn.Linear(4, 3), (x, Y))
    held = certify_holdout(Function(lambda x: x[:, :3].softmax(1)), (x, Y))
    restored = Certificate.from_json(trained.to_json(), nn.Linear(4, 3))
    assert (held.model(x).argmax(1) != Y).sum() == ERRORS and type(trained.model) is nn.Linear
    assert torch.equal(trained.model(x), trained.model(X)) and torch.equal(
        restored.model(x), trained.model(X)
    )
    assert trained.model(X.clone().requires_grad_()).grad_fn is not None


SETTINGS = """
import json, torch, pacgibbs
backends, x = torch.backends, torch.randn(99, 4)
seen = set()

class Net(torch.nn.Linear):
    flags = False

    def forward(self, x):
        seen.add((backends.cudnn.conv.fp32_precision, backends.mkldnn.matmul.fp32_precision))
        if self.flags:
            with backends.cudnn.flags(enabled=False):
                return super().forward(x)
        return super().forward(x)

def certify():
    pacgibbs.certify_holdout(Net(4, 2), (x, x[:, 0] > 0))
    pacgibbs.certify_gaussian(lambda: Net(4, 2), (x, x[:, 0] > 0), epochs=1, posterior_steps=1)

def reached():  # by the root's setting. In torch 2.11 it never is.
    backends.fp32_precision = "ieee"
    own, backends.fp32_precision = backends.cudnn.conv.fp32_precision, "none"
    return own

before = reached()
certify()
found = [reached() == before]
torch.set_float32_matmul_precision("medium")
with pacgibbs.support.precision.exact_float32():
    found.append(backends.mkldnn.matmul.fp32_precision)
Net.flags = True
certify()
found += [torch.get_float32_matmul_precision(), backends.mkldnn.matmul.fp32_precision]
print(json.dumps([*found, backends.cudnn.allow_tf32, backends.cudnn.fp32_precision]))
"""


def test_torchs_settings_are_overruled_inside_a_call_and_work_as_before_after_it():
    done = subprocess.run([sys.executable, "-c", SETTINGS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [True, "ieee", "medium", "bf16", True, "none"]


def fitted(labels):
    """A pipeline whose predictions are those of the highest of the first three columns."""
    model = make_pipeline(StandardScaler(with_mean=False, with_std=False), LogisticRegression())
    model.fit(X.numpy(), labels[Y])
    order = [list(labels).index(each) for each in model.classes_]
    model[-1].coef_, model[-1].intercept_ = np.eye(3, 4)[order], np.zeros(3)
    return model


CODES = np.arange(3)
# Each gives a predictor, from the names of the classes. The first five are ordinary.
PREDICTORS = {
    "module": lambda names: Function(lambda x: x[:, :3]),
    "scores": lambda names: lambda x: np.asarray(x)[:, :3],
    "labels": lambda names: lambda x: names[np.asarray(x)[:, :3].argmax(1)],
    "pipeline": fitted,
    "probabilities": lambda names: fitted(names).predict_proba,
    "codes": lambda names: lambda x: np.asarray(x)[:, :3].argmax(1),
    "pipeline on codes": lambda names: fitted(CODES),
    "forgetful": lambda names: Forgetful(2),
    "by batch": lambda names: Function(lambda x: x[:, :3] - x[:, :3].mean(0)),
}
NAMES = {
    "numbers": CODES,
    "floats": 1.0 * CODES,
    "from one": CODES + 1,
    "tens": 10 * CODES + 10,
    "digits": CODES.astype(str),
    "words": WORDS,
}


@settings(max_examples=150)
@given(
    st.sampled_from(list(PREDICTORS)),
    st.sampled_from([*FORMS, "numpy", "pandas", "categorical"]),
    st.sampled_from(list(NAMES)),
    st.sampled_from([None, 0, 1]),
    st.booleans(),
)
@example("module", "batches", "words", None, True)
@example("codes", "arrays", "tens", 0, False)
def test_any_predictor_data_and_labels_give_the_right_count_or_no_guarantee(
    predictor, form, naming, absent, declared
):
    names, kept = NAMES[naming], ((-1 if absent is None else absent) != Y).nonzero()[:80, 0]
    x, codes = X[kept], Y[kept].numpy()
    labels, model = names[codes], PREDICTORS[predictor](names)
    if form == "categorical":  # in the model's order, but only of the classes that occur
        data = x.numpy(), pd.Series(pd.Categorical(labels, names[np.unique(codes)]))
    elif form in ("numpy", "pandas"):
        data = (
            (x.numpy(), labels) if form == "numpy" else (pd.DataFrame(x.numpy()), pd.Series(labels))
        )
    else:
        data = FORMS[form](x, labels.tolist() if labels.dtype.kind == "U" else labels)
    order = sorted(names) if predictor == "probabilities" else names
    ordinary = predictor in list(PREDICTORS)[:5] and (declared or naming == "numbers")
    try:
        with warnings.catch_warnings(action="ignore"):
            found = certify_holdout(model, data, classes=order if declared else None)
    except ValueError:
        assert not ordinary
        return
    assert found.rigorous or not ordinary
    right = (x[:, :3].argmax(1).numpy() != codes).sum()
    assert not found.rigorous or (
        found.settings["errors"] == right and predictor not in list(PREDICTORS)[7:]
    )
