"""Noting how a task was built, so that a run folder can build it again."""

import functools
import inspect
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, ParamSpec

from kit.envs.remote.address import Address
from kit.envs.task import Task

P = ParamSpec("P")


def repeatable(builder: Callable[P, Task]) -> Callable[P, Task]:
    """Note a built-in builder's arguments on its task. Unless they are JSON values or paths, its rows are stored."""

    @functools.wraps(builder)
    def build(*args: P.args, **kwargs: P.kwargs) -> Task:
        task = builder(*args, **kwargs)
        arguments = inspect.signature(builder).bind(*args, **kwargs).arguments
        # A builder that settles its arguments and calls itself has noted the settled ones.
        with suppress(TypeError):
            task.source = task.source or {"task": builder.__name__.replace("_", "-"), "arguments": storable(arguments)}
        return task

    return build


def storable(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """As JSON values, with whole paths, and addresses without their credentials."""

    def bare(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(bare, value))
        return ",".join(Address.of(own).url for own in value.split(",")) if isinstance(value, str) and value else value

    plain = json.loads(json.dumps(dict(arguments), default=lambda path: str(Path(path).resolve())))
    return {name: bare(value) if name.endswith("_url") or _is_url(value) else value for name, value in plain.items()}


def _is_url(value: Any) -> bool:
    return isinstance(value, str) and re.fullmatch(r"https?://\S+", value) is not None
