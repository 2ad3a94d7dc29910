"""A researcher's own modules and optimizers in a `Run`."""

import copy
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from torch import nn

import ct_ac_linearized
import ct_core
from ct_core import BadInputError, Run


@dataclass
class Args(ct_core.CommonArgs):
    episodes: int = 4
    width: int = 8
    eval_episodes: int = 2
    dt: float = 0.25


@pytest.fixture
def args(tmp_path):
    return Args(runs_dir=tmp_path)


def linear(args, sizes):
    return nn.Linear(sizes.state_dim, sizes.action_dim)


def noisy(args, sizes):
    layers = nn.Linear(sizes.state_dim, 5), nn.BatchNorm1d(5), nn.Dropout(), nn.Linear(5, 1)
    return nn.Sequential(*layers)


def idle_states(envs):
    action = 0 * envs.reset()
    return torch.cat([envs.advance(action) for _ in envs.times], 1)


def train(args, optimizer=torch.optim.Adam, model=noisy):
    """Four networks, a target, a schedule and a buffer, all of which the loss depends on."""
    networks = {"actor": linear, "critic": linear, "model": model, "twin": linear}
    with Run(args, "own", networks=networks) as run:
        target = run.keep("target", lambda own: copy.deepcopy(own["twin"]))
        weights = lambda own: [w for name in networks for w in own[name].parameters()]  # noqa: E731
        steps = run.keep("steps", lambda own: optimizer(weights(own), lr=0.1))
        schedule = run.keep("schedule", lambda own: torch.optim.lr_scheduler.LinearLR(own["steps"]))
        replay = run.keep("replay", lambda own: {"sum": np.zeros(1), "count": np.int64(0)})
        while run.training:
            with run.next_update():
                x = idle_states(run.envs)
                for memory, states in zip(replay, x, strict=True):
                    memory["sum"] += states.sum().item()
                    memory["count"] += 1
                goal = target(x).detach() + run.normal(4, 1) + float(replay[0]["count"])
                loss = (sum(net(x) for net in run.networks.values()) - goal).square().mean((1, 2))
                steps.zero_grad()
                loss.sum().backward()
                steps.step()
                schedule.step()
                if run.envs.update == 0:
                    target.load_state_dict(run.networks["twin"].state_dict())
                run.log(loss=loss)
        return run.finish()


def assert_same_state(first, second):
    torch.testing.assert_close(_numbers(first.state), _numbers(second.state), rtol=0, atol=0)
    assert first.curves["loss"].tolist() == second.curves["loss"].tolist()


def _numbers(state):
    if isinstance(state, dict):
        return {key: _numbers(x) for key, x in state.items() if not isinstance(x, str)}
    return list(map(_numbers, state)) if isinstance(state, list) else state


@pytest.mark.parametrize(
    "optimizer", [torch.optim.Adam, torch.optim.RMSprop, torch.optim.Adafactor]
)
def test_a_resumed_run_has_the_bits_of_a_whole_one(args, optimizer):
    args.num_seeds = 2
    whole, halves = train(args, optimizer), train(replace(args, episodes=2), optimizer)
    resumed = train(Args(resume=[half.folder for half in halves], episodes=4), optimizer)
    for first, second in zip(whole, resumed, strict=True):
        assert first.state["steps"]["state"][0]["step"] == 4
        assert_same_state(first, second)


@pytest.mark.parametrize("model", [linear, ct_ac_linearized.Actor], ids=["plain", "Network"])
def test_a_seed_trains_alike_alone_and_after_joining_a_batch_late(tmp_path, model):
    args = ct_ac_linearized.Args(width=8, episodes=4, eval_episodes=2, dt=0.25, runs_dir=tmp_path)
    (alone,) = train(replace(args, seed=2), model=model)
    early = [train(replace(args, seed=n, episodes=n), model=model)[0].folder for n in (1, 2)]
    first, joined = train(ct_ac_linearized.Args(resume=early, episodes=4), model=model)
    torch.testing.assert_close(_numbers(joined.state), _numbers(alone.state))
    assert all(weight.any() for weight in joined.network("model").parameters())
    assert not torch.equal(first.state["actor"]["weight"], joined.state["actor"]["weight"])


def test_one_seed_may_bring_its_own_objects(args):
    def fit(args):
        actor = nn.Sequential(nn.Linear(2, 1)).double()
        nn.init.ones_(actor[0].weight), nn.init.zeros_(actor[0].bias)
        optimizer = torch.optim.LBFGS(actor.parameters(), max_iter=1, lr=0.1)

        def closure():
            optimizer.zero_grad()
            (loss := actor(torch.ones(2).double()).square().sum()).backward()
            return loss

        with Run(args, "own", networks={"actor": actor}) as run:
            assert run.keep("optimizer", optimizer) is optimizer
            while run.training:
                with run.next_update():
                    run.log(loss=optimizer.step(closure))
            return run.finish()[0], actor

    (whole, actor), (half, _) = fit(args), fit(replace(args, episodes=2))
    assert_same_state(whole, fit(Args(resume=[half.folder], episodes=4))[0])
    assert whole.policy([[2.0]], 0.5) == actor(torch.tensor([2, 0.5]).double()).item()
    with pytest.raises(BadInputError, match="2 seeds cannot share one actor"):
        fit(replace(args, num_seeds=2))


class Gaussian(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)

    def forward(self, x):
        return torch.distributions.Normal(super().forward(x), 1)


class Predicting(Gaussian):
    def predict(self, states, times):
        return self(states).mean


class Timed(Gaussian):
    def forward(self, states, times):
        return super().forward(states).mean + times[:, None]


class Mean(nn.Module):
    def forward(self, x):
        return x.mean(dim=-1)


def idle(args, actor, /, **keep):
    with Run(args, "own", networks={"actor": actor}) as run:
        for name, make in keep.items():
            run.keep(name, make)
        while run.training:
            with run.next_update():
                pass
        return run.finish()[0]


@pytest.mark.parametrize(("actor", "time_weight"), [(Predicting, 0), (Timed, 1)])
def test_an_actor_may_say_how_it_is_called(args, actor, time_weight):
    result = idle(args, actor)
    weight, bias = (x.item() for x in result.state["actor"].values())
    assert result.policy([[2.0]], 0.5) == pytest.approx(2 * weight + bias + 0.5 * time_weight)


@pytest.mark.parametrize(
    ("actor", "keep", "cause"),
    [
        (Gaussian, {}, "returns a Normal.*predict"),
        (lambda: Mean(), {}, "both with and without the time"),
        (lambda: nn.Linear(1, 3), {}, r"gave shape \(7, 3\)"),
        (lambda: nn.LazyLinear(1), {}, "weight is lazy"),
        (lambda: "a net", {}, "must be a torch module"),
        (linear, {"odd": lambda own: {"file": print}}, r"cannot keep odd\['file'\]"),
        (linear, {"count": lambda own: 3}, "cannot keep count, of type int"),
        (linear, {"actor": lambda own: {}}, "already kept as 'actor'"),
    ],
)
def test_what_cannot_work_is_refused_before_training(args, actor, keep, cause):
    with pytest.raises(BadInputError, match=cause):
        idle(args, actor, **keep)
    assert not list(args.runs_dir.iterdir())


def test_a_resume_never_drops_or_invents_state(args):
    folder = idle(args, linear, memory=lambda own: [1]).folder
    before, again = (folder / "checkpoint.pt").read_bytes(), Args(resume=[folder], episodes=8)
    with pytest.raises(BadInputError, match="holds memory, which this agent does not keep"):
        idle(again, linear)
    with pytest.raises(BadInputError, match=r"the other .* \(the checkpoint has none\)"):
        idle(again, linear, memory=lambda own: [], other=lambda own: [])
    assert (folder / "checkpoint.pt").read_bytes() == before


@pytest.mark.parametrize("kept", [False, True])
def test_an_optimizer_that_no_checkpoint_holds_is_warned_of(args, capsys, kept):
    with Run(args, "own", networks={"actor": linear}) as run:
        optimizer = torch.optim.Adam(run.actor.parameters())
        if kept:
            run.keep("optimizer", optimizer)
        with run.next_update():
            run.actor(torch.ones(1, 1)).sum().backward()
            optimizer.step()
        with pytest.raises(KeyboardInterrupt):
            run.finish()
    assert ("Adam optimizer is in no checkpoint" in capsys.readouterr().err) != kept


def test_log_takes_any_numbers_at_any_update(args, read_events):
    args.num_seeds, outer = 2, torch.get_rng_state()
    with Run(args, "own", networks={}) as run:
        while run.training:
            with run.next_update():
                run.log(loss=0.3)
                if run.envs.update == 1:
                    first, second = idle_states(run.envs), idle_states(run.envs)
                    rewards = (
                        -500
                        * 0.25
                        * (1 + torch.stack([first, second])[:, :, :-1].square().sum((2, 3)))
                    )
                    run.log(**{"eval/late": np.array([[1, 2], [3, 5]]), "flag": True})
                with pytest.raises(BadInputError, match="first axis must be the 2 seeds"):
                    run.log(odd=torch.ones(3))
        result = run.finish()[1]
    curves = result.curves
    assert curves["loss"].tolist() == [0.3] * 4
    assert curves["episode"].tolist() == [0, 2, 2, 2]
    np.testing.assert_equal(curves["eval/late"], [np.nan, 4, np.nan, np.nan])
    assert curves["episodic_return"][1] == pytest.approx(rewards[:, 1].mean().item(), rel=1e-5)
    assert [event.value for event in read_events(result.folder).Scalars("eval/late")] == [4]
    assert (result.summary["episodes"], result.summary["return"]) == (2, None)
    assert torch.equal(torch.get_rng_state(), outer)


def test_each_seed_and_update_has_a_generator_of_its_own(args):
    def draws(args):
        with Run(args, "own", networks={}) as run:
            while run.training:
                with run.next_update():
                    yield from (run.normal(), run.normal())

    both = torch.stack([*draws(replace(args, num_seeds=2))])
    assert len(both.unique()) == 16
    assert torch.equal(torch.stack([*draws(replace(args, seed=2))]), both[:, 1:])


def test_an_observer_follows_an_agents_own_train(small_args):
    seen = []
    with ct_core.observing(lambda run: seen.append((run.episodes, run.policy()([[1.0]], 0)))):
        (result,) = ct_ac_linearized.train(small_args())
    assert [episodes for episodes, _ in seen] == [0, 1, 2, 3]
    assert seen[0][1] != seen[-1][1] == pytest.approx(result.policy([[1.0]], 0))
