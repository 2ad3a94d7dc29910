"""An agent's flags, and how a command line becomes them."""

from ct_core.flags.args import ENV_FLAGS, ArgsT, CommonArgs, JsonObject, Sizes, check_weight_count
from ct_core.flags.parsing import Flags, parse_flags

__all__ = [
    "ENV_FLAGS",
    "ArgsT",
    "CommonArgs",
    "Flags",
    "JsonObject",
    "Sizes",
    "check_weight_count",
    "parse_flags",
]
