"""Small models of the kinds that people have, each with three classes: the rows of a table."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

COUNT = 96
_random = torch.Generator().manual_seed(0)
TABLE = torch.randn(COUNT, 6, generator=_random)
LABELS = TABLE[:, :3].argmax(1)
IMAGES = torch.randn(COUNT, 2, 5, 5, generator=_random)
SERIES = torch.randn(COUNT, 5, 4, generator=_random)
TOKENS = torch.randint(30, (COUNT, 9), generator=_random)


class Net(nn.Module):
    """Named parts, and a function of them and the inputs."""

    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.run(self, x)


def mlp(first=None):
    return nn.Sequential(first or nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3))


def convolutional():
    layers = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(inplace=True), nn.Dropout(0.2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(27, 3))


def recurrent(kind):
    def run(net, x):
        return net.head(net.cell(x)[0][:, -1])

    return Net(run, cell=kind(4, 3, batch_first=True), head=nn.Linear(3, 3))


def attending(saves_memory=False):
    def run(net, x):
        states = checkpoint(net.block, x, use_reentrant=False) if saves_memory else net.block(x)
        return net.head(states.mean(1))

    block = nn.TransformerEncoderLayer(4, 2, 6, batch_first=True)
    return Net(run, block=block, head=nn.Linear(4, 3))


def tied():
    words, head = nn.Embedding(30, 4, padding_idx=0), nn.Linear(4, 30, bias=False)
    head.weight = words.weight
    return Net(lambda net, x: net.head(net.words(x).mean(1))[:, 1:4], words=words, head=head)


def aliased():
    layer = nn.Linear(6, 6)
    return nn.Sequential(layer, nn.Tanh(), layer, nn.Linear(6, 3))


def closure():
    layer = nn.Linear(6, 3)
    weight = layer.weight
    return Net(lambda net, x: x @ weight.T + layer.bias, layer=layer)


def pruned():
    return mlp(prune.custom_from_mask(nn.Linear(6, 5), "weight", torch.ones(5, 6).tril()))


def masked():
    def run(net, x):
        return x @ (net.layer.weight * net.mask).T + net.layer.bias

    return Net(run, layer=nn.Linear(6, 3), mask=torch.ones(3, 6).triu())  # a plain attribute


def old_weight_norm():
    with warnings.catch_warnings(action="ignore"):
        return mlp(nn.utils.weight_norm(nn.Linear(6, 5)))


def checkpointed(reentrant):
    def run(net, x):
        return checkpoint_sequential(net.rest, 2, net.first(x), use_reentrant=reentrant)

    return Net(run, first=nn.Linear(6, 6), rest=mlp())


def adapter():
    def run(net, x):
        return net.head((net.base(x) + net.up(net.down(x))).tanh())

    low = {"down": nn.Linear(6, 2, bias=False), "up": nn.Linear(2, 5, bias=False)}
    return Net(run, base=nn.Linear(6, 5).requires_grad_(False), **low, head=nn.Linear(5, 3))


class Keywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(30, 4), nn.Linear(4, 3)

    def forward(self, input_ids, attention_mask):
        states = self.words(input_ids) * attention_mask[..., None]
        return SimpleNamespace(logits=self.head(states.mean(1)))


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.both = nn.Bilinear(6, 4, 3)

    def forward(self, table, series):
        return self.both(table, series.mean(1)), table


def scripted():
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.script(mlp())


def trainable(model):
    return [each for each in model.parameters() if each.requires_grad]


def first_in_use(model):
    """torch's own `weight` is the one in use, once the model has run."""
    return [model[0].weight, model[0].bias, *model[2].parameters()]


@dataclass(frozen=True)
class Kind:
    """`scores` and `in_use` say in plain torch what the model computes, and with which weights."""

    factory: Callable
    inputs: object = TABLE
    scores: Callable = lambda model, x: model(x)
    in_use: Callable = trainable
    labels: torch.Tensor = LABELS
    precision: float = 1e-4
    fixed: bool = False  # it has values that cannot be drawn again


KINDS = {
    "dense": Kind(mlp),
    "convolutional": Kind(convolutional, IMAGES),
    "channels last": Kind(lambda: convolutional().to(memory_format=torch.channels_last), IMAGES),
    "LSTM": Kind(lambda: recurrent(nn.LSTM), SERIES),
    "GRU": Kind(lambda: recurrent(nn.GRU), SERIES),
    "attending": Kind(attending, SERIES),
    "tied": Kind(tied, TOKENS),
    "aliased": Kind(aliased),
    "closure": Kind(closure),
    "pruned": Kind(pruned, in_use=first_in_use, fixed=True),
    "masked by hand": Kind(
        masked, in_use=lambda net: [net.layer.weight * net.mask, net.layer.bias], fixed=True
    ),
    "weight norm": Kind(
        lambda: mlp(parametrizations.weight_norm(nn.Linear(6, 5))), in_use=first_in_use
    ),
    "old weight norm": Kind(old_weight_norm, in_use=first_in_use),
    "spectral norm": Kind(
        lambda: mlp(parametrizations.spectral_norm(nn.Linear(6, 5))),
        in_use=first_in_use,
        fixed=True,
    ),
    "checkpointed": Kind(lambda: checkpointed(False)),
    "checkpointed, reentrant": Kind(lambda: checkpointed(True)),
    "checkpointed attention": Kind(lambda: attending(True), SERIES),
    "adapter": Kind(adapter, fixed=True),
    "float64": Kind(lambda: mlp().double(), TABLE.double()),
    "bfloat16": Kind(lambda: mlp().bfloat16(), TABLE.bfloat16(), precision=3e-2),
    "softmax": Kind(lambda: nn.Sequential(mlp(), nn.Softmax(1)), scores=lambda net, x: net[0](x)),
    "squeezed sigmoid": Kind(
        lambda: Net(lambda net, x: net.layer(x).sigmoid().squeeze(), layer=nn.Linear(6, 1)),
        scores=lambda net, x: nn.functional.pad(net.layer(x), (1, 0)),
        labels=(LABELS == 0).long(),
    ),
    "keywords in, logits out": Kind(
        Keywords,
        {"input_ids": TOKENS, "attention_mask": (TOKENS > 3).long()},
        lambda net, x: net(**x).logits,
    ),
    "pair in, pair out": Kind(Pair, (TABLE, SERIES), lambda net, x: net(*x)[0]),
    "scripted": Kind(scripted),
}
