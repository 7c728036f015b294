import pytest

from kit.core.episodes import Turn
from kit.engine.sampling.chat import Chat
from tests.tiny import CHATML, tiny_tokenizer

USER = [{"role": "user", "content": "Hello"}]


def reply(chat, context, text, end):
    return Turn("", text, context, chat.encode(text) + end)


@pytest.mark.parametrize("ended", [True, False])
def test_appending_gives_the_templates_own_text_whether_or_not_the_reply_ended(ended):
    chat = Chat(tiny_tokenizer())
    first = reply(chat, chat.context("Hello"), "yes", [chat.end_of_turn] * ended)
    whole = [*USER, {"role": "assistant", "content": "yes"}, {"role": "user", "content": "More"}]
    assert chat.context("More", first) == chat.context(whole)


def test_sampled_ids_are_kept_even_where_the_tokenizer_would_choose_others():
    chat = Chat(tiny_tokenizer())
    letters = [token for letter in "assistant" for token in chat.encode(letter)]
    assert letters != chat.encode("assistant")
    first = Turn("", "assistant", chat.context("Hello"), letters)
    assert chat.context("More", first)[: len(first.context + letters)] == first.context + letters


def test_the_start_token_is_written_once():
    tokenizer = tiny_tokenizer("{{ bos_token }}" + CHATML, bos_token="<|endoftext|>", add_bos_token=True)
    chat = Chat(tokenizer)
    second = chat.context("More", reply(chat, chat.context("Hello"), "yes", []))
    assert second[0] == tokenizer.bos_token_id
    assert second.count(tokenizer.bos_token_id) == 1


def test_every_end_token_ends_a_reply():
    tokenizer = tiny_tokenizer(eos_token="<|endoftext|>")
    chat = Chat(tokenizer, [7])
    assert chat.end_of_turn == tokenizer.convert_tokens_to_ids("<|im_end|>")
    assert chat.end_ids == {7, chat.end_of_turn, tokenizer.eos_token_id}


def test_rewards_see_special_tokens_and_a_thought_that_the_template_opened():
    chat = Chat(tiny_tokenizer(CHATML.replace("assistant\n{% endif", "assistant\n<think>\n{% endif")))
    assert chat.text([*chat.encode("hm</think>yes"), chat.end_of_turn]) == "<think>\nhm</think>yes"
