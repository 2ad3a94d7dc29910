"""An env's keywords from a JSON, TOML, NumPy or MATLAB file. Nothing in a file is ever run."""

import io
import json
import math
import tomllib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import scipy
from numpy.typing import NDArray

from custom_envs import checks

Keywords = dict[str, Any]
Chooser = Callable[[Iterable[str]], dict[str, str]]  # from a file's keys to {our name: its key}

MAX_BYTES = 2**28  # of a file, and of what it unpacks to
MAX_ENTRIES = checks.MAX_DIMENSION**2  # of one array
MAX_TOTAL_ENTRIES, MAX_TOTAL_ROWS = 8 * MAX_ENTRIES, MAX_ENTRIES  # of all the arrays in a file

_NEVER_MATRICES = {
    "dt",
    "T",
    "u_max",
    "u_min",
    "u_nominal",
    "exp_noise",
    "x0_mean",
    "x0_std",
    "periods",
    "setpoint",
}
_NOISE_MATRICES = {"Sigma", "diffusion"}
_ALWAYS_MATRICES = {"N", "Cz", "Dz", *_NOISE_MATRICES}  # a row and a column of these differ
_SIZED_BY_THE_STATE = ("A", "Q", "Qf", "Sigma", "x0_mean", "x0_std")
_MATLAB_ADVICE = "save only numbers, matrices and 'quoted' text, with save(file, 'A', 'B', '-v7')"
_OBJECT_ADVICE = (
    "for an ss model, save its matrices with [A, B] = ssdata(sys); save(file, 'A', 'B', '-v7')"
)


def read_env_file(
    path: str | PathLike[str],
    keys: Mapping[str, str] | None = None,
    *,
    allowed: Collection[str] | None = None,
) -> Keywords:
    """The keywords for `gym.make` in a .json, .toml, .npz or .mat file, as plain Python values.

    With `keys`, such as {"A": "A", "B": "B2"}, only those keys of the file are read, each under the
    name before it. Raises a ValueError that names the cause, and the key if one is at fault. A key
    that is not among the `allowed` ones is refused before any array is unpacked.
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
        keywords = reader(data, partial(_choose, keys, allowed))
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
    def __init__(self, key: str, present: Sequence[str] = ()) -> None:
        super().__init__(f"{key!r} is not among the allowed keywords")
        self.key, self.present = key, present


def _read_json(data: bytes, choose: Chooser) -> Keywords:
    keywords = json.loads(data, object_pairs_hook=_without_repeats)
    if not isinstance(keywords, dict):
        raise _ContentError('expected a JSON object, such as {"B": -1}')
    return {name: keywords[key] for name, key in choose(keywords).items()}


def _without_repeats(pairs: list[tuple[str, Any]]) -> Keywords:
    keywords = {}
    for key, value in pairs:
        if key in keywords:
            raise _ContentError(f"{key!r} is given twice")
        keywords[key] = value
    return keywords


def _read_toml(data: bytes, choose: Chooser) -> Keywords:
    # UTF-8 or UTF-16, as for JSON. A comment may be in any encoding.
    keywords = tomllib.loads(data.decode(json.detect_encoding(data), errors="replace"))
    if "\N{REPLACEMENT CHARACTER}" in str(keywords):
        raise _ContentError("a key or a value is not valid text: save the file as UTF-8")
    return {name: keywords[key] for name, key in choose(keywords).items()}


def _read_numpy(data: bytes, choose: Chooser) -> Keywords:
    arrays = {}
    with np.lib.npyio.NpzFile(io.BytesIO(data), allow_pickle=False) as archive:
        assert archive.zip is not None
        chosen = choose(archive.files)
        members = [
            x for x in archive.zip.infolist() if x.filename.removesuffix(".npy") in chosen.values()
        ]
        _check_bytes(sum(member.file_size for member in members))
        for name, key in chosen.items():
            try:
                arrays[name] = np.asarray(archive[key])  # a member that is no array comes as bytes
            except ValueError as error:
                raise _ContentError(f"{key} is ragged, or not a plain array ({error})") from error
    _check_shapes({key: array.shape for key, array in arrays.items()})
    return {key: _plain(key, array) for key, array in arrays.items()}


def _read_matlab(data: bytes, choose: Chooser) -> Keywords:
    try:
        listed = scipy.io.whosmat(io.BytesIO(data), chars_as_strings=False)  # unpacks no array
    except TypeError:  # an object of a classdef has no shape to list
        raise _ContentError(
            f'it holds a MATLAB object, such as a model, a table or a "string": {_MATLAB_ADVICE}; '
            + _OBJECT_ADVICE
        ) from None
    chosen = choose([key for key, _, _ in listed])
    listed = [entry for entry in listed if entry[0] in chosen.values()]
    for key, _, kind in listed:
        if kind == "struct":
            raise _ContentError(f"{key} is a struct: use save(file, '-struct', '{key}')")
        if kind in ("cell", "object", "function", "opaque"):
            advice = _MATLAB_ADVICE + f"; {_OBJECT_ADVICE}" * (kind in ("object", "opaque"))
            raise _ContentError(f"{key} is a MATLAB {kind}: {advice}")
    _check_shapes({key: shape for key, shape, _ in listed})
    _check_bytes(8 * sum(math.prod(shape) for _, shape, _ in listed))

    stored = scipy.io.loadmat(io.BytesIO(data), variable_names=list(chosen.values()))
    arrays, keywords = {name: stored[key] for name, key in chosen.items()}, {}
    logical = {key for key, _, kind in listed if kind == "logical"}
    for name, key in chosen.items():
        array = stored[key].tocoo().toarray() if scipy.sparse.issparse(stored[key]) else stored[key]
        value = _plain(key, array.astype(bool) if key in logical else array)
        value = value if name in _ALWAYS_MATRICES and array.size > 1 else _squeezed(value)
        # MATLAB's 2 is a double, and a size or a seed must be an integer.
        whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
        keywords[name] = int(value) if whole else value

    rows = {name: x.shape[-1] for name, x in arrays.items() if x.shape[0] == 1 < x.shape[-1]}
    # A row B is one state's several actions, unless the other keys say that it spans the states.
    if "B" in rows:
        sizes = [max(arrays[key].shape) for key in _SIZED_BY_THE_STATE if key in keywords]
        if rows["B"] not in (*sizes, keywords.get("state_dim")):
            keywords["B"] = [keywords["B"]]
    for key in (chosen[name] for name in _NOISE_MATRICES & rows.keys()):
        raise _ContentError(
            f"{key} is a row, which may mean two things. Save diag({key}) if each state has a "
            f"noise of its own, or the column {key}(:) if one noise moves them all"
        )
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


def _choose(
    keys: Mapping[str, str] | None, allowed: Collection[str] | None, found: Iterable[str]
) -> dict[str, str]:
    present = list(found)
    chosen = dict(zip(present, present, strict=True) if keys is None else keys)
    for name, key in chosen.items():
        if key not in present:
            raise _ContentError(f"it has no key {key!r}; it has {checks.brief(present, 200)}")
        if allowed is not None and name not in allowed:
            raise UnknownKeyError(name, present if keys is None else ())
    return chosen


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


_READERS: dict[str, Callable[[bytes, Chooser], Keywords]] = {
    ".json": _read_json,
    ".toml": _read_toml,
    ".npz": _read_numpy,
    ".mat": _read_matlab,
}
