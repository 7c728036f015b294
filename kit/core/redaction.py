"""Keeping credentials out of what is printed, stored, mirrored or sent to a tracker."""

import os
import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "(hidden)"
# Hiding a shorter value wherever it appears would garble ordinary text.
SHORTEST = 8
_CREDENTIAL = re.compile(
    r"((api|access|secret|private|subscription)[-_]?key|(hf|hub|api|auth|access|bearer)[-_]?token"
    r"|secret|password|passwd|pwd|passphrase|authorization|(^|[-_])(auth|login)|credential|cookie)s?$",
    re.I,
)
# These also name columns and special tokens, as `input_key` and `EOS_TOKEN` do, so the value decides.
_DOUBTFUL = re.compile(r"(key|token|auth|pass|sig|signature)$", re.I)
_KEY_LIKE = re.compile(r"(?!/|[a-z_]+\d{0,2}$)(?=.*\d|.{20})[\w.~+/=:%-]{12,}")
_USER_INFO = re.compile(r"(?<=://)[^/\s\"'?#]+(?=@)")
_QUERY = re.compile(r"(?<=[?&])([\w.-]+)=([^&#\s\"'<>()]+)")
# A header as an error quotes it, and the keys of the Hub, of OpenAI and its like, and of Google.
_BARE_KEY = re.compile(r"(?<=Bearer )[\w.~+/=-]{12,}|\b(hf_[A-Za-z0-9]{30,}|sk-(?=[\w-]*\d)[\w-]{20,}|AIza[\w-]{35})")
# What the user and the model wrote. A pattern could mistake it for a key, so only known values are hidden there.
_VERBATIM = ("row", "reply", "grammar")
_remembered: set[str] = set()


def is_credential(name: str, value: Any) -> bool:
    """Whether a setting holds a key. If so, that key is hidden from now on wherever it appears."""
    is_schema = isinstance(value, Mapping) and "type" in value
    if isinstance(value, Mapping | list | tuple) and _CREDENTIAL.search(name) and not is_schema:
        # As in auth=(user, password). Every part is asked, so that each is remembered.
        parts = value.values() if isinstance(value, Mapping) else value
        return sum(is_credential(name, part) for part in parts) > 0
    if not isinstance(value, str) or not value:
        return False
    found = bool(_CREDENTIAL.search(name) or (_DOUBTFUL.search(name) and _KEY_LIKE.fullmatch(value)))
    # A path says where a key is, and a plain word stands in for one that a local server does not need.
    if found and len(value) >= SHORTEST and not re.fullmatch(r"/.*|[a-z]{,12}|\(hidden\)", value):
        _remembered.add(value)
    return found


def redact(value: Any, *, verbatim: bool = False) -> Any:
    """A copy of a text, or of nested dicts and lists, without credentials.

    One is known by the name of its setting or environment variable, by its place in an address, or by its form.
    """
    for name, own in os.environ.items():
        is_credential(name, own)
    return _redact(value, verbatim)


def _redact(value: Any, verbatim: bool) -> Any:
    if isinstance(value, Mapping):
        return {
            name: HIDDEN
            if not verbatim and is_credential(str(name), own)
            else _redact(own, verbatim or name in _VERBATIM)
            for name, own in value.items()
        }
    if isinstance(value, list | tuple):
        return [_redact(own, verbatim) for own in value]
    if not isinstance(value, str):
        return value
    if not verbatim:
        value = _BARE_KEY.sub(HIDDEN, _QUERY.sub(_parameter, _USER_INFO.sub(_user_info, value)))
    for secret in sorted(_remembered, key=len, reverse=True):
        value = value.replace(secret, HIDDEN)
    return value


def _user_info(match: re.Match[str]) -> str:
    is_credential("password", match[0].partition(":")[2])
    return HIDDEN


def _parameter(match: re.Match[str]) -> str:
    name, value = match.groups()
    # In an address, `key` is never a column's name.
    return f"{name}={HIDDEN}" if is_credential(name, value) or _DOUBTFUL.fullmatch(name) else match[0]
