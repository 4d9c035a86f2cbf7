"""Single-pass reading of training data from memory, from an iterator of batches, or from Dask."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import reduce
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from gmgig_ppl.data.batch import Batch
from gmgig_ppl.data.dataset import Dataset
from gmgig_ppl.data.frames import DataInput, is_dask_collection
from gmgig_ppl.data.labels import Label
from gmgig_ppl.data.schema import Schema
from gmgig_ppl.data.validation import validate_finite_observations, validate_row_count

if TYPE_CHECKING:
    from dask.delayed import Delayed

# Returns the schema, given the first non-empty batch and whether that batch has all rows.
_SchemaFactory: TypeAlias = Callable[[Batch, bool], Schema]


def read_dataset(
    batch: Batch,
    formula: str | None = None,
    order: tuple[tuple[Label, ...], tuple[Label, ...]] | None = None,
    weight_type: str | None = None,
    has_constant_column: bool = False,
) -> tuple[Schema, Dataset]:
    """Read training data, and infer the schema from the first non-empty batch.

    Args:
        batch: The user's arguments. `X` may be an iterator of batches or a Dask collection.
        formula: A formula over the frame `batch.X`, or None.
        order: The features and the tasks of a resolved model, which set the column order.
        weight_type: The meaning of `batch.weights`, as in `Schema`.
        has_constant_column: As in `Schema`.

    Returns:
        The schema and the dataset. In-memory arrays are not copied.
    """

    def infer_schema(first_batch: Batch, has_all_rows: bool) -> Schema:
        schema = Schema.from_batch(first_batch, formula, weight_type, has_all_rows)
        schema = replace(schema, has_constant_column=has_constant_column)
        return schema.reorder_columns(*order) if order else schema

    return _read_source(batch, infer_schema)


def read_with_schema(batch: Batch, schema: Schema) -> Dataset:
    """Read further data from any source that `read_dataset` accepts, with an existing schema."""
    _, dataset = _read_source(batch, lambda first_batch, has_all_rows: schema)
    return dataset


def _read_source(batch: Batch, get_schema: _SchemaFactory) -> tuple[Schema, Dataset]:
    if any(is_dask_collection(value) for value in batch):
        return _read_dask(batch, get_schema)
    if isinstance(batch.X, Iterator):
        return _read_iterator(batch.X, batch, get_schema)
    schema = get_schema(batch, True)
    return schema, _read_batch(schema, batch)


def _read_batch(schema: Schema, batch: Batch) -> Dataset:
    observations, tasks = schema.read_observations(batch)
    return Dataset.from_observations(observations, tasks, schema.design_features)


def _summarize_batch(schema: Schema, batch_index: int, batch: Batch) -> Dataset | None:
    """Validate one batch, and return its statistics, a copy of its rows, or None if it is empty.

    A small batch is kept as rows, because it may have too many features for the statistics.
    """
    if batch.row_count == 0:
        return None
    try:
        dataset = _read_batch(schema, batch)
        if dataset.observations is not None and dataset.has_small_observations:
            validate_finite_observations(dataset.observations, dataset.tasks, dataset.features)
        return dataset.copy_for_storage(include_statistics=not dataset.has_small_observations)
    except (TypeError, ValueError) as error:
        error.add_note(f"The error is in batch {batch_index}; row indices are relative to it.")
        raise


def _get_data_arguments(batch: Batch) -> dict[str, DataInput]:
    """Return the fields of `batch` that hold rows, unlike None, a column name or a number."""
    return {
        argument: value
        for argument, value in batch._asdict().items()
        if not (value is None or isinstance(value, str | numbers.Real))
    }


def _read_iterator(
    items: Iterator[object], shared_arguments: Batch, get_schema: _SchemaFactory
) -> tuple[Schema, Dataset]:
    """Read the batches `items`. The column names in `shared_arguments` apply to every batch."""
    invalid_arguments = [name for name in _get_data_arguments(shared_arguments) if name != "X"]
    if invalid_arguments:
        raise ValueError(
            "With an iterator, Y, task, weights, offset and trials must be in each batch or be "
            f"column names or scalars, got data for {', '.join(invalid_arguments)}."
        )
    batches = (_build_batch(item, shared_arguments) for item in items)
    first_batch = next((batch for batch in batches if batch.row_count > 0), None)
    if first_batch is None:
        raise ValueError("The iterator gave no rows. It may already be exhausted.")
    schema = get_schema(first_batch, False)
    datasets = (
        _summarize_batch(schema, batch_index, batch)
        for batch_index, batch in enumerate(itertools.chain([first_batch], batches))
    )
    return schema, _merge_pairwise(dataset for dataset in datasets if dataset is not None)


def _build_batch(item: object, shared_arguments: Batch) -> Batch:
    arguments = Batch.from_item(item)._asdict()
    overrides = {name: value for name, value in arguments.items() if value is not None}
    return shared_arguments._replace(**overrides)


def _merge_pairwise(datasets: Iterable[Dataset]) -> Dataset:
    """Merge n datasets in a binary tree, so that a stored row is copied O(log n) times."""
    stack: list[Dataset] = []
    for count, dataset in enumerate(datasets, 1):
        stack.append(dataset)
        # Each factor of 2 in `count` completes one level of the tree.
        while count % 2 == 0:
            stack[-2:] = [stack[-2].merge(stack[-1])]
            count //= 2
    return reduce(Dataset.merge, stack)


def _read_dask(batch: Batch, get_schema: _SchemaFactory) -> tuple[Schema, Dataset]:
    """Summarize each partition on a worker, and merge the results in a binary tree."""
    import dask

    collections = _get_data_arguments(batch)
    shared_arguments = batch._replace(**dict.fromkeys(collections))
    partitions = [
        dask.delayed(shared_arguments._replace)(**dict(zip(collections, blocks, strict=True)))
        for blocks in zip(*_split_into_row_blocks(collections), strict=True)
    ]
    for partition in partitions:
        schema = dask.delayed(_get_partition_schema)(
            get_schema, partition, len(partitions) == 1
        ).compute()
        if schema is not None:
            break
    else:
        raise ValueError("The data have no rows.")

    delayed_schema = dask.delayed(schema, traverse=False)
    datasets = [
        dask.delayed(_summarize_batch)(delayed_schema, partition_index, partition)
        for partition_index, partition in enumerate(partitions)
    ]
    while len(datasets) > 1:
        datasets = [
            dask.delayed(_merge_optional)(*datasets[start : start + 2])
            for start in range(0, len(datasets), 2)
        ]
    return schema, datasets[0].compute()


def _get_partition_schema(
    get_schema: _SchemaFactory, partition: Batch, has_all_rows: bool
) -> Schema | None:
    return get_schema(partition, has_all_rows) if partition.row_count > 0 else None


def _merge_optional(left: Dataset | None, right: Dataset | None = None) -> Dataset | None:
    if left is None:
        return right
    return left if right is None else left.merge(right)


def _split_into_row_blocks(collections: dict[str, DataInput]) -> list[list[Delayed]]:
    """Split each argument into delayed blocks of whole rows, with the same boundaries as X."""
    import dask.array as da

    X = collections["X"]
    row_chunks = X.chunks[0] if isinstance(X, da.Array) and not np.isnan(X.shape[0]) else None
    argument_blocks: list[list[Delayed]] = []
    for argument, value in collections.items():
        is_array = isinstance(value, da.Array) or not is_dask_collection(value)
        if row_chunks is not None and is_array:
            array = value if isinstance(value, da.Array) else da.from_array(np.asarray(value))
            validate_row_count(argument, array.shape[0], sum(row_chunks))
            value = array.rechunk({0: row_chunks})
        blocks = _to_delayed_blocks(value, is_only_collection=len(collections) == 1)
        if not blocks or (argument_blocks and len(blocks) != len(argument_blocks[0])):
            raise ValueError(
                f"X and {argument} must both be Dask collections, with the same partitions."
            )
        argument_blocks.append(blocks)
    return argument_blocks


def _to_delayed_blocks(value: DataInput, is_only_collection: bool) -> list[Delayed]:
    """Return the row blocks of a Dask collection, or an empty list for any other value."""
    import dask.array as da

    if isinstance(value, da.Array):
        unsplit_columns = dict.fromkeys(range(1, value.ndim), -1)
        return list(value.rechunk(unsplit_columns).to_delayed().ravel())
    # Optimization fuses a frame's partitions by the size of its columns, so two frames that are
    # optimized separately can have different boundaries.
    if hasattr(value, "to_delayed"):
        return value.to_delayed(optimize_graph=is_only_collection)
    return []
