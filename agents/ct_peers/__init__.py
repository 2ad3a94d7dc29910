"""Stable-Baselines3's PPO and SAC as agents that a sweep can name. They need the `peers` extra."""
