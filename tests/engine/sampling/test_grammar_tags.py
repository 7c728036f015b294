import pytest

from kit.engine.sampling.chat import Chat
from kit.engine.sampling.grammars import Grammars
from tests.tiny import tiny_tokenizer


@pytest.fixture(scope="module")
def grammars():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    return Grammars(Chat(tokenizer), len(tokenizer))


@pytest.mark.parametrize(
    ("spec", "reply"),
    [
        (r"<think>[a-z ]{1,20}</think>(yes|no)", "<think>hm</think>yes"),
        (r"(<tool_call>[a-z]+<\/tool_call>|done)", "<tool_call>x</tool_call>"),
        ({"enum": ["<think>", "no"]}, '"<think>"'),
    ],
)
def test_a_tag_that_is_one_token_can_be_written_as_one(grammars, spec, reply):
    cursor, chat = grammars(spec).start(), grammars.chat
    for token in chat.encode(reply):
        assert cursor.forced()[:1] == [token] if cursor.forced() else token in cursor.allowed().ids
        cursor.advance(token)
    assert cursor.forced() == [chat.end_of_turn]


def test_other_special_tokens_stay_barred(grammars):
    cursor, chat = grammars("<think>.*").start(), grammars.chat
    cursor.advance(*chat.encode("<think>"))
    assert not set(chat.encode("<|im_start|><tool_call>")) & set(cursor.allowed().ids)
    assert chat.end_of_turn in cursor.allowed().ids
