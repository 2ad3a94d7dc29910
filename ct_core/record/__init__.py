"""What a run leaves behind: metrics, dashboards, videos, scores and the closing report."""

from ct_core.record.dashboards import EventFile
from ct_core.record.progress import Policies
from ct_core.record.recorder import Recorder
from ct_core.record.seed_log import SeedLog, as_numbers, is_charted_in_full
from ct_core.record.supervisor import Supervisor
from ct_core.record.trainee import Trainee
from ct_core.record.video import is_filmed
