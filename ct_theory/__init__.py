"""The paper's theory as code: kernels, the law of one gradient step, and learning as a flow.

The Ito-Taylor expansions are in `ct_theory.ito_taylor`, which alone imports SymPy.
"""

from ct_theory.episodes import Episode, play
from ct_theory.flow import Flow, Law, Now, learning_flow
from ct_theory.generator import value_residual
from ct_theory.kernels import (
    nngp_kernel,
    nngp_kernel_derivative,
    tangent_kernel,
    tangent_kernel_derivative,
)
from ct_theory.networks import LinearizedNetwork
from ct_theory.one_step import Moments, MultivariateOneStepLaw, Variables
from ct_theory.printed import MISPRINTS, PrintedOneStepLaw
from ct_theory.quadrature import gaussian_rule
from ct_theory.scalar_step import OneStepLaw

__all__ = [
    "MISPRINTS",
    "Episode",
    "Flow",
    "Law",
    "LinearizedNetwork",
    "Moments",
    "MultivariateOneStepLaw",
    "Now",
    "OneStepLaw",
    "PrintedOneStepLaw",
    "Variables",
    "gaussian_rule",
    "learning_flow",
    "nngp_kernel",
    "nngp_kernel_derivative",
    "play",
    "tangent_kernel",
    "tangent_kernel_derivative",
    "value_residual",
]
