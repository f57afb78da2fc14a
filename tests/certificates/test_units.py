"""Certificates that do not depend on the unit of the inputs, and what they say when they fail."""

import math

import numpy as np
import pytest
import torch
from scipy.special import logsumexp
from scipy.stats import binom
from torch import nn

from pacgibbs import CertificateWarning, certify_annealed, certify_gaussian, kl_inverse
from pacgibbs.certificates import units
from pacgibbs.data import DATASETS, Data, load
from pacgibbs.experiments import features
from pacgibbs.experiments.feature_family import PREPARED, USUAL_DESIGN, Preparation
from pacgibbs.small_data.generic import log_kl_moment
from pacgibbs.support import progress
from tests.conftest import blobs

X, Y = blobs(300, 3)
METHODS = {
    "gaussian": lambda *given: certify_gaussian(*given, prior_ratio=0, posterior_steps=200),
    "annealed": lambda *given: certify_annealed(*given, steps=400),
}


def linear():
    return nn.Linear(4, 3)


@pytest.mark.parametrize("method", METHODS)
def test_units_that_differ_by_a_power_of_two_give_one_certificate(method):
    small, large = (METHODS[method](linear, (X * unit, Y)) for unit in (2.0**-9, 2.0**11))
    assert small.bound == pytest.approx(large.bound) and small.bound < 0.35 and small.rigorous
    assert torch.allclose(small.model.weight, 2**20 * large.model.weight)


def test_the_choice_of_a_unit_is_paid_for():
    found = METHODS["gaussian"](linear, (X / 500, Y))
    # One of 64 powers, for one of the 2 tensors, out of a share of 1/9. Then the scales and the
    # form.
    choices = (
        math.log(9 * 64 * 2) + len(found.settings["layer_scales"]) * math.log(32) + math.log(8)
    )
    nats = found.complexity + choices + math.log(2 * math.sqrt(300) / 0.05)
    assert found.bound == pytest.approx(kl_inverse(found.empirical_risk, nats / 300))


def test_maurers_constant_leaves_room_for_the_priors_in_other_units():
    n = np.unique([*range(units.LEAST_EXAMPLES, 2000), *np.geomspace(2000, 1e9, 200).round()])
    assert (log_kl_moment(n) + 2 * math.log(1 + 1 / 9) <= np.log(2 * np.sqrt(n))).all()
    k = np.arange(6)
    assert log_kl_moment(5) == pytest.approx(logsumexp(binom.logpmf(k, 5, k / 5)))


@pytest.mark.parametrize("name", DATASETS)
def test_the_committed_certificates_inputs_keep_their_unit(name):
    images = load(Data(name, "sample"), fixed_scale=True)[0].images
    sizes = [units._size(torch.from_numpy(part)) for part in np.array_split(images, 240)]
    sizes.extend(
        units._size(
            features.of_images((torch.tensor(images[:8]) + 1) / 4, preparation, USUAL_DESIGN)
        )
        for preparation in (Preparation(), PREPARED[name][0])
    )
    assert not any(units._power(size) for size in sizes)


def test_a_model_that_has_learned_nothing_says_so():
    with pytest.warns(CertificateWarning, match="learned nothing"):
        found = METHODS["gaussian"](linear, (X, Y.flip(0)))
    assert "prior_ratio=0.5" in str(found.explain())
    assert not METHODS["gaussian"](linear, (X, Y)).warnings


def test_a_long_call_says_so_once_and_a_short_one_does_not(monkeypatch, capsys):
    METHODS["annealed"](linear, (X, Y))
    assert "minutes" not in "".join(capsys.readouterr())
    clock = iter(range(0, 10**9, 5))
    monkeypatch.setattr(progress.time, "monotonic", lambda: next(clock))
    METHODS["annealed"](linear, (X, Y))
    assert "".join(capsys.readouterr()).count("`steps` or `seconds`") == 1
