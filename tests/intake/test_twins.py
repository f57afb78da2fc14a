"""A model, and a twin that computes the same function in another form, get the same results."""

import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune

from pacgibbs import certify_annealed, certify_gaussian, certify_holdout, evaluate, sweep
from pacgibbs.engine.traits import BUILT_IN
from pacgibbs.support.randomness import seeded, stream
from tests.conftest import blobs

pytestmark = pytest.mark.filterwarnings(
    "ignore::pacgibbs.CertificateWarning", "ignore::FutureWarning"
)
DATA, TEST = blobs(90, 2), blobs(50, 2, seed=1)


def body(outputs=3, seed=0):
    with seeded(stream(seed)):
        return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, outputs))


class Then(nn.Module):
    def __init__(self, body, head):
        super().__init__()
        self.body, self.head = body, head

    def forward(self, x):
        return self.head(self.body(x))


HEADS = {
    "softmax": (3, nn.Softmax(1)),
    "log-softmax": (3, lambda z: functional.log_softmax(z, dim=-1)),
    "the logarithm of a softmax": (3, lambda z: z.softmax(1).log()),
    "a sigmoid for each class": (3, torch.sigmoid),
    "sigmoid": (1, lambda z: z.sigmoid().squeeze(1)),
    "log-sigmoid": (1, nn.LogSigmoid()),
    "the logarithm of a sigmoid": (1, lambda z: z.sigmoid().log()),
    "softmax by hand": (3, lambda z: z.exp() / z.exp().sum(1, keepdim=True)),
    "log-softmax by hand": (3, lambda z: z - z.logsumexp(1, keepdim=True)),
}


@pytest.mark.parametrize("name", HEADS)
def test_a_head_changes_no_measure(name):
    outputs, head = HEADS[name]
    models = [Then(body(outputs, seed), head) for seed in (0, 1)]
    twins = [body(outputs, seed) for seed in (0, 1)]
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        table = evaluate([models[0], twins[0]], DATA, TEST, references=[models[1], twins[1]])
    lacking = ["path_norm"] if "by hand" in name else []
    assert set(BUILT_IN) <= set(table) and list(table.columns[table.isna().any()]) == lacking
    assert len(said) == len(table.attrs["reasons"]) == len(lacking)
    assert np.allclose(*table.drop(columns=lacking).to_numpy(), rtol=1e-4)
    errors = (certify_holdout(each, DATA).empirical_risk for each in (models[0], twins[0]))
    assert len(set(errors)) == 1


@pytest.mark.parametrize("name", ["softmax", "log-softmax", "log-sigmoid"])
def test_a_head_changes_no_training(name):
    outputs, head = HEADS[name]
    for certify, length in ((certify_annealed, "steps"), (certify_gaussian, "posterior_steps")):
        one, twin = (
            certify(lambda h=h: Then(body(outputs), h), DATA, prior_ratio=0, **{length: 60})
            for h in (head, nn.Identity())
        )
        assert one.bound == twin.bound < 0.8 and one.rigorous


class Masked(nn.Linear):
    def forward(self, x):
        return functional.linear(x, self.weight * self.mask, self.bias)


def masked(layer):
    layer.__class__ = Masked
    layer.register_buffer("mask", (layer.weight.abs() > 0.2).float())


FORMS = {
    "pruned": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "masked by hand": masked,
    "weight norm": parametrizations.weight_norm,
    "the older weight norm": nn.utils.weight_norm,
    "spectral norm": parametrizations.spectral_norm,
    "the older spectral norm": nn.utils.spectral_norm,
    "orthogonal": parametrizations.orthogonal,
}


@pytest.mark.parametrize("name", FORMS)
def test_measures_read_the_weights_in_use(name):
    def pair(seed):
        model, twin = body(seed=seed), body(seed=seed)
        FORMS[name](model[0])
        with torch.no_grad():
            model(DATA[0])
            layer = model.eval()[0]
            twin[0].weight.copy_((layer(torch.eye(4)) - layer.bias).T)
        return model, twin

    (model, twin), (start, twins_start) = pair(0), pair(1)
    before = model(DATA[0]), set(model.state_dict())
    references = [start, start.state_dict(), twins_start]
    table = evaluate([model, model, twin], DATA, TEST, references=references).to_numpy()
    assert np.allclose(table, table[-1], rtol=1e-3)
    assert torch.equal(model(DATA[0]), before[0]) and model.state_dict().keys() == before[1]


def test_each_model_is_read_when_it_is_handed_over():
    def loaded(seeds):
        shared = body()
        for seed in seeds:
            shared.load_state_dict(body(seed=seed).state_dict())
            yield shared

    found = evaluate(loaded((1, 2)), DATA, references=loaded((3, 4)))
    apart = [[body(seed=seed) for seed in seeds] for seeds in ((1, 2), (3, 4))]
    assert found.equals(evaluate(apart[0], DATA, references=apart[1]))


class Words(nn.Module):
    def __init__(self, bag=False):
        super().__init__()
        self.table = (nn.EmbeddingBag if bag else nn.Embedding)(6, 2, padding_idx=5)

    def forward(self, tokens):
        found = self.table(tokens)
        return found if found.ndim == 2 else found.sum(1)


TOKENS = torch.randint(6, (200, 9), generator=stream("tokens"))
TEXTS = TOKENS, (TOKENS == 0).sum(1) > 1


def test_a_padding_row_stays_at_zero_and_out_of_the_norms(tmp_path, workers_here):
    options = {"measures": ["par_norm"], "betas": [0.99], "alphas": [500], "seeds": 1, "epochs": 2}
    swept = sweep(Words, TEXTS, records=tmp_path, **options)
    models = [
        swept.model(0),
        certify_annealed(Words, TEXTS, steps=40).model,
        certify_gaussian(Words, TEXTS, epochs=2, posterior_steps=2).model,
    ]
    assert not any(each.table.weight[5].any() for each in models)
    own = float(models[0].table.weight.detach().square().sum())
    assert swept.table.measure_value[0] == pytest.approx(own)


def test_a_measure_that_cannot_be_had_leaves_the_rest_of_the_table():
    with pytest.warns(UserWarning, match="fisher_rao is NaN for model 'bag'"):
        table = evaluate({"bag": Words(bag=True), "sum": Words()}, TEXTS)
    assert table.isna().sum().sum() == 1 and "bag: fisher_rao" in table.attrs["reasons"]


def test_second_derivatives_go_through_attention():
    class Attending(nn.Module):
        def __init__(self, by_hand=False):
            super().__init__()
            self.by_hand, self.layer = by_hand, body(8)

        def forward(self, x):
            q = self.layer(x).view(-1, 1, 4, 2)
            if self.by_hand:
                return ((q @ q.mT / 2**0.5).softmax(-1) @ q).mean((1, 2))
            return functional.scaled_dot_product_attention(q, q, q).mean((1, 2))

    table = evaluate([Attending(), Attending(by_hand=True)], DATA)
    assert np.allclose(*table.to_numpy(), rtol=1e-4)
    short = {"measure": "gradient_norm", "beta": 0.9, "steps": 10}
    assert certify_annealed(Attending, DATA, **short).rigorous
