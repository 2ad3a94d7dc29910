"""Fits to logs of plants that are drawn at random, and simulated here by their exact steps."""

import json
import re

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from scipy import integrate, linalg, signal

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


def stepped(A, B, times, actions, delay=0.0):
    """The exact states of dx = (A x + B u) dt from rest, where the first action has long held."""
    d, joint = len(A), np.pad(np.hstack([A, B]), ((0, len(B[0])), (0, 0)))
    moments = np.union1d(times, (times + delay).clip(max=times[-1]))
    held = actions[((times + delay).searchsorted(moments, "right") - 1).clip(0)]
    x = [np.linalg.solve(A, -np.dot(B, actions[0]))]
    for span, u in zip(np.diff(moments), held, strict=False):
        x.append(linalg.expm(joint * span)[:d] @ np.append(x[-1], u))
    return np.array(x)[moments.searchsorted(times)]


RIG = np.array([[-1 / 40, 1 / 40], [1 / 80, -1 / 80 - 1 / 100]]), np.array([[0.01], [0]])


def rig(seed=0, rows=600, delay=0.0):
    """A jacket heats a tank. The time constants are 23.8 and 165 s, and the tank's gain is 0.5."""
    rng = np.random.default_rng(seed)
    times = rng.uniform(1.5, 2.5, rows).cumsum()
    power = rng.uniform(0, 100, (rows // 30, 1)).repeat(30, axis=0)
    readings = 20 + stepped(*RIG, times, power, delay) + rng.normal(0, 0.1, (rows, 2))
    return pd.DataFrame(readings, columns=["jacket", "tank"]).assign(t=times, u=power[:, 0])


def rates_of(fit):
    states = fit.keywords["state_dim"]
    return np.sort_complex(
        np.linalg.eigvals(fit.drift(np.eye(states)) - fit.drift(0 * np.eye(states)))
    )


def assert_is_the_rig(fit):
    assert rates_of(fit) == pytest.approx(np.sort(np.linalg.eigvals(RIG[0])), rel=0.05)
    cold, hot = (fit.simulate([0, 3000], [u, u], 30)[-1, -1] for u in (0, 100))
    assert (cold, hot - cold) == pytest.approx((20, 50), rel=0.05)


@pytest.mark.parametrize(
    ("A", "B"), [([[-3.0]], [[3.0]]), ([[0, 1], [-0.617, -0.0785]], [[0], [0.617]])]
)
def test_a_coarse_log_without_noise_gives_the_plant_itself(A, B):
    times, u = np.arange(300.0), np.random.default_rng(0).normal(size=(60, 1)).repeat(5, axis=0)
    names = ["p", "v"][: len(A)]
    log = pd.DataFrame(stepped(A, B, times, u), columns=names).assign(u=u[:, 0])
    fit = fit_system(log, time=1, states=names, actions="u")
    assert (fit.hidden, fit.delay, "measured" in fit.keywords) == (0, 0, False)
    assert rates_of(fit) == pytest.approx(np.sort_complex(np.linalg.eigvals(A)), rel=1e-3)


@pytest.mark.slow
def test_one_sensor_shows_a_hidden_state_and_a_dead_time(tmp_path):
    fit = fit_system(rig(rows=1500, delay=31), time="t", states="tank", actions="u")
    assert (fit.hidden, fit.delay) == (1, pytest.approx(31, rel=0.05))
    assert fit.sensor_noise == pytest.approx([0.1], rel=0.1)
    assert_is_the_rig(fit)

    fit.save(tmp_path / "fit.json")
    fit, new = load_fit(tmp_path / "fit.json"), rig(1, delay=31)
    for start, rows in ((new.tank[0], new), (new.tank[100:130], new[100:])):
        assert np.std(fit.simulate(rows.t, rows.u, start)[:, 0] - rows.tank) < 0.25

    keywords = fit.keywords | {"x0_mean": 40, "x0_std": 0, "state_max": [60], "u_nominal": 40}
    env = gym.make("ControlAffineSDE-v0", **keywords, reward_rate=lambda s, a: s[:, 0], exp_noise=0)
    observation, _ = env.reset(seed=0)
    assert len(observation) == 1 + 6 * 2
    at_rest = [env.step([40.0])[4]["state"][0] for _ in range(env.unwrapped.steps)]
    assert at_rest == pytest.approx([40] * len(at_rest), abs=0.3)


@pytest.mark.parametrize(
    ("rows", "column", "value", "named"),
    [
        ([300, 301, 400, 403], "tank", -127, "rows 300 to 301, 400, 403"),
        ([0], "tank", -9999, "row 0"),
        ([200], "u", 999, "row 200"),
        pytest.param(range(400, 600), "tank", 45, "rows 40[01] to 599", marks=pytest.mark.slow),
        pytest.param(range(400, 600), "tank", 85, "rows 400 to 599", marks=pytest.mark.slow),
        pytest.param(range(100, 112), "jacket", None, "rows 100 to 111", marks=pytest.mark.slow),
    ],
)
def test_bad_cells_are_named_and_leave_no_trace(rows, column, value, named):
    log = rig()
    log.loc[rows, column] = log.loc[rows, column] + 3 if value is None else value
    with pytest.warns(ProblemWarning, match=f"left out '{column}'.* {named}$"):
        fit = fit_system(log, time="t", states=["jacket", "tank"], actions="u")
    assert_is_the_rig(fit)
    assert fit.keywords["u_max"][0] < 100
    assert fit.keywords["x0_mean"] == pytest.approx(rig().iloc[0, :2], abs=0.5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::custom_envs.ProblemWarning")
@pytest.mark.parametrize("seed", range(12))
def test_two_percent_of_spoiled_cells_cost_at_most_a_fifth_of_the_error(seed):
    rng = np.random.default_rng(seed)
    states = ["jacket", "tank"][seed % 2 :]
    log, new = rig(seed, 900), rig(100 + seed)
    spoiled, left = log.copy(), 18 * (len(states) + 1)
    while left:
        count, column = (
            int(rng.integers(left)) // rng.choice([1, 6]) + 1,
            rng.choice([*states, "u"]),
        )
        rows = rng.integers(900 - count) + np.arange(count)
        own = log[column]
        values = [-9999, np.nan, 1e3 * rng.normal(size=count)]
        if column != "u":
            values += [own[rows[0]], own[rows] + own.std(), rng.uniform(20, 70, count), 0]
        spoiled.loc[rows, column] = values[rng.integers(len(values))]
        left -= count
    clean, mended = (fit_system(x, time="t", states=states, actions="u") for x in (log, spoiled))
    errors = [
        fit.simulate(new.t, new.u, new[states].iloc[0]) - new[states] for fit in (clean, mended)
    ]
    assert np.linalg.norm(errors[1]) < 1.2 * np.linalg.norm(errors[0])
    assert np.linalg.norm(mended.errors) < 1.2 * np.linalg.norm(clean.errors)


def test_the_shortest_log_that_is_taken_has_free_runs():
    fit = fit_system(rig()[10:55], time="t", states="jacket", actions="u")
    assert fit.errors < 0.3


def test_a_disturbance_is_seen_and_varies_as_it_did():
    rng = np.random.default_rng(0)
    weather = 10 + signal.lfilter(
        [3 * np.sqrt(1 - np.exp(-0.2))], [1, -np.exp(-0.1)], rng.normal(size=2000)
    )
    inputs = np.column_stack([rng.uniform(0, 5, 100).repeat(20), weather])
    room = stepped([[-0.2]], [[0.4, 0.2]], np.arange(2000.0), inputs)[:, 0]
    log = pd.DataFrame({"room": rng.normal(room, 0.02), "u": inputs[:, 0], "outside": weather})
    fit = fit_system(log, time=1, states="room", actions="u", disturbances="outside")
    assert fit.simulate(np.arange(2000), inputs, room[:1])[:, 0] == pytest.approx(room, abs=0.05)

    keywords = fit.keywords | {"reward_rate": lambda s, a: s[:, 0], "exp_noise": 0}
    envs = gym.make_vec("ControlAffineSDE-v0", 4000, **keywords)
    first = envs.reset(seed=0)[0][:, 1]
    later = [envs.step(np.zeros((4000, 1)))[0][:, 1] for _ in range(10)][-1]
    assert (later.mean(), later.std()) == pytest.approx((weather.mean(), weather.std()), rel=0.05)
    assert np.corrcoef(first, later)[0, 1] == pytest.approx(np.exp(-1), abs=0.1)


@pytest.mark.slow
def test_a_pendulum_that_goes_over_the_top_has_an_angle():
    rng = np.random.default_rng(0)
    u, states = rng.uniform(-8, 8, 40).repeat(20), [np.zeros(2)]
    for a in u[:-1]:
        rate = lambda s, _, a=a: [s[1], a - 5 * np.sin(s[0]) - s[1]]  # noqa: E731
        states.append(integrate.odeint(rate, states[-1], [0, 0.05])[-1])
    angle, speed = rng.normal(states, 0.01).T
    log = pd.DataFrame({"angle": np.degrees(angle) % 360, "speed": speed, "u": u})
    fit = fit_system(log, time=0.05, states=["angle", "speed"], actions="u")
    assert fit.keywords["periods"].tolist() == [360, np.inf]
    expected = [[np.degrees(2), -5 - 2], [0, 5]]
    assert fit.drift([[90, 2], [270 + 720, 0]]) == pytest.approx(
        np.array(expected), rel=0.03, abs=1
    )


@pytest.mark.slow
def test_a_fit_says_what_the_log_leaves_in_doubt():
    plant = Plant(8, 1, sigma=1)
    fit = fit_system(plant.log(400, steps=0.7 / plant.B.item()), **plant.columns)
    assert "little better" in repr(fit)
    assert "The effect of 'a0' is in doubt" in repr(fit)
    ((low, high),) = fit.keywords["uncertain"].values()
    true = plant.B * plant.size / plant.push / plant.clock
    assert low < true / fit.control_matrix(plant.origin[None]) < high
    env = gym.make("ControlAffineSDE-v0", **fit.keywords, reward_rate=lambda s, a: s[:, 0])
    assert "uncertain parameters" in env.unwrapped.simulator.features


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
    assert re.search(
        r"cells of 1 rows.*row 150.*left out .*s0.*row 100", str([own.message for own in caught])
    )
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
    for change, message in (({"weights": [[1]]}, "weights"), ({"format_version": 3}, "upgrade")):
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
