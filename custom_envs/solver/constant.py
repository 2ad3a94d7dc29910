"""The best action to hold, which is the zero policy where the nominal one had to be guessed."""

import numpy as np

from custom_envs.checks import Array
from custom_envs.solver.guesses import action_sizes
from custom_envs.solver.testbed import Testbed

POPULATION, ELITE, ROUNDS, PATHS = 32, 6, 12, 32
FIRST_SCALES = np.geomspace(0.01, 10, POPULATION)  # the first round tries sizes far from the guess


def best_constant(testbed: Testbed) -> Array:
    """A cross-entropy search: sample, keep the best few, and sample around those."""
    best = mean = testbed.simulator.system.u_nominal
    spread = action_sizes(testbed) * FIRST_SCALES[:, None]
    for _ in range(ROUNDS):
        samples = mean + spread * testbed.rng.standard_normal((POPULATION, testbed.action_dim))
        samples[:2] = best, mean
        samples = testbed.clipped(samples)
        elite = samples[np.argsort(-_returns(testbed, samples))[:ELITE]]
        # Around the old mean, so that a search that is still moving keeps its stride.
        spread = np.sqrt(np.square(elite - mean).mean(axis=0))
        best, mean = elite[0], elite.mean(axis=0)
    return best


def _returns(testbed: Testbed, actions: Array) -> Array:
    held = actions[:, None].repeat(PATHS, axis=1)
    played = testbed.play(lambda *_: held, PATHS, len(actions), record=False)
    return np.asarray(played.returns.mean(axis=1))
