"""An env's keywords from a JSON, TOML, NumPy or MATLAB file. Nothing in a file is ever run."""

import io
import json
import math
import tomllib
from collections.abc import Callable, Collection, Iterable
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
from numpy.typing import NDArray
from scipy import sparse

from custom_envs import checks

Keywords = dict[str, Any]
Allowed = Collection[str] | None

MAX_BYTES = 2**28  # of a file, and of what it unpacks to
MAX_ENTRIES = checks.MAX_DIMENSION**2  # of one array
MAX_TOTAL_ENTRIES, MAX_TOTAL_ROWS = 8 * MAX_ENTRIES, MAX_ENTRIES  # of all the arrays in a file

_NEVER_MATRICES = {"dt", "T", "u_max", "exp_noise", "x0_mean", "x0_std", "periods"}
_SIZED_BY_THE_STATE = ("A", "Q", "Qf", "Sigma", "x0_mean", "x0_std")
_MATLAB_ADVICE = "save only numbers, matrices and 'quoted' text, with save(file, 'A', 'B', '-v7')"
_OBJECT_ADVICE = (
    "for an ss model, save its matrices with [A, B] = ssdata(sys); save(file, 'A', 'B', '-v7')"
)


def read_env_file(path: str | PathLike[str], *, allowed: Allowed = None) -> Keywords:
    """The keywords for `gym.make` in a .json, .toml, .npz or .mat file, as plain Python values.

    Raises a ValueError that names the cause, and the key if one is at fault. A key that is not
    among the `allowed` ones is refused before any array is unpacked.
    """
    file = Path(path).expanduser()
    if (reader := _READERS.get(file.suffix.lower())) is None:
        raise ValueError(f"the file's name must end in one of {', '.join(_READERS)}")
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(error.strerror) from error
    _check_bytes(len(data))
    if not data:
        raise ValueError("the file is empty")
    try:
        keywords = reader(data, allowed)
    except _ContentError:
        raise
    except Exception as error:  # the libraries raise many kinds on a damaged file
        advice = f"; {_MATLAB_ADVICE}" if reader is _read_matlab else ""
        raise ValueError(f"cannot read it as {file.suffix} ({error}){advice}") from error
    return {
        key: _squeezed(value) if key in _NEVER_MATRICES else value
        for key, value in keywords.items()
    }


class _ContentError(ValueError):
    """The file is well formed, but does not hold keywords."""


class UnknownKeyError(_ContentError):
    def __init__(self, key: str) -> None:
        super().__init__(f"{key!r} is not among the allowed keywords")
        self.key = key


def _read_json(data: bytes, allowed: Allowed) -> Keywords:
    keywords = json.loads(data, object_pairs_hook=_without_repeats)
    if not isinstance(keywords, dict):
        raise _ContentError('expected a JSON object, such as {"B": -1}')
    _check_keys(keywords, allowed)
    return keywords


def _without_repeats(pairs: list[tuple[str, Any]]) -> Keywords:
    keywords = {}
    for key, value in pairs:
        if key in keywords:
            raise _ContentError(f"{key!r} is given twice")
        keywords[key] = value
    return keywords


def _read_toml(data: bytes, allowed: Allowed) -> Keywords:
    # UTF-8 or UTF-16, as for JSON. A comment may be in any encoding.
    keywords = tomllib.loads(data.decode(json.detect_encoding(data), errors="replace"))
    if "\N{REPLACEMENT CHARACTER}" in str(keywords):
        raise _ContentError("a key or a value is not valid text: save the file as UTF-8")
    _check_keys(keywords, allowed)
    return keywords


def _read_numpy(data: bytes, allowed: Allowed) -> Keywords:
    arrays = {}
    with np.lib.npyio.NpzFile(io.BytesIO(data), allow_pickle=False) as archive:
        assert archive.zip is not None
        _check_keys(archive.files, allowed)
        _check_bytes(sum(member.file_size for member in archive.zip.infolist()))
        for key in archive:
            try:
                arrays[key] = np.asarray(archive[key])  # a member that is no array comes as bytes
            except ValueError as error:
                raise _ContentError(f"{key} is ragged, or not a plain array ({error})") from error
    _check_shapes({key: array.shape for key, array in arrays.items()})
    return {key: _plain(key, array) for key, array in arrays.items()}


def _read_matlab(data: bytes, allowed: Allowed) -> Keywords:
    try:
        listed = scipy.io.whosmat(io.BytesIO(data), chars_as_strings=False)  # unpacks no array
    except TypeError:  # an object of a classdef has no shape to list
        raise _ContentError(
            f'it holds a MATLAB object, such as a model, a table or a "string": {_MATLAB_ADVICE}; '
            + _OBJECT_ADVICE
        ) from None
    for key, _, kind in listed:
        if kind == "struct":
            raise _ContentError(f"{key} is a struct: use save(file, '-struct', '{key}')")
        if kind in ("cell", "object", "function", "opaque"):
            advice = _MATLAB_ADVICE + f"; {_OBJECT_ADVICE}" * (kind in ("object", "opaque"))
            raise _ContentError(f"{key} is a MATLAB {kind}: {advice}")
    _check_keys([key for key, _, _ in listed], allowed)
    _check_shapes({key: shape for key, shape, _ in listed})
    _check_bytes(8 * sum(math.prod(shape) for _, shape, _ in listed))

    arrays, keywords = scipy.io.loadmat(io.BytesIO(data)), {}
    for key, _, kind in listed:
        array = arrays[key].tocoo().toarray() if sparse.issparse(arrays[key]) else arrays[key]
        value = _squeezed(_plain(key, array.astype(bool) if kind == "logical" else array))
        # MATLAB's 2 is a double, and a size or a seed must be an integer.
        whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
        keywords[key] = int(value) if whole else value

    # A row B is one state's several actions, unless the other keys say that it spans the states.
    if "B" in keywords and arrays["B"].shape[0] == 1 < (columns := arrays["B"].shape[-1]):
        sizes = [max(arrays[key].shape) for key in _SIZED_BY_THE_STATE if key in keywords]
        if columns not in (*sizes, keywords.get("state_dim")):
            keywords["B"] = [keywords["B"]]
    return keywords


def _plain(key: str, array: NDArray[Any]) -> Any:
    if array.dtype.kind == "S":
        array = array.astype(str)
    if array.dtype.kind not in "biufU":
        raise _ContentError(f"{key} must hold real numbers or text, got dtype {array.dtype}")
    return (array.astype(np.float64) if array.dtype.kind == "f" else array).tolist()


def _squeezed(value: Any) -> Any:
    """A 1 x 1 matrix as a scalar, and a row or a column as a vector."""
    if not isinstance(value, list):
        return value
    if all(isinstance(row, list) and len(row) == 1 for row in value):
        value = [row[0] for row in value]
    return value[0] if len(value) == 1 else value


def _check_keys(keys: Iterable[str], allowed: Allowed) -> None:
    for key in keys:
        if allowed is not None and key not in allowed:
            raise UnknownKeyError(key)


def _check_shapes(shapes: dict[str, tuple[int, ...]]) -> None:
    for key, shape in shapes.items():
        if 0 in shape:
            raise _ContentError(f"{key} is empty: leave it out to get its default")
        if len(shape) > 2 or math.prod(shape) > MAX_ENTRIES:
            raise _ContentError(
                f"{key} has shape {shape}, and the limit is two axes and {MAX_ENTRIES:,} entries"
            )
    entries = sum(map(math.prod, shapes.values()))
    rows = sum(shape[0] for shape in shapes.values() if len(shape) == 2)  # each becomes a list
    if entries > MAX_TOTAL_ENTRIES or rows > MAX_TOTAL_ROWS:
        raise _ContentError(
            f"its arrays hold {entries:,} entries in {rows:,} rows, and the limit is "
            f"{MAX_TOTAL_ENTRIES:,} entries in {MAX_TOTAL_ROWS:,} rows"
        )


def _check_bytes(size: int) -> None:
    if size > MAX_BYTES:
        raise _ContentError(f"the file holds more than the limit of {MAX_BYTES // 2**20} MiB")


_READERS: dict[str, Callable[[bytes, Allowed], Keywords]] = {
    ".json": _read_json,
    ".toml": _read_toml,
    ".npz": _read_numpy,
    ".mat": _read_matlab,
}
