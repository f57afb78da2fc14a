"""The lab as a student gets it, made from the notebook of its solutions by `make publish`."""

import json
import re
from typing import Any

from pacgibbs.support.files import write_atomically
from tools.notebooks import ROOT

SOLUTIONS = ROOT / "notebooks" / "22_lab_solutions.ipynb"
WORKSHEET = ROOT / "teaching" / "lab.ipynb"
_SOLUTION = re.compile(r"^( *)# Solution\n.*?^ *# End of the solution", re.M | re.S)


def text() -> str:
    content: dict[str, Any] = json.loads(SOLUTIONS.read_bytes())
    cells = [c for c in content["cells"] if "answer" not in c["metadata"].get("tags", ())]
    for cell in cells:
        source = "".join(cell["source"])
        if cell["cell_type"] == "code":
            source = _SOLUTION.sub(r"\1raise NotImplementedError  # write your code here", source)
            cell |= {"outputs": [], "execution_count": None}
        else:
            source = re.sub(r"\]\((\d\d_)", r"](../notebooks/\1", source)
            source = source.replace(", with its solutions", "")
            source = source.replace("\n\nEach answer is folded in the cell below its question.", "")
        cell["source"] = source.splitlines(keepends=True)
    del content["metadata"]["pacgibbs"]
    return json.dumps(content | {"cells": cells}, indent=1, ensure_ascii=False) + "\n"


def write() -> None:
    write_atomically(WORKSHEET, text())
