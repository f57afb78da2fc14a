"""make gpu-check: test and time the CUDA path, and write build/gpu.json.

It needs only torch and pacgibbs's other dependencies: python tools/gpu_check.py
"""

import importlib.util
import json
import math
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from timeit import timeit
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
if __name__ == "__main__":  # in place of this folder, whose modules would hide others
    sys.path[:1] = [str(ROOT / "lib"), str(ROOT)]

import torch

import pacgibbs
from pacgibbs import campaign, network
from pacgibbs.data import Data, load
from pacgibbs.engine.backends import choose_backend, proving, rough_backend, tensor
from pacgibbs.engine.backends.grouped import Grouped
from pacgibbs.engine.devices import choose_device
from pacgibbs.engine.graphs import EagerWarning
from pacgibbs.engine.neural_training import Training, train_together
from pacgibbs.experiments.study import Study
from pacgibbs.small_data import convex
from pacgibbs.small_data.learner import Learner, meta_train
from pacgibbs.small_data.settings import SETTINGS, Cnn, Recipe
from pacgibbs.small_data.tasks import draw_tasks
from pacgibbs.support.files import write_atomically
from pacgibbs.support.precision import exact_float32
from pacgibbs.support.randomness import stream
from tests.pinned import one_of_each_kind
from tools import bench, figures, gpu_plan

CHAINS = (1, 8, 64, 256, 512)
WIDTH, DESIGN = 1024, Cnn()  # the papers' sizes
TEST_SECONDS, LAST_TIMING = 150, 420


def run_tests() -> str:
    if not all(map(importlib.util.find_spec, ("pytest", "hypothesis", "sklearn"))):
        return "not run: pytest, hypothesis or scikit-learn is missing"
    names = "graphs", "backends", "devices", "certify_training", "annealing", "small_data_learning"
    files = [
        next(ROOT.glob(f"tests/*/test_{name}.py")) for name in (*names, "fused", "tensor_cores")
    ]
    command = [sys.executable, "-m", "pytest", "-q", "-k", "cuda", *files]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "lib")}
    subprocess.run(command, cwd=ROOT, env=environment, check=True, timeout=TEST_SECONDS)
    return "passed"


def run_every_kind() -> dict[str, str]:
    runs = campaign.with_needs(one_of_each_kind())
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as here:
        store = campaign.Store(Path(folder))
        campaign.compute(runs, store, device="cuda", jobs=1, executor=here, progress=False)
        records = {run.kind: store.read(run) for run in runs}
    if diverged := [kind for kind, each in records.items() if each.measurements.get("diverged")]:
        raise RuntimeError(f"these runs diverged: {diverged}")
    return {kind: record.provenance["backend"] for kind, record in records.items()}


def certify(examples: int = 2000, steps: int = 500) -> dict[str, float]:
    """One of each. The errors that it counted must be those of its model on the CPU."""
    train, _ = load(Data("mnist", "sample", examples), fixed_scale=True)
    data = train.images, train.labels
    usual = {"factory": pacgibbs.PaperNetwork, "data": data, "device": "cuda", "progress": False}
    with warnings.catch_warnings(action="ignore", category=pacgibbs.CertificateWarning):
        found = [
            pacgibbs.certify_gaussian(prior_ratio=0, posterior_steps=steps, **usual),
            pacgibbs.certify_annealed(steps=steps, **usual),
            pacgibbs.certify_gibbs(epochs=2, alpha=examples / 4, **usual),
        ]
    for certificate in found:
        on_cpu = pacgibbs.certify_holdout(certificate.model, data, progress=False).empirical_risk
        if abs(on_cpu - certificate.empirical_risk) > 1.5 / examples:
            raise RuntimeError(f"the {certificate.method} model errs differently on the CPU")
    found.append(pacgibbs.certify_holdout(found[0].model.cuda(), data, progress=False))
    return {certificate.method: certificate.bound for certificate in found}


def time_steps(chains: Sequence[int], steps: int, deadline: float) -> dict[str, dict[int, Any]]:
    """Milliseconds for one step of all the chains. Plain PyTorch runs them one after another."""
    device, train = torch.device("cuda"), bench.full_size_task().train
    images, labels = train.inputs.to(device), train.labels.to(device)

    def minibatch() -> tuple[torch.Tensor, torch.Tensor]:
        index = torch.randint(len(labels), (64,), device=device)
        return images[index].unsqueeze(1), labels[index]

    def milliseconds(make: Callable[[], bench.Round], count: int) -> float | None:
        if time.monotonic() > deadline:
            return None
        try:
            run = make()
            return 1e3 * count * min(bench.seconds_per_step(run) for _ in range(3))
        except torch.OutOfMemoryError:
            return None

    exact = choose_backend("cuda")
    backends = {each.name: each for each in (rough_backend(exact), exact, Grouped(device))}
    lengths = dict.fromkeys(backends, steps) | {"grouped": math.ceil(steps / 20)}  # it is slow
    table = {
        name: {n: milliseconds(partial(bench.ours, backend, n, lengths[name]), n) for n in chains}
        for name, backend in backends.items()
    }
    loops = {"plain": bench.plain_pytorch}
    if importlib.util.find_spec("posteriors"):
        loops["posteriors"] = bench.posteriors_package
    for name, loop in loops.items():
        one = milliseconds(partial(loop, steps, bench.plain_model().to(device), minibatch), 1)
        table[name] = {n: one and one * n for n in chains}
    return table


def time_loops(steps: int) -> dict[str, Any]:
    """Milliseconds for a step of each loop at its real size, and whether it was captured."""
    cuda, generator = torch.device("cuda"), stream("timing", device="cuda")
    train, _ = load(Data("mnist", "sample", 2000), fixed_scale=True)

    def predictor(count: int) -> None:
        weights = torch.randn(64 * count + 64, network.PARAMETERS, generator=generator, device=cuda)
        settings = {"width": WIDTH, "batch_size": 64, "val_ratio": 1 / (count + 1), "lr": 1e-3}
        train_together([Training(weights, weights[:, 0].abs(), generator, [None], **settings)], 1)

    def meta(count: int) -> None:
        learner = Learner(DESIGN, Recipe(steps=count), "catoni", 30, 12, stream("timing"))
        meta_train(
            learner.to(cuda), draw_tasks(64, 30, stream("timing")).to(cuda), stream("timing")
        )

    def learned_delta(count: int) -> None:
        own = convex.ConvexNetwork(WIDTH, stream("timing")).to(cuda)
        list(convex.descend(SETTINGS["stoch2"], own, count, 10 * WIDTH, False))
        own.values()

    def annealed(count: int) -> None:
        data = train.images, train.labels
        pacgibbs.certify_annealed(
            network.PaperNetwork, data, steps=count, device="cuda", progress=False
        )

    found = {}
    loops = {"predictor": predictor, "meta": meta, "convex": learned_delta, "certificate": annealed}
    for kind, loop in loops.items():
        with warnings.catch_warnings(record=True, action="always") as said, exact_float32():
            times = [timeit(partial(loop, count), number=1) for count in (steps, steps, 3 * steps)]
        eager = sorted({str(each.message) for each in said if each.category is EagerWarning})
        found[kind] = {"ms": max(1e3 * (times[2] - times[1]) / (2 * steps), 1e-3), "eager": eager}
    return found


def estimated_hours(runs: Sequence[Any], result: dict[str, Any]) -> dict[str, float]:
    """For each kind of run, from the batches that would be planned and the times in `result`.

    What is not timed itself, such as NEURAL's chains, goes by its cost in minibatch gradients.
    """
    table, hours = result["ms_per_step"], Counter[str]()
    for group in gpu_plan.groups_of(runs):
        first, (_, replays) = group[0], gpu_plan.steps_of(group)
        if replays:
            trainings = len({run.lr for run in group}) if first.kind == "predictor" else 1
            ms = trainings * replays * result["loops"][first.kind]["ms"]
        else:
            name = result["rough_backend" if getattr(first, "is_rough", False) else "backend"]
            timed = {count: ms for count, ms in table[name].items() if ms}
            nearest = min(timed, key=lambda count: abs(count - len(group)))
            ms = sum(run.cost for run in group) * timed[nearest] / nearest
        hours[first.kind] += ms / 3.6e6
    return {**hours, "all": hours.total()}


def main(chains: Sequence[int] = CHAINS, steps: int = 100, output: Path = ROOT / "build") -> None:
    began = time.monotonic()
    try:
        choose_device("cuda")
    except ValueError as error:
        sys.exit(f"There is no GPU to check: {error}")
    rough = rough_backend(backend := choose_backend("cuda"))
    result: dict[str, Any] = {
        "format": 2,
        "gpu": torch.cuda.get_device_name(backend.device),
        "torch": str(torch.__version__),
        "backend": backend.name,
        "error_against_autograd": proving.disagreement(backend),
        "rough_backend": rough.name,
        "rough_error_against_autograd": proving.disagreement(rough, rough is not backend),
    }
    failures = [] if backend.name == "fused" else ["the CUDA kernel is not in use"]
    if not failures and rough is backend and tensor.has_room():
        failures.append("this GPU has room for the tensor-core kernel, but it is not in use")
    stages = {
        "tests": run_tests,
        "runs": run_every_kind,
        "certificates": certify,
        "loops": partial(time_loops, steps),
        "ms_per_step": partial(time_steps, chains, steps, began + LAST_TIMING),
    }
    for name, stage in stages.items():
        try:
            result[name] = stage()
        except Exception as error:  # the other stages still have something to say
            failures.append(f"{name}: {type(error).__name__}: {error}")
        print(
            f"{time.monotonic() - began:4.0f} s  {name}: {result.get(name, 'failed')}", flush=True
        )
    if table := result.get("ms_per_step"):
        own = table[rough.name]
        rates = {n: n * bench.FLOP_PER_STEP / ms / 1e9 for n, ms in own.items() if ms}
        result["tflops"] = rates
        result["over_grouped"] = {
            n: ms and own[n] and ms / own[n] for n, ms in table["grouped"].items()
        }
        if "loops" in result and all(any(table[each.name].values()) for each in (backend, rough)):
            plans = {"first_paper": figures.first_papers_runs(Study())}
            plans["everything"] = figures.every_run(Study(), figures.all_notebooks())
            result["estimated_hours"] = {
                n: estimated_hours(runs, result) for n, runs in plans.items()
            }
    failures += [
        f"{kind}: {why}" for kind, each in result.get("loops", {}).items() for why in each["eager"]
    ]
    result |= {"seconds": round(time.monotonic() - began), "failures": failures}
    write_atomically(output / "gpu.json", text := json.dumps(result, indent=2) + "\n")
    print(text)
    if failures:
        sys.exit("The GPU check failed:\n" + "\n".join(failures))


if __name__ == "__main__":
    main()
