"""The runs of the small-data paper's experiments, and the scales at which they can go."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import TYPE_CHECKING, Any

from pacgibbs.campaign.run import GPU_COST, Arrays, Outcome, Run
from pacgibbs.small_data.settings import (
    DELTA,
    OBJECTIVES,
    SETTINGS,
    Cnn,
    Mlp,
    Recipe,
    require_objective,
)
from pacgibbs.support.validation import one_of

if TYPE_CHECKING:
    import torch

# The authors' sizes are slow on a CPU, so they wait until the other paper has its seeds.
_LATE = 5
_LABELS = {"delta": DELTA, "usual_profile": "reduced"}


@dataclass(frozen=True, kw_only=True)
class ConvexRun(Run):
    """One convex network Δ, trained on one of the made-up settings."""

    kind = "convex"
    measured = ("checkpoints", "bounds", "grid_bound")
    setting: str
    seed: int
    width: int
    steps: int
    points: int  # in the grid of r
    anneals: bool

    @classmethod
    def execute(
        cls, runs: Sequence[Any], inputs: Mapping[Run, Arrays], device: "torch.device"
    ) -> list[Outcome]:
        from pacgibbs.experiments.small_data_training import run_convex

        (run,) = runs
        setting = SETTINGS[run.setting]
        return [run_convex(run.key, setting, run.width, run.steps, run.points, run.anneals, device)]

    @property
    def labels(self) -> dict[str, Any]:
        return dict(_LABELS)

    def __post_init__(self) -> None:
        one_of("setting", self.setting, SETTINGS)

    @property
    def turn(self) -> int:
        return self.seed // 3 + _LATE * (self.points > 1000)

    @property
    def suits_gpu(self) -> bool:
        return self.cost >= GPU_COST

    @property
    def cost(self) -> float:
        return 500 + self.steps * (0.7 + self.width * self.points / 20_000)


@dataclass(frozen=True, kw_only=True)
class MetaRun(Run):
    """One learner, meta-trained for one objective and then scored on fresh tasks."""

    kind = "meta"
    measured = ("trained", "refined", "beta", "convex", "examples", "losses")
    design: Cnn | Mlp
    recipe: Recipe
    objective: str
    n: int
    proportion: float
    scored_tasks: int = 1024
    scored_on: str = "test"  # or "validation", for choosing a design

    @classmethod
    def execute(
        cls, runs: Sequence[Any], inputs: Mapping[Run, Arrays], device: "torch.device"
    ) -> list[Outcome]:
        from pacgibbs.experiments.small_data_training import run_meta
        from pacgibbs.small_data.learner import Learner
        from pacgibbs.support.randomness import stream

        (run,), generator = runs, stream(runs[0].key)
        learner = Learner(run.design, run.recipe, run.objective, run.n, run.split, generator)
        return [run_meta(learner, generator, run.scored_on, run.scored_tasks, device)]

    def __post_init__(self) -> None:
        require_objective(self.objective)
        one_of("scored_on", self.scored_on, ("test", "validation"))
        if not 0 <= self.split < self.n:
            raise ValueError(
                f"proportion must leave the bound some points, not be {self.proportion}"
            )

    def backend(self, device: "torch.device") -> str:
        from pacgibbs.small_data.processes import uses_kernel

        return "kernel" if uses_kernel(self.design, device) else "torch"

    @property
    def learner(self) -> str:
        return "CNN" if isinstance(self.design, Cnn) else "MLP"

    @property
    def labels(self) -> dict[str, Any]:
        return _LABELS | {"learner": self.learner}

    @property
    def split(self) -> int:
        return round(self.proportion * self.n)

    @property
    def turn(self) -> int:
        """The main comparison comes first, with one proportion of each of the others."""
        departures = (
            (self.learner != "CNN") + (self.n != 30) + (self.objective not in OBJECTIVES[:2])
        )
        if not departures or (departures == 1 and self.proportion == 0.4):
            departures = 0
        return departures + _LATE * (not self.recipe.anneals)

    @property
    def suits_gpu(self) -> bool:
        return self.cost >= GPU_COST

    @property
    def cost(self) -> float:
        if isinstance(self.design, Mlp):
            step = 2 + self.design.width * self.design.features**2 / 400_000
        else:
            step = self.design.grid / 6 if self.design.embedding else self.design.grid**2 / 1000
        networks = 1 if self.objective == "test_set" else 2
        return networks * step * self.recipe.steps


@dataclass(frozen=True)
class SmallDataScale:
    convex: Mapping[str, tuple[int, int, int]]  # for each setting: width, steps and seeds
    convex_points: int
    convex_anneals: bool
    cnn: Cnn
    mlp: Mlp
    cnn_recipe: Recipe
    mlp_recipe: Recipe
    proportions: tuple[float, ...] = (0, 0.2, 0.4, 0.6, 0.8)
    scored_tasks: int = 1024
    first_turn_only: bool = False

    def convex_runs(self) -> list[ConvexRun]:
        return [
            ConvexRun(
                setting=name,
                seed=seed,
                width=width,
                steps=steps,
                points=self.convex_points,
                anneals=self.convex_anneals,
            )
            for name, (width, steps, seeds) in self.convex.items()
            for seed in range(seeds)
        ]

    def meta_runs(self) -> list[MetaRun]:
        learners: list[tuple[Cnn | Mlp, Recipe, str]] = [
            *((self.cnn, self.cnn_recipe, name) for name in OBJECTIVES),
            *((self.mlp, self.mlp_recipe, name) for name in OBJECTIVES[:2]),
        ]
        runs = [
            MetaRun(
                design=design,
                recipe=_suited(recipe, objective),
                objective=objective,
                n=n,
                proportion=proportion,
                scored_tasks=self.scored_tasks,
            )
            for n, (design, recipe, objective), proportion in product(
                (30, 60), learners, self.proportions
            )
        ]
        return [run for run in runs if not (self.first_turn_only and run.turn)]


def _suited(recipe: Recipe, objective: str) -> Recipe:
    """The log-loss has the same best classifier as the risk, so it can do most of that work."""
    return replace(recipe, warm_up=0.7) if objective == "test_set" and recipe.warm_up else recipe


def _convex(*columns: tuple[int, ...]) -> dict[str, tuple[int, int, int]]:
    return dict(zip(SETTINGS, zip(*columns, strict=True), strict=True))


_PAPER = SmallDataScale(
    convex=_convex(
        (256, 256, 256, 256, 512, 1024, 1024, 1024, 1024),
        (500, 500, 1500, 1500, 10**4, 10**5, 10**5, 10**6, 10**6),
        (10,) * 7 + (1, 1),
    ),
    convex_points=10_000,
    convex_anneals=False,
    cnn=Cnn(),
    mlp=Mlp(),
    cnn_recipe=Recipe(),
    mlp_recipe=Recipe(steps=500_000, lr=2e-5),
)
_RECIPE = Recipe(
    steps=8000,
    lr=7e-3,
    batch_size=32,
    anneals=True,
    warm_up=0.05,
    extra_targets=64,
    convex_width=32,
    convex_grid=100,
    post_hoc_steps=200,
    post_hoc_lr=0.04,
    whitens=True,
)
_REDUCED = SmallDataScale(
    convex=_convex(
        (64,) * 9,
        (500, 500, 1500, 1500, 5000) + (20_000,) * 2 + (40_000,) * 2,
        (10,) * 4 + (3,) * 3 + (1, 1),
    ),
    convex_points=200,
    convex_anneals=True,
    cnn=Cnn(12, 51, 64, down=(32,) * 4, up=(32,) * 4, first=16, embedding=2),
    mlp=Mlp(width=128, features=24),
    cnn_recipe=_RECIPE,
    mlp_recipe=replace(_RECIPE, steps=15_000, lr=3e-3, warm_up=0.3, extra_targets=32),
)
_SHORT = replace(_RECIPE, steps=100, tasks=2500, warm_up=0.2, post_hoc_steps=25)
_QUICK = SmallDataScale(
    convex=_convex((32,) * 9, (150,) * 9, (1,) * 9),
    convex_points=100,
    convex_anneals=True,
    cnn=Cnn(6, 27, 32, down=(24,) * 3, up=(24,) * 3, first=16, embedding=1),
    mlp=Mlp(width=48, features=12),
    cnn_recipe=_SHORT,
    mlp_recipe=_SHORT,
    proportions=(0.2, 0.4, 0.6),
    scored_tasks=256,
    first_turn_only=True,
)
_MOMENT = replace(_SHORT, steps=3, tasks=64, post_hoc_steps=2)
_SMOKE = replace(
    _QUICK,
    convex=_convex((4,) * 9, (3,) * 9, (1,) * 9),
    cnn_recipe=_MOMENT,
    mlp_recipe=_MOMENT,
    proportions=(0.4,),
    scored_tasks=8,
)
SCALES = {"paper": _PAPER, "reduced": _REDUCED, "quick": _QUICK, "smoke": _SMOKE}


def authors_learner() -> list[MetaRun]:
    """The main comparison at the authors' size: their CNN for N = 30, at the best proportions."""
    return [
        run
        for proportion in (0.4, 0.2, 0.6)
        for run in _PAPER.meta_runs()
        if (run.learner, run.n, run.proportion) == ("CNN", 30, proportion)
        and run.objective in ("catoni", "test_set")
    ]
