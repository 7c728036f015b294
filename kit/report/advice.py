"""What to do after a run: extend it, add demonstrations, mend the reward, or stop."""

from statistics import fmean, variance
from typing import Any

from kit.report.result import Figures, judged_by, result_of, ties_a_fixed_policy, whole_gain

MASTERED, OFTEN_CUT_OFF, MOSTLY_ALIKE, MOSTLY_SOLVED = 0.95, 0.2, 0.75, 0.9
# A model that loses this much success without its grammar depends on it.
NEEDS_GRAMMAR = 0.1
LARGE_GAIN = 0.1
AFTER_A_FALL = "Check the reward in run.browse(), or start anew at a lower rate."
CUT_OFF_REMEDY = (
    "Raise max_new_tokens if right replies are that long. If they are short, as labels are, teach them with more "
    "SFT (warm_start=, demonstrations=), or list them in grammar=."
)
OFTEN_OUT_OF_ROOM, MOSTLY_FAILING = 0.25, 0.5
OUT_OF_ROOM_REMEDY = (
    "end because another reply would not fit. Return shorter results and observations, or raise the task's "
    "max_context or the config's max_completion_length, if either is set."
)


def next_step(info: dict[str, Any], metrics: list[dict[str, Any]]) -> str | None:
    """The first piece of advice that fits."""
    if info["status"] == "stopped":
        return "Repeat the call or the command to resume."
    held_out = result_of(info)
    if info["status"] == "finished" and held_out is None:
        return "To measure a gain, hold out rows with kit.Task(test=...). For a task of one prompt, repeat its row."
    if held_out is None or not metrics:
        return None
    third = max(1, len(metrics) // 3)
    late, middle = metrics[-third:], metrics[-2 * third : -third]
    low, high = whole_gain(held_out) or (0, 0)
    success, extend = held_out["trained"], f"run.extend(steps={max(10, len(metrics))})"
    teach = (
        "Add more demonstrations, of rows like those that it fails"
        if info.get("sft")
        else "Add demonstrations, with kit.Task(..., demonstrations=...)"
    )
    if low <= 0 and max(held_out.get("unscored", {}).values(), default=0) > 0.05 * held_out["n"]:
        return "Mend what left episodes unscored (run.browse() shows why), then run.evaluate()."
    if success is not None and success >= MASTERED:
        if ties_a_fixed_policy(held_out):
            return "Test on more varied rows: one fixed reply does as well here, so the model may ignore its prompt."
        free = (held_out.get("without_grammar") or {}).get("trained")
        if free is not None and free < success - NEEDS_GRAMMAR:
            return "Use the model with its grammar, as its card does. To do without, add demonstrations of the format."
        if low <= 0 and success - held_out["base"] > LARGE_GAIN:
            return "Score it on more problems, with run.evaluate(task=...): these are too few to show even this gain."
        return "Stop: few test problems are left to win. Push the model, or train on harder ones."
    if low <= 0 and (failing := fmean(row.get("tools/failure_frequency", 0) for row in late)) > MOSTLY_FAILING:
        return f"{failing:.0%} of tool calls fail. Read their errors in run.browse(): mend the tool, or demonstrate it."
    if low <= 0 and (full := fmean(row.get("out_of_room", 0) for row in late)) > OFTEN_OUT_OF_ROOM:
        return f"{full:.0%} of episodes {OUT_OF_ROOM_REMEDY}"
    if _paid_without_success(held_out):
        return "Mend the reward: it rose and success did not. run.browse() shows what it pays for."
    if high < 0 and held_out["warm"] is not None and held_out["gain_ci"][1] >= 0:
        return "Stop: SFT made the model worse. Check that the reward accepts its replies, or pass warm_start=0."
    if high < 0:
        return f"Stop: GRPO made the model worse. {AFTER_A_FALL}"
    if info.get("adapter_step") == 0:
        return f"The dev split preferred the model from before GRPO, so that is the one kept. {AFTER_A_FALL}"
    if success is not None and success < max((before := _before_grpo(held_out)) - LARGE_GAIN, before / 2):
        return f"GRPO may have made the model worse, though the test is too small to be sure. {AFTER_A_FALL}"
    if (held_out.get("cut_off", {}).get("trained") or 0) > OFTEN_CUT_OFF:
        return f"Many completions are still cut off. {CUT_OFF_REMEDY}"
    if fmean(row["frac_reward_zero_std"] for row in late) >= MOSTLY_ALIKE:
        at_the_top = low > 0 if success is None else fmean(row.get("success") or 0 for row in late) >= MOSTLY_SOLVED
        if at_the_top:
            return "Stop and push the model, or add more and harder rows: these have little left to teach."
        return f"{teach}: most groups score alike, and GRPO cannot learn what it never samples."
    if _rose(middle, late):
        return f"Extend the run, as its reward was still rising: {extend}."
    if low <= 0:
        return f"Extend the run, as no gain shows yet: {extend}. If it stays flat, add more demonstrations or rows."
    if success is not None and success <= (held_out["constant"] or 0):
        return f"{teach}: a fixed policy does as well as the model."
    if judged_by(held_out) == "judge":
        return f"Read some episodes in run.browse(). If you agree with the judge, push the model or {extend}."
    return f"Stop and push the model: its reward shows no more rise. To try for more, {extend}."


def _paid_without_success(held_out: Figures) -> bool:
    if judged_by(held_out) != "success" or "reward" not in held_out:
        return False
    return held_out["reward"]["gain_ci"][0] > 0 and held_out["trained"] <= _before_grpo(held_out)


def _before_grpo(held_out: Figures) -> float:
    return held_out["base"] if held_out["warm"] is None else held_out["warm"]


def _rose(earlier: list[dict[str, Any]], later: list[dict[str, Any]]) -> bool:
    """By more than its standard error: extending in vain costs little."""
    if len(earlier) < 2:
        return False
    before, after = ([row["reward"] for row in rows] for rows in (earlier, later))
    return fmean(after) - fmean(before) > ((variance(before) + variance(after)) / len(before)) ** 0.5
