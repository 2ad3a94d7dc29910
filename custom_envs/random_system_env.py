"""`RandomSystem-v0`: an endless supply of nonlinear problems whose optimum is known exactly."""

import math
from functools import partial
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.random import Generator

from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.interfaces import ControlAffineEnv, ControlAffineVectorEnv
from custom_envs.sde import Scales, constant, default_discount_rate, matvec

WAVES = 2  # the terms in sin(w.z + phase)
LARGEST_SELF_PUSH = 0.4  # kappa; at 1/2 the state's cost would vanish where the actions push
LARGEST_AUTHORITY = 1.2  # per step; beyond it the state's cost could be negative
CLIP_PROBES = 1024
CLIP_MARGIN = 4  # times the largest optimal action among the probes


class Plant(NamedTuple):
    """dz = (g(z) + h(z) u) dt + noise, in coordinates z whose optimal cost-to-go is |z|^2:

        g(z) = J(z) z - damping z + kappa h R^-1 h'z

    J is skew, so it only turns the state, and the last term makes the plant unstable. J and h are
    each a constant plus a few waves.
    """

    wave_vectors: Array  # (WAVES, d)
    phases: Array  # (WAVES,)
    turns: Array  # (1 + WAVES, d, d): the terms of J
    gains: Array  # (1 + WAVES, d, m): the terms of h
    damping: float
    kappa: float
    R: Array  # (m,): its diagonal

    @classmethod
    def draw(cls, rng: Generator, d: int, m: int, dt: float) -> Self:
        nonlinear_share = rng.uniform(0.1, 0.6)
        shares = np.array([1 - nonlinear_share, *[nonlinear_share / WAVES] * WAVES])[:, None, None]
        turning_rate = rng.uniform(0.5, 3)
        squares = rng.standard_normal((1 + WAVES, d, d))
        # How fast the best action brings the state back, and how fast it runs away without one.
        authority = min(_log_uniform(rng, 3, 15) * math.sqrt(d / m), LARGEST_AUTHORITY / dt)
        growth_rate = rng.uniform(0.2, 3) * math.sqrt(d / m)
        R = _log_uniform(rng, 0.3, 3, m)
        directions = _of_norm_one(rng.standard_normal((1 + WAVES, d, m)))
        return cls(
            wave_vectors=rng.uniform(0.5, 3) / math.sqrt(d) * rng.standard_normal((WAVES, d)),
            phases=rng.uniform(0, 2 * math.pi, WAVES),
            turns=turning_rate * shares * _of_norm_one(squares - squares.mT),
            gains=np.sqrt(authority * R) * shares * directions,
            # The second term takes out the energy that Euler's step adds to a turn.
            damping=rng.uniform(0.05, 0.2) + dt * turning_rate**2 / 2,
            kappa=min(growth_rate / authority, LARGEST_SELF_PUSH),
            R=R,
        )

    def terms(self, z: Array) -> Array:
        """(N, 1 + WAVES): a constant, and each wave."""
        terms = np.ones((len(z), 1 + WAVES))
        terms[:, 1:] = np.sin(matvec(self.wave_vectors, z) + self.phases)
        return terms

    def coefficients(self, z: Array) -> tuple[Array, Array]:
        """g and h, of shapes (N, d) and (N, d, m)."""
        terms = self.terms(z)
        h = _weighted(terms, self.gains)
        each_turn = np.matvec(self.turns.reshape(-1, z.shape[1]), z).reshape(*terms.shape, -1)
        self_push = np.matvec(h, np.vecmat(z, h) / self.R)
        return np.vecmat(terms, each_turn) - self.damping * z + self.kappa * self_push, h

    def best_step(self, z: Array, dt: float, gamma: float) -> tuple[Array, Array, Array]:
        """The u that minimises u'Ru dt + gamma |z + (g + h u) dt|^2, that least value, and h."""
        g, h = self.coefficients(z)
        unforced = z + g * dt
        curvature = np.diag(self.R) + gamma * dt * h.mT @ h
        u = -np.linalg.solve(curvature, gamma * np.vecmat(unforced, h)[..., None])[..., 0]
        landing = unforced + np.matvec(h, u) * dt
        return u, np.vecdot(u, self.R * u) * dt + gamma * np.vecdot(landing, landing), h


class RandomSystemEnv(ControlAffineEnv):
    """A nonlinear problem that is drawn from `problem_seed`, with its optimum by construction.

    The optimal cost-to-go is chosen first, as a quadratic V. The state's cost q is then what makes
    the Bellman equation of Euler's step hold for it, with gamma = exp(-beta dt):

        q(s) dt = V(s) - min over u of [u'Ru dt + gamma E V(s')] + a constant

    The cost follows `dt`, `beta` and `exp_noise`, so the optimum stays known if you change them.

    ## Spaces
    The observation is the state, (d,), and the action is (m,). The clip is too wide to bind.

    ## Reward
    -(q(s) + u'Ru) dt, where u is the action less `u_nominal`. The last step adds -gamma V(s).

    ## Start and end
    s0 is Gaussian. An episode terminates after T / dt steps, which are from 30 to 100.

    ## Arguments
    `state_dim` is drawn from 2 to 8, and `action_dim` from 1 to 3, unless they are given. With
    `units="plain"` all numbers are near 1. `"scrambled"` gives the same problem with random origins
    and units for the states and the actions, and random units of time and reward. The others are
    those of `ControlAffineEnv`, in those units, but the step is always a single Euler step.
    """

    has_known_form = True
    rewards_are_costs = True

    def __init__(
        self,
        *,
        problem_seed: int = 0,
        units: Literal["scrambled", "plain"] = "scrambled",
        state_dim: int | None = None,
        action_dim: int | None = None,
        **settings: Any,
    ) -> None:
        seed = checks.integer("problem_seed", problem_seed, 0)
        is_plain = checks.choice("units", units, ("scrambled", "plain")) == "plain"
        if settings.get("integrator", "auto") not in ("auto", "euler") or settings.get(
            "substeps"
        ) not in (None, 1):
            raise ValueError(
                "this env is defined by one Euler step: leave out integrator and substeps"
            )
        rng, of_units = map(np.random.default_rng, np.random.SeedSequence(seed).spawn(2))
        d = checks.common_size("state_dim", state_dim, {}, default=int(rng.integers(2, 9)))
        m = checks.common_size(
            "action_dim", action_dim, {}, default=min(int(rng.integers(1, 4)), d)
        )

        T = rng.uniform(1, 2.5)
        dt = T / int(rng.integers(30, 101))
        self._plant = Plant.draw(rng, d, m, dt)
        axes = np.linalg.qr(rng.standard_normal((d, d))).Q
        root = axes * np.exp(rng.uniform(-0.5, 0.5, d)) @ axes.T  # z = root x, in plain units x
        # Half of the start lies where the actions push, so that control matters in any dimension.
        pushable = self._plant.gains[0] @ rng.standard_normal(m)
        parts = (part / np.linalg.norm(part) for part in (pushable, rng.standard_normal(d)))
        start = rng.uniform(0.3, 1) * math.sqrt(d) * np.linalg.solve(root, sum(parts))
        spread = max(rng.uniform(-0.1, 0.5), 0)
        shaking = rng.uniform(0.1, 0.3)  # of the state, by each action's noise
        exp_noise = shaking / np.linalg.norm(self._plant.gains, axis=1).sum(axis=0)
        sigma = rng.uniform(0.03, 0.15)
        beta = default_discount_rate(T)

        # V stays near its first mean plus the noise, so the probes cover what paths visit.
        variance = np.mean((root @ start) ** 2) + math.e * (spread**2 + sigma**2 * T)
        probes = math.sqrt(variance + shaking**2) * rng.standard_normal((CLIP_PROBES, d))
        probes[0] = root @ start
        reach = CLIP_MARGIN * np.abs(self._plant.best_step(probes, dt, 1.0)[0]).max(axis=0)

        self._units = own = Scales(np.zeros(d), np.ones(d), np.zeros(m), np.ones(m))
        self._time_unit = self._reward_unit = 1.0
        if not is_plain:
            self._time_unit = _log_uniform(of_units, 1e-2, 1e2)
            self._reward_unit = _log_uniform(of_units, 1e-3, 1e3)
            size, push = (_log_uniform(of_units, 1e-2, 1e3, count) for count in (d, m))
            origin, nominal = (x * of_units.uniform(-60, 60, len(x)) for x in (size, push))
            self._units = own = Scales(origin, size, nominal, push)
        self._to_z = root / own.size
        self._from_z = np.linalg.inv(root) * own.size[:, None]
        self._gains = self._from_z @ self._plant.gains / (own.push * self._time_unit)
        self._sigma = sigma * own.size / math.sqrt(self._time_unit)
        drawn: dict[str, Any] = dict(
            dt=dt * self._time_unit,
            T=T * self._time_unit,
            beta=beta / self._time_unit,
            x0_mean=own.states(start),
            x0_std=spread * own.size,
            u_nominal=own.nominal,
            u_min=own.actions(-reach),
            u_max=own.actions(reach),
            exp_noise=exp_noise * own.push * math.sqrt(self._time_unit),
        )
        settings["integrator"] = "euler"
        super().__init__(state_dim=d, action_dim=m, **drawn | settings)

    def drift(self, state: Array) -> Array:
        g, h = self._plant.coefficients(self._z(state))
        at_no_action = g + np.matvec(h, self._units.own_actions(0))
        return matvec(self._from_z, at_no_action) / self._time_unit

    def control_matrix(self, state: Array) -> Array:
        return _weighted(self._plant.terms(self._z(state)), self._gains)

    def diffusion(self, state: Array) -> Array:
        return constant(self._sigma, state)

    def reward_rate(self, state: Array, action: Array) -> Array:
        z = self._z(state)
        u = self._units.own_actions(action)
        dt = self.dt / self._time_unit
        _, least, h = self._plant.best_step(z, dt, self._gamma)
        exploring = self._exploration_cost(np.vecdot(h.mT, h.mT))
        q = (np.vecdot(z, z) - least) / dt - exploring + self._constant_cost
        rate: Array = -(q + np.vecdot(u, self._plant.R * u))
        return rate * self._reward_unit / self._time_unit

    def reward_action_gradient(self, state: Array, action: Array) -> Array:
        slope = -2 * self._plant.R * self._units.own_actions(action) / self._units.push
        return slope * self._reward_unit / self._time_unit

    def terminal_reward(self, state: Array) -> Array:
        z = self._z(state)
        return np.asarray(-self._gamma * self._reward_unit * np.vecdot(z, z))

    def optimal_action(self, state: Array, step: int = 0) -> Array:
        """It is the same at every step."""
        u = self._plant.best_step(self._z(state), self.dt / self._time_unit, self._gamma)[0]
        return np.asarray(self._units.actions(u).clip(self.u_min, self.u_max))

    def optimal_value(self, state: Array, step: int) -> Array:
        """The optimal return from (N, d) states at a step, discounted to that step."""
        if step == self.steps and not self.continuing:
            return self.terminal_reward(state)
        z = self._z(state)
        return np.asarray(-self._reward_unit * (np.vecdot(z, z) + self._noise_cost(step)))

    @property
    def optimal_return(self) -> float:
        """The optimal J, if the clip does not bind."""
        of_spread = np.square(self._to_z * self.x0_std).sum()
        return float(self.optimal_value(self.x0_mean[None], 0)[0] - self._reward_unit * of_spread)

    def _z(self, state: Array) -> Array:
        return matvec(self._to_z, state - self._units.origin)

    @property
    def _gamma(self) -> float:
        return math.exp(-self.problem_beta * self.dt)

    def _exploration_cost(self, squares: Array) -> Array:
        """The rate at which the exploration noise adds to gamma V, from h's (..., m) squares."""
        variances = np.square(self.exp_noise / self._units.push) / self._time_unit
        return np.asarray(self._gamma * np.vecdot(squares, variances))

    @property
    def _constant_cost(self) -> float:
        """The most that exploring can cost, so that q is not negative."""
        longest = np.linalg.norm(self._plant.gains, axis=1).sum(axis=0)
        return float(self._exploration_cost(longest**2))

    def _noise_cost(self, step: int) -> float:
        """What the diffusion and the constant add to V, from this step on."""
        of_diffusion = self._gamma * np.square(self._to_z * self._sigma).sum() * self.dt
        each_step = of_diffusion + self._constant_cost * self.dt / self._time_unit
        if self.continuing:
            return float(each_step / (1 - self._gamma))
        return float(each_step * np.sum(self._gamma ** np.arange(self.steps - step)))


def _log_uniform(rng: Generator, low: float, high: float, count: int | None = None) -> Any:
    return np.exp(rng.uniform(math.log(low), math.log(high), count))


def _weighted(terms: Array, matrices: Array) -> Array:
    """For each row of `terms`, that weighted sum of the `matrices`."""
    sums = np.vecmat(terms, matrices.reshape(len(matrices), -1))
    return np.asarray(sums.reshape(-1, *matrices.shape[1:]))


def _of_norm_one(matrices: Array) -> Array:
    """Each divided by its largest singular value, unless it is 0."""
    norms = np.linalg.norm(matrices, 2, axis=(1, 2), keepdims=True)
    return matrices / np.where(norms > 0, norms, 1)


make_vector_env = partial(ControlAffineVectorEnv.from_keywords, RandomSystemEnv)
