"""One step of a control-affine SDE, on a batch of states. Euler's is

    s' = s + [g(s) + h(s) (clip(a) + b)] dt + sigma(s) sqrt(dt) z,      z ~ N(0, I)

The Runge-Kutta step holds sigma(s) dw as a constant force, and follows the drift accurately. It
takes sigma at the start of each substep, as Ito's integral does.

The exploration noise b is added after the clip, which would erase it as dt falls. Under every
integrator clip(a) + b is held over the step, and the reward is r(s, clip(a)) dt. `time` is that of
the step's start.
"""

import math

import numpy as np

from custom_envs.checks import Array
from custom_envs.sde.adaptive import adaptive_step
from custom_envs.sde.rows import jolts, matvec
from custom_envs.sde.runge_kutta import flow
from custom_envs.sde.system import ControlAffineSystem
from custom_envs.sde.times import Time, later


def noisy_step(
    system: ControlAffineSystem, state: Array, action: Array, normals: Array, time: Time
) -> Array:
    """The states after dt, given clipped actions and standard normals: exploration's m, sigma's.

    Products go row by row (`matvec`), so a copy's path does not depend on the size of the batch.
    """
    control = action if _merges_noise(system) else action + exploration_noise(system, normals)
    dw = math.sqrt(system.dt) * normals[:, system.action_dim :]
    return next_states(system, state, control, dw, action, time)


def exploration_noise(system: ControlAffineSystem, normals: Array) -> Array:
    """b ~ N(0, exp_noise^2 / dt), as in section 3, from a step's normals."""
    noise: Array = system.exp_noise / math.sqrt(system.dt) * normals[:, : system.action_dim]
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
        F, G, noise = system.exact_step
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
    """One step of this `length`, with (N, k) increments `dw`."""
    if system.integrator == "adaptive":
        return adaptive_step(system, state, control, action, dw, length, time)
    now = system.at(time)
    if _merges_noise(system):
        gain = now.control_matrix(state)
        diffusion = merged_diffusion(gain, now.diffusion_matrix(state), system.exp_noise)
    else:
        diffusion = now.sigma(state, action)
    jolt = jolts(diffusion, dw)
    if system.integrator == "runge-kutta":
        return system.wrap(flow(system, state, control, jolt / length, length, time))
    return system.wrap(state + now.velocity(state, control) * length + jolt)


def _merges_noise(system: ControlAffineSystem) -> bool:
    """Only in a single Euler step is a held b the same as a wider diffusion, of d columns."""
    if system.exploration != "merged" or not system.takes_one_euler_step:
        return False
    return system.noise_width == system.state_dim and not system.has_controlled_diffusion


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
