"""The small-data U-Net's C kernel, against torch's convolutions and autograd in float64."""

import copy
import platform

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pacgibbs.engine.backends import SlowPathWarning, unet
from pacgibbs.engine.backends.compiler import load_library
from pacgibbs.experiments.small_data_runs import SCALES, authors_learner
from pacgibbs.small_data.processes import UNet
from pacgibbs.small_data.settings import Cnn
from pacgibbs.support.randomness import seeded, stream
from tests.engine.test_backends import HAS_COMPILER

pytestmark = pytest.mark.skipif(not HAS_COMPILER, reason="there is no C compiler")
SMALL = Cnn(grid=24, down=(5, 3), up=(7, 6), first=3)


def network_of(design, dimensions):
    with seeded(stream(0)), torch.no_grad():
        network = UNet(design, 3, 1, dimensions)
        for each in network.parameters():
            each.add_(0.02 * torch.randn_like(each))
    assert network.suits_kernel
    return network


def planes_of(tasks, *sides):
    """One that the tasks share, and two of their own, which are zero over half of each row."""
    shared, *own = torch.randn(3, tasks, *sides, generator=stream(tasks, *sides))
    return [shared[0], *(each * (torch.arange(sides[-1]) >= sides[-1] // 2) for each in own)]


def value_and_gradients(network, planes):
    planes = [each.clone().requires_grad_() for each in planes]
    value = network(*planes)
    outer = torch.randn(value.shape, generator=stream("outer")).to(value.dtype)
    outer[:, :, : value.shape[2] // 3] = 0  # rows that the kernel skips
    return value, *torch.autograd.grad(value, [*planes, *network.parameters()], outer)


def assert_as_in_float64(network, planes, tolerance=1e-4):
    truths = value_and_gradients(copy.deepcopy(network).double(), [p.double() for p in planes])
    for found, truth in zip(value_and_gradients(network, planes), truths, strict=True):
        assert (found - truth).norm() <= tolerance * truth.norm() + 1e-6


@pytest.mark.parametrize("dimensions", [1, 2])
def test_the_authors_network_agrees_with_float64(dimensions):
    # Among a million ReLUs, one may sit so near 0 that rounding switches it.
    assert_as_in_float64(network_of(Cnn(), dimensions), planes_of(2, *[128] * dimensions), 2e-3)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.data())
def test_any_small_network_agrees_with_float64(data):
    levels, dimensions = data.draw(st.integers(1, 3)), data.draw(st.integers(1, 2))
    widths = st.tuples(*[st.integers(1, 9)] * levels)
    design = Cnn(down=data.draw(widths), up=data.draw(widths), first=data.draw(st.integers(1, 4)))
    sides = [2**levels * data.draw(st.integers(1, 5)) for _ in range(dimensions)]
    planes = planes_of(data.draw(st.integers(1, 19)), *sides)
    assert_as_in_float64(network_of(design, dimensions), planes)


def test_the_widest_layers_agree_with_float64():
    design = Cnn(down=(64, 63), up=(64, 32))
    assert_as_in_float64(network_of(design, 2), planes_of(3, 8, 8))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86's instruction sets")
@pytest.mark.parametrize("target", ["haswell", "x86-64"])
def test_narrower_vectors_agree_with_float64(target, monkeypatch):
    if target == "haswell" and torch.backends.cpu.get_cpu_capability() == "DEFAULT":
        pytest.skip("this processor has no AVX2")
    kernel = load_library(f"-march={target}", "unet.c")
    monkeypatch.setattr(unet, "_built", lambda: kernel)
    assert_as_in_float64(network_of(SMALL, 1), planes_of(11, 24))
    assert_as_in_float64(network_of(SMALL, 2), planes_of(11, 20, 24))


def test_a_read_out_of_zero_still_has_its_gradient():
    network = network_of(SMALL, 2)
    network.last.weight.detach()[:, :3] = 0
    assert_as_in_float64(network, planes_of(3, 24, 24))


def test_memory_that_held_nans_changes_nothing(monkeypatch):
    network, planes = network_of(SMALL, 2), planes_of(5, 12, 4)
    clean = value_and_gradients(network, planes)
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
    torch.use_deterministic_algorithms(True)  # which fills new bytes with 255, a NaN to the kernel
    try:
        assert all(map(torch.equal, value_and_gradients(network, planes), clean))
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_task_does_not_depend_on_the_others_even_if_one_is_nan():
    network, (shared, *own) = network_of(SMALL, 2), planes_of(4, 24, 24)
    alone = network(shared, *(each[:1] for each in own))
    own[0][2, 20, 20] = torch.nan
    together = network(shared, *own)
    assert torch.equal(together[:1], alone) and together[2].isnan().any()


def test_planes_need_not_be_contiguous():
    network, planes = network_of(SMALL, 2), [each.mT for each in planes_of(3, 24, 24)]
    assert torch.equal(network(*planes), network(*(each.contiguous() for each in planes)))


def test_layers_too_wide_for_the_kernel_go_to_torch():
    for design in (Cnn(down=(65,), up=(4,)), Cnn(down=(4,), up=(33,))):
        network = UNet(design, 3, 1, 2)
        assert not network.suits_kernel and network(*planes_of(2, 4, 4)).shape == (2, 1, 4, 4)


def test_provenance_names_the_kernel_only_where_it_runs():
    cpu, reduced = torch.device("cpu"), SCALES["reduced"].meta_runs()
    assert {run.backend(cpu) for run in authors_learner()} == {"kernel"}
    assert {run.backend(cpu) for run in reduced} == {"torch"}


def test_with_no_compiler_torch_takes_over(monkeypatch):
    network, planes = network_of(SMALL, 2), planes_of(3, 24, 24)
    usual = network(*planes)
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(unet, "_built", unet._built.__wrapped__)
    with pytest.warns(SlowPathWarning, match="PyTorch's convolutions"):
        torch.testing.assert_close(network(*planes), usual)


def test_shapes_that_the_kernel_would_overrun_are_refused():
    network = network_of(SMALL, 2)
    with pytest.raises(ValueError, match="2 levels must each halve"):
        network(*planes_of(2, 24, 22))
    with pytest.raises(ValueError, match=r"needs float32 of shape \(5, 3, 5, 5\)"):
        network(*planes_of(2, 24, 24)[1:])
    network.up[0].double()
    with pytest.raises(ValueError, match=r"not torch\.float64"):
        network(*planes_of(2, 24, 24))
