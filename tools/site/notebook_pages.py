"""A notebook as a page: its question and main figure first, and its set-up folded."""

import ast
import base64
import re
from collections.abc import Iterator

import nbformat

import pacgibbs
from tools.notebooks import ROOT, Notebook

_RANDOM_ID = re.compile(r"[0-9a-f]{8}")  # a cell that is linked to has a name instead
_FOLDED = {
    "tags": ["hide-cell"],
    "mystnb": {
        "code_prompt_show": "Show the set-up and parameters",
        "code_prompt_hide": "Hide the set-up and parameters",
    },
}


def as_page(notebook: Notebook) -> tuple[str, bytes | None]:
    """The notebook's text for the site, and the picture that it opens with, if it has any."""
    content = nbformat.read(notebook.path, as_version=4)
    question, *cells = content.cells
    count = next(i for i, c in enumerate(cells) if "parameters" in c.metadata.get("tags", ())) + 1
    count += _only_sets_up(cells[count])
    setup = nbformat.v4.new_code_cell(
        "\n\n".join(c.source for c in cells[:count]), metadata=_FOLDED
    )
    for cell in cells:
        if "answer" in cell.metadata.get("tags", ()):  # its first line is for JupyterLab
            cell.source = cell.source.partition("\n")[2]
        _sharpen(cell)
    for cell in content.cells:
        if cell.cell_type == "markdown" and not _RANDOM_ID.fullmatch(cell.id):
            cell.source = f"(cell-{notebook.path.name[:2]}-{cell.id})=\n{cell.source}"

    opening, picture = [], None
    drawing = [cell for cell in cells if _pictures(cell)]
    tagged = [cell for cell in drawing if "main-figure" in cell.metadata.get("tags", ())]
    for main in (tagged or drawing * bool(notebook.figures))[:1]:
        alt, picture = main.metadata.mystnb.image.alt, base64.b64decode(_pictures(main)[0])
        text = f"```{{figure}} {notebook.path.stem}.png\n:alt: {alt}\n\n{alt}\n```"
        opening = [nbformat.v4.new_markdown_cell(text)]
    links = ", ".join(f"[`{path}`](../lib/{path})" for path in sorted(set(_modules_used(notebook))))
    sources = nbformat.v4.new_markdown_cell(f"## The source that this calls\n\n{links}")
    address = f"../_static/notebooks/{notebook.path.name}"
    opening.append(
        nbformat.v4.new_markdown_cell(
            f'This page shows stored results. <a href="{address}" download>Download the '
            "notebook</a> to run it."
        )
    )
    content.cells = [question, *opening, setup, *_joined(cells[count:]), sources]
    return nbformat.writes(content), picture


def _sharpen(cell: nbformat.NotebookNode) -> None:
    """Swap a figure for the gallery's larger picture of it, shown at the same size."""
    for output in cell.get("outputs", ()):
        if name := output.get("metadata", {}).get("pacgibbs_figure"):
            width = int.from_bytes(base64.b64decode(output.data["image/png"])[16:20])
            larger = (ROOT / "paper_figures" / f"{name}.png").read_bytes()
            output.data["image/png"] = base64.b64encode(larger).decode()
            output.metadata["image/png"] = {"width": width}


def _joined(cells: list[nbformat.NotebookNode]) -> Iterator[nbformat.NotebookNode]:
    """Folded code that shows nothing joins the folded cell after it, so that one bar hides both."""
    for cell, following in zip(cells, [*cells[1:], None], strict=True):
        if _is_folded(cell) and not cell.outputs and following and _is_folded(following):
            following.source = f"{cell.source}\n\n{following.source}"
        else:
            yield cell


def _is_folded(cell: nbformat.NotebookNode) -> bool:
    return "hide-input" in cell.metadata.get("tags", ())


def _pictures(cell: nbformat.NotebookNode) -> list[str]:
    found = (output.get("data", {}).get("image/png") for output in cell.get("outputs", ()))
    return [each for each in found if each]


def _only_sets_up(cell: nbformat.NotebookNode) -> bool:
    """Whether it holds little but imports and the check of the parameters."""
    if cell.cell_type != "code":
        return False
    body = ast.parse(cell.source).body
    return (
        not cell.outputs and sum(not isinstance(s, ast.Import | ast.ImportFrom) for s in body) < 4
    )


def _modules_used(notebook: Notebook) -> Iterator[str]:
    """The library's files that a notebook imports from."""
    code = ("".join(c["source"]) for c in notebook.content["cells"] if c["cell_type"] == "code")
    for node in ast.walk(ast.parse("\n".join(code))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("pacgibbs"):
            for alias in node.names:
                public = node.module == "pacgibbs" and alias.name in pacgibbs.__all__
                found = getattr(pacgibbs, alias.name) if public else None
                owner = getattr(found, "__module__", node.module)
                stems = [name.replace(".", "/") for name in (f"{owner}.{alias.name}", owner)]
                files = (stem + end for stem in stems for end in (".py", "/__init__.py"))
                yield next(file for file in files if (ROOT / "lib" / file).exists())
