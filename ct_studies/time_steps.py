"""The values of dt at which the agents are compared."""

TIME_STEPS = (0.05, 0.02, 0.005, 0.001)
