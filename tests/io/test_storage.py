"""Saving and loading in the current format version."""

import io
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_array_equal

from gmgig_ppl import GMGIG, MGIG, fit, load, plots
from gmgig_ppl.io.archive import decode_document, read_archive
from tests import sample_data
from tests.sample_data import fit_default

X, Y = sample_data.make_wide_data()


def collect_outputs(posterior, X):
    """Return outputs as JSON values, for an exact comparison across processes."""
    lower, upper = posterior.predict_interval(X)
    arrays = {
        "mean": posterior.predict(X),
        "lower": lower,
        "upper": upper,
        "elbo": posterior.elbo,
        "coef": posterior.coef,
        "correlation": posterior.task_correlation,
        "W": posterior.draws(4)["W"],
    }
    return {name: np.asarray(value).tolist() for name, value in arrays.items()} | {
        "labels": [posterior.tasks, posterior.features],
        "fit": [posterior.method, posterior.converged, posterior.diagnostics.message],
        "text": repr(posterior),
    }


def build_archive(**arrays):
    file = io.BytesIO()
    np.savez(file, **arrays)
    return file.getvalue()


def replace_in_header(content, old_text, new_text):
    arrays = dict(np.load(io.BytesIO(content)))
    header = arrays["header"].tobytes()
    assert old_text.encode() in header
    header = header.replace(old_text.encode(), new_text.encode())
    return build_archive(**arrays | {"header": np.frombuffer(header, np.uint8)})


def flip_bit_of_first_array(content):
    entry = zipfile.ZipFile(io.BytesIO(content)).read("array_0.npy")
    return content.replace(entry, entry[:-1] + bytes([entry[-1] ^ 1]), 1)


@pytest.mark.parametrize("method", ["em", pytest.param("gibbs", marks=pytest.mark.slow)])
def test_new_process_gives_identical_outputs(method, tmp_path):
    frames = sample_data.make_wide_frames()
    posterior = fit_default(*frames, **({} if method == "em" else sample_data.GIBBS_OPTIONS))
    posterior.save(tmp_path / "fit.npz")
    script = (
        "import json, sys; from tests.io.test_storage import collect_outputs, load, sample_data;"
        "print(json.dumps(collect_outputs(load(sys.argv[1]), sample_data.make_wide_frames()[0])))"
    )
    command = [sys.executable, "-c", script, tmp_path / "fit.npz"]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[2])
    assert json.loads(printed) == collect_outputs(posterior, frames[0])
    sample_stats = load(tmp_path / "fit.npz").diagnostics.sample_stats
    np.testing.assert_equal(sample_stats, posterior.diagnostics.sample_stats)


@pytest.mark.parametrize(
    "model",
    [
        GMGIG.paper(rank=1),
        GMGIG(rank=0, task_cov=MGIG(np.eye(3), np.eye(3), 2.0), common=[0]),
        GMGIG(rank=0, task_cov=dist.InverseWishart(5.0, np.eye(3))),
    ],
    ids=["paper", "mgig", "inverse_wishart"],
)
def test_loaded_priors_give_identical_update(model, tmp_path):
    posterior = fit(model, X, Y, progress=False)
    posterior.save(tmp_path / "fit.npz", statistics=True)
    loaded = load(tmp_path / "fit.npz")
    assert repr(loaded) == repr(posterior)
    assert_array_equal(loaded.predict_interval(X), posterior.predict_interval(X))
    assert_array_equal(loaded.update(X, Y).coef, posterior.update(X, Y).coef)


@pytest.mark.slow
def test_custom_likelihood_must_be_passed_to_load(tmp_path):
    def build_laplace(eta, scale):
        return dist.Laplace(eta, scale)

    posterior = fit(GMGIG(rank=0, likelihood=build_laplace), X, Y, num_steps=1000, progress=False)
    posterior.save(tmp_path / "fit.npz")
    with pytest.raises(ValueError, match=r"load\(path, likelihood=\.\.\.\)"):
        load(tmp_path / "fit.npz")
    loaded = load(tmp_path / "fit.npz", likelihood=build_laplace)
    assert_array_equal(loaded.log_density(X, Y), posterior.log_density(X, Y))


def test_option_missing_from_file_takes_its_default(tmp_path):
    path = tmp_path / "fit.npz"
    posterior = sample_data.get_wide_posterior()
    posterior.save(path)
    path.write_bytes(replace_in_header(path.read_bytes(), '"kappa1": 1.0, ', ""))
    assert collect_outputs(load(path), X) == collect_outputs(posterior, X)


def test_labels_that_resemble_tags_round_trip(tmp_path):
    frame = sample_data.make_long_frame().rename(columns={"age": "$array", "group": "$tuple"})
    frame["$items"] = np.array(["$date", "type"])[np.arange(len(frame)) % 2]
    posterior = fit_default("y ~ `$array` + `$items`", data=frame, task="$tuple")
    posterior.save(tmp_path / "fit.npz")
    assert collect_outputs(load(tmp_path / "fit.npz"), frame) == collect_outputs(posterior, frame)


def test_rows_are_saved_only_on_request(tmp_path):
    X, y, _ = sample_data.make_long_data()
    posterior = sample_data.get_long_posterior().add_task("new", X[:1] + 1, y[:1] + 1)
    path = tmp_path / "fit.npz"
    for rows in (False, True):
        posterior.save(path, rows=rows)
        for value in (X[5, 0], y[5], X[0, 1] + 1, y[0] + 1):
            assert (value.tobytes() in path.read_bytes()) == rows
        assert_array_equal(load(path).predict(X, "new"), posterior.predict(X, "new"))


def test_loaded_posterior_requires_rows_only_for_methods_that_use_them(tmp_path):
    posterior = sample_data.get_wide_posterior()
    posterior.save(tmp_path / "fit.npz", statistics=True)
    loaded = load(tmp_path / "fit.npz")
    sample_data.assert_same_fit(loaded.update(X, Y), posterior.update(X, Y), tolerance=0.05)
    with pytest.raises(ValueError, match="needs the training rows.*data="):
        loaded.sharing()
    pd.testing.assert_frame_equal(loaded.sharing((X, Y)), posterior.sharing())


@pytest.mark.versions
def test_statistics_are_saved_only_on_request(tmp_path):
    X, y, task = sample_data.make_long_data()
    task[0] = "z"  # The mean of this task is its only row.
    posterior = fit_default(X, y, task=task).add_task("new", X[:1] + 1, y[:1] + 1)
    path = tmp_path / "fit.npz"
    posterior.save(path)
    assert all(name == "header" or name.startswith("array_") for name in np.load(path))
    for value in (y[0], y[0] + 1, posterior.result.dataset.statistics.marginals.mean[0, -1]):
        assert value.tobytes() not in path.read_bytes()
    loaded = load(path)
    with pytest.raises(ValueError, match="update needs.*statistics=True or rows=True"):
        loaded.update(X, y, task=task)
    with pytest.raises(ValueError, match="statistics=True needs"):
        loaded.save(path, statistics=True)

    posterior.save(path, statistics=True)
    assert y[0].tobytes() in path.read_bytes()
    assert y[5].tobytes() not in path.read_bytes()
    expected = posterior.update(X, y, task=task)
    sample_data.assert_same_fit(load(path).update(X, y, task=task), expected)


def test_default_file_supports_standardized_plot_and_validates_data(tmp_path):
    posterior = sample_data.get_wide_posterior()
    posterior.save(tmp_path / "fit.npz")
    loaded = load(tmp_path / "fit.npz")
    limits = [
        plots.coefficients(candidate, standardized=True, ax=Figure().subplots()).get_xlim()
        for candidate in (loaded, posterior)
    ]
    assert_array_equal(*limits)
    with pytest.raises(ValueError, match="data= must be the training data"):
        loaded.sharing((X, Y + 1))


def test_posterior_precision_determines_features_of_single_row_task(tmp_path):
    """The documentation of the file format states this disclosure."""
    X, y, task = sample_data.make_long_data()
    task[0] = "z"
    fit_default(X, y, task=task).save(tmp_path / "fit.npz")
    _, header, arrays = read_archive(tmp_path / "fit.npz")
    approximation = decode_document(header, arrays)["approximation"]
    block = approximation["likelihood_precision"]["blocks"][-1]
    recovered = block[-1, :-1] / block[-1, -1] + approximation["feature_mean"]
    np.testing.assert_allclose(recovered, X[0])


def test_failed_save_keeps_existing_file(tmp_path, monkeypatch):
    def write_partially(file, **arrays):
        file.write(b"partial")
        raise OSError("The disk is full.")

    path = tmp_path / "fit"
    path.write_text("old")
    monkeypatch.setattr(np, "savez", write_partially)
    with pytest.raises(OSError, match="disk is full"):
        sample_data.get_wide_posterior().save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
    with pytest.raises(FileNotFoundError, match="directory"):
        sample_data.get_wide_posterior().save(tmp_path / "missing" / "fit")


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda content: b"", "not a saved posterior"),
        (lambda content: content[: len(content) // 2], "truncated"),
        (flip_bit_of_first_array, "damaged"),
        (lambda content: b"x,y\n1,2\n", "not a saved posterior"),
        (lambda content: build_archive(x=np.ones(3)), "not a saved posterior"),
        (lambda content: build_archive(header=np.array([{}])), "not a saved posterior"),
        (lambda content: replace_in_header(content, '"version": 2', '"version": 3'), "Upgrade"),
        (lambda content: replace_in_header(content, '"version": 2', '"version": 1'), "damaged"),
        (lambda content: replace_in_header(content, '"inverse_wishart"', '"Popen"'), "damaged"),
        (lambda content: replace_in_header(content, '"array_0"', '"absent"'), "damaged"),
        (lambda content: replace_in_header(content, '"task_weights"', '"other"'), "damaged"),
    ],
)
def test_load_rejects_corrupt_file(corrupt, message, tmp_path):
    path = tmp_path / "fit.npz"
    sample_data.get_wide_posterior().save(path)
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(ValueError, match=f"fit.npz.*{message}"):
        load(path)


def test_flipped_bit_is_rejected_or_has_no_effect(tmp_path):
    posterior = sample_data.get_wide_posterior()
    path = tmp_path / "fit.npz"
    posterior.save(path)
    content = path.read_bytes()
    rejected_count = 0
    for index in np.random.default_rng(0).integers(len(content), size=150):
        path.write_bytes(content[:index] + bytes([content[index] ^ 4]) + content[index + 1 :])
        try:
            loaded = load(path)
        except ValueError:
            rejected_count += 1
        else:  # the byte is in a part of the archive that holds no data
            assert_array_equal(loaded.predict_interval(X), posterior.predict_interval(X))
    assert rejected_count > 75


def test_edited_formula_is_not_evaluated(tmp_path):
    frame = sample_data.make_long_frame()
    path = tmp_path / "fit.npz"
    fit_default("y ~ np.exp(age) + dose + size + rate", data=frame, task="group").save(path)
    code = f"age.to_csv('{tmp_path}/x')"
    path.write_bytes(replace_in_header(path.read_bytes(), "np.exp(age)", code))
    with pytest.raises(ValueError, match="arithmetic"):
        load(path).predict(frame)
    assert list(tmp_path.iterdir()) == [path]
