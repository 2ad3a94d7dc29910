"""The measurements that the docs quote. scripts/benchmark.py runs them."""
