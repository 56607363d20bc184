"""Interactive views for notebooks. They hold controls, and no numerics."""

from amptutor.widgets.block_explorer import BlockExplorer
from amptutor.widgets.coloring import ColoringExplorer
from amptutor.widgets.dashboard import TrainingDashboard
from amptutor.widgets.float_explorer import FloatExplorer
from amptutor.widgets.range_explorer import RangeExplorer
from amptutor.widgets.schedule_explorer import ScheduleExplorer

__all__ = [
    "BlockExplorer",
    "ColoringExplorer",
    "FloatExplorer",
    "RangeExplorer",
    "ScheduleExplorer",
    "TrainingDashboard",
]
