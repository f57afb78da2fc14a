"""One style for every figure, and the kinds of plot that the papers use."""

from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from cycler import cycler
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

# Okabe and Ito's palette, which survives colour blindness. Markers differ too, for grey print.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = "os^vDPX"
GREY = "#666666"

_NAMES = {
    "mnist": "MNIST",
    "fashion-mnist": "Fashion-MNIST",
    "dist_fro": "DistFro",
    "dist_l2": "DistL2",
    "par_norm": "ParNorm",
    "path_norm": "PathNorm",
    "sum_fro": "SumFro",
    "gap": "Gap",
    "gradient_norm": "gradient norm",
    "fisher_rao": "Fisher-Rao",
    "spectral_product": "spectral product",
    "neural": "NEURAL",
    "binomial_tail": "binomial tail",
    "chernoff": "Chernoff",
    "catoni": "Catoni",
    "catoni_capped": "Catoni, capped at 1",
    "pac_bayes_kl": "PAC-Bayes-kl",
    "pac_bayes_kl_relaxed": "PAC-Bayes-kl, relaxed training",
    "conjectured_kl": "conjectured kl (unproven)",
    "conjectured_kl_relaxed": "conjectured kl (unproven), relaxed training",
    "learned_convex": "learned Δ",
}


def name(identifier: Any) -> Any:
    """The papers' name for a data set, a measure or a bound. Any other name stays text."""
    if not isinstance(identifier, str):
        return identifier
    if identifier.endswith("_median"):
        return name(identifier.removesuffix("_median")) + " (median)"
    if identifier.endswith("_d"):
        return name(identifier.removesuffix("_d")) + r"$^\mathrm{D}$"
    return _NAMES.get(identifier, identifier.replace("$", r"\$"))


def panels(
    rows: int = 1, columns: int = 1, *, height: float = 2.6, width: float = 7.0, **options: Any
) -> tuple[Figure, Any]:
    """A figure in the project's style, sized in inches for a two-column page."""
    plt.rcParams.update(
        {
            "font.size": 8,
            "axes.titlesize": 9,
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.prop_cycle": cycler(color=COLOURS),
            "figure.dpi": 110,
            "legend.frameon": False,
            "lines.linewidth": 1.3,
            "lines.markersize": 3.5,
            "hatch.linewidth": 0.6,
            "pdf.fonttype": 42,
        }
    )
    return plt.subplots(rows, columns, figsize=(width, height), layout="constrained", **options)


def close(figure: Figure) -> None:
    """A figure that is returned would otherwise appear twice in a notebook."""
    plt.close(figure)


def curves(
    axes: Axes,
    summary: pd.DataFrame,
    x: str,
    series: int = 0,
    published: pd.DataFrame | None = None,
    shift: float = 0,
) -> None:
    """The bound (solid) and test risk (dashed) against `x`, with bands of one deviation.

    `shift` moves them sideways, so that equal curves do not hide each other.
    """
    ticks, summary = summary[x].unique(), summary.assign(**{x: summary[x] + shift})
    colour, marker = COLOURS[series % len(COLOURS)], MARKERS[series % len(MARKERS)]
    for quantity, line, face in (("bound", "-", colour), ("test_risk", "--", "white")):
        mean, deviation = summary[f"{quantity}_mean"], summary[f"{quantity}_sd"]
        axes.plot(summary[x], mean, line, color=colour, marker=marker, markerfacecolor=face)
        axes.fill_between(
            summary[x], mean - deviation, mean + deviation, color=colour, alpha=0.13, linewidth=0
        )
    if published is not None:
        axes.plot(published[x], published.bound_mean, "_", color="black", markersize=9, zorder=3)
    for position in summary[x][summary.runs == 0]:
        above = {"transform": axes.get_xaxis_transform(), "clip_on": False, "in_layout": False}
        axes.plot(position, 1.02, "x", color=colour, markeredgewidth=0.7, **above)  # type: ignore[arg-type]
    axes.set(ylim=(0, 1.03), xticks=ticks)


def series_entries(series: Sequence[str]) -> list[Line2D]:
    return [
        Line2D(
            [], [], color=COLOURS[i % len(COLOURS)], marker=MARKERS[i % len(MARKERS)], label=label
        )
        for i, label in enumerate(series)
    ]


def label_grid(grid: Any, rows: Iterable[str], columns: Iterable[str], x: str) -> None:
    for axes, label in zip(grid[:, 0], rows, strict=True):
        axes.set_ylabel(f"{label}\nrisk")
    for top, bottom, title in zip(grid[0], grid[-1], columns, strict=True):
        top.set_title(title)
        bottom.set_xlabel(x)


def beta_grid(grid: Any, summary: pd.DataFrame, rows: str, row_labels: Sequence[str]) -> None:
    """Curves against β: a row for each value of `rows`, a column a measure, a colour a data set."""
    measures, datasets = summary.measure.unique(), summary.dataset.unique()
    for row, (_, in_row) in zip(grid, summary.groupby(rows), strict=True):
        for axes, measure in zip(row, measures, strict=True):
            for series, dataset in enumerate(datasets):
                chosen = (in_row.measure == measure) & (in_row.dataset == dataset)
                curves(
                    axes,
                    in_row[chosen],
                    "beta",
                    series,
                    shift=0.06 * series - 0.03 * (len(datasets) - 1),
                )
            axes.xaxis.set_major_formatter(lambda beta, _: f"{beta:g}".lstrip("0"))
            # Equal limits by hand: the cost of shared axes grows as the square of their number.
            axes.set_xlim(summary.beta.min() - 0.08, summary.beta.max() + 0.08)
            axes.label_outer()
    label_grid(grid, row_labels, map(name, measures), "β")
    curve_legend(
        grid[0, 0].figure, [name(each) for each in datasets], missing=(summary.runs == 0).any()
    )


def bars(
    axes: Axes,
    summary: pd.DataFrame,
    labels: Sequence[str],
    published: Sequence[float] | None = None,
) -> None:
    """A row each: the bound (hatched) around the test risk (filled), with one deviation."""
    rows = np.arange(len(summary))
    whisker: dict[str, Any] = {"elinewidth": 0.8, "capsize": 1.5}
    outline: dict[str, Any] = {"facecolor": "white", "edgecolor": COLOURS[0], "hatch": "/////"}
    axes.barh(rows, summary.bound_mean, 0.8, **outline)
    axes.barh(rows, summary.test_risk_mean, 0.45, color=COLOURS[4])
    for quantity, offset in (("bound", -0.2), ("test_risk", 0.1)):
        mean, deviation = summary[f"{quantity}_mean"], summary[f"{quantity}_sd"]
        deviation = deviation.where(summary.runs > 1)
        reach = np.minimum(deviation, mean), np.minimum(deviation, (1 - mean).clip(lower=0))
        axes.errorbar(mean, rows + offset, xerr=reach, fmt="none", color="black", **whisker)
    if published is not None:
        axes.plot(published, rows, "d", color="black", markerfacecolor="white", zorder=3)
    for row in rows[summary.runs == 0]:
        axes.text(0.01, row, "missing", color=GREY, va="center", style="italic", size=7)
    axes.set(xlim=(0, 1.05), ylim=(len(rows) - 0.4, -0.6), xlabel="risk")
    axes.set_yticks(rows, labels)


def curve_legend(
    figure: Figure, series: Sequence[str] = (), *, published: bool = False, missing: bool = False
) -> None:
    entries = series_entries(series)
    entries += [
        Line2D([], [], color=GREY, label="bound"),
        Line2D([], [], color=GREY, linestyle="--", label="test risk"),
    ]
    if published:
        entries.append(_published_entry(marker="_", markersize=9))
    if missing:
        entries.append(
            Line2D([], [], color=GREY, marker="x", linestyle="", label="missing (above the axes)")
        )
    columns = len(entries) if len(entries) <= 5 else 4
    figure.legend(handles=entries, loc="outside upper center", ncols=columns)


def bar_legend(figure: Figure) -> None:
    entries = [
        Patch(facecolor="white", edgecolor=COLOURS[0], hatch="/////", label="bound"),
        Patch(color=COLOURS[4], label="test risk"),
        _published_entry(marker="d", markerfacecolor="white"),
    ]
    figure.legend(handles=entries, loc="outside upper center", ncols=3)


def _published_entry(**style: Any) -> Line2D:
    return Line2D([], [], color="black", linestyle="", label="published mean bound", **style)
