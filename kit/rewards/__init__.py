"""Ready-made rewards: plain functions with TRL's signature, for text or chat completions."""

from kit.rewards.form import json_format, length_penalty, regex_format
from kit.rewards.matching import action_match, choice_match, exact_match, numeric_match
from kit.rewards.maths import math_answer

__all__ = [
    "action_match",
    "choice_match",
    "exact_match",
    "json_format",
    "length_penalty",
    "math_answer",
    "numeric_match",
    "regex_format",
]
