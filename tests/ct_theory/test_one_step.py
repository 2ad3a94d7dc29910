"""The one-step law against real networks, stepped by the agent's own `update`."""

import functools

import gymnasium as gym
import numpy as np
import pytest
import torch

import ct_theory
from ct_ac_linearized import Args
from ct_studies.theory_checks.findings import Rate, relative_error
from ct_studies.theory_checks.one_step import (
    ENV_IDS,
    FRESH_NOISE_MISPRINTS,
    absolute_errors,
    fresh_noise_errors,
    same_noise_errors,
)
from ct_studies.theory_checks.real_step import RealStep
from ct_theory import MISPRINTS, LinearizedNetwork, OneStepLaw, PrintedOneStepLaw
from ct_theory.printed import printed_slope_variances, slope_variances


@functools.cache
def trained(env_id, **keywords):
    # Few steps and large alphas: quick, and the two alphas cannot stand in for each other.
    alphas = {"alpha_actor": 20.0 if env_id == "ModulatedGain-v0" else 1.0, "alpha_critic": 0.3}
    args = Args(
        env_id=env_id,
        env_kwargs=keywords,
        width=128,
        dt=0.04,
        integrator="euler",
        learning_rate=1e-5,
        **alphas,
    )
    return RealStep.after_training(args, gradient_time=2)[0]


@functools.cache
def sampled(env_id, **keywords):
    return trained(env_id, **keywords).fresh_noise(4000)


def small_networks():
    rng = np.random.default_rng(0)
    return [LinearizedNetwork.from_weights(rng.normal(size=(k, 8)), rng.random(8)) for k in (1, 2)]


@pytest.mark.parametrize(
    ("env_id", "keywords"),
    [
        ("LQRd-v1", {}),
        ("LQRd-v1", {"u_max": 5, "Qf": 50}),  # the clip binds, and a terminal reward
        ("ModulatedGain-v0", {}),
        ("ModulatedGain-v0", {"exploration": "merged", "x0_std": 0.3}),
        ("ModulatedGain-v0", {"exploration": "wiener", "u_max": 1}),
        ("DoubleWell-v0", {}),
    ],
)
def test_with_its_own_kernel_the_error_is_of_second_order(env_id, keywords):
    etas, step = [1e-4, 1e-3], trained(env_id, **keywords)
    errors = [absolute_errors(step.with_rate(eta)) for eta in etas]
    assert [Rate(etas, row).slope for row in np.transpose(errors)] == pytest.approx(
        [2] * 5, abs=0.03
    )
    assert (np.abs(step.law().variables.action) > keywords.get("u_max", 0)).any()


@pytest.mark.parametrize("env_id", ENV_IDS)
def test_the_limits_error_falls_as_the_root_of_the_width(env_id):
    widths, errors = [16, 2**14], []
    for width in widths:
        args = Args(
            env_id=env_id,
            width=width,
            num_seeds=8,
            dt=0.1,
            integrator="euler",
            learning_rate=0.1 / width**0.5,
        )
        errors.append([same_noise_errors(step) for step in RealStep.after_training(args, 0)])
    rates = [Rate(widths, by_seed) for by_seed in np.transpose(errors)]
    assert -0.65 < np.mean([rate.slope for rate in rates]) < -0.35
    assert max(rate.typical[-1] for rate in rates) < 0.04  # 2% at four times the width


@pytest.mark.parametrize(
    "misprint", [name for name in MISPRINTS if name not in FRESH_NOISE_MISPRINTS]
)
def test_each_misprint_alone_spoils_the_path(misprint):
    step = trained("ModulatedGain-v0")
    assert same_noise_errors(step, kernel="own", misprints=[]).max() < 1e-4
    assert same_noise_errors(step, kernel="own", misprints=[misprint]).max() > 1e-2


@pytest.mark.parametrize(
    ("env_id", "keywords"),
    [
        ("LQRd-v1", {}),
        ("LQRd-v1", {"exploration": "wiener", "exp_noise": 1.0, "x0_std": 0.05}),
        ("ModulatedGain-v0", {"exploration": "merged", "exp_noise": 0.1, "Sigma": 0.05}),
    ],
)
def test_with_small_fresh_noise_both_forms_match_monte_carlo(env_id, keywords):
    law = trained(env_id, **keywords).law()
    assert fresh_noise_errors(law.fresh_noise(), sampled(env_id, **keywords)).max() < 0.05
    errors = fresh_noise_errors(law.fresh_noise_linearized(), sampled(env_id, **keywords))
    assert errors[:, :2].max() < 0.1  # Ds and Da


def test_the_gaussian_closure_also_holds_under_large_noise():
    errors = fresh_noise_errors(
        trained("ModulatedGain-v0").law().fresh_noise(), sampled("ModulatedGain-v0")
    )
    assert errors[:, 0].max() < 0.05


@pytest.mark.parametrize("kernel", ["limit", "own"])
def test_without_noise_the_fresh_mean_is_the_path(kernel):
    law = trained("LQRd-v1", exp_noise=0, Sigma=0).law(kernel=kernel)
    for moments in (law.fresh_noise(), law.fresh_noise_linearized()):
        assert relative_error(moments.mean, law.same_noise()).max() < 1e-3
        assert np.max(moments.variance) < 1e-20


@pytest.mark.parametrize("misprint", [*FRESH_NOISE_MISPRINTS, "slope_term"])
def test_each_misprint_alone_spoils_the_moments(misprint):
    laws = (
        trained("LQRd-v1").law(PrintedOneStepLaw, misprints=names) for names in ([], [misprint])
    )
    right, wrong = (fresh_noise_errors(law.fresh_noise(), sampled("LQRd-v1")) for law in laws)
    assert right[:, :2].max() < 0.1
    assert wrong[:, :2].max() > 0.5


def test_the_printed_law_is_the_theorems_formula():
    step = trained("ModulatedGain-v0")
    law, (t, s, r, _, z), dt = step.law(PrintedOneStepLaw), step.episode, 0.04
    _, a, slope, v, rate = law.variables
    Y = np.cumprod([1, *(1 + (a + slope) * dt + 0.1 * np.cos(s) * z * dt**0.5)])
    C = ct_theory.tangent_kernel(s[:, None], s[:, None], 1.0) / np.outer(s, s)
    h, q = 1 + np.tanh(s) / 2, rate + r - 0.1 * v
    expected = [
        1e-5 * 20 * Y[k] * (h / Y[1:])[:k] @ C[:k, :k] @ q[:k] * dt**2 for k in range(len(t))
    ]
    assert law.same_noise().state == pytest.approx(expected, rel=1e-6)


def test_the_slopes_variances_at_initialisation():
    from ct_studies.theory_checks.gaussian import sampled_slope_variances

    x, measured = np.array([[1.0, 0.5]]), sampled_slope_variances(20_000)
    assert slope_variances(x)[:, 0] == pytest.approx(measured, rel=0.04)
    assert (printed_slope_variances(x)[:, 0] > 2 * measured).all()


@pytest.mark.parametrize("exploration", ["white", "merged", "wiener"])
def test_play_gives_the_envs_own_episode(exploration):
    env, (actor, _) = (
        gym.make("DoubleWell-v0", exploration=exploration, x0_std=1, integrator="euler"),
        small_networks(),
    )
    episode = ct_theory.play(env, actor, seed=5)
    env.reset(seed=5)
    for state, rate in zip(episode.states, episode.reward_rates, strict=True):
        assert env.unwrapped.state == state
        assert env.step(actor([[state]]))[1] == pytest.approx(rate * 0.02)


@pytest.mark.parametrize("keywords", [{"state_dim": 2}, {"B": [[1, 1]]}])
def test_more_than_one_dimension_is_refused(keywords):
    (actor, critic), env = small_networks(), gym.make("LQRd-v1", **keywords)
    episode = ct_theory.play(gym.make("LQRd-v1"), actor, 0)
    with pytest.raises(ValueError, match=r"must have shape|must give 2 actions"):
        ct_theory.play(env, actor, 0)
    with pytest.raises(ValueError, match="one state and one action"):
        OneStepLaw(env, actor, critic, episode, learning_rate=0.1)


def test_other_bad_input_is_named():
    (actor, critic), env = small_networks(), gym.make("LQRd-v1")
    good = {"env": env, "actor": actor, "critic": critic, "learning_rate": 0.1}
    good["episode"] = ct_theory.play(env, actor, 0)
    for change, cause in [
        ({"env": gym.make("LQRd-v1", dt=0.1, integrator="euler")}, "10 steps"),
        ({"env": gym.make("LQRd-v1", dt=1e-5)}, "limit"),
        ({"actor": critic}, "the actor must read s"),
        ({"learning_rate": np.nan}, "learning_rate"),
        ({"kernel": "ntk"}, "kernel"),
        ({"misprints": ["typo"]}, "'typo' is not one of"),
    ]:
        with pytest.raises(ValueError, match=cause):
            PrintedOneStepLaw(**good | change)
    with pytest.raises(ValueError, match="not a network of Algorithm 1"):
        LinearizedNetwork.from_checkpoint({"units": torch.ones(1)})
