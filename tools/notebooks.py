"""Reading a notebook's grid without running it, and running it through papermill.

Jupyter's packages take seconds to import, so only the functions that run a notebook load them.
"""

import json
import linecache
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pacgibbs.campaign.run import Run
from pacgibbs.experiments.parameters import require_declared
from pacgibbs.support.files import write_atomically

ROOT = Path(__file__).parent.parent


class NotebookError(RuntimeError):
    """A cell raised."""


@dataclass(frozen=True)
class Notebook:
    path: Path

    @cached_property
    def content(self) -> dict[str, Any]:
        return json.loads(self.path.read_bytes())

    @property
    def figures(self) -> list[int | str]:
        return self.content["metadata"].get("pacgibbs", {}).get("figures", [])

    @property
    def is_numbered(self) -> bool:
        """Whether it draws figures of the first paper, which have its numbers."""
        return any(isinstance(figure, int) for figure in self.figures)

    @property
    def names_itself(self) -> bool:
        """A copy keeps the original's name in its metadata."""
        return self.content["metadata"].get("pacgibbs", {}).get("name") == self.path.stem

    @property
    def parameters(self) -> list[str]:
        return list(self.defaults)

    @cached_property
    def defaults(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        exec(f"{self.source('choices')}\n{self.source('parameters')}", {}, values)
        return values

    def source(self, tag: str) -> str:
        tagged = (cell for cell in self.content["cells"] if tag in cell["metadata"].get("tags", ()))
        return "\n".join("".join(cell["source"]) for cell in tagged)

    def grid(self, overrides: Mapping[str, Any]) -> list[Run]:
        """The list `runs`, as the cells tagged "grid" define it."""
        return self.definitions(overrides).get("runs", [])

    def definitions(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """All that those cells define, such as a kind of run that only this notebook has."""
        require_declared(overrides, self.parameters)
        namespace = {"__name__": "__main__", **self.defaults, **overrides}
        source, name = self.source("grid"), f"<grid of {self.path.name}>"
        # A custom measure's key comes from its source, which `inspect` looks for here.
        linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
        exec(compile(source, name, "exec"), namespace)
        return namespace

    def execute(self, overrides: Mapping[str, Any], copy: Path) -> None:
        """Draw its figures with papermill, without the cells that only teach.

        The executed copy is kept even if a cell fails, to show where.
        """
        import papermill

        require_declared(overrides, self.parameters)
        cells = [
            cell
            for cell in self.content["cells"]
            if not {"lesson", "answer"} & set(cell["metadata"].get("tags", ()))
        ]
        with tempfile.TemporaryDirectory() as folder:
            source, executed = Path(folder, "source.ipynb"), Path(folder, self.path.name)
            source.write_text(json.dumps(self.content | {"cells": cells}))
            try:
                papermill.execute_notebook(
                    source,
                    executed,
                    dict(overrides),
                    cwd=self.path.parent,
                    progress_bar=False,
                    request_save_on_cell_execute=False,
                    **_kernel(folder),
                )
            except papermill.PapermillExecutionError as error:
                raise NotebookError(f"a cell failed, as {copy} shows: {error}") from None
            finally:
                if executed.exists():
                    write_atomically(copy, executed.read_bytes())

    def refresh(self) -> None:
        """Run with the defaults, and store the outputs in the notebook itself."""
        import nbformat
        from nbclient import NotebookClient

        content = nbformat.read(self.path, as_version=4)
        resources = {"metadata": {"path": self.path.parent}}
        with tempfile.TemporaryDirectory() as folder:
            options = {"record_timing": False, "coalesce_streams": True, **_kernel(folder)}
            NotebookClient(content, resources=resources, **options).execute()
        content.metadata.language_info = {"name": "python"}
        write_atomically(self.path, nbformat.writes(content) + "\n")


def all_notebooks() -> list[Notebook]:
    """Without the copies that a reader has made: a figure belongs to one notebook."""
    found = [Notebook(path) for path in sorted(ROOT.glob("notebooks/*.ipynb"))]
    owners: dict[int | str, Notebook] = {}
    for notebook in sorted(found, key=lambda each: (not each.names_itself, len(each.path.stem))):
        owners = dict.fromkeys(notebook.figures, notebook) | owners
    return [each for each in found if all(owners[figure] is each for figure in each.figures)]


def drawing(figure: int | str) -> Notebook:
    return next(notebook for notebook in all_notebooks() if figure in notebook.figures)


def _kernel(folder: str) -> dict[str, Any]:
    """A kernel on private socket files. Over TCP, two that start together can pick one port."""
    from jupyter_client import AsyncKernelManager

    class Manager(AsyncKernelManager):
        def __init__(self, **options: Any) -> None:
            super().__init__(transport="ipc", ip=f"{folder}/kernel", **options)

    # Otherwise a kernel may log the interrupt that shuts it down as an error.
    quiet = ["--log-level=CRITICAL"]
    return {"kernel_name": "python3", "kernel_manager_class": Manager, "extra_arguments": quiet}
