import traceback

import pytest

import kit
from kit.core import redaction
from kit.core.errors import say
from kit.core.failures import frees_the_gpu
from kit.core.redaction import HIDDEN, redact

KEY = "MADEUP4242key"


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(redaction, "_remembered", set())


@pytest.mark.parametrize(
    "value",
    [
        {"api_key": KEY},
        {"auth": ["me", KEY]},
        {"basic_auth": {"user": "me", "pw": KEY}},
        {"api_keys": (KEY,)},
        {"login": ["me", KEY], "db_pwd": KEY},
        {"options": [{"judge_key": KEY}]},
        {"headers": {"X-Api-Key": KEY}},
        f"http://me:{KEY}@judge.test/v1",
        f"https://{KEY}@judge.test/v1",
        f"429 for url: http://judge.test/v1?model=a&key={KEY}",
        f"Max retries exceeded with url: /v1?access_token={KEY} (Caused by a timeout)",
        f"Illegal header value b'Bearer {KEY}'",
        f"Incorrect key provided: sk-proj-{KEY}{KEY}",
    ],
)
def test_a_key_is_hidden(value):
    hidden = redact(value)
    assert (KEY in str(hidden), HIDDEN in str(hidden), redact(hidden)) == (False, True, hidden)


@pytest.mark.parametrize(
    "value",
    [
        {"input_key": "problem_statement_v2", "eos_token": "<|im_end|>", "pack_tokens": 64},
        {"tools": [{"properties": {"password": {"type": "string"}}}]},
        {"grammar": {"properties": {"password": {"type": "string"}}}},
        {"row": {"secret": "7", "prompt": "Is http://me:pw@a.test/?key=1 safe?"}, "reply": "Bearer abcdefghijkl1"},
        "Write to me@example.org, or see https://example.org/a@b?page=2&sort_key=name",
    ],
)
def test_what_is_no_key_stays(value):
    assert redact(value) == value


def test_a_key_that_was_seen_once_is_hidden_in_any_text(monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    monkeypatch.setenv("OPENAI_API_KEY", "whatever")
    redact({"password": "open sesame 42"})
    assert redact({"reply": f"{KEY}, open sesame 42, whatever"}) == {"reply": f"{HIDDEN}, {HIDDEN}, whatever"}


def test_messages_errors_and_their_causes_hold_no_key(capsys):
    @frees_the_gpu
    def fail():
        try:
            raise OSError(ValueError(f"No answer from http://judge.test/?key={KEY}"))
        except OSError as error:
            say(str(error))
            raise kit.KitError(f"The reward raised {error!r}.") from error

    with pytest.raises(kit.KitError) as caught:
        fail()
    shown = "".join(traceback.format_exception(caught.value)) + capsys.readouterr().err
    assert (KEY in shown, shown.count(f"key={HIDDEN}")) == (False, 3)
