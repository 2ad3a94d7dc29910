"""The clocks of training. They stand still during start-up that comes late, such as compiling."""

import contextlib
import time
from collections.abc import Iterator

_left_out: list[float] = []


def cpu_time() -> float:
    return time.process_time() - sum(_left_out)


def wall_time() -> float:
    return time.perf_counter() - sum(_left_out)


@contextlib.contextmanager
def off_the_clock() -> Iterator[None]:
    began = time.thread_time()
    yield
    _left_out.append(time.thread_time() - began)
