"""`--track`, with the real wandb client, offline."""

import json
import struct

import pytest
from wandb.proto.wandb_internal_pb2 import Record


@pytest.fixture
def wandb_env(tmp_path):
    """Keeps wandb's files in `tmp_path`, and its traffic, if there were any, on this host."""
    folders = ("HOME", "WANDB_DIR", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR")
    return dict.fromkeys(folders, str(tmp_path)) | {
        "WANDB_API_KEY": "",
        "WANDB_BASE_URL": "http://127.0.0.1:9",
        "WANDB_ERROR_REPORTING": "false",
    }


def records(file):
    """A .wandb file is a LevelDB log: 32 KiB blocks of pieces, each with a 7-byte header."""
    data, position, payload = file.read_bytes(), 7, b""
    while position + 7 <= len(data):
        if (left := -position % 32768) and left < 7:
            position += left
        _, length, kind = struct.unpack_from("<IHB", data, position)
        payload += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # a whole record, or the last piece of one
            yield Record.FromString(payload)
            payload = b""


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_each_seed_is_a_wandb_run_of_its_own(start_process, wandb_env, tmp_path, read_metrics):
    process = start_process(
        *("--track", "--num-seeds", 3, "--width", 32, "--episodes", 12, "--eval-episodes", 4),
        *("--wandb-project-name", "trial"),
        env=wandb_env | {"WANDB_MODE": "offline"},
    )
    _, error = process.communicate(timeout=120)
    assert process.returncode == 0, error

    seeds = []
    for file in tmp_path.glob("wandb/offline-run-*/*.wandb"):
        stored = list(records(file))
        run = next(record.run for record in stored if record.HasField("run"))
        folder = tmp_path / "runs" / run.display_name
        history = [as_dict(record.history.item) for record in stored if record.HasField("history")]
        assert run.project == "trial"
        assert [row["_step"] for row in history] == list(range(50, 601, 50))
        returns = [row["episodic_return"] for row in read_metrics(folder)]
        assert [row["charts/episodic_return"] for row in history] == returns
        summary = as_dict(item for record in stored for item in record.summary.update)
        assert summary["score"] == json.loads((folder / "summary.json").read_text())["score"]
        seeds.append(as_dict(run.config.update)["seed"])
    assert sorted(seeds) == [1, 2, 3]


def test_videos_go_to_wandb_and_cost_no_point_of_the_curve(start_process, wandb_env, tmp_path):
    process = start_process(
        *("--track", "--capture-video", "--width", 32, "--episodes", 12, "--horizon", 0.1),
        env=wandb_env | {"WANDB_MODE": "offline"},
    )
    _, error = process.communicate(timeout=120)
    assert process.returncode == 0, error

    (file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    rows = [as_dict(record.history.item) for record in records(file) if record.HasField("history")]
    curve = [row["_step"] for row in rows if "charts/episodic_return" in row]
    assert curve == list(range(5, 61, 5))
    videos = {row["global_step"]: row["videos.path"] for row in rows if "videos.path" in row}
    assert list(videos) == [0, 50, 60]
    (last,) = tmp_path.glob("runs/*/videos/episode-12.mp4")
    assert (file.parent / "files" / videos[60]).read_bytes() == last.read_bytes()


def test_tracking_without_a_login_is_bad_input(start_process, wandb_env, tmp_path):
    process = start_process("--track", env=wandb_env | {"WANDB_MODE": "online"})
    _, error = process.communicate(timeout=120)
    assert process.returncode == 2
    assert "Traceback" not in error
    assert error.splitlines()[-1].startswith("error: --track")
    assert not (tmp_path / "runs").exists()
