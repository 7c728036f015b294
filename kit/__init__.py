"""GRPO Kit: plan, train, measure, merge and push. Importing it loads neither torch nor trl."""

from kit import rewards, tasks
from kit.app.play import play
from kit.app.run import Run
from kit.app.train import train
from kit.core.actions import parse_action
from kit.core.episodes import Step
from kit.core.errors import EnvUnavailable, KitError
from kit.core.hardware import Hardware, detect
from kit.core.version import __version__
from kit.data import load_rows
from kit.engine.planning import plan
from kit.engine.plans import Plan
from kit.envs.remote.task import connect
from kit.envs.task import Task
from kit.sandbox import Sandbox
from kit.training.offline.training import train_from_logs
from kit.training.preflight.checks import check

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
