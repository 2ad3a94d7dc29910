"""The networks and envs of the seeds that train together, and the backend that they use."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ct_core import checkpoint, fused
from ct_core.args import CommonArgs, check_weight_count
from ct_core.env_batch import EnvBatch
from ct_core.errors import BadInputError, as_bad_input
from ct_core.loading import StateFunction, as_function
from ct_core.network import Network, Sizes
from ct_core.problem import Problem
from ct_core.report import say
from ct_core.seed_log import SeedLog

NetworkClass = Callable[[Any, Sizes, Sequence[int]], Network]
Initialiser = Callable[[Any, int, checkpoint.Networks], None]  # args, a seed, and its new networks

MAX_EPISODE_VALUES = 2**27
CACHE_BYTES = 12 * 2**20  # what a process can count on having of the last-level cache


class Group(NamedTuple):
    """Seeds that make an update together."""

    members: list[SeedLog]
    networks: dict[str, Network]
    envs: EnvBatch


class SeedBatch:
    """The `members` are the seeds in memory. Any other is in its checkpoint.

    They are one `Group`, unless their actors would overflow the cache: then groups take turns.
    """

    current: Group

    def __init__(
        self,
        agent: str,
        args: CommonArgs,
        problem: Problem,
        classes: Mapping[str, NetworkClass],
        initialise: Initialiser | None = None,
    ) -> None:
        _check_size(args, problem)
        self._agent, self._args, self._problem, self._classes = agent, args, problem, classes
        self._initialise = initialise
        self._threads = torch.get_num_threads()
        self._device = torch.device("cuda" if args.cuda else "cpu")
        self._groups: dict[int, Group] = {}
        # One seed on the CPU and the torch backend: checkpoints go in and out through these.
        self._single = self._initial_networks(args.seed)
        self.backend = self._choose_backend()
        self._group_size = self._choose_group_size()

    @property
    def members(self) -> list[SeedLog]:
        return [member for group in self._groups.values() for member in group.members]

    def take_up(self, due: Sequence[SeedLog]) -> Group:
        """Make `current` the first of the seeds that are `due`, and those that go with it."""
        key = self._group_key(due[0])
        members = [log for log in due if self._group_key(log) == key]
        if (group := self._groups.get(key)) is None or group.members != members:
            group = self._new_group(members)
            if key in self._groups:
                self._groups[key].envs.close()
            self._groups[key] = group
        self.current = group
        return group

    def save_initial(self, log: SeedLog) -> None:
        networks = self._initial_networks(log.seed)
        if self._initialise is not None:
            self._initialise(self._args, log.seed, networks)
        self._write(log, networks)

    def save(self, member: SeedLog) -> bool:
        """Write a member's checkpoint. Weights that are not finite never replace a good one."""
        states = self._states_of(member)
        if not all(t.isfinite().all() for state in states.values() for t in state.values()):
            return False
        for role, network in self._single.items():
            network.load_seed(states[role])
        self._write(member, self._single)
        return True

    def stored_update(self, log: SeedLog) -> int:
        """The update count of a checkpoint, once it is shown to fit this agent's networks."""
        stored = log.folder.read_checkpoint()
        checkpoint.restore(stored, self._single, log.folder.path)
        return int(stored["update"])

    def stored_policy(self, log: SeedLog) -> StateFunction:
        """A seed's checkpointed actor, on this batch's backend. It displaces its group."""
        actor = self.take_up([log]).networks["actor"]
        return as_function(actor, self._problem.sizes.state_dim, self._device)

    def policy_on_cpu(self, log: SeedLog) -> StateFunction:
        """A seed's present actor, without a change to the batch. Valid until the next call."""
        actor = self._single["actor"]
        actor.load_seed(self._states_of(log)["actor"])
        return as_function(actor, self._problem.sizes.state_dim, torch.device("cpu"))

    def close(self) -> None:
        for group in self._groups.values():
            group.envs.close()

    def _group_key(self, log: SeedLog) -> int:
        return (log.seed - self._args.seed) // self._group_size if self._group_size else 0

    def _new_group(self, members: list[SeedLog]) -> Group:
        states, networks = [self._states_of(log) for log in members], copy.deepcopy(self._single)
        for role, network in networks.items():
            network.set_seeds([state[role] for state in states], self._device)
            network.fused = fused.layer_for(network) if self.backend == "fused" else None
        seeds = [member.seed for member in members]
        envs = EnvBatch(self._problem, seeds, self._args.episodes_per_update, self._device)
        return Group(members, networks, envs)

    def _choose_group_size(self) -> int | None:
        """With one episode per seed, each step reads all the actors' weights and uses each once."""
        actor_bytes = sum(tensor.nbytes for tensor in self._single["actor"].state_dict().values())
        fitting = CACHE_BYTES // max(actor_bytes, 1) // self._threads * self._threads
        streaming = self.backend == "fused" and self._args.episodes_per_update == 1
        if not streaming or not 1 < fitting < self._args.num_seeds:
            return None
        rounds = math.ceil(self._args.num_seeds / fitting) * self._threads
        return math.ceil(self._args.num_seeds / rounds) * self._threads

    def _states_of(self, log: SeedLog) -> dict[str, Any]:
        group = self._groups.get(self._group_key(log))
        if group is None or log not in group.members:
            return log.folder.read_checkpoint()
        index = group.members.index(log)
        return {role: network.seed_state(index) for role, network in group.networks.items()}

    def _write(self, log: SeedLog, networks: checkpoint.Networks) -> None:
        log.flush(sync=True)  # first, so that metrics.csv is never behind the checkpoint
        content = checkpoint.snapshot(self._agent, self._problem.sizes, log.update, networks)
        log.folder.write_checkpoint(content)

    def _initial_networks(self, seed: int) -> dict[str, Network]:
        sizes = self._problem.sizes
        networks = {role: cls(self._args, sizes, [seed]) for role, cls in self._classes.items()}
        for role, network in networks.items():
            for name, tensor in network.state_dict().items():
                if tensor.shape[:1] != (1,):
                    raise BadInputError(f"the {role}'s {name} must have the seed as its first axis")
        return networks

    def _choose_backend(self) -> str:
        if self._args.cuda or self._args.backend == "torch":
            return "torch"

        state = torch.zeros(1, 1, self._problem.sizes.state_dim, device="cpu")
        for network in self._single.values():
            input_dim = network.inputs(state, state[..., 0]).shape[-1]
            if difference := fused.difference_from_kernels(network, input_dim):
                if self._args.backend == "fused":
                    raise BadInputError(f"--backend fused: {difference}; use --backend torch")
                say(f"Using the torch backend: {difference}.")
                return "torch"
        return "fused"


def _check_size(args: CommonArgs, problem: Problem) -> None:
    d, m = problem.sizes
    with as_bad_input():
        check_weight_count(args, *args.weights_per_seed(problem.sizes))
    values = args.num_seeds * args.episodes_per_update * problem.steps * (d + m)
    if values > MAX_EPISODE_VALUES:
        batch = f"{count} episodes of " if (count := args.episodes_per_update) > 1 else ""
        raise BadInputError(
            f"--num-seeds {args.num_seeds} with {batch}{problem.steps} steps (--horizon / --dt) "
            f"stores {values:.2g} numbers per update, above the limit of {MAX_EPISODE_VALUES:.2g}"
        )
