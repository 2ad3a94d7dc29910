"""How an agent's `Units` are found: from what the env states, and from a few episodes.

Neither the env's noise nor its bounds tell how large a useful action is: the one may be far too
weak, and the others far too wide. So `probe` tries actions, and sees what they do to the rewards.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Generator, Tensor

from ct_core.envs.env_batch import EnvBatch
from ct_core.envs.problem import finite_bounds
from ct_core.nets import PerSeed, PlainArgs, Units

Networks = Mapping[str, Any]  # `Run.networks`. Those without `Units` are left alone.

EFFECT = 0.5  # the share of the rewards that all the pushes together change, if they are held
CORRECTION = 0.7  # an effect grows as the push or as its square, and this power suits both
LARGEST_FACTOR = 30  # by which one probe changes a push
FIRST_SHARE = 0.01  # of the room between the bounds, for a push where the env has no noise
EARLY_SHARE = 0.33  # of an episode: before an unstable plant has run away
REACH = 2.0  # a state's size, over its RMS distance from the start in that part
ANGLE = 0.25  # an angle's size, as a share of its period
FAR = 10.0  # a plant is unstable if most episodes of the last probe end so many sizes away


def probe(
    networks: Networks,
    envs: EnvBatch,
    generators: Sequence[Generator],
    probes: int,
    stretch: float = 1.0,
) -> Tensor:
    """Play one of a run's first `probes` updates, and set the networks' units from it.

    All but the last correct the pushes. The last moves every action at random by its push, and
    measures the states and the rewards. It then multiplies the pushes by `stretch`, within the
    bounds, for an agent whose actions change too often to have a held one's effect.

    Returns, for each seed, whether the plant has proved unstable. Only the last probe can tell.
    """
    push = first_push(envs).expand(len(generators), 1, -1) if envs.update == 0 else _push(networks)
    if envs.update < probes - 1:
        _store(networks, push=_corrected(push, envs), nominal=envs.u_nominal)
        return push.new_zeros(len(push), dtype=torch.bool)
    shape = envs.copies, push.shape[-1]
    draws = torch.stack([torch.randn(shape, generator=g, device=g.device) for g in generators])
    states = _hold(envs, envs.reset(), envs.u_nominal + push * draws)
    set_units(networks, envs, states, _within(stretch * push, _room(envs)))
    origin, size = _origin_and_size(states.double(), envs)
    distances = ((states[:, :, -1] - origin) / size).square().mean(dim=-1).sqrt()
    return distances.median(dim=1).values > FAR


def action_landmarks(envs: EnvBatch, push: Tensor, args: PlainArgs) -> Tensor:
    """The actions that a plain network's outputs -1, 0 and 1 stand for, of shape (3, m)."""
    if args.probes:
        low = envs.clip(envs.u_nominal - args.reach * push)
        high = envs.clip(envs.u_nominal + args.reach * push)
    else:
        low, high = torch.from_numpy(finite_bounds(*envs.bounds, args.action_limit))
    return torch.stack([low, envs.u_nominal.clamp(low, high), high])


def first_push(envs: EnvBatch) -> Tensor:
    """A guess that is safe to try, (m,): what the env's own noise adds to the action anyway."""
    room = _room(envs)
    noise = envs.exp_noise / math.sqrt(envs.horizon) * torch.ones_like(room)
    otherwise = torch.where(room < math.inf, FIRST_SHARE * room, 1)
    return _within(torch.where(noise > 0, noise, otherwise), room)


def set_units(networks: Networks, envs: EnvBatch, states: Tensor, push: Tensor) -> None:
    """Set the networks' units from the episodes that `envs` has just played.

    `states` are theirs, (seeds, episodes, steps, d), and `push` is (seeds, 1, m).
    """
    origin, size = _origin_and_size(states.double(), envs)
    reward = envs.rewards().abs().sum(dim=2).median(dim=1).values[:, None, None]
    _store(
        networks,
        origin=origin,
        size=size,
        nominal=envs.u_nominal,
        push=push,
        duration=push.new_tensor(envs.horizon),
        latest=push.new_tensor(0 if envs.continuing else envs.horizon),
        reward=torch.where(reward > 0, reward, 1),
    )


def _corrected(push: Tensor, envs: EnvBatch) -> Tensor:
    """Play groups of episodes on one noise: the first rests, and each other holds one push."""
    m = push.shape[-1]
    group = min(m + 1, envs.copies)
    copies = torch.arange(envs.copies, device=push.device)
    is_trial = copies % group > 0
    turns = envs.update * is_trial.sum() + is_trial.cumsum(dim=0) - 1
    pushed = torch.eye(m, device=push.device)[turns % m] * is_trial[:, None]  # (copies, m)
    low, high = envs.bounds
    # Upwards unless there is clearly less room, so that no rounding decides between equal bounds.
    towards_room = torch.where(2 * (high - envs.u_nominal) >= envs.u_nominal - low, 1, -1)
    _hold(envs, envs.reset(twins=group), envs.u_nominal + towards_room * push * pushed)

    rewards = envs.rewards().double()
    at_rest = rewards[:, copies - copies % group]
    # Summed in time, as in a chaotic plant the least push moves rewards from step to step.
    changes = (rewards - at_rest).cumsum(dim=2).abs().amax(dim=2)[:, None] @ pushed.double()
    totals = at_rest.abs().sum(dim=2)[:, None] @ pushed.double()
    # Where no reward has been seen, or none has changed, the push grows as fast as it may.
    shortfall = torch.where((totals > 0) & (changes > 0), EFFECT / m * totals / changes, math.inf)
    factor = (shortfall**CORRECTION).clamp(1 / LARGEST_FACTOR, LARGEST_FACTOR)
    return _within(push * torch.where(pushed.any(dim=0), factor, 1).to(push), _room(envs))


def _origin_and_size(states: Tensor, envs: EnvBatch) -> tuple[Tensor, Tensor]:
    origin = states[:, :, 0].mean(dim=1, keepdim=True)
    played = envs.played()  # an ended episode's state is stale
    steps = min(int(EARLY_SHARE * states.shape[2]) + 2, played.shape[2])
    played = played[:, :, :steps, None].flatten(1, 2)
    squares = played * (states[:, :, :steps].flatten(1, 2) - origin).square()
    size = REACH * (squares.sum(dim=1, keepdim=True) / played.sum(dim=1, keepdim=True)).sqrt()
    size = torch.where(size > 0, size, torch.where(origin != 0, origin.abs(), 1))
    is_angle = envs.periods < math.inf
    return torch.where(is_angle, 0, origin), torch.where(is_angle, envs.periods * ANGLE, size)


def _hold(envs: EnvBatch, start: Tensor, actions: Tensor) -> Tensor:
    """Apply the same actions at every step. Returns the (seeds, copies, steps, d) states."""
    actions = envs.clip(actions)
    states = [start]
    for _ in envs.times:
        states.append(envs.advance(actions))
        if envs.ended:
            break
    return torch.stack(states, dim=2)


def _room(envs: EnvBatch) -> Tensor:
    """From the nominal action to the farther bound."""
    low, high = envs.bounds
    return torch.maximum(high - envs.u_nominal, envs.u_nominal - low)


def _within(push: Tensor, room: Tensor) -> Tensor:
    return torch.where(room > 0, push.minimum(room), 1)


def _all_units(networks: Networks) -> Iterator[list[Units]]:
    """For each network that has some: one `Units` for all the seeds, or one for each."""
    for network in networks.values():
        members = network if isinstance(network, PerSeed) else [network]
        found = [getattr(member, "units", None) for member in members]
        if units := [own for own in found if isinstance(own, Units)]:
            yield units


def _push(networks: Networks) -> Tensor:
    for units in _all_units(networks):
        return torch.cat([own.push.view(-1, 1, own.push.shape[-1]) for own in units])
    raise ValueError("no network has a ct_core.Units as its attribute `units`")


def _store(networks: Networks, **entries: Tensor) -> None:
    """Each of `entries` is (seeds, 1, size), or has fewer axes and holds for all the seeds."""
    seeds = len(entries["push"])
    for units in _all_units(networks):
        for name, values in entries.items():
            by_member = values.expand(seeds, 1, units[0].get_buffer(name).shape[-1])
            for own, rows in zip(units, by_member.chunk(len(units)), strict=True):
                buffer = own.get_buffer(name)
                buffer.copy_(rows.reshape(buffer.shape))
