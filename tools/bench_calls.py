"""make bench-calls: time every public call, beside the plain work that it cannot avoid.

That work is written here in plain PyTorch, with the same numbers of steps and examples. Both run on
one thread, take turns, and are judged by their best round.
"""

import json
import math
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from scipy import special
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn
from torch.nn import functional

import pacgibbs
from pacgibbs.annealing import target
from pacgibbs.campaign.worker import processor
from pacgibbs.network import bounded_cross_entropy
from pacgibbs.support.files import write_atomically
from tools.notebooks import ROOT

Call = Callable[[], object]
Pair = tuple[str, Call, Call]  # a name, the public call, and its plain work
SIZES = {"small": (640, 20, 16), "large": (6400, 100, 128)}  # rows, columns and hidden units
QUIET = {"progress": False, "device": "cpu"}


def table(rows: int, columns: int) -> tuple[Tensor, Tensor]:
    x = torch.randn(rows, columns, generator=torch.Generator().manual_seed(rows))
    return x, x[:, :5].argmax(1)


def perceptron(columns: int, hidden: int) -> nn.Module:
    return nn.Sequential(nn.Linear(columns, hidden), nn.ReLU(), nn.Linear(hidden, 5))


def steps(model: nn.Module, x: Tensor, y: Tensor, count: int, noisy: bool, batch: int = 64) -> None:
    """Plain SGLD if `noisy`, and otherwise Adam."""
    parameters = list(model.parameters())
    optimiser = (torch.optim.SGD if noisy else torch.optim.Adam)(parameters, 0.01)
    for index in torch.randint(len(y), (count, batch)):
        optimiser.zero_grad()
        bounded_cross_entropy(model(x[index]), y[index]).mean().backward()
        optimiser.step()
        for weights in parameters if noisy else ():
            weights.detach().add_(torch.randn_like(weights), alpha=1e-3)


def posterior_steps(model: nn.Module, x: Tensor, y: Tensor, count: int, batch: int = 64) -> None:
    """Adam on a Gaussian's means and deviations, through one draw a step."""
    means = dict(model.named_parameters())
    spreads = {name: torch.full_like(each, -5.0).requires_grad_() for name, each in means.items()}
    optimiser = torch.optim.Adam([*means.values(), *spreads.values()], 0.001)
    for index in torch.randint(len(y), (count, batch)):
        optimiser.zero_grad()
        drawn = {n: w + spreads[n].exp() * torch.randn_like(w) for n, w in means.items()}
        loss = functional.cross_entropy(
            torch.func.functional_call(model, drawn, x[index]), y[index]
        )
        kl = sum(
            (w.square() + (2 * spreads[n]).exp() - 2 * spreads[n]).sum() for n, w in means.items()
        )
        (loss + kl / len(y)).backward()
        optimiser.step()


def every_measure(model: nn.Module, x: Tensor, y: Tensor) -> None:
    """The forward pass, the risk's gradient, the two passes of Fisher-Rao, and the norms."""
    parameters, logits = list(model.parameters()), model(x)
    torch.autograd.grad(bounded_cross_entropy(logits, y).mean(), parameters, retain_graph=True)
    shares = torch.ones(len(y), requires_grad=True)
    losses = functional.cross_entropy(logits, y, reduction="none")
    parts = torch.autograd.grad(losses, parameters, shares, create_graph=True)
    torch.autograd.grad(sum((a * b).sum() for a, b in zip(parts, parameters, strict=True)), shares)
    for weights in parameters:
        torch.linalg.matrix_norm(weights, 2) if weights.ndim == 2 else weights.norm()


def training_calls(rows: int, columns: int, hidden: int) -> Iterator[Pair]:
    data, make = table(rows, columns), partial(perceptron, columns, hidden)
    (x, y), model, epoch = data, make(), math.ceil(rows / 64)

    def nu(weights: Tensor, index: Tensor) -> Tensor:
        return pacgibbs.hypothesis_of(model, x[index], y[index], weights).risk()

    def chain() -> Tensor:
        start = nn.utils.parameters_to_vector(model.parameters())
        settings = {"alpha": rows, "step_size": 0.01, "generator": torch.Generator()}
        return pacgibbs.sgld(nu, start, torch.randint(rows, (1000, 64)), **settings)

    def swept() -> object:
        with tempfile.TemporaryDirectory() as folder:
            grid = {"measures": ["risk", "margin"], "seeds": 1, "epochs": 1000 // epoch}
            return pacgibbs.sweep(make, data, records=folder, jobs=1, **grid, **QUIET)

    def plain(count: int, noisy: bool = True, batch: int = 64) -> Call:
        return lambda: steps(make(), x, y, count, noisy, batch)

    def gaussian_work() -> None:
        plain(1000, noisy=False)()
        posterior_steps(make(), x, y, 600)

    def annealed_work() -> None:
        # Its batches are as large as is cheap, since their noise costs nats.
        weights = sum(each.numel() for each in model.parameters())
        batch = min(max(target._CHEAP // weights, 64), target._LARGEST_BATCH, rows)
        posterior_steps(make(), x, y, 800, batch)
        plain(1200, batch=batch)()

    def zoo_work() -> None:
        """Of 39 trainings, each with eleven snapshots to score."""
        plain(39 * 100)()
        with torch.no_grad():
            for _ in range(39 * 11):
                model(x).argmax(1)

    yield "sgld", chain, plain(1000)
    yield "certify_gaussian", partial(pacgibbs.certify_gaussian, make, data, **QUIET), gaussian_work
    annealed = partial(pacgibbs.certify_annealed, make, data, steps=2000, **QUIET)
    yield "certify_annealed", annealed, annealed_work
    # Two chains of 1,000 steps: the second is the check of mixing.
    yield "certify_gibbs", partial(pacgibbs.certify_gibbs, make, data, **QUIET), plain(2000)
    yield "sweep", swept, plain(10 * 1000)
    short = {"trainings": 26, "steps": 100, "epochs": 10}
    yield (
        "learn_measure",
        partial(pacgibbs.learn_measure, make, data, **short, **QUIET),
        zoo_work,
    )


def scoring_calls(rows: int, columns: int, hidden: int) -> Iterator[Pair]:
    (x, y), models = table(rows, columns), [perceptron(columns, hidden) for _ in range(20)]
    yield (
        "evaluate",
        partial(pacgibbs.evaluate, models, (x, y), **QUIET),
        lambda: [every_measure(each, x, y) for each in models],
    )
    many = table(600_000 if rows > 1000 else rows, 20)
    module, fitted = perceptron(20, hidden), LogisticRegression().fit(*table(1000, 20))
    certify, arrays = partial(pacgibbs.certify_holdout, progress=False), [t.numpy() for t in many]
    forward = torch.no_grad()(lambda: module(many[0]).argmax(1) != many[1])
    yield "certify_holdout, a module", partial(certify, module, many), forward
    estimator = partial(certify, fitted, tuple(arrays))
    yield "certify_holdout, an estimator", estimator, partial(fitted.predict, arrays[0])
    certificate = certify(module, many)
    yield "Certificate.verify", partial(certificate.verify, many), forward
    yield (
        "Certificate, to JSON and back",
        lambda: pacgibbs.Certificate.from_json(certificate.to_json(), module),
        lambda: json.loads(json.dumps([each.tolist() for each in module.parameters()])),
    )


def bound_calls(count: int) -> Iterator[Pair]:
    """A bisection to 1e-9 cannot avoid 30 evaluations of kl."""
    risk = np.random.default_rng(0).uniform(0, 0.5, count)
    errors = np.round(1000 * risk)

    def kl_work(times: int) -> Call:
        return lambda: [special.rel_entr([risk, 1 - risk], 0.5).sum(0) for _ in range(times)]

    for name, arguments, work in [
        ("kl", (risk, 0.5), kl_work(1)),
        ("kl_inverse", (risk, 0.1), kl_work(30)),
        ("kl_inverse_lower", (risk, 0.1), kl_work(30)),
        ("gibbs_bound", (risk, 9, 1000, 0.05), kl_work(30)),
        ("lever_bound", (risk, 9, 1000, 0.05), kl_work(30)),
        ("private_prior_bound", (risk, 9, 9, 1000, 0.05), kl_work(30)),
        ("pac_bayes_kl_bound", (risk, 9, 1000, 0.05), kl_work(30)),
        ("unproven_kl_conjecture", (risk, 9, 1000, 0.05), kl_work(30)),
        ("generic_bound", (risk, 9, 30, 0.05, pacgibbs.kl), kl_work(30)),
        ("chernoff_bound", (errors, 1000, 0.05), kl_work(30)),
        ("catoni_bound", (risk, 9, 1000, 0.05, 2), partial(np.expm1, risk)),
        (
            "binomial_tail_bound",
            (errors, 1000, 0.05),
            partial(special.betaincinv, errors + 1, 1000 - errors, 0.95),
        ),
    ]:
        yield name, partial(getattr(pacgibbs, name), *arguments), work


def pairs() -> Iterator[tuple[str, Pair]]:
    for size, shape in SIZES.items():
        count = 1 if size == "small" else 100_000
        for pair in (*training_calls(*shape), *scoring_calls(*shape), *bound_calls(count)):
            yield size, pair
    neural, model = pacgibbs.Neural.pretrained("mnist"), pacgibbs.PaperNetwork()
    first_layer = partial(torch.mv, torch.ones(88, 7790), torch.ones(7790))
    yield "small", ("Neural.predict", partial(neural.predict, model), first_layer)


def seconds(call: Call) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def main() -> None:
    torch.set_num_threads(1)
    rows = []
    print(f"{'':38}{'seconds':>9}{'plain':>9}{'ratio':>8}")
    with warnings.catch_warnings(action="ignore"):
        for size, (name, *calls) in pairs():
            own, plain = np.min([[seconds(call) for call in calls] for _ in range(2)], axis=0)
            rows.append({"call": name, "size": size, "seconds": own, "plain_seconds": plain})
            print(f"{name:32}{size:6}{own:9.3f}{plain:9.3f}{own / plain:8.1f}", flush=True)
    result = {"format": 2, "processor": processor(torch.device("cpu")), "calls": rows}
    write_atomically(ROOT / "build" / "bench_calls.json", json.dumps(result, indent=2) + "\n")


if __name__ == "__main__":
    main()
