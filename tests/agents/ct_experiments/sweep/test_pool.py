import os
import threading
import time
from functools import partial

from ct_experiments.sweep.pool import run_on_pool


def test_a_process_that_dies_stops_no_other_job(tmp_path):
    jobs = [(tmp_path / "a").touch, partial(os._exit, 9), (tmp_path / "b").touch]
    endings = [ending for _, ending in run_on_pool(jobs, 1, threading.Event())]
    assert [ending is None for ending in endings] == [True, False, True]
    assert {path.name for path in tmp_path.iterdir()} == {"a", "b"}


def test_a_stop_ends_the_running_job_and_starts_no_more(tmp_path):
    stop = threading.Event()
    jobs = [partial(time.sleep, 3600), os.getpid, partial(time.sleep, 3600), (tmp_path / "a").touch]
    for job, _ in run_on_pool(jobs, 2, stop):
        assert job is os.getpid
        stop.set()
    assert not list(tmp_path.iterdir())
