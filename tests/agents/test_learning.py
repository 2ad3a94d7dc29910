"""Each agent learns, at its defaults but for the budget, on a plant that is drawn at random."""

import numpy as np
import pytest

from ct_core.storage import import_agent

BUDGETS = {
    "ct_ac_linearized": {"width": 256},
    "ct_ac_infinite_width": {"width": 256},
    "ct_ac_gradient": {"width": 256, "episodes": 800},
    "ct_ac_martingale": {"width": 64, "episodes": 240},
    "ct_q_learning": {"episodes": 200},
    "ct_ac_model_based": {"episodes": 2},
    "ct_td3": {"episodes": 200},
}
SLOW = {"ct_q_learning", "ct_td3"}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in BUDGETS]
)
def test_each_agent_learns(name, tmp_path):
    random = np.random.default_rng(list(name.encode()))
    # Algorithm 1 needs B and the start to be positive.
    plant = {"A": random.uniform(-1, 0.5), "B": random.uniform(0.7, 1.3)}
    plant["x0_mean"] = random.uniform(0.7, 1.3)
    agent = import_agent(name)
    args = agent.Args(env_kwargs=plant, eval_episodes=32, runs_dir=tmp_path, **BUDGETS[name])
    (result,) = agent.train(args)
    assert result.summary["oracle_kind"] == "exact"
    assert result.summary["score"] > 0.9
