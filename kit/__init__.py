"""GRPO Kit: plan, train, measure, merge and push. Importing it loads neither torch nor trl."""

from kit import rewards
from kit.actions import parse_action
from kit.data import load_rows
from kit.episodes import Step
from kit.errors import EnvUnavailable, KitError
from kit.hardware import Hardware, detect
from kit.offline.training import train_from_logs
from kit.planning import Plan, plan
from kit.play import play
from kit.preflight.checks import check
from kit.remote.task import connect
from kit.runs.run import Run
from kit.sandbox import Sandbox
from kit.task import Task
from kit.training.entry import train
from kit.version import __version__

# isort: split
# The built-in tasks are written with the names above.
from kit import tasks

__all__ = [
    "EnvUnavailable",
    "Hardware",
    "KitError",
    "Plan",
    "Run",
    "Sandbox",
    "Step",
    "Task",
    "__version__",
    "check",
    "connect",
    "detect",
    "load_rows",
    "parse_action",
    "plan",
    "play",
    "rewards",
    "tasks",
    "train",
    "train_from_logs",
]
