"""The user's data arguments before conversion."""

from __future__ import annotations

from collections.abc import Mapping, Sized
from typing import TYPE_CHECKING, NamedTuple, cast

from gmgig_ppl.data import frames
from gmgig_ppl.data.frames import DataInput

if TYPE_CHECKING:
    import pandas as pd


class Batch(NamedTuple):
    """The data arguments of `fit`, for all rows or for one batch of rows.

    With a formula, `X` is the frame. In any other field, a string names a column of `X`.
    """

    X: DataInput
    Y: DataInput | None = None
    task: DataInput | None = None
    weights: DataInput | None = None
    offset: DataInput | None = None
    trials: DataInput | None = None

    @classmethod
    def from_item(cls, item: object) -> Batch:
        """Convert a tuple of the fields, a mapping from field names, or a frame."""
        if isinstance(item, Mapping) and "X" in item and set(item) <= set(cls._fields):
            return cls(**item)
        if isinstance(item, tuple) and 2 <= len(item) <= len(cls._fields):
            return cls(*item)
        if not frames.is_frame(item):
            raise TypeError(
                f"Data must be a tuple (X, Y) or (X, y, task), a dict with keys in {cls._fields}, "
                f"or a frame, got {type(item).__name__}."
            )
        return cls(item)

    @property
    def row_count(self) -> int:
        return len(cast(Sized, self.X))

    @property
    def row_index(self) -> pd.Index | None:
        """The first pandas index among the fields. The other fields are aligned with it."""
        for value in self:
            row_index = frames.get_row_index(value)
            if row_index is not None:
                return row_index
        return None

    @property
    def argument_columns(self) -> dict[str, str]:
        """A map from the name of each field that is a column name to that column name."""
        return {
            argument: value
            for argument, value in self._asdict().items()
            if argument != "X" and isinstance(value, str)
        }
