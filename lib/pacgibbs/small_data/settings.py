"""The sizes and choices of the small-data experiments, as plain data that needs no torch."""

from dataclasses import dataclass

from pacgibbs.support.validation import one_of

DELTA = 0.1
# The last two train on a closed-form relaxation, and are evaluated like their namesakes.
OBJECTIVES = (
    "catoni",
    "test_set",
    "pac_bayes_kl",
    "conjectured_kl",
    "learned_convex",
    "pac_bayes_kl_relaxed",
    "conjectured_kl_relaxed",
)


@dataclass(frozen=True)
class Atoms:
    """A made-up learning problem: equally likely pairs of empirical risk and KL, on n examples."""

    risks: tuple[float, ...]
    kls: tuple[float, ...]
    n: int = 30


SETTINGS = {
    "det1-1": Atoms((0.02,), (1,)),
    "det1-2": Atoms((0.05,), (2,)),
    "det2-1": Atoms((0.3,), (1,)),
    "det2-2": Atoms((0.4,), (50,)),
    "stoch1": Atoms((0.02, 0.05), (1, 2)),
    "stoch2": Atoms((0.3, 0.4), (1, 50)),
    "stoch3": Atoms((0.35, 0.45, 0.4, 0.43), (5, 30, 7, 25)),
    "random-1": Atoms((0.0297, 0.0956, 0.1422), (45.971, 0.52, 48.85)),
    "random-6": Atoms((0.1807, 0.0798, 0.1678), (2.564, 5.829, 29.955)),
}


@dataclass(frozen=True)
class Cnn:
    """A convolutional Gaussian neural process. The defaults are the paper's."""

    points_per_unit: int = 16
    features: int = 74
    grid: int = 128
    down: tuple[int, ...] = (8, 16, 16, 32, 32, 64)
    up: tuple[int, ...] = (32, 32, 16, 16, 8, 8)
    first: int = 8  # channels after the first, pointwise layer
    # 0 takes the covariance from a 2D U-Net. Otherwise the 1D U-Net gives each feature this many
    # coordinates, and the covariance is a kernel between them, which costs far less.
    embedding: int = 0

    def __post_init__(self) -> None:
        if len(self.down) != len(self.up) or self.grid % 2 ** len(self.down):
            raise ValueError(f"up must mirror down, and each level must halve the grid: {self}")


@dataclass(frozen=True)
class Mlp:
    """A neural process made of three perceptrons. The defaults are the paper's."""

    width: int = 512
    features: int = 256


@dataclass(frozen=True)
class Recipe:
    """How a learner is meta-trained, and then refined on each task. Defaults are the paper's."""

    steps: int = 50_000
    lr: float = 1e-3
    batch_size: int = 16
    tasks: int = 80_000
    anneals: bool = False  # warm the rate up and let it fall to zero, and clip the gradient
    warm_up: float = 0.0  # this share of the steps minimises the log-loss instead
    extra_targets: int = 0  # more points a task, for the log-loss and the test-set learner
    convex_width: int = 128
    convex_grid: int = 10_000
    post_hoc_steps: int = 3000
    post_hoc_lr: float = 3e-4
    whitens: bool = False  # refine in coordinates where the prior is Normal(0, I)


def require_objective(objective: str) -> None:
    one_of("objective", objective, OBJECTIVES)
