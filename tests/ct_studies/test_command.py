import subprocess
import sys

import pytest

from ct_studies.command import SUBCOMMANDS


@pytest.mark.parametrize("name", SUBCOMMANDS)
def test_each_subcommand_is_listed_has_help_and_a_script(ticks, root, name):
    assert f"\n  {name} " in ticks()[1]
    status, out, _ = ticks(name, "--help")
    assert (status, "options" in out) == (0, True)
    assert f'main(["{name}"' in (root / "scripts" / f"{name.replace('-', '_')}.py").read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["swep"], "there is no command 'swep'; try sweep"),
        (["plot"], "name at least one run folder"),
    ],
)
def test_a_mistake_gets_one_line(ticks, words, message):
    status, _, error = ticks(*words)
    assert (status, error.count("\n")) == (2, 1)
    assert message in error


def test_the_list_of_commands_does_not_wait_for_torch():
    code = "import sys, ct_studies.command; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
