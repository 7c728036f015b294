"""A run in words."""

import json
import re
from pathlib import Path
from textwrap import indent
from typing import Any

from kit.core.actions import content_text
from kit.core.episodes import as_messages
from kit.envs.task import GrammarSpec
from kit.report import result
from kit.report.comparisons import Comparison, verdict


def task_name(info: dict[str, Any]) -> str:
    """Without the folders of a file, or the address of a server, that it may name: cards and plots get published."""
    name = re.sub(r"\b(https?|wss?)://[^\s()]+", "a server", " ".join(info["task"]["name"].split()))
    return re.sub(r"(?<![^\s(=])(?:[~.]*/|[A-Z]:\\)[^(),]*[/\\]", "", name)


def title(info: dict[str, Any]) -> str:
    return f"{task_name(info)}, {Path(info['model']).name}"


def settings_rows(info: dict[str, Any]) -> list[tuple[str, Any]]:
    """Of the user's settings only the numbers, as the others may hold a path, an account or a key."""
    chosen = ("load_in_4bit", "dtype", "lora_rank", "group_size", "prompts_per_step")
    given = info["settings"] | info["settings"]["config"]
    numbers = {name: value for name, value in given.items() if isinstance(value, int | float)}
    steps = {"steps": info.get("steps"), "adapter of step": info.get("adapter_step")}
    entries = {"base revision": info["revision"]} | numbers | steps
    entries |= {name: info["plan"][name] for name in chosen} | info["versions"]
    return [(name, value) for name, value in entries.items() if value is not None]


def result_lines(info: dict[str, Any], advice: str | None) -> list[str]:
    lines = []
    if held_out := result.result_of(info):
        lines.append(f"{result.heading(held_out)}:")
        for label, *cells in result.table(held_out):
            lines.append(f"  {label:<20}{''.join(f'{cell:>13}' for cell in cells)}".rstrip())
        lines += result.sentences(info)
    return [*lines, f"Next: {advice}"] if advice else lines


def headline(info: dict[str, Any], path: Path, advice: str | None) -> str:
    state = f"{info['model']}, {info['status']} after {result.counted(info.get('steps') or 0, 'step')}, in {path}"
    return "\n".join([state, *result_lines(info, advice)])


def replies_side_by_side(comparison: Comparison) -> str:
    before, after = comparison.sides.values()
    lines = [shown(after["turns"][0]["observation"])]
    for label, episode in (("before", before), ("after", after)):
        lines.append(f"  {label} ({verdict(episode)}):")
        lines += [indent(turn["reply"], "    ") for turn in episode["turns"]]
    return "\n".join(lines)


def shown(observation: Any) -> str:
    """An observation's latest message."""
    return content_text(as_messages(observation)[-1]["content"])


def format_hint(grammar: GrammarSpec) -> str:
    if isinstance(grammar, list):
        return "\n  ".join(["The replies are:", *grammar])
    return f"Replies follow: {grammar if isinstance(grammar, str) else json.dumps(grammar)}"
