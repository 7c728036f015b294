"""Playing episodes: all of them a turn at a time, so that each turn is one batch for the sampler."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from math import isfinite
from numbers import Real
from typing import Any, Protocol

from kit.core.episodes import Env, Episode, Observation, Row, Step, Turn
from kit.core.errors import EnvUnavailable, KitError
from kit.envs.task import Task

MOST_THREADS = 64


class Policy(Protocol):
    """What a rollout needs of the engine's policy."""

    chat: Any
    longest_context: int

    def sample(self, contexts: list[list[int]], seeds: list[str], decoding: Any) -> list[Any]: ...


class Game:
    """An episode in progress. `observation` is what awaits a reply, or None once it is over."""

    def __init__(self, env: Env, row: Row, max_turns: int, seed: str = "", stop: tuple[str, ...] = ()) -> None:
        self.env, self.max_turns, self.seed, self.stop = env, max_turns, seed, stop
        self.episode = Episode(row)
        self.observation: Observation | None = None
        self._open = True
        try:
            with self._calling("reset"):
                self.observation = self._checked(env.reset(dict(row)), "reset")
        except BaseException:
            self.close()
            raise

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

    def play(self, turn: Turn) -> None:
        if not turn.tokens:
            turn.paused = any(text in turn.text for text in self.stop)
        self.episode.turns.append(turn)
        self.observation = None
        with self._calling("step"):
            self.settle(self.env.step(turn.text))

    def settle(self, step: Step) -> None:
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


def roll_out(
    policy: Policy,
    task: Task,
    rows: list[Row],
    decoding: Any,
    seed: str,
    before: Callable[[Row, Env], None] | None = None,
) -> list[Episode]:
    """One episode for each row, played by the model. `before` sees each environment ahead of its reset."""
    games: dict[int, Game] = {}
    decoding = replace(decoding, stop=task.stop)

    def begin(index: int) -> Game:
        env = task.make_env()
        if before:
            before(rows[index], env)
        games[index] = Game(env, rows[index], task.max_turns, f"{seed} {index}", task.stop)
        stack.callback(games[index].close)
        return games[index]

    # The threads end first, so that nothing is closed while it is in use.
    with ExitStack() as stack, _mapping(task) as each:
        live: list[Game] = []
        while live or len(games) < len(rows):
            room = (task.open_at_once() or len(rows)) - len(live)
            live += each(begin, range(len(games), min(len(rows), len(games) + room)))
            turns = _next_turns(policy, live, decoding, task.longest_context(policy.longest_context))
            each(Game.play, turns, turns.values())
            each(Game.close, [game for game in live if game.observation is None])
            live = [game for game in live if game.observation is not None]
    ordered = [games[index] for index in range(len(rows))]
    if task.scorer is not None:
        _grade(task, [game for game in ordered if game.episode.turns])
    return [game.episode for game in ordered]


def open_game(task: Task, row: Row) -> closing[Game]:
    """An episode for a person or a fixed policy to play, as a context that closes its environment."""
    return closing(Game(task.env(), row, task.max_turns, stop=task.stop))


def play_fixed(task: Task, row: Row, reply: Callable[[Any, Row], str]) -> Episode:
    """One episode, played by a function of the environment and the row."""
    with open_game(task, row) as game:
        while game.observation is not None:
            game.play(Turn(game.observation, reply(game.env, row)))
    return game.episode


def play_all_fixed(task: Task, rows: list[Row], reply: Callable[[Any, Row], str]) -> list[Episode]:
    with _mapping(task, min(MOST_THREADS, task.open_at_once() or 1)) as each:
        return each(lambda row: play_fixed(task, row, reply), rows)


@contextmanager
def _mapping(task: Task, threads: int = MOST_THREADS) -> Iterator[Callable[..., list]]:
    with ThreadPoolExecutor(threads) as pool:
        mapper: Callable[..., Iterable] = pool.map if task.concurrency else map
        yield lambda function, *arguments: list(mapper(function, *arguments))


def _next_turns(policy: Policy, games: list[Game], decoding: Any, longest: int) -> dict[Game, Turn]:
    waiting, contexts, decodings = [], [], []
    for game in games:
        if game.observation is None:
            continue
        turns = game.episode.turns
        context = policy.chat.context(game.observation, turns[-1] if turns else None)
        room = decoding.max_new_tokens - game.reply_so_far
        if room and len(context) + room <= longest:
            grammar = decoding.grammar_of(game.env) if decoding.grammar_of else decoding.grammar
            waiting.append(game)
            contexts.append(context)
            decodings.append(replace(decoding, max_new_tokens=room, grammar=grammar))
            continue
        # Nothing is ever cut to fit. A model that talks its context full has failed; one that never spoke has not.
        game.observation = None
        if not turns:
            game.episode.lost = f"its prompt and reply would pass the {longest} tokens of a context"
    seeds = [f"{game.seed} {len(game.episode.turns)}" for game in waiting]
    result = {}
    for game, draft in zip(waiting, policy.sample(contexts, seeds, decodings) if waiting else [], strict=True):
        assert game.observation is not None
        text = policy.chat.text(draft.tokens, continued=bool(game.reply_so_far))
        cut_off = not draft.paused and draft.tokens[-1] not in decoding.end_ids
        sampled = draft.context, draft.tokens, draft.logprobs, draft.masks
        result[game] = Turn(game.observation, text, *sampled, cut_off, paused=draft.paused)
    return result


def _grade(task: Task, games: list[Game]) -> None:
    turns = [game.episode.turns[0] for game in games]
    steps = task.grade([game.episode.row for game in games], [t.text for t in turns], [t.tokens for t in turns])
    for game, step in zip(games, steps, strict=True):
        if step is None:
            game.episode.lost = "a reward function was unavailable, or every one returned None"
        else:
            game.settle(step)
