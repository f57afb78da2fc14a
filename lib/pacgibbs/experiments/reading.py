"""Tables as a reader sees them: in the papers' words, and not in the code's."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from pacgibbs import plots
from pacgibbs.printing import rounded_up

_WORDS = {
    "dataset": "data set",
    "alpha_index": "i",
    "prior_ratio": "prior's share",
    "bound_mean": "bound",
    "bound_sd": "deviation",
    "test_risk_mean": "test risk",
    "test_error": "test risk",
    "empirical_risk": "training error",
    "corollary4": "Corollary 4",
    "corollary5": "Corollary 5",
    "eq8": "Equation 8",
    "eq8_corrected": "Equation 8, corrected",
    "eq9": "Equation 9",
    "holdout": "hold-out",
    "gaussian": "Gaussian",
    "gibbs": "Gibbs",
    "paper": "the paper's",
    "batch_norm_cnn": "stronger",
    "lr": "learning rate",
    "val_ratio": "validation share",
    "validation_ratio": "validation share",
    "held_out_mae": "NEURAL",
    "constant_mae": "constant",
}


def word(identifier: Any) -> Any:
    if not isinstance(identifier, str):
        return identifier
    name = _WORDS.get(identifier) or plots.name(identifier)
    return name.replace(r"$^\mathrm{D}$", "ᴰ").replace("_", " ")


def readable(table: pd.DataFrame, digits: int = 3, up: Sequence[Any] = ()) -> pd.DataFrame:
    """Rounded, with every label in words. The columns in `up` hold guarantees, and round up."""
    table = table.copy()
    for column in up:
        table[column] = table[column].map(lambda bound: rounded_up(bound, digits))
    table = table.rename(index=word, columns=word).round(digits)
    names = {axis: [*map(word, getattr(table, axis).names)] for axis in ("index", "columns")}
    return table.rename_axis(**names)
