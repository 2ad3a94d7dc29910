"""The main job, from the wheel, in another folder."""

import json
import os
import subprocess
import sys


def test_the_installed_wheel_learns_the_papers_problem(root, tmp_path, read_events):
    site, work = tmp_path / "site", tmp_path / "work"
    work.mkdir()
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps"]
    subprocess.run([*pip, "--no-build-isolation", "--target", site, root], check=True)
    installed = {path.name for path in site.iterdir() if not path.name.endswith("dist-info")}
    assert installed - {"__pycache__"} == {
        "custom_envs",
        "ct_core",
        "ct_experiments",
        "ct_theory",
        "ct_ac_infinite_width.py",
        "ct_ac_linearized.py",
        "ct_ac_martingale.py",
    }

    def python(*arguments):
        env = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.check_output([sys.executable, *arguments], cwd=work, env=env, text=True)

    python("-m", "ct_ac_linearized", "--width", "4096", "--env-id", "custom_envs:LQRd-v1")
    (folder,) = (work / "runs").iterdir()
    assert folder.name.startswith("LQRd-v1__ct_ac_linearized__1__")
    assert list(site.glob("ct_core/__pycache__/kernels.*.nbi"))  # so the wheel's code is what ran
    assert 1 <= json.loads((folder / "summary.json").read_text())["cost_ratio"] <= 1.05
    curve = [event.value for event in read_events(folder).Scalars("charts/episodic_return")]
    assert curve[0] < -100
    assert curve[-1] > -16

    # That run compiled the kernels and this one loads them. A resume needs both to round alike.
    python("-m", "ct_ac_linearized", "--width", "4096", "--episodes", "50", "--runs-dir", "again")
    (again,) = work.glob("again/*/metrics.csv")
    assert (folder / "metrics.csv").read_text().startswith(again.read_text())

    code = f"import ct_core; print(ct_core.load_policy({str(folder)!r})([[1.0]], 0).item())"
    assert float(python("-c", code)) < -19  # the optimal policy saturates the clip at s = 1
