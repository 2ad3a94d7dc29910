"""Networks for a batch of seeds: the linearized layer's interface, and any other module."""

from ct_core.nets.backprop import Backprop
from ct_core.nets.controller import ControllerModule, Held
from ct_core.nets.least_squares import Weights, least_squares, ratio
from ct_core.nets.modules import (
    Builder,
    StateFunction,
    as_function,
    batch_policy,
    build,
    differentiable_reader,
    reader,
)
from ct_core.nets.network import Network, Scaled, State, share_seed, value_and_slope
from ct_core.nets.per_seed import PerSeed
from ct_core.nets.plain_io import Features, PlainArgs, plant_actions
from ct_core.nets.replay_buffer import ReplayBuffer
from ct_core.nets.tangent import tangent_kernel
from ct_core.nets.units import Units
