"""Refuse a run that is too large, by the flags that make it so, before it allocates."""

import contextlib
from pathlib import Path

import numpy as np
import torch

from ct_core.envs.problem import Problem
from ct_core.flags import CommonArgs, check_weight_count
from ct_core.support import BadInputError, as_bad_input

MAX_EPISODE_VALUES = 2**27
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def check_limits(args: CommonArgs, problem: Problem) -> None:
    """The limits that hold on every machine."""
    with as_bad_input():
        check_weight_count(args, *args.weights_per_seed(problem.sizes))
    if (values := _episode_values(args, problem)) > MAX_EPISODE_VALUES:
        raise BadInputError(
            f"--num-seeds {args.num_seeds} with {_episode_flags(args, problem)} stores "
            f"{values:.2g} numbers per update, above the limit of {MAX_EPISODE_VALUES:.2g}"
        )


def check_room(args: CommonArgs, problem: Problem) -> None:
    """Whether this machine has the least that the run will need."""
    # Beside the batch, a checkpoint on its way to the disk holds one seed's weights four times.
    weights = 4 * args.weights_per_seed(problem.sizes)[1] * (args.num_seeds + 4)
    # Bytes, as measured: 24 for each normal draw, and 20 for each entry of a state or an action.
    steps = args.num_seeds * args.episodes_per_update * problem.steps
    needed = max(weights, 24 * _episode_values(args, problem) + 20 * steps * sum(problem.sizes))
    try:
        with contextlib.suppress(OSError, ValueError):  # there is none, or it is "max"
            if needed > int(_CONTAINER_LIMIT.read_text()):
                raise MemoryError
        np.empty(needed, np.uint8)  # untouched, so it costs nothing; ulimit -v counts it
    except MemoryError:
        raise too_large(args, problem, f"at least {needed / 1e9:.2g} GB") from None


def is_out_of_memory(error: BaseException | None) -> bool:
    on_cpu = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return on_cpu or isinstance(error, MemoryError | torch.cuda.OutOfMemoryError)


def too_large(args: CommonArgs, problem: Problem, amount: str = "more") -> BadInputError:
    d, m = problem.sizes
    return BadInputError(
        f"out of memory: {args.weights_per_seed(problem.sizes)[0]}, --num-seeds {args.num_seeds}, "
        f"--data-dim {d}, --action-dim {m} and {_episode_flags(args, problem)} need {amount}, "
        "which this process cannot get; lower one of them"
    )


def _episode_values(args: CommonArgs, problem: Problem) -> int:
    episodes = max(args.episodes_per_update, args.score_episodes or 0)
    return args.num_seeds * episodes * problem.values_per_episode


def _episode_flags(args: CommonArgs, problem: Problem) -> str:
    text = f"{problem.steps} steps"
    flags = ["--horizon / --dt"]
    if (args.score_episodes or 0) > args.episodes_per_update:
        text = f"{args.score_episodes} episodes of {text}"
        flags.insert(0, "--score-episodes")
    elif args.episodes_per_update > 1:
        text = f"{args.episodes_per_update} episodes of {text}"
        flags = ["--batch-size"] * hasattr(args, "batch_size") + flags
    if problem.traits.substeps > 1:
        text = f"{text} of {problem.traits.substeps} substeps"
        flags.append("--substeps")
    return f"{text} ({', '.join(flags)})"
