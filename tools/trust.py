"""Part of `make lab`. JupyterLab shows a slider only in a notebook that it trusts."""

import subprocess

import nbformat
from nbformat.sign import NotebookNotary

from tools.notebooks import ROOT, all_notebooks


def main() -> None:
    """Only notebooks that are as git has them, which is the code that make runs anyway."""
    notary = NotebookNotary()
    for notebook in all_notebooks():
        if "slider(" in notebook.path.read_text("utf-8"):
            command = ["git", "status", "--porcelain", notebook.path]
            changes = subprocess.run(command, cwd=ROOT, capture_output=True)
            if not changes.stdout and not changes.returncode:
                notary.sign(nbformat.read(notebook.path, as_version=4))


if __name__ == "__main__":
    main()
