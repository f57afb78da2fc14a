"""Presenting a figure: its footnote, its files, and its entry in the gallery."""

import importlib
import io
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd
from filelock import FileLock
from matplotlib.figure import Figure
from scipy.special import stdtrit

from pacgibbs.campaign import Store
from pacgibbs.experiments.plots import GREY, close
from pacgibbs.experiments.reading import latex_table
from pacgibbs.experiments.study import VARIATIONS, Study, stem
from pacgibbs.experiments.tables import delta_of
from pacgibbs.support.files import write_atomically

_INTRODUCTION = """# Figures

This page is generated with the figures, from the run records. Each figure has a PDF, a PNG and a
CSV of its plotted values. Numbered figures are those of Viallard et al. (2024), and the small-data
ones follow Foong et al. (2021). Values marked as published are theirs; all others come from this
code. A Gibbs bound on a network rests on approximate SGLD draws, so it is an estimate of what the
theorem would give and not a guarantee.

A difference is given with one standard error. Its claim holds, or does not hold, if a one-sided
t-test at 2.5% tells it from noise, and is "within noise" otherwise. A claim whose runs are missing,
or are smaller than the paper's, is not tested at this scale.

The authors' code and their text differ in places. The figures follow the code, which made the
published ones. A second copy of a figure, under the described protocol, follows the text.
"""
_NO_RUNS = "This figure is computed in its notebook, and rests on no recorded runs."


@dataclass(frozen=True)
class Claim:
    """Something that the paper concludes from a figure, and the numbers that test it here."""

    text: str
    published: str
    template: str  # receives `values`
    values: Sequence[float]
    holds: bool | None  # None if the difference is within noise
    tested: bool = True  # False if the runs are too small to tell

    @classmethod
    def positive(
        cls, text: str, published: str, what: str, differences: Iterable[float]
    ) -> "Claim":
        """That paired differences are positive on average, by a one-sided t-test at 2.5%.

        It does not hold if they are negative by the same test. In between, noise could explain it.
        """
        found = pd.Series(list(differences), dtype=float).dropna()
        mean, error = found.mean(), found.sem()
        clear = len(found) > 1 and abs(mean) > stdtrit(len(found) - 1, 0.975) * error
        template = f"{what}: {{:+.3f}} ± {{:.3f}} over {len(found)} pairs"
        return cls(text, published, template, [mean, error], bool(mean > 0) if clear else None)

    def row(self) -> str:
        missing = any(math.isnan(value) for value in self.values)
        ours = "runs missing" if missing else self.template.format(*self.values)
        verdict = {True: "holds", False: "does not hold", None: "within noise"}[self.holds]
        if missing or not self.tested:
            verdict = "not tested at this scale"
        return f"| {self.text} | {self.published} | {ours} | {verdict} |"


@dataclass(frozen=True)
class Entry:
    """What the gallery says of a figure. A notebook shows it as its last line's result."""

    coverage: str
    claims: Sequence[Claim]
    figure: Figure
    name: str  # of its files
    values: pd.DataFrame  # as in its CSV

    def _ipython_display_(self) -> None:
        """The figure comes first. Left to itself, it would follow the cell's result."""
        display = importlib.import_module("IPython.display").display
        display(self.figure, metadata={"pacgibbs_figure": self.name})
        close(self.figure)
        display({"text/markdown": repr(self), "text/plain": repr(self)}, raw=True)

    def __repr__(self) -> str:
        header = ["| Claim | Published | Here | Verdict |", "|---|---|---|---|"]
        table = "\n".join([*header, *(claim.row() for claim in self.claims)])
        return f"{self.coverage}\n\n{table}" if self.claims else self.coverage


def present(
    study: Study,
    identifier: int | str,
    title: str,
    notebook: str,
    figure: Figure,
    values: pd.DataFrame,
    *,
    runs: pd.DataFrame | None = None,
    claims: Sequence[Claim] = (),
    footnote: str = "",
) -> Entry:
    """Footnote the figure with what lies behind it, and save it if the study has an `output`.

    `values` becomes the CSV, and `runs` is the table of the figure's grid. A figure of chains or
    of the zoo gets its `footnote` from them.
    """
    numbered = isinstance(identifier, int)
    if runs is not None and study.profile in ("quick", "smoke"):
        claims = [replace(claim, tested=False) for claim in claims]
    coverage = _NO_RUNS if runs is None else _coverage(study, runs, numbered)
    note = footnote or ("" if runs is None else _footnote(study, runs, values))
    stated = (delta_of(each) for each in (values, runs) if each is not None)
    if (delta := next(filter(None, stated), study.delta)) is not None:
        note = note if "δ =" in note else f"δ = {delta:g}. {note}"
        values = values.drop(columns="delta", errors="ignore").assign(delta=f"{delta:g}")
        if study.delta not in (None, delta):  # only some cells were run again
            study = replace(study, delta=delta, _changes={**study.changes, "delta": delta})
    if delta not in (None, 0.05) and numbered and identifier not in (3, 5, 6):
        note += "\nThe published marks are for δ = 0.05."
    if note:
        figure.supxlabel(note.strip(), size=6.5, color=GREY)
    suffix, variable = _variant(study, runs)
    name = stem(identifier) + suffix
    entry = Entry(coverage, claims, figure, name, values)
    if not study.output or (suffix == "_paper" and runs is not None and _none_finished(runs)):
        return entry
    folder = _folder(study, name, recorded=runs is not None)
    variable += "".join(
        f" {key.upper()}={','.join(map(str, value)) if isinstance(value, tuple) else value}"
        for key, value in study.changes.items()
        if key in VARIATIONS
    )
    table = values.to_csv(index=False, float_format="%.6f", lineterminator="\n")
    write_atomically(folder / f"{name}.csv", table)
    if numbered and "bound_mean" in values:
        write_atomically(folder / f"{name}.tex", latex_table(values, note))
    # With no date in them, the files change only when the figure does.
    for extension, metadata in (("png", {}), ("pdf", {"CreationDate": None})):
        buffer = io.BytesIO()
        figure.savefig(buffer, format=extension, dpi=200, metadata=metadata)
        write_atomically(folder / f"{name}.{extension}", buffer.getvalue())
        figure.set_layout_engine("none")  # laying it out again would cost as much as drawing it
    heading = f"Figure {identifier}: {title}" if numbered else title
    source = f"`notebooks/{notebook}.ipynb`"
    if study.profile in ("paper", "reduced") and not study.changes:
        source = f"[{source}](../notebooks/{notebook}.ipynb)"
    section = (
        f"## {heading}\n\n![{heading}]({name}.png)\n\n"
        f"[PDF]({name}.pdf), [CSV]({name}.csv). Notebook: {source}. "
        f"Command: `make figure-{identifier} PROFILE={study.profile}{variable}`.\n\n{entry}\n"
    )
    with FileLock(folder / ".README.lock"):  # notebooks may draw side by side
        _update_gallery(_gallery_path(folder), name, section)
    return entry


def _variant(study: Study, runs: pd.DataFrame | None) -> tuple[str, str]:
    """The ending that sets a figure's files apart from the usual ones, and its make variable."""
    if runs is not None and "protocol" in runs and runs.protocol.iloc[0] == "described":
        return "_described", " PROTOCOL=described"
    usually_smaller = runs is not None and "usual_profile" in runs
    return "_paper" if usually_smaller and study.profile == "paper" else "", ""


def _folder(study: Study, name: str, recorded: bool) -> Path:
    """The study's `output`, or a folder in it if a published figure would be replaced there."""
    folder = Path(study.output).expanduser()
    stores = [
        each.resolve() for each in (folder, folder / "records") if Store(each).was_published()
    ]
    if not stores:
        return folder
    drawn_at = re.findall(r"PROFILE=(\w+)", sections_of(_gallery_path(folder)).get(name, ""))
    full = study.profile in ("paper", "reduced")
    if not full and (drawn_at not in ([], [study.profile]) or folder.resolve() not in stores):
        return folder / study.profile
    elsewhere = recorded and study.store.folder.resolve() not in stores
    return folder / "varied" if study.changes or elsewhere else folder


def _gallery_path(folder: Path) -> Path:
    """README.md, unless that is someone's own file."""
    for path in (folder / "README.md", folder / "GALLERY.md"):
        if not path.exists() or path.read_bytes().startswith(_INTRODUCTION[:45].encode()):
            return path
    raise ValueError(
        f"{folder} has its own README.md and GALLERY.md. Choose another output folder."
    )


def sections_of(path: Path) -> dict[str, str]:
    pieces = re.split(r"\n<!-- ([\w.-]+) -->\n", path.read_text("utf-8") if path.exists() else "")
    return dict(zip(pieces[1::2], pieces[2::2], strict=True))


def _none_finished(runs: pd.DataFrame) -> bool:
    return bool((runs.status == "missing").all())


def _zoo_size(runs: pd.DataFrame) -> str:
    """The size of the zoos behind the finished runs' predictors, or "" if they have none."""
    finished = runs[runs.status != "missing"]
    sizes = sorted(set(finished.zoo_size.dropna())) if "zoo_size" in runs else []
    return f"{'up to ' if sizes[1:] else ''}{sizes[-1]:,.0f}" if sizes else ""


def _coverage(study: Study, runs: pd.DataFrame, numbered: bool) -> str:
    finished, diverged = (runs.status != "missing").sum(), (runs.status == "diverged").sum()
    whole = numbered and study.profile == "paper" and study.changes.keys() <= {"delta"}
    grid = "the paper's grid" if whole else f"its `{study.profile}` grid"
    text = f"Coverage: {finished:,} of the {len(runs):,} runs in {grid}; {diverged} diverged."
    if size := _zoo_size(runs):
        theirs = "as the paper's did" if size == "5,000" else "and the paper's from 5,000"
        text += f" The predictors learned from {size} trainings, {theirs}."
    return text


def _footnote(study: Study, runs: pd.DataFrame, values: pd.DataFrame) -> str:
    scale = study.scale
    parts = [f"{runs.examples.max():,} training examples", f"{runs.protocol.iloc[0]} protocol"]
    if "runs" not in values:  # the zoo, which has trainings and no seeds
        done = (runs.status == "done").groupby(runs.dataset, sort=False).sum()
        sizes = " and ".join(f"{count:,}" for count in done.unique())
        return ", ".join([*parts, f"zoos of {sizes} trainings of {scale.zoo_iterations:,}+ steps."])
    counts = sorted(set(values.runs) - {0}) or [0]
    seeds = f"{counts[0]} to {counts[-1]}" if counts[1:] else f"{counts[0]}"
    parts += [f"{scale.epochs} epochs", f"{seeds} seed{'' if seeds == '1' else 's'} a point"]
    if size := _zoo_size(runs):
        parts.append(f"zoo of {size}")
    if missing := (values.runs == 0).sum():
        parts.append(f"{missing} of {len(values)} points missing")
    return ", ".join(parts) + ".\nSGLD draws are approximate, so these values are not guarantees."


def _update_gallery(path: Path, name: str, section: str) -> None:
    sections = sections_of(path) | {name: section}

    def place(name: str) -> tuple[list[str], str]:
        """The numbered figures in order, and then the others as their notebooks come."""
        numbered = name.startswith("figure_")
        return [] if numbered else re.findall(r"`notebooks/(\w+)", sections[name]), name

    body = "".join(f"\n<!-- {name} -->\n{sections[name]}" for name in sorted(sections, key=place))
    write_atomically(path, _INTRODUCTION + body)
