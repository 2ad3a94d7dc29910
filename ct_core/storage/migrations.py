"""All that is known of older formats. Each function brings one file's content up to the present.

Format 1 had no scores.csv and no sources.json, and their readers take a missing file as empty.
"""

import contextlib
from typing import Any

import torch

from custom_envs.sde import OPERATING_POINT

Content = dict[str, Any]

# Of the whole folder. config.json carries it for the CSV files too.
FORMAT_VERSION = 3

# The value that a keyword has, in effect, in a run from before it existed.
IMPLIED_KEYWORDS: Content = {"integrator": "euler", "substeps": 1, "continuing": False}
IMPLIED_KEYWORDS |= dict.fromkeys(("N", "Cz", "Dz", "setpoint", "noise_dt", *OPERATING_POINT))
# What the defaults were in formats 1 and 2.
_FORMER_DEFAULTS = {"beta": 0.1, "integrator": "euler"}


def config(content: Content, version: int) -> Content:
    if version >= 3:
        return content
    stored = content.get("env_keywords")
    # An env that was given no integrator took one Euler step, whatever its dynamics.
    step = {"integrator": "euler", "substeps": 1, "is_automatic": False}
    keywords = {"beta": content.get("beta")} | (stored if isinstance(stored, dict) else {})
    return content | {"env_keywords": keywords, "env_step": step}


def checkpoint(content: Content, version: int) -> Content:
    if version > 1:
        return content
    content = content | {"roles": ["actor", "critic"], "kept": {}}  # it had nothing else
    if content.get("agent") != "ct_ac_martingale":
        return content
    with contextlib.suppress(KeyError, TypeError, AttributeError):  # its reader reports damage
        content |= _with_newer_buffers(content["actor"], content["critic"])
    return content


def _with_newer_buffers(actor: Content, critic: Content) -> Content:
    """The martingale agent's networks, with a clock, and with safeguards that have seen nothing."""
    one = torch.ones(1, 1, 1, dtype=torch.float32, device="cpu")
    unknown_return = -1e38
    newer = {
        "clock": one,
        "recent_steps": torch.zeros_like(actor["displacement"]),
        "log_pace": one.new_zeros(1, 1, 2),
        "dither": one.new_zeros(1, 1, actor["head"].shape[1]),
        "last_return": unknown_return * one,
        "usual_error": 0 * one,
        "return_to_beat": unknown_return * one,
        "setbacks": 0 * one,
    }
    return {"actor": newer | actor, "critic": {"clock": one} | critic}


def summary(content: Content, version: int) -> Content:
    if version == 1:  # it had no notes at first, and knew no best known yardstick
        kind = "exact" if content.get("oracle_exact") else "upper_bound"
        known = None if content.get("optimal_return") is None else kind
        content = {"notes": [], "oracle_kind": known} | content
    if version < 3:
        unknown = "undiscounted_return", "zero_policy_undiscounted", "zero_policy_action"
        content = dict.fromkeys(unknown) | content
    return content


def scores(lines: list[list[str]]) -> list[list[str]]:
    """The header and the rows of scores.csv, which had no cost ratio in format 2."""
    header, *rows = lines
    return lines if "cost_ratio" in header else [[*header, "cost_ratio"], *([*r, ""] for r in rows)]


def former_identity(flags: Content) -> Content:
    """The flags from which an older sweep named a cell: those that were not at their defaults."""
    return {name: x for name, x in flags.items() if _FORMER_DEFAULTS.get(name, ...) != x}
