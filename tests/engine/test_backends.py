import math
import os
import platform
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from pacgibbs import network
from pacgibbs.engine import backends
from pacgibbs.engine.backends import compiler, winograd
from pacgibbs.engine.backends.grouped import Grouped
from pacgibbs.engine.backends.kernel import Kernel
from pacgibbs.support.randomness import stream

X86 = platform.machine() == "x86_64"
AVX2 = X86 and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
AVX512 = X86 and torch.backends.cpu.get_cpu_capability() == "AVX512"


HAS_COMPILER = bool(os.environ.get("CC") or shutil.which("cc"))


def only_if(condition, name, reason):
    return pytest.param(name, marks=pytest.mark.skipif(not condition, reason=reason))


@cache
def build(name):
    if name in ("cpu", "cuda"):
        return Grouped(torch.device(name))
    if not HAS_COMPILER:
        pytest.skip("there is no C compiler")
    return Kernel(compiler.load_library(name))


@pytest.fixture(
    params=[
        compiler.NATIVE,
        only_if(AVX2, "-march=haswell", "8 lanes need AVX2"),
        only_if(X86, "-march=x86-64", "the native build already has 4 lanes"),
        "cpu",
        only_if(torch.cuda.is_available(), "cuda", "there is no CUDA device"),
    ]
)
def backend(request):
    return build(request.param)


def inputs(task, chains, count, device="cpu"):
    weights = torch.stack([2 * network.initial_weights(stream("w", i)) for i in range(chains)])
    index = torch.randint(200, (chains, count), generator=stream("index", count))
    return [each.to(device) for each in (weights, task.train.inputs, task.train.labels, index)]


def module(weights):
    """The network as the paper words it, sharing no code with the library."""
    layers = []
    for channels, stride in ((1, 1), (10, 2), (10, 1), (10, 1)):
        layers += [nn.Conv2d(channels, 10, 5, stride, padding=1), nn.LeakyReLU()]
    model = nn.Sequential(*layers, nn.AvgPool2d(8), nn.Flatten()).double()
    nn.utils.vector_to_parameters(weights.cpu().double(), model.parameters())
    return model


@pytest.mark.parametrize("count", [1, 7, 16, 17, 37, 64])
@pytest.mark.parametrize("labelled", [True, False])
def test_loss_gradient_and_logits_agree_with_autograd(task, backend, count, labelled):
    weights, images, labels, index = inputs(task, 2, count, backend.device)
    loss, gradient = backend.loss_and_gradient(weights, images, labels if labelled else None, index)
    logits = backend.logits(weights, images, index)
    for chain, examples in enumerate(index.cpu()):
        model = module(weights[chain])
        scores = model(task.train.inputs[examples].double().unsqueeze(1))
        right = scores.softmax(1)[range(count), task.train.labels[examples]]
        bounded = -torch.log(math.exp(-4) + (1 - 2 * math.exp(-4)) * right) / 4
        expected = (bounded if labelled else scores.sum(1)).mean()
        expected.backward()
        assert torch.allclose(logits[chain].cpu().double(), scores, atol=2e-5)
        assert loss[chain].item() == pytest.approx(expected.item(), rel=1e-5)
        for ours, parameter in zip(
            gradient[chain].cpu().split(network.TENSOR_SIZES), model.parameters(), strict=True
        ):
            # Rounding can put an activation on the other side of a kink, hence the norm.
            assert (ours - parameter.grad.flatten()).norm() < 2e-3 * parameter.grad.norm()


def test_the_gradient_is_accurate_to_rounding_away_from_kinks(task, backend):
    weights, images, labels, index = inputs(task, 1, 37, backend.device)
    weights, images = weights.abs() / 10, images.abs()  # every activation is positive
    gradient = backend.loss_and_gradient(weights, images, labels, index)[1][0].cpu()
    exact = weights[0].cpu().double().requires_grad_()
    scores = network.logits(exact, images[index[0]].cpu().double())
    network.bounded_cross_entropy(scores, labels[index[0]].cpu()).mean().backward()
    assert (gradient - exact.grad).norm() < 1e-5 * exact.grad.norm()


@pytest.mark.parametrize("share", [0, 0.1, 0.6])
@pytest.mark.parametrize("labelled", [True, False])
def test_factors_of_zero_leave_their_examples_out(task, backend, share, labelled):
    weights, images, labels, index = inputs(task, 2, 37)
    weights, images = weights.abs() / 10, images.abs()
    exact = weights.double().requires_grad_()
    terms = torch.stack([network.logits(exact[i], images[index[i]].double()) for i in (0, 1)])
    terms = network.bounded_cross_entropy(terms, labels[index]) if labelled else terms
    draws = torch.rand(terms.shape, generator=stream("factors"))
    factors = (1 + draws) * (draws < (share if labelled else share / 10))
    expected = (terms * factors).flatten(1).sum(1) / 37
    expected.sum().backward()
    given = weights, images, labels if labelled else None, index, factors
    loss, gradient = backend.loss_and_gradient(
        *(each if each is None else each.to(backend.device) for each in given)
    )
    assert torch.allclose(loss.cpu().double(), expected, rtol=1e-5)
    assert (gradient.cpu() - exact.grad).norm() <= 1e-5 * exact.grad.norm()


def test_the_plain_network_is_the_papers(task):
    weights, images = network.initial_weights(stream("w")).double(), task.train.inputs[:5].double()
    assert len(weights) == 7790
    assert torch.allclose(network.logits(weights, images), module(weights)(images.unsqueeze(1)))


def test_initial_weights_fill_the_papers_ranges():
    draws = torch.stack([network.initial_weights(stream(i)) for i in range(50)])
    limits = [math.sqrt(6 / 275), 1 / 5] + [math.sqrt(6 / 500), 1 / math.sqrt(250)] * 3
    for part, limit in zip(draws.split(network.TENSOR_SIZES, 1), limits, strict=True):
        assert 0.95 * limit < part.max() <= limit and -limit <= part.min() < -0.95 * limit


def test_a_chain_does_not_depend_on_its_neighbours(task, backend):
    if backend.device.type == "cuda":
        pytest.skip("cuDNN may choose another algorithm for another number of groups")
    weights, images, labels, index = inputs(task, 8, 19)
    together = backend.loss_and_gradient(weights, images, labels, index)
    for count in range(1, 8):
        apart = backend.loss_and_gradient(weights[-count:], images, labels, index[-count:])
        assert all(torch.equal(a, b[-count:]) for a, b in zip(apart, together, strict=True))


@pytest.mark.skipif(not AVX512, reason="16 lanes need AVX-512")
@pytest.mark.parametrize("count", [5, 13, 24, 37, 64])
def test_avx2_and_avx512_give_the_same_bits(task, count):
    weights, images, labels, index = inputs(task, 2, count)
    narrow, wide = (
        build(name).loss_and_gradient(weights, images, labels, index)[1]
        for name in ("-march=haswell", compiler.NATIVE)
    )
    assert torch.equal(narrow, wide)


@pytest.mark.skipif(not AVX2, reason="8 lanes need AVX2")
def test_8_lanes_add_up_examples_in_rounds_of_16(task):
    """A round's two halves meet in one addition, so swapping them cannot change the rounding."""
    weights, images, labels, index = inputs(task, 2, 64)
    halves_swapped = index.view(2, 4, 2, 8).flip(2).flatten(1)
    rounds_reversed = index.view(2, 4, 16).flip(1).flatten(1)
    plain, swapped, reversed_ = (
        build("-march=haswell").loss_and_gradient(weights, images, labels, order)[1]
        for order in (index, halves_swapped, rounds_reversed)
    )
    assert torch.equal(plain, swapped) and not torch.equal(plain, reversed_)


@pytest.mark.parametrize("position", [0, 255, 3000, 7789])
def test_a_nan_reaches_its_own_loss_and_nothing_else(task, backend, position):
    weights, images, labels, index = inputs(task, 2, 5, backend.device)
    clean = backend.loss_and_gradient(weights, images, labels, index)
    weights[0, position] = math.nan
    loss, gradient = backend.loss_and_gradient(weights, images, labels, index)
    assert loss[0].isnan() and loss[1] == clean[0][1] and torch.equal(gradient[1], clean[1][1])


def test_the_kernel_refuses_what_would_read_out_of_bounds(task):
    weights, images, labels, index = good = inputs(task, 1, 5)
    for position, value, named in [
        (0, weights[:, :-1], "weights"),
        (0, weights.double(), "weights"),
        (1, images[:, :27], "images"),
        (2, labels[:-1], "labels"),
        (2, labels + 10, "labels"),
        (3, index + 200, "index"),
        (3, -1 - index, "index"),
    ]:
        with pytest.raises(ValueError, match=named):
            build(compiler.NATIVE).loss_and_gradient(*good[:position], value, *good[position + 1 :])


@pytest.mark.parametrize(("outputs", "taps"), winograd.LAYERS.values())
def test_winograd_matrices_compute_a_correlation(outputs, taps):
    rng, t = np.random.default_rng(0), winograd.transforms(outputs, taps)
    row, weights = rng.normal(size=outputs + taps - 1), rng.normal(size=taps)
    assert np.allclose(
        t.out.T @ ((t.weight @ weights) * (t.into @ row)), np.correlate(row, weights)
    )


@pytest.mark.parametrize("command", ["no-such-compiler", "false"])
def test_without_a_compiler_it_falls_back_and_says_so_once(monkeypatch, command):
    monkeypatch.setenv("CC", command)
    monkeypatch.setattr(backends, "_cpu_backend", cache(backends._cpu_backend.__wrapped__))
    with pytest.warns(backends.SlowPathWarning, match=command) as caught:
        names = [backends.choose_backend("cpu").name for _ in range(2)]
    assert names == ["grouped", "grouped"] and len(caught) == 1


@pytest.mark.skipif(
    not (AVX2 and HAS_COMPILER), reason="needs two processor types that both run here"
)
def test_each_processor_type_has_its_own_cached_binary(monkeypatch, tmp_path):
    monkeypatch.setenv("PACGIBBS_CACHE", str(tmp_path))
    sizes = {
        compiler.load_library(f"-march={name}").workspace_bytes() for name in ("haswell", "x86-64")
    }
    assert len(sizes) == len(list(tmp_path.glob("kernels/*.so"))) == 2


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a CUDA device")
def test_asking_for_absent_cuda_is_an_error():
    assert backends.choose_backend("auto").name == ("kernel" if HAS_COMPILER else "grouped")
    with pytest.raises(ValueError, match="no CUDA device"):
        backends.choose_backend("cuda")


def test_a_truncated_kernel_is_built_again(tmp_path, monkeypatch):
    monkeypatch.setenv("PACGIBBS_CACHE", str(tmp_path))
    monkeypatch.setattr(compiler, "FLAGS", ("-O0", "-std=gnu11", "-fPIC"))  # quick to build
    monkeypatch.setattr(compiler.ctypes, "CDLL", lambda path: Path(path).read_bytes())
    whole = compiler.load_library()
    (cached,) = tmp_path.glob("kernels/*.so")
    cached.write_bytes(whole[:5000])
    assert len(compiler.load_library()) == len(whole)
