"""One episode in float64, with the noise that drove it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.interfaces import AnyEnv, plain_env, supported_system
from custom_envs.sde import ALL, ControlAffineSystem, Paths, features

SUPPORTED = frozenset({features.ANGLES, features.MERGED, features.WIENER})


class Episode(NamedTuple):
    """Each array has the step first. With one state and one action, that is its only axis."""

    times: Array
    states: Array  # before the step
    reward_rates: Array  # the last one includes the terminal reward / dt
    exploration_noise: Array  # b; zero under "merged" exploration
    normals: Array  # z, the standard normal draws of the diffusion


def euler_system(env: AnyEnv) -> ControlAffineSystem:
    """The system behind `env`, or a ValueError unless each of its steps is one Euler step."""
    system = supported_system(env, "the one-step theory", SUPPORTED)
    if not system.takes_one_euler_step:
        raise ValueError(
            "the theory covers integrator='euler' with substeps=1, but the env has "
            f"integrator={system.integrator!r} and substeps={system.substeps}: make it "
            "with integrator='euler'"
        )
    if system.noise_width != system.state_dim:
        raise ValueError("the theory covers a diffusion with one column for each state")
    return system


def play(env: AnyEnv, policy: Callable[[Array], Array], seed: int) -> Episode:
    """The episode after `env.reset(seed=seed)`, on unrounded states. `env` is left untouched.

    `policy` maps states (N, d) to actions (N, m). If m = 1 they may be (N,), as those of an actor's
    `LinearizedNetwork` are.
    """
    system = euler_system(env)
    m = system.action_dim
    path = Paths(plain_env(env).simulator, 1, observe_time=False)
    generators = [np.random.default_rng(checks.integer("seed", seed, 0))]
    path.restart(ALL, generators)
    rows = []
    for step in range(system.steps):
        state = path.state.copy()
        normals = path.next_normals()[0, m:]
        if np.size(action := policy(state)) != m:
            raise ValueError(f"the policy must give {m} actions for a state, not {np.size(action)}")
        reward, _, info = path.advance(ALL, generators, np.reshape(action, (1, m)))
        noise = info["exploration_noise"][0] if "exploration_noise" in info else np.zeros(m)
        rows.append((step * system.dt, state[0], reward.item() / system.dt, noise, normals))
    columns = map(np.array, zip(*rows, strict=True))
    return Episode(*(map(np.ravel, columns) if system.state_dim == m == 1 else columns))
