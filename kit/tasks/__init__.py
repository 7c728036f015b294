"""The built-in tasks. Each is imported when it is first asked for."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kit.tasks.ads.task import ad_review
    from kit.tasks.maths.task import math_python
    from kit.tasks.reading.task import memory
    from kit.tasks.repair.task import code_repair
    from kit.tasks.screen.task import desktop

__all__ = ["ad_review", "code_repair", "desktop", "math_python", "memory"]
_PACKAGES = {
    "ad_review": "ads",
    "code_repair": "repair",
    "desktop": "screen",
    "math_python": "maths",
    "memory": "reading",
}


def __getattr__(name: str) -> Any:
    if name not in _PACKAGES:
        raise AttributeError(f'There is no task "{name}". Choose {", ".join(__all__)}.')
    return getattr(importlib.import_module(f"kit.tasks.{_PACKAGES[name]}.task"), name)


def __dir__() -> list[str]:
    return __all__
