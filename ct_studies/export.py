"""The command that writes a stored policy to a file which runs without this toolkit."""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import tyro
from torch import Tensor, nn

import custom_envs
from ct_core import BadInputError, Result, load_runs
from ct_core.envs import Problem
from ct_core.nets import differentiable_reader
from ct_core.support import as_bad_input, check_path, print_table, say, waiting
from ct_studies import output
from ct_studies.episodes import check_time, played_steps, states_and_actions
from ct_studies.export_check import Runner, checked_error
from ct_studies.export_memory import WithMemory, closed_loop_returns, has_memory
from custom_envs import ControlAffineEnv, Policy, checks
from custom_envs.checks import Array
from custom_envs.interfaces import is_plain, plain_env

NOISY = 0.01  # of the actions' range
EPISODES = 64
EPISODES_IF_SLOW = 4  # for an env that is stepped copy by copy
MAX_WEIGHTS = 2**28  # an ONNX file holds 2 GiB

Shapes = Mapping[str, tuple[int, ...]]  # of each input or output, after the N rows
Writer = Callable[[torch.export.ExportedProgram, Shapes, list[str]], tuple[bytes, Runner]]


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
    env_id: str | None = None
    """the env whose clip and states it takes: the run's own, if its file has changed or moved"""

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
        if run.status == "diverged" and run.summary["return"] is None:
            raise BadInputError(f"{run.folder} has diverged, and has no policy to export")
        problem = run.problem(self.env_id)
        inner = problem.env.unwrapped
        if isinstance(inner, ControlAffineEnv) and has_memory(inner.simulator):
            self._with_memory(run, problem, write)
        else:
            self._without_memory(run, problem, write)
        if run.status == "interrupted":
            say("The run has not finished, so this is the policy of its last checkpoint.")
        if not (problem.traits.continuing or problem.is_foreign):
            say(
                f"This policy is for episodes that end at T = {problem.steps * problem.dt:g}, and "
                "winds down as T nears. For a plant that runs on, solve with continuing=True."
            )

    def _without_memory(self, run: Result, problem: Problem, write: Writer) -> None:
        d, m = problem.sizes
        inputs = {"state": (d,), "time": ()}
        episodes = EPISODES if is_plain(problem.env) else EPISODES_IF_SLOW
        with as_bad_input(str(run.folder)):
            paths = states_and_actions(problem, run.policy, episodes)[0]
            point, nudges, time = self._operating_point(problem, paths)
            actor = run.network("actor")
            controllers = [ClippedActor(actor, problem, is_clipped) for is_clipped in (True, False)]
            with waiting("Writing the policy"):
                with _exporting():
                    program, unclipped = (_traced(own, inputs) for own in controllers)
                    data, runner = write(program, inputs, ["action"])
                error = checked_error(runner, unclipped, run.policy, problem, paths)
        self._save(data, inputs, {"action": (m,)})
        say(
            f"On the states that the policy visits, the two differ by {error:.1g} of the actions' "
            "range."
        )
        if error > NOISY:
            say(
                "Rounding alone does that: this policy magnifies it so much that any other runtime "
                "or machine gives other actions. Do not run a plant with it."
            )
        _print_gains(problem, run.policy, point, nudges, time)

    def _with_memory(self, run: Result, problem: Problem, write: Writer) -> None:
        with as_bad_input(str(run.folder)), waiting("Writing the policy"):
            if self.state is not None or self.time is not None:
                raise ValueError("a policy with a memory has no gain matrix, for --state or --time")
            actor = ClippedActor(run.network("actor"), problem, is_clipped=True)
            module = WithMemory(actor, plain_env(problem.env).simulator)
            outputs = {
                "action": (problem.sizes.action_dim,),
                "next_memory": module.inputs["memory"],
            }
            with _exporting():
                data, runner = write(_traced(module, module.inputs), module.inputs, [*outputs])
            ours, stored = closed_loop_returns(runner, module, run.policy, problem)
        self._save(data, module.inputs, outputs)
        say(
            f"Call it every {problem.dt:g} units of time, from time 0, and pass each next_memory "
            f"back in. In closed loop it earns {ours:.5g}, and the stored policy {stored:.5g}."
        )

    def _save(self, data: bytes, inputs: Shapes, outputs: Shapes) -> None:
        def listed(shapes: Shapes) -> str:
            return ", ".join(f"{name} {('N', *x)}" for name, x in shapes.items()).replace("'", "")

        output.make_folder("--out", self.out.parent)
        output.save_bytes(self.out, data)
        say(f"Saved {self.out}: {listed(inputs)} -> {listed(outputs)}.")

    def _operating_point(self, problem: Problem, paths: Array) -> tuple[Array, Array, float]:
        """A state, how far the episodes spread there, and a time."""
        is_played = played_steps(paths)
        length = np.median(is_played.sum(axis=1))
        time = problem.dt * (length // 2) if self.time is None else self.time
        check_time(problem, time)
        step = min(round(time / problem.dt), int(length) - 1)
        states = paths[is_played[:, step], step]
        point = np.median(states, axis=0)
        if self.state is not None:
            point = checks.vector("--state", np.squeeze(self.state), len(point))
        # Less would drown in float32, and a network's slope at a single point can be anything.
        least = 0.01 * paths[is_played].std(axis=0) + 1e-4 * np.abs(point)
        nudges = np.maximum(states.std(axis=0) / 2, least)
        return point, np.where(nudges > 0, nudges, 1e-3), float(time)


class ClippedActor(nn.Module):
    """The actor with the env's clip."""

    low: Tensor
    high: Tensor

    def __init__(self, actor: nn.Module, problem: Problem, is_clipped: bool) -> None:
        super().__init__()
        if (count := sum(map(torch.numel, (*actor.parameters(), *actor.buffers())))) > MAX_WEIGHTS:
            raise ValueError(f"its {count:,} weights are above the limit of {MAX_WEIGHTS:,}")
        self.actor = actor.requires_grad_(False)
        self._read = differentiable_reader(actor, *problem.sizes)
        bounds = problem.bounds if is_clipped else (-np.inf, np.inf)
        for name, bound in zip(("low", "high"), bounds, strict=True):
            self.register_buffer(name, torch.tensor(bound, dtype=torch.float32))
        self.eval()

    def forward(self, state: Tensor, time: Tensor) -> Tensor:
        return self._read(state, time).float().maximum(self.low).minimum(self.high)


def _traced(controller: nn.Module, inputs: Shapes) -> torch.export.ExportedProgram:
    example = tuple(torch.zeros(5, *shape) for shape in inputs.values())
    batches = ({0: torch.export.Dim("N")},) * len(inputs)
    return torch.export.export(controller, example, dynamic_shapes=batches, strict=False)


@contextlib.contextmanager
def _exporting() -> Iterator[None]:
    """Keeps torch's exporters from reporting on their internals, and explains their failure."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    except Exception as error:  # the actor may be anyone's, and torch raises many kinds
        cause = " ".join(str(error).split())
        raise ValueError(
            f"torch cannot export its actor ({cause:.300}). It must use torch alone, for any "
            "number of states, and must not branch on their values"
        ) from error
    finally:
        logging.disable(before)


def _as_onnx(
    program: torch.export.ExportedProgram, inputs: Shapes, outputs: list[str]
) -> tuple[bytes, Runner]:
    import onnxruntime
    from onnx import TensorProto
    from onnxscript import opset18

    def precise_tanh(x: Any) -> Any:
        """ONNX Runtime's own is coarse in float32, which 1 - tanh^2 would magnify."""
        double: Any = opset18.Cast(x, to=TensorProto.DOUBLE)
        return opset18.CastLike(opset18.Tanh(double), x)

    converted = torch.onnx.export(
        program,
        input_names=[*inputs],
        output_names=outputs,
        dynamic_shapes=({0: "N"},) * len(inputs),
        custom_translation_table={torch.ops.aten.tanh.default: precise_tanh},
        dynamo=True,
        verbose=False,
    )
    assert converted is not None
    model = converted.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # the lines of source, with their paths on this machine
    data = model.SerializeToString()
    session = onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"])
    return data, lambda *arrays: session.run(outputs, dict(zip(inputs, arrays, strict=True)))


def _as_program(
    program: torch.export.ExportedProgram, _: Shapes, outputs: list[str]
) -> tuple[bytes, Runner]:
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # as for ONNX
    torch.export.save(program, stream := io.BytesIO())
    module = torch.export.load(io.BytesIO(stream.getvalue())).module()

    def run(*arrays: Any) -> list[Any]:
        results = module(*map(torch.from_numpy, arrays))
        return [own.numpy(force=True) for own in (results if len(outputs) > 1 else [results])]

    return stream.getvalue(), run


_FORMATS: dict[str, Writer] = {".onnx": _as_onnx, ".pt2": _as_program}


def gain_matrix(
    policy: Policy, problem: Problem, point: Array, nudges: Array, time: float
) -> Array:
    """The (m, d) K with which the clipped action changes by -K ds, by central differences."""
    states = point + np.vstack([np.diag(nudges), -np.diag(nudges)])
    above, below = np.split(np.clip(policy(states, time), *problem.bounds), 2)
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
