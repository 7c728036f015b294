"""Whose fault is an exception? One rule for rewards, environments and tools: retry beside a case known to work."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from kit.core.errors import EnvUnavailable, KitError
from kit.core.redaction import redact

T = TypeVar("T")

# One retry would blame the model for a fifth of the failures of a service that fails a third of its calls.
RETRIES = 2
# Matched by name, so that httpx, requests, aiohttp and the API clients need not be imported.
_UNREACHED = re.compile(r"ConnectionRefused|Connect(Error|Timeout)|ConnectorError|NewConnectionError|gaierror")
_NO_ANSWER = re.compile(r"Connection(Error|Closed)|Timeout|TransportError")


class Crash(KitError):
    """The user's code raised. That stops the run, unless the model's own output proves to be the cause."""


@dataclass(frozen=True)
class OwnFault:
    """The model's output caused this error."""

    error: Exception


def is_outage(error: BaseException) -> bool:
    """Whether a service said that it is away, or was never reached. No output of the model's causes that."""
    # OpenEnv's client tells of a full server only in the text of a RuntimeError.
    declared = any(isinstance(cause, EnvUnavailable) for cause in _causes(error)) or "CAPACITY_REACHED" in str(error)
    return declared or _matches(error, _UNREACHED, (429, 502, 503))


def may_pass(error: BaseException) -> bool:
    """Whether this is an outage, a time-out or a broken connection, as opposed to a crash."""
    return is_outage(error) or _matches(error, _NO_ANSWER, (408, 504))


def describe(error: BaseException) -> str:
    own_words = isinstance(error, EnvUnavailable | KitError) and str(error)
    return redact(own_words or f"{type(error).__name__}: {error}".removesuffix(": "))[:400]


def retry_beside(
    control: T, suspects: Sequence[T], errors: Sequence[Exception], attempt: Callable[[list[T]], list[Any]]
) -> list[Any]:
    """For each suspect: OwnFault if it fails every time while the control never does, else its latest outcome.

    `attempt` gives a result or an exception for each case.
    """
    outcomes: list[Any] = list(errors)
    for tries in range(RETRIES + 1):
        failing = [
            at for at, outcome in enumerate(outcomes) if isinstance(outcome, Exception) and not is_outage(outcome)
        ]
        if not failing or isinstance(attempt([control])[0], Exception):
            break
        again = (
            attempt([suspects[at] for at in failing]) if tries < RETRIES else [OwnFault(errors[at]) for at in failing]
        )
        for at, outcome in zip(failing, again, strict=True):
            outcomes[at] = outcome
    return outcomes


def _causes(error: BaseException) -> list[Any]:
    # urllib keeps the cause as `reason`, and requests as the reason of its first argument.
    return [error, error.__cause__, *(getattr(holder, "reason", None) for holder in (error, *error.args[:1]))]


def _matches(error: BaseException, names: re.Pattern[str], statuses: tuple[int, ...]) -> bool:
    for cause in _causes(error):
        status = getattr(getattr(cause, "response", None), "status_code", None) or getattr(cause, "status", None)
        if status in statuses or any(names.search(kind.__name__) for kind in type(cause).__mro__):
            return True
    return False
