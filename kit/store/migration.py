"""All that is known of run folder format 1. It is applied on reading: only training on in a folder rewrites it."""

import copy
import hashlib
import json
import re
import unicodedata
from collections import Counter
from typing import Any

from kit.core.episodes import Row
from kit.core.images import is_image
from kit.core.redaction import redact
from kit.envs.identity import CODE, UNKNOWN
from kit.envs.task import Task

# Format 1 trained by plain GRPO, and had no names for these.
PLAIN_GRPO = {"guidance": False, "revisit": False, "patience": 0}
_BUILT_IN = r"(ad-review|code-repair|math-python|memory|desktop) \("
# The built-in tasks that are no longer what a run of format 1 trained on, by the start of their names.
_CHANGED = {
    r"ad-review \((medium|hard)": "its cases and instructions were rewritten",
    r"memory \(": "its replies now give their reasons in <why>, not <think>",
    r"code-repair \((medium|hard|all)": "its instructions and the form of its tool calls were rewritten",
    r"math-python \((medium|hard)": "its problems were rewritten",
}
_DESKTOP_TRAIN_ROWS, _DESKTOP_DEV_ROWS = 1200, 24


def run_info(info: dict[str, Any]) -> dict[str, Any]:
    """run.json. Format 1 kept keys among a task's options, and hashed code in a way that missed many edits."""
    info = redact(info)
    task, identity = info["task"], info["identity"]
    identity |= dict.fromkeys((*CODE, "demonstrations", "the model's files", "the adapter's files"), UNKNOWN)
    if "grammar_function" in task:
        identity["grammar"] = UNKNOWN
    functions = [
        task.get("success"),
        task.get("grammar_function"),
        *(call for call, _ in task.get("rewards", {}).values()),
    ]
    for reference in filter(None, [*functions, task.get("env")]):
        # A method, a partial or an object was named by its class, and only the hash told the two apart.
        named = r"\w+" if reference is task.get("env") else r"[a-z_]\w*"
        if reference["module"] != "functools" and re.fullmatch(named, reference["name"]):
            reference["code"] = UNKNOWN
    if "rewards" not in task and re.match(_BUILT_IN, task["name"]):
        _built_in(task, identity)
    return info | {"format": 2, "settings": PLAIN_GRPO | info["settings"]}


def _built_in(task: dict[str, Any], identity: dict[str, Any]) -> None:
    task["changed"] = next((change for name, change in _CHANGED.items() if re.match(name, task["name"])), None)
    # The run keeps its own settings, whatever the task's defaults are now.
    identity["the task's settings"] = UNKNOWN
    if identity["task"] != task["name"]:
        # The easy level stood in for a small model, and the identity is of a level that never trained.
        identity |= dict.fromkeys(("rows", "grammar", "stop", "max_context", "max_turns", "max_new_tokens"), UNKNOWN)
    if task["name"].startswith("math-python (gsm8k") and task.get("source", {}).get("task") == "math-python":
        # These were the defaults.
        task["source"]["arguments"] = {"dataset": "openai/gsm8k", "max_tokens": 1024} | task["source"]["arguments"]


def with_first_splits(task: Task) -> Task:
    """The task with its rows split as format 1 did it: by the prompt alone, and sized in rows."""
    rows, test, dev = task.given
    if isinstance(dev, list) and re.match(r"desktop \((easy|medium|hard)", task.name):
        rows, dev = rows[:_DESKTOP_TRAIN_ROWS], dev[:_DESKTOP_DEV_ROWS]
    sizes = {
        "test": min(200, len(rows) // 5) if test is None else test,
        "dev": min(64, len(rows) // 10) if dev is None else dev,
    }
    keys = [_row_key(row) for row in rows]
    repeats, homes = Counter(keys), dict.fromkeys(keys, "train")
    order = sorted(repeats, key=lambda key: hashlib.sha256(f"0:{key}".encode(errors="replace")).digest())
    for name, size in sizes.items():
        if size and not isinstance(size, list):
            room = wanted = size if isinstance(size, int) else max(1, round(size * len(rows)))
            for key in order:
                if homes[key] == "train" and room > 0 and (repeats[key] <= room or room == wanted):
                    homes[key] = name
                    room -= repeats[key]
    task = copy.copy(task)
    for name in ("train", "dev", "test"):
        cut = [row for row, key in zip(rows, keys, strict=True) if homes[key] == name]
        setattr(task, name, sizes[name] if isinstance(sizes.get(name), list) else cut)
    return task


def _row_key(row: Row) -> str:
    if "prompt" not in row:
        return _written(row)
    prompt = row["prompt"]
    contents = [message.get("content") for message in prompt] if isinstance(prompt, list) else [prompt]
    text = " ".join(content if isinstance(content, str) else _written(content) for content in contents)
    if is_image(row.get("image")):
        text += " " + _written(row["image"])
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def _written(value: Any) -> str:
    def other(item: Any) -> str:
        return hashlib.sha256(item.tobytes()).hexdigest() if hasattr(item, "tobytes") else repr(item)

    try:
        return json.dumps(value, sort_keys=True, default=other)
    except TypeError:  # Keys that JSON cannot hold or sort.
        return repr(value)
