"""summary.json: what became of one seed."""

from typing import Any, Literal, TypedDict, cast, get_args, get_origin, get_type_hints

from ct_core.storage.run_folder import RunFolder
from ct_core.support import BadInputError

Status = Literal["finished", "interrupted", "diverged"]

# summary.json. "return" is a keyword, hence the functional form.
Summary = TypedDict(
    "Summary",
    {
        "seed": int,
        "status": Status,
        "episodes": int,
        "train_seconds": float,
        "return": float | None,
        "return_standard_error": float | None,
        "optimal_return": float | None,
        "oracle_exact": bool | None,
        "zero_policy_return": float | None,
        "score": float | None,
        "cost_ratio": float | None,
        "notes": list[str],  # what a reader must know about these numbers, and why one is missing
    },
)


def blank_summary(seed: int, status: Status, episodes: int, seconds: float) -> Summary:
    """A summary without any figure."""
    known = {"seed": seed, "status": status, "episodes": episodes, "train_seconds": seconds}
    return cast(Summary, dict.fromkeys(Summary.__annotations__) | known | {"notes": []})


def read_summary(folder: RunFolder) -> Summary | None:
    """The folder's summary.json, if it has one yet."""
    if not folder.summary.exists():
        return None
    stored = folder.read_json(folder.summary)
    stored.setdefault("notes", [])  # the first release wrote none
    for key, kind in get_type_hints(Summary).items():
        if key not in stored or not _is_of_kind(stored[key], kind):
            raise BadInputError(f"cannot read {folder.summary}: bad or missing {key}")
    return cast(Summary, stored)


def _is_of_kind(value: object, kind: Any) -> bool:
    if get_origin(kind) is Literal:
        return value in get_args(kind)
    if get_origin(kind) is list:
        return isinstance(value, list) and all(_is_of_kind(x, *get_args(kind)) for x in value)
    # Other programs write a whole float as an integer.
    return isinstance(value, kind) or (isinstance(value, int) and isinstance(0.0, kind))
