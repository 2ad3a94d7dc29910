import csv
import math

import numpy as np
import pytest
from scipy import stats

from ct_core import BadInputError
from ct_studies.theory_checks import curves, gaussian, kernel_accuracy, one_step, orders
from ct_studies.theory_checks.check import CheckTheory
from ct_studies.theory_checks.findings import Finding, Plan, Rate


def test_a_rate_and_its_interval():
    rate = Rate([1, 4], [[1, 0.5], [1, 0.25], [2, 0.25]])
    assert (rate.slope, *rate.worst) == pytest.approx([-1, 2, 0.5])
    assert rate.margin == pytest.approx(4.303 * 0.5 / math.sqrt(3), rel=1e-3)  # Student's t table


@pytest.mark.parametrize("width", [1, 4, 32])
def test_an_untrained_network_is_gaussian_within_berry_esseen(width):
    samples = 2**15
    for state, sampled in zip(
        gaussian.STATES, gaussian.sampled_distances(width, samples), strict=True
    ):
        assert sampled < gaussian.berry_esseen_constant(state) / math.sqrt(width)
        if width > 1:
            exact = gaussian.exact_distance(width, state)
            assert sampled == pytest.approx(exact, abs=stats.kstwo.ppf(0.999, samples))


def test_the_exact_distance_is_edgeworths_term():
    # Near s = 0 a unit is uniform x normal, of kurtosis 9/5 x 3. F - Phi ~ -excess He3 phi / 24 n.
    x = np.linspace(0, 4, 401)
    expected = 2.4 / 24 / 1000 * np.abs((x**3 - 3 * x) * stats.norm.pdf(x)).max()
    assert gaussian.exact_distance(1000, 1e-3) == pytest.approx(expected, rel=0.01)


@pytest.mark.slow
def test_the_command_saves_what_it_prints_and_fails_on_a_missed_claim(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(Plan, "widths", [16, 64])
    monkeypatch.setattr(one_step, "STAGES", {"untrained": 0, "trained": 0.25})
    monkeypatch.setattr(one_step, "MONTE_CARLO_EPISODES", 2)  # too few to meet the claim
    monkeypatch.setattr(one_step, "Args", lambda **flags: curves.finite.Args(dt=0.25, **flags))
    monkeypatch.setattr(curves, "FIXED_EPISODES", 3)
    monkeypatch.setattr(curves, "independent_curves", lambda *_: -np.ones((2, 2, 3)))
    monkeypatch.setattr(orders, "strong_errors", lambda *_: np.ones((3, 1)) / orders.STEP_COUNTS)
    monkeypatch.setattr(orders, "largest_residual", lambda _, dt: dt)
    monkeypatch.setattr(kernel_accuracy, "errors_on_random_pairs", lambda _: np.full((1, 4), 1e-7))
    monkeypatch.setattr(kernel_accuracy, "rule_error", lambda *_: 0.0)
    monkeypatch.setattr("ct_studies.parts.run_on_pool", lambda jobs, *_: ((j, j()) for j in jobs))
    saved = []
    monkeypatch.setattr("ct_studies.output.save_figure", lambda file, _: saved.append(file.stem))

    names = "kernels same_noise own_kernel fresh_noise gaussian coupled mean_curves orders"
    assert not CheckTheory(tuple(names.split()), tmp_path, max_width=1024, num_seeds=2).run()
    cells = [line.split("|")[1:-1] for line in capsys.readouterr().out.splitlines()]
    verdicts = {row[0].strip(): row[2].strip() for row in cells if len(row) == 3}
    assert verdicts["kernels: error against adaptive quadrature <= 1e-08"] == "NO"
    assert verdicts["stochastic logistic: strong order in [0.4, 0.6]"] == "NO"
    assert verdicts["stochastic logistic: strong order in [0.9, 1.1]"] == "yes"
    assert verdicts["own kernel, ModulatedGain-v0: slopes in eta in [1.95, 2.05]"] == "yes"
    assert {"error_against_width", "along_an_episode", "theory_curve"} < set(saved)
    with (tmp_path / "coupled_gap.csv").open() as stream:
        assert [row["width"] for row in csv.DictReader(stream)] == ["16", "64", "slope"]


@pytest.mark.slow
def test_the_checks_run_in_other_processes(tmp_path, capsys):
    assert CheckTheory(("gaussian", "one_path"), tmp_path, max_width=1024, workers=2).run()
    assert "additive noise: strong order" in capsys.readouterr().out
    assert {file.stem for file in tmp_path.glob("*.png")} == {"kolmogorov_distance", "one_path"}


def test_a_claim_about_nan_is_not_met():
    finding = Finding()
    finding.at_most("error", math.nan, 1)
    finding.between("slopes", [0.5, math.nan], 0, 1)
    assert [claim.met for claim in finding.claims] == [False, False]


@pytest.mark.parametrize(
    "flags", [{"max_width": 10**12}, {"num_seeds": 1}, {"step": math.nan}, {"out": "/dev/null/x"}]
)
def test_bad_flags_are_named(flags, tmp_path):
    ((name, value),) = flags.items()
    with pytest.raises(BadInputError, match="--" + name.replace("_", "-")):
        CheckTheory(**{name: tmp_path / value if name == "out" else value}).run()
