"""What a plain network reads and what its outputs mean, the same for our TD3 and for its peers."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
import tyro
from torch import Tensor, nn

from ct_core.flags import CommonArgs, Sizes
from custom_envs import Traits


@dataclass
class PlainArgs(CommonArgs):
    """The flags of an agent with plain networks, and with actions between -1 and 1."""

    probes: int | None = None
    """updates that find the useful actions; None means 1 to 6, or 0 on another library's env"""
    reach: float = 20.0
    """with probes: the farthest action, over the push that matters if it is held for an episode"""
    action_limit: float = 10.0
    """without probes: the bound on an action that the env leaves unbounded"""
    use_time: bool | None = None
    """give the networks the time; None means yes, unless the env is another library's"""
    angles: tyro.conf.Suppress[list[list[float]] | None] = None
    """the index and the period of each coordinate of the state that is an angle"""

    def validate(self) -> None:
        super().validate()
        self.check_integer("probes", 0, 1000)
        self.check_number("reach", positive=True)
        self.check_number("action_limit", positive=True)

    def with_traits(self, traits: Traits) -> Self:
        periods = enumerate(traits.periods.tolist())
        return replace(self, angles=[[i, period] for i, period in periods if period < math.inf])

    def for_foreign_env(self, requested: set[str]) -> Self:
        """By Gymnasium's custom the bounds are the useful actions, and a time limit is no end."""
        return super().for_foreign_env(requested).filled_in(probes=0, use_time=False)

    def with_defaults(self, sizes: Sizes) -> Self:
        """A subclass sets the episodes first."""
        assert self.episodes is not None
        return self.filled_in(probes=min(max(self.episodes // 16, 1), 6), use_time=True)


class Features(nn.Module):
    """The state with each angle as its sine, then the angles' cosines, and then the time."""

    def __init__(self, args: PlainArgs, sizes: Sizes) -> None:
        super().__init__()
        angles = args.angles or []
        self._indices = torch.tensor([int(index) for index, _ in angles], dtype=torch.long)
        self._frequencies = torch.tensor([2 * math.pi / period for _, period in angles])
        self.count = sizes.state_dim + len(angles) + 1

    def forward(self, states: Tensor, times: Tensor) -> Tensor:
        """From (..., d) states and (..., 1) times."""
        if not len(self._indices):
            return torch.cat([states, times], dim=-1)
        phases = states.index_select(-1, self._indices) * self._frequencies
        states = states.index_copy(-1, self._indices, phases.sin())
        return torch.cat([states, phases.cos(), times], dim=-1)


def plant_actions(u: Tensor, landmarks: Tensor) -> Tensor:
    """The actions that u stands for. `landmarks` has those at -1, 0 and 1, of shape (3, ..., m)."""
    low, nominal, high = landmarks
    return torch.lerp(nominal, torch.where(u < 0, low, high), u.abs())
