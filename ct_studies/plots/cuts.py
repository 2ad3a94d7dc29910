"""A line through the states that episodes visit, along which a function is drawn."""

import numpy as np

from custom_envs.checks import Array

RARE = 0.01  # the share of the states at each end that is left out, such as a runaway's


def cut_through(visited: Array, anchors: Array, coordinate: int, points: int) -> Array:
    """(points, d) states that differ in one coordinate, through the most central of `anchors`.

    The line reaches as far as the half of the (N, d) `visited` states that lies nearest to it.
    """
    spread = np.ptp(np.quantile(visited, [0.25, 0.75], axis=0), axis=0)
    weights = 1 / np.where(spread > 0, spread, np.inf)
    from_the_middle = np.abs(anchors - np.median(anchors, axis=0)) @ weights
    anchor = anchors[from_the_middle.argmin()]

    weights[coordinate] = 0
    from_the_line = np.abs(visited - anchor) @ weights
    near = visited[from_the_line <= np.median(from_the_line), coordinate]
    ends = [*np.quantile(near, [RARE, 1 - RARE]), anchor[coordinate]]
    margin = 0 if np.ptp(ends) else 1  # for a coordinate that never moves
    states = np.tile(anchor, (points, 1))
    states[:, coordinate] = np.linspace(min(ends) - margin, max(ends) + margin, points)
    return states
