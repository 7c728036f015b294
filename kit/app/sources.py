"""Finding a task by name, and building it again from what a run folder says of it."""

import importlib.util
import inspect
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import kit.tasks as tasks
from kit.core.errors import KitError
from kit.core.options import check_names
from kit.envs import Task, connect
from kit.envs.builders import storable
from kit.envs.remote.address import Address
from kit.envs.remote.task import remote_task


def find_task(name: str, arguments: dict[str, Any] | None = None, env_url: str | None = None) -> Task:
    """Build a built-in task such as `ad-review`, or `file.py:name`: a Task, or a function that returns one.

    With `env_url` it is played on that server, and the task `remote` is whatever that server offers.
    """
    arguments = dict(arguments or {})
    if name == "remote":
        if not env_url:
            raise KitError("The task remote needs a server. Give its address with --env-url, or set ENV_URL.")
        return connect(env_url, **arguments)
    builder, source = _builder(name)
    if isinstance(builder, Task):
        if arguments:
            raise KitError(
                f"{name} is a finished task, and takes no {', '.join(arguments)}. Name a function that does."
            )
        task = builder
    else:
        # A task that speaks a protocol of its own takes the address itself.
        if env_url and "env_url" in inspect.signature(builder).parameters:
            arguments, env_url = {"env_url": env_url} | arguments, None
        task = _call(builder, name, arguments)
    if not isinstance(task, Task):
        raise KitError(f"{name} returned a {type(task).__name__}. Return a kit.Task.")
    if source:
        # With arguments that are not JSON it has no name to be built again by, and its rows are stored.
        with suppress(TypeError):
            task.source = {"task": source, "arguments": storable(arguments)}
    return connect(env_url, task) if env_url else task


def rebuild(source: dict[str, Any]) -> Task:
    """The task that a run folder names."""
    name, arguments = source["task"], source["arguments"]
    return reconnect(**arguments) if name == "remote" else find_task(name, arguments)


def reconnect(url: str, task: dict[str, Any] | None = None, small: bool = False, **options: Any) -> Task:
    """From what a run folder keeps. That has no credentials, so they are taken from ENV_URL if it is this server."""
    with suppress(KitError):
        if Address.of(given := os.environ.get("ENV_URL", "")).url == url:
            url = given
    return remote_task(url, find_task(task["task"], task["arguments"]) if task else None, options, small)


def _builder(name: str) -> tuple[Any, str | None]:
    """What the name stands for and, if that is in a file, its whole name."""
    file, _, attribute = name.rpartition(":")
    if not file:
        if name.replace("-", "_") not in tasks.__all__:
            known = ", ".join(task.replace("_", "-") for task in tasks.__all__)
            if name.endswith((".yaml", ".yml")):
                raise KitError(f"{name} is no task. For a config file, write --config {name}.")
            raise KitError(f'There is no task "{name}". Choose {known}, or name your own as file.py:name.')
        return getattr(tasks, name.replace("-", "_")), None
    path = Path(file).resolve()
    found = getattr(_run_file(path), attribute, None)
    if not (isinstance(found, Task) or callable(found)):
        raise KitError(f'{file} has no task "{attribute}". Define it as a kit.Task, or a function that returns one.')
    return found, f"{path}:{attribute}"


def _call(builder: Callable[..., Task], name: str, arguments: dict[str, Any]) -> Task:
    signature = inspect.signature(builder)
    if not any(own.kind is own.VAR_KEYWORD for own in signature.parameters.values()):
        check_names(arguments.keys() - {"level"}, signature.parameters, name)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise KitError(f"{name} cannot be built: {error}.") from None
    return builder(**arguments)


def _run_file(path: Path) -> Any:
    spec = importlib.util.spec_from_file_location(f"kit_task_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise KitError(f"There is no Python file at {path}. Name a task as file.py:name.")
    # As when Python runs a script, the file may import its neighbours.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
