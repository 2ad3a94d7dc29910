"""The search that the peers' defaults come from. It sees only problems that ours were tuned on."""

from collections.abc import Sequence

import numpy as np

from benchmarks.linear_plants import linear_plant
from benchmarks.measurement import Job, on_all_cores
from ct_studies.leaderboard.suite import Entry, Race, budget
from ct_studies.output import Rows
from ct_studies.problems import PROBLEMS, Flags, random_system

TUNING = {
    "paper": PROBLEMS["paper"],
    "DoubleWell-v0": PROBLEMS["DoubleWell-v0"],
    "random-0": random_system(0),
    "random-1": random_system(1),
    "linear-0": {"env_kwargs": linear_plant(0)},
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


def search(agents: Sequence[str]) -> Rows:
    """Each cell is one seed's score. In the mean, a score counts as at least -1."""
    yield "peer", "change", *TUNING, "mean"
    for agent in agents or CANDIDATES:
        limits = budget(agent, Entry("family", {}), RACES[agent]) | {"eval_episodes": 200}
        for changes in CANDIDATES[agent]:
            flags = FIRST_GUESSES[agent] | limits | changes
            outcomes = on_all_cores([Job(agent, own | flags) for own in TUNING.values()])
            scores = np.array([-np.inf if s["score"] is None else s["score"] for (s,) in outcomes])
            words = " ".join(f"--{name.replace('_', '-')} {x}" for name, x in changes.items())
            mean = scores.clip(min=-1).mean()
            yield agent, words or "none", *(f"{score:.3g}" for score in (*scores, mean))
