"""Presenting a figure: its footnote, its files, and its entry in the gallery."""

import io
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from filelock import FileLock
from matplotlib.figure import Figure

from pacgibbs.experiments.study import Study
from pacgibbs.files import write_atomically
from pacgibbs.plots import GREY

_INTRODUCTION = """# Figures

This page is generated with the figures, from the run records. Each figure has a PDF, a PNG and a
CSV of its plotted values. Published values are those of Viallard et al. (2024); all others come
from this code. A bound on a network here rests on approximate SGLD draws, so it is an estimate of
what the theorem would give and not a guarantee.
"""


@dataclass(frozen=True)
class Claim:
    """Something that the paper concludes from a figure, and the numbers that test it here."""

    text: str
    published: str
    template: str  # receives `values`
    values: Sequence[float]
    holds: bool

    def row(self) -> str:
        if any(math.isnan(value) for value in self.values):
            return f"| {self.text} | {self.published} | runs missing | not measured |"
        ours = self.template.format(*self.values)
        return f"| {self.text} | {self.published} | {ours} | {'yes' if self.holds else 'no'} |"


@dataclass(frozen=True)
class Entry:
    """What the gallery says of a figure. A notebook shows it as its last line's result."""

    coverage: str
    claims: Sequence[Claim]

    def _repr_markdown_(self) -> str:
        header = ["| The paper's claim | Published | Here | Holds here |", "|---|---|---|---|"]
        table = "\n".join([*header, *(claim.row() for claim in self.claims)])
        return f"{self.coverage}\n\n{table}" if self.claims else self.coverage

    def __repr__(self) -> str:
        return self._repr_markdown_()


def present(
    study: Study,
    number: int,
    title: str,
    notebook: str,
    figure: Figure,
    values: pd.DataFrame,
    *,
    runs: pd.DataFrame | None = None,
    claims: Sequence[Claim] = (),
) -> Entry:
    """Footnote the figure with what lies behind it, and save it if the study has an `output`.

    `values` becomes the CSV, and `runs` is the table of the figure's grid.
    """
    entry = Entry("It needs no recorded runs." if runs is None else _coverage(study, runs), claims)
    protocol = "released" if runs is None else runs.protocol.iloc[0]
    if runs is not None:
        figure.supxlabel(_footnote(study, runs, values), size=6.5, color=GREY)
    if study.output:
        folder = Path(study.output).expanduser()
        stem = f"figure_{number:02}" + ("" if protocol == "released" else f"_{protocol}")
        write_atomically(
            folder / f"{stem}.csv",
            values.to_csv(index=False, float_format="%.6f", lineterminator="\n"),
        )
        # With no date in them, the files change only when the figure does.
        for suffix, metadata in (("pdf", {"CreationDate": None}), ("png", {})):
            buffer = io.BytesIO()
            figure.savefig(buffer, format=suffix, dpi=200, metadata=metadata)
            write_atomically(folder / f"{stem}.{suffix}", buffer.getvalue())
        described = "" if protocol == "released" else f" PROTOCOL={protocol}"
        section = (
            f"## Figure {number}: {title}\n\n![Figure {number}]({stem}.png)\n\n"
            f"[PDF]({stem}.pdf), [CSV]({stem}.csv). Notebook: `notebooks/{notebook}.ipynb`. "
            f"Command: `make figure-{number} PROFILE={study.profile}{described}`.\n\n{entry}\n"
        )
        with FileLock(folder / ".README.lock"):  # notebooks may draw side by side
            _update_gallery(folder / "README.md", stem, section)
    return entry


def _zoo_size(runs: pd.DataFrame) -> int:
    """The size of the zoo behind the finished runs' predictors, or 0 if they have none."""
    finished = runs[runs.status != "missing"]
    return int(max(finished.zoo_size.dropna(), default=0)) if "zoo_size" in runs else 0


def _coverage(study: Study, runs: pd.DataFrame) -> str:
    finished, diverged = (runs.status != "missing").sum(), (runs.status == "diverged").sum()
    grid = "the paper's grid" if study.profile == "paper" else f"the small `{study.profile}` grid"
    text = f"Coverage: {finished:,} of the {len(runs):,} runs in {grid}; {diverged} diverged."
    if size := _zoo_size(runs):
        text += f" The predictors learned from {size:,} trainings, and the paper's from 5,000."
    return text


def _footnote(study: Study, runs: pd.DataFrame, values: pd.DataFrame) -> str:
    scale = study.scale
    parts = [f"{scale.data[0].examples:,} training examples", f"{runs.protocol.iloc[0]} protocol"]
    if "runs" not in values:  # the zoo, which has trainings and no seeds
        done = (runs.status == "done").groupby(runs.dataset, sort=False).sum()
        trainings = " and ".join(f"{count:,}" for count in done)
        return ", ".join([*parts, f"{trainings} trainings of {scale.zoo_iterations:,}+ steps."])
    counts = sorted(set(values.runs) - {0}) or [0]
    seeds = f"{counts[0]} to {counts[-1]}" if counts[1:] else f"{counts[0]}"
    parts += [f"{scale.epochs} epochs", f"{seeds} seed{'' if seeds == '1' else 's'} a point"]
    if size := _zoo_size(runs):
        parts.append(f"zoo of {size:,}")
    if missing := (values.runs == 0).sum():
        parts.append(f"{missing} of {len(values)} points missing")
    return ", ".join(parts) + ".\nSGLD draws are approximate, so these values are not guarantees."


def _update_gallery(path: Path, stem: str, section: str) -> None:
    pieces = re.split(
        r"\n<!-- (figure_\w+) -->\n", path.read_text("utf-8") if path.exists() else ""
    )
    sections = dict(zip(pieces[1::2], pieces[2::2], strict=True)) | {stem: section}
    body = "".join(f"\n<!-- {name} -->\n{sections[name]}" for name in sorted(sections))
    write_atomically(path, _INTRODUCTION + body)
