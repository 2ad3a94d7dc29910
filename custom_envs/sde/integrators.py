"""One step of a control-affine SDE, on a batch of states. Euler's is

    s' = s + [g(s) + h(s) (clip(a) + b)] dt + sigma(s) sqrt(dt) z,      z ~ N(0, I)

The Runge-Kutta step holds sigma(s) dw as a constant force, and follows the drift accurately. It
takes sigma at the start of each substep, as Ito's integral does.

The exploration noise b is added after the clip, which would erase it as dt falls. Under every
integrator clip(a) + b is held over the step, and the reward is r(s, clip(a)) dt. `time` is that of
the step's start.
"""

import math
from typing import NamedTuple

import numpy as np

from custom_envs.checks import Array
from custom_envs.sde.runge_kutta import flow
from custom_envs.sde.system import ControlAffineSystem, matvec
from custom_envs.sde.times import Time, later


class Transition(NamedTuple):
    """One step of N copies."""

    state: Array  # (N, d), after the step
    reward: Array  # (N,): r(s, clip(a)) dt, without the terminal reward
    wiener: Array  # (N, m): the exploration's Wiener path after the step
    info: dict[str, Array]


def transition(
    system: ControlAffineSystem,
    state: Array,
    action: Array,
    normals: Array,
    wiener: Array,
    time: Time = None,
) -> Transition:
    """Advance N copies by dt, given standard `normals`: exploration's m, then sigma's.

    Products go row by row (`matvec`), so a copy's path does not depend on the size of the batch.
    """
    action = clipped(system, action)
    xi, z = normals[:, : system.action_dim], normals[:, system.action_dim :]
    noise = exploration_noise(system, xi, wiener)
    reward, info = reward_and_info(system.at(time), state, action, noise)
    if system.exploration == "wiener":
        wiener = wiener + math.sqrt(system.dt) * xi
    control = action if noise is None else action + noise
    next_state = next_states(system, state, control, math.sqrt(system.dt) * z, action, time)
    return Transition(next_state, reward, wiener, info)


def noisy_step(
    system: ControlAffineSystem, state: Array, action: Array, normals: Array, time: Time
) -> Array:
    """The states of `transition` alone, for clipped actions and exploration without a memory."""
    xi, z = normals[:, : system.action_dim], normals[:, system.action_dim :]
    noise = exploration_noise(system, xi, np.zeros_like(xi))
    control = action if noise is None else action + noise
    return next_states(system, state, control, math.sqrt(system.dt) * z, action, time)


def reward_and_info(
    system: ControlAffineSystem, state: Array, action: Array, noise: Array | None
) -> tuple[Array, dict[str, Array]]:
    """What N steps earn and report, given their clipped actions and their exploration noise."""
    info = {"reward_action_gradient": system.reward_action_gradient(state, action)}
    if noise is not None and system.exploration != "merged":
        info["exploration_noise"] = noise
    return system.reward_rate(state, action) * system.dt, info


def clipped(system: ControlAffineSystem, action: Array) -> Array:
    result: Array = np.minimum(np.maximum(action, system.u_min), system.u_max)  # np.clip is slower
    return result


def exploration_noise(system: ControlAffineSystem, xi: Array, wiener: Array) -> Array | None:
    """b, from standard normals `xi` or the Wiener path before the step; None if sigma holds it."""
    if system.exploration == "wiener":
        return np.asarray(system.exp_noise * wiener)  # section 7.1
    if _merges_noise(system):
        return None
    noise: Array = system.exp_noise / math.sqrt(system.dt) * xi  # N(0, exp_noise^2 / dt), section 3
    return noise


def next_states(
    system: ControlAffineSystem,
    state: Array,
    control: Array,
    dw: Array,
    action: Array | None = None,
    time: Time = None,
) -> Array:
    """The states after dt, under `control` = clip(a) + b. `dw` is N(0, dt), (N, substeps k).

    `action` is clip(a), for a controlled diffusion. By default it is `control`.
    """
    action = control if action is None else action
    if system.integrator == "exact":
        F, G, noise = system.exact_step()
        z = dw / math.sqrt(system.dt)
        return matvec(F, state) + matvec(G, control) + matvec(noise, z)
    if (count := system.substeps) == 1:
        return substep(system, state, control, action, dw, system.dt, time)
    for increment in dw.reshape(len(dw), count, -1).swapaxes(0, 1) / math.sqrt(count):
        state = substep(system, state, control, action, increment, system.dt / count, time)
        time = later(time, system.dt / count)
    return state


def substep(
    system: ControlAffineSystem,
    state: Array,
    control: Array,
    action: Array,
    dw: Array,
    length: float,
    time: Time = None,
) -> Array:
    """One Euler or Runge-Kutta step of this `length`, with (N, k) increments `dw`."""
    now = system.at(time)
    if system.has_controlled_diffusion:
        diffusion = now.controlled_diffusion(state, action)
    elif _merges_noise(system):
        gain = now.control_matrix(state)
        diffusion = merged_diffusion(gain, now.diffusion_matrix(state), system.exp_noise)
    else:
        diffusion = now.diffusion(state)
    jolt = diffusion * dw if diffusion.ndim == 2 else matvec(diffusion, dw)
    if system.integrator == "runge-kutta":
        return system.wrap(flow(system, state, control, jolt / length, length, time))
    velocity = now.drift(state) + matvec(now.control_matrix(state), control)
    return system.wrap(state + velocity * length + jolt)


def _merges_noise(system: ControlAffineSystem) -> bool:
    """Only in a single Euler step is a held b the same as a wider diffusion, of d columns."""
    is_merged = system.exploration == "merged" and system.takes_one_euler_step
    is_square = system.noise_width == system.state_dim
    return is_merged and is_square and not system.has_controlled_diffusion


def merged_diffusion(gain: Array, diffusion: Array, exp_noise: float | Array) -> Array:
    """The symmetric root of exp_noise^2 h h' + sigma sigma' (equation 4), which may be singular."""
    if gain.strides[0] == diffusion.strides[0] == 0:  # one matrix, broadcast: factor it once
        gain, diffusion = gain[:1], diffusion[:1]
    factors = np.concat([exp_noise * gain, diffusion], axis=2)
    # From the SVD of the factors: squaring them first would lose half the digits.
    finite = np.isfinite(factors).all(axis=(1, 2))  # the SVD would raise for the whole batch
    axes, scales, _ = np.linalg.svd(np.where(finite[:, None, None], factors, 0), False)
    scales[~finite] = np.nan
    root: Array = (axes * scales[:, None, :]) @ axes.mT
    return root


def mean_step(system: ControlAffineSystem, state: Array, action: Array, time: Time) -> Array:
    """The step without any noise. It is the mean for one Euler step, and for a linear system."""
    calm = np.zeros((len(state), system.normals_per_step - system.action_dim))
    return next_states(system, state, action, calm, time=time)


def unit_responses(system: ControlAffineSystem, time: Time) -> Array:
    """Where a linear system's step leads from each unit state, each unit input and each unit dw."""
    d, m = system.state_dim, system.action_dim
    state, control, dw = np.hsplit(np.eye(d + system.normals_per_step), [d, d + m])
    return next_states(system, state, control, dw, time=time)
