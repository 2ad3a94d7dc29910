"""Run folders that earlier releases wrote still open. Never regenerate these."""

import shutil
from pathlib import Path

import pytest
import torch

from ct_core import load_critic, load_policy


@pytest.fixture(params=["format_1"])
def stored(request, tmp_path):
    return Path(shutil.copytree(Path(__file__).parent / request.param, tmp_path / "stored"))


def test_its_networks_give_the_outputs_that_it_stored(stored):
    probe = torch.load(stored / "checkpoint.pt")["probe"]
    s, t = probe["states"][0].numpy(), probe["times"].numpy()
    assert load_policy(stored)(s, t) == pytest.approx(probe["actor"][0].numpy(), abs=1e-5)
    assert load_critic(stored)(s, t) == pytest.approx(probe["critic"][0, :, 0].numpy(), abs=1e-5)


def test_it_resumes_as_the_run_that_it_was(stored, command, train, read_metrics, read_events):
    before = read_metrics(stored)
    assert command("--resume", stored, "--episodes", 8)[0] == 0
    (whole,) = train(width=8, data_dim=2, episodes=8)
    assert read_metrics(stored)[:5] == before
    assert read_metrics(stored) == [pytest.approx(row, 1e-4) for row in read_metrics(whole.folder)]
    assert len(read_events(stored).Scalars("charts/episodic_return")) == 8
