import csv
import json
import resource

import numpy as np
import pytest
from matplotlib.image import imread

import ct_core
from ct_core import load_runs
from ct_studies import legends, output
from ct_studies.plots import exploration, learning_curves, policies, style, trajectories
from ct_studies.plots.command import Plot
from ct_studies.plots.cuts import cut_through
from ct_studies.plots.groups import Group, arrange


@pytest.fixture
def train(train):
    return lambda **flags: train(**{"dt": 0.25, "eval_episodes": 2} | flags)


@pytest.fixture
def plot(tmp_path):
    def run(**flags):
        Plot([tmp_path / "runs"], out=tmp_path / "out/v1.2", **flags).run()
        with (tmp_path / "out/v1.2.csv").open() as stream:
            return list(csv.DictReader(stream))

    return run


def captions(folder, group_by=(), panels=()):
    arranged = arrange(load_runs(*[folder]), group_by, panels)
    return {title: [group.caption() for group in groups] for title, groups in arranged.items()}


def test_the_curve_is_the_interquartile_mean_of_the_seeds(train, plot, read_metrics, tmp_path):
    results = train(num_seeds=4, exp_name=r"a$\b$")
    train(exp_name="=1+1")
    rows = plot(x="gradient-time", group_by=("exp-name",))[3:]
    returns = [[row["discounted_return"] for row in read_metrics(r.folder)] for r in results]
    assert [float(row["discounted_return"]) for row in rows] == pytest.approx(
        np.median(returns, axis=0)
    )
    assert [float(row["gradient_time"]) for row in rows] == [1 / 8, 2 / 8, 3 / 8]
    assert rows[0]["group"] == r"exp-name = a$\b$"  # as mathtext, it would have failed to draw
    assert imread(tmp_path / "out/v1.2.png").std() > 0.05
    assert (tmp_path / "out/v1.2.pdf").read_bytes().startswith(b"%PDF")


def test_runs_with_other_settings_are_never_pooled(train, tmp_path, capsys):
    for flags in (
        {"width": 128},
        {"width": 16, "num_seeds": 2},
        {"width": 16},
        {"width": 16, "data_dim": 2},
    ):
        train(**flags)
    assert captions(tmp_path, panels=["data-dim"]) == {
        "data-dim = 1": ["width = 16 (2 seeds)", "width = 128 (1 seed)"],
        "data-dim = 2": ["width = 16 (1 seed)"],
    }
    assert "it repeats" in capsys.readouterr().out
    assert captions(tmp_path, ["width"])[""][1] == "width = 16, data-dim = 2 (1 seed)"
    assert "Also grouping by --data-dim" in capsys.readouterr().out
    assert captions(tmp_path, ["Q"])[""][0].startswith("Q = 500")


def test_diverged_and_unfinished_seeds_are_counted_on_the_figure(train, tmp_path, read_metrics):
    results = train(num_seeds=4, episodes=5)
    returns = np.array(
        [[row["discounted_return"] for row in read_metrics(r.folder)] for r in results]
    )
    diverged, unfinished = results[0].folder, results[1].folder
    lines = (diverged / "metrics.csv").read_text().splitlines(keepends=True)
    (diverged / "metrics.csv").write_text("".join(lines[:3]))
    summary = json.loads((diverged / "summary.json").read_text())
    (diverged / "summary.json").write_text(
        json.dumps(summary | {"status": "diverged", "episodes": 2})
    )
    (unfinished / "summary.json").unlink()

    figure, (_, *rows) = learning_curves.draw(arrange(load_runs(*[tmp_path]), [], []))
    legend = [text.get_text() for text in figure.axes[0].get_legend().get_texts()]
    assert legend == ["4 seeds, 1 diverged, 1 unfinished", "exact optimum"]
    assert [row[-1] for row in rows] == [0, 0, 1, 1]
    assert rows[-1][3] == pytest.approx(np.sort(returns[1:, 3])[:2].mean())
    lines = {line.get_marker() + line.get_linestyle(): line for line in figure.axes[0].lines[::-1]}
    assert lines["xNone"].get_xdata() == [2]
    assert lines["None--"].get_ydata()[0] == summary["optimal_return"]


def test_a_long_curve_is_averaged_and_keeps_its_start(train, tmp_path, monkeypatch, read_metrics):
    monkeypatch.setattr(learning_curves, "POINTS", 4)
    errors = [row["td_error"] for row in read_metrics(train(episodes=16)[0].folder)]
    ((group,),) = arrange(load_runs(*[tmp_path]), [], []).values()
    curve = learning_curves.curve(group, "episode", "td_error")
    assert curve.x.tolist() == [1, 3, 7, 13]
    assert curve.interval.centre == pytest.approx(list(map(np.mean, np.split(errors, [1, 4, 9]))))


@pytest.mark.slow
def test_the_policy_and_the_value_beside_the_optimal_ones(train, plot):
    folder = train(data_dim=2, u_max=np.inf, integrator="euler")[0].folder
    rows = plot(figure="policy", coordinate=1, component=1)
    actions, values = (
        [row for row in rows if row["function"] == name] for name in ("action", "value")
    )
    states = np.array([[1, float(row["state"])] for row in actions])  # the other is at its start
    assert -0.3 < states[0, 1] < 0 < states[-1, 1] == 1
    dead_beat = -(1 - 0.5 * 0.25) / 0.25 * states[:, 1]
    assert [float(row["optimal"]) for row in actions] == pytest.approx(dead_beat)
    learned = (
        ct_core.load_policy(folder)(states, 0)[:, 1],
        ct_core.load_critic(folder)(states, 0),
    )
    for drawn, expected in zip((actions, values), learned, strict=True):
        assert [float(row["learned"]) for row in drawn] == pytest.approx(expected)


def test_a_policy_is_drawn_through_a_plants_operating_point_under_its_names(train, tmp_path):
    point = np.array([0.5, 350])
    # It comes to rest at the point, where the optimal action is the nominal one.
    keywords = {"A": [[-1, 0.5 / 350], [1, -1]], "B": [0, 1], "Q": 1, "R": 1e-9, "Sigma": [0.01, 1]}
    keywords |= {"setpoint": point.tolist(), "x0_mean": point.tolist(), "u_max": np.inf}
    keywords |= {"state_names": ["c ($)", "T (K)"], "action_names": ["heat"], "u_nominal": 349.5}
    train(env_kwargs=keywords, episodes=1, alpha_actor=0)
    arranged = arrange(load_runs(tmp_path / "runs"), (), ())
    figure, (_, *rows) = policies.draw(arranged, policies.Slice(coordinate=1))
    assert (figure.axes[0].get_xlabel(), figure.axes[0].get_ylabel()) == ("T (K)", "heat, clipped")
    states, optimal = np.transpose([(row[3], row[-1]) for row in rows if row[2] == "action"])
    assert 348 < states[0] < 350 < states[-1] < 352
    assert np.interp(350, states, optimal) == pytest.approx(349.5, abs=0.01)
    labels = [axes.get_ylabel() for axes in trajectories.draw(arranged)[0].axes]
    assert labels == ["c ($)", "T (K)", "heat"]


def test_a_cut_keeps_clear_of_states_that_only_a_runaway_visits():
    usual = np.random.default_rng(0).normal([0.5, 350], [0.01, 1], (700, 2))
    runaway = np.linspace([0.4, 360], [0, 500], 300)
    visited = np.vstack([usual, runaway])
    states = cut_through(visited, visited, 1, 11)
    assert states[:, 0] == pytest.approx(0.5, abs=0.02)
    assert 346 < states[0, 1] < 349 < 351 < states[-1, 1] < 354


def test_bad_flags_are_named(train, plot):
    train()
    for flags, cause in [
        ({"group_by": ("widht",)}, "--group-by widht"),
        ({"metric": "loss"}, "--metric loss"),
        ({"figure": "policy", "coordinate": 1}, "--coordinate"),
        ({"figure": "policy", "time": 1.0}, "--time"),
    ]:
        with pytest.raises(ct_core.BadInputError, match=cause):
            plot(**flags)


def test_only_white_noise_gives_the_paths_a_quadratic_variation():
    _, (_, *rows) = exploration.draw()
    smooth, rough = np.reshape([row[-1] for row in rows], (2, exploration.PATHS, -1))
    assert (np.diff(rough) ** 2).sum(axis=1).mean() == pytest.approx(0.5**2, rel=0.05)  # h^2 T
    assert (np.diff(smooth) ** 2).sum(axis=1).mean() < 0.002


@pytest.mark.parametrize("out", ["figs/..", "figs/" + "x" * 253])
def test_an_out_that_names_no_file_is_refused(train, tmp_path, out):
    train()
    with pytest.raises(ct_core.BadInputError, match="--out"):
        Plot([tmp_path / "runs"], out=tmp_path / out).run()
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]


def test_a_long_legend_covers_no_curve_and_stays_in_the_figure(train, tmp_path):
    (run,) = load_runs(*[train()[0].folder])
    groups = [Group(f"exp-name = {'a long name ' * 8}, width = {n}", [run]) for n in range(12)]
    figure, _ = learning_curves.draw({"": groups})
    legends.uncover(figure)
    figure.draw_without_rendering()
    (axes,) = figure.axes
    legend = axes.get_legend().get_window_extent()
    assert not legend.overlaps(axes.bbox)
    assert all(figure.bbox.contains(*corner) for corner in legend.corners())
    assert axes.bbox.height > 2.5 * figure.dpi


def test_a_run_from_before_the_integrators_pools_with_a_new_one(train, tmp_path):
    train(seed=2, dt=0.02)
    file = train(seed=1, dt=0.02)[0].folder / "config.json"
    config = json.loads(file.read_text())
    for name in ("integrator", "substeps"):
        del config[name], config["env_keywords"][name]
    file.write_text(json.dumps(config))
    assert captions(tmp_path / "runs") == {"": ["2 seeds"]}


def test_trajectories_beside_the_yardsticks(train, plot):
    (run,) = train(u_max=np.inf, integrator="euler", env_kwargs={"Sigma": 0, "exp_noise": 0})
    curves = {}
    for row in plot(figure="trajectories"):
        curves.setdefault((row["group"], row["coordinate"]), []).append(float(row["value"]))
    assert curves["exact optimum", "state 0"] == pytest.approx([1, 0, 0, 0])  # dead-beat
    assert curves["exact optimum", "action 0"] == pytest.approx([-3.5, 0, 0, 0])
    action = run.policy([[1.0]], 0).item()
    assert curves["", "state 0"][:2] == pytest.approx([1, 1 + 0.25 * (action - 0.5)])


def test_seeds_that_learned_mirror_images_are_not_averaged(train, plot, monkeypatch):
    sides = {
        run.folder.name: side for run, side in zip(train(num_seeds=3), (1, -1, 1), strict=True)
    }
    monkeypatch.setattr(
        policies, "load_policy", lambda folder, _: lambda s, t: np.full_like(s, sides[folder.name])
    )
    rows = [row for row in plot(figure="policy") if row["function"] == "action"]
    assert {(row["group"], row["learned"]) for row in rows} == {
        ("strategy 1 (2 of them)", "1.0"),
        ("strategy 2 (1 of them)", "-1.0"),
    }


@pytest.mark.parametrize("seeds", [1, 2])
def test_a_caption_claims_a_band_only_where_there_is_one(train, tmp_path, seeds):
    figure, _ = learning_curves.draw(arrange(train(num_seeds=seeds), (), ()))
    output.save(tmp_path, {}, {"curves": figure})
    assert ("95%" in (tmp_path / "curves.txt").read_text()) == (seeds > 1)
    assert not figure.get_suptitle()
    pdf = (tmp_path / "curves.pdf").read_bytes()
    assert (b"/CIDFontType2" in pdf, b"/Type3" in pdf) == (True, False)


@pytest.mark.parametrize("curves", [1, 12])
def test_a_legend_moves_below_its_panel_if_it_would_cover_a_curve(tmp_path, curves):
    figure, (axes,) = style.panels(1)
    for height in range(curves):
        axes.plot([0, 1], [height, height], label=f"curve {height}")
    style.finish(axes, "")
    output.save(tmp_path, {}, {"figure": figure})
    box = axes.get_legend().get_window_extent()
    assert (box.y1 < axes.bbox.y0) == (curves > 1)
    assert box.y0 >= 0


@pytest.mark.parametrize("suffix", ["csv", "png"])
def test_a_file_that_cannot_be_written_again_stays_as_it_was(train, plot, tmp_path, suffix):
    train()
    plot()
    file = tmp_path / f"out/v1.2.{suffix}"
    before, limits = file.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))  # as a full disk
    try:
        with pytest.raises(ct_core.StorageError):
            plot()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert file.read_bytes() == before
