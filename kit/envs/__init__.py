"""Tasks and their rollouts, here or on a server."""

from kit.envs.builders import repeatable
from kit.envs.remote.task import connect
from kit.envs.task import Task

__all__ = ["Task", "connect", "repeatable"]
