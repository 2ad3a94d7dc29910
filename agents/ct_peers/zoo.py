"""The settings that RL Baselines3 Zoo 2.9 (Raffin, 2020) publishes, as flags of our peers.

The Zoo has them for versions 2 to 4 of MuJoCo's envs. What it leaves out is the library's default.
"""

from typing import Any

Flags = dict[str, Any]

_PPO: Flags = {
    "num_envs": 1,
    "rollout_steps": 2048,
    "minibatch": 64,
    "n_epochs": 10,
    "learning_rate": 3e-4,
    "gamma": 0.99,
    "gae_lambda": 0.95,
    "log_std_init": 0.0,
    "width": 64,
    "sde": False,
    "normalize": True,
}
_LOCOMOTION: Flags = {"width": 256, "activation": "relu", "ortho_init": False, "log_std_init": -2.0}
_OFF_POLICY: Flags = {
    "num_envs": 1,
    "minibatch": 256,
    "gradient_steps": 1,
    "n_steps": 1,
    "learning_starts": 100,
    "first_ent_coef": 1.0,
    "gamma": 0.99,
    "width": 256,
    "normalize": False,
}
_SAC = _OFF_POLICY | {"learning_rate": 3e-4, "tau": 0.005}
_CROSSQ = _OFF_POLICY | {"learning_rate": 1e-3, "policy_delay": 3}
_SAC_ON_MUJOCO = _SAC | {"learning_starts": 10_000}
_CROSSQ_ON_MUJOCO = _CROSSQ | {"learning_starts": 5000, "critic_width": 2048}
_MOUNTAIN_CAR: Flags = {
    "buffer_size": 50_000,
    "train_freq": 32,
    "gradient_steps": 32,
    "gamma": 0.9999,
    "sde": True,
    "width": 64,
}


def _tuned_ppo(**flags: Any) -> Flags:
    return _PPO | {"rollout_steps": 512, "minibatch": 32} | flags


PUBLISHED: dict[str, dict[str, Flags]] = {  # by agent, and then by env
    "ppo": {
        "HalfCheetah-v5": _tuned_ppo(
            minibatch=64,
            gamma=0.98,
            learning_rate=2.0633e-5,
            ent_coef=0.000401762,
            clip_range=0.1,
            n_epochs=20,
            gae_lambda=0.92,
            max_grad_norm=0.8,
            vf_coef=0.58096,
            **_LOCOMOTION,
        ),
        "Hopper-v5": _tuned_ppo(
            gamma=0.999,
            learning_rate=9.80828e-5,
            ent_coef=0.00229519,
            n_epochs=5,
            gae_lambda=0.99,
            max_grad_norm=0.7,
            vf_coef=0.835671,
            **_LOCOMOTION,
        ),
        "Walker2d-v5": _tuned_ppo(
            learning_rate=5.05041e-5,
            ent_coef=0.000585045,
            clip_range=0.1,
            n_epochs=20,
            max_grad_norm=1.0,
            vf_coef=0.871923,
        ),
        "Swimmer-v5": _tuned_ppo(
            num_envs=4,
            rollout_steps=1024,
            minibatch=256,
            gamma=0.9999,
            learning_rate=6e-4,
            gae_lambda=0.98,
        ),
        "Reacher-v5": _tuned_ppo(
            gamma=0.9,
            learning_rate=0.000104019,
            ent_coef=7.52585e-8,
            clip_range=0.3,
            n_epochs=5,
            gae_lambda=1.0,
            max_grad_norm=0.9,
            vf_coef=0.950368,
        ),
        "Pendulum-v1": _tuned_ppo(
            num_envs=4,
            rollout_steps=1024,
            minibatch=64,
            gamma=0.9,
            learning_rate=1e-3,
            sde=True,
            sde_sample_freq=4,
            normalize=False,
        ),
        "MountainCarContinuous-v0": _tuned_ppo(
            rollout_steps=8,
            gamma=0.9999,
            learning_rate=7.77e-5,
            ent_coef=0.00429,
            clip_range=0.1,
            gae_lambda=0.9,
            max_grad_norm=5.0,
            vf_coef=0.19,
            sde=True,
            log_std_init=-3.29,
            ortho_init=False,
        ),
    },
    "sac": {
        "HalfCheetah-v5": _SAC_ON_MUJOCO,
        "Hopper-v5": _SAC_ON_MUJOCO,
        "Walker2d-v5": _SAC_ON_MUJOCO,
        "Swimmer-v5": _SAC_ON_MUJOCO | {"gamma": 0.999},
        "Pendulum-v1": _SAC | {"learning_rate": 1e-3},
        "MountainCarContinuous-v0": (
            _SAC
            | _MOUNTAIN_CAR
            | {"minibatch": 512, "ent_coef": 0.1, "tau": 0.01}
            | {"learning_starts": 0, "log_std_init": -3.67}
        ),
    },
    "crossq": {
        "HalfCheetah-v5": _CROSSQ_ON_MUJOCO,
        "Hopper-v5": _CROSSQ_ON_MUJOCO,
        "Walker2d-v5": _CROSSQ_ON_MUJOCO,
        "Swimmer-v5": _CROSSQ_ON_MUJOCO | {"gamma": 0.999},
        "Pendulum-v1": _CROSSQ | {"policy_delay": 2},
        "MountainCarContinuous-v0": (
            _CROSSQ
            | _MOUNTAIN_CAR
            | {"learning_rate": 7e-4, "policy_delay": 2, "log_std_init": -1.0}
        ),
    },
}
