"""The container of every format version: a NumPy .npz archive with a JSON entry `header`.

The header is a tree of plain values that refers to the other entries, which are arrays. Nothing is
pickled, so reading a file runs none of its content.
"""

import datetime
import json
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import jax
import numpy as np

# A tree of dicts, lists, tuples, arrays, dates and JSON scalars, whose schema is not static.
Document: TypeAlias = Any

FORMAT_NAME = "gmgig-ppl posterior"


def write_archive(path: str | os.PathLike[str], version: int, document: Document) -> None:
    """Write to a temporary file and rename it, so that a failure leaves any old file intact."""
    arrays: dict[int, tuple[str, object]] = {}
    header = {"format": FORMAT_NAME, "version": version, "posterior": _encode(document, arrays)}
    entries: dict = {name: np.asarray(array) for name, array in arrays.values()}
    entries["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    target_path = Path(path).expanduser().resolve()
    if not target_path.parent.is_dir():
        raise FileNotFoundError(f"The directory {target_path.parent} does not exist.")
    temporary_path = target_path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary_path.open("xb") as file:
            np.savez(file, **entries)
            file.flush()
            os.fsync(file.fileno())
        if target_path.exists():
            temporary_path.chmod(target_path.stat().st_mode)
        temporary_path.replace(target_path)
    finally:
        temporary_path.unlink(missing_ok=True)


def read_archive(path: str | os.PathLike[str]) -> tuple[int, Document, dict[str, np.ndarray]]:
    """Return the format version, the header's encoded tree, and the arrays by name."""
    with Path(path).expanduser().open("rb") as file:
        try:
            archive = np.lib.npyio.NpzFile(file, allow_pickle=False)
            header = json.loads(archive["header"].tobytes())
            if header["format"] != FORMAT_NAME:
                raise KeyError("format")
            return int(header["version"]), header["posterior"], dict(archive)
        except Exception as error:  # zipfile, zlib, NumPy and json each raise their own types
            raise ValueError(
                f"{path} is not a saved posterior, or it is truncated or damaged ({error})."
            ) from None


def _encode(value: Document, arrays: dict[int, tuple[str, object]]) -> Document:
    """Return the JSON form of `value`, and add each of its arrays to `arrays` once, by identity."""
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or isinstance(value, bool | int | float | str):
        return value
    # `savez` would pickle an array of objects, and NumPy 2.0 has no option that prevents it.
    if isinstance(value, np.ndarray | jax.Array) and value.dtype != object:
        name, _ = arrays.setdefault(id(value), (f"array_{len(arrays)}", value))
        return {"$array": name}
    if isinstance(value, list):
        return [_encode(element, arrays) for element in value]
    if isinstance(value, tuple):
        return {"$tuple": _encode(list(value), arrays)}
    if isinstance(value, dict):
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: _encode(element, arrays) for key, element in value.items()}
        return {"$items": [_encode(list(item), arrays) for item in value.items()]}
    if isinstance(value, datetime.date):
        return {"$datetime" if isinstance(value, datetime.datetime) else "$date": value.isoformat()}
    raise TypeError(
        f"{value!r} is a {type(value).__name__}, which cannot be saved. Labels must be text, "
        "numbers, dates or tuples of those: convert them before fitting."
    )


def decode_document(node: Document, arrays: Mapping[str, np.ndarray]) -> Document:
    """Invert the encoding of `write_archive`."""
    if isinstance(node, list):
        return [decode_document(element, arrays) for element in node]
    match node:
        case {"$array": name}:
            return arrays[name]
        case {"$tuple": elements}:
            return tuple(decode_document(elements, arrays))
        case {"$items": items}:
            return dict(decode_document(items, arrays))
        case {"$datetime": text}:
            return datetime.datetime.fromisoformat(text)
        case {"$date": text}:
            return datetime.date.fromisoformat(text)
        case dict():
            return {key: decode_document(element, arrays) for key, element in node.items()}
    return node
