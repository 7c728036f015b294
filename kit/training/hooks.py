"""A user's own code, called at four moments of a run."""

from collections.abc import Callable, Mapping
from typing import Any

from kit.core.errors import KitError
from kit.core.options import check_names

NAMES = ("on_model_loaded", "on_before_collect", "on_rollout_complete", "on_step_complete")


class Hooks:
    """`given` is an object with some of these methods, a dict of such functions, or a list of either."""

    def __init__(self, given: Any = None) -> None:
        self._functions: list[tuple[str, Callable[..., Any]]] = []
        for source in [] if given is None else given if isinstance(given, list | tuple) else [given]:
            if not isinstance(source, Mapping):
                source = {name: getattr(source, name) for name in dir(source) if name.startswith("on_")}
            check_names(source, NAMES, "hooks")
            if not source or not all(map(callable, source.values())):
                raise KitError(f'hooks are functions by name, such as {{"on_step_complete": f}}: {", ".join(NAMES)}.')
            self._functions += source.items()

    def __call__(self, moment: str, *arguments: Any) -> None:
        for name, function in self._functions:
            if name == moment:
                function(*arguments)
