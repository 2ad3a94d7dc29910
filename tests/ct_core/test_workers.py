import inspect
import os
import threading
import time
from functools import partial
from multiprocessing.process import BaseProcess

import pytest

from ct_core.support import run_on_pool, stop_requests


@pytest.mark.slow
def test_a_process_that_dies_stops_no_other_job(tmp_path):
    jobs = [(tmp_path / "a").touch, partial(os._exit, 9), (tmp_path / "b").touch]
    endings = [ending for _, ending in run_on_pool(jobs, 1, threading.Event())]
    assert [ending is None for ending in endings] == [True, False, True]
    assert {path.name for path in tmp_path.iterdir()} == {"a", "b"}


@pytest.mark.slow
def test_a_stop_ends_the_running_job_and_starts_no_more(tmp_path):
    stop = threading.Event()
    jobs = [partial(time.sleep, 3600), os.getpid, partial(time.sleep, 3600), (tmp_path / "a").touch]
    for job, _ in run_on_pool(jobs, 2, stop):
        assert job is os.getpid
        stop.set()
    assert not list(tmp_path.iterdir())


def note_the_request_to_stop(folder):
    with stop_requests() as stop:
        (folder / "begun").touch()
        if any(stop.wait(0.02) for _ in range(3000)):
            (folder / "checkpoint").touch()


@pytest.mark.slow
def test_a_stop_reaches_a_job_without_a_signal_from_outside(tmp_path, monkeypatch):
    # On Windows that would end the process at once.
    monkeypatch.setattr(BaseProcess, "terminate", BaseProcess.kill)
    stop = threading.Event()

    def stop_once_begun():
        while not (tmp_path / "begun").exists():
            time.sleep(0.02)
        stop.set()

    threading.Thread(target=stop_once_begun, daemon=True).start()
    code = f"{inspect.getsource(note_the_request_to_stop)}note_the_request_to_stop(folder)"
    job = partial(exec, code, {"stop_requests": stop_requests, "folder": tmp_path})
    assert not list(run_on_pool([job], 1, stop))
    assert (tmp_path / "checkpoint").exists()
