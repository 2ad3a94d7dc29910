"""All that is known of older formats. Each function brings one file's content up to the present.

Format 1 had no scores.csv and no sources.json, and their readers take a missing file as empty.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ct_core.flags import Sizes
from ct_core.nets import Units
from ct_core.storage.states import as_it_was, state_of
from custom_envs.sde import OPERATING_POINT

Content = dict[str, Any]

# Of the whole folder. config.json carries it for the CSV files too.
FORMAT_VERSION = 4

# The value that a keyword has, in effect, in a run from before it existed.
IMPLIED_KEYWORDS: Content = {"integrator": "euler", "substeps": 1, "continuing": False}
IMPLIED_KEYWORDS |= dict.fromkeys(
    ("N", "Cz", "Dz", "setpoint", "noise_dt", "transforms", *OPERATING_POINT)
)
# What the defaults were in formats 1 and 2.
_FORMER_DEFAULTS = {"beta": 0.1, "integrator": "euler"}
# The settings of those formats' peers that had no flag, and are not today's defaults.
_FORMER_PEERS: dict[object, Content] = {
    "ppo": {
        "probes": 0,
        "minibatch": 64,
        "log_std_init": 0.0,
        "sde_sample_freq": 4,
    },
    "sac": {
        "probes": 0,
        "minibatch": 256,
        "gradient_steps": 1,
        "n_steps": 1,
        "learning_starts": 100,
        "first_ent_coef": 1.0,
        "tau": 0.005,
    },
}
_UNITS = "origin", "size", "nominal", "push", "duration", "latest", "reward"


def config(content: Content, version: int, action_dim: Callable[[], int]) -> Content:
    if content.get("agent") == "ct_ac_martingale" and content.pop("infinite_width", False):
        # Its limit was a network, whose units were a quadrature's nodes for each output.
        with contextlib.suppress(KeyError, TypeError):
            content["width"] = content.pop("nodes") * action_dim()
    if version >= 3:
        return content
    if content.get("agent") in ("ct_ac_martingale", "ct_q_learning"):
        content = {"probes": 1} | content  # its first update set its units
    if content.get("agent") in _FORMER_PEERS:
        content = _FORMER_PEERS[content["agent"]] | content
    stored = content.get("env_keywords")
    # An env that was given no integrator took one Euler step, whatever its dynamics.
    step = {"integrator": "euler", "substeps": 1, "is_automatic": False}
    keywords = {"beta": content.get("beta")} | (stored if isinstance(stored, dict) else {})
    return content | {"env_keywords": keywords, "env_step": step}


def checkpoint(content: Content, version: int) -> Content:
    agent = content.get("agent")
    if version == 1:
        content = content | {"roles": ["actor", "critic"], "kept": {}}  # it had nothing else
    with contextlib.suppress(KeyError, TypeError, AttributeError, IndexError, RuntimeError):
        # A user's own agent may bear one of these names. The reader reports any damage.
        if version == 1 and agent == "ct_ac_martingale":
            content |= _with_newer_buffers(content["actor"], content["critic"])
        if version < 3 and agent in _WITH_UNITS:
            content = content | _WITH_UNITS[agent](content)
        if agent == "ct_ac_martingale" and "critic" in content:  # a snapshot has the actor alone
            content = content | {"critic": _as_wide_as(content["actor"], content["critic"])}
        if version < 4 and agent == "ct_q_learning":
            content = content | {role: _with_squares(content[role]) for role in content["roles"]}
            _add_anchor(content)
        if version < 4 and agent in ("ct_ac_martingale", "ct_q_learning"):
            shape = (1, 1, 1) if agent == "ct_ac_martingale" else ()
            content["actor"]["is_unstable"] = torch.zeros(shape, dtype=torch.bool, device="cpu")
        if version < 4 and agent == "ct_ac_model_based":
            content = content | {role: _as_controller(content, role) for role in content["roles"]}
    return content


def _with_squares(state: Content) -> Content:
    """q-learning read a scaled state z as asinh(2 z). Now it reads 3 asinh(z / 3), and a square."""
    is_angle = state["frequency"] > 0
    factors = torch.cat([torch.where(is_angle, 1, 1 / 3), is_angle])
    weight = state["layers.0.weight"]
    weight = weight * pad(factors, (0, weight.shape[1] - len(factors)), value=1)
    return state | {"layers.0.weight": weight, "units.size": state["units.size"] / 6}


def _add_anchor(content: Content) -> None:
    """q-learning's caution held the policy near 0. Now it is held near the actor's last outputs."""

    def longer(rows: Tensor) -> Tensor:
        return torch.cat([rows, rows.new_zeros(content["action_dim"], *rows.shape[1:])])

    for index, name in ((4, "layers.4.weight"), (5, "layers.4.bias")):
        content["actor"][name] = longer(content["actor"][name])
        _change_moments(content, index, longer)


def _change_moments(content: Content, index: int, change: Callable[[Tensor], Tensor]) -> None:
    """What q-learning's Adam keeps for one tensor: the actor's are 0 to 5, the critic's 6 to 11."""
    moments = content["kept"].get("learner", {}).get("adam", {}).get("state", {})
    if index in moments:
        moments[index] |= {name: change(moments[index][name]) for name in ("exp_avg", "exp_avg_sq")}


def _as_controller(content: Content, role: str) -> Content:
    """The model-based agent's networks were sums of C_k (D_k.x) tanh'(W_k.x), in their units."""
    arrays = as_it_was(content[role]["_extra_state"])
    units = {name: content[role][f"units.{name}"].double().numpy() for name in _UNITS}
    width, inputs, outputs = arrays["displacement"].shape
    offset, scale = (units["nominal"], units["push"]) if role == "actor" else (0, units["reward"])
    weights = np.zeros((1 + width, inputs, outputs))
    weights[0, -1] = offset
    weights[1:] = scale * arrays["head"][:, None, None] * arrays["displacement"]
    state = {
        "origin": units["origin"],
        "size": units["size"],
        "periods": arrays["periods"],
        "horizon": units["duration"].item() if units["latest"] else math.inf,
        "latest": units["latest"].item(),
        "gates": arrays["first_layer"].repeat(inputs, axis=1),
        "factors": np.tile(np.arange(inputs), width),
        "weights": weights.reshape(1, -1, outputs),
        "bounds": np.outer([-np.inf, np.inf], np.ones(outputs)),
    }
    return {"_extra_state": state_of(role, state)}


def _as_wide_as(actor: Content, critic: Content) -> Content:
    """The martingale limit's critic had fewer units. Copies of them have its values and kernel."""
    copies = actor["head"].shape[-1] // critic["head"].shape[-1]
    if copies <= 1:
        return critic
    weights = {name: critic[name].tile(copies) for name in ("first_layer", "head", "displacement")}
    return critic | weights | {"displacement": weights["displacement"] / math.sqrt(copies)}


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


def _units(content: Content, seeds: int | None = None, /, **entries: Tensor) -> Content:
    """The stored `Units` of a network. They change nothing but for `entries`."""
    units = Units(Sizes(content["state_dim"], content["action_dim"]), seeds)
    for name, values in entries.items():
        units.get_buffer(name).copy_(values)
    return dict(units.state_dict(prefix="units."))


def _time(horizon: Tensor, has_clock: Tensor) -> dict[str, Tensor]:
    """The units of a network that read t / horizon even beyond the horizon, or else no time."""
    if has_clock:
        return {"duration": horizon}
    return {"latest": torch.zeros_like(horizon)}


def _martingale_with_units(content: Content) -> Content:
    """Its networks read (s, t clock, 1) / units, and the actor gave the plant's own actions."""
    usual = content["probe"]["actor"].abs().median(dim=1, keepdim=True).values
    push = torch.where(usual > 0, usual, 1)  # for a resumed run, whose least noise follows it
    networks = {}
    for role in ("actor", "critic"):
        state = dict(content[role])
        units = state.pop("units")
        time = _time(units[..., -2:-1], state.pop("clock"))
        networks[role] = state | _units(content, 1, size=units[..., :-2], push=push, **time)
    actor = networks["actor"]
    actor |= {"head": actor["head"] / push.mT, "dither": actor["dither"] / push}
    # It forgot its first return once it had gained, and kept no best actor.
    actor["first_return"] = actor.pop("return_to_beat")
    has_gained = actor["first_return"] < -1e37
    actor["best_return"] = torch.where(has_gained, actor["last_return"], -1e38)
    actor["best_displacement"] = has_gained * actor["displacement"]
    return networks


def _q_learning_with_units(content: Content) -> Content:
    """Its actions were scaled to [-1, 1], and its networks had no bumps in time."""
    bumps = 0, 32  # the padding for their weights
    actor = dict(content["actor"])
    actions = {"nominal": actor.pop("centre"), "push": actor.pop("half_range")}
    actor["bounds"] = torch.tensor([[-1.0], [1.0]]).repeat(1, content["action_dim"])
    critic = dict(content["critic"])
    for state in (actor, critic):
        clock = state.pop("clock")
        states = {"origin": state.pop("shift"), "size": 2 * state.pop("unit")}  # for its gain
        state |= _units(content, **states, **actions, **_time(1 / clock, clock))
        state["layers.0.weight"] = pad(state["layers.0.weight"], bumps)
    for first_layer in (0, 6):
        _change_moments(content, first_layer, lambda moments: pad(moments, bumps))
    return {"actor": actor, "critic": critic}


def _model_based_with_units(content: Content) -> Content:
    """Its networks shifted and scaled an angle's sine and cosine too. Now their weights do that."""
    d = content["state_dim"]
    migrated = {"kept": content["kept"] | {"model": content["kept"]["model"] | _units(content)}}
    for role in ("actor", "critic"):
        arrays = dict(content[role]["_extra_state"])
        shift = arrays.pop("shift")["value"]
        *scales, horizon = arrays.pop("units")["value"]
        scale = torch.stack(scales)
        is_angle = pad(arrays["periods"]["value"] < math.inf, (0, len(shift) - d), value=True)
        # The old inputs are `change` times the new ones, whose last is the constant 1.
        change = pad(torch.where(is_angle, 1 / scale, 1), (0, 2), value=1).diag()
        change[:-2, -1] = torch.where(is_angle, -shift / scale, 0)
        for name in ("first_layer", "displacement"):
            weights = arrays[name]["value"]
            arrays[name] = arrays[name] | {"value": (change.T @ weights.double()).to(weights)}
        time = _time(horizon, horizon < math.inf)
        units = _units(content, origin=shift[:d], size=scale[:d], **time)
        migrated[role] = {"_extra_state": arrays} | units
    return migrated


def _peer_with_units(content: Content) -> Content:
    """Its outputs from -1 to 1 spanned the bounds evenly."""
    actor = dict(content["kept"]["actor"])
    low, high = actor.pop("bounds")
    actor |= _units(content) | {"landmarks": torch.stack([low, (low + high) / 2, high])}
    return {"kept": content["kept"] | {"actor": actor}}


_WITH_UNITS: dict[object, Callable[[Content], Content]] = {
    "ct_ac_martingale": _martingale_with_units,
    "ct_q_learning": _q_learning_with_units,
    "ct_ac_model_based": _model_based_with_units,
    "ppo": _peer_with_units,
    "sac": _peer_with_units,
}


def summary(content: Content, version: int) -> Content:
    if version == 1:  # it had no notes at first, and knew no best known yardstick
        kind = "exact" if content.get("oracle_exact") else "upper_bound"
        known = None if content.get("optimal_return") is None else kind
        content = {"notes": [], "oracle_kind": known} | content
    if version < 3:
        unknown = "undiscounted_return", "zero_policy_undiscounted", "zero_policy_action"
        content = dict.fromkeys(unknown) | content
    return content if version >= 4 else {"breach_share": None} | content


def scores(lines: list[list[str]]) -> list[list[str]]:
    """The header and the rows of scores.csv, which had no cost ratio in format 2."""
    header, *rows = lines
    return lines if "cost_ratio" in header else [[*header, "cost_ratio"], *([*r, ""] for r in rows)]


def former_identity(flags: Content) -> Content:
    """The flags from which an older sweep named a cell: those that were not at their defaults."""
    return {name: x for name, x in flags.items() if _FORMER_DEFAULTS.get(name, ...) != x}
