"""A task: rows in three splits, and how a reply to them is scored."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set
from functools import partial
from types import SimpleNamespace
from typing import Any

from kit.core.episodes import Env, Observation, Row, Step, with_tools
from kit.core.errors import EnvUnavailable, KitError, say
from kit.core.images import images_in, with_images, without_images
from kit.core.options import Whole, check_options
from kit.data import STAGE, as_prompt, split_rows
from kit.data.splits import without_leaks
from kit.envs.demonstrations import load_demonstrations
from kit.envs.grading import Grader, single_sample, stand_in_ids
from kit.envs.schemas import holds_functions, schemas_in
from kit.envs.tools import Toolbox, ToolEnv, refuse_arguments
from kit.rewards.arguments import Sample
from kit.rewards.form import in_grammar
from kit.rewards.gold import Gold
from kit.rewards.scoring import Calling, Scorer, group_numbers

# A JSON schema, a regular expression, or every reply that may be written.
GrammarSpec = Mapping[str, Any] | str | Sequence[str]
# A policy that needs no model: given the environment and the row, it returns a reply.
FixedPolicy = Callable[[Any, Row], str]

SPLITS = ("train", "dev", "test")
MAX_NEW_TOKENS, MAX_TURNS = 256, 16
# For one call of a reward, or one reset or step. Only a hang should reach it.
CALL_SECONDS = 600.0
COMMON_ANSWERS_TRIED = 5
# An observation, with the chat template around it.
OBSERVATION_TOKENS = 48


class Task:
    """What to learn: `rows`, and `rewards` for the replies, or an `env` (a class or a factory) to play in, or both.

    rewards: a function, a list of functions or (function, weight) pairs, or a dict of those by name.
    tools, environment_factory: as in TRL. Functions for the model to call, and a class whose methods are more of them.
    success: the true outcome, written like a reward. Left out, it comes from the environment, a built-in matcher,
        or a sole reward that is always 0 or 1; or else it is unknown, and results are given by reward.
    demonstrations: prompts with right replies, or whole chats, from any source of `load_rows`, for SFT.
    split_by: a column. Rows that share its value stay in one split.
    timeout: seconds for one call of a tool (60), or of a reward or an environment (600).
    test, dev: held-out rows, or how many, or what share. Dev picks the best adapter; test is scored before and after.
    grammar: a JSON schema, a regular expression or a list of replies, to which sampling is held.
        Or a function of the environment that returns one, asked before each turn.
    stop: strings at which a reply pauses, as for a tool call. The observation is spliced into that reply, which goes
        on. `max_new_tokens` bounds the whole reply, and each piece of it is a turn.
    concurrency: how many episodes may be open, and how many rewards called, at once, each in its own thread.
        Left out, all are open, in one thread. A function gives the number anew each turn.
    max_context: an episode ends when its next reply might pass this many tokens, as it does at the model's limit.
    remote: the options of `kit.connect` with which this task is played on a third-party environment server.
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
        tools: Iterable[Callable[..., Any]] | None = None,
        environment_factory: Callable[[], Any] | Mapping[str, Callable[[], Any]] | None = None,
        demonstrations: Any = None,
        success: Callable[..., Any] | None = None,
        test: Iterable[Row] | int | float | None = None,
        dev: Iterable[Row] | int | float | None = None,
        split_by: str | None = None,
        name: str = "task",
        grammar: GrammarSpec | Callable[[Any], GrammarSpec | None] | None = None,
        stop: str | Sequence[str] = (),
        concurrency: int | Callable[[], int] | None = None,
        timeout: float | None = None,
        max_context: int | None = None,
        remote: Mapping[str, Any] | None = None,
        images: int | None = None,
        model: str | None = None,
        max_turns: int | None = None,
        max_new_tokens: int | None = None,
        prompt_tokens: int | None = None,
        episode_tokens: int | None = None,
        baselines: Mapping[str, FixedPolicy] | None = None,
        shuffle: bool | str | None = None,
        settings: Mapping[str, Any] | None = None,
        small: Callable[[], "Task"] | None = None,
        harder: str | None = None,
    ) -> None:
        sizes = {"max_turns": max_turns, "max_new_tokens": max_new_tokens}
        sizes |= {"prompt_tokens": prompt_tokens, "episode_tokens": episode_tokens}
        sizes |= {
            "concurrency": None if callable(concurrency) else concurrency,
            "images": images,
            "max_context": max_context,
        }
        types = dict.fromkeys(sizes, int) | {"images": Whole, "timeout": float}
        check_options(sizes | {"timeout": timeout}, types, "A task")
        if baselines is not None and not (isinstance(baselines, Mapping) and all(map(callable, baselines.values()))):
            raise KitError('baselines are functions by name, such as {"always yes": lambda env, row: "yes"}.')
        self.name, self.timeout, self.split_by = name, timeout, split_by
        listed = _listed(rows)
        has_tools = tools or environment_factory or any(map(holds_functions, listed))
        _check_env(env, bool(has_tools))
        self.toolbox = Toolbox(tools, environment_factory, timeout) if has_tools else None
        self.one_turn = env is None and self.toolbox is None
        self.make_env: Callable[[], Env] = partial(ToolEnv, self.toolbox) if self.toolbox else env or PromptEnv
        self.scorer = _scorer(rewards, self.toolbox)
        if self.scorer is None and env is None:
            raise KitError("A task needs rewards=[...], or env=MyEnv, which scores its own steps.")
        self.outcome = None if success is None else Scorer(success)
        # The rows before they are split.
        self.given = self._checked(listed), self._held_out(test), self._held_out(dev)
        self.train, self.dev, self.test = _splits(*self.given, split_by)
        if schema_of_class := getattr(grammar, "model_json_schema", None):
            grammar = schema_of_class()
        self.grammar = grammar if callable(grammar) else checked_grammar(grammar)
        self.stop = (stop,) if isinstance(stop, str) else tuple(stop)
        if not all(isinstance(text, str) and text for text in self.stop):
            raise KitError(f'stop is {stop!r:.60}. Give strings that are not empty, such as ["</tool_call>"].')
        self.concurrency, self.max_context, self.model, self.remote = concurrency, max_context, model, remote
        prompted = env is None and all(row.get("prompt") for row in self.train)
        self.images = len(images_in(with_images(self.train[0]))) if images is None and prompted else images or 0
        self.max_turns = max_turns or (1 if self.one_turn else MAX_TURNS)
        self.max_new_tokens, self.max_new_tokens_given = max_new_tokens or MAX_NEW_TOKENS, bool(max_new_tokens)
        # TRL's `max_completion_length`, which with tools bounds all that follows the prompt. A run's config sets it.
        self.completion_tokens: int | None = None
        opening = _long_prompt(self.train) if prompted else 0
        self.prompt_tokens = prompt_tokens or opening + (0 if self.one_turn else 512)
        self.episode_tokens = episode_tokens or max(self.max_new_tokens, min(4096, self._longest_conversation()))
        # For rewards that take TRL's `trainer_state`. Training puts the real one here.
        self.trainer_state: Any = SimpleNamespace(global_step=0, max_steps=1)
        judges = [call for scorer in (self.outcome, self.scorer) if scorer for call in scorer.functions.values()]
        self.gold = Gold(self.train, judges, self.grade, self.allows)
        self.baselines = always(self._constant_replies()) if baselines is None else dict(baselines)
        self.shuffle = STAGE not in self.train[0] if shuffle is None else shuffle
        if isinstance(shuffle, str) and not all(shuffle in row for row in self.train):
            raise KitError(f'shuffle="{shuffle}" names no column of the rows. They have {", ".join(self.train[0])}.')
        self.settings = dict(settings or {})
        self.small = small
        self.harder = harder
        # Where the task was built, so that a run folder can build it again.
        self.source: dict[str, Any] | None = None
        # Whether its episodes are played on another machine, where even a replay has a cost or an effect.
        self.is_remote = False
        self.failure_said = False
        self.demonstrations = [] if demonstrations is None else load_demonstrations(demonstrations, self)

    def __repr__(self) -> str:
        return f"Task({self.name}: {len(self.train)} training, {len(self.dev)} dev and {len(self.test)} test rows)"

    def env(self) -> Env:
        """A new environment, for one episode."""
        return PromptEnv(self) if self.one_turn else self.make_env()

    def open_at_once(self) -> int | None:
        return max(1, self.concurrency()) if callable(self.concurrency) else self.concurrency

    def longest_context(self, model_limit: int) -> int:
        return min(model_limit, self.max_context or model_limit)

    def grammar_for(self, env: Env) -> GrammarSpec | None:
        """What the next reply in this episode is held to."""
        return checked_grammar(self.grammar(env)) if callable(self.grammar) else self.grammar

    @property
    def needs_prompt(self) -> bool:
        """Whether a row's prompt is all that the model is first shown, as no environment adds to it."""
        return self.one_turn or bool(self.toolbox and not self.toolbox.factories)

    @property
    def call_seconds(self) -> float | None:
        # A remote environment has time limits of its own, and its episodes queue.
        return self.timeout or (None if self.is_remote else CALL_SECONDS)

    def knows_success(self, outcomes: Iterable[bool | None]) -> bool:
        """Whether success is known, given that of the scored episodes. If so, a None among them is a failure."""
        told = [outcome is not None for outcome in outcomes]
        # A reward that is once neither 0 nor 1 says nothing of success. An environment may mention only its wins.
        return all(told) if self._infers_success else any(told)

    def grade(self, rows: list[Row], replies: list[str], ids: list[list[int]] | None = None) -> list[Step | None]:
        """Score a batch of one-turn replies. None stands for one that could not be scored, and a crash is an error."""
        ids = ids or list(map(stand_in_ids, replies))
        samples = list(map(single_sample, rows, replies, ids, group_numbers(rows), replies))
        return [step if isinstance(step, Step) else None for step in self.grade_samples(samples, strict=True)]

    def grade_samples(self, samples: list[Sample], strict: bool) -> list[Step | EnvUnavailable]:
        calling = Calling({"trainer_state": self.trainer_state}, self.call_seconds, self.open_at_once(), strict)
        return self._grader(samples, calling)

    def check_columns(self) -> None:
        """Refuse a reward that needs a column which the rows lack. None is called."""
        columns = dict.fromkeys(column for row in self.train + self.dev + self.test for column in row)
        for scorer in filter(None, (self.scorer, self.outcome)):
            scorer.check(Sample(columns, "", env=None if self.one_turn else self), {"trainer_state": None})

    def allows(self, row: Row, reply: str) -> bool:
        """Whether the grammar lets the model write this reply to a one-turn row."""
        env = PromptEnv(self)
        env.reset(row)
        return in_grammar(self.grammar_for(env), reply)

    def gold_reply(self, row: Row) -> str | None:
        """A right reply to a one-turn row, where its answer is known."""
        return self.gold.reply(row) if self.one_turn else None

    @property
    def _grader(self) -> Grader:
        return Grader(self.scorer, self.outcome, beside_env=not (self.one_turn or self.toolbox))

    @property
    def _infers_success(self) -> bool:
        return self._grader.sole_reward is not None

    def _longest_conversation(self) -> int:
        return self.max_turns * self.max_new_tokens + (self.max_turns - 1) * OBSERVATION_TOKENS

    def _constant_replies(self) -> list[str]:
        if self.one_turn or self.toolbox:
            return commonest(filter(None, map(self.gold.written, self.train[:2000])))
        return list(self.grammar[:16]) if isinstance(self.grammar, list) else []

    def _held_out(self, split: Iterable[Row] | int | float | None) -> list[Row] | int | float | None:
        return split if split is None or isinstance(split, int | float) else self._checked(_listed(split))

    def _checked(self, rows: list[Row]) -> list[Row]:
        checked = []
        for number, row in enumerate(rows, 1):
            if not isinstance(row, Mapping):
                raise KitError(f"Row {number} is a {type(row).__name__}. Each row must be a dict of columns.")
            prompt = row.get("prompt")
            if self.needs_prompt and not (prompt and isinstance(prompt, str | list)):
                raise KitError(
                    f'Row {number} has no "prompt" of text or chat messages; its columns are {list(row)}. '
                    "Name the column with kit.load_rows(rows, prompt=...)."
                )
            if (self.one_turn or self.toolbox) and prompt and isinstance(prompt, list):
                try:
                    row = {**row, "prompt": as_prompt(prompt)}
                except ValueError as error:
                    raise KitError(f"Row {number} has no usable prompt: {error}.") from None
            checked.append(self.toolbox.storable(row) if self.toolbox else row)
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
    """A one-turn row's prompt, with its pictures and its tools."""
    return with_tools(with_images(row), schemas_in(row))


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
    lengths = sorted(len(f"{without_images(row['prompt'])}{schemas_in(row) or ''}") for row in rows)
    return round(lengths[int(0.98 * (len(lengths) - 1))] / 3.5) + 32


def _listed(rows: Any) -> list[Row]:
    if isinstance(rows, str | Mapping) or hasattr(rows, "iloc") or not isinstance(rows, Iterable):
        raise KitError(f"A task takes rows, not a {type(rows).__name__}. Read it with kit.load_rows(...) first.")
    return list(rows)


def _check_env(env: Any, has_tools: bool) -> None:
    if env is None:
        return
    if has_tools:
        raise KitError("env= reads the replies itself, so it takes no tools. Drop it, or give its class `chat_tools`.")
    if not callable(env):
        raise KitError(f"Each episode needs its own environment: pass env={type(env).__name__}, not an instance.")
    refuse_arguments(env, "env")


def _scorer(rewards: Any, toolbox: Toolbox | None) -> Scorer | None:
    """The rewards, and after them the `get_reward` of each environment class."""
    own = toolbox.own_rewards() if toolbox else {}
    if own and not rewards:
        return Scorer(own)
    scorer = None if rewards is None else Scorer(rewards)
    for name, reward in own.items():
        # A task that is rebuilt from its run folder has these among its rewards.
        if scorer and name not in scorer.functions:
            scorer.add(name, reward)
    return scorer


def _splits(rows: list[Row], test: Any, dev: Any, by: str | None) -> tuple[list[Row], list[Row], list[Row]]:
    """Each of `test` and `dev` is rows, a size, or None for the default size."""
    test_size, dev_size = (0 if isinstance(split, list) else split for split in (test, dev))
    if rows and (given := [row for split in (test, dev) if isinstance(split, list) for row in split]):
        rows = without_leaks(rows, given, by)
    cut_dev: list[Row] = []
    cut_test: list[Row] = []
    if rows and (test_size != 0 or dev_size != 0):
        # The seed is fixed, so that runs with different seeds are scored on the same rows.
        count = len(rows)
        rows, cut_dev, cut_test = split_rows(rows, test=test_size, dev=dev_size, seed=0, by=by, repeats=False)
        if left_out := count - len(rows) - len(cut_dev) - len(cut_test):
            say(f"Left out {left_out} of the {count} rows: they repeat held-out problems.")
    if not rows:
        raise KitError("The task has no training rows. Give it more rows, or hold fewer out with test= and dev=.")
    return rows, dev if isinstance(dev, list) else cut_dev, test if isinstance(test, list) else cut_test
