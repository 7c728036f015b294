"""Ready-made rewards: plain functions with TRL's signature, for text or chat completions."""

from kit.rewards.client import ChatClient
from kit.rewards.form import json_format, length_penalty, regex_format
from kit.rewards.judging import judge
from kit.rewards.learned import reward_model
from kit.rewards.matching import action_match, choice_match, exact_match, f1, numeric_match
from kit.rewards.maths import math_answer

__all__ = [
    "ChatClient",
    "action_match",
    "choice_match",
    "exact_match",
    "f1",
    "json_format",
    "judge",
    "length_penalty",
    "math_answer",
    "numeric_match",
    "regex_format",
    "reward_model",
]
