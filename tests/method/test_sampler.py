import math
from dataclasses import replace

import pytest
import torch

from pacgibbs import sampler
from pacgibbs.engine.chains import Chain, sample
from pacgibbs.protocols import DESCRIBED, RELEASED
from pacgibbs.support.randomness import stream


def bowl(curvature):
    return lambda weights, batch: curvature / 2 * weights.square().sum(1)


def chain(start=1.0, alpha=math.inf, examples=64, size=1, seed="a"):
    return Chain(
        torch.full((size,), start, dtype=torch.float64), alpha, torch.arange(examples), seed
    )


def fixed(step):
    return replace(RELEASED.schedule, trials=(), last_resort=step)


@pytest.mark.parametrize("alpha", [0.5, 30, 60000])
@pytest.mark.parametrize("step", [0.005, 0.2])
def test_stationary_variance_on_a_gaussian(alpha, step):
    # With ν = k w²/2 the Gibbs variance is 1/(αk). A finite step divides it by 1 − ηk/2, exactly.
    curvature, steps = 3, int(2 / step) + 20
    (end,) = sample(bowl(curvature), [chain(0, alpha, 64 * steps, 40_000)], fixed(step), 1)
    expected = 1 / (alpha * curvature * (1 - step * curvature / 2))
    assert end.weights.var().item() == pytest.approx(expected, rel=0.025)
    assert abs(end.weights.mean()) < 0.02 * math.sqrt(expected)


def test_released_keeps_the_trial_and_decays_by_a_square_root():
    # Two steps an epoch. A step of 1 overshoots a curvature of 5, and 0.1 does not.
    (end,) = sample(bowl(5), [chain(examples=128)], RELEASED.schedule, 3)
    expected = math.prod((1 - 5 * step) ** 2 for step in (0.1, 0.1 / math.sqrt(3), 0.1 / 2))
    assert (end.step_size, end.trials) == (0.1, 2)
    assert end.weights.item() == pytest.approx(expected)


def test_described_starts_lower_and_halves():
    (end,) = sample(bowl(50), [chain(examples=128)], DESCRIBED.schedule, 3)
    assert (end.step_size, end.trials) == (0.01, 2)
    assert end.weights.item() == pytest.approx(
        math.prod((1 - 50 * s) ** 2 for s in (0.01, 0.005, 0.0025))
    )


@pytest.mark.parametrize(
    ("schedule", "step", "trials"),
    [
        (RELEASED.schedule, 0.1, 12),
        (RELEASED.schedule_4_4, 0, 11),
        (DESCRIBED.schedule, 0, 20),
        (DESCRIBED.schedule_4_4, 0, 10),
    ],
)
def test_when_every_trial_fails(schedule, step, trials):
    def uphill(weights, batch):  # any move at all makes it worse
        return weights.sum(1) + 100 * (weights != 1).any(1)

    (end,) = sample(uphill, [chain(examples=128)], schedule, 2)
    assert (end.step_size, end.trials) == (step, trials)
    assert (end.weights.item() == 1) == (step == 0)


def test_tolerances():
    assert RELEASED.schedule.accepts(1.00009, 1) and not RELEASED.schedule.accepts(1.0002, 1)
    assert RELEASED.schedule_4_4.accepts(1.009, 1) and not RELEASED.schedule_4_4.accepts(1.02, 1)
    assert DESCRIBED.schedule.accepts(0.99999, 1) and not DESCRIBED.schedule.accepts(1, 1)


def test_a_trial_that_overflows_is_rejected():
    (end,) = sample(bowl(1e3), [chain(examples=64 * 200)], RELEASED.schedule, 1)
    assert end.step_size == 1e-3 and end.diverged_in is None


def test_a_diverged_chain_is_marked_and_its_neighbour_is_unharmed():
    def objective(weights, batch):  # the first chain runs away, ever faster
        return torch.where(batch.chains == 0, -(weights**4).sum(1), weights.square().sum(1))

    wild, calm = sample(objective, [chain(), chain()], fixed(0.1), 20, snapshots={20})
    assert 1 < wild.diverged_in < 20 and not wild.snapshots
    assert calm.diverged_in is None and torch.equal(calm.snapshots[20], calm.weights)


def test_each_epoch_visits_every_example_once_in_a_new_order():
    seen = []

    def objective(weights, batch):
        seen.append(batch.examples[0].tolist())
        return weights.square().sum(1)

    sample(objective, [replace(chain(), examples=torch.arange(100, 250))], fixed(0.1), 2)
    first, second = (sum(seen[i : i + 3], []) for i in (3, 6))  # noqa: RUF017
    assert [len(batch) for batch in seen] == [64, 64, 22] * 3
    assert sorted(first) == sorted(second) == list(range(100, 250)) and first != second


def test_grouping_and_global_randomness_change_nothing():
    chains = [chain(3, alpha, 200, 33, f"seed {alpha}") for alpha in (1e-3, 1, 100)]
    state = torch.get_rng_state()
    together = sample(bowl(30), chains, RELEASED.schedule, 3, trials_at_once=4, reads_data=False)
    assert torch.equal(torch.get_rng_state(), state)
    assert len({end.step_size for end in together}) > 1
    for one, end in zip(chains, together, strict=True):
        assert torch.equal(sample(bowl(30), [one], RELEASED.schedule, 3)[0].weights, end.weights)


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        (lambda weights, batch: weights.sum(), "one value for each"),
        (lambda weights, batch: weights.sum(1) * math.nan, "not finite at the start"),
        (lambda weights, batch: weights.detach().sum(1), "not differentiable"),
    ],
)
def test_a_bad_objective_is_refused(objective, message):
    with pytest.raises(ValueError, match=message):
        sample(objective, [chain(), chain()], RELEASED.schedule, 1)


def test_sgld_recovers_a_correlated_gaussian():
    precision, mean = torch.tensor([[2.0, 1.0], [1.0, 3.0]]), torch.tensor([1.0, -2.0])

    def nu(weights, batch):
        return (((weights - mean) @ precision) * (weights - mean)).sum(1) / 2

    settings = {"alpha": 5, "step_size": 0.01, "generator": stream("noise")}
    ends = sampler.sgld(nu, torch.zeros(10_000, 2), range(500), **settings)
    assert torch.allclose(ends.mean(0), mean, atol=0.015)
    assert torch.allclose(ends.T.cov(), (5 * precision).inverse(), atol=0.006)
