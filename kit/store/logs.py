"""The log format that `docs/logs.md` describes: reading it, and writing a run's episodes in it."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, Field, FiniteFloat, NonNegativeInt, ValidationError

from kit.core.errors import KitError, say
from kit.core.images import is_image
from kit.store.folder import EPISODES, RunFolder, exporting, starts_with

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


# Half a surrogate pair is valid in JSON, and no tokenizer takes it.
_Text = Annotated[str, AfterValidator(str.encode)]
_Ids = Annotated[list[NonNegativeInt], Field(min_length=1)]
_Reward = Annotated[FiniteFloat | bool | None, Field(description="a finite number, or null")]
# Rounding can leave a certain token a little above zero.
_Logprob = Annotated[FiniteFloat, Field(lt=1e-3)]


class _Part(BaseModel):
    text: _Text | None = None
    image: Any = None

    def model_post_init(self, _: Any) -> None:
        if self.text is None and not is_image(self.image):
            raise ValueError("neither text nor a picture")


class _Message(BaseModel):
    role: _Text
    content: _Text | list[_Part]


class _Turn(BaseModel):
    """A field's description is what an error asks for."""

    prompt: _Text | list[_Message] = Field(
        description="text, or a list of chat messages in which any picture is the path of a file that exists"
    )
    response: _Text = Field(description="text")
    r_update: _Reward = None
    continues: bool | None = Field(None, description="true or false")
    paused: bool | None = Field(None, description="true or false")
    prompt_ids: _Ids | None = Field(None, description="a list of token ids")
    response_ids: _Ids | None = Field(None, description="a list of token ids")
    logprobs: list[_Logprob] | None = Field(None, description="a list of numbers, none above zero")
    allowed: list[_Ids | None] | None = Field(None, description="for each token a list of ids, or null")


class _Rewards(BaseModel):
    reward: _Reward = None
    r_exit: _Reward = None
    r_format: _Reward = None
    r_outcome: _Reward = None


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
    is_export = starts_with(out, f'{{"format": {FORMAT}, "trajectory_id"'.encode())
    if out.is_dir() or (out.exists() and folder.path in out.parents and not is_export):
        raise KitError(f"{out} is a folder, or one of the run's own files. Name a new file, such as log.jsonl.")
    with exporting(out) as scratch, scratch.open("w", encoding="utf-8") as log:
        log.writelines(json.dumps(line) + "\n" for line in _exported(records, info["id"][:8]))
    if "logprobs" not in records[0]["turns"][0]:
        say(
            'This run kept two episodes a step, as text. Train with log_episodes="all" to keep every one, with its ids.'
        )
    return out


def _exported(records: list[dict[str, Any]], run: str) -> Iterator[dict[str, Any]]:
    for number, record in enumerate(records):
        turns = [{ours: turn[its] for its, ours in _EXPORTED.items() if its in turn} for turn in record["turns"]]
        for turn in turns if record.get("guided") else ():
            # The model did not write it, and the zeros only hold the place.
            turn.pop("logprobs", None)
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
    _check_fields(entry, _Rewards, place)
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
        if turn.get(name) in (None, []):
            raise KitError(
                f'{place} has no "{name}". Rewards without text give no gradient: log what the model saw as "prompt", '
                'and what it wrote as "response".'
            )
    _check_fields(turn, _Turn, place)
    for name in ("logprobs", "allowed"):
        if turn.get(name) and turn.get("response_ids") and len(turn[name]) != len(turn["response_ids"]):
            raise KitError(f'{place} has "{name}" and "response_ids" of different lengths. Give one for each token.')
    for token, allowed in zip(turn.get("response_ids") or [], turn.get("allowed") or [], strict=False):
        if allowed is not None and token not in allowed:
            raise KitError(f'{place} wrote the token {token}, which its "allowed" forbids. Mend or remove the line.')


def _check_fields(entry: dict[str, Any], model: type[BaseModel], place: str) -> None:
    try:
        model.model_validate(entry, strict=True)
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        wanted = model.model_fields[name].description
        raise KitError(f'{place} has {entry[name]!r:.60} as its "{name}". Give {wanted}.') from None
