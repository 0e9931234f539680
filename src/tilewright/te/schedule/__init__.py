"""How it is computed: stages, the primitives that rearrange their loops, and bounds checks on their reads."""

from tilewright.te.schedule.schedule import AutoInlineInjective, Schedule, create_schedule
from tilewright.te.schedule.stage import Stage

__all__ = ["AutoInlineInjective", "Schedule", "Stage", "create_schedule"]
