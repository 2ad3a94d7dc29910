"""How far an unstable plant has run away at each step of a batch."""

import torch
from torch import Tensor

from ct_core.envs.env_batch import EnvBatch

START = 0.1  # the share of an episode whose costs are the measure for the later ones
GROWTH = 10.0  # a plant has run away once the median cost has grown so many times
PATIENCE = 0.5  # the share of the training that goes to taming an unstable plant


def is_taming(envs: EnvBatch, updates: int) -> bool:
    """Whether it is early in a run. Later all steps count, as the optimum's costs may grow too."""
    return envs.update < PATIENCE * updates


def runaway_excess(envs: EnvBatch) -> Tensor:
    """For the episodes just played, the costs over those of a runaway, at least 1: (seeds, steps).

    The last steps of a runaway outweigh all the others, and no action there can bring it back. An
    agent that discounts them learns to hold the plant for a short time, and then for ever longer.
    """
    costs = -envs.rewards().median(dim=1).values
    costs[:, -1] = 0  # a terminal reward is no rate
    worst_yet = costs.cummax(dim=1).values
    limit = GROWTH * worst_yet[:, int(START * costs.shape[1]), None].abs()
    return torch.where((worst_yet > limit) & (limit > 0), worst_yet / limit, 1)
