"""The package as others get it: a wheel, a git address, and a bare notebook."""

import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

from tools.notebooks import ROOT, all_notebooks

pytestmark = pytest.mark.slow

PROGRAM = """
import sys
for name in ("IPython", "papermill", "nbformat", "jupyter_client", "distributed"):
    sys.modules[name] = None  # importing these now fails

import pacgibbs
from pacgibbs.experiments import grids, tables
from pacgibbs.experiments.study import Study

if __name__ == "__main__":
    study = Study("smoke", compute=True, device="cpu", jobs=1, records="records")
    runs = grids.chains(study.scale, "released", (4,))
    assert tables.corollary_4(study.table(runs), 0.05).bound.between(0.5, 1).all()
    assert len(tables.published("figure_02")) == 40
    train, _ = pacgibbs.data.load(study.scale.data[0])
    assert 0 <= pacgibbs.Neural.pretrained("mnist").predict(pacgibbs.PaperNetwork()) < 0.05
    assert pacgibbs.certify_holdout(pacgibbs.PaperNetwork(), (train.images, train.labels)).n == 200
    print(pacgibbs.__file__, study.store.read(runs[0]).provenance["backend"])
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree's package and records, as a git repository of their own."""
    folder = tmp_path_factory.mktemp("repository")
    skipped = shutil.ignore_patterns("*.egg-info", "__pycache__", ".weights")
    for name in ("lib", "paper_figures/records"):
        shutil.copytree(ROOT / name, folder / name, ignore=skipped)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    identity = [
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@localhost",
        "-c",
        "commit.gpgsign=false",
    ]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Snapshot"]):
        subprocess.run(["git", *command], cwd=folder, check=True)
    return folder


@pytest.fixture
def python(tmp_path):
    """Runs a new environment's Python. It borrows the dependencies, to stay offline."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    packages = next((tmp_path / "env").glob("lib/*/site-packages"))
    borrowed = tmp_path / "borrowed"
    borrowed.mkdir()
    for entry in (each for folder in site.getsitepackages() for each in Path(folder).glob("*")):
        if "pacgibbs" not in entry.name and not (borrowed / entry.name).exists():
            (borrowed / entry.name).symlink_to(entry)
    (packages / "borrowed.pth").write_text(str(borrowed))
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    # pip reads this option's 0 as "no isolation".
    environment |= {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}
    environment["PACGIBBS_CACHE"] = str(tmp_path / "cache")

    def run(*arguments, **more):
        command = [tmp_path / "env" / "bin" / "python", *arguments]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment | more, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done

    return run


def test_the_wheel_computes_a_gibbs_bound_with_its_kernel(repository, python, tmp_path):
    python("-m", "pip", "wheel", "--no-deps", repository)
    python("-m", "pip", "install", next(tmp_path.glob("*.whl")))
    path, backend = python("-c", PROGRAM).stdout.split()
    assert path.startswith(str(tmp_path / "env")) and backend == "kernel"


def test_a_git_install_works_with_no_compiler(repository, python, tmp_path):
    python("-m", "pip", "install", f"git+{repository.as_uri()}")
    done = python("-c", PROGRAM, CC="no-such-compiler")
    assert done.stdout.startswith(str(tmp_path / "env")) and done.stdout.split()[1] == "grouped"
    assert done.stderr.count("no C compiler") == 1


def test_a_lone_notebook_fetches_the_package_and_its_records(repository, python, tmp_path):
    (tmp_path / "pacgibbs").mkdir()  # as a clone of that name would be
    notebook = next(each for each in all_notebooks() if 2 in each.figures)
    cells = notebook.content["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    done = python("-c", code, PACGIBBS_REPOSITORY=repository.as_uri(), MPLBACKEND="Agg")
    assert "16 of 16 are within the allowance" in done.stdout
