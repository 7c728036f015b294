"""Tasks and their rollouts, here or on a server."""

from kit.envs.builders import repeatable
from kit.envs.calls import as_message, read_calls, tool_call
from kit.envs.remote.address import Address
from kit.envs.remote.http import Http, Outage
from kit.envs.remote.task import connect
from kit.envs.task import Task

__all__ = ["Address", "Http", "Outage", "Task", "as_message", "connect", "read_calls", "repeatable", "tool_call"]
