"""What every other part uses: errors, the terminal, the process, and random streams."""

from ct_core.support.clocks import cpu_time, off_the_clock, wall_time
from ct_core.support.errors import BadInputError, StorageError, as_bad_input, writing
from ct_core.support.imports import helpers_of
from ct_core.support.process import (
    allow_open_files,
    available_cores,
    kernel_threads,
    stop_requests,
    thread_limit,
)
from ct_core.support.seeding import (
    episode_seeds,
    evaluation_seed,
    initial_weights,
    stream_seed,
    torch_seeded,
    update_seed,
)
from ct_core.support.terminal import Heartbeat, print_table, progress_bar, say, waiting, warn
from ct_core.support.text import check_path, check_paths, flag, plain, printable
from ct_core.support.workers import Errand, can_fork, forked, run_on_pool
