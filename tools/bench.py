"""make bench: the time of one whole SGLD step on 64 examples, several ways, on one thread.

The contestants take turns in short rounds, so a busy moment on the machine slows them alike.
Each is judged by its median round.
"""

import json
import math
import resource
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn

from pacgibbs import network
from pacgibbs.campaign.executors import Workers, local_workers
from pacgibbs.campaign.worker import processor, worker_arithmetic
from pacgibbs.data import Data
from pacgibbs.engine.backends import Backend, choose_backend
from pacgibbs.engine.backends.grouped import Grouped
from pacgibbs.engine.chains import Batch, Chain, Row, run_epoch
from pacgibbs.engine.model.paper import PaperModel
from pacgibbs.engine.objective import nu_of
from pacgibbs.engine.task import Split, Task, load_task
from pacgibbs.intake.data.examples import gathered
from pacgibbs.intake.problem import Options
from pacgibbs.protocols import RELEASED
from pacgibbs.sampler import BATCH_SIZE
from pacgibbs.support.files import write_atomically
from pacgibbs.support.randomness import stream
from pacgibbs.sweeps.subject import subject_of
from tools.notebooks import ROOT

ALPHA, STEP_SIZE, ROUNDS = 60_000.0, 0.1, 7
# A direct convolution's multiply-adds: forward, weight gradient and, after layer 1, input gradient.
FLOP_PER_STEP = 2 * BATCH_SIZE * (2 * 26**2 * 250 + 3 * (12**2 + 10**2 + 8**2) * 2500)

Round = Callable[[], int]  # does some steps, and says how many
Minibatch = Callable[[], tuple[Tensor, Tensor]]


@cache
def full_size_task() -> Task:
    """The embedded sample five times over, to match a full set's memory and cache misses."""
    task = load_task(Data("mnist"), choose_backend("cpu"))
    train, test = (
        Split(s.inputs.repeat(5, 1, 1), s.labels.repeat(5)) for s in (task.train, task.test)
    )
    return Task(task.model, train, test)


def ours(backend: Backend, count: int, steps: int) -> Round:
    """The sampler's own epoch, for as many chains at once as a campaign would run."""
    source = full_size_task()
    splits = (
        Split(s.inputs.to(backend.device), s.labels.to(backend.device))
        for s in (source.train, source.test)
    )
    task = Task(PaperModel(backend), *splits)
    chains = []
    for i in range(count):
        examples = torch.randperm(60_000, generator=stream("examples", i))[: steps * BATCH_SIZE]
        start = network.initial_weights(stream("start", i))
        chains.append(Chain(start.to(backend.device), ALPHA, examples.to(backend.device), str(i)))
    rows = [Row(i, chain.start, STEP_SIZE, "bench") for i, chain in enumerate(chains)]

    def objective(weights: Tensor, batch: Batch) -> Tensor:
        return task.on_batch(weights, weights, batch, RELEASED).risk()

    return lambda: len(run_epoch(objective, chains, rows)) * steps


def plain_model() -> nn.Module:
    layers = []
    for inputs, stride in zip((1, 10, 10, 10), network.STRIDES, strict=True):
        layers += [nn.Conv2d(inputs, 10, 5, stride, padding=1), nn.LeakyReLU()]
    model = nn.Sequential(*layers, nn.AvgPool2d(8), nn.Flatten())
    nn.utils.vector_to_parameters(network.initial_weights(stream("start", 0)), model.parameters())
    return model


def minibatch() -> tuple[Tensor, Tensor]:
    train, index = full_size_task().train, torch.randint(60_000, (BATCH_SIZE,))
    return train.inputs[index].unsqueeze(1), train.labels[index]


def small_model() -> nn.Module:
    """A user's model, as for scikit-learn's digits."""
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))


@cache
def small_table() -> tuple[Tensor, Tensor]:
    x = torch.randn(1792, 64, generator=stream("table"))
    return x, x[:, :10].argmax(1)


def small_minibatch() -> tuple[Tensor, Tensor]:
    (x, y), index = small_table(), torch.randint(1792, (BATCH_SIZE,))
    return x[index], y[index]


def swept(measure: str, count: int = 15) -> Round:
    """One epoch of the chains that a sweep advances together: five α and three seeds."""
    subject, _ = subject_of(small_model, gathered(small_table()), None, Options())
    task = subject.problem(0, 0, torch.device("cpu")).task
    starts = torch.stack([task.model.initial(stream(i)) for i in range(count)])
    chains = [Chain(start, ALPHA, task.train.every, str(i)) for i, start in enumerate(starts)]
    rows = [Row(i, start, STEP_SIZE, "bench") for i, start in enumerate(starts)]
    nu = nu_of(measure, None, RELEASED)
    evaluate = nu.on_batches(task, starts[0], starts[0], task.train.every)

    def objective(weights: Tensor, batch: Batch) -> Tensor:
        return evaluate(weights, starts[batch.chains], batch)

    return lambda: len(run_epoch(objective, chains, rows)) * 1792 // BATCH_SIZE


def plain_pytorch(steps: int, model: nn.Module, minibatch: Minibatch) -> Round:
    def run() -> int:
        for _ in range(steps):
            images, labels = minibatch()
            model.zero_grad()
            network.bounded_cross_entropy(model(images), labels).mean().backward()
            with torch.no_grad():
                for weights in model.parameters():
                    weights.add_(weights.grad, alpha=-STEP_SIZE)
                    weights.add_(torch.randn_like(weights), alpha=math.sqrt(2 * STEP_SIZE / ALPHA))
        weights.cpu()  # which waits for a GPU
        return steps

    return run


def posteriors_package(steps: int, model: nn.Module, minibatch: Minibatch) -> Round:
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # pages of them
        import posteriors

    def log_posterior(
        parameters: dict[str, Tensor], batch: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, Tensor]:
        scores = torch.func.functional_call(model, parameters, batch[0])
        return -network.bounded_cross_entropy(scores, batch[1]).mean(), torch.tensor([])

    sgld = posteriors.sgmcmc.sgld.build(log_posterior, lr=STEP_SIZE, temperature=1 / ALPHA)

    def run() -> int:
        state = sgld.init({name: weights.detach() for name, weights in model.named_parameters()})
        for _ in range(steps):
            state, _ = sgld.update(state, minibatch())
        next(iter(state.params.values())).cpu()
        return steps

    return run


def seconds_per_step(run: Round) -> float:
    began = time.perf_counter()
    steps = run()
    return (time.perf_counter() - began) / steps


def median_seconds(contestants: dict[str, Round]) -> dict[str, float]:
    rounds = [
        {name: seconds_per_step(run) for name, run in contestants.items()}
        for _ in range(ROUNDS + 1)
    ][1:]
    return {name: statistics.median(times[name] for times in rounds) for name in contestants}


def worker_round(start_at: float) -> tuple[float, float]:
    """One worker's steps a second, and its peak memory in GB."""
    with worker_arithmetic():
        run = ours(choose_backend("cpu"), 5, 40)
        time.sleep(max(0, start_at - time.time()))
        rate = 1 / seconds_per_step(run)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return rate, peak * (1 if sys.platform == "darwin" else 1024) / 1e9


def scaling() -> dict[str, float]:
    """Two workers' throughput over one's, where "one" is each of the two in turn."""
    from tools.bench import worker_round  # by name, so that a worker keeps its cached data

    with local_workers(1) as first, local_workers(1) as second:

        def measure(*pools: Workers) -> list[tuple[float, float]]:
            start_at = time.time() + 0.05
            jobs = [pool.executor.submit(worker_round, start_at) for pool in pools]
            return [job.result() for job in jobs]

        measure(first, second)
        ratios = []
        for _ in range(ROUNDS):
            before, together, after = measure(first), measure(first, second), measure(second)
            ratios.append(sum(rate for rate, _ in together) / ((before[0][0] + after[0][0]) / 2))
    return {
        "two_worker_speedup": statistics.median(ratios),
        "worker_peak_gb": max(peak for _, peak in together),
    }


def main() -> None:
    torch.set_num_threads(1)
    cpu = torch.device("cpu")
    backend = choose_backend("cpu")
    if backend.name != "kernel":
        sys.exit("The benchmark needs the kernel, and so a C compiler.")
    contestants = {
        "kernel": ours(backend, 5, 30),
        "kernel, one chain": ours(backend, 1, 80),
        "grouped": ours(Grouped(cpu), 8, 3),
        "plain": plain_pytorch(10, plain_model(), minibatch),
        "posteriors": posteriors_package(10, plain_model(), minibatch),
    }
    step = median_seconds(contestants)
    small = median_seconds(
        {
            "sweep": swept("risk"),
            "sweep, margin": swept("margin"),
            "plain": plain_pytorch(100, small_model(), small_minibatch),
            "posteriors": posteriors_package(50, small_model(), small_minibatch),
        }
    )
    result = {
        "format": 1,
        "processor": processor(cpu),
        "torch": str(torch.__version__),
        "ms_per_step": {name: 1e3 * seconds for name, seconds in step.items()},
        "gflops": {name: FLOP_PER_STEP / seconds / 1e9 for name, seconds in step.items()},
        "speedup_per_core": step["plain"] / step["kernel"],
        "small_model_ms_per_step": {name: 1e3 * seconds for name, seconds in small.items()},
        "sweep_speedup": min(small["plain"], small["posteriors"]) / small["sweep"],
        **scaling(),
    }
    write_atomically(ROOT / "build" / "bench.json", json.dumps(result, indent=2) + "\n")
    print(f"{result['processor']}, torch {result['torch']}, one thread")
    print(f"{'':20}{'ms a step':>10}{'GFLOP/s':>10}{'over plain':>12}")
    for name, seconds in step.items():
        rate, ratio = result["gflops"][name], step["plain"] / seconds
        print(f"{name:20}{1e3 * seconds:10.2f}{rate:10.1f}{ratio:11.1f}x")
    print(f"GFLOP/s counts a direct convolution's {FLOP_PER_STEP / 1e6:.0f} MFLOP a step.")
    print("A 64-32-10 network, for each chain:")
    for name, seconds in small.items():
        print(f"{name:20}{1e3 * seconds:10.3f}{'':10}{small['plain'] / seconds:11.1f}x")
    print(
        "Two workers: {two_worker_speedup:.2f}x one, {worker_peak_gb:.2f} GB each.".format(**result)
    )


if __name__ == "__main__":
    main()
