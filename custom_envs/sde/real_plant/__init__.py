"""The keywords of a real plant. Each is a transform, and this is the order in which they apply."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from custom_envs.checks import Array
from custom_envs.sde import features
from custom_envs.sde.real_plant.delay import Delay, delayed
from custom_envs.sde.real_plant.limits import Limits, exceeds_risk, limited
from custom_envs.sde.real_plant.memory import Memory, remembered
from custom_envs.sde.real_plant.parameters import Parameters
from custom_envs.sde.real_plant.rate_limit import RateLimit, rate_limited
from custom_envs.sde.real_plant.sensors import Sensors, sensed
from custom_envs.sde.simulator import Simulator, Transform
from custom_envs.sde.system import ControlAffineSystem
from custom_envs.sde.wiener import WienerExploration

Transformer = Callable[[Simulator], Simulator]

_OF_SENSORS = "measured", "measurement", "sensor_noise"
_OF_LIMITS = "state_min", "state_max", "risk"
KEYWORDS = (*_OF_SENSORS, *_OF_LIMITS, "delay", "rate_limit", "uncertain", "setpoints", "memory")


def simulator_of(
    system: ControlAffineSystem, transforms: Sequence[Transformer], given: Mapping[str, Any]
) -> Simulator:
    """`given` has some of the `KEYWORDS`. What only observes comes last, for `InView`."""
    simulator = Parameters(system) if system.parameters else Simulator(system)
    simulator = delayed(simulator, given.get("delay", 0))
    for transform in transforms:
        simulator = transform(simulator)
    simulator = rate_limited(simulator, given.get("rate_limit", np.inf))
    if system.exploration == "wiener" and np.any(system.exp_noise):
        simulator = WienerExploration(simulator)
    simulator = limited(simulator, *map(given.get, _OF_LIMITS))
    simulator = sensed(simulator, *map(given.get, _OF_SENSORS))
    return remembered(simulator, given.get("memory"))


class InView(Transform):
    """A problem without its sensors and its memory, whose whole state is observed.

    That includes the parameters and the waiting actions. It is how the problem's own state begins.
    """

    feature = "the whole state in view"

    def __init__(self, problem: Simulator) -> None:
        while isinstance(problem, Memory | Sensors):
            problem = problem.inner
        super().__init__(problem)
        self.features -= features.HIDING
        self.takes_any_clock = problem.takes_any_clock
        others = self.state_size - self.system.state_dim
        self.periods = np.append(self.system.periods, np.full(others, np.inf))

    def observe(self, state: Array) -> Array:
        return state
