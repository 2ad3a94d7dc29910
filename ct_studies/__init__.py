"""The `ticks` command: sweeps, figures, evaluation, the leaderboard and checks of the theory."""
