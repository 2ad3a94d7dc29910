"""Where Euler's step gives another plant than the one that the user wrote down.

A step h multiplies a mode lambda by |1 + lambda h|, where the SDE does by exp(Re lambda h). That
hits fast real poles and lightly damped pairs alike.
"""

import numpy as np
from numpy.typing import NDArray

from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.sde.system import ControlAffineSystem

LARGEST_EXCESS = 1.1  # over an episode, for a mode that does not decay in the SDE either


@np.errstate(all="ignore")
def euler_instability(system: ControlAffineSystem) -> str | None:
    """What Euler's step does to the worst mode of the drift at the start, and what cures it."""
    if system.integrator != "euler" or (jacobian := _jacobian(system)) is None:
        return None
    modes = np.linalg.eigvals(jacobian).astype(complex)
    if not (spoiled := _spoiled(system, modes, system.substeps)).any():
        return None
    growth = np.where(spoiled, _log_growth(system, modes, system.substeps), -np.inf)
    mode = modes[growth.argmax()]
    name = f"{mode.real:.3g}" + (f" +- {abs(mode.imag):.3g}i" if mode.imag else "")
    effect = "turns a stable mode into a growing one" if mode.real < 0 else "amplifies a mode"
    counts = (n * 10**power for power in range(5) for n in (1, 2, 5))
    counts = (n for n in counts if system.substeps < n <= checks.MAX_SUBSTEPS)
    enough = next((n for n in counts if not _spoiled(system, modes, n).any()), None)
    cures = ['integrator="exact" (--integrator exact)'] * (system.linear_dynamics() is not None)
    cures.append(
        f"substeps={enough} (--substeps {enough}) or more"
        if enough
        else "a smaller dt with more substeps"
    )
    return (
        f"Euler's step of {system.dt / system.substeps:g} {effect}: over an episode it multiplies "
        f"the mode {name} by {_factor(growth.max())}, where the SDE does by "
        f"{_factor(mode.real * system.steps * system.dt)}. Returns and optima are then those of "
        f"another plant. Use {', or '.join(cures)}"
    )


def _log_growth(system: ControlAffineSystem, modes: NDArray[np.complex128], count: int) -> Array:
    """The logarithm of each mode's factor over an episode, with `count` substeps."""
    return np.asarray(system.steps * count * np.log(np.abs(1 + modes * system.dt / count)))


def _spoiled(
    system: ControlAffineSystem, modes: NDArray[np.complex128], count: int
) -> NDArray[np.bool_]:
    growth = _log_growth(system, modes, count)
    excess = growth - np.maximum(modes.real, 0) * system.steps * system.dt
    decays = modes.real < -1e-6 * np.abs(modes)  # by more than an eigenvalue's rounding
    allowed = np.where(decays, 1e-9, np.log(LARGEST_EXCESS))
    return np.asarray(excess > np.maximum(allowed, np.log(system.tolerated_growth)))


def _jacobian(system: ControlAffineSystem) -> Array | None:
    """dg/ds at the mean start, or None if it has none there."""
    if (linear := system.linear_dynamics()) is not None:
        return linear.A
    start, estimates = system.x0_mean, []
    size = np.maximum(np.abs(start), system.x0_std)
    for share in (1e-4, 1e-6):
        offsets = np.diag(share * np.where(size > 0, size, 1))
        try:
            above, below = np.split(system.drift(np.concat([start + offsets, start - offsets])), 2)
            estimates.append((above - below).T / (2 * np.diag(offsets)))
        except Exception:  # the first reset reports a faulty drift, by name
            return None
    wide, narrow = estimates
    # At a jump, such as dry friction's, the two differ a hundredfold.
    smooth = np.abs(wide - narrow).max() <= 0.01 * np.abs(wide).max() < np.inf
    return np.asarray(wide) if smooth and wide.shape == offsets.shape else None


def _factor(logarithm: float) -> str:
    return f"{np.exp(logarithm):.5g}" if abs(logarithm) < 700 else f"exp({logarithm:.3g})"
