import gymnasium as gym
import pytest
import torch

import ct_ac_linearized
from ct_core import EnvBatch, seed_batch
from ct_core.problem import make_problem


def test_seeds_that_take_turns_end_as_in_one_batch(train, monkeypatch, read_metrics, read_weights):
    whole = train(num_seeds=5, episodes=6, threads=1)
    monkeypatch.setattr(seed_batch, "CACHE_BYTES", 2 * 3 * 64 * 4)  # two actors
    sizes, update = [], ct_ac_linearized.update

    def update_and_spoil_seed_3(actor, *rest):
        sizes.append(len(actor.head))
        if len(sizes) == 5:
            actor.displacement.data[0] = torch.nan
        return update(actor, *rest)

    monkeypatch.setattr(ct_ac_linearized, "update", update_and_spoil_seed_3)
    folders = [result.folder for result in train(num_seeds=5, episodes=4, threads=1)]
    assert sizes == [2, 2, 1] * 2 + [2, 1, 1] * 2
    results = ct_ac_linearized.train(ct_ac_linearized.Args(resume=folders[::-1], episodes=6))[::-1]
    assert results[2].summary["status"] == "diverged"
    for index in (0, 1, 3, 4):
        assert read_metrics(folders[index]) == read_metrics(whole[index].folder)
        weights = read_weights(folders[index]), read_weights(whole[index].folder)
        torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize("wrapped", [False, True])
def test_step_gives_one_by_one_what_advance_gives_at_the_end(small_args, wrapped):
    problem = make_problem(small_args(data_dim=2, dt=0.25, env_kwargs={"R": 1, "Qf": 3}))
    plain = EnvBatch(problem, [4, 5], 3, torch.device("cpu"))
    if wrapped:
        object.__setattr__(problem, "env", gym.Wrapper(problem.env))
    envs, actions = EnvBatch(problem, [4, 5], 3, torch.device("cpu")), torch.randn(4, 2, 3, 2)
    assert torch.equal(envs.reset(), plain.reset())
    states, rewards, infos = zip(*map(envs.step, actions), strict=True)
    assert all(map(torch.equal, states, map(plain.advance, actions)))
    assert torch.equal(torch.stack(rewards, dim=2), plain.rewards())
    for key in ("exploration_noise", "reward_action_gradient", "time"):
        assert torch.equal(envs.stack(infos, key), plain.info(key))
        assert torch.equal(envs.info(key), plain.info(key))
    with pytest.raises(gym.error.ResetNeeded):
        envs.advance(actions[0])
