"""Choosing `max_new_tokens` where the user gave none. A limit that cuts replies off scores their length, not them."""

import math
import time

from kit.core.errors import say
from kit.engine.policy import Policy
from kit.envs.rollouts import roll_out
from kit.training.config import Config

ROWS = 32
# The share of replies that should fit.
FITTING = 0.95
LONGEST, LONGEST_THINKING = 1024, 4096
# A time budget should still hold so many steps.
FEWEST_STEPS = 30


def fitted_length(config: Config, policy: Policy) -> int:
    """The default, unless the model's own replies need more and the budget allows it."""
    task, default = config.task, config.task.max_new_tokens
    # With tools, a longer reply on every turn would outgrow the plan.
    if task.max_new_tokens_given or task.toolbox or "max_completion_length" in config.config:
        return default
    say(f"Measuring the model's replies to {ROWS} rows, of up to {default} tokens.")
    started = time.perf_counter()
    if _needed(config, policy, default) is not None:
        return default
    most = LONGEST_THINKING if config.thinking else LONGEST
    most = min(most, task.longest_context(policy.longest_context) - 2 * task.prompt_tokens)
    if config.minutes:
        # A step costs about three times this trial: it is wider, and has an update.
        affordable = 60 * config.minutes / (FEWEST_STEPS * 3 * max(time.perf_counter() - started, 1e-6))
        most = min(most, int(default * affordable))
    if most <= default:
        return default
    say(f"Too many were cut off. Trying up to {most}; the task's max_new_tokens= would skip this.")
    # Where even the most is not enough, it is worth its cost only if most replies then end.
    needed = _needed(config, policy, most, ending=0.5)
    length = default if needed is None else max(default, min(most, 64 * math.ceil(1.1 * needed / 64)))
    if length > default:
        say(f"Replies get up to {length} tokens, as the model's own do not fit in {default}.")
    return length


def _needed(config: Config, policy: Policy, limit: int, ending: float = FITTING) -> int | None:
    """The length that nearly all replies fit. None if less than the share `ending` of them end within the limit."""
    task = config.task
    rows = [task.train[number * len(task.train) // ROWS] for number in range(ROWS)]
    policy.sampler.forget()
    episodes = roll_out(policy, task, rows, policy.decoding(limit, task.grammar, temperature=config.temperature(0)), "")
    turns = [turn for episode in episodes for turn in episode.turns]
    if sum(not turn.cut_off for turn in turns) < ending * len(turns):
        return None
    lengths = sorted(len(turn.tokens) for turn in turns) or [0]
    return lengths[math.ceil(FITTING * len(lengths)) - 1]
