"""`kit.check`, and its two halves: what can be known before the model is loaded, and what after."""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kit.core.errors import KitError
from kit.core.failures import free_gpu_on_error
from kit.engine.loading import Recipe
from kit.engine.planning import Plan
from kit.envs.task import Task
from kit.training.preflight.findings import Finding, Report
from kit.training.preflight.rewards import check_rewards
from kit.training.preflight.rows import check_rows
from kit.training.settings import Request, Settings

if TYPE_CHECKING:
    from kit.training.collecting import Collector


@free_gpu_on_error
def check(task: Task, model: str | Path | Plan | None = None, *, config: Any = None, **options: Any) -> Report:
    """Say whether training can work. It takes the same model, config and options as `train`."""
    from kit.engine.models import import_stack

    settings = Request.of(task, model, config, options).settle()
    report = check_task(settings.task)
    if not report.ok:
        return report
    import_stack(settings.plan)
    from kit.training.collecting import Collector
    from kit.training.config import build_config

    args = build_config(settings.config, settings.plan, settings.task.max_new_tokens, Path(tempfile.gettempdir()))
    policy = Recipe.of(settings, args).load()
    if settings.adapter:
        policy.load_adapter(settings.adapter)
    return check_with_model(
        report, Collector(policy, settings.task, args, settings.temperature_schedule), settings, args
    )


def check_task(task: Task) -> Report:
    return Report((*check_rows(task), *_until_a_crash(check_rewards(task))))


def check_with_model(report: Report, collector: "Collector", settings: Settings, args: Any) -> Report:
    from kit.training.preflight.trial import check_by_trial

    return Report((*report.findings, *_until_a_crash(check_by_trial(collector, settings, args))))


def _until_a_crash(findings: Iterable[Finding]) -> Iterable[Finding]:
    try:
        yield from findings
    except KitError as error:
        yield Finding("stop", "crash", str(error))
