"""The networks, optimizers and envs of the seeds that train together."""

import contextlib
import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ct_core.envs import EnvBatch, Problem, check_limits, check_room
from ct_core.flags import CommonArgs
from ct_core.nets import (
    Builder,
    Network,
    PerSeed,
    as_function,
    batch_policy,
    build,
    reader,
    share_seed,
)
from ct_core.nets.fused import attach_kernels, choose_backend
from ct_core.record import Policies, SeedLog, Trainee
from ct_core.storage import Checkpoint, Networks, restore, states_in
from ct_core.support import BadInputError, as_bad_input, stream_seed, torch_seeded
from custom_envs import Policy
from custom_envs.checks import Array

Initialiser = Callable[[Any, int, Networks], None]  # args, a seed, and its new networks


class SeedBatch(Trainee):
    """The `Trainee` of a `Run`. The `members` are in `networks` and `envs`, and any other seed is
    in its checkpoint.

    A `Network` holds all the members in its own tensors. Of any other module, and of all that is
    kept, each member has its own, and the agent sees them through a `PerSeed`.
    """

    envs: EnvBatch

    def __init__(
        self,
        args: CommonArgs,
        problem: Problem,
        builders: Mapping[str, Builder],
        initialise: Initialiser | None,
    ) -> None:
        if args.episodes is None:
            raise BadInputError("--episodes is required, as this agent has no default for it")
        check_limits(args, problem)
        check_room(args, problem)
        super().__init__()
        self._args = args
        self._problem = problem
        self._builders = builders
        self._initialise = initialise
        self.device = torch.device("cuda" if args.cuda else "cpu")
        self.updates = args.updates
        for name, builder in builders.items():
            self._refuse_sharing(name, isinstance(builder, nn.Module), "(args, sizes)")

        built = self._initial_networks(args.seed)
        self._batched = {name: n for name, n in built.items() if isinstance(n, Network)}
        # One seed on the CPU and the torch backend: checkpoints go in and out through these.
        self._single = built | copy.deepcopy(self._batched)
        self._makers: dict[str, Callable[[Mapping[str, Any]], Any]] = {}
        self._own: dict[SeedLog, dict[str, Any]] = {}  # each member's networks
        self._lists: dict[str, list[Any]] = {
            name: [] for name in built if name not in self._batched
        }
        self.networks: dict[str, Any] = {
            name: self._batched[name] if name in self._batched else PerSeed(self._lists[name])
            for name in built
        }
        if "actor" in built:
            with as_bad_input("the actor"):
                reader(built["actor"], *problem.sizes)
        self.backend = choose_backend(args, self._batched, problem.sizes.state_dim)
        if self.backend == "fused" and not self._lists:
            torch.set_num_threads(1)  # its idle threads would spin on the kernels' cores

    def keep(self, name: str, thing: Any) -> Any:
        """See `Run.keep`."""
        if name in self.names():
            raise BadInputError(f"something is already kept as {name!r}")
        is_maker = isinstance(thing, type) or (callable(thing) and not hasattr(thing, "state_dict"))
        self._refuse_sharing(name, not is_maker, "the seed's networks")
        self._makers[name] = thing if is_maker else lambda _: thing
        self._lists[name] = []
        for member in self.members:
            self._make_kept(member)
        self._list_members()
        return PerSeed(self._lists[name], self._linked) if is_maker else thing

    def regroup(self, members: Sequence[SeedLog]) -> None:
        """Make these seeds the batch."""
        states = [self._states_of(member) for member in members]
        for name, network in self._batched.items():
            network.set_seeds([state[name] for state in states], self.device)
            network.zero_grad()
        self.close()
        seeds = [member.seed for member in members]
        self.envs = EnvBatch(self._problem, seeds, self._args.episodes_per_update, self.device)
        for member in self._own.keys() - members:
            del self._own[member]
            member.kept.clear()
        self.members = list(members)
        for member in (member for member in members if member not in self._own):
            own = self._initial_networks(member.seed, self._lists.keys() & self._builders.keys())
            if own:
                restore(member.folder.read_checkpoint(of_kept=own), own, member.folder.path)
            self._own[member] = {name: module.to(self.device) for name, module in own.items()}
            self._make_kept(member)
        self._list_members()

    def names(self) -> set[str]:
        return {*self._builders, *self._makers}

    def policy_on_cpu(self, member: SeedLog) -> Policy | None:
        """A member's present actor, without a change to the batch. Valid until the next call."""
        if "actor" not in self._builders:
            return None
        actor = self.networks_of(member)["actor"]
        return as_function(actor, *self._actor_sizes(torch.device("cpu")))

    def present_policies(self) -> Policies | None:
        if "actor" not in self._builders:
            return None
        policy = batch_policy(self.networks["actor"], self._problem.sizes)

        def policies(states: Array, t: float) -> Array:
            s = torch.from_numpy(states.astype(np.float32)).to(self.device)
            return policy(s, s.new_tensor(t)).numpy(force=True)

        return policies

    def spare_actor(self, log: SeedLog) -> nn.Module:
        actor: nn.Module = self._initial_networks(log.seed, ["actor"])["actor"]
        if isinstance(actor, Network) and self.backend == "fused":
            attach_kernels("actor", actor, self._problem.sizes.state_dim)
        return actor

    def check(self, stored: Checkpoint, folder: Path) -> None:
        restore(stored, self._single, folder)

    def new_networks(self, seed: int) -> dict[str, Any]:
        networks = self._initial_networks(seed)
        if self._initialise is not None:
            self._initialise(self._args, seed, networks)
        return networks

    def begin(self, logs: Sequence[SeedLog]) -> None:
        self._logs = logs
        self.regroup(self.due() or logs[:1])

    def due(self) -> list[SeedLog]:
        """The unfinished seeds that are furthest behind."""
        total = self._args.updates
        limit = self._args.cpu_limit
        unfinished = [
            log
            for log in self._logs
            if log.summary is None and log.update < total and not log.has_used(limit)
        ]
        least = min((log.update for log in unfinished), default=0)
        return [log for log in unfinished if log.update == least]

    def networks_of(self, member: SeedLog) -> dict[str, Any]:
        states = self._states_of(member)
        own = self._own[member]
        for name in self._batched:
            self._single[name].load_seed(states[name])
        return {
            name: (self._single if name in self._batched else own)[name] for name in self._builders
        }

    def final_policy(self, log: SeedLog) -> Policy | None:
        """A seed's checkpointed actor, on this batch's backend. It becomes the only member."""
        if "actor" not in self._builders:
            return None
        self.regroup([log])
        actor = self._batched["actor"] if "actor" in self._batched else self._own[log]["actor"]
        return as_function(actor, *self._actor_sizes(self.device))

    def close(self) -> None:
        if self.members:
            self.envs.close()

    def _actor_sizes(self, device: torch.device) -> tuple[int, torch.device, int]:
        return self._problem.sizes.state_dim, device, self._problem.sizes.action_dim

    def _refuse_sharing(self, name: str, is_one_object: bool, arguments: str) -> None:
        if is_one_object and self._args.num_seeds > 1:
            raise BadInputError(
                f"{self._args.num_seeds} seeds cannot share one {name}: pass a function that makes "
                f"one from {arguments}"
            )

    def _initial_networks(self, seed: int, names: Collection[str] | None = None) -> dict[str, Any]:
        return {
            name: build(name, builder, self._args, self._problem.sizes, seed)
            for name, builder in self._builders.items()
            if names is None or name in names
        }

    def _states_of(self, log: SeedLog) -> dict[str, Any]:
        """One seed's part of each `Network`."""
        if log not in self.members:
            names = self._batched
            return states_in(log.folder.read_checkpoint(of_kept=names)) if names else {}
        index = self.members.index(log)
        return {name: network.seed_state(index) for name, network in self._batched.items()}

    def _make_kept(self, member: SeedLog) -> None:
        """Make what `member` still lacks of the kept things."""
        own = self._own[member]
        for name in (name for name in self._makers if name not in member.kept):
            for role in self._batched.keys() - own.keys():
                own[role] = copy.deepcopy(self._single[role])
                share_seed(self._batched[role], self.members.index(member), own[role])
            with torch_seeded(stream_seed(member.seed, name)):
                thing = self._makers[name](own | member.kept)
            member.keep(name, thing)

    def _list_members(self) -> None:
        for name, objects in self._lists.items():
            objects[:] = [(self._own[member] | member.kept)[name] for member in self.members]

    @contextlib.contextmanager
    def _linked(self) -> Iterator[None]:
        """Let each seed's optimizer see its rows of a `Network`, and of that one's gradients."""
        views = {name: [self._own[m][name] for m in self.members] for name in self._batched}
        for name, network in self._batched.items():
            for index, view in enumerate(views[name]):
                share_seed(network, index, view)
        yield
        for name, network in self._batched.items():
            for weight, *rows in zip(
                *(n.parameters() for n in (network, *views[name])), strict=True
            ):
                if all(row.grad is None for row in rows):  # as after zero_grad()
                    weight.grad = None
