"""One table of models by calls. Each cell agrees with plain torch, and leaves the model alone."""

import math
import warnings

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import pacgibbs
from pacgibbs import Certificate, evaluate, hypothesis_of, measures, sgld
from pacgibbs.engine.chains import Batch
from pacgibbs.engine.objective import nu_of
from pacgibbs.engine.streams import OwnStreams
from pacgibbs.intake.copying import moved
from pacgibbs.intake.data import rows
from pacgibbs.intake.data.examples import gathered, scored_rows
from pacgibbs.intake.problem import Options, prepare, training_context
from pacgibbs.protocols import RELEASED
from pacgibbs.support.randomness import seeded, stream
from tests.ordinary_models import KINDS, LABELS, Kind, trainable
from tests.pretend_cuda import pretend_cuda

pytestmark = pytest.mark.filterwarnings("ignore")
MEASURES = "risk", "par_norm", "sum_fro", "dist_l2", "margin", "gradient_norm", "fisher_rao"


def made(kind, seed=0):
    with seeded(stream("model", seed)):
        return kind.factory()


def flat(tensors):
    return torch.cat([each.reshape(-1) for each in tensors])


def bounded(scores, labels):
    chances = scores.double().softmax(1)[torch.arange(len(labels)), labels]
    return -(math.exp(-4) + (1 - 2 * math.exp(-4)) * chances).log().mean() / 4


def plainly(kind, model, decay=0.0):
    """The risk with weight decay, its gradient in the parameters, and the weights in use."""
    model.eval().zero_grad()
    with sdpa_kernel(SDPBackend.MATH), torch.enable_grad():
        risk = bounded(kind.scores(model, kind.inputs), kind.labels)
        used = flat(kind.in_use(model)).double()
        (value := risk + decay * used.square().sum()).backward()
    gradient = flat(each.grad for each in trainable(model)).double()
    return value.item(), gradient, used.detach()


def error_of(kind, model, index=slice(None)):
    with torch.no_grad():
        scores = kind.scores(model.eval(), rows.taken(kind.inputs, index))
    return (scores.argmax(1) != kind.labels[index]).double().mean().item()


def close(found, expected, kind):
    found, expected = (torch.as_tensor(each).detach().cpu().double() for each in (found, expected))
    return (found - expected).norm() <= kind.precision * expected.norm()


def decayed(h):
    return h.risk() + 0.01 * measures.par_norm(h)


def on(device, kind):
    return rows.mapped(lambda each: each.to(device), (kind.inputs, kind.labels))


def check_hypothesis_of(kind, model, device, folder):
    other = made(kind, 1)
    if kind.fixed:  # the same frozen values, with other trainable ones
        other = made(kind)
        for each in trainable(other):
            each.data = 1.5 * each.data + 0.01
    weights = flat(trainable(other)).detach().float().to(device).requires_grad_()
    value, gradient, used = plainly(kind, other, 0.01)
    h = hypothesis_of(model, *on(device, kind), weights)
    assert close(h.weights[0], used, kind) and close(decayed(h), value, kind)
    assert close(torch.autograd.grad(decayed(h), weights, retain_graph=True)[0], gradient, kind)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            own = hypothesis_of(model, *on(device, kind), weights.detach())
            assert close(decayed(own), value, kind)
            assert close(measures.gradient_norm(own), measures.gradient_norm(h), kind)
    assert torch.autograd.grad(measures.gradient_norm(h), weights)[0].isfinite().all()


def check_sgld(kind, model, device, folder):
    twin, data = made(kind), on(device, kind)
    start = flat(trainable(twin)).detach()
    noises = torch.randn(2, len(start), generator=stream("noise"))
    for noise in noises:
        moves = -0.1 * plainly(kind, twin, 0.01)[1] + math.sqrt(2 * 0.1 / 50) * noise
        parts = moves.split([each.numel() for each in trainable(twin)])
        for each, part in zip(trainable(twin), parts, strict=True):
            each.data += part.view(each.shape).to(each.dtype)

    def nu(weights, _):
        return decayed(hypothesis_of(model, *data, weights))

    settings = {"alpha": 50, "step_size": 0.1, "generator": iter(noises.to(device))}
    end = sgld(nu, start.to(device), range(2), **settings)
    if not isinstance(getattr(twin, "words", None), nn.Embedding):  # a padding row takes no noise
        assert close(end, flat(trainable(twin)), kind)
    assert close(nu(end, None), plainly(kind, twin, 0.01)[0], kind) or twin.words.padding_idx == 0


def check_evaluate(kind, model, device, folder):
    twin, start = made(kind), made(kind, 0 if kind.fixed else 1)
    (risk, _, used), data = plainly(kind, twin), (kind.inputs, kind.labels)
    table = evaluate(model, data, measures=MEASURES, references=start, device=device)
    row = table.iloc[0]
    assert table.attrs["weights"] == {0: len(used)} and not table.attrs["reasons"]
    assert close(row.risk, risk, kind) and close(row.par_norm, used.square().sum(), kind)
    assert row.dist_l2 == pytest.approx((used - plainly(kind, start)[2]).norm().item(), 1e-2, 1e-6)
    assert row.empirical_risk == pytest.approx(error_of(kind, twin))
    h = hypothesis_of(model, *on(device, kind), reference=flat(trainable(start)).detach())
    for name in MEASURES:
        assert measures.named(name)(h).item() == pytest.approx(row[name], 10 * kind.precision, 1e-6)


def check_the_chains(kind, model, device, folder):
    """What every call that trains descends, for two chains side by side."""
    value, gradient, _ = plainly(kind, made(kind), 0.01)
    options = Options(independent_weights=True, device=device)
    with training_context(stream("chains")):
        examples = gathered((kind.inputs, kind.labels))
        task = prepare(model, examples, options, stream("split"), together=True).task
        start, every = task.model.weights(), task.train.every
        batch = Batch(every[:2], every.expand(2, -1), OwnStreams([stream(0, device=device)] * 2))
        for nu, scale in (
            (nu_of(decayed, None, RELEASED), 1),
            (nu_of("par_norm", 1 / 1.01, RELEASED), 1.01),
        ):
            weights = start.repeat(2, 1).requires_grad_()
            found = scale * nu.on_batches(task, start, start, every)(
                weights, weights.detach(), batch
            )
            assert close(found[1], value, kind)
            assert close(torch.autograd.grad(found.sum(), weights)[0][1], gradient, kind)
            assert close(scale * task.whole(nu, start, start, every, RELEASED), value, kind)


def check_certify_holdout(kind, model, device, folder):
    data = kind.inputs, kind.labels
    certificate = pacgibbs.certify_holdout(model, data)
    assert certificate.rigorous and certificate.covers(model)
    assert certificate.empirical_risk == pytest.approx(error_of(kind, made(kind)))
    opened = Certificate.from_json(certificate.to_json(), made(kind, 0 if kind.fixed else 1))
    assert opened.rigorous
    opened.verify(data)


def training(method, **settings):
    def check(kind, model, device, folder):
        certify = getattr(pacgibbs, f"certify_{method}")
        data, own = (kind.inputs, kind.labels), {"independent_weights": kind.fixed}
        certificate = certify(lambda: model, data, device=device, **own, **settings)
        assert certificate.rigorous == (method != "gibbs"), certificate.warnings
        scored = scored_rows(len(kind.labels), certificate.n, 0, method)
        expected = error_of(kind, certificate.model, scored)
        assert certificate.empirical_risk == pytest.approx(expected)

    return check


def check_sweep(kind, model, device, folder):
    data = kind.inputs, kind.labels
    grid = {"measures": ["par_norm", "margin"], "betas": [0.99], "alphas": [5], "seeds": 2}
    where = {"records": folder, "jobs": 1, "device": device, "independent_weights": kind.fixed}
    result = pacgibbs.sweep(lambda: model, data, data, epochs=1, **grid, **where)
    for index, row in result.table.iterrows():
        network = result.model(index)
        assert row.test_risk == pytest.approx(error_of(kind, network), abs=kind.precision)
        if row.measure == "par_norm":
            assert close(row.measure_value, plainly(kind, network)[2].square().sum(), kind)


def check_learn_measure(kind, model, device, folder):
    short = {"trainings": 13, "steps": 2, "epochs": 1, "width": 4, "device": device}
    data = kind.inputs, kind.labels
    neural = pacgibbs.learn_measure(lambda: model, data, independent_weights=kind.fixed, **short)
    twin = made(kind)
    used = plainly(kind, twin)[2]
    assert neural.shapes == tuple(tuple(each.shape) for each in kind.in_use(twin))
    expected = neural._gaps(used.float()[None])[0]
    assert close(neural.predict(model), expected, kind)
    assert close(neural(hypothesis_of(model, *on(device, kind))), expected, kind)
    assert close(evaluate(model, data, measures=[neural], device=device).learned[0], expected, kind)


CALLS = {
    "hypothesis_of": check_hypothesis_of,
    "sgld": check_sgld,
    "evaluate": check_evaluate,
    "the chains": check_the_chains,
    "certify_holdout": check_certify_holdout,
    "certify_gaussian": training("gaussian", epochs=2, posterior_steps=2),
    "certify_annealed": training("annealed", steps=20, measure="par_norm", beta=0.99),
    "certify_gibbs": training("gibbs", epochs=1, alpha=1),
    "sweep": check_sweep,
    "learn_measure": check_learn_measure,
}
QUICK_CALLS = "hypothesis_of", "evaluate", "the chains"
QUICK_KINDS = "attending", "pruned", "checkpointed"
QUICK_ON_GPU = "LSTM", "masked by hand"


def cells():
    for device in ("cpu", "cuda"):
        for name in KINDS:
            for call in CALLS:
                quick = call in QUICK_CALLS or name in QUICK_KINDS
                if device == "cuda":
                    quick = call in QUICK_CALLS and name in QUICK_ON_GPU
                yield pytest.param(name, call, device, marks=() if quick else pytest.mark.slow)


def state_of(model):
    """Every tensor with its identity, and every flag, hook and plain tensor."""
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers()]
    found = [(n, type(t), t.data_ptr(), t.requires_grad, t.grad, t.tolist()) for n, t in tensors]
    for part in model.modules():
        plain = {name: id(each) for name, each in vars(part).items() if torch.is_tensor(each)}
        found.append((type(part), part.training, len(part._forward_pre_hooks), plain))
    return found


@pytest.mark.parametrize(("name", "call", "device"), list(cells()))
def test_a_call_agrees_with_plain_torch(name, call, device, tmp_path, workers_here, request):
    if (name, device) == ("scripted", "cuda") and not torch.cuda.is_available():
        pytest.skip("the pretend GPU cannot see inside a script")
    if device == "cuda" and not torch.cuda.is_available():
        request.getfixturevalue("gpu")
    model = moved(made(KINDS[name]), device)
    before = state_of(model)
    CALLS[call](KINDS[name], model, device, tmp_path)
    assert state_of(model) == before


def test_the_pretend_gpu_has_cudnns_rule():
    kind = KINDS["LSTM"]
    with pretend_cuda():
        model, (x, _) = made(kind).to("cuda"), on("cuda", kind)
        model(x).sum().backward()
        with pytest.raises(RuntimeError, match="training mode"):
            model.eval()(x).sum().backward()


def resnet():
    from torchvision.models import resnet18

    return resnet18(num_classes=3)


def vision_transformer():
    from torchvision.models import VisionTransformer

    model = VisionTransformer(32, 8, 2, 2, 16, 32, num_classes=3)
    nn.init.normal_(model.heads.head.weight)  # torchvision starts it at 0
    return model


@pytest.mark.slow
@pytest.mark.parametrize("factory", [resnet, vision_transformer])
def test_real_models(factory):
    x = torch.randn(16, 3, 32, 32, generator=stream("pictures"))
    kind = Kind(factory, x, labels=LABELS[:16], precision=1e-3, fixed=True)
    model = made(kind)
    before = {name: each.clone() for name, each in model.state_dict().items()}
    with warnings.catch_warnings(action="ignore"):
        check_hypothesis_of(kind, model, "cpu", None)
        check_evaluate(kind, model, "cpu", None)
        check_certify_holdout(kind, model, "cpu", None)
        check_sgld(kind, model, "cpu", None)
        few = {"epochs": 3, "posterior_steps": 2, "prior_scales": [0.001]}
        training("gaussian", **few)(kind, model, "cpu", None)
    assert model.training and all(torch.equal(before[n], t) for n, t in model.state_dict().items())
