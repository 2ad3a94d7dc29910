"""The networks and envs of the seeds that train together, and the backend that they use."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ct_core import checkpoint, fused, memory
from ct_core.args import CommonArgs
from ct_core.env_batch import EnvBatch
from ct_core.errors import BadInputError
from ct_core.loading import StateFunction, as_function
from ct_core.network import Network, Sizes
from ct_core.problem import Problem
from ct_core.report import say
from ct_core.seed_log import SeedLog

NetworkClass = Callable[[Any, Sizes, Sequence[int]], Network]
Initialiser = Callable[[Any, int, checkpoint.Networks], None]  # args, a seed, and its new networks


class SeedBatch:
    """The `members` are the seeds in `networks` and `envs`. Any other is in its checkpoint."""

    envs: EnvBatch

    def __init__(
        self,
        agent: str,
        args: CommonArgs,
        problem: Problem,
        classes: Mapping[str, NetworkClass],
        initialise: Initialiser | None = None,
    ) -> None:
        memory.check_limits(args, problem)
        memory.check_room(args, problem)
        self._agent, self._args, self._problem, self._classes = agent, args, problem, classes
        self._initialise = initialise
        self._device = torch.device("cuda" if args.cuda else "cpu")
        self.members: list[SeedLog] = []
        # One seed on the CPU and the torch backend: checkpoints go in and out through these.
        self._single = self._initial_networks(args.seed)
        self.networks = copy.deepcopy(self._single)
        self.backend = self._choose_backend()

    def compile_kernels(self) -> None:
        for network in self._single.values() if self.backend == "fused" else ():
            fused.compile_for(network)

    def regroup(self, members: Sequence[SeedLog]) -> None:
        """Make these seeds the batch."""
        states = [self._states_of(member) for member in members]
        for role, network in self.networks.items():
            network.set_seeds([state[role] for state in states], self._device)
        self.close()
        seeds = [member.seed for member in members]
        self.envs = EnvBatch(self._problem, seeds, self._args.episodes_per_update, self._device)
        self.members = list(members)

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
        """A seed's checkpointed actor, on this batch's backend. It becomes the only member."""
        self.regroup([log])
        return as_function(self.networks["actor"], self._problem.sizes.state_dim, self._device)

    def policy_on_cpu(self, log: SeedLog) -> StateFunction:
        """A seed's present actor, without a change to the batch. Valid until the next call."""
        actor = self._single["actor"]
        actor.load_seed(self._states_of(log)["actor"])
        return as_function(actor, self._problem.sizes.state_dim, torch.device("cpu"))

    def close(self) -> None:
        if self.members:
            self.envs.close()

    def _states_of(self, log: SeedLog) -> dict[str, Any]:
        if log not in self.members:
            return log.folder.read_checkpoint()
        index = self.members.index(log)
        return {role: network.seed_state(index) for role, network in self.networks.items()}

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
        for network in self.networks.values():
            network.fused = fused.layer_for(network).watch()
        return "fused"
