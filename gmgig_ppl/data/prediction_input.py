"""Reading of new rows with the training schema, and labelling of the results."""

from dataclasses import dataclass, replace

import numpy as np

from gmgig_ppl.backend import Array
from gmgig_ppl.data import frames
from gmgig_ppl.data.batch import Batch
from gmgig_ppl.data.frames import DataInput, LabelledArray
from gmgig_ppl.data.labels import NOT_FOUND, Label, format_labels, match_labels
from gmgig_ppl.data.observations import Observations
from gmgig_ppl.data.schema import Schema


@dataclass(frozen=True, eq=False)
class PredictionInput:
    """The rows to predict.

    Attributes:
        schema: The training schema, adapted to these rows. It has the long layout if they have
            task labels, and otherwise one output for each of `tasks`.
        tasks: The labels of the fitted and the added tasks.
        source: X as the user passed it, which determines the type and index of the results.
        observations: The numeric rows. `Y` is a read-only view that is all NaN. A row with an
            unknown label has the task index `len(tasks)`.
    """

    schema: Schema
    tasks: tuple[Label, ...]
    source: DataInput
    observations: Observations

    @classmethod
    def from_batch(
        cls, schema: Schema, tasks: tuple[Label, ...], batch: Batch, new_tasks: str
    ) -> "PredictionInput":
        """Read the `X`, `task`, `offset` and `trials` of `batch`.

        Args:
            schema: The training schema.
            tasks: The labels of the fitted and the added tasks.
            batch: The user's arguments.
            new_tasks: "error" rejects a label that is not in `tasks`; "population" accepts it.
        """
        if new_tasks not in ("error", "population"):
            raise ValueError(f"new_tasks must be 'error' or 'population', got {new_tasks!r}.")
        batch = schema.resolve_column_arguments(
            batch, ("task", "offset", "trials"), known_tasks=tasks
        )
        is_long = batch.task is not None
        if schema.layout == "long" and not is_long:
            raise ValueError(
                "task= is needed: the model was fitted in the long layout, so each row needs a "
                "task label."
            )
        if schema.categories and schema.layout != "long" and len(schema.outputs) == 1:
            (labels,) = schema.categories.values()  # which any added tasks share
            schema = replace(schema, categories=dict.fromkeys(tasks, labels))
        schema = replace(schema, layout="long") if is_long else replace(schema, outputs=tasks)

        X = schema.read_design(batch.X)
        offset = schema.read_offset(batch.offset, len(X), batch.row_index)
        if offset is not None and np.isinf(offset).any():
            row = np.argwhere(np.isinf(offset))[0, 0]
            raise ValueError(f"offset must be finite, got an infinite value in row {row}.")
        task_indices = _encode_tasks(batch, X, tasks, new_tasks) if is_long else None
        if task_indices is not None and schema.categories and len(schema.outputs) > 1:
            schema = _select_task_categories(schema, tasks, task_indices)
        Y = np.broadcast_to(np.nan, (len(X),) if is_long else (len(X), len(tasks)))
        trials = schema.read_trials(batch.trials, len(X), batch.row_index)
        observations = Observations(X, Y, task_indices, offset=offset, trials=trials)
        return cls(schema, tasks, batch.X, observations)

    @property
    def has_unknown_tasks(self) -> bool:
        """Whether any row has the task index `len(tasks)`."""
        task_indices = self.observations.task
        return task_indices is not None and bool((task_indices == len(self.tasks)).any())

    def read_responses(self, argument: str, Y: DataInput) -> Observations:
        """Return the observations with the responses `Y`, whose values are not validated.

        A frame or series may omit outputs, which become NaN. `argument` names `Y` in errors.
        """
        responses = self.schema.read_partial_responses(
            argument, Y, self.observations.row_count, frames.get_row_index(self.source)
        )
        return self.observations._replace(Y=responses)

    def label_output(self, values: Array, name: str | None = None) -> LabelledArray:
        """Return `values` in the type of `source`, with its row index.

        Args:
            values: Shape (N,) or (N, d). A single column becomes (N,) if the training Y was 1-D.
            name: The name of a 1-D result. The default is the name of the response, or "y" if
                there are several.
        """
        if values.ndim == 2 and self.schema.response_is_1d and len(self.tasks) == 1:
            values = values[:, 0]
        names = self.schema.outputs
        if values.ndim == 1:
            default_name = names[0] if len(names) == 1 else "y"
            names = (name or default_name,)
        return frames.wrap_like(self.source, np.asarray(values), names)


def _select_task_categories(
    schema: Schema, tasks: tuple[Label, ...], task_indices: np.ndarray
) -> Schema:
    """Give the one response column the categories of the rows' tasks, if these all agree."""
    used_tasks = [tasks[index] for index in np.unique(task_indices) if index < len(tasks)]
    categories = {schema.categories.get(task, ()) for task in used_tasks}
    if len(categories) != 1:
        return schema
    return replace(schema, categories=dict.fromkeys(schema.outputs, categories.pop()))


def _encode_tasks(
    batch: Batch, X: np.ndarray, tasks: tuple[Label, ...], new_tasks: str
) -> np.ndarray:
    """Return each row's index in `tasks`, or `len(tasks)` for an unknown or missing label."""
    codes, labels = frames.factorize_task_labels(batch.task, len(X), batch.row_index)
    # The last element is for the code −1, which marks a missing label.
    task_indices = np.array([*match_labels(labels, tasks), NOT_FOUND])[codes]
    # A row whose features are all NaN is predicted as NaN, and needs no label.
    unlabelled_rows = np.flatnonzero(codes < 0)
    is_empty_row = np.isnan(X[unlabelled_rows]).all(1) & (X.size > 0)
    task_indices[unlabelled_rows[is_empty_row]] = 0

    is_unknown = task_indices == NOT_FOUND
    if new_tasks == "error" and is_unknown.any():
        descriptions = [
            repr(labels[code]) if code >= 0 else "a missing label"
            for code in np.unique(codes[is_unknown])
        ]
        raise ValueError(
            f"Unknown task: {format_labels(descriptions)}, in the argument task. Fit it with "
            "add_task, or pass new_tasks='population' to predict from the population of tasks."
        )
    return np.where(is_unknown, len(tasks), task_indices)
