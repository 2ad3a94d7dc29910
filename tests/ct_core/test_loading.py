import re
import shutil
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import ct_core
import custom_envs
from ct_core import BadInputError, load_critic, load_policy


def layer(weights, role, x):
    """The linearized network, in NumPy."""
    W, D, C = (
        weights[f"{role}.{key}"][0].numpy() for key in ("first_layer", "displacement", "head")
    )
    return (np.tanh(x @ W) + (x @ D) / np.cosh(x @ W) ** 2) @ C.T / np.sqrt(C.shape[1])


def test_the_stored_functions(train, read_weights, tmp_path):
    folder = train(data_dim=2, action_dim=1, num_seeds=2)[1].folder.rename(tmp_path / "moved")
    weights, s = read_weights(folder), np.random.default_rng(0).normal(size=(5, 2))
    assert load_policy(str(folder))(s, 0.3) == pytest.approx(layer(weights, "actor", s), abs=1e-5)
    for t in (0.3, np.linspace(0, 1, 5)):
        expected = layer(weights, "critic", np.column_stack([s, np.broadcast_to(t, 5)]))[:, 0]
        assert load_critic(folder)(s, t) == pytest.approx(expected, abs=1e-5)
    with pytest.raises(ValueError, match=r"s must have shape \(N, 2\)"):
        load_policy(folder)(s[0], 0)


def test_a_checkpoint_opens_with_a_default_torch_load(train):
    stored = torch.load(train(num_seeds=3)[2].folder / "checkpoint.pt")
    assert (stored["format_version"], stored["update"]) == (4, 3)
    assert stored["agent"] == "ct_ac_linearized"
    assert stored["actor"]["head"].untyped_storage().nbytes() == 64 * 4  # this seed's alone


def test_the_flags_that_shape_the_network_are_restored(train, read_weights):
    folder = train(network="canonical")[0].folder
    W, D, C = (read_weights(folder)[f"actor.{k}"] for k in ("first_layer", "displacement", "head"))
    expected = (C * torch.tanh(W + D)).sum().item() / 8
    assert load_policy(folder)([[1.0]], 0).item() == pytest.approx(expected, rel=1e-5)


def test_a_run_needs_the_file_that_trained_it(extended_agent, small_args, train):
    flags = vars(small_args())
    agent = extended_agent("ACTIVATIONS['tanh'] = torch.sin")
    with pytest.raises(BadInputError, match=r"'my_agent'.*agent_file"):
        load_policy(agent.train(agent.Args(**flags))[0].folder)
    with pytest.raises(BadInputError, match="differs from the stored one"):
        load_policy(train()[0].folder, agent_file=agent.__file__)

    namesake = extended_agent("ACTIVATIONS['tanh'] = torch.sin", name="ct_ac_linearized")
    folder = namesake.train(namesake.Args(**flags))[0].folder
    for load in (load_policy, load_critic):
        with pytest.raises(BadInputError, match="differs from the stored one"):
            load(folder)


def test_a_run_folder_runs_no_code(train, tmp_path, monkeypatch):
    folder, marker = train()[0].folder, tmp_path / "ran"
    for name in ("helper", "ct_ac_linearized"):
        (folder / f"{name}.py").write_text(f"open({str(marker)!r}, 'w')")
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    config = folder / "config.json"
    config.write_text(config.read_text().replace('"LQRd-v1"', '"helper:LQRd-v1"'))
    assert load_policy(folder)([[1.0]], 0).shape == (1, 1)

    class Marks:
        def __reduce__(self):
            return shutil.copy, (str(config), str(marker))

    stored = torch.load(folder / "checkpoint.pt")
    for agent in ("helper", str(folder / "helper"), Marks()):
        torch.save(stored | {"agent": agent}, folder / "checkpoint.pt")
        with pytest.raises(BadInputError):
            load_policy(folder)
    assert not marker.exists()


def test_missing_files_are_named(train, tmp_path):
    with pytest.raises(BadInputError, match=r"checkpoint\.pt"):
        load_policy(tmp_path)
    with pytest.raises(BadInputError, match=r"absent\.py"):
        load_policy(train()[0].folder, agent_file="absent.py")


def test_a_loaded_policy_carries_its_beta_and_a_mismatch_that_was_not_asked_for_warns(train):
    policy, env = ct_core.load_policy(train(beta=2)[0].folder), custom_envs.LQRdEnv()
    assert policy.beta == 2
    with pytest.warns(UserWarning, match=r"made for beta=2.*env's beta=0.1"):
        unasked = custom_envs.evaluate_policy(env, policy, episodes=2)
    with warnings.catch_warnings(action="error"):
        assert custom_envs.evaluate_policy(env, policy, 0.1, episodes=2).mean == unasked.mean


@pytest.mark.parametrize(
    "damage", [{"probe": {}}, {"actor": {"head": 1}}, {"state_dim": 2}, {"update": -1}]
)
def test_a_checkpoint_with_a_hollow_part_is_refused_as_damaged(train, command, damage):
    file = train()[0].folder / "checkpoint.pt"
    torch.save(torch.load(file) | damage, file)
    with pytest.raises(ct_core.BadInputError, match="damaged"):
        ct_core.load_policy(file.parent)
    assert command("--resume", file.parent)[0] == 2


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak of memory from /proc")
def test_loading_a_policy_leaves_a_large_buffer_on_the_disk(train):
    folder = train()[0].folder
    ct_core.load_policy(folder)  # so that its compiler does not count
    stored = torch.load(folder / "checkpoint.pt")
    torch.save(stored | {"kept": {"buffer": torch.ones(2**26)}}, folder / "checkpoint.pt")

    def peak_kilobytes():
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    before = peak_kilobytes()
    ct_core.load_policy(folder)
    assert peak_kilobytes() - before < 2**18 / 4  # the buffer has 2^18
