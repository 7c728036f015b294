"""Checks on the rows: are the splits sound, and can the model see the question and write the answer?"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from kit.core.actions import content_text
from kit.core.episodes import as_messages
from kit.core.errors import KitError
from kit.data import problem_ids, row_key
from kit.data.parts import unseen_columns
from kit.data.records import quoted
from kit.data.splits import MOST_LEAKED, MOST_TEST_ROWS
from kit.envs.rollouts import open_game
from kit.envs.schemas import listed_tools, schemas_in
from kit.envs.task import Task
from kit.training.preflight.findings import Finding, excerpt
from kit.training.preflight.rewards import names_read

if TYPE_CHECKING:
    from kit.engine.sampling.chat import Chat

FEW_ROWS = 100
# In characters. Prompts share fewer by chance, as in "What is the".
SHORTEST_WORDING = 16


def check_rows(task: Task) -> Iterator[Finding]:
    ids = iter(problem_ids(task.train + task.dev + task.test, task.split_by))
    train, dev, test = ([next(ids) for _ in rows] for rows in (task.train, task.dev, task.test))
    yield from _leaks(task, set(train), {"test": test, "dev": dev})
    # Counted as the result will count them.
    if (problems := len(set(problem_ids(task.test, task.split_by)))) < MOST_TEST_ROWS // 2:
        yield Finding(
            "warning",
            "test size",
            f"with {problems} {f'values of {task.split_by}' if task.split_by else 'problems'} in the test split, only "
            f"a very large gain can be told from luck. Hold out about {MOST_TEST_ROWS} with test=.",
        )
    total = len(train) + len(dev) + len(test)
    if len(train) < min(FEW_ROWS, total / 2):
        yield Finding(
            "stop" if len(train) < total / 10 else "warning",
            "train size",
            f"only {len(train)} of the {total} rows are left to train on, after {len(test)} for test and {len(dev)} "
            "for dev. Add rows, or leave out test= and dev=.",
        )
    yield from _tools_named(task)
    if task.demonstrations and task.needs_prompt:
        yield from _other_wording(task)
    if task.one_turn:
        yield from _unseen(task)
        yield from _contradictions(task)


def check_grammar_fits(task: Task, chat: "Chat", max_new_tokens: int) -> Iterator[Finding]:
    grammar = task.grammar
    if callable(grammar) and not task.is_remote:
        with open_game(task, task.train[0]) as game:
            grammar = None if game.episode.lost else task.grammar_for(game.env)
    # A reply ends with a token of its own.
    lengths = {reply: len(chat.encode(reply)) + 1 for reply in grammar} if isinstance(grammar, list) else {}
    if over := [reply for reply, length in lengths.items() if length > max_new_tokens]:
        yield Finding(
            "stop",
            "grammar",
            f"{len(over)} of its {len(lengths)} replies, such as {excerpt(over[0])}, can never be finished within "
            f"max_new_tokens={max_new_tokens}. Raise that to {max(lengths.values())}.",
        )


def _leaks(task: Task, trained: set[str], held_out: dict[str, list[str]]) -> Iterator[Finding]:
    if all(map(trained.isdisjoint, held_out.values())):
        # What an environment makes of a row is seen only in training.
        unit = "problem" if task.one_turn else "row"
        yield Finding("ok", "leak", f"no held-out {unit} is a training {unit}")
    for name, ids in held_out.items():
        if leaked := [row for row, problem in zip(getattr(task, name), ids, strict=True) if problem in trained]:
            yield Finding(
                "stop" if name == "test" and len(leaked) > MOST_LEAKED * len(ids) else "warning",
                "leak",
                f"{len(leaked)} of the {len(ids)} {name} rows are training rows too, or nearly, such as "
                f"{excerpt(row_key(leaked[0]))}, so a gain on them proves nothing. "
                f"Remove them, or give {name}= a number and let the kit split the rows by problem.",
            )


def _tools_named(task: Task) -> Iterator[Finding]:
    """One mistyped cell would else stop the run when its row comes up."""
    rows = [row for row in task.train + task.dev + task.test if listed_tools(row)]
    if task.toolbox:
        try:
            for row in {repr((row["tools"], row.get("environment"))): row for row in rows}.values():
                task.toolbox.schemas(row)
        except KitError as error:
            yield Finding("stop", "tools", str(error))
    elif task.one_turn and rows and not any(map(schemas_in, rows)) and "tools" not in names_read(task):
        yield Finding(
            "warning",
            "tools",
            f'the column "tools" holds {excerpt(str(rows[0]["tools"]))}, but the task has no functions, so the model '
            "is shown none. Pass them as kit.Task(..., tools=[...]).",
        )


def _other_wording(task: Task) -> Iterator[Finding]:
    """Demonstrations from a file lack the template, or the examples, that the rows were loaded with."""

    def text(chat: Any) -> str:
        return " ".join(content_text(m.get("content") or "") for m in as_messages(chat) if m["role"] != "system")

    prompts = {tuple(text(row["prompt"]).split()) for row in task.train}
    shown = [" ".join(text(row["messages"]).split()) for row in task.demonstrations]
    for side in (1, -1) if len(prompts) > 1 else ():
        words = takewhile(lambda own: len(set(own)) == 1, zip(*(prompt[::side] for prompt in prompts), strict=False))
        wording = " ".join([own[0] for own in words][::side])
        if len(wording) >= SHORTEST_WORDING and not any(wording in own for own in shown):
            yield Finding(
                "stop",
                "demonstrations",
                f"every prompt has {excerpt(wording)}, and no demonstration does, so they would teach the reply to "
                "another prompt. Load them as the rows were: demonstrations=kit.load_rows(FILE, template=...).",
            )
            return


def _contradictions(task: Task) -> Iterator[Finding]:
    answers = defaultdict(set)
    for row in task.train:
        if answer := task.gold.written(row):
            system = [message for message in as_messages(row["prompt"]) if message["role"] == "system"]
            answers[row_key(row), repr(system)].add(answer.strip().casefold())
    if len(disputed := [prompt for (prompt, _), own in answers.items() if len(own) > 1]) > len(answers) / 50:
        yield Finding(
            "warning",
            "gold",
            f"{len(disputed)} of {len(answers)} prompts, such as {excerpt(disputed[0])}, come with different answers. "
            "Add what tells them apart to the prompt, or give each one row, with a list of its right answers.",
        )


def _unseen(task: Task) -> Iterator[Finding]:
    """Rows that did not come through `load_rows` may still have part of the question in a column."""
    read = names_read(task) | {"prompt", "answer"}
    roles = unseen_columns(task.train, [name for name in task.train[0] if isinstance(name, str) and name not in read])
    if roles:
        yield Finding(
            "warning" if set(roles.values()) == {"doubtful"} else "stop",
            "unseen",
            f"the model is never shown {quoted(roles)}, and no reward reads that. Put it in the prompt with "
            f'kit.load_rows(rows, template="{{{next(iter(roles))}}} {{prompt}}"), or remove it from the rows.',
        )
