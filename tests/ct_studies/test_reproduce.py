import csv

import pytest

from ct_studies import reproduce
from ct_studies.theory_checks import curves, networks, one_step
from ct_studies.theory_checks.findings import Plan


@pytest.mark.slow
def test_it_draws_every_figure_with_its_table(tmp_path, monkeypatch):
    make_cell, make_curves = reproduce.Reproduce._cell, curves.independent_curves
    tiny = {"width": 32, "episodes": 8, "num_seeds": 1, "eval_episodes": 2}
    monkeypatch.setattr(
        reproduce.Reproduce,
        "_cell",
        lambda *args, **flags: make_cell(*args, **{"dt": 0.25} | flags | tiny),
    )
    monkeypatch.setattr(
        "ct_studies.parts.run_on_pool", lambda jobs, *_: ((job, job()) for job in jobs)
    )
    monkeypatch.setattr(reproduce, "TICK_EPISODES", {"ct_ac_martingale": 8})
    monkeypatch.setattr(reproduce, "PEER_TICK_EPISODES", {"ppo": 8})
    monkeypatch.setattr(networks, "LAZY_FLAGS", networks.LAZY_FLAGS | {"episodes": 16})
    monkeypatch.setattr(Plan, "widths", [16, 64])
    monkeypatch.setattr(one_step, "Args", lambda **flags: curves.finite.Args(dt=0.25, **flags))
    monkeypatch.setattr(curves, "independent_curves", lambda *_: make_curves(1, 2))
    monkeypatch.setattr("ct_studies.output.save_figure", lambda file, _: file.touch())

    assert reproduce.Reproduce(tmp_path, quick=True).run()
    names = {"exploration", "figure5", "mirrored", "theory_curve", "error_against_width", "ticks"}
    names |= {"published", "two_clocks", "lazy"}
    assert {file.stem for file in tmp_path.glob("*.png")} == names
    assert {file.stem for file in tmp_path.glob("*.csv")} == names
    with (tmp_path / "figure5.csv").open() as stream:
        starts = {row["panel"]: row for row in csv.DictReader(stream) if row["episode"] == "1.0"}
    assert list(starts) == ["d = 1", "d = 2", "d = 8", "d = 32"]
    assert -400 * 32 < float(starts["d = 32"]["discounted_return"]) < -300 * 32  # the zero policy's
