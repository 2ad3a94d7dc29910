"""The docs' Python examples run, and their links and flags exist."""

import re
from dataclasses import fields
from pathlib import Path

import gymnasium as gym
import pytest

from ct_ac_linearized import Args
from ct_experiments.benchmark import Benchmark

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    ("page", "printed"), [("environments.md", "-13.93"), ("runs.md", "Saved in runs/LQRd-v1")]
)
def test_the_examples_run(page, printed, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S):
        exec(example, {})
    gym.registry.pop("Cubic-v0", None)
    assert printed in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_flags_exist(page):
    text = page.read_text()
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
        headings = re.findall(r"^#+ (.*)", (page.parent / (file or page.name)).read_text(), re.M)
        assert anchor in ["", *(heading.lower().replace(" ", "-") for heading in headings)]
    known = {field.name.replace("_", "-") for cls in (Args, Benchmark) for field in fields(cls)}
    assert set(re.findall(r"(?<![\w-])--([a-z][\w-]*)", text)) <= known | {"help", "logdir"}
