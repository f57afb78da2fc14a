"""The make targets as a user meets them: interrupted, out of space, and run twice at once."""

import os
import random
import shutil
import signal
import subprocess
import time

import psutil
import pytest

from tests.conftest import finish, make, wait_until

pytestmark = pytest.mark.slow


def draw(folder, *more, **options):
    """The figure that is quickest to draw, with enough runs that a signal finds some left."""
    return make("figure-2", folder, "REPEATS=3", *more, **options)


def records(folder):
    return {path.name: path.read_text() for path in folder.glob("*/*.json")}


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    finish(draw(folder))
    return folder


@pytest.mark.parametrize("way", ["Ctrl-C", "kill all", "kill the parent only"])
def test_stopping_loses_only_the_runs_in_flight(undisturbed, tmp_path, way):
    process = draw(tmp_path)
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
    assert left > 0 and f"Computed {left} runs" in finish(draw(tmp_path))
    assert kept.items() <= records(tmp_path).items()
    assert (tmp_path / "figure_02.csv").read_text() == (undisturbed / "figure_02.csv").read_text()


def test_ten_kills_at_random_moments_lose_no_finished_run(undisturbed, tmp_path):
    rng, total, kept = random.Random(0), len(records(undisturbed)), {}
    # One kill while starting, eight while computing, and one while drawing.
    for reached in [0, *sorted(rng.sample(range(1, total - 20), 8)), total]:
        process = draw(tmp_path)
        wait_until(lambda reached=reached: len(records(tmp_path)) >= reached)
        time.sleep(rng.uniform(0, 0.1 if 0 < reached < total else 3))
        os.killpg(process.pid, signal.SIGKILL)
        assert "damaged" not in process.communicate(timeout=60)[0]
        assert kept.items() <= records(tmp_path).items()
        kept = records(tmp_path)
    assert "Computed 0 runs; 0 are left" in finish(draw(tmp_path))
    assert (tmp_path / "figure_02.csv").read_text() == (undisturbed / "figure_02.csv").read_text()


# Runs a command on a 100 kB disk that only it can see, and then copies out what it wrote.
SMALL_DISK = 'mount -t tmpfs -o size=100k none "$0" && { "$@"; cp -a "$0"/. "$0.copy"; }'


def test_a_full_disk_loses_no_finished_run(undisturbed, tmp_path):
    disk, copy = tmp_path / "disk", tmp_path / "disk.copy"
    disk.mkdir()
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", SMALL_DISK, disk]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("this system does not allow a private mount; test_store.py simulates one")
    output = draw(disk, prefix=prefix).communicate(timeout=300)[0]
    assert "No space left" in output and "Traceback" not in output
    kept = records(copy)
    left = len(records(undisturbed)) - len(kept)
    assert kept and not list(copy.rglob("*.tmp"))
    assert f"Computed {left} runs" in finish(draw(copy))
    assert kept.items() <= records(copy).items()
    assert (copy / "figure_02.csv").read_text() == (undisturbed / "figure_02.csv").read_text()


def test_two_makes_at_once_corrupt_nothing(undisturbed, tmp_path):
    for process in [draw(tmp_path, "JOBS=1") for _ in range(2)]:
        assert "damaged" not in finish(process)
    assert records(tmp_path).keys() == records(undisturbed).keys()
    assert (tmp_path / "figure_02.csv").read_text() == (undisturbed / "figure_02.csv").read_text()
    assert not list(tmp_path.rglob("*.tmp"))


def test_a_mistyped_variable_is_refused(tmp_path):
    process = make("figures", tmp_path, "PROFIL=paper")
    assert "unknown parameter PROFIL" in process.communicate()[0] and process.returncode
