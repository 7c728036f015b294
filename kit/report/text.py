"""A run in words."""

import json
from pathlib import Path
from textwrap import indent
from typing import Any

from kit.core.actions import content_text
from kit.core.episodes import as_messages
from kit.envs.task import GrammarSpec
from kit.report.comparisons import Comparison


def title(info: dict[str, Any]) -> str:
    return f"{info['task']['name']}, {Path(info['model']).name}"


def settings_rows(info: dict[str, Any]) -> list[tuple[str, Any]]:
    """Of TRL's options only the numbers, as the others may hold an address or a key."""
    chosen = ("load_in_4bit", "dtype", "lora_rank", "group_size", "prompts_per_step")
    numbers = {name: value for name, value in info["settings"]["config"].items() if isinstance(value, int | float)}
    own = {name: value for name, value in info["settings"].items() if name != "config" and value}
    steps = {"steps": info.get("steps"), "adapter of step": info.get("adapter_step")}
    entries = {"base revision": info["revision"]} | own | steps
    entries |= {name: info["plan"][name] for name in chosen} | numbers | info["versions"]
    return [(name, value) for name, value in entries.items() if value is not None]


def result_rows(held_out: dict[str, Any]) -> list[tuple[str, float]]:
    labels = {"base": "untrained", "warm": "warm start", "constant": "best fixed policy", "trained": "trained"}
    return [(label, held_out[key]) for key, label in labels.items() if held_out.get(key) is not None]


def gain_sentence(held_out: dict[str, Any]) -> str:
    low, high = held_out["gain_ci"]
    gain = held_out["trained"] - (held_out["base"] if held_out["warm"] is None else held_out["warm"])
    verdict = "" if low > 0 else " The model got worse." if high < 0 else " That could be luck."
    return f"GRPO added {100 * gain:+.1f} points (95% interval {100 * low:+.1f} to {100 * high:+.1f}).{verdict}"


def result_lines(info: dict[str, Any]) -> list[str]:
    held_out = info.get("held_out")
    if not held_out or not held_out["n"]:
        return []
    rates = [f"  {label:<18}{rate:7.1%}" for label, rate in result_rows(held_out)]
    return [f"Success on {held_out['n']} held-out episodes:", *rates, gain_sentence(held_out)]


def headline(info: dict[str, Any], path: Path) -> str:
    state = f"{info['model']}, {info['status']} after {info.get('steps') or 0} steps, in {path}"
    return "\n".join([state, *result_lines(info)])


def replies_side_by_side(comparison: Comparison) -> str:
    before, after = comparison.sides.values()
    lines = [shown(after["turns"][0]["observation"])]
    for label, episode in (("before", before), ("after", after)):
        lines.append(f"  {label} ({'succeeds' if episode['success'] else 'fails'}):")
        lines += [indent(turn["reply"], "    ") for turn in episode["turns"]]
    return "\n".join(lines)


def shown(observation: Any) -> str:
    """An observation's latest message."""
    return content_text(as_messages(observation)[-1]["content"])


def format_hint(grammar: GrammarSpec) -> str:
    if isinstance(grammar, list):
        return "\n  ".join(["The replies are:", *grammar])
    return f"Replies follow: {grammar if isinstance(grammar, str) else json.dumps(grammar)}"
