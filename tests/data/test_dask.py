"""Dask collections, on a cluster of worker processes on the loopback interface."""

import os
import uuid

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pytest
from dask.distributed import Client, LocalCluster

from gmgig_ppl import GMGIG, fit
from tests import sample_data
from tests.sample_data import assert_same_fit, fit_default

X, Y = sample_data.make_wide_data()
_, y, task = sample_data.make_long_data()
WORKER_BYTES = 800 * 10**6


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    options = {"host": "127.0.0.1", "dashboard_address": None, "memory_limit": WORKER_BYTES}
    options |= {"local_directory": str(tmp_path_factory.mktemp("workers"))}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as local_cluster,
        Client(local_cluster) as client,
    ):
        yield client


@pytest.fixture(params=["synchronous", pytest.param("cluster", marks=pytest.mark.slow)])
def scheduler(request):
    dask_scheduler = (
        request.getfixturevalue("cluster") if request.param == "cluster" else "synchronous"
    )
    with dask.config.set(scheduler=dask_scheduler):
        yield


def test_dask_arrays_equal_in_memory_fit(scheduler):
    collection = da.from_array(X, ((0, 7, 53), (2, 2)))
    assert_same_fit(
        fit_default(collection, da.from_array(Y, (25, 1))), sample_data.get_wide_posterior()
    )
    assert_same_fit(
        fit_default(collection, y, task=da.from_array(task, 11)), sample_data.get_long_posterior()
    )
    assert_same_fit(
        fit_default(X[:20], Y[:20]).update(collection[20:], Y[20:]),
        sample_data.get_wide_posterior(),
    )


def test_dask_frames_equal_in_memory_fit(scheduler):
    frame = dd.from_pandas(sample_data.make_long_frame(), npartitions=5)
    for posterior in (
        fit_default(frame, "y", task="group"),
        fit_default("y ~ .", data=frame, task="group"),
        fit_default(frame[sample_data.FEATURES], frame["y"], task=frame["group"]),
    ):
        assert (posterior.tasks, posterior.features) == (sample_data.TASKS, sample_data.FEATURES)
        assert_same_fit(posterior, sample_data.get_long_posterior())
    X, Y = sample_data.make_wide_frames(missing_fraction=0.2)
    frame = dd.from_pandas(X.join(Y), npartitions=4)
    assert_same_fit(
        fit_default(frame[sample_data.FEATURES], frame[sample_data.TASKS]),
        sample_data.get_wide_posterior(0.2),
    )


def test_empty_partitions_are_skipped(scheduler):
    frame = sample_data.make_long_frame().assign(row=np.arange(60))
    collection = dd.from_pandas(frame, npartitions=6)
    formula = "y ~ age + dose + size + rate"
    expected = fit_default(formula, data=frame[25:], task="group")
    assert_same_fit(
        fit_default(formula, data=collection[collection["row"] >= 25], task="group"), expected
    )
    with pytest.raises(ValueError, match="no rows"):
        fit_default(formula, data=collection[collection["row"] < 0], task="group")


def test_invalid_dask_input_raises_descriptive_error(scheduler):
    collection = da.from_array(X, (20, 4))
    frame = dd.from_pandas(sample_data.make_long_frame(), npartitions=3)
    with pytest.raises(ValueError, match="Y has 59 rows"):
        fit_default(collection, Y[1:])
    with pytest.raises(ValueError, match="must both be Dask collections"):
        fit_default(frame[sample_data.FEATURES], Y)
    with pytest.raises(ValueError, match="must both be Dask collections"):
        fit_default(X, da.from_array(Y, (20, 3)))
    with pytest.raises(ValueError, match="(?s)NaN in column 0, row 5.*batch 2"):
        fit_default(da.where(np.arange(60)[:, None] == 45, np.nan, collection), Y)
    with pytest.raises(TypeError, match="map_blocks"):
        sample_data.get_wide_posterior().predict(collection)


def test_only_the_first_block_is_computed_twice():
    computed_blocks = []

    def record_block(block, block_id=None):
        computed_blocks.append(block_id[0])
        return block

    with dask.config.set(scheduler="synchronous"):
        fit_default(da.from_array(X, (10, 4)).map_blocks(record_block, meta=X[:0]), Y)
    assert sorted(computed_blocks) == [0, 0, 1, 2, 3, 4, 5]


@pytest.mark.slow
def test_fit_recovers_from_worker_exit(cluster, tmp_path):
    def exit_worker_once(block, block_id=None):
        if block_id[0] == 4 and not list(tmp_path.iterdir()):
            (tmp_path / uuid.uuid4().hex).touch()
            os._exit(1)
        return block

    posterior = fit_default(da.from_array(X, (10, 4)).map_blocks(exit_worker_once, meta=X[:0]), Y)
    assert len(list(tmp_path.iterdir())) == 1
    assert_same_fit(posterior, sample_data.get_wide_posterior())


@pytest.mark.slow
def test_fit_handles_data_larger_than_worker_memory_with_large_means(cluster):
    copy_count = 5000
    block_count = 110

    def make_block(array):
        return np.tile(array, (copy_count, 1)) + 1e6

    def make_dask_array(array):
        parts = (dask.delayed(make_block, pure=False)(array) for _ in range(block_count))
        shape = (60 * copy_count, array.shape[1])
        return da.concatenate([da.from_delayed(part, shape, float) for part in parts])

    data = make_dask_array(X), make_dask_array(Y)
    assert sum(array.nbytes for array in data) > 2 * WORKER_BYTES
    cluster.wait_for_workers(2)
    workers = set(cluster.nthreads())
    posterior = fit_default(*data)
    assert set(cluster.nthreads()) == workers
    expected = fit(GMGIG(), X + 1e6, Y + 1e6, weights=np.full(60, copy_count * block_count))
    assert np.abs((posterior.coef - expected.coef) / expected.coef_sd).max() < 1e-3
    assert np.abs(posterior.coef_sd / expected.coef_sd - 1).max() < 1e-3


@pytest.mark.versions
def test_columns_of_one_parquet_dataset_are_accepted(tmp_path):
    frame = sample_data.make_long_frame()
    dd.from_pandas(frame, npartitions=8).to_parquet(tmp_path)
    table = dd.read_parquet(tmp_path)
    posterior = fit_default(table[sample_data.FEATURES], table["y"], task=table["group"])
    assert_same_fit(posterior, sample_data.get_long_posterior())
