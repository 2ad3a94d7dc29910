"""summary.json: what became of one seed."""

from types import UnionType
from typing import Any, Literal, TypedDict, Union, cast, get_args, get_origin, get_type_hints

from ct_core.storage.run_folder import RunFolder
from ct_core.support import BadInputError
from custom_envs import Kind

Status = Literal["finished", "interrupted", "diverged"]

# What tables and figures call the `optimal_return` of each kind of oracle.
YARDSTICKS = {"exact": "exact optimum", "upper_bound": "upper bound", "best_known": "best known"}

FAR_OFF = 2  # times the yardstick's cost: from there on a policy is not near it, whatever its score

# What tables call the figures of a summary.
TITLES = {
    "undiscounted_return": "undiscounted return",
    "zero_policy_undiscounted": "zero policy undiscounted",
    "return": "return",
    "return_standard_error": "standard error",
    "optimal_return": "optimum",
    "zero_policy_return": "zero policy",
    "score": "score",
    "cost_ratio": "cost ratio",
    "breach_share": "limits broken",
    "oracle_kind": "yardstick",
}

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
        "oracle_kind": Kind | None,
        "zero_policy_return": float | None,
        "zero_policy_action": list[float] | None,
        "score": float | None,
        "cost_ratio": float | None,
        "breach_share": float | None,  # of the episodes, that break a limit
        # The plain sums of the rewards, as other libraries report them. Only for their envs.
        "undiscounted_return": float | None,
        "zero_policy_undiscounted": float | None,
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
    for key, kind in get_type_hints(Summary).items():
        if key not in stored or not _is_of_kind(stored[key], kind):
            raise BadInputError(f"cannot read {folder.summary}: bad or missing {key}")
    return cast(Summary, stored)


def _is_of_kind(value: object, kind: Any) -> bool:
    if get_origin(kind) in (Union, UnionType):
        return any(_is_of_kind(value, option) for option in get_args(kind))
    if get_origin(kind) is Literal:
        return value in get_args(kind)
    if get_origin(kind) is list:
        return isinstance(value, list) and all(_is_of_kind(x, *get_args(kind)) for x in value)
    # Other programs write a whole float as an integer.
    return isinstance(value, kind) or (isinstance(value, int) and isinstance(0.0, kind))
