"""Staging the site's pages, in the repository's own layout so that its links keep working."""

import re
import shutil
from importlib import resources
from pathlib import Path

import pandas as pd

from pacgibbs.experiments import plots, tables
from pacgibbs.experiments.study import Study
from tools import figures
from tools.notebooks import ROOT, Notebook, all_notebooks
from tools.site.notebook_pages import as_page
from tools.site.reference import reference
from tools.worksheet import WORKSHEET

HERE = Path(__file__).parent
_COPIED = (
    "docs/*.md",
    "paper_figures/*.*",
    "lib/**/README.md",
    "CHANGELOG.md",
    "LICENSE",
    "CITATION.cff",
)
_PARTS = {
    "Viallard et al.": range(13),
    "Foong et al.": range(13, 16),
    "Beyond both": [*range(16, 22), *range(23, 99)],
    "Teaching": [22],
}
_LEADS_A_SEARCH = {"certificates": "hold-out"}  # a page of the manual, for a word that many use


def stage(folder: Path) -> None:
    for path in (path for pattern in _COPIED for path in ROOT.glob(pattern)):
        if not path.name.startswith("."):
            _write(folder / path.relative_to(ROOT), path.read_bytes())
    shutil.copytree(HERE / "static", folder / "static")
    for name in ("conf.py", "explorer.md"):
        shutil.copy(HERE / name, folder)
    plotly = resources.files("plotly") / "package_data" / "plotly.min.js"
    _write(folder / "static" / "plotly.min.js", plotly.read_bytes())
    _write(
        folder / "static" / "runs.js", f"const RUNS = {explorer_rows().to_json(orient='records')};"
    )

    notebooks = all_notebooks()
    for notebook in notebooks:
        text, picture = as_page(notebook)
        _write(page := folder / "notebooks" / notebook.path.name, _with_source_pages(text, folder))
        _write(folder / "static" / "notebooks" / notebook.path.name, notebook.path.read_bytes())
        if picture:
            _write(page.with_suffix(".png"), picture)
    _write(folder / "static" / "notebooks" / "lab.ipynb", WORKSHEET.read_bytes())
    for page in folder.glob("docs/*.md"):
        text = _with_source_pages(page.read_text("utf-8"), folder)
        if word := _LEADS_A_SEARCH.get(page.stem):
            text = f"```{{index}} ! {word}\n```\n\n{text}"
        _write(page, text)
    for readme in folder.glob("lib/**/README.md"):
        _write(readme, "---\norphan: true\n---\n" + readme.read_text("utf-8"))
    gallery = folder / "paper_figures" / "README.md"
    _write(gallery, re.sub(r"<!-- (\w+) -->", r"(gallery-\1)=", gallery.read_text("utf-8")))
    _write(folder / "api.rst", reference())
    home = _with_gallery_links(_with_source_pages((ROOT / "README.md").read_text("utf-8"), folder))
    _write(folder / "index.md", home + _contents(notebooks))


def explorer_rows() -> pd.DataFrame:
    """A row for each posterior of Figures 2, 5 and 6. The tightest prior is the same at any δ."""
    study = Study(records=str(ROOT / "paper_figures" / "records"))
    notebooks = [each for each in all_notebooks() if {2, 5} & set(each.figures)]
    chains = study.table([r for r in figures.plan(study, notebooks) if r.protocol == "released"])
    pairs = tables.with_priors(chains, 0.5)
    pairs["complexity"] = tables.learned_complexity(pairs)
    learned = tables.tightest(pairs.assign(bound=pairs.complexity))
    rows = pd.concat([tables.corollary_4(chains, 0.05), learned]).dropna(subset="complexity")
    rows = rows.rename(columns={"sample_error": "error", "test_error": "test"})
    rows = rows.assign(dataset=rows.dataset.map(plots.name), measure=rows.measure.map(plots.name))
    return rows[
        ["dataset", "measure", "prior_ratio", "beta", "alpha", "m", "error", "test", "complexity"]
    ]


def _with_source_pages(text: str, folder: Path) -> str:
    """A link to one of the library's files would download it, so each gets a page.

    A link to a notebook's cell, as JupyterLab reads it, goes to the label that `as_page` gives it.
    """
    text = re.sub(r"\]\([\w./]*?(\d\d)_\w+\.ipynb#cell-id=([\w-]+)\)", r"](#cell-\1-\2)", text)
    # JupyterLab keeps a heading's capitals in its anchor, and the site does not.
    text = re.sub(r"\.md#[\w-]+\)", lambda anchor: anchor[0].lower(), text)
    download = r'<a href="../_static/notebooks/lab.ipynb" download>\1</a>'
    text = re.sub(r"\[([^]]*)\]\(\.\./teaching/lab\.ipynb\)", download, text)
    text = text.replace("](../README.md)", "](../index.md)")
    text = text.replace("the site's explorer (`make html`)", "[the explorer](/explorer.md)")

    def relinked(link: re.Match[str]) -> str:
        page = f"source/{link[2].replace('/', '-')}.md"
        title = f"---\norphan: true\nnosearch: true\n---\n# `{link[2]}.py`\n\n"
        source = (ROOT / "lib" / f"{link[2]}.py").read_text("utf-8")
        _write(folder / page, f"{title}````python\n{source}````\n")
        return f"]({link[1]}{page})"

    return re.sub(r"\]\(((?:\.\./)?)lib/([\w/]+)\.py\)", relinked, text)


def _with_gallery_links(readme: str) -> str:
    """A link to a figure leads to its entry in the gallery. A picture that is shown stays one."""
    return re.sub(r"(?<!!)(\[[^]]*\])\(paper_figures/(\w+)\.png\)", r"\1(#gallery-\2)", readme)


def _contents(notebooks: list[Notebook]) -> str:
    trees = {
        caption: [f"notebooks/{n.path.stem}" for i, n in enumerate(notebooks) if i in numbers]
        for caption, numbers in _PARTS.items()
    }
    trees["Results"] = ["paper_figures/README", "explorer"]
    listed = re.findall(
        r"^\| \[.*\]\((docs/[\w-]+)\.md\)", (ROOT / "README.md").read_text("utf-8"), re.M
    )
    trees["Manual"] = [*listed, "api", "CHANGELOG"]
    return "".join(
        "\n".join(["", "```{toctree}", ":hidden:", f":caption: {caption}", "", *pages, "```", ""])
        for caption, pages in trees.items()
    )


def _write(path: Path, content: str | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
