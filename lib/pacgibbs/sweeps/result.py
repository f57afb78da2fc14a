"""A finished sweep: its table, its figure, its LaTeX, and the network behind any row."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from torch import nn

from pacgibbs.experiments import plots, tables
from pacgibbs.support.printing import as_latex, chance, rounded_up
from pacgibbs.support.validation import one_of
from pacgibbs.sweeps.records import Records
from pacgibbs.sweeps.rows import NO_BOUND

_POINT = ["measure", "prior_ratio", "beta", "alpha"]
_SYMBOLS = {"alpha": "α", "beta": "β"}
_LACKING = {
    "negative_budget": "a negative budget",
    "diverged": "a diverged chain",
    "missing": "no run yet",
}


@dataclass(frozen=True, repr=False)
class Sweep:
    """What `sweep` returns.

    Attributes:
        table: A row for each run. One with no bound has NaN there, and a `reason`.
        delta: The chance that each bound is allowed to fail.
        computed: How many runs this call had to compute.
    """

    table: pd.DataFrame
    delta: float
    computed: int
    _records: Records = field(compare=False)

    def summary(self) -> pd.DataFrame:
        """The mean and population deviation over the seeds with a bound, and how many have none."""
        table = self.table.assign(test_error=self.table.test_risk).drop(columns="delta")
        lacking = pd.DataFrame({name: table.reason == NO_BOUND[name] for name in _LACKING})
        counts = lacking.groupby([table[name] for name in _POINT], sort=False, dropna=False).sum()
        return tables.summarise(table, _POINT).join(counts.reset_index(drop=True))

    def model(self, row: Any) -> nn.Module:
        """The sampled network behind a row.

        Args:
            row: A row of `table`, or its index.

        Returns:
            A new module with that row's weights.
        """
        if isinstance(row, pd.DataFrame):
            if len(row) != 1:
                raise ValueError(f"row must be one row of the table, not {len(row)}")
            row = row.iloc[0]
        if not hasattr(row, "key"):
            if row not in self.table.index:
                raise ValueError(f"row must be a row of the table or its index, not {row!r}")
            row = self.table.loc[row]
        if row.status != "done":
            raise ValueError(f"this row has no network: its run is {row.status}")
        return self._records.network(row.key)

    def plot(self, ax: Axes | None = None) -> Figure:
        """As Figure 2, against α; or as Figure 3, against β, if only that varies.

        Args:
            ax: Your own axes, on which to overlay the measures. Without it each gets a panel.

        Returns:
            The figure.
        """
        summary = self.summary().fillna({"beta": -1})
        one_alpha = (summary.groupby("prior_ratio").alpha.nunique() == 1).all()
        x, other = (
            ("beta", "alpha") if one_alpha and summary.beta.nunique() > 1 else ("alpha", "beta")
        )
        if ax is not None:
            return self._overlaid(ax, summary, x)
        ratios, measures = summary.prior_ratio.unique(), summary.measure.unique()
        size = {"height": 1.2 + 1.7 * len(ratios), "width": max(4.6, 1 + 1.9 * len(measures))}
        figure, grid = plots.panels(len(ratios), len(measures), sharey=True, squeeze=False, **size)
        panels = summary.groupby(_POINT[:2], sort=False)
        for axes, (_, panel) in zip(grid.T.flat, panels, strict=True):
            for series, (_, curve) in enumerate(panel.groupby(other)):
                plots.curves(axes, curve.sort_values(x), x, series)
            _mark(axes, x)
        plots.label_grid(grid, map(_prior, ratios), map(self._shown, measures), _SYMBOLS[x])
        betas = [f"β = {b:g}" for b in sorted(summary.beta.unique()) if b >= 0 and x == "alpha"]
        plots.curve_legend(figure, betas, missing=(summary.runs == 0).any())
        figure.supxlabel("\n".join(self._notes("δ")), size=6.5, color=plots.GREY)
        plots.close(figure)
        return figure

    def to_latex(self, digits: int = 3, quantity: str = "bound") -> str:
        """A `tabular` of mean ± deviation over the seeds, with a column for each α.

        Args:
            digits: Decimal places.
            quantity: "bound" or "test_risk".

        Returns:
            The text, which needs no LaTeX package.
        """
        one_of("quantity", quantity, ("bound", "test_risk"))
        summary, lines = self.summary(), []
        summary["beta"] = summary.beta.mask(summary.measure.map(self._is_risk))  # which β leaves be
        summary = summary.drop_duplicates(_POINT)
        width = 2 + summary.groupby("prior_ratio").alpha.nunique().max()

        def cell(row: Any) -> str:
            mean, sd = getattr(row, f"{quantity}_mean"), getattr(row, f"{quantity}_sd")
            mean = rounded_up(mean, digits) if quantity == "bound" else mean
            mark = r"$^\dagger$" if any(getattr(row, name) for name in _LACKING) else ""
            return ("--" if pd.isna(mean) else rf"${mean:.{digits}f} \pm {sd:.{digits}f}$") + mark

        for ratio, block in summary.groupby("prior_ratio", sort=False):
            alphas = (rf"$\alpha = {a:.{'3g' if a < 1e3 else '0f'}}$" for a in block.alpha.unique())
            title = f"{quantity.replace('_', ' ').capitalize()}, {_prior(ratio)}"
            lines += [r"\hline", _line(as_latex(title), r"$\beta$", *alphas), r"\hline"]
            for (measure, beta), own in block.groupby(
                ["measure", "beta"], sort=False, dropna=False
            ):
                given = "--" if pd.isna(beta) else f"{beta:g}"
                lines.append(_line(as_latex(measure), given, *map(cell, own.itertuples())))
        note = " ".join(self._notes(r"$\delta$", r"$^\dagger$"))
        footer = rf"\multicolumn{{{width}}}{{p{{0.9\linewidth}}}}{{\footnotesize {note}}}"
        start = rf"\begin{{tabular}}{{l{'r' * (width - 1)}}}"
        return "\n".join([start, *lines, r"\hline", footer, r"\end{tabular}", ""])

    def _overlaid(self, axes: Axes, summary: pd.DataFrame, x: str) -> Figure:
        if x == "alpha":
            summary = summary.assign(beta=summary.beta.mask(summary.measure.map(self._is_risk), -1))
        by, names = ["measure", "prior_ratio"], []
        if x == "alpha":
            by.append("beta")
        curves = summary.drop_duplicates(_POINT).groupby(by, sort=False)
        for series, ((measure, ratio, *beta), curve) in enumerate(curves):
            plots.curves(axes, curve.sort_values(x), x, series)
            details = [_prior(ratio)] if summary.prior_ratio.nunique() > 1 else []
            details += [f"β = {each:g}" for each in beta if each >= 0]
            names.append(", ".join([self._shown(measure), *details]))
        dashed = Line2D([], [], color=plots.GREY, linestyle="--", label="test risk")
        handles = plots.series_entries(names)
        if summary.test_risk_mean.notna().any():
            handles.append(dashed)
        # Given apart, since a legend passes over a handle whose own label starts with "_".
        axes.legend(handles, [str(each.get_label()) for each in handles])
        _mark(axes, x)
        axes.set(xlabel=_SYMBOLS[x], ylabel="bound")
        below: dict[str, Any] = {"xycoords": axes.xaxis.label, "ha": "center", "va": "top"}
        axes.annotate("\n".join(self._notes("δ")), (0.5, -0.3), size=6.5, color=plots.GREY, **below)
        return axes.figure.figure

    def _own(self, measure: str) -> Any:
        return self._records.runs[self.table.key[self.table.measure == measure].iloc[0]].measure

    def _is_risk(self, measure: str) -> bool:
        return self._own(measure) == "risk"

    def _shown(self, measure: str) -> str:
        """The paper's name for a built-in measure. A user's name stays text."""
        return (
            plots.name(measure)
            if isinstance(self._own(measure), str)
            else measure.replace("$", r"\$")
        )

    def _notes(self, symbol: str, mark: str = "") -> list[str]:
        bounded = self.table[self.table.bound.notna()]
        seeds = self.table.seed.nunique()
        notes = [f"{symbol} = {chance(self.delta)}; mean and deviation over {seeds} seeds."]
        if not bounded.rigorous.all():
            notes.append("These values are not guarantees.")
        elif len(bounded):
            notes.append(
                f"Each bound holds by itself. To pick the best of k, divide {symbol} by k."
            )
        counts = {
            why: (self.table.reason == NO_BOUND[name]).sum() for name, why in _LACKING.items()
        }
        if lacking := [f"{count} for {why}" for why, count in counts.items() if count]:
            notes.append(
                f"{mark}Of {len(self.table)} rows, some have no bound: {', '.join(lacking)}."
            )
        return notes

    def __repr__(self) -> str:
        summary = self.summary()
        shown = summary.drop(columns=[name for name in _LACKING if not summary[name].any()])
        shown["bound_mean"] = shown.bound_mean.map(rounded_up)
        shown = shown.drop(columns="delta", errors="ignore")
        return f"{shown.round(4).to_string(index=False)}\n{' '.join(self._notes('δ'))}"


def _mark(axes: Axes, x: str) -> None:
    """A tick at each α would print them over each other."""
    if x == "alpha":
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 3), numticks=5))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(ticker.NullFormatter())


def _prior(ratio: float) -> str:
    return f"prior on {ratio:.0%}" if ratio else "no prior data"


def _line(*cells: str) -> str:
    return " & ".join(cells) + r" \\"
