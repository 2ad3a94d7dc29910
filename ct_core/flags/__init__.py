"""An agent's flags, and how a command line becomes them."""

from ct_core.flags.args import ENV_FLAGS, ArgsT, CommonArgs, JsonObject, Sizes, check_weight_count
from ct_core.flags.parsing import Flags, parse_flags
