"""The toy and landmine data sets."""

import os
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pooch
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.io import savemat

from gmgig_ppl import datasets
from gmgig_ppl.datasets import load_landmine, make_toy

PAPER_FIELDS = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 16, 17, 18, 19, 20, 21, 22, 23, 24]
REAL_FILE = Path(os.environ.get("GMGIG_DATA", ""), "LandmineData.mat")


@pytest.fixture
def landmine_file(tmp_path):
    """Write 29 fields: number n has n rows of the value n, and a mine in its first row."""
    cell_arrays = np.empty((2, 1, 29), dtype=object)
    for field in range(1, 30):
        cell_arrays[0, 0, field - 1] = np.full((field, 9), float(field))
        cell_arrays[1, 0, field - 1] = np.eye(field, 1, dtype=np.uint8)
    file = tmp_path / "LandmineData.mat"
    savemat(file, {"feature": cell_arrays[0], "label": cell_arrays[1]})
    return file


@pytest.fixture
def download_cache(landmine_file, tmp_path, monkeypatch):
    """Serve `landmine_file` on the loopback interface, and yield an empty cache directory."""
    handler = partial(SimpleHTTPRequestHandler, directory=landmine_file.parent)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}/{landmine_file.name}"
        monkeypatch.setattr(datasets, "_LANDMINE_URL", url)
        monkeypatch.setattr(pooch, "os_cache", lambda _: tmp_path / "cache")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("GMGIG_DATA", raising=False)
        yield tmp_path / "cache"
        server.shutdown()


def test_least_squares_recovers_toy_parameters():
    toy = make_toy()
    assert toy.X.shape == (1000, 3, 2)
    assert_allclose([toy.X.min(), toy.X.max()], [-5, 5], atol=0.02)
    true_parameters = np.array([[2, 3, 1], [-2, -3, 2], [0, 0, 1]])
    assert_array_equal(np.c_[toy.coef, toy.intercept], true_parameters)
    for task, expected in enumerate(true_parameters):
        fitted, (squared_error,), *_ = np.linalg.lstsq(
            np.c_[toy.X[:, task], np.ones(1000)], toy.Y[:, task]
        )
        assert_allclose(fitted, expected, atol=0.04)
        assert squared_error / 1000 == pytest.approx(0.1, rel=0.15)


def test_make_toy_is_determined_by_seed():
    assert_array_equal(make_toy(1).Y, make_toy(1).Y)
    assert not np.allclose(make_toy(1).Y, make_toy(2).Y)


@pytest.mark.parametrize(("name", "value"), [("num_rows", 0), ("noise_variance", -1.0)])
def test_make_toy_error_names_invalid_argument(name, value):
    with pytest.raises(ValueError, match=name):
        make_toy(**{name: value})


@pytest.mark.parametrize(("all_fields", "fields"), [(False, PAPER_FIELDS), (True, range(1, 30))])
def test_load_landmine_labels_rows_with_their_field(landmine_file, all_fields, fields):
    X, y, task = load_landmine(landmine_file, all_fields=all_fields)
    assert_array_equal(task, np.repeat(fields, fields))
    assert_array_equal(X, np.tile(task[:, None], 9))
    assert_array_equal(y, np.diff(task, prepend=0) > 0)


def test_path_takes_precedence_over_environment_variable(
    landmine_file, download_cache, monkeypatch
):
    monkeypatch.setenv("GMGIG_DATA", str(landmine_file.parent / "absent"))
    assert load_landmine(landmine_file.parent).y.sum() == 19
    with pytest.raises(FileNotFoundError, match="^GMGIG_DATA refers to .*absent"):
        load_landmine()


def test_environment_variable_takes_precedence_over_download(
    landmine_file, download_cache, monkeypatch
):
    monkeypatch.setenv("GMGIG_DATA", str(landmine_file.parent))
    assert load_landmine().y.sum() == 19
    assert not download_cache.exists()


def test_load_landmine_rejects_other_matlab_file(tmp_path):
    savemat(tmp_path / "other.mat", {"X": np.eye(2)})
    with pytest.raises(ValueError, match="not the landmine data"):
        load_landmine(tmp_path / "other.mat")


def test_download_is_cached(landmine_file, download_cache, monkeypatch):
    monkeypatch.setattr(datasets, "_LANDMINE_HASH", pooch.file_hash(landmine_file))
    expected = load_landmine(landmine_file).X
    assert_array_equal(load_landmine().X, expected)
    landmine_file.unlink()
    assert_array_equal(load_landmine().X, expected)


def test_download_with_wrong_hash_is_discarded(download_cache):
    with pytest.raises(ValueError, match="does not match the known hash"):
        load_landmine()
    assert not list(download_cache.iterdir())


@pytest.mark.skipif(not REAL_FILE.is_file(), reason="GMGIG_DATA holds no LandmineData.mat")
def test_real_landmine_file_has_expected_hash_and_size():
    assert f"sha256:{pooch.file_hash(REAL_FILE)}" == datasets._LANDMINE_HASH
    X, y, task = load_landmine(REAL_FILE, all_fields=True)
    assert (X.shape, y.sum(), task.max()) == ((14820, 9), 904, 29)
