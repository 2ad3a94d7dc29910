"""Learning as a flow in gradient time, solved without a network and without a sampled update."""

from ct_theory.flow.law import Law
from ct_theory.flow.rules import Now
from ct_theory.flow.solution import Flow
from ct_theory.flow.solver import learning_flow

__all__ = ["Flow", "Law", "Now", "learning_flow"]
