"""The measurements behind scripts/check_theory.py: a module for each group of claims."""
