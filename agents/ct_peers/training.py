"""One seed's training, for any of the peers."""

import contextlib
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import Logger

import ct_core
from ct_core.envs import action_landmarks
from ct_core.sb3 import RecordRun
from ct_core.support import update_seed
from ct_peers.flags import PeerArgs
from ct_peers.interface import Actor, AsPeersSeeIt, normalised
from ct_peers.model_state import ModelState
from custom_envs import DivergenceError

PROBE_EPISODES = 4  # in each probe, as for our TD3


def train(
    args: PeerArgs, name: str, make_model: Callable[..., BaseAlgorithm]
) -> list[ct_core.Result]:
    """`make_model(args, envs, **keywords)` gives the model of each seed in turn."""
    return [_train_one_seed(single, name, make_model) for single in args.each_seed()]


def _train_one_seed(
    args: PeerArgs, name: str, make_model: Callable[..., BaseAlgorithm]
) -> ct_core.Result:
    with (
        ct_core.Recorder(args, name) as recorder,
        contextlib.closing(seen := AsPeersSeeIt(recorder)),
    ):
        args = recorder.args
        gamma = math.exp(-args.beta * seen.dt) if args.gamma is None else args.gamma
        envs = normalised(seen, gamma) if args.normalize else seen
        model = make_model(
            args,
            envs,
            learning_rate=args.learning_rate,
            gamma=gamma,
            use_sde=args.sde,
            sde_sample_freq=args.sde_sample_freq,
            policy_kwargs=args.policy_keywords,
            seed=update_seed(args.seed, recorder.update) % 2**31,  # a resumed run gets new noise
            device="cpu",
        )
        model.set_logger(Logger(None, []))  # the default makes a temporary folder
        actor = Actor(model.policy, args, seen.sizes)
        # After a truncation the peers bootstrap, and so solve a problem in which time is nothing.
        if seen.continuing or not args.use_time:
            actor.ignore_time()
        actor.register_state_dict_pre_hook(lambda *_: actor.copy_units(envs))  # type: ignore[no-untyped-call]
        recorder.keep("model", ModelState(model))
        recorder.keep("actor", actor)
        seen.landmarks = actor.landmarks
        seen.is_timed = actor.is_timed

        @torch.no_grad()
        def policy(states: Any, time: float) -> Any:
            actor.copy_units(envs)
            s = torch.tensor(states, dtype=torch.float32)
            return actor.predict(s, torch.as_tensor(time).to(s).expand(len(s))).numpy()

        try:
            # Also if it is only scored again, as an actor with --sde cannot be copied.
            recorder.follow(policy, partial(Actor.of_class, type(model.policy), args, seen.sizes))
            if recorder.training:
                _find_the_actions(actor, recorder)
            if recorder.training:
                record = RecordRun(policy=policy, recorder=recorder)
                model.learn(2**62, record, reset_num_timesteps=False)
        except DivergenceError as error:
            recorder.diverge(str(error))
        return recorder.finish(policy)


def _find_the_actions(actor: Actor, recorder: ct_core.Recorder[PeerArgs]) -> None:
    """Play the probes that are still due, and set the actions that the policy may take."""
    args = recorder.args
    assert args.probes is not None
    if recorder.update > args.probes:
        return
    with contextlib.closing(recorder.make_batch(PROBE_EPISODES)) as envs:
        actor.landmarks.copy_(action_landmarks(envs, actor.units.push, args))
        while recorder.training and recorder.update < args.probes:
            envs.update = recorder.update
            generator = torch.Generator().manual_seed(update_seed(args.seed, recorder.update))
            ct_core.probe({"actor": actor}, envs, [generator], args.probes)
            actor.landmarks.copy_(action_landmarks(envs, actor.units.push, args))
            episodes = zip(envs.rewards()[0], envs.played()[0].bool(), strict=True)
            recorder.log([rewards[is_played] for rewards, is_played in episodes])
