"""The command that lets stored runs run the Python code of their envs."""

from dataclasses import dataclass
from typing import Annotated

import tyro

from ct_core import trust
from ct_core.support import say


@dataclass
class Trust:
    """Let run folders run these Python files and those that they import, or these modules."""

    names: Annotated[tyro.conf.Positional[list[str]], tyro.conf.arg(metavar="FILE_OR_MODULE...")]
    """what comes before the colon in a run's --env-id"""

    def run(self) -> None:
        for name in self.names:
            say(f"Run folders may now run {', '.join(trust(name))}.")
