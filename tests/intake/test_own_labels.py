"""A loss is shown the model's own outputs, and the labels as the user has them."""

import json
import tempfile
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

from pacgibbs import (
    Certificate,
    certify_annealed,
    certify_gaussian,
    certify_holdout,
    evaluate,
    sweep,
)
from pacgibbs.support.printing import chance, rounded_up
from pacgibbs.support.randomness import seeded, stream
from tests.conftest import blobs

pytestmark = pytest.mark.filterwarnings("ignore::pacgibbs.CertificateWarning")
NAMES = [[0, 1, 2], [2, 0, 1], [-1, 0, 1], [10, 30, 20], [0.5, 1.5, 2.5], ["ox", "cat", "a bee"]]
HEADS = [nn.Identity(), nn.Softmax(1), nn.LogSoftmax(1), nn.Sigmoid()]
CALLS = ["holdout", "gaussian", "annealed", "sgld sweep", "annealed sweep", "evaluate"]


def risk_and_model(call, factory, data, **options):
    """The empirical risk that a call reports, and the model behind it."""
    if call == "evaluate":
        model = factory()
        return evaluate(model, data, measures=[], **options).empirical_risk[0], model
    if call.endswith("sweep"):
        length = {"epochs": 1} if call == "sgld sweep" else {"method": "annealed", "steps": 20}
        with tempfile.TemporaryDirectory() as folder:
            found = sweep(factory, data, alphas=[1e4], seeds=1, records=folder, **length, **options)
            return found.table.empirical_risk[0], found.model(0)
    if call == "holdout":
        found = certify_holdout(factory(), data, per_class=bool(options["classes"]), **options)
    elif call == "gaussian":
        found = certify_gaussian(factory, data, prior_ratio=0, posterior_steps=5, **options)
    else:
        found = certify_annealed(factory, data, steps=20, **options)
    Certificate.from_json(found.to_json(), factory()).verify(data, loss=options["loss"])
    return found.empirical_risk, found.model


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from(NAMES),
    st.sampled_from([np.asarray, list, lambda y: y[:, None], lambda y: y.astype(object)]),
    st.booleans(),
    st.sampled_from(HEADS),
    st.sampled_from(CALLS),
)
def test_the_risk_is_the_loss_computed_by_hand(workers_here, names, form, declared, head, call):
    x, places = blobs(60, 3)
    y = form(np.array(names)[places])
    shape, costs = np.shape(y)[1:], dict(zip(names, (1, 0.5, 0.25), strict=True))

    def loss(outputs, labels):
        assert labels.shape[1:] == shape and outputs.shape[1:] == (3,)
        assert (outputs >= 0).all() or not isinstance(head, nn.Softmax | nn.Sigmoid)
        given = labels.reshape(-1).tolist()
        own = torch.tensor([names.index(label) for label in given])
        return (outputs.argmax(1) != own) * torch.tensor([costs[label] for label in given])

    def factory():
        with seeded(stream(0)):
            return nn.Sequential(nn.Linear(4, 3), head)

    try:
        risk, model = risk_and_model(
            call, factory, (x, y), loss=loss, classes=names if declared else None
        )
    except ValueError as error:
        assert not declared and "classes=[...]" in str(error) and "raised" not in str(error)
        return
    assert risk == pytest.approx(float(loss(model(x), np.asarray(y)).mean()), abs=1e-6)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("flat_outputs", [False, True])
def test_a_regressions_shapes_and_types_reach_the_loss(call, flat_outputs, workers_here):
    x = blobs(80, 2)[0].double()
    y = 0.1 + x[:, 0] if flat_outputs else 0.1 + x[:, :1]

    def loss(outputs, targets):
        if outputs.shape[1:] != y.shape[1:] or targets.shape[1:] != y.shape[1:]:
            raise AssertionError("another shape")
        assert outputs.dtype == targets.dtype == torch.float64
        return (outputs - targets).abs().div(9).clamp_max(1).flatten()

    def factory():
        return nn.Sequential(nn.Linear(4, 1), nn.Flatten(0 if flat_outputs else 1)).double()

    risk, model = risk_and_model(call, factory, (x, y), loss=loss, classes=None)
    assert risk == pytest.approx(float(loss(model(x), y).mean().detach()))


def test_a_loss_that_wants_positions_is_told_what_it_gets():
    x, y = blobs(50, 3)
    with pytest.raises(ValueError, match=r"labels as you have them, such as '.'"):
        certify_holdout(
            nn.Linear(4, 3), (x, np.array([*"abc"])[y]), loss=lambda p, y: torch.eye(3)[y, 0]
        )


def test_a_loss_with_a_memory_is_refused():
    def loss(outputs, labels):
        calls.append(len(labels))
        return torch.full((len(labels),), float(calls.count(100) > 2))

    calls = []
    with pytest.raises(ValueError, match=r"not what was counted|depends on the others"):
        certify_holdout(nn.Linear(4, 3), blobs(100, 3), loss=loss)


def test_many_classes_need_no_table_of_costs():
    rows = []

    def loss(outputs, labels):
        rows.append(len(labels))
        return outputs.argmax(1) != labels

    x, y = blobs(100, 3)
    table = evaluate(nn.Linear(4, 600), (x, y), measures=["risk"], loss=loss)
    assert sum(rows) < 10 * 600 and table.risk[0] == pytest.approx(1, abs=0.05)


@given(st.floats(0, 1), st.integers(0, 8))
def test_a_printed_bound_is_the_least_that_is_not_below_it(bound, digits):
    shown = Fraction(f"{rounded_up(bound, digits):.{digits}f}")
    assert 0 <= shown - Fraction(repr(bound)) < Fraction(1, 10**digits)


def test_no_view_of_a_sweep_or_a_certificate_understates(tmp_path, workers_here):
    found = sweep(
        lambda: nn.Linear(4, 3),
        blobs(150, 3),
        alphas=[200],
        seeds=1,
        method="annealed",
        steps=60,
        records=tmp_path,
    )
    bound = found.table.bound[0]
    assert f"{rounded_up(bound):g}" in repr(found)
    assert all(f"${rounded_up(bound, n):.{n}f} " in found.to_latex(n) for n in range(1, 7))
    assert chance(0.1 / 3) == "0.0333334" and chance(0.05) == "0.05"
    assert "0.0333334" in repr(certify_holdout(nn.Linear(4, 3), blobs(50, 3), 0.1 / 3))


@pytest.mark.parametrize("others", [0, np.nan, 31.7])
def test_a_standardised_column_gives_no_row_away(others):
    x, y = blobs(400, 2)
    x = x.double()
    x[:, 3] = others
    x[::133, 3] = 1234.567

    class Filled(nn.Linear):
        def forward(self, x):
            return super().forward(x.nan_to_num())

    short = {"epochs": 1, "posterior_steps": 0, "independent_examples": True}
    found = certify_gaussian(lambda: Filled(4, 2), (x, y), standardise=True, **short)
    mean, scale = float(found.model.mean[3]), float(found.model.scale[3])
    assert np.log2(scale) % 1 == 0 and (4 * mean / scale) % 1 == 0 and abs(mean / scale) < 8
    assert "1234" not in json.dumps(json.loads(found.to_json())["settings"])
