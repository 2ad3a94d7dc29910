"""A controller of the solver's as a torch module, which a run can store, score and export."""

from dataclasses import fields
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from custom_envs.solver import Basis, Controller


class ControllerModule(nn.Module):
    """It gives 0 until `controller` is assigned, and keeps within the (2, outputs) `bounds`."""

    def __init__(self, state_dim: int, outputs: int) -> None:
        super().__init__()
        ones = np.ones(state_dim)
        basis = Basis.linear(0 * ones, ones, np.inf * ones, horizon=np.inf)
        self.controller = Controller.holding(basis, np.zeros(outputs))
        self.bounds = np.outer([-np.inf, np.inf], np.ones(outputs))

    def get_extra_state(self) -> dict[str, Any]:
        arrays = {"weights": self.controller.weights, "bounds": self.bounds}
        return vars(self.controller.basis) | arrays

    def set_extra_state(self, state: dict[str, Any]) -> None:
        basis = Basis(**{item.name: state[item.name] for item in fields(Basis)})
        self.controller = Controller(basis, state["weights"])
        self.bounds = state["bounds"]

    def predict(self, states: Tensor, times: Tensor) -> Tensor:
        if torch.compiler.is_exporting():
            outputs = self._in_torch(states.double(), times.double()[:, None])
            low, high = map(torch.tensor, self.bounds)
            return outputs.maximum(low).minimum(high)
        arrays = (own.double().numpy(force=True) for own in (states, times))
        return torch.from_numpy(self.controller.row_by_row(*arrays).clip(*self.bounds))

    def _in_torch(self, states: Tensor, times: Tensor) -> Tensor:
        """What `Controller` computes. Every export checks the one against the other."""
        basis = self.controller.basis
        x = (states - torch.tensor(basis.origin)) / torch.tensor(basis.size)
        if len(angles := np.flatnonzero(basis.periods < np.inf)):
            frequencies = torch.tensor(2 * np.pi / basis.periods[angles])
            phases = (states.index_select(1, torch.tensor(angles)) * frequencies).float()
            x = x.index_copy(1, torch.tensor(angles), phases.sin().to(x))
            x = torch.cat([x, phases.cos().to(x)], dim=1)
        passed = times.clamp(max=basis.latest) * torch.tensor(np.array([1 / basis.horizon]))
        phi = x = torch.cat([x, passed, torch.ones_like(passed)], dim=1)
        if len(basis.factors):
            bumps = 1 - torch.tanh(x.float() @ torch.tensor(basis.gates)) ** 2
            phi = torch.cat([x, bumps * x.index_select(1, torch.tensor(basis.factors))], dim=1)

        weights = torch.tensor(self.controller.weights)
        if (last := len(weights) - 1) == 0:
            return phi @ weights[0]
        places = (passed * (last + 1)).clamp(0, last)
        before = places.floor().clamp(max=last - 1)
        earlier, later = (
            (phi[:, None] @ weights.index_select(0, before[:, 0].long() + offset))[:, 0]
            for offset in (0, 1)
        )
        return earlier + (places - before) * (later - earlier)


class Held(nn.Module):
    """The policy that always takes this action."""

    def __init__(self, action: list[float]) -> None:
        super().__init__()
        self.action = nn.Parameter(torch.tensor(action, dtype=torch.float32, device="cpu"))

    def predict(self, states: Tensor, times: Tensor) -> Tensor:
        return self.action + torch.zeros_like(states[:, :1])
