"""Finding a task by name, and building it again from what a run folder says of it."""

import functools
import importlib
import importlib.util
import inspect
import json
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, ParamSpec

from kit.errors import KitError
from kit.task import Task

P = ParamSpec("P")


def repeatable(builder: Callable[P, Task]) -> Callable[P, Task]:
    """Note a built-in builder's arguments on its task. Unless they are JSON values or paths, its rows are stored."""

    @functools.wraps(builder)
    def build(*args: P.args, **kwargs: P.kwargs) -> Task:
        task = builder(*args, **kwargs)
        arguments = inspect.signature(builder).bind(*args, **kwargs).arguments
        # A builder that settles its arguments and calls itself has noted the settled ones.
        with suppress(TypeError):
            written = json.loads(json.dumps(arguments, default=lambda path: str(Path(path).resolve())))
            task.source = task.source or {"task": builder.__name__.replace("_", "-"), "arguments": written}
        return task

    return build


def find_task(name: str, arguments: dict[str, Any] | None = None) -> Task:
    """Build a built-in task such as `ad-review`, or `file.py:name`: a Task, or a function that returns one."""
    arguments = arguments or {}
    file, _, attribute = name.rpartition(":")
    if not file:
        tasks = importlib.import_module("kit.tasks")
        if name.replace("-", "_") not in tasks.__all__:
            known = ", ".join(task.replace("_", "-") for task in tasks.__all__)
            raise KitError(f'There is no task "{name}". Choose {known}, or name your own as file.py:name.')
        return _call(getattr(tasks, name.replace("-", "_")), name, arguments)
    path = Path(file).resolve()
    found = getattr(_run_file(path), attribute, None)
    if arguments and isinstance(found, Task):
        raise KitError(f"{name} is a finished task, and takes no {', '.join(arguments)}. Name a function that does.")
    task = _call(found, name, arguments) if callable(found) else found
    if not isinstance(task, Task):
        raise KitError(f'{file} has no task "{attribute}". Define it as a kit.Task, or a function that returns one.')
    task.source = {"task": f"{path}:{attribute}", "arguments": arguments}
    return task


def _call(builder: Callable[..., Task], name: str, arguments: dict[str, Any]) -> Task:
    try:
        inspect.signature(builder).bind(**arguments)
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
