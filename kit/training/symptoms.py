"""Signs, in the metrics so far, that a run has stopped learning what it was meant to."""

from functools import partial
from statistics import fmean, stdev
from typing import Any

from kit.report.advice import CUT_OFF_REMEDY

WINDOW = 10
MASTERED = 0.9


def symptoms(metrics: list[dict[str, Any]]) -> dict[str, str]:
    """Warnings by name."""
    if len(metrics) < WINDOW:
        return {}

    early, late = partial(_mean, metrics[:WINDOW]), partial(_mean, metrics[-WINDOW:])
    found = {}
    knows_success, mastered = metrics[-1]["success"] is not None, late("success") >= MASTERED
    # A few groups that differ are enough to go on with a task that is nearly mastered.
    if late("frac_reward_zero_std") >= (0.995 if mastered else 0.9) and not late("guided"):
        cause = why_nothing_is_learned(metrics)
        found["no spread"] = f"Nearly every group scores alike, so there is little to learn from. {cause}"
    elif knows_success and not (late("success") or late("guided")):
        found["no success"] = f"No episode of the last {WINDOW} steps has succeeded. {why_nothing_is_learned(metrics)}"
    if late("distinct_replies") <= 1.2 and not mastered:
        found["collapse"] = (
            "The model gives one reply whatever the prompt. Lower the learning rate, add an entropy bonus, "
            "and check that no constant reply is well paid."
        )
    if len(metrics) < 2 * WINDOW:
        return found
    if late("length") > 1.5 * early("length") and late("cut_off") > early("cut_off") + 0.2:
        found["runaway length"] = (
            f"Replies have grown from {early('length'):.0f} to {late('length'):.0f} tokens, and {late('cut_off'):.0%} "
            "are cut off. Add kit.rewards.length_penalty, or raise max_new_tokens."
        )
    noise = sum(stdev(row["reward"] for row in rows) for rows in (metrics[:WINDOW], metrics[-WINDOW:])) / 2
    rose = late("reward") - early("reward") > max(3 * noise, 1e-6)
    stuck = knows_success and late("success") <= early("success") + 0.02 and not mastered
    if len(metrics) >= 3 * WINDOW and rose and stuck:
        gains = {
            name: metrics[-1][name] - metrics[0].get(name, 0) for name in metrics[-1] if name.startswith("rewards/")
        }
        culprit = max(gains, key=gains.__getitem__).removeprefix("rewards/") if gains else "the reward"
        found["reward without success"] = (
            f"The reward has risen from {early('reward'):.2f} to {late('reward'):.2f}, and the true outcome has not. "
            f"The model is earning {culprit} without solving the task: read episodes.jsonl, and weigh it less."
        )
    return found


def why_nothing_is_learned(metrics: list[dict[str, Any]]) -> str:
    """The likeliest cause, and the next thing to try."""
    late = partial(_mean, metrics[-WINDOW:])
    if late("success") >= MASTERED:
        return "The task is mastered: stop, or make it harder."
    if late("cut_off") > 0.5:
        return f"{late('cut_off'):.0%} of replies are cut off before they answer. {CUT_OFF_REMEDY}"
    if not late("success"):
        return (
            "GRPO cannot learn what the model never does. Give the task demonstrations= that are as hard as its rows, "
            "right answers or an expert(); or give partial credit, or easier rows."
        )
    return "The model repeats itself on the rows that it fails. Raise the temperature, or give it right replies."


def _mean(metrics: list[dict[str, Any]], name: str) -> float:
    return fmean(row.get(name) or 0 for row in metrics)
