import gymnasium as gym
import numpy as np
import pytest

from custom_envs import BUILT_IN_SYSTEMS, ControlAffineVectorEnv, DivergenceError
from custom_envs.sde import Lockstep


@pytest.mark.parametrize("exploration", ["white", "merged", "wiener"])
@pytest.mark.parametrize(
    ("env_id", "keywords"),
    [
        *(
            (env_id, {"units": "plain"} if "Random" in env_id else {})
            for env_id in BUILT_IN_SYSTEMS
        ),
        ("LQRd-v1", {"A": np.sin, "B": np.cos, "Sigma": np.exp, "R": np.exp}),
        ("LQRd-v1", {"state_dim": 70, "action_dim": 30, "R": 1, "Qf": 2}),  # two blocks of noise
    ],
)
def test_it_gives_exactly_what_the_vector_env_gives(env_id, keywords, exploration):
    usual = gym.make(env_id, integrator="euler", **keywords).unwrapped
    nominal = usual.u_nominal.mean()
    keywords = keywords | {"u_min": nominal - 2, "u_max": nominal + 2, "u_nominal": nominal}
    keywords |= {"dt": 0.05, "T": 0.5, "x0_std": 0.3, "exploration": exploration}
    if env_id == "CSTR-v0":  # it runs away under this clip, so choosing a step is slow
        keywords["integrator"] = "runge-kutta"
    system = gym.make(env_id, **keywords).unwrapped
    envs, lockstep, seeds = (
        ControlAffineVectorEnv(system, 3),
        Lockstep(system.simulator, 3),
        [5, 2**63, 0],
    )
    assert np.array_equal(lockstep.reset(seeds).astype(np.float32), envs.reset(seed=seeds)[0])
    steps = []
    for actions in np.random.default_rng(0).normal(
        nominal, 2, (system.steps, 3, system.action_dim)
    ):
        observations, reward, _, _, info = envs.step(actions)
        assert np.array_equal(lockstep.advance(actions).astype(np.float32), observations)
        steps.append((reward, info))
    for first in (0, system.steps - 1):
        rewards, infos = lockstep.outcomes(first)
        assert np.array_equal(rewards, [reward for reward, _ in steps[first:]])
        assert infos.keys() == {key for key in info if not key.startswith("_")}
        for key, values in infos.items():
            assert np.array_equal(values, [info[key] for _, info in steps[first:]])


@pytest.mark.parametrize(
    ("keywords", "action", "cause"),
    [
        ({}, np.nan, "action is not finite"),
        ({}, np.inf, "action is not finite"),  # though the clip would hide it
        ({"u_max": np.inf}, 1e45, "smaller dt"),
        ({"u_max": np.inf, "B": 0, "R": 1}, 1e200, "reward_rate"),
    ],
)
def test_a_fault_names_its_copy(keywords, action, cause):
    lockstep = Lockstep(gym.make("LQRd-v1", dt=0.5, **keywords).unwrapped.simulator, 3)

    def play():
        lockstep.reset([0, 1, 2])
        for _ in range(2):
            lockstep.advance(np.array([[0.0], [action], [1.0]]))
        lockstep.outcomes(0)

    with pytest.raises(DivergenceError, match=cause) as fault:
        play()
    assert fault.value.copies == [1]
