"""The suites that measure how well agents learn. Each is a set of trials, by their rows' names."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import gymnasium as gym

from benchmarks import hard_problems
from benchmarks.linear_plants import hidden_plant, linear_plant
from benchmarks.trials import Target, Trial
from ct_studies.leaderboard.suite import ENTRIES, MOST_EPISODES, Entry, Race, budget
from ct_studies.problems import (
    FIRST_UNSEEN,
    FIRST_UNSEEN_SYSTEM,
    PROBLEMS,
    Flags,
    plants,
    random_system,
)

Trials = dict[str, Trial]
Problems = Callable[[], list[Flags]]

AGENTS = {
    "martingale": "ct_ac_martingale",
    "model-based": "ct_ac_model_based",
    "q-learning": "ct_q_learning",
}
UNSEEN_BY_THE_SOLVER = range(2000, 2030)  # the problem seeds
ratio = partial(Target, "cost_ratio")
score = partial(Target, "score")
earning = partial(Target, "undiscounted_return")
NO_HARM = Target("over_zero", 1.01)


def _only(flags: Flags) -> Problems:
    return lambda: [flags]


def figure5() -> Trials:
    return _of_algorithm_1({f"d = {d}": {"data_dim": d} for d in (1, 2, 8, 32)})


def limits() -> Trials:
    cases: dict[str, Flags] = {
        "defaults": {},
        "B = -1": PROBLEMS["B=-1"],
        "s0 = -1": PROBLEMS["s0=-1"],
        "4 x the episodes": {"episodes": 5120},
        "d = 32, width 1024": {"data_dim": 32, "width": 1024},
        "d = 32, width 256": {"data_dim": 32, "width": 256},
        "--alpha-critic 0": {"alpha_critic": 0.0},
        "--time-derivative path": {"time_derivative": "path"},
        "--scaling listing2": {"scaling": "listing2"},
        "--network canonical": {"network": "canonical"},
    }
    return _of_algorithm_1(cases)


def _of_algorithm_1(cases: dict[str, Flags]) -> Trials:
    usual = {"width": 4096, "num_seeds": 20}
    return {name: Trial("ct_ac_linearized", _only({}), usual | cases[name]) for name in cases}


# By problem: the episodes, and what they should achieve.
SOLVED = {
    **dict.fromkeys(("paper", "B=-1", "s0=-1", "A=2", "dt=0.002"), (2400, ratio(1.02))),
    **dict.fromkeys(("Q=500000", "Q=1,R=0.1"), (2400, ratio(1.02))),
    "random-start": (8000, ratio(1.03)),
    "paper/short-budget": (240, ratio(1.1)),
    "d=8": (1600, ratio(1.1)),
    "d=32": (25_600, ratio(1.05)),
    **{f"coupled-{seed}": (8000, ratio(1.1)) for seed in range(5)},
    "ModulatedGain-v0": (2400, ratio(1.03)),
    "ConverseHJB-v0": (19_200, ratio(1.03)),
    "DoubleWell-v0": (19_200, score(0.95)),
    "StochasticPendulum-v0": (19_200, score(0.95)),
    "ConstantDrift-v0": (2400, ratio(1.03)),
}
RESEARCHED = {
    "double-integrator": (20_000, ratio(1.05)),
    "terminal-cost": (20_000, ratio(1.05)),
    "continuing": (2400, ratio(1.05)),
    "exit": (4800, ratio(1.05)),
    "CartPoleSwingUp-v0": (20_000, score(0.95)),
    "mixed-copies": (20_000, score(0.9)),
    "radial": (20_000, NO_HARM),
    "CSTR-v0": (20_000, ratio(1.1)),
    "QuadrupleTank-v0": (20_000, ratio(1.1)),
    "PlanarQuadrotor-v0": (20_000, ratio(1.1)),
    "OptimalExecution-v0": (20_000, ratio(1.05)),
    "Tracking-v0": (20_000, score(0.95)),
    "RandomSystem-v0": (20_000, ratio(1.1)),
}
MODELLED = {
    **dict.fromkeys(("paper", "B=-1", "dt=0.002"), (3, ratio(1.02))),
    "d=8": (5, ratio(1.02)),
    "d=32": (10, ratio(1.02)),
    "runaway": (5, ratio(1.05)),
    "ModulatedGain-v0": (20, score(0.95)),
    "ConverseHJB-v0": (20, score(0.95)),
    "StochasticPendulum-v0": (20, score(0.95)),
    "DoubleWell-v0": (50, score(0.9)),
    "CartPoleSwingUp-v0": (30, score(0.9)),
}
_USUAL = {"width": 256, "num_seeds": 5}


def solve() -> Trials:
    return _on_named_problems("ct_ac_martingale", SOLVED)


def research(folder: Path | None) -> Trials:
    agent = "ct_ac_martingale"
    return _on_plants(agent, folder, 20_000) | _on_named_problems(agent, RESEARCHED)


def model(folder: Path | None) -> Trials:
    agent = "ct_ac_model_based"
    return _on_plants(agent, folder, 10) | _on_named_problems(agent, MODELLED)


def q_learning() -> Trials:
    # With fewer episodes to score it, luck would move a score by several hundredths.
    merton = {"env_id": "Merton-v0", "episodes": 20_000, "eval_episodes": 40_000, "num_seeds": 5}
    cases: dict[str, tuple[Flags, Target]] = {
        "paper": ({"num_seeds": 5}, score(0.95)),
        "dt=0.002": ({"dt": 0.002, "num_seeds": 5}, score(0.95)),
        **{f"d={d}": ({"data_dim": d, "episodes": 2000}, score(0.95)) for d in range(2, 9)},
        "Merton-v0": (merton, score(0.95)),
        "Merton-v0/long-buffer": (merton | {"replay_episodes": 10_000}, score(0.95)),
        "Pendulum-v1": ({"env_id": "Pendulum-v1", "episodes": 100, "num_seeds": 5}, earning(-200)),
    }
    return {
        name: Trial("ct_q_learning", _only(flags), {}, [target])
        for name, (flags, target) in cases.items()
    }


def _on_named_problems(agent: str, goals: dict[str, tuple[int, Target]]) -> Trials:
    trials = {}
    for name, (episodes, target) in goals.items():
        problem = PROBLEMS[name.partition("/")[0]]
        trials[name] = Trial(agent, _only(problem), _USUAL | {"episodes": episodes}, [target])
    return trials


def _on_plants(agent: str, folder: Path | None, episodes: int) -> Trials:
    targets = score(0.95), ratio(1.5), NO_HARM
    return {
        name: Trial(agent, _only(flags), _USUAL | {"episodes": episodes}, targets)
        for name, flags in plants(folder).items()
    }


def _random_systems(units: str) -> list[Flags]:
    return [random_system(FIRST_UNSEEN_SYSTEM + index, units) for index in range(30)]


def _linear_plants() -> list[Flags]:
    return [{"env_kwargs": linear_plant(FIRST_UNSEEN + index)} for index in range(20)]


def solver() -> Trials:
    """`ticks solve` at its default effort."""
    drawn = [random_system(seed) for seed in UNSEEN_BY_THE_SOLVER]
    goals: dict[str, tuple[Problems, Target]] = {
        "scrambled": (lambda: drawn, ratio(1.005, 1.05)),
        "linear": (_linear_plants, ratio(1.01, 1.01)),
    }
    for name in ("paper", "d=32", "runaway", "continuing"):
        goals[name] = _only(PROBLEMS[name]), ratio(1.01)
    for name in ("exit", "radial", *(name for name in PROBLEMS if name.endswith("-v0"))):
        goals[name] = _only(PROBLEMS[name]), score(0.99)
    for name in hard_problems.SYSTEMS:
        flags = {"env_id": f"{hard_problems.__name__}:benchmark/{name}-v0"}
        goals[name] = _only(flags), score(0.85 if name in ("Wells", "Hilltops") else 0.99)
    return {
        name: Trial("solver", problems, {"eval_episodes": 4000}, [target])
        for name, (problems, target) in goals.items()
    }


def sensors() -> Trials:
    """Plants that hide their state. The noise of a position is 1% of its range."""
    hidden = [{"env_kwargs": hidden_plant(FIRST_UNSEEN + index)} for index in range(20)]
    built_in: dict[str, tuple[str, Flags]] = {
        "heater": ("Heater-v0", {}),
        "heater/no-limit": ("Heater-v0", {"state_max": None}),
        "cart-pole": ("CartPoleSwingUp-v0", {"measured": [0, 2], "sensor_noise": [0.02, 0.063]}),
        "quadrotor": (
            "PlanarQuadrotor-v0",
            {"measured": [0, 1, 2], "sensor_noise": [0.01, 0.005, 0.01]},
        ),
    }
    return {
        "linear/solver": Trial("solver", lambda: hidden, {}, [ratio(1.02, 1.1)]),
        "linear/martingale": Trial(
            "ct_ac_martingale", lambda: hidden, {"episodes": 6400}, [ratio(1.15)]
        ),
    } | {
        name: Trial("solver", _only({"env_id": env_id, "env_kwargs": keywords}), {}, [score(0.99)])
        for name, (env_id, keywords) in built_in.items()
    }


def _five_seeds(name: str) -> Problems:
    return _only(PROBLEMS[name] | {"num_seeds": 5})


_FOR_RANDOM_SYSTEMS = {
    "martingale": (6400, ratio(1.01, 1.5)),
    "model-based": (20, ratio(1.08, 1.5)),
    "q-learning": (2000, ratio(1.06, 3)),
}
_FOR_LINEAR_PLANTS = {
    "martingale": (20_000, score(0.98, 0.8)),
    "model-based": (10, score(0.99, 0.9)),
}
_FOR_A_REAL_PLANT = {
    "martingale": (20_000, ratio(1.1)),
    "model-based": (20, ratio(1.1)),
    "q-learning": (20_000, ratio(1.5)),
}
_FOR_TRACKING = {
    "martingale": (20_000, score(0.95)),
    "model-based": (20, score(0.99)),
    "q-learning": (20_000, score(0.9)),
}
UNSEEN: dict[str, tuple[Problems, dict[str, tuple[int, Target]]]] = {
    "scrambled": (partial(_random_systems, "scrambled"), _FOR_RANDOM_SYSTEMS),
    "plain": (partial(_random_systems, "plain"), _FOR_RANDOM_SYSTEMS),
    "linear": (_linear_plants, _FOR_LINEAR_PLANTS),
    "reactor": (_five_seeds("CSTR-v0"), _FOR_A_REAL_PLANT),
    "tanks": (_five_seeds("QuadrupleTank-v0"), _FOR_A_REAL_PLANT),
    "quadrotor": (_five_seeds("PlanarQuadrotor-v0"), _FOR_A_REAL_PLANT),
    "shares": (_five_seeds("OptimalExecution-v0"), _FOR_A_REAL_PLANT),
    "tracking": (_five_seeds("Tracking-v0"), _FOR_TRACKING),
}


def unseen() -> Trials:
    """The agents at their defaults, on problems that the defaults were not tuned on."""
    return {
        f"{agent}/{name}": Trial(
            AGENTS[agent], problems, {"episodes": episodes}, [target], name == "reactor"
        )
        for name, (problems, goals) in UNSEEN.items()
        for agent, (episodes, target) in goals.items()
    }


def _weak_noise() -> list[Flags]:
    flags = random_system(1)
    noise = gym.make("RandomSystem-v0", **flags["env_kwargs"]).get_wrapper_attr("exp_noise")
    flags["env_kwargs"]["exp_noise"] = (noise / 1000).tolist()
    return [flags]


def _switches(*names: str) -> dict[str, Flags]:
    return {f"--no-{name.replace('_', '-')}": {name: False} for name in names}


SAFEGUARDS: dict[str, dict[str, Flags]] = {  # the flags that turn each one off
    "martingale": _switches("take_back", "adapt_pace", "forget", "dither", "restart_critic")
    | _switches("weigh_steps", "whiten", "discount_runaways")
    | {"--probes 1": {"probes": 1}},
    "model-based": _switches("discount_runaways", "draw_models", "demand_clear_gain"),
    "q-learning": _switches("caution", "weigh_steps", "cap_values", "cut_traces")
    | _switches("discount_runaways")
    | {"--burst-share 0": {"burst_share": 0.0}, "--probes 1": {"probes": 1}},
}
ABLATED = {  # the episodes of each problem; ac10 and lah count if their files are given
    "martingale": {"random-start": 8000, "random-52": 3200, "weak-noise": 3200}
    | {"linear-1": 6400, "Tracking-v0": 6400, "ac10": 20_000},
    "model-based": {"random-52": 6, "random-100": 6}
    | {"DoubleWell-v0": 10, "CartPoleSwingUp-v0": 6, "lah": 3},
    "q-learning": {"paper": 1000, "d=8": 2000}
    | {"random-0": 2000, "random-43": 2000, "weak-noise": 2000},
}


def ablation(folder: Path | None) -> Trials:
    """Each agent without each of its safeguards, on the tuning problems."""
    drawn = {f"random-{seed}": random_system(seed) for seed in (0, 43, 52, 100)}
    drawn["linear-1"] = {"env_kwargs": linear_plant(1)}
    known = {name: _only(flags) for name, flags in (PROBLEMS | drawn | plants(folder)).items()}
    known["weak-noise"] = _weak_noise
    return {
        f"{agent}/{name}/{flag}": Trial(AGENTS[agent], known[name], {"episodes": episodes} | off)
        for agent, budgets in ABLATED.items()
        for name, episodes in budgets.items()
        for flag, off in {"none": {}, **SAFEGUARDS[agent]}.items()
        if name in known
    }


RACES: dict[str, Race] = {"ppo": "time", "sac": "time", "crossq": "episodes"}  # what each is for
FIRST_GUESSES: dict[str, Flags] = {  # where they differ from the defaults
    "ppo": {"rollout_steps": 128, "minibatch": 512},
    "sac": {"n_steps": 1, "first_ent_coef": 1.0, "learning_rate": 1e-3, "tau": 0.005},
    "crossq": {"n_steps": 1, "first_ent_coef": 1.0},
}
CANDIDATES: dict[str, list[Flags]] = {  # each changes the first guess
    "ppo": [
        {},
        {"log_std_init": -2.0},
        {"learning_rate": 3e-3},
        {"rollout_steps": 64, "minibatch": 256},
        {"gae_lambda": 0.8},
    ],
    "sac": [
        {},
        {"n_steps": 4},
        {"n_steps": 4, "first_ent_coef": 0.05},
        {"n_steps": 4, "first_ent_coef": 0.05, "learning_rate": 3e-3, "tau": 0.03},
    ],
    "crossq": [
        {},
        {"n_steps": 4, "first_ent_coef": 0.05},
        {"n_steps": 4, "first_ent_coef": 0.05, "learning_rate": 3e-3},
    ],
}


def _tuning_problems() -> list[Flags]:
    drawn = random_system(0), random_system(1), {"env_kwargs": linear_plant(0)}
    return [PROBLEMS["paper"], PROBLEMS["DoubleWell-v0"], *drawn]


def search() -> Trials:
    """The candidates for the peers' defaults, on problems that ours were tuned on."""
    trials = {}
    for peer, candidates in CANDIDATES.items():
        limits = budget(peer, Entry("family", {}), RACES[peer]) | {"eval_episodes": 200}
        for changes in candidates:
            words = " ".join(f"--{name.replace('_', '-')} {x}" for name, x in changes.items())
            flags = FIRST_GUESSES[peer] | limits | changes
            trials[f"{peer}/{words or 'none'}"] = Trial(peer, _tuning_problems, flags)
    return trials


RACED = {  # the CPU seconds, and the return that they should buy
    "HalfCheetah-v5": (300, 7000),
    "Hopper-v5": (300, 3000),
    "Walker2d-v5": (300, 3000),
    "Ant-v5": (300, 1500),
    "Swimmer-v5": (300, 150),
    "Reacher-v5": (120, -5),
    "Pendulum-v1": (5, -200),
    "MountainCarContinuous-v0": (60, 90),
}
WITH_RIVALS = ("HalfCheetah-v5", "Hopper-v5", "Walker2d-v5", "Ant-v5")


def race() -> Trials:
    """TD3 on Gymnasium's envs: the return that a CPU time buys, beside PPO's on the robots."""
    trials = {}
    for env_id, (seconds, least) in RACED.items():
        flags = ENTRIES[env_id].flags if env_id in ENTRIES else {"env_id": env_id}
        flags = flags | {"cpu_limit": seconds}
        if env_id in WITH_RIVALS:
            rival = f"{env_id}/ppo"
            targets = [earning(least, least / 2), earning(1, rivals=[rival])]
            trials[env_id] = _timed("ct_td3", flags, *targets)
            trials[rival] = _timed("ppo", flags)
        else:
            trials[env_id] = _timed("ct_td3", flags, earning(least))
    # At a fifth of the time step, it should keep 80% of the reward of each of five times the steps.
    kept = earning(0.8 * 5, rivals=["frame-skip/5"])
    for frame_skip, targets in ((5, []), (1, [kept])):
        keywords = {"frame_skip": frame_skip, "max_episode_steps": 5000 // frame_skip}
        flags = {"env_id": "HalfCheetah-v5", "env_kwargs": keywords, "episodes": 80}
        trials[f"frame-skip/{frame_skip}"] = _timed("ct_td3", flags, *targets)
    return trials


def _timed(agent: str, flags: Flags, *targets: Target) -> Trial:
    """Each seed trains alone, so that no agent's CPU time gains from a batch."""
    runs = [{"seed": seed} for seed in (1, 2, 3)]
    usual = {"episodes": MOST_EPISODES, "eval_episodes": 20}
    return Trial(agent, lambda: runs, usual | flags, targets)
