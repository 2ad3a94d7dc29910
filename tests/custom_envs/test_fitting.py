"""Fits to logs of plants that are drawn at random, and simulated here by their exact steps."""

import json
import re

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from scipy import integrate, linalg

import ct_ac_linearized
import ct_core
from custom_envs import ProblemWarning, UninformativeLogError, fit_system, load_fit, register_system


class Plant:
    """dx = (A x + B u) dt + sigma dw, logged in random units with noisy sensors."""

    def __init__(self, seed, d=2, m=1, growth=-0.5, sigma=0.1):
        self.rng = rng = np.random.default_rng(seed)
        A = rng.normal(size=(d, d))
        self.A = A + (growth - np.linalg.eigvals(A).real.max()) * np.eye(d)
        self.B, self.sigma = rng.normal(size=(d, m)) + 1, sigma
        self.size, self.push, (self.clock,) = (10 ** rng.uniform(-2, 2, n) for n in (d, m, 1))
        self.origin, self.nominal = (
            30 * x * rng.normal(size=len(x)) for x in (self.size, self.push)
        )
        self.columns = {"time": "t", "states": [f"s{i}" for i in range(d)]}
        self.columns["actions"] = [f"a{i}" for i in range(m)]

    def log(self, rows=300, episodes=1, feedback=False, steps=1.0, sensor=0.01):
        (d, m), rng = self.B.shape, self.rng
        gain = self.B.T @ linalg.solve_continuous_are(self.A, self.B, np.eye(d), np.eye(m))
        tick = linalg.expm(0.02 * np.pad(np.hstack([self.A, self.B]), ((0, m), (0, 0))))[:d].T
        x, held, t, table = rng.normal(size=(episodes, d)), np.zeros((episodes, m)), 0, []
        for _ in range(rows):
            held = np.where(rng.random(held.shape) < 0.2, rng.normal(size=held.shape), held)
            u = steps * held - feedback * x @ gain.T
            table.append(np.column_stack([np.full(episodes, t), x, u]))
            for _ in range(rng.integers(2, 7)):
                x = np.hstack([x, u]) @ tick + self.sigma * 0.02**0.5 * rng.normal(size=x.shape)
                t += 0.02
        table = np.stack(table, axis=1).reshape(rows * episodes, -1)
        x = table[:, 1 : 1 + d]
        x += sensor * x.std(axis=0) * rng.normal(size=x.shape)
        table = table * [self.clock, *self.size, *self.push] + [0, *self.origin, *self.nominal]
        return pd.DataFrame(table, columns=["t", *self.columns["states"], *self.columns["actions"]])

    def error_of(self, fit):
        """Of the fit's (A, B) in the plain units, relative to their size."""
        states = self.origin + np.vstack([0 * self.size, np.diag(self.size)])
        rates = (fit.drift(states) + fit.control_matrix(states) @ self.nominal) / self.size
        B = fit.control_matrix(states)[0] * self.push / self.size[:, None]
        fitted = self.clock * np.column_stack([rates[0], (rates[1:] - rates[0]).T, B])
        true = np.column_stack([0 * self.size, self.A, self.B])
        return np.linalg.norm(fitted - true) / np.linalg.norm(true)


@pytest.fixture(scope="module")
def plant():
    return Plant(0)


@pytest.fixture(scope="module")
def log(plant):
    return plant.log(40, episodes=8, feedback=True).round(6)


@pytest.fixture(scope="module")
def fit(plant, log):
    return fit_system(log, **plant.columns)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "d", "m", "feedback"), [(1, 1, 1, False), (2, 3, 2, False), (3, 2, 1, True)]
)
def test_a_linear_plant_is_found_in_any_units_also_if_it_needs_feedback(seed, d, m, feedback):
    plant = Plant(seed, d, m, growth=1 if feedback else -0.5, sigma=0.2)
    fit = fit_system(plant.log(40, episodes=400, feedback=feedback), **plant.columns)
    assert fit.is_linear
    assert plant.error_of(fit) < 0.07
    sigma = fit.diffusion(plant.origin[None])[0] * plant.clock**0.5 / plant.size[:, None]
    assert np.linalg.norm(sigma, axis=1) == pytest.approx(0.2, rel=0.15)


@pytest.mark.filterwarnings("ignore:the log is cut")
def test_sensor_noise_is_neither_a_bias_nor_the_plants_noise():
    plant = Plant(4, 1, sigma=0.05)
    fit = fit_system(plant.log(40, episodes=300, feedback=True, sensor=0.2), **plant.columns)
    assert plant.error_of(fit) < 0.06  # least squares adds 0.2^2 / dt = 0.5 to the rate of decay
    assert fit.sigma.item() * plant.clock**0.5 / plant.size < 0.1  # the readings jump by 0.3


@pytest.mark.slow
def test_a_nonlinear_plant_gets_a_nonlinear_model_that_runs_freely_on_new_actions():
    def run(seed):
        rng = np.random.default_rng(seed)
        times, u = rng.uniform(0.03, 0.09, 600).cumsum(), rng.uniform(-2, 2, 30).repeat(20)
        states = [[0.5]]
        for span, a in zip(np.diff(times), u, strict=False):
            rate = lambda s, _, a=a: s - s**3 + (1 + s / 3) * a  # noqa: E731
            states.append(integrate.odeint(rate, states[-1], [0, span])[-1])
        return times, u, np.ravel(states)

    times, u, s = run(0)
    noisy = s + 0.01 * np.random.default_rng(0).normal(size=600)
    fit = fit_system(
        pd.DataFrame({"t": times, "u": u, "s": noisy}), time="t", states="s", actions="u"
    )
    assert not fit.is_linear
    times, u, s = run(1)
    assert np.std(fit.simulate(times, u, s[:1])[:, 0] - s) < 0.05
    assert fit.errors < 0.05
    states = np.array([[-1.0], [1.0]])
    assert fit.control_matrix(states)[:, 0] == pytest.approx(1 + states / 3, abs=0.05)
    far = fit.drift([[10.0], [20.0], [30.0]]).ravel()
    assert far[1] == pytest.approx(far.mean())  # it is linear out there


def test_errors_are_those_of_a_free_run():
    # An Ornstein-Uhlenbeck state leaves its noiseless path by sigma / sqrt(2 rate).
    plant = Plant(5, 1, growth=-2, sigma=0.4)
    fit = fit_system(plant.log(100, episodes=40, feedback=False), **plant.columns)
    assert fit.errors / plant.size == pytest.approx(0.4 / 2, rel=0.12)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda log: log.assign(a0=3.0), "'a0' never moves from 3"),
        (lambda log: log.assign(s1=0.0), "'s1' never moves"),
        (lambda log: log.assign(s1=2 * log.s0), "'s0' only follows the other states"),
        (lambda log: log.assign(a1=-log.a0), "'a0' only follows the other actions"),
        (lambda log: log.iloc[:20], "has 18 rows"),
    ],
)
def test_a_log_that_is_not_enough_says_why(change, message):
    plant = Plant(6, m=2)
    with pytest.raises(UninformativeLogError, match=message):
        fit_system(change(plant.log(200)), **plant.columns)


def test_an_action_that_only_followed_the_state_is_named():
    plant = Plant(7)
    with pytest.raises(UninformativeLogError, match="'a0' only follows the state"):
        fit_system(plant.log(30, episodes=10, feedback=True, steps=0), **plant.columns)


@pytest.mark.slow
def test_an_action_whose_effect_drowns_in_the_noise_is_named():
    plant = Plant(8, 1, sigma=1)
    with pytest.raises(UninformativeLogError, match="disagree on the effect of 'a0'"):
        fit_system(plant.log(100, steps=0.01), **plant.columns)


def test_an_angle_that_wraps_is_named(plant, log):
    turning = (np.arange(len(log)) * 7.0) % 360
    with pytest.raises(ValueError, match="'s1' looks like an angle"):
        fit_system(log.assign(s1=turning), **plant.columns)


def stamped(log, form):
    moments = pd.Timestamp("2025-03-14 09:00") + pd.to_timedelta(log.t.round(6), "s")
    return log.assign(t=moments.dt.strftime(form)).to_csv(index=False)


AS_SAVED = {
    "plain": lambda log: log.to_csv(index=False),
    "decimal comma": lambda log: log.to_csv(sep=";", decimal=","),
    "quoted decimal comma": lambda log: log.to_csv(index=False, decimal=","),
    "aligned": lambda log: log.to_string(index=False, float_format="%.6f"),
    "title and empty rows": lambda log: (
        "Run 7, s0\n\n" + log.to_csv(sep="\t").replace("\n", "\n\n")
    ),
    "header": lambda log: log.rename(columns=lambda x: f" {x.upper()} (°C)").to_csv(sep="|"),
    "units": lambda log: log.to_csv(index=False).replace("\n", "\ns,K,K,V\r", 1),
    "ISO timestamps": lambda log: stamped(log, "%Y-%m-%dT%H:%M:%S.%f+01:00"),
    "day first": lambda log: stamped(log, "%d.%m.%Y %H:%M:%S.%f"),
    "time of day": lambda log: stamped(log, "%H:%M:%S.%f"),
    "newest first": lambda log: log[::-1].to_csv(),
}


@pytest.mark.slow
@pytest.mark.parametrize("form", AS_SAVED)
def test_a_log_as_people_save_it_gives_the_same_fit(plant, log, fit, form, tmp_path):
    encoding = {"header": "cp1252", "units": "utf-16"}.get(form, "utf-8-sig")
    (file := tmp_path / "log.txt").write_text(AS_SAVED[form](log), encoding)
    assert fit_system(file, **plant.columns).weights == pytest.approx(fit.weights, rel=1e-4)


def test_dates_in_doubt_are_read_so_that_midnight_is_no_gap(tmp_path):
    plant = Plant(9, 1)
    log = plant.log(100)
    log["t"] = 600.0 * np.arange(100)
    moments = pd.Timestamp("2025-03-04 20:00") + pd.to_timedelta(log.t, "s")
    log.assign(t=moments.dt.strftime("%m/%d/%Y %H:%M")).to_csv(tmp_path / "log.csv")
    fits = [fit_system(own, **plant.columns) for own in (log, tmp_path / "log.csv")]
    assert fits[0].weights == pytest.approx(fits[1].weights, rel=1e-4)


@pytest.mark.slow
def test_several_files_gaps_and_resets_are_cuts(plant, log, fit, tmp_path):
    files = [tmp_path / "a.csv", tmp_path / "b.csv"]
    log[:80].to_csv(files[0])
    log[80:].to_csv(files[1])
    assert fit_system(files, **plant.columns).weights == pytest.approx(fit.weights)
    with_gaps = log.assign(t=log.t + log.index // 40 * 2 * log.t.max()).set_index("t")
    assert fit_system(with_gaps, **plant.columns).weights == pytest.approx(fit.weights)

    faulty = log.copy()
    faulty.loc[100, "s0"] = -1e6
    faulty.loc[150, "s1"] = np.nan
    with pytest.warns(ProblemWarning) as caught:
        mended = fit_system(faulty, **plant.columns)
    assert re.search(r"left out 1 rows.*row 150.*2 jumps", str([own.message for own in caught]))
    assert plant.error_of(mended) < 1.5 * plant.error_of(fit)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("t,s,a\n0,1,2\n1,oops,3\n", r"column 's', row 3, 'oops' is not a finite number"),
        ("t,s,a\n0,1,2\n1,inf,3\n", r"column 's', row 3, 'inf'"),
        ("t,s,a\n0,1,2\n1,2,5,3\n", "row 3 has more cells"),
        ("t\ts\ta\n0\t1,234\t2\n", r"column 's', row 2, the comma of 1,234"),
        ("t;s;a\n0;1,5;2\n1;2,5;2\n2;2.5;3\n", r"column 's', row 4, '2.5'"),
        ("t;s;a\n0;1,5;2.5\n1;2,5;2.5\n2;2,5;3\n", r"column 'a', row 2, '2.5'"),
        ("t,s,a\n01/02/2024 10:00,1,2\n02/02/2024 10:00,1,2\n", "row 3.*day or the month"),
        ("t,s,a\n0,1,2\n0,2,2\n0,3,2\n1,4,2\n", "row 2 and many others"),
        ("t,s,b\n0,1,2\n", r"no column called 'a'.*'b'"),
        ("t,s,S ,a, a\n", "2 columns called 'a'"),
        ("t,s,a\n", "no number"),
        ("", "no column"),
    ],
)
def test_a_doubtful_log_is_refused_with_its_column_and_row(text, message, tmp_path):
    (file := tmp_path / "log.csv").write_text(text)
    with pytest.raises(ValueError, match=rf"log\.csv: .*{message}"):
        fit_system(file, time="t", states="s", actions="a")


def test_the_keywords_are_what_the_log_shows(plant, log, fit):
    register_system("Fitted-v0", **fit.keywords, reward_rate=lambda s, a: -a[:, 0], T=fit.horizon)
    env = gym.make(gym.registry.pop("Fitted-v0")).unwrapped
    held = log.a0[log.index % 40 < 39]
    assert (env.u_min, env.u_max) == pytest.approx((held.min(), held.max()))
    assert env.u_nominal == pytest.approx(held.mean(), abs=0.05 * held.std())
    assert env.x0_mean == pytest.approx(log[::40][["s0", "s1"]].mean())
    assert (env.state_names, env.action_names) == (("s0", "s1"), ("a0",))
    assert env.dt == pytest.approx(0.08 * plant.clock, rel=0.3)
    assert fit.horizon == env.T


def test_a_saved_fit_is_the_same_and_a_damaged_one_is_named(fit, log, tmp_path):
    fit.save(file := tmp_path / "fit.json")
    loaded, states = load_fit(file), log[["s0", "s1"]].to_numpy()
    np.testing.assert_array_equal(loaded.drift(states), fit.drift(states))
    np.testing.assert_array_equal(loaded.sample, fit.sample)
    assert loaded.logged.contains(states).all()
    assert repr(loaded) == repr(fit)
    assert loaded.plot().axes[1].get_ylabel() == "s1"
    content = json.loads(file.read_text())
    for change, message in (({"weights": [[1]]}, "weights"), ({"format_version": 2}, "upgrade")):
        file.write_text(json.dumps(content | change))
        with pytest.raises(ValueError, match=message):
            load_fit(file)


@pytest.mark.slow
def test_a_run_on_a_fit_says_what_it_is_and_resumes_without_the_log(fit, tmp_path):
    fit.save(tmp_path / "fit.json")
    (tmp_path / "plant.py").write_text(
        "import custom_envs\n"
        f"fit = custom_envs.load_fit({str(tmp_path / 'fit.json')!r})\n"
        "custom_envs.register_system('Rig-v0', **fit.keywords, reward_rate=lambda s, a: 0 * s.T[0])"
    )
    flags = {"env_id": f"{tmp_path}/plant.py:Rig-v0", "width": 8, "eval_episodes": 4}
    flags |= {"env_kwargs": {"x0_mean": (fit.form.centre + 1e9 * fit.form.size).tolist()}}
    (run,) = ct_ac_linearized.train(ct_ac_linearized.Args(**flags, episodes=1, runs_dir=tmp_path))
    ct_ac_linearized.train(ct_ac_linearized.Args(resume=[run.folder], episodes=2))
    summary = ct_core.load_run(run.folder).summary
    assert summary["episodes"] == 2
    assert re.search(r"the model's.*spends 100.0% of its time outside", " ".join(summary["notes"]))
