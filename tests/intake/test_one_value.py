"""A measure, a loss and a chain each have one meaning, however they are given."""

import copy
import gc
import io
import math
import weakref
import zipfile

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import pacgibbs
from pacgibbs import Neural, certify_gibbs, certify_holdout, evaluate, hypothesis_of, measures, sgld
from pacgibbs.engine.traits import BUILT_IN
from pacgibbs.intake import module
from pacgibbs.support.randomness import stream
from tests.intake.test_every_model import bounded, check_the_chains, flat, made
from tests.ordinary_models import KINDS, LABELS, SERIES, TABLE, Net, adapter, mlp

DATA = TABLE, LABELS
SHORT = {"trainings": 13, "steps": 2, "epochs": 1, "width": 2}
pytestmark = pytest.mark.filterwarnings("ignore")


# hypothesis_of


def test_distances_are_from_the_models_own_weights_by_default():
    model = mlp()
    h = hypothesis_of(model, *DATA, flat(model.parameters()).detach() + 0.5)
    assert measures.dist_l2(h).item() == pytest.approx(0.5 * math.sqrt(53))


def test_a_single_score_speaks_for_class_1():
    model, x = nn.Linear(1, 1, bias=False), torch.tensor([[3.0], [-3.0]])
    h = hypothesis_of(model, x, torch.tensor([1, 0]), torch.ones(1))
    assert h.logits().argmax(1).tolist() == [1, 0] and h.risk() < 0.02


def test_edits_between_calls_are_seen():
    model = nn.Sequential(nn.Linear(6, 3))
    hypothesis_of(model, *DATA)
    model.append(nn.Softmax(1))
    model[0].bias.requires_grad_(False).fill_(2.0)
    model[0].bias[0] = -1
    assert hypothesis_of(model, *DATA).risk().item() == pytest.approx(
        bounded(model[0](TABLE), LABELS).item()
    )
    model[0].bias.data[1] = -4
    prune.l1_unstructured(model[0], "weight", 0.5)
    h = hypothesis_of(model, *DATA)
    assert (h.weights == 0).sum() == 9
    assert h.risk().item() == pytest.approx(bounded(model[0](TABLE), LABELS).item())


def test_what_a_model_writes_as_it_runs_stays_out_of_the_users():
    def run(net, x):
        net.seen.append(len(x))
        net.calls += 1
        return net.layer(x)

    model = Net(run, layer=nn.Linear(6, 3), seen=[])
    model.register_buffer("calls", torch.zeros(()))
    hypothesis_of(model, *DATA).risk()
    assert model.seen == [] and model.calls == 0


def test_time_may_come_first():
    model = Net(lambda net, x: net.cell(x)[0][-1], cell=nn.GRU(4, 3))
    x = SERIES.transpose(0, 1)
    expected = bounded(model(x), LABELS).item()
    assert hypothesis_of(model, x, LABELS).risk().item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (LABELS[:9], "96 inputs, but 9 labels"),
        (nn.functional.one_hot(LABELS), "96 inputs, but 288 labels"),
        (LABELS + 1, "from 0 to 2"),
        (LABELS - 1, "from 0 to 2"),
        (LABELS / 2, "whole numbers"),
    ],
)
def test_labels_must_be_one_class_an_input(labels, message):
    with pytest.raises(ValueError, match=message):
        hypothesis_of(mlp(), TABLE, labels)


# Gradients


def test_a_gradient_that_differs_sends_a_model_to_the_plain_path(monkeypatch):
    monkeypatch.setattr(module, "_RECOMPUTING", {})  # as if torch had renamed it
    check_the_chains(kind := KINDS["checkpointed"], made(kind), "cpu", None)


def test_a_gradient_that_no_path_can_give_is_refused():
    class Again(torch.autograd.Function):
        @staticmethod
        def forward(ctx, block, x):
            ctx.block, ctx.x = block, x.detach()
            return block(x)

        @staticmethod
        def backward(ctx, outer):
            with torch.enable_grad():
                ctx.block(x := ctx.x.requires_grad_()).backward(outer)
            return None, x.grad

    def factory():
        return Net(
            lambda net, x: Again.apply(net.rest, net.first(x)), first=nn.Linear(6, 6), rest=mlp()
        )

    with pytest.raises(ValueError, match="calls backward"):
        certify_gibbs(factory, DATA, epochs=1)


@pytest.mark.parametrize(
    "penalty",
    [
        lambda w: float(w.abs().sum()),
        lambda w: np.linalg.norm(w.detach().numpy()).item(),
        lambda w: w.detach().square().sum(),
    ],
)
def test_a_penalty_with_no_gradient_is_refused(penalty):
    with pytest.raises(ValueError, match="has no gradient"):
        certify_gibbs(mlp, DATA, measure=lambda h: h.risk() + 0.01 * penalty(h.weights), epochs=1)


def sharpness(h):
    (gradient,) = torch.autograd.grad(h.risk().sum(), h.weights, retain_graph=True)
    return h.risk(h.weights + 0.05 * gradient / gradient.norm())


@pytest.mark.parametrize(
    "measure",
    [
        sharpness,
        lambda h: h.risk() + h.weights.abs().max(),
        lambda h: h.risk(h.weights + 0.1 * torch.randn_like(h.weights)),
    ],
)
def test_kinks_chance_and_a_fixed_direction_are_no_missing_gradient(measure):
    assert certify_gibbs(mlp, DATA, measure=measure, epochs=1, alpha=1).settings["alpha"] == 1


# One name, one measure


@pytest.mark.parametrize("protocol", ["released", "described"])
def test_a_measure_is_the_same_by_name_as_a_function_and_inside_another(protocol):
    model, start = mlp(), mlp()
    h = hypothesis_of(model, *DATA, reference=flat(start.parameters()), protocol=protocol)
    for name in BUILT_IN.keys() - {"gap"}:
        function = getattr(measures, name)
        given = {"name": name, "function": function, "inside": lambda h, f=function: f(h)}
        row = evaluate(model, DATA, measures=given, references=start, protocol=protocol).iloc[0]
        assert list(row[list(given)]) == pytest.approx([function(h).item()] * 3, 1e-4)
    own = {"beta": 0.9, "epochs": 2, "alpha": 1, "protocol": protocol}
    bounds = {
        certify_gibbs(mlp, DATA, measure=m, **own).bound for m in ("sum_fro", measures.sum_fro)
    }
    assert len(bounds) == 1


def test_a_frozen_layer_counts_squared_in_path_norm():
    model = nn.Sequential(nn.Linear(6, 4, bias=False), nn.ReLU(), nn.Linear(4, 3, bias=False))
    expected = (model[2].weight.square() @ model[0].weight.square()).sum().item()
    model[0].requires_grad_(False)
    assert evaluate(model, DATA, measures=["path_norm"]).path_norm[0] == pytest.approx(expected)
    assert measures.path_norm(hypothesis_of(model, *DATA)).item() == pytest.approx(expected)


def test_a_negative_path_norm_has_a_reason():
    def factory():
        return Net(lambda net, x: -net.layer(x), layer=nn.Linear(6, 3))

    table = evaluate(factory(), DATA, measures=["path_norm"])
    assert table.path_norm.isna().all() and "negative" in table.attrs["reasons"]["0: path_norm"]
    with pytest.raises(ValueError, match="negative"):
        certify_gibbs(factory, DATA, measure="path_norm")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_sum_fro_is_0_with_a_tensor_of_zeros(dtype):
    model = mlp().to(dtype)
    nn.init.zeros_(model[0].bias)
    h = hypothesis_of(model, TABLE.to(dtype), LABELS)
    (gradient,) = torch.autograd.grad(value := measures.sum_fro(h), h.weights)
    assert value == 0 and gradient.isfinite().all()


def test_evaluate_says_how_many_weights_it_read_and_can_be_told_which():
    model = adapter()
    expected = flat(p for p in model.parameters() if p.requires_grad).square().sum().item()
    model.requires_grad_(False)
    with pytest.warns(UserWarning, match="all its 75 weights"):
        assert evaluate(model, DATA, measures=["par_norm"]).attrs["weights"] == {0: 75}
    table = evaluate(model, DATA, measures=["par_norm"], parameters=["down", "up.*", "h*"])
    assert table.attrs["weights"] == {0: 40} and table.par_norm[0] == pytest.approx(expected)
    assert not any(each.requires_grad for each in model.parameters())
    with pytest.raises(ValueError, match="no parameter is named 'lora'"):
        evaluate(model, DATA, parameters="lora")


def test_a_reference_that_is_no_copy_is_refused():
    model = mlp()
    for start in (model, model.state_dict()):
        with pytest.raises(ValueError, match="deepcopy"):
            evaluate(model, DATA, references=start)
    assert evaluate(model, DATA, references=copy.deepcopy(model.state_dict())).dist_l2[0] == 0


@pytest.mark.parametrize("meaning", ["drop", "positions"])
def test_a_mask_is_read_by_what_it_does(meaning):
    def run(net, x):
        if meaning == "drop":
            return x @ net.layer.weight.masked_fill(net.mask, 0).T
        return net.layer(x * net.mask[0])

    model = Net(run, layer=nn.Linear(6, 3, bias=False), mask=torch.ones(3, 6).triu(2).bool())
    used = model.layer.weight * (~model.mask if meaning == "drop" else 1)
    assert evaluate(model, DATA).par_norm[0] == pytest.approx(used.square().sum().item())


# Losses

X = np.random.default_rng(0).normal(size=(2500, 1))
Y = (X[:, 0] > 0).astype(int)


def timid(x):
    return (x[:, 0] > 0.05).astype(int)


def missed(predicted, truth):
    return 1.0 * (truth > predicted) + 0.1 * (truth < predicted)


@pytest.mark.parametrize(
    "loss",
    [
        missed,
        lambda a, b: missed(a, b),
        lambda y, t: missed(y, t),
        lambda labels, predictions: missed(predictions, labels),
        lambda y, y_hat: missed(y_hat, y),
        lambda true_labels, predicted_labels: missed(predicted_labels, true_labels),
        lambda yTrue, yPred: missed(yPred, yTrue),
    ],
)
def test_a_loss_gets_its_arguments_in_the_order_that_it_names(loss):
    certificate = certify_holdout(timid, (X, Y), loss=loss)
    assert certificate.empirical_risk == pytest.approx(missed(timid(X), Y).mean())
    certificate.verify((X, Y), loss=loss)


def test_names_that_leave_the_order_open_are_refused_if_it_matters():
    assert certify_holdout(timid, (X, Y), loss=lambda target, z: 1.0 * (target != z)).rigorous
    with pytest.raises(ValueError, match="order of the loss's arguments"):
        certify_holdout(timid, (X, Y), loss=lambda target, z: missed(z, target))


@pytest.mark.parametrize("scale", [len, lambda y: 1 + (y == 1).sum(), lambda y: 2 + (len(y) > 100)])
def test_a_loss_that_reads_its_batch_is_refused_though_it_is_mostly_0(scale):
    order = np.argsort(timid(X) != Y, kind="stable")  # the mistakes come last
    with pytest.raises(ValueError, match="others in its batch"):
        certify_holdout(timid, (X[order], Y[order]), loss=lambda p, y: (p != y) / scale(y))


def test_so_is_it_by_evaluate_for_a_perfect_model():
    model = nn.Linear(6, 3, bias=False)
    model.weight.data = torch.eye(3, 6)
    with pytest.raises(ValueError, match="others in its batch"):
        evaluate(model, DATA, loss=lambda p, y: (p.argmax(1) != y) / len(y))


def test_learn_measure_takes_a_loss():
    own = pacgibbs.learn_measure(
        mlp, DATA, loss=lambda p, y: 1 - p.softmax(1)[range(len(y)), y], **SHORT
    )
    assert 0 < own.scores.error.constant < 1


# sgld


def bowl(weights, batch):
    return weights.square().sum() / 2


def test_a_tensor_gives_each_row_its_own_alpha_and_step():
    settings = {"alpha": torch.tensor([1.0, 4, 16]), "step_size": torch.tensor([0.1, 0.2, 0.4])}
    ends = sgld(bowl, torch.zeros(3, 5000, 3), range(60), generator=stream(0), **settings)
    expected = 1 / (settings["alpha"] * (1 - settings["step_size"] / 2))  # of the discrete chain
    assert torch.allclose(ends.var((1, 2)), expected, rtol=0.04)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"alpha": torch.ones(4)}, "one for each row"),
        ({"alpha": torch.tensor([1.0, math.nan])}, "alpha must be positive"),
        ({"step_size": torch.tensor(-0.1)}, "step_size must be at least 0"),
    ],
)
def test_sgld_checks_tensors_as_it_does_numbers(wrong, message):
    with pytest.raises(ValueError, match=message):
        sgld(
            bowl,
            torch.zeros(2, 4),
            [0],
            generator=stream(0),
            **{"alpha": 1, "step_size": 1} | wrong,
        )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_small_steps_add_up_in_half_precision(dtype):
    weights, settings = torch.ones(3, dtype=dtype), {"alpha": math.inf, "step_size": 1e-4}
    for _ in range(500):  # a call for each step, as in a user's own loop
        weights = sgld(bowl, weights, [0], generator=stream(0), **settings)
    assert weights.tolist() == pytest.approx([(1 - 1e-4) ** 500] * 3, 1e-4)


def test_sgld_takes_batches_from_inference_mode():
    with torch.inference_mode():
        batches, settings = [torch.ones(2)], {"alpha": math.inf, "step_size": 1}
        end = sgld(lambda w, x: w @ x, torch.zeros(2), batches, generator=stream(0), **settings)
    assert end.tolist() == [-1, -1]


def test_a_cpu_generator_serves_weights_on_a_gpu(gpu):
    def run(device):
        start = torch.zeros(5, device=device)
        return sgld(bowl, start, range(3), alpha=2, step_size=0.1, generator=stream(0)).cpu()

    assert torch.equal(run("cuda"), run("cpu"))


# Neural


def test_neural_refuses_other_shapes_with_as_many_weights():
    neural = pacgibbs.learn_measure(lambda: nn.Linear(6, 3, bias=False), DATA, **SHORT)
    other = Net(lambda net, x: x @ net.weight, weight=nn.Parameter(torch.randn(6, 3)))
    with pytest.raises(ValueError, match="another architecture"):
        evaluate(other, DATA, measures=[neural])


def test_a_learned_prior_must_not_follow_a_measure_that_saw_the_scored_rows(tmp_path, workers_here):
    first, overlapping, other = ((TABLE[s], LABELS[s]) for s in np.s_[:48, 40:, 48:])
    neural = pacgibbs.learn_measure(mlp, first, **SHORT)
    neural.save(tmp_path / "own.npz")
    loaded = Neural.load(tmp_path / "own.npz")

    def doubts(measure, data):
        own = {"beta": 0.9, "prior_ratio": 0.5, "epochs": 1, "alpha": 1, "prior_alpha": 1}
        return [w for w in certify_gibbs(mlp, data, measure=measure, **own).warnings if "seen" in w]

    for measure, data in (neural, overlapping), (loaded, first):
        with pytest.raises(ValueError, match="learned from these examples"):
            doubts(measure, data)
    assert not doubts(neural, other) and doubts(loaded, overlapping)
    with pytest.raises(ValueError, match="learned from these examples"):
        pacgibbs.sweep(mlp, first, measures=[neural], prior_ratios=[0.5], records=tmp_path)


@pytest.mark.parametrize("fault", ["huge", "nan"])
def test_a_bad_neural_file_is_named(fault, tmp_path):
    neural, path = Neural.pretrained("mnist"), tmp_path / "bad.npz"
    neural._arrays["layer_2"][0, 0] = math.nan if fault == "nan" else 0
    neural.save(path)
    if fault == "huge":
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**7, 10**6)}
        np.lib.format.write_array_header_2_0(member := io.BytesIO(), header)
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr("layer_9.npy", member.getvalue())
    with pytest.raises(ValueError, match=r"bad\.npz is not a saved Neural"):
        Neural.load(path)


def test_hypothesis_of_follows_every_change_to_a_model_and_lets_it_go():
    class Scaled(nn.Linear):
        def forward(self, x):
            return self.settings["gain"] * super().forward(x) + self.offset

    model, x, y = Scaled(3, 2), torch.ones(4, 3), torch.zeros(4)
    model.settings, model.offset = {"gain": 1.0}, torch.zeros(2)
    for change in (
        lambda m: None,
        lambda m: m.settings.update(gain=2.5),
        lambda m: setattr(m, "offset", torch.ones(2)),
        lambda m: m.bias.requires_grad_(False).add_(1),
        lambda m: m.bias.add_(1),
        lambda m: setattr(m, "weight", nn.Parameter(torch.ones(2, 3))),
        lambda m: m.register_forward_hook(lambda _, __, output: -output),
    ):
        change(model)
        assert torch.allclose(hypothesis_of(model, x, y).logits(), model(x))
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
