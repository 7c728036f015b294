"""One episode in progress: the environment's side of a rollout."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from math import isfinite
from numbers import Real
from typing import Any

from kit.core.blame import Crash, describe, may_pass
from kit.core.episodes import (
    Episode,
    Message,
    Observation,
    Row,
    Step,
    Turn,
    appends,
    bare,
    tools_of,
    with_tools,
)
from kit.core.errors import EnvUnavailable, KitError
from kit.envs.calls import as_message
from kit.envs.grading import single_sample, stand_in_ids
from kit.envs.schemas import schema_of
from kit.envs.tools import ListResult, ToolEnv
from kit.rewards.arguments import Sample


class Game:
    """`observation` is what awaits a reply, or None once the episode is over. With no `env` it waits for `begin`."""

    def __init__(
        self,
        env: Any,
        row: Row,
        max_turns: int,
        seed: str = "",
        stop: tuple[str, ...] = (),
        grade: Callable[[list["Game"]], None] | None = None,
    ) -> None:
        self.env, self.max_turns, self.seed, self.stop, self._grade = env, max_turns, seed, stop, grade
        self.episode = Episode(row)
        self.observation: Observation | None = None
        self.tools: list[dict[str, Any]] | None = None
        # What the environment was given: the replies, with any tool calls in the neutral format.
        self.replies: list[str] = []
        # The exception that ended the episode.
        self.error: Exception | None = None
        self._open = False
        if env is not None:
            try:
                self.begin(env)
            except BaseException:
                self.close()
                raise

    def begin(self, env: Any) -> None:
        self.env, self._open = env, True
        if not hasattr(env, "step"):
            raise KitError(
                f"{self._name} has no method step(reply). Add one, or if its methods are tools as in TRL, "
                "pass it as environment_factory=, and not as env=."
            )
        with self._calling("reset"):
            observation = self._checked(env.reset(dict(self.episode.row)), "reset")
            if not self.error:
                self._show(observation, fresh=True)

    def close(self) -> None:
        was_open, self._open = self._open, False
        if was_open and hasattr(self.env, "close"):
            self.env.close()

    @property
    def reply_so_far(self) -> int:
        """How many tokens the model has written of a reply that is paused."""
        written = 0
        if isinstance(self.observation, str):
            for turn in reversed(self.episode.turns):
                if not turn.paused:
                    break
                written += len(turn.tokens)
                if not isinstance(turn.observation, str):
                    break
        return written

    def play(self, turn: Turn, reply: str | None = None) -> None:
        """`reply` is the turn's text as the environment should read it."""
        if not turn.tokens:
            turn.paused = any(text in turn.text for text in self.stop)
        self.episode.turns.append(turn)
        self.replies.append(turn.text if reply is None else reply)
        self.observation = None
        with self._calling("step"):
            step = self.env.step(self.replies[-1])
            # A step that was given up on may still come back.
            if not self.error:
                self._settle(step)
        if self._grade and self.observation is None:
            self._grade([self])

    def abandon(self, error: Exception) -> None:
        self.error, self.observation, self.episode.lost = error, None, describe(error)

    def sample(self, group: int, one_turn: bool) -> Sample:
        """What reward functions see of the finished episode."""
        row, turns = self.episode.row, self.episode.turns
        ids = [token for turn in turns for token in turn.tokens or stand_in_ids(turn.text)]
        if one_turn:
            return single_sample(row, turns[0].text, ids, group, self.replies[0])
        messages = self._conversation()
        env = self.env.instance if isinstance(self.env, ToolEnv) else self.env
        return Sample(row, messages[-1]["content"], ids, group, turns[0].observation, messages, env)

    def add(self, graded: Step | EnvUnavailable) -> None:
        """Add the reward functions' verdict to the last turn."""
        episode, turn = self.episode, self.episode.turns[-1]
        if isinstance(graded, EnvUnavailable):
            episode.lost = str(graded)
            return
        turn.reward += graded.reward
        turn.parts = {**turn.parts, **{name: turn.parts.get(name, 0) + own for name, own in graded.parts.items()}}
        turn.info, episode.failure = {**turn.info, **graded.info}, graded.failure

    def _conversation(self) -> list[Message]:
        """From the first reply to the last, as in TRL. The pieces of a paused reply are one message."""
        messages: list[Message] = []
        previous = None
        for turn, reply in zip(self.episode.turns, self.replies, strict=True):
            if previous and previous.paused and isinstance(turn.observation, str):
                messages[-1]["content"] += turn.observation + reply
            else:
                messages += bare(turn.observation) if previous else []
                messages.append(as_message(reply) if self.tools else {"role": "assistant", "content": reply})
            previous = turn
        return [
            message | {"content": content.value}
            if isinstance(content := message.get("content"), ListResult)
            else message
            for message in messages
        ]

    def _settle(self, step: Step) -> None:
        name = type(self.env).__name__
        if not isinstance(step, Step):
            raise KitError(f"{name}.step returned a {type(step).__name__}. Return kit.Step(observation, reward, done).")
        for reward in (step.reward, 0 if step.turn_reward is None else step.turn_reward):
            if not isinstance(reward, Real) or not isfinite(reward):
                raise KitError(f"{name}.step gave a reward of {reward!r}. Give a finite number.")
        turn = self.episode.turns[-1]
        turn.reward, turn.parts = float(step.reward), {part: float(value) for part, value in step.parts.items()}
        turn.turn_reward, turn.info = None if step.turn_reward is None else float(step.turn_reward), dict(step.info)
        self.episode.success = None if step.success is None else bool(step.success)
        self.episode.failure = step.failure
        if not (step.done or step.failure) and len(self.episode.turns) < self.max_turns:
            observation = self._checked(step.observation, "step")
            self._show(observation, fresh=not (isinstance(observation, str) or appends(observation)))

    def _show(self, observation: Observation, fresh: bool) -> None:
        if fresh:
            self.tools = tools_of(observation) or list(map(schema_of, getattr(self.env, "chat_tools", ()))) or None
        self.observation = with_tools(observation, self.tools) if fresh else observation

    def _checked(self, observation: Any, method: str) -> Observation:
        if isinstance(observation, Mapping) and "role" in observation:
            return [{**observation, "append": True} if method == "step" else dict(observation)]
        chat = isinstance(observation, list) and observation and all(isinstance(m, dict) for m in observation)
        if not (isinstance(observation, str) or chat):
            raise KitError(
                f"{self._name}.{method} gave {observation!r:.80} as an observation. "
                "Give a string, a chat message, or a list of them."
            )
        return observation

    @property
    def _name(self) -> str:
        return type(self.env.instance if isinstance(self.env, ToolEnv) else self.env).__name__

    @contextmanager
    def _calling(self, method: str) -> Iterator[None]:
        try:
            yield
        except KitError:
            raise
        except Exception as error:
            if not may_pass(error):
                raise Crash(
                    f"{self._name}.{method} raised {error!r}. Mend it, or raise kit.EnvUnavailable for an outage."
                ) from error
            self.abandon(error)
