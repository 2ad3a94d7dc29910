"""The paper's Figures 3 and 4: paths of a deterministic system under two kinds of exploration."""

from collections.abc import Sequence

import gymnasium as gym
import numpy as np
from matplotlib.figure import Figure

from ct_studies.plots import style

PATHS, DT = 8, 0.002
TITLES = {
    "wiener": "Figure 3: a Wiener path added to the action",
    "white": "Figure 4: white noise added to the action",
}


def draw() -> tuple[Figure, list[Sequence[object]]]:
    """Section 7.1's system with a zero policy, and unit noise as in the paper's equations."""
    figure, panels = style.panels(2)
    rows: list[Sequence[object]] = [("exploration", "path", "time", "state")]
    for axes, (scheme, title) in zip(panels, TITLES.items(), strict=True):
        envs = gym.make_vec("ConstantDrift-v0", PATHS, exploration=scheme, dt=DT, exp_noise=1.0)
        states = [envs.reset(seed=0)[0]]
        states += [envs.step(np.zeros((PATHS, 1)))[0] for _ in range(round(1 / DT))]
        paths, times = np.array(states, float)[..., 0], np.arange(len(states)) * DT
        axes.plot(times, paths, linewidth=0.8)
        axes.plot(times, 1 + 0.1 * times, "k--", linewidth=1, label="without exploration")
        variation = (np.diff(paths, axis=0) ** 2).sum(axis=0).mean()
        axes.set(xlabel="time", ylabel="state")
        axes.plot([], [], " ", label=f"mean quadratic variation: {variation:.2g}")
        style.finish(axes, title)
        rows += [(scheme, path, times[k], paths[k, path]) for path, k in np.ndindex(paths.T.shape)]
    for axes in panels:
        axes.set_ylim(panels[-1].get_ylim())
    return figure, rows
