"""A feature is what sets a problem apart from the plainest. A method lists those that it supports.

So a new feature is refused everywhere, until someone has thought about it there.
"""

from collections.abc import Set

EXITS = "exits"
ANGLES = "angles"
CONTINUING = "continuing"
TIMED_REWARDS = "rewards in time"  # or exits
TIMED_DYNAMICS = "dynamics in time"
CONTROLLED_DIFFUSION = "controlled diffusion"
MERGED = "merged exploration"
WIENER = "wiener exploration"
SENSORS = "sensors"
DELAY = "delay"
RATE_LIMIT = "rate limit"
UNCERTAIN = "uncertain parameters"
SETPOINTS = "setpoints"
LIMITS = "limits"
MEMORY = "memory"

# Those that leave the noise white, and as the action found it. A new feature never joins this set.
OF_PLAIN_NOISE = frozenset({EXITS, ANGLES, CONTINUING, TIMED_REWARDS, TIMED_DYNAMICS})
HIDING = frozenset({SENSORS, DELAY, RATE_LIMIT, UNCERTAIN})  # a part of the state is not observed
OF_REAL_PLANTS = HIDING | {SETPOINTS, LIMITS, MEMORY}


def refuse_unsupported(features: Set[str], supported: Set[str], method: str) -> None:
    """Raise a ValueError that names each of the `features` which `method` does not support."""
    if others := sorted(features - supported):
        raise ValueError(f"{method} does not support {' or '.join(map(repr, others))}")
