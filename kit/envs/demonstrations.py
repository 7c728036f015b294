"""Right replies for SFT, as whole chats, without any that answers a held-out problem."""

import json
from collections.abc import Iterator
from typing import Any

from kit.core.actions import content_text
from kit.core.episodes import Message, Row, as_messages, bare
from kit.core.errors import EnvUnavailable, KitError, say
from kit.core.images import with_images
from kit.data import as_prompt, load_rows, problem_ids, read_table
from kit.data.chats import is_chat, parsed
from kit.envs.demonstrated_calls import as_played
from kit.envs.schemas import schemas_in

# Beside one of these, a column "answer" holds only the result.
REPLY_COLUMNS = ("completion", "reply", "response", "output")
TRAINING_OPENINGS = 20


def load_demonstrations(source: Any, task: Any) -> list[Row]:
    """Rows with "messages", and with "tools" where the model is shown any."""
    source = list(source) if isinstance(source, Iterator) else source
    try:
        table = read_table(source)
        reply = next((name for name in table[0] if name.lower() in REPLY_COLUMNS), None)
        rows = list(load_rows(source, answer=reply))
    except KitError as error:
        raise KitError(
            f"The demonstrations cannot be read. {error}\nOptions for reading them go to kit.load_rows, as in "
            "demonstrations=kit.load_rows(source, prompt=..., answer=...)."
        ) from error.__cause__
    chats = [_chat(number, *pair) for number, pair in enumerate(zip(rows, table, strict=True), 1)]
    leaks = _held_out(rows, chats, task)
    if any(leaks):
        say(f"{sum(leaks)} of {len(rows)} demonstrations are dev or test problems, and will not be trained on.")
    system = _shared_system(task.train)
    kept = []
    for number, (row, chat, leak) in enumerate(zip(rows, chats, leaks, strict=True), 1):
        if not leak:
            tools = schemas_in(row) or (task.toolbox and task.toolbox.schemas(row))
            chat = as_played(number, chat, tools, are_run=bool(task.toolbox))
            messages = chat if chat[0]["role"] == "system" else system + chat
            kept.append({"messages": messages} | ({"tools": tools} if tools else {}))
    return kept


def _chat(number: int, row: Row, written: Row) -> list[Message]:
    """`load_rows` gives a chat's last reply as text, so its calls and its thinking come from the row as written."""
    prompt = as_messages(with_images(row))
    chats = [as_prompt(parsed(own)) for name, own in written.items() if name != "rejected" and is_chat(parsed(own))]
    ending = next((as_messages(chat) for chat in chats if as_messages(chat)[-1]["role"] == "assistant"), None)
    if prompt[-1]["role"] == "assistant":
        # The last reply may follow another.
        return prompt + ending[-1:] if ending and ending[-2:-1] == prompt[-1:] != ending[-1:] else prompt
    if ending:
        return _continued(prompt, ending)
    if row.get("tool_calls"):
        return [*prompt, {"role": "assistant", "content": row.get("answer") or "", "tool_calls": row["tool_calls"]}]
    if (answer := row.get("answer")) not in (None, ""):
        return [*prompt, {"role": "assistant", "content": answer if isinstance(answer, str) else json.dumps(answer)}]
    if any(message["role"] == "assistant" for message in prompt):
        return prompt
    raise KitError(
        f'Demonstration {number} has no reply; its columns are {list(written)}. Give each a "completion", '
        "or end its chat with the assistant's message. Another column is named by kit.load_rows(source, answer=...)."
    )


def _continued(prompt: list[Message], chat: list[Message]) -> list[Message]:
    """The prompt as it was loaded, and all that a chat has beyond it. The chat may repeat it."""
    asked = {at: content_text(message["content"]) for at, message in enumerate(chat) if message["role"] == "user"}
    if not asked:
        return prompt + chat
    if any(message["role"] == "assistant" for message in prompt):
        new = (at for at, message in enumerate(chat) if message["role"] == "assistant" and message not in prompt)
        return prompt + chat[next(new, -1) :]
    # A template may have added to the question, and the chat may hold earlier ones.
    at = max(asked, key=lambda at: len(asked[at]) * (asked[at] in content_text(prompt[-1]["content"])))
    return (prompt[:-1] if len(prompt) > 1 and at == min(asked) else chat[:at]) + prompt[-1:] + chat[at + 1 :]


def _shared_system(rows: list[Row]) -> list[Message]:
    """The task's system message, without which a demonstration would teach the answer to another prompt."""
    first, *others = (as_messages(row.get("prompt") or "")[0] for row in rows)
    return [first] if first.get("role") == "system" and all(other == first for other in others) else []


def _held_out(rows: list[Row], chats: list[list[Message]], task: Any) -> list[bool]:
    held = task.dev + task.test
    whole = task.needs_prompt
    lists = [
        [{"prompt": _opening(task, row, whole), "answer": row.get("answer")} for row in split]
        for split in (task.train[: None if whole else TRAINING_OPENINGS], held)
    ]
    lists += map(_answered, chats)
    ids = iter(problem_ids([row for split in lists for row in split]))
    in_training, in_held, *own = ({next(ids) for _ in split} for split in lists)
    # A prompt that training shows too, as in a task of one prompt, gives nothing away.
    secret = in_held - in_training
    groups = {str(row.get(task.split_by)) for row in held} if task.split_by else set()
    return [
        bool(problems & secret)
        or (task.split_by in row and str(row[task.split_by]) in groups)
        or (not whole and any(other.items() <= row.items() and other not in task.train for other in held))
        for row, problems in zip(rows, own, strict=True)
    ]


def _answered(chat: list[Message]) -> list[Row]:
    """Each reply of a chat, with what follows it, answers all that comes before it."""
    texts = [content_text(message.get("content") or "") for message in chat]
    replies = [at for at, message in enumerate(chat) if at and message["role"] == "assistant"]
    return [{"prompt": chat[:at], "answer": " ".join(texts[at:])} for at in replies]


def _opening(task: Any, row: Row, whole: bool) -> Any:
    """What the model is first shown of a row."""
    if whole:
        return with_images(row)
    env = task.make_env()
    try:
        return bare(env.reset(dict(row)))
    except EnvUnavailable as outage:
        raise KitError(f"Demonstrations cannot be told from held-out problems just now: {outage}. Try again.") from None
    finally:
        getattr(env, "close", lambda: None)()
