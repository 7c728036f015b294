"""A task as an application of the `openenv` package, which only this file imports."""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.types import EnvironmentMetadata
from pydantic import Field

from kit.core.blame import Crash, is_outage
from kit.core.episodes import Turn
from kit.core.errors import EnvUnavailable, KitError
from kit.core.images import as_json
from kit.core.version import __version__
from kit.envs.games import Game
from kit.envs.identity import digest
from kit.envs.remote import served
from kit.envs.remote.wires import CRASH, FAULT, NO_ANSWER
from kit.envs.rollouts import new_game
from kit.envs.task import SPLITS, Task


class Reply(Action):
    reply: str = Field(description="What the model wrote")
    ask: str | None = Field(None, description=f'Take no step, and say what "{served.EXPERT}" or a baseline would reply')


class Shown(Observation):
    prompt: str | list[dict[str, Any]] | None = Field(None, description="The next user message, or a fresh context")
    grammar: Any = Field(None, description="What this turn's reply is held to, where that differs by turn")
    success: bool | None = Field(None, description="The true outcome")
    parts: dict[str, float] = Field(default_factory=dict, description="The reward, by name")
    turn_reward: float | None = None
    info: dict[str, Any] = Field(default_factory=dict)
    failure: str | None = Field(None, description="How the reply broke the task")
    advice: str | None = Field(None, description="The answer to `ask`")


class TaskEnvironment(Environment):
    """One session. Clients name a row and never send one, as a row may hold code to run."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self, tasks: dict[str, Task], turn: AbstractContextManager) -> None:
        super().__init__()
        self.tasks, self.turn = tasks, turn
        self.main = self.task = next(iter(tasks.values()))
        self.game: Game | None = None
        self.episode_id: str | None = None

    def reset(
        self,
        seed: int | None = None,
        episode_id: str | None = None,
        split: str = "train",
        index: int | None = None,
        task: str | None = None,
    ) -> Shown:
        self.close()
        with self._calling():
            if task is not None and task not in self.tasks:
                raise KitError(f"the server now has another task, {self.main.name}. Serve the run's own again.")
            self.task, self.episode_id = self.tasks[task] if task else self.main, episode_id
            rows = getattr(self.task, split) if split in SPLITS else []
            if not rows or (index is not None and index not in range(len(rows))):
                raise KitError(f"there is no row {index or 0} in the split {split!r}. Try train, dev or test.")
            row = rows[(seed or 0) % len(rows) if index is None else index]
            self.game = new_game(self.task, row)
            return self._shown(self.game)

    def step(self, action: Reply, timeout_s: float | None = None, **_: Any) -> Shown:
        with self._calling():
            if (game := self.game) is None or game.observation is None:
                raise KitError("no episode is open. Reset first, over /ws: the HTTP routes forget the episode.")
            if action.ask is not None:
                return Shown(advice=self._advice(game, action.ask))
            game.play(turn := Turn(game.observation, action.reply))
            info = json.loads(json.dumps(turn.info, default=as_json))
            told = {"reward": turn.reward, "parts": turn.parts, "turn_reward": turn.turn_reward, "info": info}
            return self._shown(game, success=game.episode.success, failure=game.episode.failure, **told)

    @property
    def state(self) -> State:
        return State(episode_id=self.episode_id, step_count=len(self.game.episode.turns) if self.game else 0)

    def get_metadata(self) -> EnvironmentMetadata:
        return EnvironmentMetadata(name=self.main.name, description=repr(self.main), version=__version__)

    def close(self) -> None:
        game, self.game = self.game, None
        if game:
            with self.turn:
                game.close()

    def _advice(self, game: Game, name: str) -> str | None:
        env: Any = game.env
        return env.expert() if name == served.EXPERT else self.task.baselines[name](env, game.episode.row)

    def _shown(self, game: Game, **told: Any) -> Shown:
        if game.episode.lost:
            mark = NO_ANSWER if game.error and not is_outage(game.error) else ""
            raise EnvUnavailable(mark + game.episode.lost)
        done = game.observation is None
        grammar = self.task.grammar_for(game.env) if callable(self.task.grammar) and not done else None
        return Shown(prompt=served.encode_pictures(game.observation), grammar=grammar, done=done, **told)

    @contextmanager
    def _calling(self) -> Iterator[None]:
        """OpenEnv sends only an exception's text, so that must tell a crash from an outage."""
        try:
            with self.turn:
                yield
        except EnvUnavailable:
            raise
        except Exception as error:
            mark = CRASH if isinstance(error, Crash) else FAULT
            raise RuntimeError(mark + (str(error) if isinstance(error, KitError) else repr(error))) from error


def build_app(task: Task, capacity: int) -> Callable[..., Any]:
    """The task, and beside it its stand-in for small models, as the client alone knows its model."""
    tasks = [task, task.small()] if task.small else [task]
    described = json.loads(json.dumps([served.describe(own) for own in tasks], default=as_json))
    by_id = {digest(about["identity"]): own for about, own in zip(described, tasks, strict=True)}
    # A task that names no concurrency expects its environments to be called one after another.
    turn = nullcontext() if task.concurrency else threading.Lock()
    app = create_fastapi_app(partial(TaskEnvironment, by_id, turn), Reply, Shown, max_concurrent_envs=capacity)
    about = {"version": served.VERSION, "capacity": capacity, "tasks": described}
    app.add_api_route(served.ROUTE, lambda: about, name="The task, for the kit's own client")

    async def same_origin_only(scope: dict[str, Any], receive: Any, send: Any) -> None:
        # A browser lets any web page open a WebSocket to loopback, and some tasks run the code in a reply.
        headers = dict(scope.get("headers", ()))
        foreign = b"origin" in headers and urlsplit(headers[b"origin"]).netloc != headers.get(b"host")
        if foreign and scope["type"] == "websocket":
            return await send({"type": "websocket.close"})
        return await app(scope, receive, send)

    return same_origin_only
