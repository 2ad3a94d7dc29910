"""The manual's new kind of problem works, and its table of features is the methods' own lists."""

import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import ct_core
import ct_theory
import custom_envs
from ct_core.storage import import_agent
from ct_theory import episodes
from ct_theory.flow import solver
from custom_envs import mixed_copies_env, optimum

PAGE = (Path(__file__).parents[1] / "docs/features.md").read_text()
AGENTS = ["ct_ac_linearized", "ct_ac_infinite_width", "ct_ac_gradient", "ct_ac_martingale"]
AGENTS += ["ct_q_learning", "ct_ac_model_based"]


@pytest.fixture
def jumps():
    """The names that the example defines."""
    exec(re.search(r"```python\n(.*?)```", PAGE, re.S)[1], names := {})
    yield names
    del gym.registry["Jumpy-v0"]


def test_the_table_is_that_of_the_methods():
    lines = PAGE.partition("## The table")[2].split("\n\n")[1].splitlines()
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    table = {
        row[0].replace("`", ""): {name for name, x in zip(header, row, strict=True) if x == "yes"}
        for row in rows
    }
    for own in (own for own in table.values() if "real plants" in own):
        own ^= {"real plants", *custom_envs.sde.features.OF_REAL_PLANTS}
    assert table == {
        **{agent: import_agent(agent).Args.supports for agent in AGENTS},
        **{f"learning_flow, {rule} rule": own for rule, own in solver.SUPPORTED.items()},
        "solve": custom_envs.solver.SUPPORTED,
        "optimal_control": optimum.SUPPORTED,
        "The one-step theory": episodes.SUPPORTED,
        "MixedCopies-v0": mixed_copies_env.SUPPORTED,
    }


def test_jumps_have_their_mean_and_variance_in_a_vector_env(jumps):
    envs = gym.make_vec("Jumpy-v0", 10_000)
    envs.reset(seed=0)
    last = [envs.step(np.zeros((10_000, 1)))[0] for _ in range(50)][-1]
    chance = 2 * 0.02  # in each of 50 steps, of a jump by 0.5
    assert last.mean() == pytest.approx(1 + 0.5 * 50 * chance, abs=0.03)
    assert last.var() == pytest.approx(0.5**2 * 50 * chance * (1 - chance) + 0.0125, rel=0.05)


def test_the_env_its_vector_and_an_evaluation_meet_the_same_jumps(jumps):
    env, envs = gym.make("Jumpy-v0"), gym.make_vec("Jumpy-v0", 3)
    env.reset(seed=7)
    envs.reset(seed=5)
    rewards = [env.step(np.zeros(1))[1] for _ in range(50)]
    assert rewards == [envs.step(np.zeros((3, 1)))[1][2] for _ in range(50)]
    played = custom_envs.evaluate_policy(env, lambda s, t: 0 * s, episodes=2, seed=7, beta=0)
    assert played.returns[0] == pytest.approx(sum(rewards))
    assert sum(rewards) < -1.5  # it has jumped, as it would else earn -1


@pytest.mark.slow
def test_td3_learns_under_jumps_and_gets_no_score(jumps, tmp_path):
    agent = import_agent("ct_td3")
    (run,) = agent.train(agent.Args(env_id="Jumpy-v0", episodes=200, runs_dir=tmp_path))
    assert run.summary["return"] > run.summary["zero_policy_return"] / 2
    assert run.summary["score"] is None
    assert "'jumps'" in " ".join(run.summary["notes"])
    assert ct_core.load_run(run.folder).evaluate().mean == pytest.approx(run.summary["return"], 0.1)


@pytest.mark.parametrize("name", AGENTS)
def test_an_agent_that_has_not_thought_about_jumps_refuses_them(jumps, name, tmp_path):
    agent = import_agent(name)
    with pytest.raises(ct_core.BadInputError, match="does not support 'jumps'"):
        agent.train(agent.Args(env_id="Jumpy-v0", runs_dir=tmp_path))


@pytest.mark.parametrize(
    "method",
    [
        custom_envs.solve,
        custom_envs.optimal_control,
        lambda env: ct_theory.play(env, np.zeros_like, seed=0),
        lambda env: ct_theory.learning_flow(env, rule="gradient", alpha=1, gradient_times=1),
        lambda env: ct_theory.value_residual(env, lambda s, t: s[:, 0], np.multiply, [[1.0]], 0),
        lambda env: gym.make("MixedCopies-v0", system="Jumpy-v0"),
    ],
)
def test_so_does_every_method_that_uses_the_equations(jumps, method):
    with pytest.raises((ValueError, custom_envs.NoOracleError), match="does not support 'jumps'"):
        method(gym.make("Jumpy-v0", integrator="euler"))


def test_a_transform_keeps_a_state_of_its_own_beside_wiener_exploration():
    class Late(custom_envs.Transform):
        """An action reaches the plant one step late."""

        feature = "lateness"

        def __init__(self, inner):
            super().__init__(inner, own_states=1)

        def step(self, state, action, normals, time):
            after = super().step(state, state[:, -1:], normals, time)
            after[:, -1:] = action
            return after

    keywords = {"drift": np.zeros_like, "control_matrix": 1.0, "diffusion": 0.1, "dt": 0.1}
    keywords |= {"reward_rate": lambda s, a: -s[:, 0], "exploration": "wiener"}
    paths = []
    for transforms, actions in (([Late], [3, -1, 2]), ([], [0, 3, -1])):
        env = gym.make("ControlAffineSDE-v0", **keywords, transforms=transforms)
        env.reset(seed=0)
        paths.append([env.step([action])[0].tolist() for action in actions])
    assert paths[0] == paths[1]
