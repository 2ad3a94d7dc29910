"""Cross terms, outputs, setpoints, bounds for each action, and the infinite horizon."""

import math

import gymnasium as gym
import numpy as np
import pytest
import scipy.io
from scipy import linalg, optimize

from custom_envs import (
    DivergenceError,
    NoOracleError,
    evaluate_policy,
    optimal_control,
    read_env_file,
)

A, B = np.array([[0, 1], [-2, 0.3]]), np.array([[0.5, 0], [1, 2]])
CZ, DZ = np.array([[1, 0.5], [0, 2], [0, 0]]), np.array([[0.3, 0], [0.1, 0.2], [0, 1]])


def lq(**keywords):
    return gym.make("LQRd-v1", **{"u_max": np.inf} | keywords)


def test_an_output_is_its_own_square_and_excludes_the_matrices():
    env = lq(A=A, B=B, Cz=CZ, Dz=DZ, setpoint=[1, -1], x0_mean=[2, 1])
    env.reset(seed=0)
    _, reward, _, _, info = env.step([3, -1])
    z = CZ @ [1, 2] + DZ @ [3, -1]
    assert reward == pytest.approx(-0.02 * z @ z)
    assert info["reward_action_gradient"] == pytest.approx(-2 * DZ.T @ z)
    for clash in ({"Q": 500.0}, {"R": 0}, {"N": 0}):
        with pytest.raises(ValueError, match="leave out Q, R and N"):
            lq(Cz=1, **clash)


def test_a_continuing_problem_has_the_gain_and_cost_of_scipys_riccati_solver():
    oracle = optimal_control(
        lq(A=A, B=B, Cz=CZ, Dz=DZ, continuing=True, integrator="euler"), beta=0.5
    )
    F, G = math.exp(-0.005) * (np.eye(2) + 0.02 * A), math.exp(-0.005) * 0.02 * B
    Q, R, N = 0.02 * CZ.T @ CZ, 0.02 * DZ.T @ DZ, 0.02 * CZ.T @ DZ
    P = linalg.solve_discrete_are(F, G, Q, R, s=N)
    assert oracle.cost_matrix(7.0) == pytest.approx(P, rel=1e-7)
    assert oracle.gain(7.0) == pytest.approx(
        np.linalg.solve(R + G.T @ P @ G, G.T @ P @ F + N.T), rel=1e-7
    )
    assert (oracle.kind, oracle.bounds) == ("exact", (oracle.expected_return,) * 2)


@pytest.mark.slow
def test_a_continuing_return_runs_beyond_T_or_is_refused():
    env = lq(A=1, Q=1, R=0.1, Qf=9, integrator="euler", continuing=True)
    oracle = optimal_control(env, beta=0.5)
    assert oracle.expected_return == pytest.approx(-0.425410, abs=1e-6)  # by SciPy's solver
    played = evaluate_policy(env, oracle.policy, 0.5, 300)
    assert played.mean == pytest.approx(-0.425410, abs=4 * played.standard_error)
    with pytest.raises(DivergenceError, match="as fast as the discount"):
        evaluate_policy(env, lambda s, t: 0 * s, 0.5, 4)
    with pytest.raises(ValueError, match="needs beta > 0"):
        optimal_control(env, beta=0)
    with pytest.raises(NoOracleError):
        optimal_control(lq(A=1, B=0, continuing=True), beta=1)


@pytest.mark.parametrize("bounds", [{}, {"u_min": [-1, 0.2], "u_max": [0.1, np.inf]}])
def test_without_noise_the_optimum_is_that_of_the_best_sequence_of_actions(bounds):
    A3, B3 = linalg.block_diag(A, -1) + np.eye(3, k=2), np.vstack([B, [1, 0]])
    costs = {"Q": 2, "R": 0.5, "N": 0.2, "Qf": 1, "setpoint": [1, 0, -1]}
    env = lq(A=A3, B=B3, **costs, **bounds, Sigma=0, exp_noise=0, dt=0.1, T=0.6, integrator="exact")

    def cost(actions):
        env.reset(seed=0)
        return -sum(
            math.exp(-0.03 * k) * env.step(a)[1] for k, a in enumerate(actions.reshape(6, 2))
        )

    box = np.tile([env.action_space.low, env.action_space.high], 6).T.astype(float)
    best = optimize.minimize(cost, np.zeros(12), bounds=box, options={"ftol": 1e-13})
    oracle = optimal_control(env, beta=0.3)
    assert oracle.bounds == pytest.approx((-best.fun, -best.fun), rel=1e-6)
    assert oracle.policy([[1, 1, 1]], 0)[0] == pytest.approx(best.x[:2], abs=2e-3)
    assert oracle.kind == ("upper_bound" if bounds else "exact")


@pytest.mark.slow
def test_the_bracket_holds_the_double_integrators_optimum():
    # A third state that costs nothing keeps it from the grid, which gives 37.526 +- 0.019.
    env = lq(
        A=[[0, 1, 0], [0, 0, 0], [1, 0, -1]],
        B=[0, 1, 0],
        Q=[100, 1, 0],
        R=0.01,
        x0_mean=[1, 0, 0],
        u_max=5,
        integrator="euler",
    )
    oracle = optimal_control(env)
    earned, bound = oracle.bounds
    assert (oracle.kind, oracle.expected_return, oracle.doubt) == ("upper_bound", bound, None)
    assert 0 <= bound - earned < 0.005 * 37.5
    assert earned - 0.05 < -37.526 < bound + 0.05
    with pytest.raises(NoOracleError, match="without a binding clip"):
        oracle.gain(0)


def test_the_grid_takes_bounds_that_are_not_symmetric():
    # Below the setpoint only the upper bound can bind, and the even problem has its own solver.
    keywords = {"x0_mean": -1, "Q": 1, "R": 0.1, "dt": 0.1, "Sigma": 0.02}
    one_sided = optimal_control(lq(**keywords, u_min=-7, u_max=1)).expected_return
    assert one_sided == pytest.approx(
        optimal_control(lq(**keywords, u_max=1)).expected_return, rel=3e-4
    )


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"u_min": 2, "u_max": 1}, "u_min must be below u_max"),
        ({"u_max": [1, 2]}, r"u_max must be a number or have shape \(1,\)"),
        ({"u_min": np.nan}, "u_min must hold numbers"),
        ({"Cz": [[1], [2]], "Dz": [[1], [2], [3]]}, "sizes differ: Dz has size 3"),
        ({"A": A, "setpoint": [1, 2, 3]}, "sizes differ: setpoint"),
    ],
)
def test_bad_keywords_are_named(keywords, cause):
    with pytest.raises(ValueError, match=cause):
        lq(**keywords)


def test_a_file_with_other_names_is_read_through_keys(tmp_path, command):
    plant = {"A": A, "B2": B[:, :1], "C1": CZ[:1], "D12": DZ[:1, :1], "notes": {"by": "a struct"}}
    scipy.io.savemat(file := tmp_path / "plant.mat", plant)
    keywords = read_env_file(file, keys={"A": "A", "B": "B2", "Cz": "C1", "Dz": "D12"})
    assert pytest.approx(CZ[:1].T * 0.3) == lq(**keywords).unwrapped.N
    flags = (
        "--env-file",
        file,
        "--width",
        8,
        "--episodes",
        2,
        "--eval-episodes",
        2,
        "--u-max",
        "inf",
    )
    assert command(*flags, "--env-keys", "A=A", "B=B2", "Cz=C1", "Dz=D12")[0] == 0
    assert (
        command("--resume", *tmp_path.glob("runs/*"), "--env-file", file, "--episodes", 3)[0] == 0
    )
    assert (
        "The file has A, B2, C1, D12, notes: choose and rename these with --env-keys"
        in command(*flags)[2]
    )
    assert "it has no key 'B3'" in command(*flags, "--env-keys", "B=B3")[2]
    assert "takes pairs such as B=B2" in command(*flags, "--env-keys", "B2")[2]
