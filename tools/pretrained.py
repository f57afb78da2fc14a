"""Writing the predictors that ship with the package, from a store that has their weights."""

from pacgibbs import network
from pacgibbs.experiments import grids
from pacgibbs.experiments.rivals import errors_by_training, size_rivals
from pacgibbs.experiments.study import Study
from pacgibbs.sweeps.learned import PRETRAINED, Neural


def write_pretrained(study: Study) -> None:
    """Of each data set's two learning rates, the one with the lower validation error."""
    store = study.store
    for data in study.scale.data:
        own = [run for run in grids.pretrained(study.scale) if run.data == data]
        if not all(store.read(run) for run in own):
            continue
        best = min(own, key=lambda run: store.read(run.predictor).measurements["validation_mae"])
        if (arrays := store.read_weights(best.predictor)) is None:
            continue
        of_sizes = errors_by_training(size_rivals(study.table(best.predictor.needs)))
        errors = store.read(best).measurements | of_sizes.to_dict("list")
        neural = Neural(f"neural {data.name}", network.SHAPES, arrays, errors)
        neural.save(PRETRAINED / f"{data.name}.npz")
        print(f"Wrote the predictor for {data.name}.")
