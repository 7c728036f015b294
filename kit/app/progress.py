"""Which view a run gets while it trains."""

from typing import Any

from kit.core.errors import in_notebook
from kit.report.progress import Bar, Watcher


def watch(info: dict[str, Any], total_steps: int, step: int, history: list[dict[str, Any]]) -> Watcher:
    if not in_notebook():
        return Bar(total_steps, step)
    from kit.app.notebook.dashboard import Dashboard

    return Dashboard(info, total_steps, step, history)
