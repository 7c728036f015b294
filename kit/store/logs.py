"""The log format that `docs/logs.md` describes: reading it, and writing a run's episodes in it."""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kit.core.errors import KitError, say
from kit.core.images import is_image
from kit.store.folder import EPISODES, RunFolder, replacing

FORMAT = 1
PARTS = ("r_exit", "r_format", "r_outcome")
# A turn's fields in a run's records, and in a log.
_EXPORTED = {
    "observation": "prompt",
    "reply": "response",
    "turn_reward": "r_update",
    "paused": "paused",
    "context_ids": "prompt_ids",
    "reply_ids": "response_ids",
    "logprobs": "logprobs",
    "allowed": "allowed",
}


@dataclass(frozen=True)
class Trajectory:
    """One line of a log. `rewards` holds only those that the line gives."""

    place: str
    group: str
    rewards: dict[str, float]
    turns: list[dict[str, Any]]


def read_log(file: str | Path) -> list[Trajectory]:
    path, trajectories = Path(file).expanduser(), []
    try:
        with path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                if line.strip():
                    trajectories.append(_trajectory(line, f"{path} line {number}"))
    except OSError as error:
        raise KitError(f"Cannot read {path} ({error.strerror}). Give a JSON Lines file of trajectories.") from None
    if not trajectories:
        raise KitError(f"{path} is empty. Write one trajectory a line, or export a run's episodes to it.")
    return trajectories


def export_episodes(run_folder_path: str | Path, file: str | Path) -> Path:
    """Write the episodes that a run logged in training. Held-out ones are never exported, nor those that were lost."""
    folder, out = RunFolder(run_folder_path), Path(file).expanduser().resolve()
    info = folder.info()
    records = [record for record in folder.with_whole_paths(folder.read(EPISODES)) if not record["lost"]]
    if not records:
        raise KitError(f"{folder.path} has logged no episodes. Train for a step or more first.")
    if out.is_dir() or (out.exists() and folder.path in out.parents and not _is_export(out)):
        raise KitError(f"{out} is a folder, or one of the run's own files. Name a new file, such as log.jsonl.")
    try:
        with replacing(out) as scratch, scratch.open("w", encoding="utf-8") as log:
            log.writelines(json.dumps(line) + "\n" for line in _exported(records, info["id"][:8]))
    except OSError as error:
        raise KitError(f"Cannot write {out} ({error.strerror}). Choose another place.") from None
    if "logprobs" not in records[0]["turns"][0]:
        say(
            'This run kept two episodes a step, as text. Train with log_episodes="all" to keep every one, with its ids.'
        )
    return out


def _is_export(path: Path) -> bool:
    opening = f'{{"format": {FORMAT}, "trajectory_id"'.encode()
    with path.open("rb") as file:
        return file.read(len(opening)) == opening


def _exported(records: list[dict[str, Any]], run: str) -> Iterator[dict[str, Any]]:
    for number, record in enumerate(records):
        turns = [{ours: turn[its] for its, ours in _EXPORTED.items() if its in turn} for turn in record["turns"]]
        for turn in turns[1:]:
            if isinstance(turn["prompt"], str):
                turn["continues"] = True
        parts = {f"r_{name}": value for name, value in record["parts"].items()}
        whole = parts.keys() == set(PARTS) and math.isclose(sum(parts.values()), record["reward"], abs_tol=1e-9)
        yield {
            "format": FORMAT,
            "trajectory_id": f"{run}-{number}",
            "group": f"{run}-{record['step']}-{record.get('group', 0)}",
            **(parts if whole else {"reward": record["reward"]}),
            "turns": turns,
        }


def _trajectory(line: bytes, place: str) -> Trajectory:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = str(getattr(error, "msg", error)).removesuffix(" at")
        raise KitError(f"{place} is not JSON in UTF-8 ({reason}). Write one whole object a line.") from None
    if not isinstance(entry, dict):
        raise KitError(f'{place} is {entry!r:.40}. Each line must be an object, with "turns" and rewards.')
    if entry.get("format", FORMAT) != FORMAT:
        raise KitError(f"{place} is in format {entry['format']!r}, and this kit reads {FORMAT}. Upgrade grpo-kit.")
    if entry.keys() >= {"row", "step", "lost"}:
        raise KitError(
            f"{place} is from a run's own episodes. Write a log with `python -m kit export RUN --episodes FILE`."
        )
    turns = entry.get("turns")
    if not (isinstance(turns, list) and turns and all(isinstance(turn, dict) for turn in turns)):
        raise KitError(f'{place} has no "turns". Give a list of objects, each with a "prompt" and a "response".')
    _check_fields(entry, dict.fromkeys(("reward", *PARTS), _NUMBER), place)
    for number, turn in enumerate(turns, 1):
        _check_turn(turn, f"{place}, turn {number}")
    names = PARTS if entry.get("reward") is None else ("reward",)
    # Without a name for it, the same opening is the same question.
    group = next((entry[key] for key in ("group", "question") if entry.get(key) is not None), turns[0]["prompt"])
    return Trajectory(
        place,
        json.dumps(group, sort_keys=True),
        {name: float(entry[name]) for name in names if entry.get(name) is not None},
        turns,
    )


def _check_turn(turn: dict[str, Any], place: str) -> None:
    for name in ("prompt", "response"):
        if turn.get(name) is None:
            raise KitError(
                f'{place} has no "{name}". Rewards without text give no gradient: log what the model saw as "prompt", '
                'and what it wrote as "response".'
            )
    _check_fields(turn, _TURN_FIELDS, place)
    for name in ("logprobs", "allowed"):
        if turn.get(name) and turn.get("response_ids") and len(turn[name]) != len(turn["response_ids"]):
            raise KitError(f'{place} has "{name}" and "response_ids" of different lengths. Give one for each token.')
    for token, allowed in zip(turn.get("response_ids") or [], turn.get("allowed") or [], strict=False):
        if allowed is not None and token not in allowed:
            raise KitError(f'{place} wrote the token {token}, which its "allowed" forbids. Mend or remove the line.')


# What a field should be, and the test of that.
Kind = tuple[str, Callable[[Any], bool]]


def _check_fields(entry: dict[str, Any], kinds: dict[str, Kind], place: str) -> None:
    for name, (wanted, fits) in kinds.items():
        if entry.get(name) is not None and not fits(entry[name]):
            raise KitError(f'{place} has {entry[name]!r:.60} as its "{name}". Give {wanted}.')


def _is_number(value: Any) -> bool:
    # NaN fails the comparison too.
    return isinstance(value, int | float) and abs(value) < 1e30


def _is_text(value: Any) -> bool:
    # Half a surrogate pair is valid in JSON, and no tokenizer takes it.
    return isinstance(value, str) and value.encode(errors="ignore").decode() == value


def _is_message(value: Any) -> bool:
    if not (isinstance(value, dict) and _is_text(value.get("role"))):
        return False
    return _is_text(value.get("content")) or _each(_is_part)(value.get("content"))


def _is_part(value: Any) -> bool:
    return isinstance(value, dict) and (_is_text(value.get("text")) or is_image(value.get("image")))


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and set(map(type, value)) == {int} and min(value) >= 0


def _each(fits: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and bool(value) and all(map(fits, value))


_NUMBER: Kind = ("a finite number, or null", _is_number)
_FLAG: Kind = ("true or false", lambda value: isinstance(value, bool))
_IDS: Kind = ("a list of token ids", _is_ids)
_TURN_FIELDS: dict[str, Kind] = {
    "prompt": (
        "text, or a list of chat messages in which any picture is the path of a file that exists",
        lambda value: _is_text(value) or _each(_is_message)(value),
    ),
    "response": ("text", _is_text),
    "r_update": _NUMBER,
    "continues": _FLAG,
    "paused": _FLAG,
    "prompt_ids": _IDS,
    "response_ids": _IDS,
    # Rounding can leave a certain token a little above zero.
    "logprobs": ("a list of numbers, none above zero", _each(lambda value: _is_number(value) and value < 1e-3)),
    "allowed": ("for each token a list of ids, or null", _each(lambda value: value is None or _is_ids(value))),
}
