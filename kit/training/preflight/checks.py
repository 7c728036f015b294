"""`kit.check`, and its two halves: what can be known before the model is loaded, and what after."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kit.core.errors import KitError
from kit.core.failures import frees_the_gpu
from kit.engine.plans import Plan
from kit.envs.task import Task
from kit.training.config import Config
from kit.training.preflight.findings import Finding, Report
from kit.training.preflight.rewards import check_rewards
from kit.training.preflight.rows import check_grammar_fits, check_rows
from kit.training.resolve import request_of, resolve, with_longer_replies

if TYPE_CHECKING:
    from kit.engine.policy import Policy


@frees_the_gpu
def check(task: Task, model: str | Path | Plan | None = None, *, config: Any = None, **options: Any) -> Report:
    """Say whether training can work. It takes the same model, config and options as `train`."""
    settled = resolve(request_of(task, model, config, options))
    report = check_task(settled.task)
    if not report.ok:
        return report
    policy = settled.recipe().load()
    if settled.adapter:
        policy.load_adapter(settled.adapter)
    return check_with_model(report, with_fitted_length(settled, policy), policy)


def check_task(task: Task) -> Report:
    def rewards() -> Iterable[Finding]:
        task.check_columns()
        yield from check_rewards(task)

    return Report((*check_rows(task), *_until_a_crash(rewards())))


def with_fitted_length(config: Config, policy: "Policy") -> Config:
    from kit.training.preflight.length import fitted_length

    try:
        return with_longer_replies(config, fitted_length(config, policy))
    except KitError:
        # The trial step meets the same crash, and reports it.
        return config


def check_with_model(report: Report, config: Config, policy: "Policy") -> Report:
    from kit.training.preflight.trial import check_by_trial

    unfit = list(check_grammar_fits(config.task, policy.chat, config.task.max_new_tokens))
    return Report((*report.findings, *_until_a_crash(unfit or check_by_trial(config, policy))))


def _until_a_crash(findings: Iterable[Finding]) -> Iterable[Finding]:
    try:
        yield from findings
    except KitError as error:
        yield Finding("stop", "crash", str(error))
