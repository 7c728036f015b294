"""Playing episodes: all of them a turn at a time, so that each turn is one batch for the sampler."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from math import isfinite
from numbers import Real
from typing import TYPE_CHECKING, Any

from kit.episodes import Env, Episode, Observation, Row, Step, Turn
from kit.errors import EnvUnavailable, KitError
from kit.task import Task

if TYPE_CHECKING:
    from kit.policy import Policy
    from kit.sampling.drafts import Decoding


class Game:
    """An episode in progress. `observation` is what awaits a reply, or None once it is over."""

    def __init__(self, env: Env, row: Row, max_turns: int, seed: str = "") -> None:
        self.env, self.max_turns, self.seed = env, max_turns, seed
        self.episode = Episode(row)
        self.observation: Observation | None = None
        with self._calling("reset"):
            self.observation = self._checked(env.reset(dict(row)), "reset")

    def play(self, turn: Turn) -> None:
        self.episode.turns.append(turn)
        self.observation = None
        with self._calling("step"):
            self.settle(self.env.step(turn.text))

    def settle(self, step: Step) -> None:
        name = type(self.env).__name__
        if not isinstance(step, Step):
            raise KitError(f"{name}.step returned a {type(step).__name__}. Return kit.Step(observation, reward, done).")
        if not isinstance(step.reward, Real) or not isfinite(step.reward):
            raise KitError(f"{name}.step gave a reward of {step.reward!r}. Give a finite number.")
        turn = self.episode.turns[-1]
        turn.reward, turn.parts = float(step.reward), {part: float(value) for part, value in step.parts.items()}
        self.episode.success = None if step.success is None else bool(step.success)
        if not step.done and len(self.episode.turns) < self.max_turns:
            self.observation = self._checked(step.observation, "step")

    def _checked(self, observation: Any, method: str) -> Observation:
        chat = isinstance(observation, list) and observation and all(isinstance(m, dict) for m in observation)
        if not (isinstance(observation, str) or chat):
            raise KitError(
                f"{type(self.env).__name__}.{method} gave {observation!r:.80} as an observation. "
                "Give a string, or a list of chat messages."
            )
        return observation

    @contextmanager
    def _calling(self, method: str) -> Iterator[None]:
        try:
            yield
        except EnvUnavailable as outage:
            self.episode.lost = str(outage) or "the environment was unavailable"
        except KitError:
            raise
        except Exception as error:
            raise KitError(
                f"{type(self.env).__name__}.{method} raised {error!r}. A crash is not scored as the model's failure: "
                "mend it, or raise kit.EnvUnavailable for a passing outage."
            ) from error


def roll_out(policy: "Policy", task: Task, rows: list[Row], decoding: "Decoding", seed: str) -> list[Episode]:
    """One episode for each row, played by the model."""
    with ExitStack() as stack:
        games = [
            Game(_opened(task.make_env(), stack), row, task.max_turns, f"{seed} {index}")
            for index, row in enumerate(rows)
        ]
        while waiting := _contexts(policy, games, decoding.max_new_tokens):
            seeds = [f"{game.seed} {len(game.episode.turns)}" for game in waiting]
            for game, draft in zip(waiting, policy.sample(list(waiting.values()), seeds, decoding), strict=True):
                assert game.observation is not None
                text, cut_off = policy.chat.text(draft.tokens), draft.tokens[-1] not in decoding.end_ids
                game.play(
                    Turn(game.observation, text, draft.context, draft.tokens, draft.logprobs, draft.masks, cut_off)
                )
    if task.scorer is not None:
        _grade(task, [game for game in games if game.episode.turns])
    return [game.episode for game in games]


def play_fixed(task: Task, row: Row, reply: Callable[[Any, Row], str]) -> Episode:
    """One episode, played by a function of the environment and the row."""
    with ExitStack() as stack:
        game = Game(_opened(task.env(), stack), row, task.max_turns)
        while game.observation is not None:
            game.play(Turn(game.observation, reply(game.env, row)))
    return game.episode


def _opened(env: Env, stack: ExitStack) -> Env:
    if hasattr(env, "close"):
        stack.callback(env.close)
    return env


def _contexts(policy: "Policy", games: list[Game], reply_tokens: int) -> dict[Game, list[int]]:
    contexts = {}
    for game in games:
        if game.observation is None:
            continue
        turns = game.episode.turns
        context = policy.chat.context(game.observation, turns[-1] if turns else None)
        if len(context) + reply_tokens <= policy.longest_context:
            contexts[game] = context
            continue
        # Nothing is ever cut to fit. A model that talks its context full has failed; one that never spoke has not.
        game.observation = None
        if not turns:
            game.episode.lost = f"its prompt and reply would pass the model's {policy.longest_context} tokens"
    return contexts


def _grade(task: Task, games: list[Game]) -> None:
    turns = [game.episode.turns[0] for game in games]
    steps = task.grade([game.episode.row for game in games], [t.text for t in turns], [t.tokens for t in turns])
    for game, step in zip(games, steps, strict=True):
        if step is None:
            game.episode.lost = "a reward function was unavailable, or every one returned None"
        else:
            game.settle(step)
