"""Systems that are fitted to simulated logs: what a policy from the fit earns on the true plant."""

import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import custom_envs
from benchmarks.linear_plants import hidden_plant
from ct_core import CommonArgs
from ct_core.envs import make_problem
from ct_core.scoring import Scorer
from ct_studies.output import Rows
from ct_studies.problems import FIRST_UNSEEN, Flags, random_system
from custom_envs import FittedSystem
from custom_envs.checks import Array
from custom_envs.interfaces import plain_env
from custom_envs.sde import ControlAffineSystem, substep

EPISODES = 40
HIDDEN_ROWS = 2000
TICKS = 4  # of the simulation in one dt; two rows are 2 to 6 of them apart
SENSOR_NOISE = 0.01  # as a share of each state's spread
RENEWAL = 0.3  # the chance that an action's random step changes in a row
STEP_SIZE = 0.05  # as a share of the action's range
PROBLEMS: dict[str, Flags] = {"QuadrupleTank-v0": {"env_id": "QuadrupleTank-v0"}}
PROBLEMS |= {f"random-{FIRST_UNSEEN + i}": random_system(FIRST_UNSEEN + i) for i in range(10)}


def simulated_log(
    system: ControlAffineSystem, policy: custom_envs.Policy | None, episodes: int = EPISODES
) -> Any:
    """Random steps are added to the `policy`, or to the nominal action. The plant is continuous."""
    import pandas as pd  # which the other suites do without

    rng = np.random.default_rng(0)
    tick = system.dt / TICKS
    state = system.first_states(rng.standard_normal((episodes, system.state_dim)))
    steps = np.zeros((episodes, system.action_dim))
    ticks = 0
    rows = []
    while ticks < TICKS * system.steps:
        fresh = STEP_SIZE * (system.u_max - system.u_min) * rng.standard_normal(steps.shape)
        steps = np.where(rng.random(steps.shape) < RENEWAL, fresh, steps)
        base = system.u_nominal if policy is None else policy(state, ticks * tick)
        action = np.clip(np.add(base, steps), system.u_min, system.u_max)
        rows.append(np.column_stack([np.full(episodes, ticks * tick), state, action]))
        for _ in range(rng.integers(TICKS // 2, 3 * TICKS // 2, endpoint=True)):
            dw = tick**0.5 * rng.standard_normal((episodes, system.noise_width))
            state = substep(system, state, action, action, dw, tick)
            ticks += 1
    table = np.stack(rows, axis=1).reshape(episodes * len(rows), -1)
    readings = table[:, 1 : 1 + system.state_dim]
    readings += SENSOR_NOISE * readings.std(axis=0) * rng.standard_normal(readings.shape)
    columns = _columns(system)
    return pd.DataFrame(table, columns=["t", *columns["states"], *columns["actions"]])


def _columns(system: ControlAffineSystem) -> dict[str, Any]:
    states = [f"s{index}" for index in range(system.state_dim)]
    return {"time": "t", "states": states, "actions": [f"a{i}" for i in range(system.action_dim)]}


def logs(names: Sequence[str]) -> Rows:
    yield "problem", "d", "m", "open loop: model", "score", "under feedback: model", "score"
    scores: list[list[float]] = [[], []]
    for name in names or PROBLEMS:
        problem = make_problem(CommonArgs(**PROBLEMS[name]))
        system = plain_env(problem.env).system
        scorer = Scorer(problem, 200)
        assert scorer.oracle is not None
        cells: list[object] = []
        for policy, own_scores in zip((None, scorer.oracle.policy), scores, strict=True):
            try:
                fit = custom_envs.fit_system(simulated_log(system, policy), **_columns(system))
            except custom_envs.UninformativeLogError:
                kind, score = "refused", 0.0
            else:
                degrees = f"degrees {fit.form.drift_degree}, {fit.form.gain_degree}"
                kind = "linear" if fit.is_linear else degrees
                score = true_score(fit, system, scorer)
            cells += [kind, score]
            own_scores.append(score)
        yield name, *problem.sizes, *cells
    yield "median", "", "", "", statistics.median(scores[0]), "", statistics.median(scores[1])


def true_score(fit: FittedSystem, system: ControlAffineSystem, scorer: Scorer) -> float:
    """Of the solver's policy for the true task on the fitted dynamics."""
    task = ("dt", "T", "beta", "exp_noise", "x0_mean", "x0_std", "u_min", "u_max", "u_nominal")
    keywords: Flags = {key: getattr(system, key) for key in task}
    keywords["memory"] = 0  # as the true env has
    keywords["reward_rate"] = lambda s, a: system.reward_rate(s[:, : system.state_dim], a)
    keywords["terminal_reward"] = lambda s: system.terminal_reward(s[:, : system.state_dim])
    solution = custom_envs.solve(custom_envs.ControlAffineSDEEnv(**fit.keywords | keywords))
    try:
        return scorer.scored(1, 0, 0, solution.policy)["score"] or 0.0
    except custom_envs.DivergenceError:
        return -np.inf


def hidden_logs() -> Rows:
    """Linear plants that show one or two noisy readings, which should go to a setpoint."""
    yield "seed", "feedback", "hidden", "fit's", "delay", "fit's", "score"
    scores = []
    for seed in range(FIRST_UNSEEN, FIRST_UNSEEN + 20):
        plant, has_feedback = hidden_plant(seed), bool(seed % 2)
        A, C = np.array(plant["A"]), np.array(plant["measurement"])
        A -= (0 if has_feedback else 0.6) * np.eye(len(A))  # an open loop needs a stable plant
        target = np.array(plant["x0_mean"])
        plant |= {"A": A, "Q": C.T @ C, "x0_mean": 0, "x0_std": 0, "delay": plant["delay"][0]}
        plant |= {"exp_noise": 0, "memory": 6, "Sigma": plant["Sigma"] / 2}
        fit = _fit_of_readings(plant, has_feedback)

        def reward_rate(
            s: Array, a: Array, wanted: Array = C @ target, R: float = plant["R"]
        ) -> Array:
            return np.asarray(
                -np.square(s[:, : len(wanted)] - wanted).sum(axis=1) - R * np.vecdot(a, a)
            )

        task = {key: plant[key] for key in ("dt", "T", "exp_noise", "memory", "x0_mean", "x0_std")}
        task |= {"reward_rate": reward_rate, "measured": range(len(C)), "u_nominal": 0}
        task |= {"sensor_noise": fit.sensor_noise, "u_min": -np.inf, "u_max": np.inf}
        policy = custom_envs.solve(custom_envs.ControlAffineSDEEnv(**fit.keywords | task)).policy
        problem = make_problem(CommonArgs(env_kwargs=plant | {"setpoint": target}))
        scores.append(Scorer(problem, 1000).scored(1, 0, 0, policy)["score"])
        yield seed, has_feedback, len(A) - len(C), fit.hidden, plant["delay"], fit.delay, scores[-1]
    known = [score for score in scores if score is not None]
    yield "median, lowest", "", "", "", "", statistics.median(known), min(known)


def _fit_of_readings(plant: Flags, has_feedback: bool) -> FittedSystem:
    """To one long log of random steps, alone or added to the optimal regulator's actions."""
    import pandas as pd

    env = gym.make("LQRd-v1", **plant | {"T": HIDDEN_ROWS * plant["dt"]})
    regulator = custom_envs.optimal_control(env).policy if has_feedback else None
    p, m = len(plant["measurement"]), len(plant["B"][0])
    rng = np.random.default_rng(0)
    steps = np.zeros(m)
    observation, info = env.reset(seed=0)
    rows = []
    for _ in range(HIDDEN_ROWS):
        steps = np.where(rng.random(m) < RENEWAL / 4, 2 * rng.standard_normal(m), steps)
        action = steps + (regulator(observation[None], info["time"])[0] if regulator else 0)
        rows.append([info["time"], *observation[:p], *action])
        observation, *_, info = env.step(action)
    names = [f"y{i}" for i in range(p)], [f"a{i}" for i in range(m)]
    log = pd.DataFrame(rows, columns=["t", *names[0], *names[1]])
    return custom_envs.fit_system(log, time="t", states=names[0], actions=names[1])


def log_size(repeats: int) -> Rows:
    """From a file of the tank's log."""
    yield "rows", "CPU seconds", "peak MB"
    system = plain_env(gym.make("QuadrupleTank-v0")).system
    for episodes in (2000, 20_000):
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "log.csv")
            (log := simulated_log(system, None, episodes)).to_csv(file, float_format="%.6g")
            seconds: Array = np.empty(repeats)
            for repeat in range(repeats):
                began = time.process_time()
                custom_envs.fit_system(file, **_columns(system))
                seconds[repeat] = time.process_time() - began
            tracemalloc.start()
            custom_envs.fit_system(file, **_columns(system))
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        yield len(log), seconds.min(), peak / 1e6
