"""Part of `make lab`. JupyterLab shows a slider only in a notebook that it trusts."""

import shutil
import subprocess
from pathlib import Path

import nbformat
from nbformat.sign import NotebookNotary

from tools.notebooks import ROOT, all_notebooks


def is_changed(path: Path) -> bool:
    """As far as git can tell. A ZIP download has nothing to differ from."""
    command = ["git", "status", "--porcelain", path]
    return bool(
        shutil.which("git") and subprocess.run(command, cwd=ROOT, capture_output=True).stdout
    )


def main() -> None:
    """Only notebooks that are as they came, which is the code that make runs anyway."""
    notary = NotebookNotary()
    for notebook in all_notebooks():
        has_slider = "slider(" in notebook.path.read_text("utf-8")
        if has_slider and not is_changed(notebook.path):
            notary.sign(nbformat.read(notebook.path, as_version=4))


if __name__ == "__main__":
    main()
