"""Which runs are seeds of one experiment, and what to call it."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ct_core import BadInputError, Result
from ct_core.envs import short_name
from ct_core.flags import ENV_FLAGS
from ct_core.storage import ADJUSTABLE, FAR_OFF
from ct_core.support import flag, printable, say

# Runs that differ in these alone are seeds of one experiment.
_INCIDENTAL = {*ADJUSTABLE, "seed", "num_seeds", "runs_dir", "resume", "run_id", "versions"}
_INCIDENTAL = _INCIDENTAL - {"episodes", "cpu_limit"} | {"init_from", "env_file", "env_keys"}
_INCIDENTAL |= {"env_step", "seed_loop", "next_seed"}  # env_keywords has the step too
# Other flags often follow from these, so these name a difference first.
_LEADING = ("agent", "env_id", "data_dim", "width", "env_kwargs", "exp_name")


@dataclass(frozen=True)
class Group:
    label: str
    runs: list[Result]

    def caption(self) -> str:
        """The label, and how many seeds there are and what became of them."""
        counts = Counter[str](run.status for run in self.runs)
        parts = [f"{len(self.runs)} seed{'s' * (len(self.runs) > 1)}"]
        for status, word in (("diverged", "diverged"), ("interrupted", "unfinished")):
            parts += [f"{counts[status]} {word}"] * (counts[status] > 0)
        label = self.label if len(self.label) <= 150 else self.label[:147] + "..."  # as of a matrix
        return f"{label} ({', '.join(parts)})" if self.label else ", ".join(parts)

    def caveat_on(self, metric: str) -> str:
        """What a legend must add, as a score near 1 may hide a high cost."""
        ratios = [run.summary["cost_ratio"] or 1 for run in self.runs]
        count = sum(ratio >= FAR_OFF for ratio in ratios)
        if metric != "score" or not count:
            return ""
        return f"; {count} with a cost ratio of {FAR_OFF} or more, up to {max(ratios):,.1f}"


def arrange(
    runs: Sequence[Result], group_by: Sequence[str], panels: Sequence[str], along: str | None = None
) -> dict[str, list[Group]]:
    """The groups in each panel, by its title. Runs with other settings are never pooled.

    The runs of a group may differ in the flag `along`, and in whatever follows from it.
    """
    by_panel, names, axis = (
        [_known(name, runs, source) for name in given]
        for source, given in (
            ("--panels", panels),
            ("--group-by", group_by),
            ("--x", [along] if along else []),
        )
    )
    settings = dict.fromkeys([*_LEADING, *(name for run in runs for name in run.config)])
    # A fingerprint differs whenever a keyword does, which makes the better label.
    for name in sorted(settings, key=lambda name: name == "env_fingerprint"):
        if name in _INCIDENTAL:
            continue
        known = [*by_panel, *axis, *names]
        # Two agents at two values of the axis are two curves, although the axis tells them apart.
        known = [*by_panel, *names] if name in ("agent", "env_id") else known
        if len(_split(runs, [*known, name])) > len(_split(runs, known)):
            names.append(name)
            if group_by:
                say(f"Also grouping by {flag(name)}, in which the runs differ.")
    return {
        title: [
            Group(label, [run for same in _split(seeds, axis).values() for run in _distinct(same)])
            for label, seeds in _split(members, names).items()
        ]
        for title, members in _split(runs, by_panel).items()
    }


def _known(name: str, runs: Sequence[Result], source: str) -> str:
    key = name.replace("-", "_")
    if all(setting(run, key) is None and key not in run.config for run in runs):
        others = "; it also takes episode, step, cpu-seconds and gradient-time" * (source == "--x")
        raise BadInputError(f"{source} {name}: no run has such a flag or env keyword{others}")
    return key


def setting(run: Result, name: str) -> object:
    """A flag, or else an env keyword. An env flag that was left at None is its keyword's value."""
    value = run.config.get(name)
    if name == "env_source" and isinstance(value, dict):  # its content counts, and not its place
        return str(value.get("sha256"))[:8]
    if name == "env_fingerprint" and value is not None:
        return short_name(value)
    is_the_envs = value is None or (name, value) == ("integrator", "auto")
    return run.config["env_keywords"].get(ENV_FLAGS.get(name, name)) if is_the_envs else value


def _split(runs: Sequence[Result], names: Sequence[str]) -> dict[str, list[Result]]:
    def order(run: Result) -> list[tuple[float, str]]:
        values = (setting(run, name) for name in names)
        return [(x, "") if isinstance(x, int | float) else (0, _text(x)) for x in values]

    groups: dict[str, list[Result]] = {}
    for run in sorted(runs, key=order):
        own = (name for name in names if name in run.config or setting(run, name) is not None)
        label = ", ".join(f"{flag(name)[2:]} = {_text(setting(run, name))}" for name in own)
        groups.setdefault(label, []).append(run)
    return groups


def _text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.12g}"
    return printable(value) if isinstance(value, str) else json.dumps(value, sort_keys=True)


def _distinct(runs: Sequence[Result]) -> list[Result]:
    """A seed that was trained twice would narrow the band without adding evidence."""
    kept: dict[int, Result] = {}
    for run in sorted(runs, key=lambda run: (run.args.seed, run.status == "interrupted")):
        if (first := kept.setdefault(run.args.seed, run)) is not run:
            say(f"Left out {run.folder}: it repeats {first.folder}.")
    return list(kept.values())
