"""Signs, in the metrics so far, that a run has stopped learning what it was meant to."""

from statistics import fmean, stdev
from typing import Any

WINDOW = 10


def symptoms(metrics: list[dict[str, Any]]) -> dict[str, str]:
    """Warnings by name."""
    if len(metrics) < WINDOW:
        return {}

    def early(name: str) -> float:
        return fmean(row[name] for row in metrics[:WINDOW])

    def late(name: str) -> float:
        return fmean(row[name] for row in metrics[-WINDOW:])

    found = {}
    mastered = late("success") >= 0.9
    if late("frac_reward_zero_std") >= 0.9:
        remedy = "The task is mastered: stop, or make it harder." if mastered else (
            "Raise the temperature, give partial credit, or start from easier rows."
        )  # fmt: skip
        found["no spread"] = f"Nearly every group scores alike, so there is little to learn from. {remedy}"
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
    if len(metrics) >= 3 * WINDOW and rose and late("success") <= early("success") + 0.02 and not mastered:
        gains = {
            name: metrics[-1][name] - metrics[0].get(name, 0) for name in metrics[-1] if name.startswith("rewards/")
        }
        culprit = max(gains, key=gains.__getitem__).removeprefix("rewards/") if gains else "the reward"
        found["reward without success"] = (
            f"The reward has risen from {early('reward'):.2f} to {late('reward'):.2f}, and the true outcome has not. "
            f"The model is earning {culprit} without solving the task: read episodes.jsonl, and weigh it less."
        )
    return found
