"""The memory controller as a task: its prompts, rows, settings and fixed policies."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from kit.core import KitError
from kit.envs import Task, repeatable
from kit.tasks.common import HARDER, check_level, data_file, rewards_with, with_settings
from kit.tasks.reading.documents import read_documents
from kit.tasks.reading.env import Reading, Rules, write_reply
from kit.tasks.reading.levels import LEVELS
from kit.tasks.reading.texts import generate

DEFAULTS = data_file("reading/defaults.yaml")
TRAIN_TEXTS, DEV_TEXTS, TEST_TEXTS = 720, 64, 200
# Tokens for a reply's tags, and for its thought.
TAGS, THOUGHT = 32, 96


@repeatable
def memory(
    level: str | None = None,
    *,
    documents: str | Path | list[dict] | None = None,
    instructions: str | None = None,
    answer_instructions: str | None = None,
    rewards: dict[str, float] | None = None,
    exit_gate: bool = True,
    memory_size: int | None = None,
    chunk_size: int | None = None,
    chunks: int | None = None,
    test_chunks: int | None = None,
    test_texts: int | None = None,
    seed: int = 0,
) -> Task:
    """Read a long text chunk by chunk, decide what to remember and when to stop, and answer from the memory alone.

    level: "easy", "medium" or "hard". Left out, it is medium, or easy for a model under a billion parameters.
    documents: your own, as a file, a Hub id or a list, with the columns question, document, evidence and answer.
    instructions, answer_instructions: the system prompts for reading a chunk, and for answering.
    rewards: new figures for some of the rewards, by name.
    exit_gate: False reads every text to its end, whatever the model says.
    memory_size, chunk_size: in characters, the bound on the memory, and on a chunk of your own documents.
    chunks, test_chunks: the length of a generated training text, and of a held-out one, which is otherwise twice that.
    test_texts: how many to hold out for the test.
    """
    options = {name: value for name, value in locals().items() if name != "level"}
    for_small = partial(with_settings, partial(memory, "easy", **options), DEFAULTS["small_settings"])
    small = for_small if level in (None, "easy") else None
    level = level or "medium"
    _check(level, options)
    easy, own = level == "easy", LEVELS[level]
    splits: dict[str, Any]
    if documents is None:
        chunks, test_texts = chunks or own.chunks, test_texts or TEST_TEXTS
        rows = generate(TRAIN_TEXTS, level, "train", chunks, seed)
        counts = {"dev": min(DEV_TEXTS, test_texts), "test": test_texts}
        splits = {split: generate(n, level, split, test_chunks or 2 * chunks, seed) for split, n in counts.items()}
        every_row = rows + splits["dev"] + splits["test"]
    else:
        every_row = rows = read_documents(documents, chunk_size or own.chunk_size)
        splits = {"test": test_texts}
    longest_chunk = max(len(chunk) for row in every_row for chunk in row["chunks"])
    memory_size = memory_size or max(own.memory_size, longest_chunk * easy)
    prompts = DEFAULTS["easy_prompts" if easy else "prompts"]
    rules = Rules(
        instructions or prompts["read"].format(memory_size=memory_size),
        answer_instructions or prompts["answer"],
        DEFAULTS["rewards"] | (rewards or {}),
        memory_size,
        exit_gate,
        copying=easy,
    )
    # A copy must never be cut short, and a character is seldom more than a token.
    reply_tokens = TAGS + (longest_chunk if easy else THOUGHT + memory_size // 3)
    guess = Counter(row["answers"][0] for row in rows).most_common(1)[0][0]
    return Task(
        rows,
        env=partial(Reading, rules),
        **splits,
        name=f"memory ({level})",
        grammar=Reading.replies if easy else None,
        max_turns=max(len(row["chunks"]) for row in every_row) + 1,
        max_new_tokens=reply_tokens,
        # Turns share nothing but the instructions, so the plan is for one turn, however long the text.
        prompt_tokens=(len(rules.instructions) + longest_chunk) // 3 + 48,
        # Where the memory is a copy, a group has few distinct turns.
        episode_tokens=reply_tokens // 3 if easy else reply_tokens + memory_size // 3,
        baselines={
            "never write": _fixed(guess, write=False, end=False),
            "write the first chunk and stop": _fixed(guess, write=True, end=True),
            "write every chunk": _fixed(guess, write=True, end=False),
        },
        # A step of early evidence alone would teach "always end", and the next "always continue".
        shuffle="deal" if documents is None else None,
        settings=DEFAULTS["settings"],
        small=small,
        harder=None if documents else HARDER.get(level),
    )


def _check(level: str, options: dict[str, Any]) -> None:
    check_level(level, LEVELS, "The memory task")
    rewards_with(options["rewards"], DEFAULTS["rewards"], "The memory task")
    if not isinstance(options["exit_gate"], bool):
        raise KitError(f"exit_gate must be True or False, not {options['exit_gate']!r}.")
    for name in ("memory_size", "chunk_size", "chunks", "test_chunks", "test_texts"):
        least = LEVELS[level].pieces_of_evidence if name.endswith("chunks") else 1
        if options[name] is not None and not (isinstance(options[name], int) and options[name] >= least):
            raise KitError(f"{name} must be a whole number, {least} or more, not {options[name]!r}.")
    if options["documents"] is None and options["chunk_size"]:
        raise KitError(
            "chunk_size cuts your own documents. Pass documents=, or set a generated text's length by chunks=."
        )
    if options["documents"] is not None and (options["chunks"] or options["test_chunks"]):
        raise KitError("chunks and test_chunks are for generated texts. Your own documents are cut by chunk_size=.")


def _fixed(guess: str, *, write: bool, end: bool) -> Callable[[Reading, dict], str]:
    """Gates that ignore the text. The answer is a choice that the memory names, or else the commonest one."""

    def policy(env: Reading, row: dict) -> str:
        if env.answering:
            return env.write_answer(next((choice for choice in row["choices"] if choice in env.memory), guess))
        return write_reply(env.chunk if write else None, end)

    return policy
