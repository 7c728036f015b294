"""The held-out result as a table and sentences, which `print(run)`, the report and the card all show.

Runs of format 1 lack the newer fields of `held_out`, so those are read with `get`.
"""

from collections.abc import Iterator
from typing import Any

Figures = dict[str, Any]

POLICIES = {
    "base": "untrained",
    "constant": "best fixed policy",
    "warm": "after SFT",
    "trained": "trained",
    "free": "trained, no grammar",
}


def result_of(info: dict[str, Any]) -> Figures | None:
    held_out = info.get("held_out")
    return held_out if held_out and held_out["n"] else None


def judged_by(held_out: Figures) -> str:
    """The figure that says whether the model got better: "success", else a "judge", else the "reward"."""
    if held_out["trained"] is not None:
        return "success"
    return "judge" if held_out.get("judges") else "reward"


def whole_gain(held_out: Figures) -> list[float] | None:
    """The interval of the gain over the untrained model, by `judged_by`."""
    if judged_by(held_out) == "judge":
        interval = next(iter(held_out["judges"].values()))["base"]["ci"]
        return interval and [end - 0.5 for end in interval]
    figures = held_out if judged_by(held_out) == "success" else held_out["reward"]
    return figures.get("total_gain_ci") or figures["gain_ci"]


def ties_a_fixed_policy(held_out: Figures) -> bool:
    """By success. In a task of one prompt a fixed reply is the goal, so there it is no fault."""
    return held_out["trained"] <= (held_out.get("constant") or -1) and not held_out.get("sampled")


def heading(held_out: Figures) -> str:
    count, problems = held_out["n"], held_out.get("problems") or held_out["n"]
    if held_out.get("sampled"):
        return f"On {count} episodes of the one prompt, sampled at temperature 1"
    return f"On {counted(problems, 'held-out problem')}" + f" ({count} rows)" * (problems != count)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def columns(held_out: Figures) -> dict[str, dict[str, float]]:
    """Each figure that is known, by policy."""
    free = held_out.get("without_grammar") or {}
    # Format 1 played only the first rows again, which a sentence says.
    free = free if "unscored" in free else {}
    found = {
        "success": held_out | {"free": free.get("trained")},
        "mean reward": held_out["reward"] | {"free": free.get("reward")} if _shows_reward(held_out) else {},
        "cut off": _unless_zero(held_out.get("cut_off", {})),
        "crashed": _unless_zero(held_out.get("crashed", {})),
        "unscored": _unless_zero(held_out.get("unscored", {}) | {"free": free.get("unscored")}),
    }
    known = {name: {key: own[key] for key in POLICIES if own.get(key) is not None} for name, own in found.items()}
    return {name: own for name, own in known.items() if own}


def table(held_out: Figures) -> list[list[str]]:
    """A header and a row for each policy; or nothing, where a judge alone has spoken."""
    known = columns(held_out)
    rows = [
        [label, *(written(name, own[key]) if key in own else "" for name, own in known.items())]
        for key, label in POLICIES.items()
        if any(key in own for own in known.values())
    ]
    return [["policy", *known], *rows] if rows else []


def written(column: str, value: float) -> str:
    return format(value, {"mean reward": ",.3f", "crashed": "d", "unscored": "d"}.get(column, ".1%"))


def sentences(info: dict[str, Any]) -> Iterator[str]:
    held_out, settings = info["held_out"], info.get("settings", {})
    # Where the supervised stage was not scored apart, GRPO is not credited with the two together.
    trainer = "Training" if info.get("sft") or settings.get("warm_start") else "GRPO"
    if judged_by(held_out) == "success":
        yield from _gains(held_out, trainer, "points")
        if ties_a_fixed_policy(held_out):
            yield "The trained model does no better than the best fixed policy, which ignores the prompt."
    yield from _preferences(held_out)
    if _shows_reward(held_out) and (judged_by(held_out) != "success" or _reward_differs(held_out)):
        yield from _gains(held_out["reward"], trainer, "to the mean reward")
    if len(parts := held_out.get("parts", {})) > 1:
        for name, part in parts.items():
            interval = interval_text(part.get("total_gain_ci") or part["gain_ci"], "reward")
            yield f"Reward part {name}: {part['base']:.3f} untrained, {part['trained']:.3f} trained (gain: {interval})."
    yield from _sources(held_out)
    if any(held_out.get("crashed", {}).values()):
        yield "An episode whose own output crashed a reward, a tool or the environment counts as a failure."
    if any(held_out.get("unscored", {}).values()):
        yield "The means leave out rows with an unscored episode. The intervals hold whichever way those had gone."
    yield from _grammar(held_out)
    if settings.get("adapter"):
        yield 'The run went on from an earlier adapter, which is the "untrained" policy.'
    if mended := info.get("mended_at"):
        yield f"The task's code was changed after step {mended}. Every figure is by the new code."
    if sft := info.get("sft"):
        steps, demonstrations = counted(sft["steps"], "step"), counted(sft["demonstrations"], "demonstration")
        yield f"Supervised fine-tuning (SFT) took {steps} on {demonstrations}."
    if (guided := info.get("guided")) and guided["episodes"]:
        yield f"{guided['episodes']} of {guided['of']} training episodes were guided: given, and not sampled."
    if repeats := info.get("test_repeats"):
        yield f"{repeats} of {info['guided']['of']} training episodes repeated a test problem, and were not trained on."
    if info.get("adapter_step", info.get("steps")) != info.get("steps"):
        yield (
            f"The adapter is that of step {info['adapter_step']}, which did better on the dev split than the last. "
            "The later steps seem to have done harm, as a learning rate that is too high does."
        )


def _gains(figures: Figures, trainer: str, unit: str) -> Iterator[str]:
    def sentence(subject: str, start: str, interval: list[float]) -> str:
        gain = figures["trained"] - figures[start]
        verdict = _verdict(interval, 0) if gain else ""
        return f"{subject} added {_amount(gain, unit)} {unit} ({interval_text(interval, unit)}).{verdict}"

    if figures["warm"] is None:
        yield sentence(trainer, "base", figures["gain_ci"])
        return
    if "total_gain_ci" in figures:
        yield sentence("SFT and GRPO together", "base", figures["total_gain_ci"])
    yield sentence("After SFT, GRPO", "warm", figures["gain_ci"])


def _preferences(held_out: Figures) -> Iterator[str]:
    for name, by_rival in held_out.get("judges", {}).items():
        judge = "The judge" + f" {name}" * (name != "judge")
        for rival, own in by_rival.items():
            other = "the untrained one" if rival == "base" else "the one after SFT"
            if own["ci"] is None:
                yield f"{judge} could not compare the trained model with {other}."
                continue
            low, high = own["ci"]
            unscored = f"; {own['unscored']} pairs unscored" if own["unscored"] else ""
            yield (
                f"{judge} prefers the trained model to {other} in {own['win_rate']:.1%} of pairs "
                f"(95% interval {low:.1%} to {high:.1%}{unscored}).{_verdict(own['ci'], 0.5)}"
            )


def _sources(held_out: Figures) -> Iterator[str]:
    """How much of the whole gain is length, and how much is format."""
    if "finished" not in held_out or judged_by(held_out) == "judge":
        return
    count, finished = held_out["n"], held_out["finished"]
    success = judged_by(held_out) == "success"
    whole, own = (held_out, finished) if success else (held_out["reward"], finished["reward"])
    unit, column = ("points", "success") if success else ("of mean reward", "mean reward")
    if not finished["n"]:
        yield "Every untrained completion was cut off at max_new_tokens, so a gain may only be from learning to stop."
    elif finished["n"] < count:
        length = whole["trained"] - whole["base"] - (own["trained"] - own["base"]) * finished["n"] / count
        yield (
            f"Length: {_amount(length, unit)} {unit} came from the {count - finished['n']} rows on which the untrained "
            f"model was cut off. On the {finished['n']} that it finished, {column} went from "
            f"{written(column, own['base'])} to {written(column, own['trained'])} "
            f"(gain: {interval_text(own['gain_ci'], unit)}).{_verdict(own['gain_ci'], 0)}"
        )
    if reformatted := held_out["reformatted"]:
        yield (
            f"Format: {_amount(reformatted / count, unit)} {unit} came from {reformatted} rows on which the untrained "
            "model gave the right answer, in a form that did not score."
        )


def _grammar(held_out: Figures) -> Iterator[str]:
    if "without_grammar" not in held_out:
        return
    free = held_out["without_grammar"]
    yield "Completions were held to the task's grammar (constrained decoding), which a plain generate() does not do."
    if free is None:
        yield "Without the grammar the model could not be scored."
    elif "unscored" not in free and free["with_grammar"] is not None:
        yield f"The first {free['n']} rows: {free['with_grammar']:.1%} with it and {free['trained']:.1%} without."


def _shows_reward(held_out: Figures) -> bool:
    return "reward" in held_out and bool(held_out["parts"] or not held_out["judges"])


def _reward_differs(held_out: Figures) -> bool:
    return any(held_out["reward"][stage] != held_out[stage] for stage in ("base", "warm", "trained"))


def _unless_zero(by_policy: Figures) -> Figures:
    return by_policy if any(by_policy.values()) else {}


def _amount(gain: float, unit: str) -> str:
    return f"{100 * gain:+z.1f}" if unit == "points" else f"{gain:+z.3f}"


def interval_text(interval: list[float], unit: str) -> str:
    return f"95% interval {_amount(interval[0], unit)} to {_amount(interval[1], unit)}"


def _verdict(interval: list[float], even: float) -> str:
    low, high = interval
    return "" if low > even else " The model got worse." if high < even else " That could be luck."
