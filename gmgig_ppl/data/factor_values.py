"""The values of a formula's factor, and their coding as columns."""

from typing import NamedTuple

import numpy as np

from gmgig_ppl.data.labels import Label


class NumericValues(NamedTuple):
    """The k columns of a numeric factor in n rows."""

    matrix: np.ndarray  # (n, k)
    names: list[str]
    spans_intercept: bool = False  # whether the columns sum to 1

    @property
    def column_count(self) -> int:
        return len(self.names)

    def take(self, index: slice) -> "NumericValues":
        return self._replace(matrix=self.matrix[index])

    def encode(self, reduced_rank: bool) -> tuple[np.ndarray, list[str]]:
        """Return the columns and their names, without the first if `reduced_rank`."""
        return self.matrix[:, int(reduced_rank) :], self.names[int(reduced_rank) :]


class CategoricalValues(NamedTuple):
    """The level of a categorical factor in each of n rows."""

    name: str
    codes: np.ndarray  # (n,): indices into `levels`
    levels: list[Label]
    contrasts: object = None
    spans_intercept: bool = True

    @property
    def column_count(self) -> int:
        return len(self.levels)

    def take(self, index: slice) -> "CategoricalValues":
        return self._replace(codes=self.codes[index])

    def encode(self, reduced_rank: bool) -> tuple[np.ndarray, list[str]]:
        """Return the dummies and their names, or the contrasts if `reduced_rank`."""
        import pandas as pd
        from formulaic.transforms import encode_contrasts

        used_codes, row_indices = np.unique(self.codes, return_inverse=True)
        used_levels = pd.Series([self.levels[code] for code in used_codes], dtype=object)
        coding = encode_contrasts(
            used_levels,
            self.contrasts,
            levels=self.levels,
            reduced_rank=reduced_rank,
            output="pandas",
        )
        metadata = coding.__formulaic_metadata__
        template = metadata.get_format()
        names = [template.format(name=self.name, field=field) for field in metadata.column_names]
        return np.asarray(coding, float)[row_indices], names
