"""Figures from run folders. Start at `command.py`."""
