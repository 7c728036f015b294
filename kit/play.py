"""Be the model yourself, at a terminal."""

import json
import random
from typing import Any

from kit.episodes import Observation, Turn
from kit.sampling.rollouts import Game
from kit.task import Task


def play(task: Task, seed: int | None = None) -> None:
    """One episode on a dev row: whole like a test row, and no secret."""
    env = task.env()
    try:
        game = Game(env, random.Random(seed).choice(task.dev or task.train), task.max_turns)
        print("Type each reply on one line." + (" A lone ? plays the expert's." if hasattr(env, "expert") else ""))
        if isinstance(task.grammar, list):
            print("The replies are:", *task.grammar, sep="\n  ")
        elif task.grammar:
            print("Replies follow:", task.grammar if isinstance(task.grammar, str) else json.dumps(task.grammar))
        seen: set[str] = set()
        while game.observation is not None:
            _show(game.observation, seen)
            turn = Turn(game.observation, _ask(env))
            game.play(turn)
            print(
                f"reward {turn.reward:+.2f}", *(f"{name} {value:+.2f}" for name, value in turn.parts.items()), sep=" | "
            )
        outcome = game.episode.lost or ("Success" if game.episode.success else "Failure")
        print(f"\n{outcome}, with a total reward of {game.episode.reward:+.2f}.")
    except EOFError:
        print("\nLeft before the end.")
    finally:
        getattr(env, "close", lambda: None)()


def _show(observation: Observation, seen: set[str]) -> None:
    for message in [{"role": "user", "content": observation}] if isinstance(observation, str) else observation:
        if message["role"] != "system" or message["content"] not in seen:
            print(f"\n[{message['role']}]\n{message['content']}")
        seen.add(str(message["content"]))


def _ask(env: Any) -> str:
    reply = input("> ")
    if reply.strip() == "?" and hasattr(env, "expert") and (expert := env.expert()) is not None:
        print(reply := expert)
    return reply
