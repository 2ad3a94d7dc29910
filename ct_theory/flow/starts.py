"""Draws of the Gaussian process that a wide network is at its start."""

import math
from collections.abc import Callable

import numpy as np
import scipy

from ct_theory.activations import ActivationName
from ct_theory.kernels import HEAD_VARIANCE
from custom_envs.checks import Array

FEATURES = 1024


def drawn_start(
    rng: np.random.Generator,
    inputs: int,
    outputs: int,
    weight_variance: float,
    activation: ActivationName,
    depth: int,
) -> Callable[[Array], Array]:
    """Random features with a Gaussian head, whose covariance tends to `nngp_kernel`."""
    phi = {"tanh": np.tanh, "erf": scipy.special.erf, "relu": lambda u: u.clip(min=0)}[activation]
    layers = [rng.normal(0, math.sqrt(weight_variance), (inputs, FEATURES))]
    layers += [rng.normal(0, FEATURES**-0.5, (FEATURES, FEATURES)) for _ in range(depth - 1)]
    head = rng.normal(0, math.sqrt(HEAD_VARIANCE / FEATURES), (FEATURES, outputs))

    def start(x: Array) -> Array:
        for weights in layers:
            x = phi(x @ weights)
        return x @ head

    return start
