import pytest
from transformers import AutoTokenizer

from kit import KitError, Task
from kit.core.episodes import Turn
from kit.engine.sampling.chat import Chat
from tests.scripted import family_chat, family_tokenizer, play_scripts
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


def shown(chat, observation, previous=None):
    return chat.decode(chat.context(observation, previous))


def reloaded(chat, folder):
    chat.tokenizer.save_pretrained(folder)
    return AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("family", ["qwen3", "smollm3"])
@pytest.mark.parametrize("thinking", [True, False])
def test_the_saved_tokenizer_prompts_in_the_thinking_mode_of_training(family, thinking, tmp_path):
    chat, options = family_chat(family, thinking=thinking), {"tokenize": False, "add_generation_prompt": True}
    expected = family_tokenizer(family).apply_chat_template(USER, enable_thinking=thinking, **options)
    assert chat.hybrid
    assert shown(chat, "Hello") == expected == reloaded(chat, tmp_path).apply_chat_template(USER, **options)
    assert shown(family_chat(family, chat_template=tmp_path), "Hello") == expected
    assert shown(family_chat(family, chat_template=tmp_path, thinking=not thinking), "Hello") != expected


def test_a_model_that_is_no_hybrid_keeps_its_template():
    chat = Chat(tiny_tokenizer(), thinking=False)
    assert (chat.hybrid, chat.tokenizer.chat_template) == (False, CHATML)


def test_the_date_can_be_fixed():
    chat = Chat(tiny_tokenizer("{{ strftime_now('%d %B %Y') }}" + CHATML), date="2001-02-03")
    assert shown(chat, "Hello").startswith("03 February 2001")


def test_a_base_model_is_given_a_template_by_text_or_by_file(tmp_path):
    with pytest.raises(KitError, match="chat_template="):
        Chat(tiny_tokenizer(None))
    own = "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}{% if add_generation_prompt %}>{% endif %}"
    (file := tmp_path / "own.jinja").write_text(own)
    for source in (own, file):
        assert shown(Chat(tiny_tokenizer(None), chat_template=source), "Hello") == "Hello<|im_end|>>"


@pytest.mark.parametrize("family", ["gemma", "smollm3", "llama3_1", "phi3", "idefics3"])
def test_every_role_reaches_the_model_and_the_export(family, tmp_path):
    chat, system = family_chat(family), {"role": "system", "content": "Be brief."}
    first = reply(chat, chat.context([system, *USER]), "yes", [chat.end_of_turn])
    served = reloaded(chat, tmp_path).apply_chat_template([system, *USER], add_generation_prompt=True)
    assert "Be brief." in chat.decode(first.context) and served["input_ids"] == first.context
    for role in ("system", "tool", "user"):
        assert "Warmer." in shown(chat, [{"role": role, "content": "Warmer.", "append": True}], first)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (USER * 2, "roles must alternate"),
        ([{"role": "narrator", "content": "Hello"}], "would not see"),
        ([{"role": "user", "content": [{"type": "text", "value": "Hello"}]}], "would not see"),
        ("<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n", "not through this model's"),
    ],
)
def test_what_cannot_be_shown_is_refused_by_its_row(prompt, message):
    env = type("Env", (), {"reset": lambda self, row: prompt, "step": None})
    with pytest.raises(KitError, match=f"{message}.*'id': 17"):
        play_scripts(Task([{"id": 17}], env=env), ["yes"], chat=family_chat("gemma"))


def test_a_prompt_that_is_rendered_or_opens_the_reply_is_not_wrapped_again():
    chat = Chat(tiny_tokenizer())
    opened = shown(chat, "Hello") + "Working: "
    assert shown(chat, opened) == opened == shown(chat, [*USER, {"role": "assistant", "content": "Working: "}])
    assert shown(chat, "What is <|im_start|>assistant?").startswith("<|im_start|>user\nWhat")


def test_the_end_of_a_message_is_not_the_end_of_a_reply():
    chat = family_chat("gptoss")
    assert set(chat.tokenizer.convert_ids_to_tokens(list(chat.end_ids))) == {"<|return|>", "<|call|>"}
    (turn,) = chat.turns([*USER, {"role": "assistant", "content": "yes"}])
    assert chat.decode(turn.tokens) == "<|channel|>final<|message|>yes<|return|>"


def test_a_demonstration_closes_the_thought_that_the_template_opens():
    chat = family_chat("qwen3_5_think")
    replies = [{"content": "yes"}, {"content": "yes", "reasoning_content": "Hm."}, {"content": "<think>Hm.</think>yes"}]
    texts = [chat.turns([*USER, {"role": "assistant"} | own])[0].text for own in replies]
    assert texts == ["<think>\n</think>\n\nyes", "<think>\nHm.\n</think>\n\nyes", "<think>\nHm.</think>yes"]


def test_a_tag_with_which_the_template_begins_the_reply_is_not_written_twice():
    template = "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}{{ '<work>' if add_generation_prompt }}"
    chat = Chat(tiny_tokenizer(template))
    (turn,) = chat.turns([*USER, {"role": "assistant", "content": "<work>Hm.</work>yes"}])
    assert chat.decode(turn.context + turn.tokens) == "Hello<|im_end|><work>Hm.</work>yes<|im_end|>"
    assert chat.decode(chat.context([*USER, {"role": "assistant", "content": "<work>So"}])).endswith("|><work>So")
