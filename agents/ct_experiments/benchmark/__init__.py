"""`ticks benchmark`: the measurements that the docs quote."""

from custom_envs import old_paths

old_paths.serve(__name__)
