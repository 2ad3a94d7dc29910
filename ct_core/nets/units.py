"""The change between a plant's own units and an agent's, in which the numbers are near 1."""

from typing import TypeVar

import torch
from torch import Tensor, nn

from ct_core.flags import Sizes
from custom_envs.checks import Array

Values = TypeVar("Values", Tensor, Array)


class Units(nn.Module):
    """s = origin + size x for a state, and a = nominal + push u for an action.

    A network holds it as its attribute `units`, so it is stored with the weights. It changes
    nothing until `ct_core.probe` or `ct_core.set_units` has measured the plant. The methods take
    tensors or NumPy arrays.

    Args:
        sizes: The dimensions of the state and the action.
        seeds: For a `Network`, its number of seeds. Each buffer is then (seeds, 1, entries).
    """

    origin: Tensor
    size: Tensor
    nominal: Tensor
    push: Tensor
    duration: Tensor  # T
    latest: Tensor  # a later time counts as this: T, or 0 if the problem is continuing
    reward: Tensor  # the usual size of an episode's return

    def __init__(self, sizes: Sizes, seeds: int | None = None) -> None:
        super().__init__()
        axes = () if seeds is None else (seeds, 1)
        for name, entries, value in (
            ("origin", sizes.state_dim, 0.0),
            ("size", sizes.state_dim, 1.0),
            ("nominal", sizes.action_dim, 0.0),
            ("push", sizes.action_dim, 1.0),
            ("duration", 1, 1.0),
            ("latest", 1, torch.finfo(torch.float32).max),
            ("reward", 1, 1.0),
        ):
            self.register_buffer(name, torch.full((*axes, entries), value, device="cpu"))

    def scaled_states(self, states: Values) -> Values:
        """x, from the plant's (..., d) states."""
        return (states - self._like("origin", states)) / self._like("size", states)

    def scaled_times(self, times: Values) -> Values:
        """The share of the episode that has passed, from (..., 1) times."""
        capped: Values = times.clip(max=self._like("latest", times))
        return capped / self._like("duration", times)

    def scaled_actions(self, actions: Values) -> Values:
        """u, from the plant's (..., m) actions."""
        return (actions - self._like("nominal", actions)) / self._like("push", actions)

    def plant_actions(self, u: Values) -> Values:
        """The plant's actions, from (..., m) scaled ones."""
        return self._like("nominal", u) + self._like("push", u) * u

    def _like(self, name: str, values: Values) -> Values:
        buffer = self._buffers[name]  # an attribute's look-up costs more than the arithmetic
        assert buffer is not None
        return buffer if isinstance(values, Tensor) else buffer.numpy()
