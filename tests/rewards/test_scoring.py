import asyncio
import functools
import pickle
import urllib.error

import httpx
import numpy as np
import pytest

from kit.core.errors import EnvUnavailable, KitError
from kit.rewards.scoring import Scorer

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Say no"}]
ROWS = [{"prompt": "Say yes", "answer": "yes"}, {"prompt": CHAT, "answer": "no"}, {"prompt": "Say so", "answer": "so"}]
REPLIES = ["", "no", "maybe"]


def scores(function, replies=REPLIES):
    return [part and part["it"] for part in Scorer({"it": function})(ROWS, replies, [[], [1], [1, 2]])]


def swallows_errors(completions, answer, **kwargs):
    values = []
    for completion, gold in zip(completions, answer, strict=True):
        try:
            values.append(completion[0]["content"] == gold)
        except Exception:
            values.append(0)
    return values


async def waits(completion, answer):
    await asyncio.sleep(0)
    return completion[-1].get("content") == answer


def annotated(completion: list[dict], answer):
    return completion == [{"role": "assistant", "content": answer}]


class Judge:
    async def __call__(self, completions, answer):
        return np.array(completions) == np.array(answer)


SHAPES = {
    "batch of text": lambda completions, answer, **kwargs: [a in c for c, a in zip(completions, answer, strict=True)],
    "batch of messages": lambda completions, **kwargs: [c[0]["content"] == "no" for c in completions],
    "errors swallowed": swallows_errors,
    "keywords only": lambda **kwargs: (reply == "no" for reply in kwargs["completions"]),
    "token ids": lambda completion_ids, **kwargs: [len(ids) == 1 for ids in completion_ids],
    "one text": lambda reply, answer: reply == answer,
    "length of text": lambda completion: len(completion) == 2,
    "letters of text": lambda text: list(text) == ["n", "o"] and text[0] + text[1:] == "no",
    "any first name": lambda guess, /, answer: guess == answer,
    "the whole row": lambda reply, row: reply == row["answer"],
    "a loop over messages": lambda completion: any(message["content"] == "no" for message in completion),
    "prompt as text": lambda prompt, reply: prompt == f"Say {reply}",
    "prompt as messages": lambda prompt, reply: prompt[0]["role"] == "system" and reply.islower(),
    "chat joined": lambda prompt, completion: prompt[0]["role"] != "" and len(prompt + completion) == 3,
    "sent to a process": lambda reply: pickle.loads(pickle.dumps(reply)) == "no",
    "annotated": annotated,
    "async": waits,
    "async object": Judge(),
    "partial beats column": functools.partial(lambda reply, answer, **kwargs: reply == answer, answer="no"),
}


@pytest.mark.parametrize("function", SHAPES.values(), ids=SHAPES)
def test_each_function_gets_the_shape_it_expects(function):
    assert scores(function) == [0.0, 1.0, 0.0]


def test_a_column_with_a_name_for_the_reply_stays_a_column():
    scorer = Scorer(lambda reply, response, trainer_state: len(reply + response) * trainer_state)
    assert scorer([{"prompt": "", "response": "abc"}], ["d"], trainer_state=10) == [{"reward": 40.0}]


def test_a_spreadsheet_heading_reaches_the_parameter_of_its_name():
    assert Scorer(lambda reply, max_words: max_words)([{"prompt": "", "Max Words": 3}], [""]) == [{"reward": 3.0}]


def test_names_are_unique_and_values_unweighted():
    scorer = Scorer([(waits, 2), functools.partial(waits), Judge(), lambda reply: 3])
    assert scorer.weights == {"waits": 2.0, "waits_2": 1.0, "Judge": 1.0, "reward": 1.0}
    assert scorer(ROWS, REPLIES)[1] == dict(zip(scorer.names, [1.0, 1.0, 1.0, 3.0], strict=True))
    assert Scorer((waits, 0.5)).weights == {"waits": 0.5}


def test_async_calls_overlap_under_a_running_loop():
    barrier = asyncio.Barrier(6)

    async def meets(reply):
        await asyncio.wait_for(barrier.wait(), 10)
        return 1

    async def notebook_cell():
        return Scorer([meets, meets])(ROWS, REPLIES)

    assert asyncio.run(notebook_cell()) == [{"meets": 1.0, "meets_2": 1.0}] * 3


def test_none_leaves_a_part_out():
    scorer = Scorer({"a": lambda reply: len(reply) or None, "b": lambda reply: 1 if reply == "no" else None})
    assert scorer(ROWS, REPLIES) == [None, {"a": 2.0, "b": 1.0}, {"a": 5.0}]


@pytest.mark.parametrize(
    "error",
    [
        EnvUnavailable(),
        ConnectionResetError(),
        TimeoutError(),
        httpx.ReadError("dropped"),
        httpx.HTTPStatusError("busy", request=None, response=httpx.Response(503)),
        urllib.error.URLError(ConnectionRefusedError()),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_outage_is_unscored_and_reported_once(error, capsys):
    def judge(reply):
        raise error

    assert Scorer([judge, len])(ROWS, REPLIES) == [None] * 3
    assert capsys.readouterr().err.count('"judge" is unavailable') == 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda reply: float("nan"), "returned nan"),
        (lambda reply: 10**400, "finite number"),
        (lambda reply: "1", "returned '1'"),
        (lambda reply: [1.0], r"returned \[1.0\]"),
        (lambda completions: [1.0], "1 values for 3 completions"),
        (lambda completions: 1.0, "1.0 for 3 completions"),
        (lambda reply, solution: 1, "needs \"solution\".*'prompt', 'answer'"),
        (lambda prompt, answer: 1, "never sees the reply"),
    ],
)
def test_a_faulty_function_is_named(function, message):
    with pytest.raises(KitError, match=f'"it".*{message}'):
        scores(function)


def test_a_crash_on_text_is_not_hidden_by_trying_messages():
    with pytest.raises(KitError, match="\"it\" raised ZeroDivisionError on the reply ''") as caught:
        scores(lambda reply: 1 / len(reply))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


@pytest.mark.parametrize("rewards", [[], "exact_match", [(len, "2")], [(len, float("inf"))], None])
def test_what_is_no_reward_is_refused(rewards):
    with pytest.raises(KitError):
        Scorer(rewards)


@pytest.mark.parametrize(
    ("function", "value"),
    [
        (lambda completion: sum(message["role"] == "assistant" for message in completion), 1),
        (lambda completion: sum("content" in message for message in completion), 1),
        (lambda completion: sum(letter in "aeiou" for letter in completion), 0),
        (lambda completion: sum(map(ord, completion)), 0),
    ],
)
def test_a_loop_gets_what_it_was_written_for_when_every_reply_is_empty(function, value):
    assert scores(function, ["", "", ""]) == [value] * 3
