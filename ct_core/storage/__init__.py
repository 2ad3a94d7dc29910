"""Run folders: their files, their formats, and the networks that they hold."""

from ct_core.storage.checkpoint import (
    ROLES,
    Checkpoint,
    Networks,
    make_checkpoint,
    restore,
    states_in,
)
from ct_core.storage.config import (
    ADJUSTABLE,
    Config,
    env_keywords,
    new_configs,
    resumed_args,
    stored_args,
)
from ct_core.storage.loading import (
    AgentSource,
    Blueprint,
    import_agent,
    load_critic,
    load_function,
    load_network,
    load_policy,
    module_of,
    own_tangent_kernel,
)
from ct_core.storage.migrations import former_identity
from ct_core.storage.run_folder import FIRST_COLUMNS, RUN_FILES, RunFolder, append, replace_file
from ct_core.storage.scores import SCORE_COLUMNS, Point, read_scores, write_scores
from ct_core.storage.states import as_it_was, has_finite_weights, state_of
from ct_core.storage.summary import (
    FAR_OFF,
    TITLES,
    YARDSTICKS,
    Status,
    Summary,
    blank_summary,
    read_summary,
)
