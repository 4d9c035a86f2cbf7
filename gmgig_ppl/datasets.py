"""The two data sets of Yang, Li and Zhang (2013): a toy problem and landmine detection."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

__all__ = ["Landmine", "Toy", "load_landmine", "make_toy"]

_LANDMINE_FILENAME = "LandmineData.mat"
_LANDMINE_URL = (
    "https://raw.githubusercontent.com/daizhongxiang/Federated_Bayesian_Optimization/"
    f"30a4548606f2ae9bc62c6bf0eb4110177aa3876a/{_LANDMINE_FILENAME}"
)
_LANDMINE_HASH = "sha256:2163ab20a80e33a8b65593c48cf283c540599dcb291105e63fa4af2ce24c2bea"
_PAPER_FIELDS = (*range(1, 11), *range(16, 25))


class Toy(NamedTuple):
    """The toy problem, in the paired layout: each of 3 tasks has its own 2 features.

    Attributes:
        X: The features, shape (N, 3, 2).
        Y: The responses, shape (N, 3).
        coef: The true coefficients, shape (3, 2).
        intercept: The true intercepts, shape (3,).
    """

    X: np.ndarray
    Y: np.ndarray
    coef: np.ndarray
    intercept: np.ndarray


class Landmine(NamedTuple):
    """The landmine data, in the long layout: each minefield is one task.

    Attributes:
        X: The radar features, shape (N, 9).
        y: 1 for a mine and 0 otherwise, shape (N,).
        task: The number of each row's field, from 1 to 29, shape (N,).
    """

    X: np.ndarray
    y: np.ndarray
    task: np.ndarray


def make_toy(seed: int = 0, *, num_rows: int = 1000, noise_variance: float = 0.1) -> Toy:
    """Sample three linear regressions with features uniform on [-5, 5]².

    The first two tasks have opposite coefficients, and the third has zero coefficients.

    Args:
        seed: The seed of the random number generator.
        num_rows: N, the number of rows.
        noise_variance: The variance of the Gaussian residuals.

    Returns:
        The data and the true parameters.
    """
    if num_rows < 1:
        raise ValueError(f"num_rows must be at least 1, got {num_rows}.")
    if not noise_variance >= 0:
        raise ValueError(f"noise_variance must be non-negative, got {noise_variance}.")
    coef = np.array([[2.0, 3.0], [-2.0, -3.0], [0.0, 0.0]])
    intercept = np.array([1.0, 2.0, 1.0])
    rng = np.random.default_rng(seed)
    X = rng.uniform(-5, 5, (num_rows, *coef.shape))
    Y = rng.normal(np.einsum("ntj,tj->nt", X, coef) + intercept, np.sqrt(noise_variance))
    return Toy(X, Y, coef, intercept)


def load_landmine(
    path: str | os.PathLike[str] | None = None, *, all_fields: bool = False
) -> Landmine:
    """Load the landmine data of Xue, Liao, Carin and Krishnapuram (JMLR 2007).

    Args:
        path: `LandmineData.mat`, or its directory. The default is the value of the environment
            variable `GMGIG_DATA`. If neither is set, the file (1 MB) is downloaded once into the
            user's cache directory and verified against its SHA-256 hash.
        all_fields: Whether to return fields 1 to 29, instead of the paper's 1 to 10 and 16 to 24.

    Returns:
        The features, the labels and the field of each row.

    Raises:
        FileNotFoundError: If `path` or `GMGIG_DATA` is set, but the file does not exist.
        ValueError: If the file does not contain the landmine data.
    """
    from scipy.io import loadmat

    file_path = _locate_landmine_file(path)
    variables = loadmat(file_path)
    if not {"feature", "label"} <= variables.keys():
        raise ValueError(
            f"{file_path} is not the landmine data: it must have 'feature' and 'label' arrays."
        )
    field_features = variables["feature"].ravel()
    field_labels = variables["label"].ravel()
    row_counts = [len(features) for features in field_features]
    X = np.concatenate(field_features).astype(float)
    y = np.concatenate(field_labels).ravel().astype(int)
    task = np.repeat(np.arange(1, len(row_counts) + 1), row_counts)
    row_mask = all_fields | np.isin(task, _PAPER_FIELDS)
    return Landmine(X[row_mask], y[row_mask], task[row_mask])


def _locate_landmine_file(path: str | os.PathLike[str] | None) -> Path:
    """Return the file at `path` or `GMGIG_DATA`, or download it if neither is set."""
    location = path or os.environ.get("GMGIG_DATA")
    if not location:
        import pooch

        cache_directory = pooch.os_cache("gmgig_ppl")
        return Path(
            pooch.retrieve(_LANDMINE_URL, _LANDMINE_HASH, _LANDMINE_FILENAME, cache_directory)
        )
    file_path = Path(location).expanduser()
    if file_path.is_dir():
        file_path /= _LANDMINE_FILENAME
    if not file_path.is_file():
        source = "path" if path else "GMGIG_DATA"
        raise FileNotFoundError(
            f"{source} refers to {file_path}, which does not exist. Set it to "
            f"{_LANDMINE_FILENAME} or its directory, or set neither path nor GMGIG_DATA to "
            "download the file."
        )
    return file_path
