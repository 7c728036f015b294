"""A task: rows in three splits, and how a reply to them is scored."""

import inspect
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set
from functools import partial
from types import SimpleNamespace
from typing import Any

from kit.core.episodes import Env, Observation, Row, Step
from kit.core.errors import EnvUnavailable, KitError
from kit.core.images import images_in, is_image, with_image, without_images
from kit.core.options import Whole, check_options
from kit.data import STAGE, split_rows
from kit.rewards.gold import gold_reply
from kit.rewards.scoring import Scorer

# A JSON schema, a regular expression, or every reply that may be written.
GrammarSpec = Mapping[str, Any] | str | Sequence[str]
# A policy that needs no model: given the environment and the row, it returns a reply.
FixedPolicy = Callable[[Any, Row], str]

SPLITS = ("train", "dev", "test")
MOST_TEST_ROWS = 200
MOST_DEV_ROWS = 64
COMMON_ANSWERS_TRIED = 5
# An observation, with the chat template around it.
OBSERVATION_TOKENS = 48


class Task:
    """What to learn: `rows` with either `rewards` (one turn) or `env` (a class or a factory; many turns).

    rewards: a function, a list of functions or (function, weight) pairs, or a dict of those by name.
    success: the true outcome, written like a reward. Without it, a reply succeeds when the first reward reaches 1.
    test, dev: held-out rows, or how many, or what share. Dev picks the best adapter; test is scored before and after.
    grammar: a JSON schema, a regular expression or a list of replies, to which sampling is held.
        Or a function of the environment that returns one, asked before each turn.
    stop: strings at which a reply pauses, as for a tool call. The observation is spliced into that reply, which goes
        on. `max_new_tokens` bounds the whole reply, and each piece of it is a turn.
    concurrency: how many episodes may be open at once, each in its own thread. Left out, all are, in one thread.
        A function gives the number anew each turn.
    max_context: an episode ends when its next reply might pass this many tokens, as it does at the model's limit.
    remote: the options of `kit.connect` with which this task is played on a server of another make.
    images: how many pictures a context holds. Left out, 1 where the rows have pictures.
    model: the model to use on a GPU when none is named, if it fits.
    prompt_tokens, episode_tokens: for planning memory, the length of the opening that a group shares, and of what
        each episode adds to it. Left out, they are estimated from the rows, `max_turns` and `max_new_tokens`.
    baselines: fixed policies by name; the best is reported as `constant`. Left out, they are the commonest answers,
        or for an environment each reply of a list grammar.
    shuffle: False takes the rows in order, as a curriculum from `load_rows` is taken unasked.
        A column's name keeps together the rows that share its value.
    settings: this task's defaults for the keywords of `kit.train`.
    small: builds the task that stands in for this one when the model has under a billion parameters.
    harder: how to get the next level, for a model that has mastered this one.
    """

    def __init__(
        self,
        rows: Iterable[Row],
        rewards: Any = None,
        *,
        env: Callable[[], Env] | None = None,
        success: Callable[..., Any] | None = None,
        test: Iterable[Row] | int | float | None = None,
        dev: Iterable[Row] | int | float | None = None,
        name: str = "task",
        grammar: GrammarSpec | Callable[[Any], GrammarSpec | None] | None = None,
        stop: str | Sequence[str] = (),
        concurrency: int | Callable[[], int] | None = None,
        max_context: int | None = None,
        remote: Mapping[str, Any] | None = None,
        images: int | None = None,
        model: str | None = None,
        max_turns: int | None = None,
        max_new_tokens: int = 256,
        prompt_tokens: int | None = None,
        episode_tokens: int | None = None,
        baselines: Mapping[str, FixedPolicy] | None = None,
        shuffle: bool | str | None = None,
        settings: Mapping[str, Any] | None = None,
        small: Callable[[], "Task"] | None = None,
        harder: str | None = None,
    ) -> None:
        if (rewards is None) == (env is None):
            raise KitError("A task takes either rewards=[...] for one turn, or env=MyEnv, which scores its own steps.")
        if env is not None and not callable(env):
            raise KitError(f"Each episode needs its own environment: pass env={type(env).__name__}, not an instance.")
        if env is not None and success is not None:
            raise KitError("An environment gives its own outcome: drop success=, and return kit.Step(success=...).")
        sizes = {"max_turns": max_turns, "max_new_tokens": max_new_tokens}
        sizes |= {"prompt_tokens": prompt_tokens, "episode_tokens": episode_tokens}
        sizes |= {
            "concurrency": None if callable(concurrency) else concurrency,
            "images": images,
            "max_context": max_context,
        }
        check_options(sizes, dict.fromkeys(sizes, int) | {"images": Whole}, "A task")
        if baselines is not None and not (isinstance(baselines, Mapping) and all(map(callable, baselines.values()))):
            raise KitError('baselines are functions by name, such as {"always yes": lambda env, row: "yes"}.')
        try:
            inspect.signature(env or PromptEnv).bind()
        except TypeError as error:
            raise KitError(f"env is called with no arguments, but is {error}. Pass env=lambda: MyEnv(...).") from None
        self.name = name
        self.scorer = None if rewards is None else Scorer(rewards)
        self.outcome = None if success is None else Scorer(success)
        self.make_env = env or PromptEnv
        self.train, self.dev, self.test = _splits(self._checked(rows), self._held_out(test), self._held_out(dev))
        self.grammar = grammar if callable(grammar) else checked_grammar(grammar)
        self.stop = (stop,) if isinstance(stop, str) else tuple(stop)
        if not all(isinstance(text, str) and text for text in self.stop):
            raise KitError(f'stop is {stop!r:.60}. Give strings that are not empty, such as ["</tool_call>"].')
        self.concurrency, self.max_context, self.model, self.remote = concurrency, max_context, model, remote
        self.images = len(images_in(observation_of(self.train[0]))) if images is None and env is None else images or 0
        self.max_turns = max_turns or (1 if env is None else 16)
        self.max_new_tokens = max_new_tokens
        self.prompt_tokens = prompt_tokens or (_long_prompt(self.train) if env is None else 512)
        self.episode_tokens = episode_tokens or max(max_new_tokens, min(4096, self._longest_conversation()))
        self.baselines = always(self._constant_replies()) if baselines is None else dict(baselines)
        self.shuffle = STAGE not in self.train[0] if shuffle is None else shuffle
        if isinstance(shuffle, str) and not all(shuffle in row for row in self.train):
            raise KitError(f'shuffle="{shuffle}" names no column of the rows. They have {", ".join(self.train[0])}.')
        self.settings = dict(settings or {})
        self.small = small
        self.harder = harder
        # For rewards that take TRL's `trainer_state`. Training puts the real one here.
        self.trainer_state: Any = SimpleNamespace(global_step=0, max_steps=1)
        # Where the task was built, so that a run folder can build it again.
        self.source: dict[str, Any] | None = None

    def __repr__(self) -> str:
        return f"Task({self.name}: {len(self.train)} training, {len(self.dev)} dev and {len(self.test)} test rows)"

    def env(self) -> Env:
        """A new environment, for one episode."""
        return self.make_env() if self.scorer is None else PromptEnv(self)

    def open_at_once(self) -> int | None:
        return max(1, self.concurrency()) if callable(self.concurrency) else self.concurrency

    def longest_context(self, model_limit: int) -> int:
        return min(model_limit, self.max_context or model_limit)

    def grammar_for(self, env: Env) -> GrammarSpec | None:
        """What the next reply in this episode is held to."""
        return checked_grammar(self.grammar(env)) if callable(self.grammar) else self.grammar

    def grade(self, rows: list[Row], replies: list[str], ids: list[list[int]] | None = None) -> list[Step | None]:
        """Score a batch of one-turn replies. None stands for one that could not be scored."""
        assert self.scorer is not None
        # A reply that no model wrote has no ids, and a reward may count them: four characters stand for one.
        ids = ids or [[0] * (len(reply) // 4 + 1) for reply in replies]
        call: dict[str, Any] = {"completion_ids": ids, "trainer_state": self.trainer_state}
        scores = self.scorer(rows, replies, **call)
        judge, outcomes = (self.outcome, self.outcome(rows, replies, **call)) if self.outcome else (self.scorer, scores)
        steps: list[Step | None] = []
        for values, outcome in zip(scores, outcomes, strict=True):
            if values is None or outcome is None:
                steps.append(None)
                continue
            parts = {name: value * self.scorer.weights[name] for name, value in values.items()}
            steps.append(Step(None, sum(parts.values()), True, outcome.get(judge.names[0], 0.0) >= 1, parts))
        return steps

    def gold_reply(self, row: Row) -> str | None:
        """A right reply to a one-turn row, where its answer is known."""
        if self.scorer is None or row.get("answer") is None:
            return None
        answer = row["answer"]
        written = gold_reply(self.scorer.functions[self.scorer.names[0]], row)
        return written or (answer if isinstance(answer, str) else json.dumps(answer, default=str))

    def _longest_conversation(self) -> int:
        return self.max_turns * self.max_new_tokens + (self.max_turns - 1) * OBSERVATION_TOKENS

    def _constant_replies(self) -> list[str]:
        if self.scorer is None:
            return list(self.grammar[:16]) if isinstance(self.grammar, list) else []
        return commonest(filter(None, map(self.gold_reply, self.train[:2000])))

    def _held_out(self, split: Iterable[Row] | int | float | None) -> list[Row] | int | float | None:
        return split if split is None or isinstance(split, int | float) else self._checked(split)

    def _checked(self, rows: Iterable[Row]) -> list[Row]:
        if isinstance(rows, str | Mapping) or hasattr(rows, "iloc") or not isinstance(rows, Iterable):
            raise KitError(f"A task takes rows, not a {type(rows).__name__}. Read it with kit.load_rows(...) first.")
        checked = list(rows)
        for number, row in enumerate(checked, 1):
            if not isinstance(row, Mapping):
                raise KitError(f"Row {number} is a {type(row).__name__}. Each row must be a dict of columns.")
            if self.scorer is not None and not (row.get("prompt") and isinstance(row["prompt"], str | list)):
                raise KitError(
                    f'Row {number} has no "prompt" of text or chat messages; its columns are {list(row)}. '
                    "Name the column with kit.load_rows(rows, prompt=...)."
                )
        return checked


class PromptEnv:
    """A prompt as an environment of one turn. Without a task it leaves the scoring to whoever holds the batch."""

    def __init__(self, task: Task | None = None) -> None:
        self.task = task

    def reset(self, row: Row) -> Observation:
        self.row = row
        return observation_of(row)

    def step(self, reply: str) -> Step:
        step = self.task.grade([self.row], [reply])[0] if self.task else Step(done=True)
        if step is None:
            raise EnvUnavailable("no reward function gave a value")
        return step

    def expert(self) -> str | None:
        return self.task.gold_reply(self.row) if self.task else None


def observation_of(row: Row) -> Observation:
    """The prompt, with the picture of the column "image" where that holds one."""
    return with_image(row["prompt"], row["image"]) if is_image(row.get("image")) else row["prompt"]


def commonest(replies: Iterable[str]) -> list[str]:
    return [reply for reply, _ in Counter(replies).most_common(COMMON_ANSWERS_TRIED)]


def always(replies: Iterable[str]) -> dict[str, FixedPolicy]:
    """A fixed policy for each reply."""
    return {f"always {reply[:40]!r}": partial(_say, reply) for reply in replies}


def _say(reply: str, env: Any, row: Row) -> str:
    return reply


def checked_grammar(grammar: Any) -> GrammarSpec | None:
    if grammar is None or isinstance(grammar, str | Mapping):
        return grammar
    if isinstance(grammar, re.Pattern):
        return grammar.pattern
    if not isinstance(grammar, Collection) or not all(isinstance(reply, str) for reply in grammar):
        raise KitError(
            f"The grammar is {grammar!r:.60}. Give a list of strings, a regular expression or a JSON schema."
        )
    return sorted(grammar) if isinstance(grammar, Set) else list(grammar)


def _long_prompt(rows: list[Row]) -> int:
    # Planning runs before any download, so there is no tokenizer: 3.5 characters a token, and the chat template.
    # A rare giant should not decide the model; if it runs out of memory, that step is repeated in smaller pieces.
    lengths = sorted(len(str(without_images(row["prompt"]))) for row in rows)
    return round(lengths[int(0.98 * (len(lengths) - 1))] / 3.5) + 32


def _splits(
    rows: list[Row], test: list[Row] | int | float | None, dev: list[Row] | int | float | None
) -> tuple[list[Row], list[Row], list[Row]]:
    if test is None:
        test = min(MOST_TEST_ROWS, len(rows) // 5)
    if dev is None:
        dev = min(MOST_DEV_ROWS, len(rows) // 10)
    test_size, dev_size = (0 if isinstance(split, list) else split for split in (test, dev))
    cut_dev: list[Row] = []
    cut_test: list[Row] = []
    if test_size or dev_size:
        # The seed is fixed, so that runs with different seeds are scored on the same rows.
        rows, cut_dev, cut_test = split_rows(rows, test=test_size, dev=dev_size, seed=0)
    if not rows:
        raise KitError("The task has no training rows. Give it more rows, or hold fewer out with test= and dev=.")
    return rows, dev if isinstance(dev, list) else cut_dev, test if isinstance(test, list) else cut_test
