"""The kernels' cache, on a small kernel beside a copy of lanes.py."""

import os
import shutil
import subprocess
import sys

import pytest

PROGRAM = """
from ct_core.nets.fused import lanes
from ct_core.nets.fused.kernel_cache import cached_kernel

@cached_kernel
def width(x):
    return lanes.LANES + x

print(width(0), sum(width.stats.cache_misses.values()))
"""


@pytest.fixture
def start(root, tmp_path):
    (fused := tmp_path / "ct_core/nets/fused").mkdir(parents=True)
    for package in (fused, *fused.parents[:2]):
        (package / "__init__.py").touch()
    for name in ("lanes.py", "kernel_cache.py"):
        shutil.copy(root / "agents/ct_core/nets/fused" / name, fused)
    (tmp_path / "program.py").write_text(PROGRAM)

    def start(**variables):
        env = {key: x for key, x in os.environ.items() if key != "NUMBA_CACHE_DIR"} | variables
        command = [sys.executable, "-B", tmp_path / "program.py"]
        return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True)

    return start


def width_and_compilations(process):
    return tuple(map(int, process.communicate(timeout=120)[0].split()))


@pytest.mark.slow
def test_of_many_processes_one_compiles_and_an_edit_to_the_lanes_recompiles(start, tmp_path):
    results = [width_and_compilations(process) for process in [start() for _ in range(4)]]
    assert sorted(count for _, count in results) == [0, 0, 0, 1]
    with (tmp_path / "ct_core/nets/fused/lanes.py").open("a") as stream:
        stream.write("LANES = 7\n")
    assert width_and_compilations(start()) == (7, 1)


def test_without_a_writable_folder_it_compiles_all_the_same(start, tmp_path):
    (tmp_path / "__pycache__").touch()  # a file, in which not even root can make a folder
    nowhere = str(tmp_path / "__pycache__")
    assert width_and_compilations(start(HOME=nowhere, XDG_CACHE_HOME=nowhere))[1] == 1
