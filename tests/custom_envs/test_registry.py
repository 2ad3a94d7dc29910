"""What must hold for every env that the package registers."""

import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence
from stable_baselines3 import PPO
from stable_baselines3.common.env_checker import check_env as check_env_for_sb3

from custom_envs import ControlAffineVectorEnv, evaluate_policy

pytestmark = pytest.mark.filterwarnings("ignore:.*(infinity|symmetric and normalized)")


def van_der_pol(s):
    return np.column_stack([s[:, 1], (1 - s[:, 0] ** 2) * s[:, 1] - s[:, 0]])


def gain(s):
    return np.tile([[0.0], [1.0]], (len(s), 1, 1))


def noise(s):
    return 0.1 * s[:, None, :] * np.eye(2)


def cost(s, a):
    return -(s**2).sum(axis=1) - 0.1 * a[:, 0] ** 2


USERS_SYSTEM = {"drift": van_der_pol, "control_matrix": gain, "diffusion": noise}
USERS_SYSTEM |= {"reward_rate": cost, "state_dim": 2, "action_dim": 1, "dt": 0.05, "u_max": 3}

SMALL = {
    "RadialHJB-v0": {"state_dim": 1, "strength": 5, "x0_mean": 3},
    "MixedCopies-v0": {"copies": 1},
}
SMALL["CartPoleSwingUp-v0"] = {"T": 1.0}
SMALL["CSTR-v0"] = {"x0_std": [0.004, 0.3], "T": 0.4, "integrator": "runge-kutta"}  # no runaway
SMALL["QuadrupleTank-v0"] = {"T": 45.0, "integrator": "runge-kutta"}
SMALL["PlanarQuadrotor-v0"] = {"T": 0.8, "integrator": "runge-kutta"}
SMALL["Tracking-v0"] = {"T": 1.0}
BEST_KNOWN = "CartPoleSwingUp-v0", "QuadrupleTank-v0", "PlanarQuadrotor-v0", "CSTR-v0", "Heater-v0"

every_scheme = pytest.mark.parametrize("exploration", ["white", "merged", "wiener"])


def ids():
    return [
        name
        for name, spec in gym.registry.items()
        if "custom_envs." in str(spec.entry_point) and spec.namespace is None
    ]


@pytest.fixture(params=ids())
def make(request):
    """`gym.make`, or `gym.make_vec` if given a number of copies, for each id in turn."""
    required = (
        USERS_SYSTEM if request.param == "ControlAffineSDE-v0" else SMALL.get(request.param, {})
    )

    def make(*copies, **keywords):
        return (gym.make_vec if copies else gym.make)(request.param, *copies, **required | keywords)

    return make


def step(env):
    return env.step(np.ones(env.action_space.shape) + env.unwrapped.u_nominal)


def path(env, seed=None):
    return np.array([env.reset(seed=seed)[0], *(step(env)[0] for _ in range(5))])


def test_the_suite_covers_the_family():
    names = "ConstantDrift ModulatedGain DoubleWell ConverseHJB StochasticPendulum ControlAffineSDE"
    assert set(ids()) >= {"LQRd-v1", *(f"{name}-v0" for name in names.split())}


@every_scheme
@pytest.mark.parametrize("keywords", [{}, {"x0_std": 1, "observe_time": True, "u_max": np.inf}])
def test_gymnasium_accepts_it(make, exploration, keywords, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    env = make(exploration=exploration, **keywords).unwrapped
    check_env(env, skip_render_check=bool(keywords) or exploration != "white")


def test_stable_baselines_accepts_it_if_the_action_is_bounded(make):
    env = make() if make().action_space.is_bounded() else make(u_max=10)
    check_env_for_sb3(env)


@every_scheme
def test_a_seed_fixes_the_path(make, exploration):
    # LQRd-v1's nondeterministic=True makes check_env skip this.
    env = make(exploration=exploration, x0_std=0.5)
    assert np.array_equal(path(env, seed=3), path(env, seed=3))
    assert not np.array_equal(path(env, seed=3), path(env, seed=4))
    seeded_at_birth = make(exploration=exploration, x0_std=0.5, seed=3)
    assert np.array_equal(path(seeded_at_birth), path(env, seed=3))
    assert np.array_equal(path(seeded_at_birth), path(env))


@every_scheme
def test_the_vector_env_equals_the_single_envs(make, exploration):
    keywords = {"exploration": exploration, "x0_std": 0.5}
    native, sync = make(11, **keywords), make(11, vectorization_mode="sync", **keywords)
    assert isinstance(native, ControlAffineVectorEnv)
    assert data_equivalence(native.reset(seed=5), sync.reset(seed=5), exact=True)
    system = native.system
    shape = system.steps + 4, 11, system.action_dim
    sizes = np.minimum(5, (system.u_max - system.u_min) / 4)
    actions = np.random.default_rng(0).normal(system.u_nominal, sizes, shape)
    for action in actions:  # through an autoreset
        assert data_equivalence(native.step(action), sync.step(action), exact=True)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
@pytest.mark.parametrize("copies", [(), (3,)])
def test_a_copy_continues_the_same_episode(make, clone, copies):
    env = make(*copies, exploration="wiener")
    path(env, seed=1)
    twin = clone(env)
    assert data_equivalence(step(env), step(twin), exact=True)
    assert np.array_equal(path(env), path(twin))


def test_the_reported_slope_is_that_of_the_reward(make):
    def first_step(action):
        env = make()
        env.reset(seed=0)
        return env.step(env.unwrapped.u_nominal + action * np.eye(env.unwrapped.action_dim)[0])

    slope = (first_step(0.6)[1] - first_step(0.4)[1]) / 0.2 / make().unwrapped.dt  # r is quadratic
    assert first_step(0.5)[4]["reward_action_gradient"][0] == pytest.approx(slope, abs=1e-7)


@pytest.mark.slow
def test_a_simulation_of_the_optimal_policy_earns_the_optimum(make, shared_oracle, request):
    env = make()
    oracle = shared_oracle(env)
    simulated = evaluate_policy(env, oracle.policy, episodes=4000)
    assert oracle.exact or env.spec.id in BEST_KNOWN
    allowed = 3 * simulated.standard_error + oracle.grid_error
    assert simulated.mean == pytest.approx(oracle.expected_return, abs=allowed)
    idle = evaluate_policy(env, lambda s, t: np.tile(oracle.zero_policy_action, (len(s), 1)))
    assert idle.mean + 10 * idle.standard_error < oracle.expected_return
    start = env.reset(seed=0)[0][None]
    twin = pickle.loads(pickle.dumps(oracle))
    assert np.array_equal(twin.policy(start, 0), oracle.policy(start, 0))
    if env.spec.id == "Heater-v0":
        reason = "its costs vary so much that the yardstick's own sample is too small for 1%"
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    assert oracle.grid_error < 0.01 * max(abs(oracle.expected_return), oracle.reward_swing)


@pytest.mark.slow
def test_ppo_learns_an_env_as_it_is(shared_oracle):
    env = gym.make("ModulatedGain-v0")
    settings = {"n_steps": 250, "batch_size": 125, "learning_rate": 3e-3, "device": "cpu"}
    settings["policy_kwargs"] = {"log_std_init": 1.0}  # the actions are not of unit size
    model = PPO("MlpPolicy", env, gamma=np.exp(-0.1 * 0.02), seed=0, **settings).learn(5000)
    learned = evaluate_policy(env, lambda s, t: model.predict(s, deterministic=True)[0]).mean
    idle = evaluate_policy(env, lambda s, t: 0 * s).mean
    assert (learned - idle) / (shared_oracle(env).expected_return - idle) > 0.7
