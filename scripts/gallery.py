"""The pictures in docs/family.md: a frame of each built-in system, beside its optimal policy."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure

import ct_core
from ct_core.support import say
from ct_studies.output import save_figure
from custom_envs import BUILT_IN_SYSTEMS, Oracle, Traits, optimal_control
from custom_envs.checks import Array
from custom_envs.interfaces import VectorReplay
from custom_envs.rendering.pictures import broken_at_wraps, names_of
from custom_envs.sde import ControlAffineSystem

PATHS = 12
FRAME_AT = 0.7  # of the episode


@dataclass
class Gallery:
    """Draw each built-in system under its optimal policy, as ENV_ID.png."""

    out: Path = Path("docs/images")
    """the folder for the pictures"""
    env_ids: tuple[str, ...] = tuple(BUILT_IN_SYSTEMS)
    """the systems to draw"""

    def run(self) -> None:
        self.out.mkdir(parents=True, exist_ok=True)
        for env_id in self.env_ids:
            save_figure(file := self.out / f"{env_id}.png", draw(env_id))
            say(f"Saved {file}")


def draw(env_id: str) -> Figure:
    envs: Any = gym.make_vec(env_id, PATHS, render_mode="rgb_array")
    system = envs.system
    oracle = optimal_control(envs)
    replay = VectorReplay(envs, Traits.of(envs.single_env), range(PATHS))
    states = []
    for move in replay.play(oracle.policy):
        states.append(move.states)
        if move.step + 1 == round(FRAME_AT * system.steps):
            frame = envs.render()[0]
    paths = np.array([*states, replay.observations])

    height, width = frame.shape[:2]
    figure = Figure((1.6 * width / 96, height / 96), dpi=96)
    figure.figimage(frame, zorder=-1)
    axes = figure.add_axes((0.68, 0.13, 0.3, 0.78))
    if paths.shape[2] <= 2 and system.action_dim == 1 and not system.has_controlled_diffusion:
        _draw_policy(axes, system, oracle, paths)
    else:
        is_named = system.state_names is not None or system.u_nominal.any()  # so in several units
        axes.plot(
            np.arange(len(paths)) * system.dt,
            paths[..., 0] if is_named else np.linalg.norm(paths, axis=2),
            color="0.15",
            linewidth=0.6,
        )
        axes.set(
            xlabel="time", ylabel=envs.simulator.labels[0] if is_named else "norm of the state"
        )
        axes.set_title(
            f"{PATHS} paths of the yardstick ({oracle.kind.replace('_', ' ')})", fontsize=10
        )
    return figure


def _draw_policy(axes: Axes, system: ControlAffineSystem, oracle: Oracle, paths: Array) -> None:
    """The action over time and one state, or over two states at t = 0, under (k, N, d) `paths`."""
    low = paths.min(axis=(0, 1))
    high = paths.max(axis=(0, 1))
    is_angle = np.isfinite(system.periods)
    centre = np.where(is_angle, 0, (low + high) / 2)
    reach = np.where(is_angle, system.periods / 2, 0.65 * (high - low))
    lines = centre[:, None] + np.outer(reach, np.linspace(-1, 1, 161))
    names = names_of(system)[0]
    times = np.arange(system.steps + 1) * system.dt
    if system.state_dim == 1:
        x, y = np.meshgrid(times[:-1] + system.dt / 2, lines[0])
        actions = oracle.policy(y.reshape(-1, 1), x.ravel())
        axes.plot(times, paths[..., 0], color="0.15", linewidth=0.6)
        axes.set(xlabel="time", ylabel=names[0])
    else:
        x, y = np.meshgrid(*lines)
        actions = oracle.policy(np.column_stack([x.ravel(), y.ravel()]), 0)
        for path in paths.swapaxes(0, 1):
            axes.plot(*broken_at_wraps(path, system.periods).T, color="0.15", linewidth=0.6)
        axes.plot(*paths[0].T, ".", color="0.15")
        axes.set(xlabel=names[0], ylabel=names[1])
    # The largest actions, just before a terminal cost, would wash out all the others.
    nominal = float(system.u_nominal[0])
    norm = CenteredNorm(nominal, float(np.quantile(np.abs(actions - nominal), 0.95)))
    mesh = axes.pcolormesh(x, y, actions.reshape(x.shape), cmap="coolwarm", norm=norm)
    axes.figure.colorbar(mesh, ax=axes, extend="both")
    when = "" if system.state_dim == 1 else " at t = 0"
    axes.set_title(f"optimal action{when}, and {PATHS} paths", fontsize=10)


if __name__ == "__main__":
    with ct_core.exit_status_for_errors():
        ct_core.parse_flags(Gallery).run()
