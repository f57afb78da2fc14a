"""Tables as a reader sees them: in the papers' words, and not in the code's."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from pacgibbs.experiments import plots
from pacgibbs.support.printing import as_latex, rounded_up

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
    "prepared_scattering": "scattering, prepared images",
    "size_alone": "size of the training set",
    "size_and_error": "size and training error",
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
    name = _WORDS.get(identifier) or plots.name(identifier).replace(r"\$", "$")
    return name.replace(r"$^\mathrm{D}$", "ᴰ").replace("_", " ")


def readable(table: pd.DataFrame, digits: int = 3, up: Sequence[Any] = ()) -> pd.DataFrame:
    """Rounded, with every label in words. The columns in `up` hold guarantees, and round up."""
    table = table.copy()
    for column in up:
        table[column] = table[column].map(lambda bound: rounded_up(bound, digits))
    table = table.rename(index=word, columns=word).round(digits)
    names = {axis: [*map(word, getattr(table, axis).names)] for axis in ("index", "columns")}
    return table.rename_axis(**names)


def latex_table(values: pd.DataFrame, note: str) -> str:
    """A figure's mean bounds, with their deviations. Its last axis goes across, if it has one."""
    measured = [
        "bound_mean",
        "bound_sd",
        "test_risk_mean",
        "test_risk_sd",
        "runs",
        "delta",
        "alpha",
    ]
    axes = [name for name in values if name not in measured]
    cells = [
        "--" if pd.isna(mean) else rf"${rounded_up(mean, 3):.3f} \pm {deviation:.3f}$"
        for mean, deviation in zip(values.bound_mean, values.bound_sd, strict=True)
    ]

    def text(value: Any) -> str:
        shown = as_latex(f"{value:g}" if isinstance(value, float) else str(word(value)))
        return shown.replace("ᴰ", r"$^\mathrm{D}$").replace("δ", r"$\delta$")

    table = values[axes].map(text).assign(cell=cells)
    across = axes.pop() if axes[-1] in ("beta", "alpha_index") else None
    columns = (
        [f"{word(across)} = {each}" for each in table[across].unique()] if across else ["bound"]
    )
    lines = [[*map(text, axes), *columns]]
    lines += [[*point, *own.cell] for point, own in table.groupby(axes, sort=False)]
    header, *rows = (" & ".join(line) + r" \\" for line in lines)
    width = len(lines[0])
    footer = rf"\multicolumn{{{width}}}{{p{{0.9\linewidth}}}}{{\footnotesize {text(note)}}}"
    start = rf"\begin{{tabular}}{{{'l' * len(axes)}{'r' * len(columns)}}}"
    return "\n".join([start, header, r"\hline", *rows, r"\hline", footer, r"\end{tabular}", ""])
