"""Be the model yourself: in a widget in a notebook, and line by line at a terminal."""

import random
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from kit.core.actions import content_text
from kit.core.episodes import Observation, Row, Turn, as_messages, expert_reply
from kit.core.errors import KitError, in_notebook
from kit.core.images import image_key, images_in, open_image
from kit.envs.calls import tool_call
from kit.envs.games import Game
from kit.envs.rollouts import open_game
from kit.envs.task import GrammarSpec, Task
from kit.report.text import format_hint

PLACEHOLDERS: dict[str, Any] = {"integer": 0, "number": 0.0, "boolean": False, "array": [], "object": {}}


def play(task: Task, seed: int | None = None) -> None:
    """Play an episode as the model would: see what it sees, and earn what it earns. `seed` picks the row."""
    if not isinstance(task, Task):
        raise KitError(f"play takes a task, such as kit.tasks.ad_review(), not {task!r:.60}.")
    next_row = partial(draw_row, task, random.Random(seed))
    if in_notebook():
        from kit.app.notebook.player import Player

        Player(task, next_row).show()
        return
    with open_game(task, next_row()) as game, tempfile.TemporaryDirectory() as pictures:
        try:
            _converse(task, game, Path(pictures))
        except EOFError:
            print("\nLeft before the end.")


def draw_row(task: Task, rng: random.Random) -> Row:
    """A dev row: whole like a test row, and no secret."""
    return rng.choice(task.dev or task.train)


def _converse(task: Task, game: Game, pictures: Path) -> None:
    print(
        "Type each reply. A backslash at the end of a line goes on to the next."
        + " A lone ? plays the expert's." * hasattr(game.env, "expert")
    )
    for tool in game.tools or ():
        print(_hint(tool["function"]))
    seen: set[str] = set()
    hinted = None
    while game.observation is not None:
        if (grammar := task.grammar_for(game.env)) and grammar != hinted:
            print(format_hint(hinted := grammar))
        _show(game.observation, seen, pictures)
        reply = _typed(grammar)
        if reply.strip() == "?" and (expert := expert_reply(game.env)) is not None:
            print(reply := expert)
        game.play(turn := Turn(game.observation, reply))
        print(f"reward {turn.reward:+.2f}", *(f"{name} {value:+.2f}" for name, value in turn.parts.items()), sep=" | ")
    if game.episode.lost:
        print(f"\nNot scored: {game.episode.lost}.")
        return
    outcome = {True: "Success", False: "Failure", None: "The end"}[game.episode.success]
    print(f"\n{outcome}, with a total reward of {game.episode.reward:+.2f}.")


def _hint(function: dict[str, Any]) -> str:
    """What a tool does, and a call with its required arguments, each of its own type."""
    schema = function.get("parameters", {})
    kinds = {name: str(own.get("type")) for name, own in schema.get("properties", {}).items()}
    required = {name: PLACEHOLDERS.get(kinds[name], "...") for name in kinds if name in schema.get("required", ())}
    call = tool_call(function["name"], **required).replace("\n", "")
    optional = ", ".join(name for name in kinds if name not in required)
    return f"{function.get('description', '')} {call}" + f" Optional: {optional}." * bool(optional)


def _typed(grammar: GrammarSpec | None) -> str:
    reply, listed = input("> "), grammar if isinstance(grammar, list) else []
    while reply.endswith("\\") or (reply not in listed and any(own.startswith(f"{reply}\n") for own in listed)):
        reply = reply.removesuffix("\\") + "\n" + input("  ")
    return reply


def _show(observation: Observation, seen: set[str], pictures: Path) -> None:
    for message in as_messages(observation):
        text = content_text(message["content"])
        if message["role"] != "system" or text not in seen:
            print(f"\n[{message['role']}]\n{text}")
        seen.add(text)
    for picture in map(open_image, images_in(observation)):
        picture.save(file := pictures / f"{image_key(picture)}.png")
        print(f"[a picture: open {file}]")
