"""The export of a policy with a memory: the file holds the filters, the rate limit and the clip."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ct_core.envs import Problem
from ct_studies.export_check import Runner
from custom_envs import Evaluation, Policy, Simulator, evaluate_policy
from custom_envs.checks import Array
from custom_envs.sde import Memory, RateLimit

EPISODES = 64
TOLERANCE = 1e-3  # of the return's size, beyond four standard errors


def has_memory(simulator: Simulator) -> bool:
    return bool(simulator.part(Memory) or simulator.part(RateLimit))


class WithMemory(nn.Module):
    """Its memory is the env's, followed by the last action if there is a rate limit.

    Attributes:
        inputs: The size of each, by name. The time has none.
    """

    def __init__(self, actor: nn.Module, simulator: Simulator) -> None:
        super().__init__()
        self.actor = actor
        system = simulator.system
        filters = simulator.part(Memory)
        limit = simulator.part(RateLimit)
        periods = (filters.inner if filters else simulator).periods
        self._angles = torch.tensor(np.flatnonzero(periods < np.inf))
        self._frequencies = _tensor(2 * np.pi / periods[periods < np.inf])
        self._nominal = _tensor(system.u_nominal)
        self._shares = _tensor(filters.shares) if filters else None
        self._largest_change = _tensor(limit.largest_change) if limit else None
        self._filtered = len(simulator.periods) - len(periods)
        self._half_step = system.dt / 2
        self.inputs = {
            "reading": (len(periods) - system.setpoint_count,),
            "memory": (self._filtered + (system.action_dim if limit else 0),),
            "time": (),
        } | ({"setpoints": (system.setpoint_count,)} if system.setpoint_count else {})
        self.eval()

    def forward(
        self, reading: Tensor, memory: Tensor, time: Tensor, setpoints: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        felt = reading
        if len(self._angles):
            phases = reading.index_select(1, self._angles) * self._frequencies
            felt = torch.cat([reading.index_copy(1, self._angles, phases.sin()), phases.cos()], 1)
        nominal = self._nominal.expand(reading.shape[0], -1)
        at_rest = [felt, nominal] * (0 if self._shares is None else len(self._shares))
        at_rest += [] if self._largest_change is None else [nominal]
        memory = torch.where(time[:, None] < self._half_step, torch.cat(at_rest, 1), memory)

        banks, last = memory[:, : self._filtered], memory[:, self._filtered :]
        seen = [reading, banks] if setpoints is None else [reading, setpoints, banks]
        action = self.actor(torch.cat(seen, 1), time)
        remembered = []
        if self._largest_change is not None:
            action = action.clamp(last - self._largest_change, last + self._largest_change)
            remembered = [action]
        if self._shares is not None:
            banks = banks.unflatten(1, (len(self._shares), -1))
            banks = banks + self._shares * (torch.cat([felt, action], 1)[:, None] - banks)
            remembered = [banks.flatten(1), *remembered]
        return action, torch.cat(remembered, 1)


def closed_loop_returns(
    runner: Runner, module: WithMemory, policy: Policy, problem: Problem
) -> tuple[float, float]:
    """What the file earns from the readings alone, and what `policy` does. They must agree.

    A plant's computer adds no exploration noise, so there is none here.
    """
    (readings,), (size,) = module.inputs["reading"], module.inputs["memory"]
    memory = np.full((EPISODES, size), np.nan, np.float32)

    def by_the_file(observations: Array, time: float) -> Any:
        seen = observations.astype(np.float32)
        setpoints = [
            seen[:, readings : readings + count] for count in module.inputs.get("setpoints", ())
        ]
        times = np.full(EPISODES, time, np.float32)
        action, memory[:] = runner(seen[:, :readings], memory, times, *setpoints)
        return action

    with problem.make_env() as env:
        env.unwrapped.exp_noise = 0.0  # type: ignore[attr-defined]
        ours, stored = (
            evaluate_policy(env, x, problem.beta, EPISODES) for x in (by_the_file, policy)
        )
    gap = Evaluation(ours.returns - stored.returns)
    if abs(gap.mean) > 4 * gap.standard_error + TOLERANCE * np.abs(stored.returns).mean():
        raise ValueError(
            f"in closed loop the exported policy earns {ours.mean:.5g}, and the stored one "
            f"{stored.mean:.5g}, so nothing was written"
        )
    return ours.mean, stored.mean


def _tensor(array: Array) -> Tensor:
    return torch.tensor(array, dtype=torch.float32)
