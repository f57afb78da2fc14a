import gzip
import hashlib
import socket
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest

from pacgibbs import data
from pacgibbs.data import Data, download, formats, load, sources
from pacgibbs.data.formats import PARTS, DataError, file_name


def idx(array):
    sizes = b"".join(size.to_bytes(4, "big") for size in array.shape)
    return bytes([0, 0, 8, array.ndim]) + sizes + array.tobytes()


@pytest.fixture
def sets(monkeypatch, tmp_path):
    """Two miniature data sets that stand in for the real ones, with no other source in reach."""
    rng, made = np.random.default_rng(0), {}
    for name in data.DATASETS:
        made[name] = {
            p: rng.integers(10, size=(20, 28, 28) if "images" in p else 20, dtype=np.uint8)
            for p in PARTS
        }
        digests = {
            part: hashlib.sha256(idx(array)).hexdigest() for part, array in made[name].items()
        }
        monkeypatch.setitem(formats.CHECKSUMS, name, digests)
    (tmp_path / "data").mkdir()
    monkeypatch.setenv("PACGIBBS_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("PACGIBBS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(sources, "DEBIAN", tmp_path / "debian" / "fashion-mnist")
    monkeypatch.setattr(download, "mirrors", lambda name: [])
    return made


def write(parts, folder, rename=str, pack=bytes):
    for part, array in parts.items():
        path = folder / rename(file_name(part))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pack(idx(array)))


def same(found, parts):
    return found.keys() == parts.keys() and all(np.array_equal(found[p], parts[p]) for p in parts)


@pytest.mark.parametrize(
    ("folders", "rename", "pack"),
    [
        (("mnist", "fashion-mnist"), "{}.gz".format, gzip.compress),
        (("MNIST/raw", "FashionMNIST/raw"), str, bytes),
        (("Mnist", "Fashion_MNIST"), lambda name: name.replace("-idx", ".idx"), bytes),
        (("mnist", "mnist/fashion"), lambda name: f"{name}.gz".upper(), gzip.compress),
        (("a", "b"), "{}.gz".format, bytes),  # a browser unpacked them
        (("", "fashion"), lambda name: f"{name}/{name}", bytes),
    ],
)
def test_the_layouts_that_people_have(sets, tmp_path, folders, rename, pack):
    for name, folder in zip(sets, folders, strict=True):
        write(sets[name], tmp_path / "data" / folder, rename, pack)
    assert all(same(sources.full_set(name), sets[name]) for name in sets)


@pytest.mark.parametrize("name_the_file", [False, True])
def test_a_keras_archive(sets, tmp_path, monkeypatch, name_the_file):
    path = tmp_path / "data" / "MNIST.npz"
    np.savez(path, **{formats.KERAS_NAMES[part]: array for part, array in sets["mnist"].items()})
    monkeypatch.setenv("PACGIBBS_DATA", str(path if name_the_file else path.parent))
    assert same(sources.full_set("mnist"), sets["mnist"])
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(DataError, match=r"MNIST\.npz is truncated"):
        sources.full_set("mnist")


def test_debians_copy_is_found_and_the_other_data_set_never_stands_in(sets, tmp_path):
    write(sets["mnist"], tmp_path / "data")
    with pytest.raises(DataError, match=r"(?s)fashion-mnist is not in.*train-images.*make data"):
        sources.full_set("fashion-mnist")
    write(sets["fashion-mnist"], sources.DEBIAN, "{}.gz".format, gzip.compress)
    assert same(sources.full_set("fashion-mnist"), sets["fashion-mnist"])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content, sets: None, "is missing"),
        (lambda content, sets: content[:-9], "is truncated"),
        (lambda content, sets: gzip.compress(content)[:-30], "is truncated"),
        (lambda content, sets: b"", "is not an IDX file"),
        (lambda content, sets: b"<html>403 Forbidden</html>", "is not an IDX file"),
        (lambda content, sets: content[:-1] + b"\xff", "has the wrong checksum"),
        (
            lambda content, sets: idx(sets["fashion-mnist"]["t10k-images"]),
            "is swapped: it holds fashion-mnist's",
        ),
        (
            lambda content, sets: idx(sets["mnist"]["train-images"]),
            "is swapped: it holds mnist's train-images",
        ),
    ],
)
def test_a_bad_file_is_named_with_its_remedy(sets, tmp_path, damage, message):
    for folder in ("data/mnist", "cache/data/mnist"):  # a good copy elsewhere must not hide it
        write(sets["mnist"], tmp_path / folder)
    path = tmp_path / "data/mnist/t10k-images-idx3-ubyte"
    content = damage(path.read_bytes(), sets)
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(DataError, match=f"(?s)t10k-images-idx3-ubyte {message}.*Put good copies"):
        sources.full_set("mnist")


def test_a_mistyped_folder_is_an_error(sets, monkeypatch):
    monkeypatch.setenv("PACGIBBS_DATA", "no/such/folder")
    with pytest.raises(DataError, match="no/such/folder, which does not exist"):
        sources.full_set("mnist")


@pytest.fixture
def server(tmp_path):
    with HTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as http:
        threading.Thread(
            target=http.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True
        ).start()
        yield f"http://127.0.0.1:{http.server_port}"
        http.shutdown()


def test_a_download_passes_over_bad_mirrors_and_is_cached(sets, tmp_path, server, monkeypatch):
    for folder, name in (("good", "mnist"), ("wrong", "fashion-mnist")):
        write(sets[name], tmp_path / folder, "{}.gz".format, gzip.compress)
    monkeypatch.setattr(
        download, "mirrors", lambda _: [f"{server}/{f}/" for f in ("absent", "wrong", "good")]
    )
    assert same(sources.full_set("mnist"), sets["mnist"])
    monkeypatch.setattr(download, "mirrors", lambda _: [])
    assert same(sources.full_set("mnist"), sets["mnist"])


def test_a_silent_mirror_times_out_and_leaves_nothing(sets, tmp_path, monkeypatch):
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(
            download, "mirrors", lambda _: [f"http://127.0.0.1:{silent.getsockname()[1]}/"]
        )
        with pytest.raises(DataError, match="timed out"):
            sources.full_set("mnist")
    assert not any((tmp_path / "cache/data").iterdir()) and socket.getdefaulttimeout() is None


@pytest.mark.parametrize(
    ("name", "mean", "deviation"), [("mnist", 0.1307, 0.3081), ("fashion-mnist", 0.2860, 0.3530)]
)
def test_the_embedded_samples_are_real_and_standardised(name, mean, deviation):
    train, test = load(Data(name))
    assert train.images.shape == (12000, 28, 28) and test.images.shape == (2000, 28, 28)
    assert train.images.mean(dtype=float) == pytest.approx(0, abs=1e-6)
    assert train.images.std(dtype=float) == pytest.approx(1, abs=1e-6)
    # Black maps to the full set's well-known -mean/deviation, by the same rule in both splits.
    assert train.images.min() == test.images.min() == pytest.approx(-mean / deviation, abs=0.01)
    assert np.bincount(train.labels).min() > 1000


def test_a_swapped_embedded_sample_is_refused(monkeypatch, tmp_path):
    (tmp_path / "mnist.npz").write_bytes((data.SAMPLES / "fashion-mnist.npz").read_bytes())
    monkeypatch.setattr(data, "SAMPLES", tmp_path)
    with pytest.raises(DataError, match="wrong checksum"):
        load(Data("mnist"))


def test_data_files_that_cannot_be_used_are_named(tmp_path, monkeypatch):
    def offline(*_):
        raise DataError("offline")

    (tmp_path / "mnist_train.csv").write_text("label,1x1\n")
    monkeypatch.setenv("PACGIBBS_DATA", str(tmp_path))
    monkeypatch.setenv("PACGIBBS_CACHE", str(tmp_path / ".cache"))
    monkeypatch.setattr(sources, "download", offline)
    with pytest.warns(UserWarning, match=r"mnist_train\.csv"), pytest.raises(DataError):
        sources.full_set("mnist")
