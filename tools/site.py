"""make html: the notebooks with their stored outputs, and the docs, as pages in build/html."""

import html
import re
import shutil
import sys
from pathlib import Path

import nbformat
from nbconvert import HTMLExporter

from pacgibbs.files import write_atomically
from tools.notebooks import ROOT

_LINK = re.compile(r'\b(href|src)="(?!\w+:|#|/)([^"#]+)')
_STYLE = """<style>
main { max-width: 60rem; margin: auto }
nav { padding: 0.5rem 1rem }
.jp-RenderedMarkdown pre { margin: 1em 0 }
</style>"""


def pages() -> list[Path]:
    patterns = "*.md", "docs/*.md", "notebooks/*.ipynb", "paper_figures/*.md", "lib/**/README.md"
    return sorted(path for pattern in patterns for path in ROOT.glob(pattern))


def page_for(source: Path) -> Path:
    """The README, whose table lists every notebook, becomes the index."""
    return source.with_name("index.html" if source.name == "README.md" else f"{source.stem}.html")


def navigation(source: Path) -> str:
    """A link to the index, and from a notebook to its neighbours in reading order."""
    links = {"pacgibbs": "../" * (len(source.relative_to(ROOT).parts) - 1) + "index.html"}
    if source.suffix == ".ipynb":
        order = sorted(source.parent.glob("*.ipynb"))
        place = order.index(source)
        for label, other in (("← previous", place - 1), ("next →", place + 1)):
            if 0 <= other < len(order):
                links[label] = page_for(order[other]).name
    anchors = " · ".join(f'<a href="{to}">{label}</a>' for label, to in links.items())
    return f'<nav class="jp-RenderedHTMLCommon">{anchors}</nav>'


def render(source: Path, exporter: HTMLExporter, folder: Path) -> None:
    text = source.read_text("utf-8")
    if source.suffix == ".md":
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_markdown_cell(text)])
    else:
        notebook = nbformat.reads(text, as_version=4)
        notebook.cells = [c for c in notebook.cells if "setup" not in c.metadata.get("tags", ())]
    title = notebook.cells[0].source.partition("\n")[0].lstrip("# ")
    page = exporter.from_notebook_node(notebook, {"metadata": {"name": title}})[0]

    def relink(match: re.Match[str]) -> str:
        target = (source.parent / match[2]).resolve()
        if target.suffix in (".md", ".ipynb"):
            return f'{match[1]}="{page_for(Path(match[2])).as_posix()}'
        if target.is_file():
            write_atomically(folder / target.relative_to(ROOT), target.read_bytes())
        return match[0]

    def anchor(match: re.Match[str]) -> str:  # the docs link to headings as GitHub names them
        name = re.sub(r"[^\w-]", "", html.unescape(match[1]).lower())
        return f'<span id="{name}"></span>{match[0]}'

    page = re.sub(r'<h\d id="([^"]+)"', anchor, _LINK.sub(relink, page))
    page = page.replace("</head>", f"{_STYLE}</head>", 1)
    page = page.replace("<main>", f"<main>{navigation(source)}", 1)
    page = page.replace("</main>", f"{navigation(source)}</main>", 1)
    write_atomically(folder / page_for(source.relative_to(ROOT)), page)


def build(folder: Path) -> None:
    exporter = HTMLExporter(exclude_input_prompt=True, exclude_output_prompt=True)
    exporter.log.setLevel("ERROR")  # it would warn of each plot's missing alternative text
    for source in pages():
        render(source, exporter, folder)


if __name__ == "__main__":
    output = ROOT / "build" / "html"
    shutil.rmtree(output, ignore_errors=True)
    build(output)
    print(f"Open {output / 'index.html'}", file=sys.stderr)
