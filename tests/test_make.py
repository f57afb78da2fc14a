"""The make targets as a user meets them: interrupted, run twice at once, and installed."""

import os
import shutil
import signal
import subprocess
import sys
import time
import zipfile

import psutil
import pytest

from tools.notebooks import ROOT

pytestmark = pytest.mark.slow


def make(target, records, *more):
    command = ["make", target, "PROFILE=smoke", "DEVICE=cpu", f"RECORDS={records}", *more]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, cwd=ROOT, start_new_session=True, **pipes)


def finish(process):
    output = process.communicate(timeout=600)[0]
    assert process.returncode == 0, output
    return output


def records(folder):
    return {path.name: path.read_text() for path in folder.glob("*/*.json")}


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    finish(make("figure-3", folder))
    return folder


@pytest.mark.parametrize("way", ["Ctrl-C", "kill all", "kill the parent only"])
def test_stopping_loses_only_the_runs_in_flight(undisturbed, tmp_path, way):
    process = make("figure-3", tmp_path)
    wait_until(lambda: len(records(tmp_path)) >= 10)
    family = psutil.Process(process.pid).children(recursive=True)
    if way == "kill the parent only":
        next(each for each in family if "tools.figures" in each.cmdline()).kill()
    else:
        os.killpg(process.pid, signal.SIGINT if way == "Ctrl-C" else signal.SIGKILL)
    output = process.communicate(timeout=60)[0]  # returns only once no worker holds the pipe
    assert way != "Ctrl-C" or ("Finished runs are kept" in output and "Traceback" not in output)

    kept = records(tmp_path)
    left = len(records(undisturbed)) - len(kept)
    assert left > 0 and f"Computed {left} runs" in finish(make("figure-3", tmp_path))
    assert kept.items() <= records(tmp_path).items()
    assert (tmp_path / "figure_03.csv").read_text() == (undisturbed / "figure_03.csv").read_text()


def test_two_makes_at_once_corrupt_nothing(undisturbed, tmp_path):
    for process in [make("figure-3", tmp_path, "JOBS=1") for _ in range(2)]:
        assert "damaged" not in finish(process)
    assert records(tmp_path).keys() == records(undisturbed).keys()
    assert (tmp_path / "figure_03.csv").read_text() == (undisturbed / "figure_03.csv").read_text()
    assert not list(tmp_path.rglob("*.tmp"))


def test_with_no_time_to_compute_every_figure_is_drawn_as_missing(tmp_path):
    finish(make("figures", tmp_path, "BUDGET=0s"))
    assert len(list(tmp_path.glob("figure_*.png"))) == 12 and not records(tmp_path)
    assert "runs missing" in (tmp_path / "README.md").read_text()


def test_a_mistyped_variable_is_refused(tmp_path):
    process = make("figures", tmp_path, "PROFIL=paper")
    assert "unknown parameter PROFIL" in process.communicate()[0] and process.returncode


def test_the_wheel_carries_the_data_and_the_kernel(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "lib", source / "lib", ignore=shutil.ignore_patterns("*.egg-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = [
        "-m",
        "pip",
        "wheel",
        "--no-deps",
        "--no-build-isolation",
        "--quiet",
        "-w",
        tmp_path,
        source,
    ]
    subprocess.run([sys.executable, *build], check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    code = """
import pacgibbs
from pacgibbs.experiments import grids, tables
from pacgibbs.experiments.study import Study
study = Study("smoke", compute=True, device="cpu", jobs=1, records="records")
runs = grids.chains(study.scale, "released", (4,))
assert tables.corollary_4(study.table(runs), 0.05).bound.between(0.5, 1).all()
backend = study.store.read(runs[0]).provenance["backend"]
print(pacgibbs.__file__, backend, len(tables.published("figure_02")))
"""
    environment = os.environ | {
        "PYTHONPATH": str(tmp_path / "site"),
        "PACGIBBS_CACHE": str(tmp_path / "cache"),
    }
    output = subprocess.check_output(
        [sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True
    )
    assert output.split() == [str(tmp_path / "site/pacgibbs/__init__.py"), "kernel", "40"]
