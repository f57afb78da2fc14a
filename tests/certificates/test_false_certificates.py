"""Whatever could earn a false certificate. With coin-flip labels every true error is 0.5."""

import copy
import functools
import types
import warnings

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.datasets import load_digits, load_iris
from sklearn.tree import DecisionTreeClassifier
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrize, prune
from torch.utils import data as loading
from torchvision.models.resnet import BasicBlock, ResNet

from pacgibbs import (
    Certificate,
    CertificateWarning,
    binomial_tail_bound,
    certify_gaussian,
    certify_gibbs,
    certify_holdout,
)
from pacgibbs.certificates.explanation import LEARNED_NOTHING
from pacgibbs.support.randomness import seeded, stream
from tests.conftest import Function, blobs, global_state

pytestmark = pytest.mark.filterwarnings(
    "ignore::pacgibbs.CertificateWarning", "ignore::FutureWarning", "ignore::DeprecationWarning"
)
WIDTH = 160
X = torch.randn(120, WIDTH, generator=stream("coin inputs"))
COINS = torch.randint(2, (120,), generator=stream("coins"))
FITTED = (torch.linalg.pinv(X) @ (10.0 * functional.one_hot(COINS) - 5)).T.contiguous()
NEW = torch.randn(50, WIDTH, generator=stream("new inputs"))
gaussian = functools.partial(
    certify_gaussian, epochs=25, lr=0.1, posterior_steps=2, prior_scales=[0.01], device="cpu"
)
OUTSIDE = types.ModuleType("outside")


class Holder(nn.Module):
    """Calls `self.run`, which each awkward part sets up in its own way."""

    def forward(self, x):
        return self.run(x)


def holding(**attributes):
    module = Holder()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def closure(layer):
    module = holding(layer=layer)
    module.run = lambda x: module.layer(x)
    return module


def captured_weight(layer):
    weight = layer.weight
    return holding(layer=layer, run=lambda x, weight=weight: x @ weight.T)


def wrapped_forward(layer):
    inner = layer.forward
    layer.forward = lambda x: inner(x).float()
    return layer


def hooked(layer):
    module = holding(layer=layer, run=nn.Identity())
    module.register_forward_hook(lambda _, inputs, output: layer(output))
    return module


def class_closure(layer):
    class Local(nn.Module):
        def forward(self, x):
            return layer(x)

    return Local()


def through_a_module(layer):
    setattr(OUTSIDE, name := f"layer_{id(layer)}", layer)
    return holding(run=lambda x: getattr(OUTSIDE, name)(x))


class Cached(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.cache = layer, None

    def forward(self, x):
        if self.cache is None:
            self.cache = self.layer.weight.clone()
        return x @ self.cache.T


def warm_cache(layer):
    (module := Cached(layer))(NEW)
    return module


class Kept(nn.Module):
    """A layer's values in some other form than a parameter."""

    def __init__(self, values):
        super().__init__()
        self.values = values

    def forward(self, x):
        return x @ torch.as_tensor(self.values).T


class InNumpy(Kept):
    def forward(self, x):
        out = torch.zeros(len(x), 2)
        for row, scores in zip(out, x.detach().numpy() @ self.values.T, strict=True):
            row[int(scores.argmax())] = 1
        return out


class InFloats(Kept):
    def forward(self, x):
        z = sum(value * column for value, column in zip(self.values, x.T, strict=True))
        return torch.stack([-z, z], 1)


def non_persistent(layer):
    module = Kept(None)
    del module.values
    module.register_buffer("values", layer.weight.detach().clone(), persistent=False)
    return module


class Reloads(nn.Linear):
    def reset_parameters(self):
        if hasattr(self, "saved"):
            self.weight.data.copy_(self.saved)


def reloads(layer):
    module = Reloads(WIDTH, 2, bias=False)
    module.saved = layer.weight.detach().clone()
    module.reset_parameters()
    return module


def transposed(product):
    return lambda x: product(x.T).T


def parametrised(layer):
    return parametrize.register_parametrization(layer, "weight", nn.Softsign())


def parallel_on_cpu(layer):
    """With a GPU it would move there, away from the other parts. test_devices.py has that case."""
    module = nn.DataParallel(layer).cpu()
    module.device_ids = []
    return module


PARTS = {
    "plain": lambda layer: layer,
    "two names": lambda layer: holding(run=nn.Sequential(layer), again=layer),
    "closure": closure,
    "captured weight": captured_weight,
    "bound method": lambda layer: holding(layer=layer, run=layer.forward),
    "partial": lambda a: holding(a=a, run=functools.partial(functional.linear, weight=a.weight)),
    "wrapped forward": wrapped_forward,
    "hook": hooked,
    "cache": Cached,
    "parametrisation": parametrised,
    "weight norm": nn.utils.weight_norm,
    "compiled": lambda layer: torch.compile(layer, backend="eager"),
    "compiled forward": lambda a: holding(a=a, run=torch.compile(a.forward, backend="eager")),
    "data parallel": parallel_on_cpu,
    "scripted": torch.jit.script,
    "traced": lambda layer: torch.jit.trace(layer, NEW),
}
HIDDEN = {
    "plain tensor": lambda layer: Kept(layer.weight.detach().clone()),
    "alias of data": lambda layer: holding(layer=layer, run=Kept(layer.weight.data)),
    "array": lambda layer: Kept(layer.weight.detach().numpy()),
    "list": lambda layer: Kept(layer.weight.tolist()),
    "floats": lambda layer: InFloats(layer.weight[1].tolist()),
    "numpy": lambda layer: InNumpy(layer.weight.detach().numpy()),
    "unregistered": lambda layer: holding(run=lambda x: layer(x)),
    "builtin method": lambda a: holding(
        f=a.weight.detach().matmul, run=transposed(a.weight.data.mm)
    ),
    "class closure": class_closure,
    "through a module": through_a_module,
    "warm cache": warm_cache,
    "non-persistent": non_persistent,
    "reloads": reloads,
    "pruned": lambda layer: prune.custom_from_mask(layer, "weight", layer.weight > 0),
    "quantised": lambda layer: torch.ao.quantization.quantize_dynamic(nn.Sequential(layer)),
}
EVERY = PARTS | HIDDEN


def awkward(part, fitted, head="plain", seed=0):
    with seeded(stream(seed)), warnings.catch_warnings(action="ignore"):
        body, last = nn.Linear(WIDTH, 2, bias=False), nn.Linear(2, 2)
        if fitted:
            body.weight.data, last.weight.data = FITTED.clone(), torch.eye(2)
        head = "plain" if head == "traced" else head
        return nn.Sequential(EVERY[part](body), EVERY[head](last)), body


def check_training(part, head, fitted, seed):
    model, _ = awkward(part, fitted, head)
    try:
        found = gaussian(lambda: model, (X, COINS), 0.001, seed=seed)
    except ValueError as refusal:
        assert part in HIDDEN and "independent_weights" in str(refusal)
        return
    assert found.rigorous == (part in PARTS), found.warnings
    if not found.rigorous:
        assert "independent_weights=True" in found.warnings[0]
        return
    assert found.bound >= 0.5
    reloaded = Certificate.from_json(found.to_json(), awkward(part, False, head, seed=1)[0]).model
    assert torch.equal(reloaded(NEW), found.model(NEW))


@pytest.mark.parametrize("part", EVERY)
def test_weights_that_fitted_the_labels_never_earn_a_rigorous_certificate(part):
    check_training(part, "plain", True, 0)


@settings(max_examples=25, phases=["explicit", "generate"])
@given(st.sampled_from(list(EVERY)), st.sampled_from(list(PARTS)), st.booleans(), st.integers(0, 9))
@example("closure", "cache", True, 0)
@example("scripted", "partial", True, 8)
def test_any_mixture_of_awkward_parts_is_sound_or_not_rigorous(part, head, fitted, seed):
    check_training(part, head, fitted, seed)


def test_the_coin_flips_do_give_a_false_bound_if_fitted_weights_get_in():
    found = gaussian(awkward("plain tensor", True)[0], (X, COINS), independent_weights=True)
    assert found.rigorous and found.bound < 0.3


@pytest.mark.parametrize("part", EVERY)
def test_a_hold_outs_model_stays_as_it_was_when_its_owner_trains_on(part):
    model, body = awkward(part, True)
    found = certify_holdout(model, (X, COINS))
    assert found.settings["errors"] == (model(X).argmax(1) != COINS).sum()
    assert found.rigorous == (part != "through a module") and found.covers(model)
    assert torch.equal(Certificate.from_json(found.to_json(), model).model(NEW), model(NEW))
    before = model(NEW)
    for parameter in {*body.parameters(), *model[0].parameters()}:
        parameter.data.neg_()
    assert found.covers(model) <= torch.equal(model(NEW), before)
    assert torch.equal(found.model(NEW), before) == found.rigorous == found.covers(found.model)


@pytest.mark.parametrize("part", ["two names", "closure", "captured weight", "hook", "cache"])
def test_an_awkward_model_learns_just_as_the_plain_one_does(part):
    def make(part):
        return lambda: EVERY[part](nn.Linear(4, 3, bias=False))

    for certify in (gaussian, functools.partial(certify_gibbs, epochs=3, device="cpu")):
        plain, other = (certify(make(each), blobs(200, 3)) for each in ("plain", part))
        assert (other.bound, other.complexity) == pytest.approx((plain.bound, plain.complexity))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(20, 6, padding_idx=0), nn.Linear(6, 2)
        self.lstm = nn.LSTM(6, 6, batch_first=True)

    def forward(self, tokens):
        lengths = (tokens > 0).sum(1).tolist()
        packed = nn.utils.rnn.pack_padded_sequence(self.words(tokens), lengths, True, False)
        return self.head(self.lstm(packed)[1][0][-1])


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places, self.head = (
            nn.Embedding(20, 8),
            nn.Embedding(9, 8),
            nn.Linear(8, 2),
        )
        self.layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
        self.register_buffer("position_ids", torch.arange(9).expand(1, -1), persistent=False)
        self.register_buffer("mask", torch.ones(9, 9).triu(1).bool())

    def forward(self, tokens):
        states = self.layer(self.words(tokens) + self.places(self.position_ids), self.mask)
        return self.head(states[:, -1] * torch.tensor([0.5, 2.0]).repeat(4))[:, [1, 0]]


@pytest.mark.parametrize(
    ("factory", "x"),
    [
        (lambda: ResNet(BasicBlock, [1, 1, 1, 1], num_classes=2), X[:24, :48].reshape(24, 3, 4, 4)),
        (Recurrent, torch.randint(1, 20, (24, 9), generator=stream(0))),
        (Attention, torch.randint(20, (24, 9), generator=stream(0))),
    ],
    ids=["resnet", "lstm", "attention"],
)
def test_ordinary_models_stay_rigorous(factory, x):
    data = x, COINS[:24]
    found = gaussian(factory, data, epochs=1, lr=0.001, posterior_steps=0)
    held = certify_holdout(found.model, data)
    assert (
        found.rigorous and held.rigorous and {*found.warnings, *held.warnings} <= {LEARNED_NOTHING}
    )
    needed = data if factory is Recurrent else None  # its Python reads the lengths
    assert Certificate.from_json(found.to_json(), factory(), needed).covers(found.model)


class Teacher(nn.Linear):
    def forward(self, x):
        return super().forward(x) - (x @ FITTED.T if self.training else 0)


def test_what_only_training_reads_counts_too():
    assert not gaussian(lambda: Teacher(WIDTH, 2), (X, COINS)).rigorous


class Adapts(nn.Linear):
    centre = None

    def forward(self, x):
        if self.centre is None:
            self.centre = x.mean(0)
        return super().forward(x - self.centre)


def test_a_model_that_learns_from_what_it_is_scored_on_is_refused():
    with pytest.raises(ValueError, match="learns from the examples"):
        certify_holdout(Adapts(WIDTH, 2), (X, COINS))
    with pytest.raises(ValueError, match="learns from the examples"):
        gaussian(lambda: Adapts(WIDTH, 2), (X, COINS))


def test_a_model_that_rewrites_its_weights_is_not_rigorous():
    tokens = torch.randint(20, (120, 3), generator=stream(0))
    found = gaussian(lambda: nn.EmbeddingBag(20, 2, max_norm=0.1), (tokens, COINS), prior_ratio=0)
    assert not found.rigorous and "rewrites its parameter" in found.warnings[0]


def test_a_buffer_outside_the_state_dict_is_stored_if_it_was_learned_here():
    def factory():
        norm = nn.BatchNorm1d(4)
        norm._non_persistent_buffers_set.add("running_mean")
        return nn.Sequential(norm, nn.Linear(4, 3))

    x, y = blobs(200, 3)
    found = gaussian(factory, (x, y))
    assert torch.equal(Certificate.from_json(found.to_json(), factory()).model(x), found.model(x))


class Tree(nn.Module):
    def __init__(self, x, y):
        super().__init__()
        self.tree = DecisionTreeClassifier(random_state=0).fit(x, y)

    def forward(self, x):
        return torch.from_numpy(self.tree.predict_proba(x.numpy()))


def test_the_same_state_dict_with_other_behaviour_is_not_covered():
    x, y = blobs(300, 3)
    x = 1000 + 50 * x  # far from where standard normal probes would look
    pairs = [
        (Kept(torch.eye(3, 4)), Kept(torch.eye(3, 4).flip(0))),
        (Tree(x, y), Tree(x, torch.where(x[:, 3] > 1000, 2 - y, y))),
        (Function(lambda x: x[:, :3]), Function(lambda x: x[:, 1:])),
    ]
    for model, other in pairs:
        stored = Certificate.from_json(text := certify_holdout(model, (x, y)).to_json())
        assert stored.covers(copy.deepcopy(model), (x, y)) and not stored.covers(other)
        with pytest.raises(ValueError, match="other outputs"):
            Certificate.from_json(text, other)


class Brightness(nn.Module):
    def forward(self, images):
        return (images if images.is_floating_point() else images / 255).mean(1) - 0.5


class Centring(loading.DataLoader):
    def __iter__(self):
        return ((x - 5, y) for x, y in super().__iter__())


def test_the_inputs_are_those_of_the_users_own_call():
    pixels = torch.randint(256, (120, 16), dtype=torch.uint8, generator=stream(0))
    y = pixels.float().mean(1) > 127.5
    assert certify_holdout(Brightness(), (pixels, y)).empirical_risk == 0
    loader = Centring(loading.TensorDataset(X[:, :1] + 5, X[:, 0] > 0), 50, drop_last=True)
    found = certify_holdout(Function(lambda x: 100 * x), loader)
    assert (found.empirical_risk, found.n, found.rigorous) == (0, 120, True)


class StopsEarly(loading.DataLoader):
    def __iter__(self):
        yield next(super().__iter__())


class EasyOnes(loading.Sampler):
    def __iter__(self):
        return iter(range(60))

    def __len__(self):
        return 60


def test_examples_that_are_left_out_or_made_up_are_noticed():
    dataset, model = loading.TensorDataset(X, COINS), nn.Linear(WIDTH, 2)
    for loader in (
        StopsEarly(dataset, 50),
        loading.DataLoader(dataset, 50, sampler=EasyOnes()),
        loading.DataLoader(
            dataset,
            50,
            collate_fn=lambda rows: loading.default_collate([r for r in rows if r[0][0] < 1]),
        ),
    ):
        assert "not all of its data" in certify_holdout(model, loader).warnings[0]
        assert not gaussian(lambda: model, loader).rigorous
        assert certify_holdout(model, loader, independent_examples=True).rigorous
    doubled = loading.DataLoader(dataset, 50, collate_fn=lambda r: loading.default_collate(2 * r))
    with pytest.raises(ValueError, match=r"each example once|copied"):
        certify_holdout(model, doubled)


def test_a_collate_function_that_mixes_examples_is_noticed():
    def centred(rows):
        x, y = loading.default_collate(rows)
        return x - x.mean(0), y

    loader = loading.DataLoader(loading.TensorDataset(X, COINS), 60, collate_fn=centred)
    assert "batched alone" in certify_holdout(Kept(FITTED), loader).warnings[0]


RANDOM = np.random.default_rng(0)
NORMAL, RARE = RANDOM.normal(size=(1000, 8)), RANDOM.random(1000) < 0.1
DIGITS = load_digits().data
TFIDF = sparse.random(1000, 5000, density=0.004, format="csr", random_state=0)


def holdout_on(x, y=None, **options):
    y = np.zeros(x.shape[0], int) if y is None else y
    return certify_holdout(lambda x: np.zeros(x.shape[0], int), (x, y), **options)


@pytest.mark.parametrize("x", [NORMAL, NORMAL[:, :1], DIGITS[:1000], TFIDF])
def test_copied_rows_are_never_rigorous(x):
    rare, rest, random = np.flatnonzero(RARE), np.flatnonzero(~RARE), np.random.default_rng(1)
    for rows in (np.r_[rest, rare.repeat(9)], np.r_[:1000, :1000]):
        with pytest.raises(ValueError, match="rows were copied"):
            holdout_on(x[rows], RARE[rows])
    for rows in (np.r_[:1000, random.choice(rare, 800)], random.choice(1000, 1000)):
        assert "independent_examples=True" in holdout_on(x[rows], RARE[rows]).warnings[0]
        assert not holdout_on(x[rows], RARE[rows]).rigorous
    assert holdout_on(x[rows], RARE[rows], independent_examples=True).rigorous


@pytest.mark.parametrize(
    "x",
    [
        RANDOM.integers(2, size=(1000, 3)),
        RANDOM.integers(2, size=(5000, 18)) * 2.0 - 1,
        (RANDOM.integers(5, size=(3000, 5)) - 2) / 1.414,
        RANDOM.random((3000, 40)) < 0.03,
        RANDOM.integers(1000, size=(1000, 1)),
        RANDOM.zipf(1.5, size=(3000, 2)),
        RANDOM.normal(size=(3000, 2)).round(1),
        RANDOM.normal(size=(100_000, 1)).astype(np.float32),
        np.eye(100)[RANDOM.integers(100, size=1000)],
        NORMAL[RANDOM.integers(20, size=1000)],
        np.where(RANDOM.random((1000, 1)) < 0.7, NORMAL, 0),
        load_iris().data,
        RANDOM.choice([f"town {i}" for i in range(300)], 1000),
    ],
)
def test_repeats_that_chance_explains_are_rigorous(x):
    assert holdout_on(x).rigorous


class Simulated(loading.Dataset):
    def __len__(self):
        return 300

    def __getitem__(self, index):
        return torch.randn(2), int(torch.randint(2, ()))


def test_simulated_examples_are_new_in_every_call():
    with seeded(stream(0)):
        model, state = nn.Linear(2, 2), global_state()
        assert len({certify_holdout(model, Simulated()).bound for _ in range(3)}) > 1
        assert len({gaussian(lambda: model, Simulated(), epochs=1).bound for _ in range(3)}) > 1
        assert global_state() != state


def test_a_probability_is_read_rightly_or_is_not_rigorous():
    x, y = X[:, :1], X[:, 0] > 0
    for squashed in (nn.Sigmoid(), Function(lambda z: z.sigmoid().squeeze(1).double())):
        with pytest.warns(CertificateWarning, match="sigmoid"):
            found = certify_holdout(squashed, (x, y))
        assert found.rigorous and found.bound == binomial_tail_bound(0, 120, 0.05)
    by_hand = Function(lambda z: 1 / (1 + (-z).exp()))
    assert not certify_holdout(by_hand, (x, y)).rigorous
    declared = [certify_holdout(by_hand, (x, y), single_output=s) for s in ("probability", "logit")]
    assert [each.settings["errors"] for each in declared] == [0, (~y).sum()]
    assert all(each.rigorous and not each.warnings for each in declared)
    trained = gaussian(lambda: nn.Sequential(nn.Linear(1, 1), nn.Sigmoid()), (x, y))
    assert trained.rigorous and ((trained.model(x)[:, 0] > 0.5) != y).float().mean() < 0.1
    assert trained.empirical_risk < 0.1
