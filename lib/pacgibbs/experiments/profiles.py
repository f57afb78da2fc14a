"""The scales at which the same experiments can run."""

from dataclasses import dataclass, field, replace

from pacgibbs.data import DATASETS, Data
from pacgibbs.engine.traits import NORMS
from pacgibbs.experiments.small_data_runs import SCALES, SmallDataScale


@dataclass(frozen=True)
class Profile:
    data: tuple[Data, ...]
    epochs: int
    seeds: range
    alpha_indices: tuple[float, ...]  # for Figure 2; α = m^(1/2 + index/8)
    sweep_alpha_indices: tuple[float, ...]  # for Figures 3, 5 and 6
    betas: tuple[float, ...]
    # Predictors are trained on each of these zoos. A figure shows the one that is furthest along.
    zoo_sizes: tuple[int, ...]
    zoo_iterations: int
    held_out_trainings: int
    predictor_width: int
    predictor_epochs: int
    batch_sizes: tuple[int, ...]
    val_ratios: tuple[float, ...]
    learning_rates: tuple[float, ...]
    # The audit. A size of 0 stands for the whole data set.
    audit_seeds: range
    audit_sizes: tuple[int, ...]
    audit_least_steps: int
    probe_lengths: tuple[int, ...]
    small_data: SmallDataScale = field(default=SCALES["paper"], compare=False)
    annealed_steps: int = 20_000  # of a point in a figure; the headline certificates get more
    annealed_measures: tuple[str, ...] = (*NORMS, "margin", "neural")
    annealed_strengths: tuple[float, ...] = (1e-3, 1e-2, 0.1, 1)
    # From the first of these zoos on, `released` has the two quirks of `grids.for_figures`.
    faithful_zoo_sizes: tuple[int, ...] = (1000, 5000)
    curve_zoo_sizes: tuple[int, ...] = (100, 300, 1000, 5000)  # for NEURAL's learning curve
    pretrained_width: int = 88  # the predictors that ship with the package must fit in 3 MB
    figure_2_examples: int | None = None  # if that figure gets more than the others

    @property
    def for_figure_2(self) -> "Profile":
        counts = (self.figure_2_examples or data.examples for data in self.data)
        return replace(
            self, data=tuple(replace(d, examples=n) for d, n in zip(self.data, counts, strict=True))
        )


PAPER = Profile(
    data=tuple(Data(name, "full") for name in DATASETS),
    epochs=10,
    seeds=range(5),
    alpha_indices=(0, 1, 2, 3, 4),
    sweep_alpha_indices=(0, 1, 2, 3, 4),
    betas=(0.1, 0.3, 0.5, 0.7, 0.9),
    zoo_sizes=(100, 5000),
    zoo_iterations=8000,
    held_out_trainings=29,  # the smallest zoo in the paper's proportions that has every ratio
    predictor_width=1024,
    predictor_epochs=100,
    batch_sizes=(64, 128, 256),
    val_ratios=(0.1, 0.3, 0.5),
    learning_rates=(1e-3, 1e-4),
    audit_seeds=range(3),
    audit_sizes=(100, 300, 1000, 3000, 10_000, 0),
    audit_least_steps=1000,
    probe_lengths=(10, 100, 1000, 9380),
)
QUICK = Profile(
    data=tuple(Data(name, "sample", 1000) for name in DATASETS),
    figure_2_examples=12_000,
    epochs=3,
    seeds=range(1),
    alpha_indices=(0, 3, 4),
    sweep_alpha_indices=(4,),
    betas=(0.3, 0.9),
    zoo_sizes=(5,),
    zoo_iterations=100,
    held_out_trainings=2,
    predictor_width=16,
    predictor_epochs=60,
    batch_sizes=(64, 256),
    val_ratios=(0.3,),
    learning_rates=(1e-3, 1e-4),
    audit_seeds=range(1),
    audit_sizes=(300, 0),
    audit_least_steps=100,
    probe_lengths=(10, 100),
    annealed_steps=100,
    annealed_measures=("dist_l2", "margin"),
    annealed_strengths=(1e-2,),
    faithful_zoo_sizes=(5,),
    curve_zoo_sizes=(3, 5),
    pretrained_width=8,
    small_data=SCALES["quick"],
)
# Exercises every path in seconds, for tests. Its networks learn nothing.
SMOKE = replace(
    QUICK,
    data=tuple(Data(name, "sample", 200) for name in DATASETS),
    figure_2_examples=None,
    epochs=2,
    sweep_alpha_indices=(3, 4),
    zoo_sizes=(4,),
    zoo_iterations=10,
    predictor_epochs=2,
    batch_sizes=(64,),
    audit_sizes=(0,),
    audit_least_steps=5,
    probe_lengths=(2, 4),
    annealed_steps=4,
    faithful_zoo_sizes=(4,),
    curve_zoo_sizes=(3, 4),
    small_data=SCALES["smoke"],
)
REDUCED = replace(PAPER, small_data=SCALES["reduced"])
PROFILES = {"paper": PAPER, "reduced": REDUCED, "quick": QUICK, "smoke": SMOKE}
