"""Another model, the same, or cannot be told: each only on its evidence."""

import copy
import json
import pickle
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from pacgibbs import Certificate, CertificateWarning, certify_holdout
from pacgibbs.support.randomness import seeded, stream
from tests import across_pythons
from tests.conftest import Function
from tools.notebooks import ROOT

STORED = ROOT / "tests" / "stored"
# In a narrow band, where hardly a made-up input falls.
X = 137 + 3 * torch.randn(400, 2, generator=stream("band"))
DATA = X, X[:, 0] > 138
CODE = """
import torch

def helper(x):
    near = ((x[:, 1] - 137).abs() < 2) * ((x[:, 0] - 137).abs() < 9)
    return x[:, 0] - {constant} + {helper} * near

class Rule(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.shift, self.{name} = {setting}, {history}

    def forward(self, x):
        score = helper(x) + self.shift
        if {looks} and bool(((x - 137).abs() < 30).all()):
            score = score + {branch}
        return {temperature} * torch.stack([-score, score], 1)

class Estimator:
    def __init__(self):
        self.rule = Rule()

    def predict(self, x):
        return self.rule(x).argmax(1).numpy()

MODELS = dict(module=Rule(), estimator=Estimator(), function=lambda x: Rule()(x).argmax(1))
"""
USUAL = dict(constant=138.0, helper=0.0, setting=0.0, branch=0.0, temperature=1.0)
USUAL |= dict(name="history", history=[])


def written(kind, looks, **edit):
    exec(CODE.format(**USUAL | edit, looks=looks), names := {"__name__": "__main__"})
    return names["MODELS"][kind]


def predictions(model):
    found = torch.as_tensor(getattr(model, "predict", model)(X))
    return found.argmax(1) if found.ndim > 1 else found


def verdict(certificate, model, data=None):
    with warnings.catch_warnings(record=True, action="always") as said:
        covered = certificate.covers(model, data)
    return "same" if covered else "untold" if said else "another"


def opened(text, model, data=None):
    with warnings.catch_warnings(action="ignore"):
        try:
            return "same" if Certificate.from_json(text, model, data).rigorous else "untold"
        except ValueError:
            return "another"


def all_verdicts(certificate, model):
    """Without the data, and with them."""
    text = certificate.to_json()
    return [
        {
            verdict(certificate, model, data),
            verdict(Certificate.from_json(text), model, data),
            opened(text, model, data),
        }
        for data in (None, DATA)
    ]


KINDS = st.sampled_from(["module", "estimator", "function"])


@settings(max_examples=24)
@given(
    KINDS,
    st.sampled_from(["constant", "helper", "setting", "branch"]),
    st.floats(3, 8),
    st.booleans(),
)
def test_an_edit_that_changes_a_tenth_of_the_predictions_is_never_covered(kind, part, size, looks):
    looks |= part == "branch"
    model, edited = written(kind, looks), written(kind, looks, **{part: USUAL[part] + size})
    assert (predictions(model) != predictions(edited)).float().mean() >= 0.1
    without, with_data = all_verdicts(certify_holdout(model, DATA), edited)
    assert "same" not in without and with_data == {"another"}


HARMLESS = st.fixed_dictionaries(
    {},
    optional={
        "name": st.sampled_from(["version", "path", "log"]),
        "history": st.lists(st.integers(), max_size=2),
        "temperature": st.floats(0.1, 10),
        "constant": st.just("69.0 - 69.0"),
    },
)


@settings(max_examples=16)
@given(KINDS, HARMLESS, st.booleans())
def test_an_edit_that_changes_no_prediction_is_never_another_model(kind, edit, looks):
    certificate = certify_holdout(written(kind, looks), DATA)
    without, with_data = all_verdicts(certificate, written(kind, looks, **edit))
    assert "another" not in without and with_data == {"same"}
    if kind == "module" and not looks and not edit.keys() & {"temperature", "constant"}:
        assert without == {"same"}


@pytest.mark.parametrize(
    "look",
    [
        lambda x: x.sum().item() > 0,
        lambda x: bool(x[0, 0]),
        lambda x: x.numpy().max() > 0,
        lambda x: np.sum(np.asarray(x)) > 0,
        lambda x: x.tolist(),
        lambda x: len(x[x > 0]),
        lambda x: len(x.nonzero()),
        lambda x: torch.equal(x, -x),
        lambda x: 5 in x,
    ],
)
def test_a_module_whose_python_reads_its_input_needs_the_data(look):
    model = Function(lambda x: (look(x), x - 137)[1])
    assert opened(text := certify_holdout(model, DATA).to_json(), model) == "untold"
    assert opened(text, model, DATA) == "same"


def test_a_module_may_read_its_own_constant_but_not_differ_in_it():
    def cutting(cut):
        return Function(lambda x: (x[:, :1] > cut.item()) * 2.0 - 1)

    text = certify_holdout(cutting(torch.tensor(138.0)), DATA).to_json()
    assert [opened(text, cutting(torch.tensor(c))) for c in (138.0, 137.0)] == ["same", "untold"]


def test_a_branch_on_the_length_of_an_input_needs_the_data():
    def model(limit):
        return Function(lambda x: x.mean(1) * (-1 if x.shape[1] == limit else 1))

    data = [row.expand(3 + i % 2, 2) for i, row in enumerate(X)], DATA[1]
    assert opened(certify_holdout(model(0), data).to_json(), model(4)) == "untold"


def test_the_same_number_of_errors_on_other_examples_is_another_model():
    first, second = X[~DATA[1]][:2, 0]
    one, other = (lambda x, v=v: (x[:, 0] > 138) | (x[:, 0] == v) for v in (first, second))
    text = certify_holdout(one, DATA).to_json()
    assert opened(text, other, DATA) == "another"
    assert opened(text, one, (X.flip(0), DATA[1].flip(0))) == "same"


def test_verify_settles_what_could_not_be_told_and_no_example_is_kept():
    issued = certify_holdout(rule := across_pythons.high, data := (X.numpy(), DATA[1]))
    with pytest.warns(CertificateWarning, match="cannot be told.*`data`"):
        found = Certificate.from_json(issued.to_json(), rule)
    assert not found.rigorous and "NOT A GUARANTEE" in repr(found)
    assert found.to_json() == issued.to_json()
    found.verify(data)
    assert found == issued and found.covers(rule)
    assert X[0].numpy().tobytes() not in (pickled := pickle.dumps(issued))
    assert verdict(pickle.loads(pickled), rule) == "untold"
    with pytest.raises(ValueError, match="not the 400 examples"):
        issued.covers(rule, (X.numpy() + 1, DATA[1]))


class Adapted(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.down, self.up, self.spare = (
            nn.Linear(*shape, False) for shape in ((2, 1), (1, 2), (2, 2))
        )
        self.spare.requires_grad_(False)
        self.config = SimpleNamespace(merged=False)

    def forward(self, x):
        return super().forward(x) + (0 if self.config.merged else self.up(self.down(x)))


def test_a_merged_adapter_is_told_by_the_data_and_an_unused_tensor_does_not_count():
    with seeded(stream(0)):
        model, fresh, plain = Adapted(), Adapted(), nn.Linear(2, 2)
    data = X - 137, DATA[1]
    text, in_place = certify_holdout(model, data).to_json(frozen=False), copy.deepcopy(model)
    assert opened(text, fresh) == "same"
    in_place.weight.data += (model.up.weight @ model.down.weight).detach()
    in_place.config.merged, plain.weight, plain.bias = True, in_place.weight, in_place.bias
    for merged in (in_place, plain):
        assert (opened(text, merged), opened(text, merged, data)) == ("untold", "same")
    assert opened(text, nn.Linear(2, 2), data) == opened(text, nn.Linear(3, 2)) == "another"


def test_certificates_open_in_the_script_for_another_python(tmp_path):
    across_pythons.main("save", tmp_path)
    across_pythons.main("open", tmp_path)


@pytest.mark.parametrize("path", sorted(STORED.glob("certificate_*.json")), ids=lambda p: p.stem)
def test_every_stored_certificate_opens_with_all_its_fields(path):
    stored, found = json.loads(path.read_text()), Certificate.from_json(path)
    for name in stored.keys() - {"format", "checksum"}:
        value = getattr(found, name, None) if hasattr(found, name) else getattr(found, f"_{name}")
        value = list(value.items()) if name == "class_bounds" else value
        assert json.loads(json.dumps(value)) == stored[name]
    assert not {"held", "digests", "responses"} & json.loads(found.to_json())["behaviour"].keys()


@pytest.mark.parametrize("name", ["3", "3_function", "4", "4_function"])
def test_formats_3_and_4_verify_and_are_then_written_as_format_5(name):
    path, data = STORED / f"certificate_format_{name}.json", (across_pythons.X, across_pythons.Y)
    model = across_pythons.high if "function" in name else nn.Linear(2, 2)
    assert opened(path, model, data) == "same"
    with pytest.warns(CertificateWarning, match="`data`"):
        old = Certificate.from_json(path, model)
    assert not old.rigorous
    old.verify(data)
    assert old == Certificate.from_json(path) and old.rigorous
    assert opened(old.to_json(), model) == ("untold" if "function" in name else "same")
    assert opened(old.to_json(), model, data) == "same"
