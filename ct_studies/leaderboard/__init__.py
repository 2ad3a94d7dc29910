"""`ticks leaderboard`: every agent on one fixed suite, in one table and one figure."""
