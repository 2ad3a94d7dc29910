import os

import pytest

from ct_core import BadInputError
from ct_experiments.stored_runs import find_runs

DAMAGE = {
    "no config": lambda folder: (folder / "config.json").unlink(),
    "another program's": lambda folder: (folder / "config.json").write_text('{"lr": 0.1}'),
    "half a summary": lambda folder: os.truncate(folder / "summary.json", 40),
    "no metrics": lambda folder: (folder / "metrics.csv").unlink(),
    "lost rows": lambda folder: os.truncate(folder / "metrics.csv", 0),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_folder_that_cannot_be_read_is_named(train, tmp_path, capsys, damage):
    good, bad = (result.folder for result in train(num_seeds=2, dt=0.25))
    damage(bad)
    with pytest.raises(BadInputError, match=bad.name):
        find_runs([good, bad], with_metrics=True)
    assert [run.folder.path for run in find_runs([tmp_path], with_metrics=True)] == [good]
    assert f"Left out {bad}" in capsys.readouterr().out


def test_a_missing_or_empty_folder_is_named(tmp_path):
    with pytest.raises(BadInputError, match="nowhere is not a folder"):
        find_runs([tmp_path / "nowhere"])
    with pytest.raises(BadInputError, match=f"{tmp_path.name} holds no run folder"):
        find_runs([tmp_path])


def test_a_killed_run_is_read_without_its_torn_row(train, read_metrics):
    folder = train(episodes=4, dt=0.25)[0].folder
    rows = read_metrics(folder)
    (folder / "summary.json").unlink()
    os.truncate(folder / "metrics.csv", (folder / "metrics.csv").stat().st_size - 9)
    (run,) = find_runs([folder])
    assert run.status == "interrupted"
    assert run.metrics["td_error"].tolist() == [row["td_error"] for row in rows[:3]]
