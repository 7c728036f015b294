"""What the model is shown: all that belongs to the question, and nothing that belongs to the rewards."""

import base64
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from kit.core.errors import KitError
from kit.core.images import images_in, open_image, with_images
from kit.data import load_rows
from kit.engine.sampling.chat import Chat
from kit.rewards import choice_match
from tests.tiny import tiny_tokenizer

RED, BLUE = (Image.new("RGB", (2, 2), colour) for colour in ("red", "blue"))
LISTED = "Capital?\n\nA. Rome\nB. Oslo"


def prompt(row, **options):
    return load_rows([row], **options)[0]["prompt"]


def user(content):
    return {"role": "user", "content": content}


@pytest.mark.parametrize(
    "columns",
    [
        {"choices": ["Rome", "Oslo"]},
        {"Options": ["A) Rome", "B) Oslo"]},
        {"options": "['Rome', 'Oslo']"},
        {"options": {"A": "Rome", "B": "Oslo", "C": None}},
        {"choices": {"text": ["Rome", "Oslo"], "label": ["A", "B"]}},
        {"choices": [{"label": "A", "text": "Rome"}, {"label": "B", "text": "Oslo"}]},
        {"A": "Rome", "B": "Oslo"},
        {"option_a": "Rome", "option_b": "Oslo", "option_c": ""},
        {"opa": "Rome", "opb": "Oslo"},
    ],
)
def test_options_are_listed_under_the_question_and_graded(columns):
    rows = load_rows([{"question": "Capital?", "answer": "B"} | columns])
    assert rows[0]["prompt"] == LISTED
    assert choice_match(["B", "A"], ["B", "B"], choices=[rows[0]["choices"]] * 2) == [1, 0]
    assert load_rows(rows)[0]["prompt"] == LISTED


def test_a_passage_and_a_system_message_are_shown_and_the_rest_is_not():
    row = {"question": "Who?", "context": "Ann left.", "system": "Be brief.", "rationale": "secret", "tests": ["x"]}
    assert prompt(row) == [{"role": "system", "content": "Be brief."}, user("Ann left.\n\nWho?")]
    assert prompt({"messages": [user("Who?")], "passage": "Ann left."}) == [user("Ann left.\n\nWho?")]
    assert prompt({"question": "Who?", "context": "Ann left."}, template="{question}") == "Who?"
    assert prompt({"prompt": "Ann  left. Who?", "context": "Ann left."}) == "Ann  left. Who?"


@pytest.mark.parametrize(
    ("asked", "other"), [("question", "hint"), ("question", "abstract"), ("question", "input"), ("prompt", "context")]
)
def test_a_doubtful_column_is_asked_about(asked, other):
    row = {asked: "Who?", other: "Ann left."}
    with pytest.raises(KitError, match=f'"{other}".*template=.*prompt="{asked}"'):
        prompt(row)
    assert prompt(row, prompt=asked) == "Who?"
    assert prompt(row, template=f"{{{other}}} {{{asked}}}") == "Ann left. Who?"


def test_options_that_hold_their_verdicts_are_not_shown():
    with pytest.raises(KitError, match="give the answer away"):
        prompt({"question": "Capital?", "choices": [{"text": "Rome", "correct": True}]})


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [user("Which?")], "images": [RED, BLUE]},
        {"prompt": "Which?", "image_1": RED, "image_2": BLUE, "image_3": None},
        {"prompt": [user("<image> or <image>?")], "images": [RED, BLUE]},
        {"prompt": [user([{"type": "image"}]), user([{"type": "image"}])], "images": [RED, BLUE]},
        {"prompt": "Which?", "images": '["red.png", "blue.png"]'},
    ],
)
def test_every_picture_reaches_the_prompt_in_order(row, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    RED.save("red.png"), BLUE.save("blue.png")
    shown = with_images(load_rows([row])[0])
    assert [open_image(image).getpixel((0, 0)) for image in images_in(shown)] == [(255, 0, 0), (0, 0, 255)]
    assert "<image>" not in str(shown)


def test_a_picture_inside_an_openai_message_is_kept():
    RED.save(data := io.BytesIO(), "PNG")
    part = {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(data.getvalue()).decode()}"},
    }
    [image] = images_in(prompt({"messages": [user([part, {"type": "text", "text": "Which?"}])]}))
    assert open_image(image).getpixel((0, 0)) == (255, 0, 0)


@pytest.mark.parametrize(
    ("row", "message"),
    [({"image": "missing.png"}, "no picture here"), ({"scan": RED}, 'image="scan"'), ({"img": "https://a/b"}, "web")],
)
def test_a_picture_is_never_dropped_in_silence(row, message):
    with pytest.raises(KitError, match=message):
        prompt({"prompt": "Which?"} | row)


@pytest.fixture(scope="module")
def chat():
    return Chat(tiny_tokenizer())


@pytest.mark.parametrize(
    "messages",
    [
        [user([{"type": "text", "value": "Halve 8."}])],
        [user([{"type": "input_text", "text": "Halve 8."}])],
        [user([{"type": "text", "text": "Halve 8.", "image": None}])],
        [user(["Halve ", "8."])],
        [{"role": "user", "parts": [{"text": "Halve 8."}]}],
        [{"from": "Human", "value": "Halve 8.", "weight": 0}],
        [{"speaker": "prompter", "text": "Halve 8."}],
        str([user("Halve 8.")]),
    ],
)
def test_every_dialect_gives_the_model_the_same_tokens(chat, messages):
    assert chat.context(prompt({"messages": messages})) == chat.context("Halve 8.")


# Each "?" becomes a text of its own.
PARTS = st.just("?") | st.builds(
    lambda kind, fields: kind | dict.fromkeys(fields, "?"),
    st.sampled_from([{}, {"type": "text"}, {"type": "text"}, {"type": "input_text"}, {"type": "audio"}]),
    st.lists(st.sampled_from(["text", "text", "value", "content", "transcript"]), min_size=1, max_size=2),
)
MESSAGES = st.builds(
    lambda key, role, body: {key: role} | dict(body),
    st.sampled_from(["role", "role", "from", "speaker"]),
    st.sampled_from(["user", "human", "system", "developer", "assistant", "gpt", "tool", "narrator"]),
    st.lists(
        st.tuples(
            st.sampled_from(["content", "content", "value", "text", "parts", "context"]),
            st.just("?") | PARTS | st.lists(PARTS, max_size=2),
        ),
        min_size=1,
        max_size=2,
    ),
)


def test_whatever_text_a_chat_holds_reaches_the_model_or_is_refused(chat):
    outcomes = []

    @settings(derandomize=True, deadline=None, max_examples=300)
    @given(st.lists(MESSAGES, min_size=1, max_size=2), st.booleans(), st.sampled_from([None, "Be brief."]))
    def check(messages, in_a_cell, system):
        first, *pieces = json.dumps([*messages, user("?")]).split("?")
        written = first + "".join(f"text{number}.{piece}" for number, piece in enumerate(pieces))
        try:
            loaded = prompt({"messages": written if in_a_cell else json.loads(written)}, system=system)
            seen = chat.decode(chat.context(loaded))
        except KitError:
            outcomes.append("refused")
        else:
            outcomes.append("shown")
            assert all(f"text{number}." in seen for number in range(len(pieces)))

    check()
    assert min(outcomes.count("refused"), outcomes.count("shown")) > 30
