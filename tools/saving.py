"""Part of `make lab`. JupyterLab notes its kernel's version in a notebook, and saves by itself."""

from typing import Any


def without_versions(model: dict[str, Any], **_: Any) -> None:
    """So that git lists a notebook only if its reader has changed it."""
    if model["type"] == "notebook":
        metadata = model["content"]["metadata"]
        if metadata.get("kernelspec", {}).get("name") == "python3":
            metadata["language_info"] = {"name": "python"}
            metadata["kernelspec"]["display_name"] = "Python 3"
