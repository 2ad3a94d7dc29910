"""The problems, and what each agent may spend on them. Any change to either needs a new VERSION."""

import math
from typing import Literal, NamedTuple

from ct_peers.zoo import PUBLISHED
from ct_studies.problems import FIRST_UNSEEN_SYSTEM, PROBLEMS, Flags, random_system
from custom_envs import BUILT_IN_SYSTEMS

VERSION = 3

Part = Literal["family", "unseen", "gymnasium"]
Race = Literal["time", "episodes"]  # what the agents have an equal share of

PEERS = ("ppo", "sac", "crossq")
OURS = ("ct_ac_martingale", "ct_q_learning", "ct_ac_model_based", "ct_ac_linearized", "ct_td3")
SOLVER = "solver"  # no entrant, as it is given the equations, but a row to compare with
AGENTS = (*OURS, *PEERS, SOLVER)
FOR_OUR_ENVS = frozenset({*OURS, SOLVER}) - {"ct_td3"}  # they sit out Gymnasium's

SEEDS: dict[Part, int] = {"family": 2, "unseen": 1, "gymnasium": 3}
EVAL_EPISODES: dict[Part, int] = {"family": 200, "unseen": 200, "gymnasium": 20}
PATIENCE = 240.0  # the CPU seconds in which a run must play its episodes, in the race for those


class Entry(NamedTuple):
    """A problem, with the CPU seconds of the one race and the episodes of the other."""

    part: Part
    flags: Flags
    seconds: float = 10.0
    episodes: int = 100


def _gymnasium(env_id: str, seconds: float, episodes: int, **flags: float) -> dict[str, Entry]:
    return {env_id: Entry("gymnasium", {"env_id": env_id, **flags}, seconds, episodes)}


_SYSTEMS = [env_id for env_id in BUILT_IN_SYSTEMS if env_id not in ("LQRd-v1", "RandomSystem-v0")]
FAMILY = {
    name: Entry("family", PROBLEMS[name])
    for name in ("paper", "d=8", "double-integrator", "sensor", "delay", *_SYSTEMS)
}
UNSEEN = {
    f"random-{seed}": Entry("unseen", random_system(seed))
    for seed in range(FIRST_UNSEEN_SYSTEM, FIRST_UNSEEN_SYSTEM + 10)
}
MUJOCO = (  # each has some 20,000 steps in its episodes
    _gymnasium("HalfCheetah-v5", 45, 20)
    | _gymnasium("Hopper-v5", 45, 200)
    | _gymnasium("Walker2d-v5", 45, 200)
    | _gymnasium("Swimmer-v5", 45, 20)
    | _gymnasium("Reacher-v5", 20, 400)
)
CLASSIC = _gymnasium("Pendulum-v1", 5, 24) | _gymnasium("MountainCarContinuous-v0", 15, 8, dt=0.05)
ENTRIES = FAMILY | UNSEEN | MUJOCO | CLASSIC
OTHERS = {  # not in the suite, but they can be named
    name: Entry("family", PROBLEMS[name]) for name in ("d=32", "dt=0.002", "RandomSystem-v0")
}

QUICK_PROBLEMS = ("paper", "DoubleWell-v0", f"random-{FIRST_UNSEEN_SYSTEM}", "Pendulum-v1")
QUICK_SEEDS = 1

# An agent whose step falls to 0 at the end of its budget needs one that about fits the time.
EPISODES_PER_SECOND = {"ct_q_learning": 150, "ct_ac_model_based": 1}
USUAL_EPISODES_PER_SECOND = 300
WITHOUT_A_SCHEDULE = ("ct_td3", *PEERS)
MOST_EPISODES = 10**7
MODEL_EPISODES = 10  # with more, the model-based agent would take minutes

# The peers' defaults save CPU time. Where only episodes count, they learn more from each.
FOR_FEW_EPISODES: dict[str, Flags] = {
    "ppo": {"num_envs": 4, "rollout_steps": 128, "minibatch": 64},
    "sac": {"num_envs": 4},
}
AS_PUBLISHED: Flags = {"num_envs": 4, "gradient_steps": 4}  # a step of Adam for each of the env


def settings(agent: str, problem: str, entry: Entry, race: Race) -> dict[str, Flags]:
    """The flags of an agent's runs: its defaults, and for some peers also the Zoo's."""
    flags = entry.flags | budget(agent, entry, race)
    flags["eval_episodes"] = EVAL_EPISODES[entry.part]
    found = {"default": flags | _thrift(agent, entry, race)}
    # On MuJoCo the Zoo's SAC would play half of its steps at random, and its CrossQ take an hour.
    is_unfit = race == "episodes" and problem in MUJOCO and agent != "ppo"
    if problem in PUBLISHED.get(agent, {}) and not is_unfit:
        found["zoo"] = flags | PUBLISHED[agent][problem]
    return found


def _thrift(agent: str, entry: Entry, race: Race) -> Flags:
    if race == "time":
        return {}
    if agent == "crossq" and entry.part == "gymnasium":
        return AS_PUBLISHED
    return FOR_FEW_EPISODES.get(agent, {})


def budget(agent: str, entry: Entry, race: Race) -> Flags:
    """The flags that limit a run."""
    if agent == SOLVER:
        return {}
    if race == "episodes":
        episodes = MODEL_EPISODES if agent == "ct_ac_model_based" else entry.episodes
        return {"episodes": episodes, "cpu_limit": max(PATIENCE, entry.seconds)}
    if agent in ("ct_ac_linearized", "ct_ac_infinite_width"):  # it gets worse if it trains on
        return {"cpu_limit": entry.seconds}
    rate = EPISODES_PER_SECOND.get(agent, USUAL_EPISODES_PER_SECOND)
    fitting = math.inf if agent in WITHOUT_A_SCHEDULE else rate * entry.seconds
    return {"episodes": math.ceil(min(fitting, MOST_EPISODES)), "cpu_limit": entry.seconds}
