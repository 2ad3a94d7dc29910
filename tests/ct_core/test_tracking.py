"""`--track`, with the real wandb client: offline, and against a stand-in server on this host."""

import gzip
import json
import os
import shutil
import signal
import struct
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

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


@pytest.mark.slow
def test_each_seed_is_a_wandb_run_of_its_own(
    start_process, wandb_env, tmp_path, read_metrics, read_events
):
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
        board = read_events(folder)
        for tag in ("eval/return", "eval/score"):
            sent = {row["_step"]: row[tag] for row in history if tag in row}
            assert sent == pytest.approx({event.step: event.value for event in board.Scalars(tag)})
            assert len(sent) > 5
        summary = as_dict(item for record in stored for item in record.summary.update)
        assert summary["score"] == json.loads((folder / "summary.json").read_text())["score"]
        seeds.append(as_dict(run.config.update)["seed"])
    assert sorted(seeds) == [1, 2, 3]


@pytest.mark.slow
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


@pytest.mark.slow
def test_tracking_without_a_login_is_bad_input(start_process, wandb_env, tmp_path):
    process = start_process("--track", env=wandb_env | {"WANDB_MODE": "online"})
    _, error = process.communicate(timeout=120)
    assert process.returncode == 2
    assert "Traceback" not in error
    assert error.splitlines()[-1].startswith("error: --track")
    assert not (tmp_path / "runs").exists()


class StandIn(BaseHTTPRequestHandler):
    """As much of wandb's server as a run needs to begin, to resume and to send its history."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] else body)
        if self.path.endswith("file_stream"):
            lines = request.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
            self.server.histories[self.path.split("/")[-2]] += lines
            return self.reply({"limits": {}})
        name = (request.get("variables") or {}).get("name")
        project = {"id": "1", "name": "trial", "entity": {"id": "1", "name": "team"}}
        data = {"viewer": {"id": "1", "entity": "team", "username": "team", "flags": "{}"}}
        data["serverInfo"] = {"features": []}
        if "mutation UpsertBucket" in request["query"]:
            self.server.histories.setdefault(name, [])
            data = {"upsertBucket": {"bucket": {"id": name, "name": name, "project": project}}}
        elif "RunResumeStatus" in request["query"] and name in self.server.histories:
            history = self.server.histories[name]
            run = {"id": name, "name": name, "historyTail": json.dumps(history[-1:])}
            run |= {"historyLineCount": len(history), "logLineCount": 0, "eventsLineCount": 0}
            run |= {"eventsTail": "[]", "config": "{}", "summaryMetrics": "{}"}
            data = {"model": project | {"bucket": run | {"wandbConfig": '{"t": 1}'}}}
        elif "createRunFiles" in request["query"]:
            data = {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}}
        return self.reply({"data": data})

    def reply(self, content):
        self.send_response(200)
        self.send_header("Content-Length", str(len(data := json.dumps(content).encode())))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.mark.slow
def test_online_the_curve_of_a_resumed_run_is_that_of_its_metrics(
    train, start_process, wandb_env, read_metrics, tmp_path, request
):
    server = ThreadingHTTPServer(("127.0.0.1", 0), StandIn)
    server.histories = {}
    threading.Thread(target=server.serve_forever, daemon=True).start()
    request.addfinalizer(server.shutdown)
    env = wandb_env | {"WANDB_MODE": "online", "WANDB_API_KEY": "0" * 40}
    env["WANDB_BASE_URL"] = f"http://127.0.0.1:{server.server_port}"

    def resume(*flags):
        process = start_process("--resume", folder, "--track", *flags, env=env)
        _, error = process.communicate(timeout=120)
        assert (process.returncode, "wandb stopped" in error) == (0, False), error
        run_id = json.loads((folder / "config.json").read_text())["run_id"]
        sent = [json.loads(line) for line in server.histories[run_id] if "charts" in line]
        assert [(row["_step"], row["charts/episodic_return"]) for row in sent] == [
            (50 * row["update"], row["episodic_return"]) for row in read_metrics(folder)
        ]
        return run_id

    folder = train(episodes=3)[0].folder
    shutil.copy(folder / "checkpoint.pt", tmp_path)
    first = resume("--episodes", 6)  # wandb has none of the first three updates
    assert resume("--episodes", 9) == first  # it is level
    shutil.copy(tmp_path / "checkpoint.pt", folder)
    assert resume("--episodes", 5) != first  # it is ahead, as after a kill


@pytest.mark.slow
def test_training_outlives_wandbs_background_process(start_process, wandb_env, tmp_path):
    flags = "--track", "--num-seeds", 2, "--width", 32, "--episodes", 3000, "--eval-episodes", 4
    process = start_process(*flags, env=wandb_env | {"WANDB_MODE": "offline"})
    while not any(file.stat().st_size for file in tmp_path.glob("runs/*/metrics.csv")):
        assert process.poll() is None
        time.sleep(0.02)
    found = subprocess.check_output(["pgrep", "--parent", str(process.pid), "wandb"], text=True)
    os.kill(int(found), signal.SIGKILL)
    out, error = process.communicate(timeout=120)
    assert (process.returncode, out.count(" finished ")) == (0, 2), error
    assert (error.count("warning: wandb stopped"), "Traceback" in error) == (1, False), error
