"""The docs' Python examples run, and their links and flags exist."""

import re
import sys
from dataclasses import fields
from pathlib import Path

import gymnasium as gym
import pytest

import ct_ac_linearized
import ct_ac_martingale
from ct_experiments.benchmark import Benchmark

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture
def run_examples(tmp_path, monkeypatch, capsys):
    """Runs a page's examples, or saves those that begin with a file name. Returns the output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(page, names):
        for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S):
            if file := re.match(r"# (\w+\.py)\n", example):
                Path(file[1]).write_text(example)
            else:
                exec(example, names)
        return capsys.readouterr().out

    yield run
    gym.registry.pop("Cart-v0", None)
    sys.modules.pop("cart", None)


@pytest.mark.parametrize(
    ("page", "printed"), [("oracles.md", "-13.93"), ("runs.md", "Saved in runs/LQRd-v1")]
)
def test_the_examples_print_what_they_say(run_examples, page, printed):
    assert printed in run_examples(page, {})


def test_the_example_of_an_env(run_examples):
    run_examples("environments.md", names := {})
    assert (names["reward"], names["envs"].num_envs) == (-500 * 2 * 0.02, 1024)


def test_the_worked_example_trains_a_good_policy(run_examples):
    printed = dict(re.findall(r"(learned|optimal): (.*)", run_examples("family.md", {})))
    assert 0.98 < float(printed["learned"]) / float(printed["optimal"]) < 1.1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_flags_exist(page):
    text = page.read_text()
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
        target = page.parent / (file or page.name)
        assert target.is_file()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
    commands = ct_ac_linearized.Args, ct_ac_martingale.Args, Benchmark
    known = {field.name.replace("_", "-") for cls in commands for field in fields(cls)}
    assert set(re.findall(r"(?<![\w-])--([a-z][\w-]*)", text)) <= known | {"help", "logdir"}
