import math
import types
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch

import ct_ac_martingale
import ct_ac_martingale as agent
import ct_core
import custom_envs
from benchmarks.linear_plants import linear_plant
from ct_ac_martingale import Actor, Args, Critic
from ct_core import EnvBatch, Sizes
from ct_core.envs import make_problem
from ct_core.nets.fused.layer import FusedLayer
from ct_core.support import thread_limit

# ds = (A s + B (clip(a) + b)) dt + Sigma dw, with costs Q s^2 + R clip(a)^2 and Qf s^2.
PLANT = {"A": -0.5, "B": 1.5, "Q": 1.0, "R": 0.5, "Qf": 0.5, "Sigma": 0.2, "exp_noise": 0.5}
BETA = 0.7


@pytest.fixture(autouse=True)
def one_thread():
    with thread_limit(1):
        yield


@pytest.fixture
def train(tmp_path):
    small = {"width": 64, "episodes": 12, "eval_episodes": 50, "runs_dir": tmp_path / "runs"}
    return lambda **flags: agent.train(Args(**small | flags))


def envs_for(args, seeds, copies):
    return EnvBatch(make_problem(args), seeds, copies, torch.device("cpu"))


def fused(network):
    network.fused = FusedLayer(network)
    return network


def no_draws(envs):
    return torch.zeros(1, 1, len(envs.times), 1)


def stabilising_actor(envs):
    """A network near a = -1.5 s. Its four units keep the gradient's dimension low."""
    actor = Actor(Args(width=4), Sizes(1, 1), [0])
    actor.first_layer[:, 0, 0] *= 100  # so that every unit bends, and the gradient is not tiny
    x = actor.inputs(torch.linspace(-2, 2, len(envs.times))[None, :, None], envs.times)
    (target,) = actor.weight_gradient(x, -1.5 * x[..., :1])
    actor.displacement.data = agent.least_squares(actor, x, target, 1e-3, 10)
    return fused(actor)


def gradient_estimates(actor, envs, args, count, critic=None, draws=None):
    estimates = []
    for envs.update in range(count):
        batch = agent.rollout(envs, actor, draws() if draws else no_draws(envs))
        x = actor.inputs(batch.states.flatten(1, 2), envs.times.repeat(batch.states.shape[1]))
        values = (critic.output(x) if critic else 0 * x[..., :1]).view_as(batch.rewards)
        advantage = agent.advantages(batch, values, envs.dt, args)
        variance = agent.noise_variance(actor, envs)
        slopes = agent.action_gradient(batch, advantage, envs, args.beta, variance)
        estimates.append(actor.weight_gradient(x, slopes.flatten(1, 2))[0].flatten())
    return torch.stack(estimates), batch


def gradient_through_the_simulation(actor, dt, u_max, paths=100_000):
    normal = torch.Generator().manual_seed(0)
    plant = types.SimpleNamespace(**PLANT)
    state, total = torch.ones(1, paths, 1), 0
    for time in torch.arange(round(1 / dt)) * dt:
        dither = actor.dither / math.sqrt(dt) * torch.randn(state.shape, generator=normal)
        action = (actor(actor.inputs(state, time)) + dither).clamp(-u_max, u_max)
        total = total - torch.exp(-BETA * time) * (plant.Q * state**2 + plant.R * action**2) * dt
        spread = math.hypot(plant.B * plant.exp_noise, plant.Sigma) * math.sqrt(dt)
        noise = spread * torch.randn(state.shape, generator=normal)
        state = state + (plant.A * state + plant.B * action) * dt + noise
    total = total - torch.exp(-BETA * time) * plant.Qf * state**2  # paid with the last step
    return torch.autograd.grad(total.mean(), actor.displacement)[0].flatten()


@pytest.mark.parametrize(("u_max", "dither"), [(math.inf, 0), (0.9, 0), (0.9, 0.2)])
@pytest.mark.slow
def test_at_lambda_0_the_mean_gradient_is_exact_whatever_the_critic(u_max, dither):
    args = Args(
        env_kwargs=PLANT, dt=0.125, integrator="euler", u_max=u_max, beta=BETA, trace_decay=0
    )
    envs = envs_for(args, [0], 1000)
    actor, critic = stabilising_actor(envs), Critic(Args(width=4), Sizes(1, 1), [0])
    critic.displacement.data.fill_(0.5)
    actor.dither.fill_(dither)
    normal = torch.Generator().manual_seed(1)
    estimates, batch = gradient_estimates(
        actor,
        envs,
        args,
        96 if dither else 40,
        critic,
        lambda: torch.randn(1, 1000, 8, 1, generator=normal),
    )
    exact = gradient_through_the_simulation(actor, args.dt, u_max)

    clipped_share = float(batch.is_clipped.float().mean())
    assert 0.2 < clipped_share < 0.8 or u_max == math.inf
    standard_error = estimates.std(dim=0) / math.sqrt(len(estimates))
    assert standard_error.norm() < 0.04 * exact.norm()  # so that the next line says something
    assert ((estimates.mean(dim=0) - exact).abs() < 4 * standard_error).all()


def test_the_other_episodes_mean_adds_no_bias_in_a_batch_of_two():
    envs = envs_for(Args(horizon=0.02), [0], 2)
    noise = envs.exp_noise / math.sqrt(envs.dt) * torch.tensor([[1, 1], [1, -1], [-1, 1], [-1, -1]])
    noise = noise[..., None, None]  # every pair of signs, each as a seed
    batch = agent.Batch(*[torch.zeros_like(noise)] * 8)._replace(noise=noise)
    variance = torch.full((4, 1, 1), envs.exp_noise**2)
    slopes = agent.action_gradient(batch, 7 + 3 * noise, envs, 0.0, variance)
    assert slopes.sum(dim=1).mean() == pytest.approx(3)


@pytest.mark.slow
def test_the_gradients_variance_stays_bounded_as_dt_falls_tenfold():
    actor, variances = stabilising_actor(envs_for(Args(), [0], 2)), []
    for dt in (0.1, 0.01):
        args = Args(env_kwargs=PLANT, dt=dt, beta=BETA, trace_decay=0)
        estimates, _ = gradient_estimates(actor, envs_for(args, [0], 32), args, 80)
        variances.append(float(estimates.var(dim=0).sum()))
    assert variances[1] < 1.5 * variances[0]  # the noise b itself has ten times the variance


@pytest.mark.parametrize("steps", [1, 2, 7, 16])
def test_the_advantages_are_the_sum_in_the_docstring(steps):
    torch.manual_seed(0)
    rewards, values, cost_of_noise = torch.randn(3, 1, 1, steps, 1)
    dt, args = 0.1, Args(beta=0.3, trace_decay=2.0)
    v, rate = [*values.flatten(), 0], args.beta + args.trace_decay / (steps * dt)
    r = rewards.flatten() + cost_of_noise.flatten()
    e = [r[k] + math.exp(-args.beta * dt) * v[k + 1] - v[k] for k in range(steps)]
    sums = [sum(math.exp(-rate * j * dt) * x for j, x in enumerate(e[k:])) for k in range(steps)]
    actual = agent.advantages(
        agent.Batch(None, None, rewards, None, cost_of_noise, None, None, None), values, dt, args
    )
    torch.testing.assert_close(actual.flatten(), torch.stack(sums))


class LinearActor(Actor):
    gain = -1.0

    def output(self, x):
        return self.gain * x[..., :1]


@pytest.mark.slow
def test_under_a_fixed_linear_policy_the_critic_finds_the_closed_form_value():
    flags = {"env_kwargs": PLANT | {"x0_std": 0.5}, "dt": 0.05, "beta": BETA, "width": 128}
    args = Args(**flags, episodes=40 * 256, batch_size=256, learning_rate=0, fit_points=5120)
    args = replace(args.with_defaults(Sizes(1, 1)), dither=False)
    envs, sizes = envs_for(args, [0], args.batch_size), Sizes(1, 1)
    actor, critic = fused(LinearActor(args, sizes, [0])), fused(Critic(args, sizes, [0]))
    for envs.update in range(args.updates):
        agent.update(actor, critic, agent.rollout(envs, actor, no_draws(envs)), envs, args)

    # v(s, t_k) = -(P_k s^2 + c_k). The terminal reward comes with the last step, undiscounted.
    plant, dt, discount = types.SimpleNamespace(**PLANT), args.dt, math.exp(-BETA * args.dt)
    growth = (1 + (plant.A + plant.B * actor.gain) * dt) ** 2
    variance = ((plant.B * plant.exp_noise) ** 2 + plant.Sigma**2) * dt
    P, c, terms = plant.Qf / discount, 0.0, []
    for _ in envs.times:
        c = discount * (c + P * variance)
        P = (plant.Q + plant.R * actor.gain**2) * dt + discount * P * growth
        terms.insert(0, (P, c))
    P, c = torch.tensor(terms).T

    envs.update += 1
    states = agent.rollout(envs, actor, no_draws(envs)).states
    exact = -(P * states[..., 0] ** 2 + c).flatten()
    x = critic.inputs(states.flatten(1, 2), envs.times.repeat(args.batch_size))
    assert (critic.output(x).flatten() - exact).norm() < 0.05 * exact.norm()


def test_conjugate_gradients_solve_the_damped_normal_equations_of_each_seed():
    torch.manual_seed(0)
    network = Actor(Args(width=2), Sizes(1, 2), [1, 2]).double()
    x, target = torch.randn(2, 9, 3).double(), torch.randn(2, 3, 2).double()
    units = torch.eye(6).double().view(6, 1, 3, 2).expand(6, 2, 3, 2)
    F = torch.stack([network.weight_derivative(x, [unit]).flatten(1) for unit in units], dim=-1)
    g = target.view(2, 6, 1)
    mu = 0.1 * (F @ g).square().sum(1, keepdim=True) / g.square().sum(1, keepdim=True)
    expected = torch.linalg.solve(F.mT @ F + mu * torch.eye(6), g)
    actual = agent.least_squares(network, x, target, 0.1, 6)
    torch.testing.assert_close(actual.view_as(g), expected)


def test_the_defaults_follow_the_stated_rule_and_yield_to_flags():
    def rule(d=1, **flags):
        args = Args(**flags).with_defaults(Sizes(d, 1))
        return args.episodes, args.batch_size, args.momentum, args.learning_rate

    assert rule() == (2400, 6, 0.25, pytest.approx(0.115))
    assert rule(d=8) == (8000, 20, 0, pytest.approx(0.115))
    assert rule(episodes=102_400) == (102_400, 64, 0, pytest.approx(0.0575))
    assert rule(episodes=8) == (8, 4, 0.5, 0.5)
    assert rule(batch_size=3, momentum=0, learning_rate=0) == (2400, 3, 0, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keywords", [{}, {"B": -1}, {"x0_mean": -1}, {"Q": 1, "R": 0.1}, {"u_max": 3}], ids=str
)
def test_it_solves_what_algorithm_1_cannot(train, keywords):
    (result,) = train(episodes=240, env_kwargs=keywords)
    assert 0.99 < result.summary["cost_ratio"] < 1.1


def test_the_critic_restarts_in_each_seed_whose_rewards_shrink_fivefold():
    critic = Critic(Args(width=1), Sizes(1, 1), [1, 2]).requires_grad_(False)
    kept = []
    for sizes in ([1, 1], [25, 15], [4, 4], [4, 2]):
        critic.displacement.fill_(1)
        batch = types.SimpleNamespace(rewards=-torch.tensor(sizes).float().view(2, 1, 1, 1))
        agent.restart_critic_if_stale(critic, batch)
        kept.append(critic.displacement.flatten(1).all(dim=1).tolist())
    assert kept == [[True, True], [True, True], [False, True], [True, False]]


@pytest.mark.slow
def test_it_tames_a_system_that_runs_away_at_first(train):
    results = train(episodes=480, env_kwargs={"A": 2}, horizon=2, dt=0.04, num_seeds=5)
    assert results[0].summary["zero_policy_return"] < 1000 * results[0].summary["optimal_return"]
    assert np.median([result.summary["cost_ratio"] for result in results]) < 1.1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keywords", "factor"),
    [
        ({"Q": 500 * 2.0**80}, 2.0**80),
        ({"Q": 500 * 2.0**-80}, 2.0**-80),
        ({"B": 1024, "u_max": 20 / 1024, "exp_noise": 0.05 / 1024}, 1),
        ({"x0_mean": 1024, "B": 1024, "Sigma": 102.4, "Q": 500 / 1024**2}, 1),
        ({"T": 4, "dt": 0.08, "A": -0.125, "B": 0.25, "Sigma": 0.05, "exp_noise": 0.1}, 4),
    ],
    ids=["huge reward", "tiny reward", "action", "state", "time"],
)
def test_a_change_of_units_changes_nothing(train, keywords, factor):
    plain, scaled = (
        train(beta=0, episodes=16, env_kwargs=given)[0].summary for given in ({}, keywords)
    )
    assert plain["score"] > 0.03
    assert scaled["return"] / factor == pytest.approx(plain["return"], rel=1e-4)


@pytest.mark.parametrize(
    "keywords", [{"Q": 0}, {"x0_mean": 0, "B": 0, "Sigma": 0}, {"T": 0.02}], ids=str
)
def test_with_nothing_to_learn_the_policy_stays_zero(train, keywords):
    (result,) = train(env_kwargs=keywords)
    assert not ct_core.load_policy(result.folder)([[1.0]], 0.0).any()


@pytest.mark.slow
@pytest.mark.parametrize("d", [1, 3])
def test_the_backends_agree(train, read_metrics, d):
    # Few iterations: conjugate gradients amplify float32's rounding as they go on.
    flags = {"data_dim": d, "critic_iterations": 3, "actor_iterations": 3}
    on_torch, on_kernels = (train(backend=name, **flags)[0] for name in ("torch", "fused"))
    for row, other in zip(*map(read_metrics, (on_torch.folder, on_kernels.folder)), strict=True):
        assert row == pytest.approx(other, rel=1e-3)
    assert on_torch.summary["return"] == pytest.approx(on_kernels.summary["return"], rel=1e-3)


def test_a_seed_does_not_depend_on_its_batch(train, read_metrics):
    together = read_metrics(train(num_seeds=3)[2].folder)
    alone = read_metrics(train(seed=3)[0].folder)
    # Up to rounding, which in torch depends on where in a tensor a number lies.
    assert together == [pytest.approx(row, rel=1e-4, nan_ok=True) for row in alone]


def test_an_interrupted_run_resumes_exactly(train, monkeypatch, tmp_path, read_weights):
    whole, update = train(episodes=20, exp_name="whole")[0].folder, agent.update

    def interrupted_update(actor, critic, batch, envs, args):
        if envs.update == 3:
            raise KeyboardInterrupt
        return update(actor, critic, batch, envs, args)

    with monkeypatch.context() as patch:
        patch.setattr(agent, "update", interrupted_update)
        with pytest.raises(KeyboardInterrupt):
            train(episodes=20, exp_name="cut", checkpoint_seconds=0)
    (cut,) = tmp_path.glob("runs/*cut*")
    assert torch.load(cut / "checkpoint.pt")["update"] == 3
    agent.train(Args(resume=[cut]))
    torch.testing.assert_close(read_weights(cut), read_weights(whole), rtol=0, atol=0)
    assert (cut / "metrics.csv").read_text() == (whole / "metrics.csv").read_text()


@pytest.mark.slow
def test_the_command_leaves_curves_a_policy_and_a_critic(command, tmp_path, read_events):
    status, out, _ = command("--width", 64, "--episodes", 240, agent=agent)
    (folder,) = tmp_path.glob("runs/LQRd-v1__ct_ac_martingale__1__*")
    assert (status, "finished" in out) == (0, True)
    losses = {tag for tag in read_events(folder).Tags()["scalars"] if tag.startswith("losses/")}
    assert losses == {
        f"losses/{x}" for x in ("value_error", "action_step", "clipped_fraction", "pace", "dither")
    }
    learned = custom_envs.evaluate_policy(gym.make("LQRd-v1"), ct_core.load_policy(folder)).mean
    assert learned == pytest.approx(-13.93, rel=0.05)
    assert ct_core.load_critic(folder)([[1.0]], 0.0) == pytest.approx([learned], rel=0.1)


def test_every_tensor_has_an_explicit_device(train):
    with torch.device("meta"):
        assert train(backend="torch", episodes=8)[0].summary["status"] == "finished"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_it_learns_on_a_gpu(train):
    assert train(cuda=True, episodes=240)[0].summary["cost_ratio"] < 1.1


class WithoutKey(gym.Wrapper):
    def __init__(self, missing):
        super().__init__(custom_envs.LQRdEnv())
        self.missing = missing

    def step(self, action):
        *rest, info = self.env.step(action)
        return *rest, {key: value for key, value in info.items() if key != self.missing}


@pytest.fixture
def foreign_env():
    gym.register("Foreign-v0", lambda missing=None: WithoutKey(missing))
    yield "Foreign-v0"
    del gym.registry["Foreign-v0"]


@pytest.mark.slow
def test_any_env_with_the_info_keys_trains_as_a_native_one(train, read_metrics, foreign_env):
    # The kernels would play the native episodes whole, and so round differently.
    foreign = train(env_id=foreign_env, eval_episodes=2, backend="torch")[0].folder
    native = read_metrics(train(backend="torch")[0].folder)
    assert read_metrics(foreign) == [row | {"episodic_length": 50} for row in native]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--env-kwargs", '{"exploration": "merged"}'], "does not support 'merged exploration'"),
        (["--env-kwargs", '{"exploration": "wiener"}'], "does not support 'wiener exploration'"),
        (
            ["--exploration-noise", 0, "--no-dither"],
            "exp_noise (--exploration-noise) must be above 0",
        ),
        *(
            (["--env-id", "Foreign-v0", "--env-kwargs", f'{{"missing": "{key}"}}'], repr(key))
            for key in ("exploration_noise", "reward_action_gradient")
        ),
        (["--batch-size", 1], "--batch-size"),
        (["--momentum", 1.5], "--momentum must be at most 1"),
        (["--damping", "nan"], "--damping"),
        (["--fit-points", 1], "--fit-points"),
        (["--batch-size", 60_000, "--dt", 1e-4], "60000 episodes of 10000 steps"),
    ],
)
@pytest.mark.usefixtures("foreign_env")
def test_what_it_cannot_learn_is_refused_before_any_file(command, tmp_path, flags, message):
    status, _, error = command(*flags, agent=agent)
    assert (status, message in " ".join(error.split())) == (2, True)
    assert not (tmp_path / "runs").exists()


def test_a_controlled_diffusion_is_refused_by_name(train):
    with pytest.raises(ct_core.BadInputError, match="controlled diffusion"):
        train(env_id="Merton-v0", exploration_noise=0.1)


@pytest.mark.slow
def test_where_control_can_barely_help_the_step_shrinks_and_does_no_harm(train):
    problem = {"env_id": "RadialHJB-v0", "data_dim": 40, "dt": 0.25}
    results = train(**problem, episodes=4000, batch_size=25, eval_episodes=200, num_seeds=5)
    costs = [run.summary["return"] / run.summary["zero_policy_return"] for run in results]
    assert np.median(costs) < 1.01
    assert np.median([run.curves["pace"][-1] for run in results]) < 0.3


@pytest.mark.slow
def test_a_continuing_problem_gets_a_stationary_policy_that_holds_beyond_T(train):
    keywords = {"A": 1, "Q": 1, "R": 0.1, "u_max": math.inf, "continuing": True}
    results = train(env_kwargs=keywords, beta=0.5, episodes=2400, num_seeds=3)
    assert np.median([result.summary["cost_ratio"] for result in results]) < 1.02
    assert results[0].policy([[1.0]], 0) == results[0].policy([[1.0]], 9)


def test_a_step_that_does_harm_is_taken_back(tmp_path):
    def sabotage(run):
        if run.episodes == 200 and not run.actor.setbacks:
            for tensor in (run.actor.recent_steps, run.actor.displacement):
                tensor.data.add_(-3 * run.actor.displacement.data)

    with ct_core.observing(sabotage):
        (result,) = ct_ac_martingale.train(
            ct_ac_martingale.Args(width=32, episodes=240, eval_episodes=8, runs_dir=tmp_path)
        )
    before, harmed, after = result.curves["discounted_return"][49:52]
    assert harmed < 100 * before
    assert after > 1.5 * before


def test_an_actor_that_sinks_below_the_zero_policy_returns_to_its_best(tmp_path):
    def sabotage(run):  # with no recent steps to blame
        if run.episodes == 200 and not run.actor.setbacks:
            run.actor.displacement.data.mul_(-1)
            run.actor.recent_steps.zero_()

    with ct_core.observing(sabotage):
        (result,) = agent.train(Args(width=32, episodes=240, eval_episodes=8, runs_dir=tmp_path))
    returns = result.curves["discounted_return"]
    assert returns[50] < returns[0]
    assert returns[51] > 1.5 * returns[:50].max()


def test_the_whitening_does_not_depend_on_the_origin_of_the_states():
    """x P x' is the kernel of a linear fit, here with a ridge as large as the correlations."""
    states = torch.randn(1, 40, 3, generator=torch.Generator().manual_seed(0)).double()
    weights = agent.Weights(torch.full((1, 1, 10, 1), 0.2), torch.ones(1, 1, 10, 1))
    kernels = []
    for origin in (0, 50):
        x = torch.cat([states - origin, torch.ones(1, 40, 1)], dim=-1)
        kernels.append(x @ agent.whitening(x, weights, Args(batch_size=4), 1, 0) @ x.mT)
    torch.testing.assert_close(*kernels)


@pytest.mark.parametrize(
    ("env_id", "is_sharp"), [("LQRd-v1", False), ("Pendulum-v1", False), ("Tracking-v0", True)]
)
def test_only_a_problem_that_depends_on_the_time_gets_sharp_units(train, env_id, is_sharp):
    (result,) = train(env_id=env_id, episodes=4, eval_episodes=2)
    assert (result.state["actor"]["first_layer"][0, -2].max() > 10) == is_sharp


@pytest.mark.slow
def test_it_learns_a_stiff_plant_with_more_states_than_a_usual_fit_has_episodes(train):
    (result,) = train(env_kwargs=linear_plant(64), width=256, episodes=20_000, score_episodes=0)
    assert result.summary["score"] > 0.9


@pytest.mark.slow
def test_it_learns_with_a_noise_for_each_action(train):
    keywords = {"state_dim": 2, "exp_noise": [0.03, 0.3], "dt": 0.05}
    results = train(env_kwargs=keywords, episodes=400, num_seeds=3)
    assert np.median([result.summary["score"] for result in results]) > 0.95


@pytest.mark.slow
def test_no_seed_chatters_between_the_bounds_to_escape_its_dither(train):
    results = train(width=256, episodes=2400, eval_episodes=300, num_seeds=4)
    assert max(result.summary["cost_ratio"] for result in results) < 1.02


WITH_A_SECOND_LAYER = """
class Actor(Actor):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.second_layer = nn.Parameter(torch.zeros_like(self.first_layer))
NETWORKS["actor"] = Actor
"""


def test_a_copy_with_a_second_layer_is_sent_to_the_gradient_agent(extended_agent, tmp_path):
    copy = extended_agent(WITH_A_SECOND_LAYER, of="ct_ac_martingale")
    with pytest.raises(ct_core.BadInputError, match=r"ct_ac_gradient\.py"):
        copy.train(copy.Args(width=8, runs_dir=tmp_path / "runs"))
    assert not (tmp_path / "runs").exists()
