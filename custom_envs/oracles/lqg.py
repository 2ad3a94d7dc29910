"""The optimum of a linear plant with noisy sensors and a dead time.

The waiting actions join the state. Riccati's feedback then acts on a Kalman filter's estimate:

    cost = Riccati's + sum_k gamma^k tr(K_k' M_k K_k S_k)

S_k is the covariance of the estimate's error, after the reading at step k.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from custom_envs.checks import Array
from custom_envs.oracles.linear_problem import Costs, LinearProblem, Stage
from custom_envs.oracles.offer import MAX_TABLE_ENTRIES, NoOracleError, Offer
from custom_envs.oracles.riccati import NEGLIGIBLE_CLIPPING, RiccatiSolution, chance_of_clipping
from custom_envs.sde import Simulator, features
from custom_envs.sde.real_plant import Delay, Memory, Sensors

SUPPORTED = features.OF_PLAIN_NOISE | features.OF_REAL_PLANTS | {features.MERGED}
SUPPORTED -= {features.UNCERTAIN, features.SETPOINTS, features.EXITS, features.ANGLES}
MAX_PRODUCTS = 2**36  # steps D^3
ROUNDING = 1e-12  # of a reading's own variance: the least that is left for it to tell


def is_linear(simulator: Simulator) -> bool:
    sensors = simulator.part(Sensors)
    return simulator.features <= SUPPORTED and not (sensors and callable(sensors.measurement))


def lqg_offer(simulator: Simulator, beta: float, costs: Sequence[Costs]) -> Offer:
    """It has no claim if the clip or a rate limit may bind. `costs` is as for `LinearProblem`."""
    controller = LQG(simulator, beta, costs)
    offer = Offer("the Kalman filter with Riccati's feedback", controller)
    may_bind = features.RATE_LIMIT in simulator.features
    may_bind |= not controller.clipping <= NEGLIGIBLE_CLIPPING
    if may_bind or simulator.system.integrator == "adaptive":
        return offer
    riccati = controller.riccati
    in_view = -riccati.expected_cost if simulator.features & features.HIDING else None
    return replace(
        offer,
        claim=-controller.cost,
        is_bound=True,
        doubt=riccati.doubt,
        whole_state_return=in_view,
    )


class LQG:
    """A policy that remembers the observations of its episodes, and so must get them in order.

    Attributes:
        cost: What it costs without a clip.
        clipping: How often an episode would touch the clip.
    """

    def __init__(self, simulator: Simulator, beta: float, costs: Sequence[Costs]) -> None:
        system = self._system = simulator.system
        plant = simulator.part(Delay) or Simulator(system)
        self._memory = simulator.part(Memory)
        extra = plant.state_size - system.state_dim
        self._setpoints = np.pad([cost.setpoint for cost in costs], ((0, 0), (0, extra)))
        problem = LinearProblem.of(system, beta, costs, None)
        entries = problem.steps * plant.state_size * system.state_dim
        if problem.steps * plant.state_size**3 > MAX_PRODUCTS or entries > MAX_TABLE_ENTRIES:
            raise NoOracleError("the Kalman filter of so many steps and states would take too long")
        stages = [self._stage(plant, own, step) for step, own in enumerate(problem.stages)]
        self.riccati = RiccatiSolution(
            replace(
                problem,
                stages=stages,
                Qf=np.pad(problem.Qf, (0, extra)),
                x0_mean=np.append(problem.x0_mean, np.resize(system.u_nominal, extra)),
                x0_std=np.pad(problem.x0_std, (0, extra)),
            )
        )
        sensors = simulator.part(Sensors)
        C = np.asarray(sensors.measurement) if sensors else np.eye(system.state_dim)
        self._C = np.pad(C, ((0, 0), (0, len(self.riccati.problem.Qf) - system.state_dim)))
        self._filter(np.diag(sensors.noise**2) if sensors else np.zeros((len(C), len(C))))
        self._last: tuple[int, Array, Array, Array] | None = None

    def __call__(self, observations: Array, step: int) -> Array:
        problem = self.riccati.problem
        if step == 0:
            estimates = np.tile(problem.x0_mean, (len(observations), 1))
        elif self._last and self._last[0] == step - 1 and len(self._last[1]) == len(observations):
            _, earlier, estimates, sent = self._last
            if self._memory is not None:
                sent = self._memory.sent_between(earlier, observations)
            stage = problem.stage(step - 1)
            estimates = estimates @ stage.F.T + sent @ stage.G.T
        else:
            raise ValueError(
                "this policy holds a Kalman filter, so it must get the steps of its episodes in "
                "order, from t = 0"
            )
        setpoint = self._setpoint(step)
        errors = observations[:, : len(self._C)] - self._C[:, : len(setpoint)] @ setpoint
        gain = self._gains[min(step, len(self._gains) - 1)]
        estimates = estimates + (errors - estimates @ self._C.T) @ gain.T
        actions = self.riccati.action(estimates, step)
        self._last = step, observations, estimates, actions
        return actions

    def _setpoint(self, step: int) -> Array:
        return np.asarray(self._setpoints[step if len(self._setpoints) > 1 else 0])

    def _stage(self, plant: Simulator, own: Stage, step: int) -> Stage:
        """With the waiting actions. It is read off the env's step, at unit vectors and at 0."""
        size, m = plant.state_size, self._system.action_dim
        count = size + m + plant.normals_per_step
        state, action, normals = np.hsplit(np.eye(count + 1, count), [size, size + m])
        state[-1] = self._setpoint(step)
        after = plant.step(state, action, normals, self._system.time_of(step))
        F, G, noise = np.hsplit(after[:-1].T, [size, size + m])
        extra = size - len(own.Q)
        Q, N = np.pad(own.Q, (0, extra)), np.pad(own.N, ((0, extra), (0, 0)))
        return Stage(F, G, after[-1] - self._setpoint(step + 1), noise @ noise.T, Q, own.R, N)

    def _filter(self, V: Array) -> None:
        """The filter's gains, with `cost` and `clipping`. V is the covariance of a reading."""
        riccati, problem, C = self.riccati, self.riccati.problem, self._C
        system = self._system
        # The memory shows what exploration has added to an action, so that is no surprise.
        is_told = self._memory is not None and system.exploration != "merged"
        told = is_told * system.exp_noise / system.dt**0.5
        mean, S = problem.x0_mean, np.diag(problem.x0_std**2)
        of_estimates = np.zeros_like(S)  # their covariance
        self._gains = []
        self.cost, self.clipping = riccati.expected_cost, 0.0
        for step in range(problem.steps):
            innovations = C @ S @ C.T + V
            units = np.sqrt(np.abs(innovations.diagonal())) + 1e-150
            inverse = np.linalg.pinv(innovations / units / units[:, None], ROUNDING, hermitian=True)
            gain = S @ C.T / units @ inverse / units
            self._gains.append(gain)
            of_estimates += gain @ innovations @ gain.T
            kept = np.eye(len(S)) - gain @ C
            S = kept @ S @ kept.T + gain @ V @ gain.T  # Joseph's form stays semidefinite

            K, M = (own[riccati.row(step)] for own in (riccati.gains, riccati.action_costs))
            price = problem.gamma**step * float(np.trace(K.T @ M @ K @ S))
            self.cost += price
            self.clipping += chance_of_clipping(problem, step, K, mean, of_estimates)
            stage = problem.stage(step)
            known = (told * stage.G) @ (told * stage.G).T
            closed_loop = stage.F - stage.G @ K
            mean = closed_loop @ mean
            of_estimates = closed_loop @ of_estimates @ closed_loop.T + known
            S = stage.F @ S @ stage.F.T + stage.W - known
        if problem.continuing:
            self.cost += price * problem.gamma / (1 - problem.gamma)
