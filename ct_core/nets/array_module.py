"""The base class of a network for an agent that computes with NumPy."""

from typing import Any

import numpy as np
from torch import nn


class ArrayModule(nn.Module):
    """A module whose state is its NumPy attributes. Unlike buffers, these may change in shape."""

    def get_extra_state(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        if differing := state.keys() ^ self.get_extra_state().keys():
            raise ValueError(f"only one of the two has {', '.join(sorted(differing))}")
        vars(self).update(state)
