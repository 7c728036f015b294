"""GRPO Kit: plan, train, measure, merge and push. Importing it loads neither torch nor trl."""

from kit.actions import parse_action
from kit.episodes import Step
from kit.errors import EnvUnavailable, KitError
from kit.hardware import Hardware, detect
from kit.planning import Plan, plan
from kit.task import Task
from kit.version import __version__

# isort: split
# The built-in tasks are written with the names above.
from kit import tasks
