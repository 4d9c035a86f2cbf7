"""Saving in the current format version, and loading of every version."""

import os
from collections.abc import Mapping

import jax

from gmgig_ppl.io import format_v1, format_v2
from gmgig_ppl.io.archive import decode_document, read_archive, write_archive
from gmgig_ppl.io.format_v2.model import list_external_options
from gmgig_ppl.pipeline import FitResult

CURRENT_VERSION = 2
# Each returns a document of the current version.
_DECODERS = {1: format_v1.migrate, 2: decode_document}
_DAMAGE_ERRORS = (KeyError, TypeError, ValueError, AttributeError, IndexError)


def save_result(
    path: str | os.PathLike[str], result: FitResult, include_rows: bool, include_statistics: bool
) -> None:
    """Write `result`. The rows imply the sufficient statistics."""
    if include_rows:
        result.dataset.require_observations("Saving with rows=True")
    elif include_statistics and result.dataset.cached_statistics is None:
        raise ValueError(
            "statistics=True needs the sufficient statistics, which a posterior lacks if it was "
            "loaded from a file without them, or has many more features than rows. In the second "
            "case, pass rows=True."
        )
    document = format_v2.write_result(result, include_rows, include_rows or include_statistics)
    if result.extra_predictor:
        document["extra_predictor"] = result.extra_predictor.compute_fingerprint()
    write_archive(path, CURRENT_VERSION, document)


def load_result(path: str | os.PathLike[str], external_options: Mapping[str, object]) -> FitResult:
    """`external_options` are the functions and custom distributions that a file cannot hold."""
    version, encoded_document, arrays = read_archive(path)
    if version not in _DECODERS:
        raise ValueError(
            f"{path} has format version {version}, but this release reads versions 1 to "
            f"{CURRENT_VERSION}. Upgrade gmgig-ppl to read a newer file."
        )
    try:
        document = _DECODERS[version](encoded_document, arrays)
        expected_names = list_external_options(document["model"], document["declared_model"])
        result = None
        if expected_names == external_options.keys():
            with jax.enable_x64(True):
                result = format_v2.read_result(document, external_options)
    except _DAMAGE_ERRORS as error:
        raise ValueError(f"{path} is damaged: {error!r}.") from None
    if result:
        if result.extra_predictor:
            result.extra_predictor.validate_fingerprint(document["extra_predictor"])
        return result
    arguments = "".join(f", {name}=..." for name in sorted(expected_names))
    raise ValueError(
        f"Functions and custom distributions are not saved. Call load(path{arguments}) with those "
        f"of the saved model, got {sorted(external_options)}."
    )
