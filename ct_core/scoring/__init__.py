"""How good a policy is beside its problem's yardstick. Nothing else in the core reads an oracle."""

from ct_core.scoring.oracle_store import problem_identity, sharing_oracles
from ct_core.scoring.scorer import Scorer, less_luck

__all__ = ["Scorer", "less_luck", "problem_identity", "sharing_oracles"]
