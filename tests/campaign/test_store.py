import itertools
import json
import shutil
import subprocess
import zipfile
from dataclasses import dataclass, replace

import numpy as np
import pytest

from pacgibbs.campaign.store import DamagedRecordWarning, Record, Store
from pacgibbs.data import Data
from pacgibbs.experiments.runs import ZOO_SHARES, ChainRun, zoo
from pacgibbs.support.files import NewerFormatError, read_arrays, write_arrays
from tools.notebooks import ROOT

RUN = ChainRun(data=Data("mnist", "full"), seed=0, epochs=10, alpha=60000)
RECORD = Record({"diverged": False, "test_error": 0.25}, {"seconds": 1})


def test_keys_are_stable():
    assert RUN.key == "cdde643810c281f0a5aa"
    assert replace(RUN, alpha=60000.00000000002, seed=np.int64(0), prior_ratio=0).key == RUN.key


def test_every_setting_changes_the_key_but_a_new_optional_one_does_not():
    @dataclass(frozen=True, kw_only=True)
    class Later(ChainRun):
        novelty: int | None = None

    assert Later(data=RUN.data, seed=0, epochs=10, alpha=60000).key == RUN.key
    changes = {
        "data": Data("mnist"),
        "protocol": "described",
        "seed": 1,
        "epochs": 9,
        "alpha": 60001,
        "measure": "gap",
        "role": "prior",
        "prior_ratio": 0.5,
        "beta": 0.0,
    }
    assert len(
        {replace(RUN, **{name: value}).key for name, value in changes.items()} - {RUN.key}
    ) == len(changes)


@pytest.mark.parametrize(
    "change",
    [
        {"alpha": 0},
        {"measure": "norm"},
        {"beta": 2},
        {"variant": "D"},
        {"protocol": "x"},
        {"prior_ratio": 1},
    ],
)
def test_a_senseless_run_is_refused(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        replace(RUN, **change)


def test_a_zoo_grows_without_changing_and_keeps_the_papers_proportions():
    def counts(size):
        ratios = [run.validation_ratio for run in zoo(RUN.data, "released", size, 8000)]
        return [ratios.count(ratio) for ratio in ZOO_SHARES]

    assert counts(13) == [1] * 13
    assert counts(5000) == [1000] * 4 + [120] + [110] * 8
    assert np.abs(np.array(counts(100)) - np.array(counts(5000)) / 50).max() <= 1
    assert zoo(RUN.data, "released", 300, 8000)[:100] == zoo(RUN.data, "released", 100, 8000)


def test_a_record_round_trips_also_after_a_union_merge(store):
    assert store.read(RUN) is None
    store.write(RUN, RECORD)
    assert store.read(RUN) == RECORD
    first = store.path(RUN).read_text()
    store.write(RUN, Record({}, {}))
    store.path(RUN).write_text(first + store.path(RUN).read_text())
    assert store.read(RUN) == RECORD


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b[:50],
        lambda b: b"",
        lambda b: b"[]",
        lambda b: b"\xff\xfe\x00" + b,
        lambda b: b.replace(b"0.25", b"0.15"),
    ],
)
def test_a_damaged_record_is_named_and_counts_as_missing(store, damage):
    store.write(RUN, RECORD)
    store.path(RUN).write_bytes(damage(store.path(RUN).read_bytes()))
    with pytest.warns(DamagedRecordWarning, match=RUN.key):
        assert store.read(RUN) is None


def test_a_record_under_another_runs_name_is_damaged(store):
    other = replace(RUN, seed=1)
    store.write(RUN, RECORD)
    store.path(RUN).rename(store.path(other))
    with pytest.warns(DamagedRecordWarning, match="another run"):
        assert store.read(other) is None


def test_a_newer_format_is_refused_and_not_taken_for_damage(store):
    store.write(RUN, RECORD)
    store.path(RUN).write_text(json.dumps({"format": 2}))
    with pytest.raises(NewerFormatError, match="Upgrade"):
        store.read(RUN)


def test_a_failed_write_leaves_the_old_record_and_no_litter(store, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    store.write(RUN, RECORD)
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        store.write(RUN, Record({}, {}))
    assert store.read(RUN) == RECORD and list(store.path(RUN).parent.iterdir()) == [store.path(RUN)]


def test_saved_weights_round_trip_and_pickles_are_not_loaded(store):
    store.write_weights(RUN, {"weights": np.arange(3.0)})
    assert store.read_weights(RUN)["weights"].tolist() == [0, 1, 2]
    np.savez(store.weights_path(RUN), format=1, weights=np.array([{"a": 1}]))
    with pytest.warns(DamagedRecordWarning, match="allow_pickle"):
        assert store.read_weights(RUN) is None


def test_no_damaged_byte_gives_other_arrays_or_another_error(tmp_path):
    write_arrays(path := tmp_path / "arrays.npz", {"weights": np.arange(3000.0)}, 1)
    whole, refused = path.read_bytes(), 0
    for place, byte in itertools.product([*range(200), *range(-400, 0)], b"\x00\x01\x0e,"):
        (damaged := bytearray(whole))[place] = byte
        path.write_bytes(damaged)
        try:
            found = read_arrays(path, 1)
        except ValueError:
            refused += 1
        else:
            assert np.array_equal(found["weights"], np.arange(3000.0))
    assert refused > 1000


def test_weights_whose_header_is_padded_with_zeros_are_damaged(store):
    store.write_weights(RUN, {"weights": np.arange(3.0)})
    with zipfile.ZipFile(store.weights_path(RUN)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(store.weights_path(RUN), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content.replace(b"  ", b"\0\0"))
    with pytest.warns(DamagedRecordWarning, match=RUN.key):
        assert store.read_weights(RUN) is None


def test_publishing_only_adds_finished_runs(store):
    other = replace(RUN, seed=1)
    store.write(RUN, RECORD)
    assert store.published() is None and store.publish([RUN, other]) == 1
    store.write(other, RECORD)
    assert store.published() == {RUN.key}
    assert store.publish([other]) == 1 and store.published() == {RUN.key, other.key}


def test_two_branches_that_publish_merge_whole_and_no_other_run_reaches_git(tmp_path):
    def git(*arguments):
        identity = "-c", "user.name=test", "-c", "user.email=test@localhost"
        command = ["git", *identity, "-c", "commit.gpgsign=false", *arguments]
        return subprocess.run(
            command, cwd=tmp_path, check=True, capture_output=True, text=True
        ).stdout

    def publish(*seeds):
        for seed in (*seeds, 99):
            store.write(replace(RUN, seed=seed), RECORD)
        store.publish(replace(RUN, seed=seed) for seed in seeds)
        git("add", ".")
        git("commit", "-m", "Runs")

    store = Store(tmp_path / "paper_figures" / "records")
    for name in (".gitattributes", ".gitignore"):
        shutil.copy(ROOT / name, tmp_path)
    git("init", "-b", "main")
    publish(0)
    git("switch", "-c", "other")
    publish(1, 2, 5)
    git("switch", "main")
    publish(3, 4, 5)
    git("merge", "other")
    assert all(store.read(replace(RUN, seed=seed)) == RECORD for seed in range(6))
    assert len(store.published()) == 6 and not store.damaged()
    assert git("ls-files", "paper_figures").split() == ["paper_figures/records/chain.jsonl"]


@pytest.mark.parametrize("step", ["os.fsync", "pathlib.Path.replace", "pathlib.Path.unlink"])
def test_publishing_that_is_stopped_at_any_step_loses_nothing(store, monkeypatch, step):
    runs = [replace(RUN, seed=seed) for seed in range(3)]
    for run in runs:
        store.write(run, RECORD)
    store.publish(runs[:1])

    def stopped(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(step, stopped)
        store.publish(runs)
    assert all(store.read(run) == RECORD for run in runs)
    store.publish(runs)
    assert len(store.published()) == 3 and not any(store.path(run).exists() for run in runs)


@pytest.mark.parametrize(
    ("old", "new"), [(b'"key": "', b'"key": "0'), (b'"seed": 0', b'"seed": 7'), (b'{"key"', b"<<<")]
)
def test_a_damaged_line_of_a_pack_is_found(store, old, new):
    store.replace({RUN: RECORD, replace(RUN, seed=1): RECORD})
    path = store.pack_path(RUN.kind)
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    assert len(store.damaged()) == 1


def test_the_store_of_an_earlier_release_is_read_and_packed(store):
    published, own = RUN, replace(RUN, seed=1)
    for run in (published, own):
        store.write(run, RECORD)
    (store.folder / "manifest.txt").write_text(f"# pacgibbs manifest, format 1\n{published.key}\n")
    assert store.published() == {published.key} and store.read(own) == RECORD
    assert store.publish([published]) == 0 and store.read(published) == RECORD
