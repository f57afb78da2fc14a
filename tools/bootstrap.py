"""Creates or updates .venv from the files in locks/. Uses the standard library only."""

import fcntl
import hashlib
import platform
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"


def main(extra: str) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036 (this runs before anything is installed)
        sys.exit("pacgibbs needs Python 3.11 or later. Name one with `make PYTHON=python3.12`.")
    if sys.version_info >= (3, 15):
        sys.exit("The pinned torch has no wheel for this Python. Try `make PYTHON=python3.13`.")
    if (sys.platform, platform.machine()) == ("darwin", "x86_64"):
        sys.exit("torch has no wheels for Intel Macs. Use conda with environment.yml, or Colab.")
    with (ROOT / ".venv.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # a second make waits here for the first
        for name in dict.fromkeys(("pinned", extra)):
            # The path is part of the stamp because a moved environment no longer works.
            sources = ROOT / "pyproject.toml", ROOT / "locks" / f"{name}.txt"
            wanted = hashlib.sha256(
                b"".join(map(Path.read_bytes, sources)) + bytes(ROOT)
            ).hexdigest()
            stamp = VENV / f"installed-{name}"
            if not (stamp.exists() and stamp.read_text() == wanted):
                print(f"Installing locks/{name}.txt into .venv.", flush=True)
                install(sources[1].read_text().splitlines(), is_first=name == "pinned")
                stamp.write_text(wanted)


def install(packages: list[str], is_first: bool) -> None:
    """A lock needs no resolving, so two pips share the work. Python compiles what it imports."""
    if is_first:
        run([sys.executable, "-m", "venv", VENV])
    python = VENV / "bin/python"
    pip = [python, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    for_gpus = [each for each in packages if each.startswith(("nvidia", "cuda", "triton"))]
    others = [each for each in packages if each not in for_gpus]
    run(*([*pip, *share] for share in (for_gpus, others) if share))
    if is_first:
        compiling = [python, "-c", "import pandas, torch"]
        run([*pip, "--no-build-isolation", "--editable", ROOT], compiling)


def run(*commands: list[str | Path]) -> None:
    """Side by side."""
    started = [subprocess.Popen(command) for command in commands]
    failures = [each.wait() for each in started]
    if any(failures):
        sys.exit("Setting up .venv failed: see above. Running make again retries.")


if __name__ == "__main__":
    main(sys.argv[1])
