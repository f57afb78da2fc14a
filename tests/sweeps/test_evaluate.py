"""`evaluate`, against each measure's definition written out in plain torch."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from pacgibbs import evaluate
from pacgibbs.engine.traits import BUILT_IN
from pacgibbs.support.randomness import seeded, stream
from tests.conftest import blobs, global_state

TRAIN, TEST = blobs(90, 3), blobs(50, 3, seed=1)


def network(seed):
    with seeded(stream("network", seed)):
        return nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Dropout(0.5), nn.Linear(5, 3))


def smooth_risk(model, x, y):
    chance = model(x.double()).softmax(1)[range(len(y)), y]
    floor = torch.tensor(-4.0).double().exp()
    return -(floor + (1 - 2 * floor) * chance).log().mean() / 4


def by_definition(model, start, protocol):
    model, (x, y) = copy.deepcopy(model).double().eval(), TRAIN
    tensors = list(model.parameters())
    moved = [now - then for now, then in zip(tensors, start.parameters(), strict=True)]

    def squares(parts):
        each = torch.stack([part.square().sum() for part in parts])
        return each if protocol == "released" else each.view(2, 2).sum(1)

    def along_the_weights(loss):
        slopes = torch.autograd.grad(loss, tensors, retain_graph=True)
        return sum((w * slope).sum() for w, slope in zip(tensors, slopes, strict=True))

    logits, risk, squared = model(x.double()), smooth_risk(model, x, y), copy.deepcopy(model)
    for each in squared.parameters():
        each.data.square_()
    rivals = logits.scatter(1, y[:, None], -torch.inf).amax(1)
    losses = functional.cross_entropy(logits, y, reduction="none")
    errors = [(model(a.double()).argmax(1) != b).double().mean() for a, b in (TRAIN, TEST)]
    found = {
        "risk": risk,
        "dist_fro": (squares(moved) ** (1 if protocol == "released" else 0.5)).sum(),
        "dist_l2": squares(moved).sum().sqrt(),
        "par_norm": squares(tensors).sum(),
        "path_norm": squared(torch.ones(1, 4).double()).sum(),
        "sum_fro": (n := len(squares(tensors))) * squares(tensors).prod() ** (1 / n),
        "gap": (smooth_risk(model, *TEST) - risk).abs(),
        "margin": (1 - logits[range(len(y)), y] + rivals).relu().mean(),
        "gradient_norm": squares(torch.autograd.grad(risk, tensors)).sum().sqrt(),
        "fisher_rao": torch.stack([along_the_weights(each) for each in losses]).square().mean(),
        "spectral_product": torch.stack([torch.linalg.svdvals(w)[0] for w in tensors[::2]]).prod(),
        "empirical_risk": errors[0],
        "test_risk": errors[1],
        "generalisation_gap": errors[1] - errors[0],
    }
    return {name: value.item() for name, value in found.items()}


@pytest.mark.parametrize("protocol", ["released", "described"])
def test_every_built_in_measure_has_its_definitions_value(protocol):
    models, starts = ({"a": network(i), "b": network(i + 1)} for i in (0, 2))
    before = global_state(), copy.deepcopy(models["a"].state_dict())
    table = evaluate(models, TRAIN, TEST, references=starts, protocol=protocol)
    assert list(table) == [*BUILT_IN, "empirical_risk", "test_risk", "generalisation_gap"]
    for name, model in models.items():
        expected = by_definition(model, starts[name], protocol)
        assert dict(table.loc[name]) == pytest.approx(expected, rel=1e-4, abs=1e-7)
    assert global_state() == before[0] and models["a"].training
    assert all(map(torch.equal, models["a"].state_dict().values(), before[1].values()))


def test_what_a_measure_lacks_is_asked_for():
    assert not {"dist_l2", "dist_fro", "gap", "test_risk"} & set(evaluate(network(0), TRAIN))
    for measure, remedy in [
        ("dist_l2", "pass references"),
        (lambda h: (h.weights - h.reference).abs().sum(), "pass references"),
        ("gap", "test set"),
    ]:
        with pytest.raises(ValueError, match=remedy):
            evaluate(network(0), TRAIN, measures=[measure])
    with pytest.raises(ValueError, match="one for each"):
        evaluate([network(0)] * 3, TRAIN, references=[network(1)] * 2)
    with pytest.raises(ValueError, match="like its model"):
        evaluate(network(0), TRAIN, references=nn.Linear(4, 3))


def test_a_measure_needs_no_gradient_and_a_model_may_be_frozen():
    frozen = network(0).requires_grad_(False)
    table = evaluate([frozen], TRAIN, measures={"positive": lambda h: int((h.weights > 0).sum())})
    assert table.positive[0] == sum(int((each > 0).sum()) for each in frozen.parameters())


def test_a_regression_has_the_mean_of_its_loss():
    (x, y), model = (TRAIN[0], TRAIN[0][:, 0] / 3 + 0.1), nn.Linear(4, 1)
    table = evaluate(model, (x, y), loss=lambda p, y: (p - y).abs().clamp(0, 1))
    expected = (model(x)[:, 0] - y).abs().clamp(0, 1).mean().item()
    assert table.empirical_risk[0] == pytest.approx(expected, rel=1e-5) and "margin" not in table
