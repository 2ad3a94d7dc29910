"""The command that writes a stored policy to a file which runs without this toolkit."""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, cast

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn

import custom_envs
from ct_core import BadInputError, load_runs
from ct_core.envs import Problem
from ct_core.nets import differentiable_reader
from ct_core.support import as_bad_input, check_path, print_table, say, waiting
from ct_studies import output
from ct_studies.episodes import states_and_actions
from custom_envs import Policy, checks
from custom_envs.checks import Array
from custom_envs.interfaces import is_plain

TOLERANCE = 1e-4  # of the actions' range
LEAST_RANGE = 0.01  # of the clip's width, for an action that hardly moves
EPISODES = 64
EPISODES_IF_SLOW = 4  # for an env that is stepped copy by copy
CHECKED_STATES = 2048
BATCH_SIZES = 1, 2, 37, 256  # in turn
MAX_WEIGHTS = 2**28  # an ONNX file holds 2 GiB

Runner = Callable[[Any, Any], Any]  # from float32 arrays of states and times to actions


@dataclass
class Export:
    """Write a policy as ONNX or as a torch.export program, check the file, and print its gains."""

    folder: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="FOLDER")]
    """a seed folder, or a folder that holds just one"""
    out: Path = Path("policy.onnx")
    """the file, which ends in .onnx or .pt2"""
    agent_file: Path | None = None
    """the copy of an agent that trained the run"""
    time: float | None = None
    """the time of the gain matrix; None means half of the episode"""
    state: tuple[float, ...] | None = None
    """the operating point of the gain matrix; None means the median state at that time"""

    def run(self) -> None:
        if (write := _FORMATS.get(self.out.suffix.lower())) is None:
            raise BadInputError(f"--out {self.out}: the name must end in .onnx or .pt2")
        if write is _as_onnx:
            output.require_extra("ONNX", "onnxscript", "onnxruntime", extra="export")
        with as_bad_input():
            check_path("--out", self.out)
        run, *others = load_runs(self.folder, agent_file=self.agent_file)
        if others:
            raise BadInputError(
                f"{self.folder} holds {1 + len(others)} runs: name one, such as {run.folder}"
            )
        if run.status == "diverged":
            raise BadInputError(f"{run.folder} has diverged, and has no policy to export")
        problem = run.problem()
        episodes = EPISODES if is_plain(problem.env) else EPISODES_IF_SLOW
        with as_bad_input(str(run.folder)):
            paths = states_and_actions(problem, run.policy, episodes)[0]
            point, nudges, time = self._operating_point(problem, paths)
            controller = Controller(run.network("actor"), problem)
            with waiting("Writing the policy"):
                data, runner = _written(write, controller, problem)
            error = _checked_error(runner, run.policy, problem, paths)
        output.make_folder("--out", self.out.parent)
        output.save_bytes(self.out, data)

        d, m = problem.sizes
        say(
            f"Saved {self.out}: state (N, {d}) and time (N,) -> action (N, {m}). On the states "
            f"that the policy visits, it is within {error:.1g} of the actions' range."
        )
        if run.status == "interrupted":
            say("The run has not finished, so this is the policy of its last checkpoint.")
        _print_gains(problem, run.policy, point, nudges, time)

    def _operating_point(self, problem: Problem, paths: Array) -> tuple[Array, Array, float]:
        """A state, how far the episodes spread there, and a time."""
        is_played = np.asarray(np.isfinite(paths).all(axis=2))
        if not (length := np.median(is_played.sum(axis=1))):
            raise ValueError("its episodes overflow at once, so they visit no states")
        time = problem.dt * (length // 2) if self.time is None else self.time
        if not 0 <= time < (end := problem.steps * problem.dt):
            raise ValueError(f"--time must be in [0, {end:g}), got {time}")
        step = min(round(time / problem.dt), int(length) - 1)
        states = paths[is_played[:, step], step]
        point = np.median(states, axis=0)
        if self.state is not None:
            point = checks.vector("--state", np.squeeze(self.state), len(point))
        # Less would drown in float32, and a network's slope at a single point can be anything.
        least = 0.01 * paths[is_played].std(axis=0) + 1e-4 * np.abs(point)
        nudges = np.maximum(states.std(axis=0) / 2, least)
        return point, np.where(nudges > 0, nudges, 1e-3), float(time)


class Controller(nn.Module):
    """The actor with the env's clip."""

    low: Tensor
    high: Tensor

    def __init__(self, actor: nn.Module, problem: Problem) -> None:
        super().__init__()
        if (count := sum(map(torch.numel, (*actor.parameters(), *actor.buffers())))) > MAX_WEIGHTS:
            raise ValueError(f"its {count:,} weights are above the limit of {MAX_WEIGHTS:,}")
        self.actor = actor.requires_grad_(False)
        self._read = differentiable_reader(actor, *problem.sizes)
        for name, bound in zip(("low", "high"), _bounds(problem), strict=True):
            self.register_buffer(name, torch.tensor(bound, dtype=torch.float32))
        self.eval()

    def forward(self, state: Tensor, time: Tensor) -> Tensor:
        return self._read(state, time).float().maximum(self.low).minimum(self.high)


def _bounds(problem: Problem) -> tuple[Array, Array]:
    space = cast(gym.spaces.Box, problem.env.action_space)
    return space.low.astype(float), space.high.astype(float)


def _written(
    write: Callable[[torch.export.ExportedProgram], tuple[bytes, Runner]],
    controller: Controller,
    problem: Problem,
) -> tuple[bytes, Runner]:
    """The file's content, and that content as it runs."""
    example = torch.zeros(5, problem.sizes.state_dim), torch.zeros(5)
    batch = {0: torch.export.Dim("N")}
    try:
        with _quietly():
            return write(torch.export.export(controller, example, dynamic_shapes=(batch, batch)))
    except Exception as error:  # the actor may be anyone's, and torch raises many kinds
        cause = " ".join(str(error).split())
        raise ValueError(
            f"torch cannot export its actor ({cause:.300}). It must use torch alone, for any "
            "number of states, and must not branch on their values"
        ) from error


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """torch's exporters report on their own internals."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def _as_onnx(program: torch.export.ExportedProgram) -> tuple[bytes, Runner]:
    import onnxruntime

    batch = {0: "N"}
    converted = torch.onnx.export(
        program,
        input_names=["state", "time"],
        output_names=["action"],
        dynamic_shapes=(batch, batch),
        dynamo=True,
        verbose=False,
    )
    assert converted is not None
    model = converted.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # the lines of source, with their paths on this machine
    data = model.SerializeToString()
    session = onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"])
    return data, lambda state, time: session.run(["action"], {"state": state, "time": time})[0]


def _as_program(program: torch.export.ExportedProgram) -> tuple[bytes, Runner]:
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # as for ONNX
    torch.export.save(program, stream := io.BytesIO())
    module = torch.export.load(io.BytesIO(stream.getvalue())).module()
    return stream.getvalue(), lambda *inputs: module(*map(torch.from_numpy, inputs)).numpy()


_FORMATS = {".onnx": _as_onnx, ".pt2": _as_program}


def _checked_error(runner: Runner, policy: Policy, problem: Problem, paths: Array) -> float:
    """The file's largest error over the actions' range, or a ValueError if that is too large."""
    rows = np.argwhere(np.isfinite(paths).all(axis=2))
    episodes, steps = np.random.default_rng(0).permutation(rows)[:CHECKED_STATES].T
    states = paths[episodes, steps].astype(np.float32)
    times = (steps * problem.dt).astype(np.float32)
    low, high = _bounds(problem)
    expected = np.clip(cast(Any, policy)(states, times), low, high)

    cuts = np.cumsum(np.resize(BATCH_SIZES, len(states)))
    batches = np.split(np.arange(len(states)), cuts[cuts < len(states)])
    actual = np.vstack([runner(states[batch], times[batch]) for batch in batches])
    width = np.where(np.isfinite(high - low), high - low, np.abs(expected).max(axis=0))
    ranges = np.maximum(np.ptp(expected, axis=0), LEAST_RANGE * width)
    rounding = 2 * np.spacing(expected.astype(np.float32))
    errors = np.abs(actual - expected) / np.maximum(ranges, np.abs(rounding) / TOLERANCE)
    if not errors.max() <= TOLERANCE:
        raise ValueError(
            f"the exported policy differs from the stored one by {errors.max():.2g} of the "
            "actions' range, so nothing was written. The actor may leave torch, draw random "
            "numbers or keep a memory"
        )
    return float(errors.max())


def gain_matrix(
    policy: Policy, problem: Problem, point: Array, nudges: Array, time: float
) -> Array:
    """The (m, d) K with which the clipped action changes by -K ds, by central differences."""
    states = point + np.vstack([np.diag(nudges), -np.diag(nudges)])
    above, below = np.split(np.clip(policy(states, time), *_bounds(problem)), 2)
    return np.asarray((below - above).T / (2 * nudges))


def _print_gains(
    problem: Problem, policy: Policy, point: Array, nudges: Array, time: float
) -> None:
    policies = {"policy": policy}
    with contextlib.suppress(custom_envs.NoOracleError), waiting("Seeking the optimal gains"):
        oracle = custom_envs.optimal_control(problem.env, problem.beta)
        if oracle.exact and oracle.doubt is None:
            policies["optimal"] = oracle.policy
    columns = {"state": problem.traits.state_names, "operating point": point.tolist()}
    gains = {name: gain_matrix(own, problem, point, nudges, time) for name, own in policies.items()}
    for index, action in enumerate(problem.traits.action_names):
        columns |= {f"{action}: {name}": gain[index].tolist() for name, gain in gains.items()}
    title = f"The gains K at t = {time:g}: a change ds of the state changes the action by -K ds"
    print_table(title, [tuple(columns), *zip(*columns.values(), strict=True)])
