import json
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kit.core.actions import parse_action, visible_text

CASES = [
    json.loads(line) for line in (Path(__file__).parents[1] / "cases/actions.jsonl").read_text("utf-8").splitlines()
]
APPROVE, REJECT = '{"action_type": "approve"}', '{"action_type": "reject"}'
MORE = {
    "thinking never closed": (f"<think>{REJECT}", None),
    "thinking opened by the template": (f"maybe {APPROVE}</think>{REJECT}", "reject"),
    "only in thinking that the template opened": (f"{REJECT}</think>No idea.", None),
    "a draft abandoned in the thinking": ('say {"action_type": "app</think>' + REJECT, "reject"),
    "thinking after the action": (f"{REJECT}<THINKING>or {APPROVE}", "reject"),
    "thinking tags in a string": ('So: {"action_type": "reject", "text": "</think> and <think>"}', "reject"),
    "the same action again": (REJECT * 3, "reject"),
    "again in other words": (REJECT + '{"action_type": "reject", "reasoning": "scam"}', "reject"),
    "again until cut off": (REJECT + '{"action_type": "rej', "reject"),
    "again with other arguments": ('{"action_type": "reject", "ad": 1}{"action_type": "reject", "ad": 2}', None),
    "a second choice, cut off": (REJECT + '{"action_type": "approve", "reasoning": "on the oth', None),
    "a second choice, unknown": (REJECT + '{"action_type": "escalate"}', None),
    "stray braces and apostrophes": (f"It's {{odd}} }} and {{ isn't \"closed: {REJECT} that's all {{", "reject"),
    "another object first": ('{"risk": 0.9} ' + REJECT, "reject"),
    "a faulty object first": ("{'note': it's bad} " + REJECT, "reject"),
    "wrapped": ('{"plan": ' + REJECT + "}", None),
    "wrapped under a bare key": ("{plan: " + REJECT + "}", None),
    "cut off in a single-quoted string": ("{'action_type': 'reject", None),
    "a key given twice in two spellings": ('{"action_type": "approve", "action\\u005ftype": "reject"}', None),
    "a line break in a string": ('{"action_type": "reject", "reasoning": "a\nb"}', "reject"),
    "ordinary nesting": ('{"action_type": "reject", "x": ' + "[" * 50 + "]" * 50 + "}", "reject"),
    "many shallow brackets": ('{"action_type": "reject", "x": [' + "[]," * 500 + "[]]}", "reject"),
    "deep nesting": ('{"action_type": "reject", "x": ' + "[" * 5000 + "]" * 5000 + "}", None),
    "a huge integer": ('{"action_type": "reject", "x": ' + "9" * 5000 + "}", None),
    "an infinite number": ('{"action_type": "reject", "x": 1e999}', None),
    "half a surrogate pair": ('{"action_type": "reject", "x": "\\ud800"}', None),
    "content in parts": ([{"role": "assistant", "content": [{"type": "text", "text": REJECT}]}], "reject"),
    "a tool's words": ([{"role": "assistant", "content": None}, {"role": "tool", "content": REJECT}], None),
    "the format, echoed first": ('As in {"action_type": "<approve|reject>"}: ' + REJECT, "reject"),
    "the format, echoed loosely": ('As in {"action_type": "approve" or "reject"}: ' + REJECT, "reject"),
    "its arguments, echoed": ('{"action_type": "reject", "ad": "..."} {"action_type": "reject", "ad": 2}', "reject"),
    "only the format": ('{"action_type": "..."}', None),
    "another family's thinking": (f"[THINK]{APPROVE}[/THINK]{REJECT}", "reject"),
    "no text at all": (None, None),
}
ALL = {case["why"]: (case["completion"], case["action"]) for case in CASES} | MORE

PIECES = ["{", "}", "[", "]", '"', "'", "\\", ":", ",", " ", "\n", "<think>", "</think>", '"action_type"', "1", REJECT]
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(st.sampled_from("ab'\"{}[],\\ \n<>é")),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab", max_size=2), inner, max_size=3),
    max_leaves=6,
)


@pytest.mark.parametrize(("completion", "expected"), ALL.values(), ids=ALL)
def test_cases(completion, expected):
    action = parse_action(completion, actions=["approve", "reject"])
    assert action is None if expected is None else action["action_type"] == expected


def test_any_name_under_any_key_when_no_actions_are_given():
    assert parse_action('{"tool": "search", "q": "x"}', key="tool") == {"tool": "search", "q": "x"}


@settings(derandomize=True, deadline=None)
@given(values, st.sampled_from([json.dumps, repr]))
def test_arguments_survive_json_and_python_spelling(value, spell):
    action = {"action_type": "reject", "value": value}
    assert parse_action(f"It's this: {spell(action)}. That's all.") == action


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3)).map("".join))
def test_never_raises(text):
    action = parse_action(text)
    assert action is None or isinstance(action["action_type"], str)


@pytest.mark.parametrize(
    "unit", ["{", '{"', "{'a':", '{"a":"', '{"a":[', "<think>", '{"a":"</think>', '{"a":1,}', "{ ", "{a", '\\"', REJECT]
)
def test_time_is_linear(unit):
    def seconds(count):
        text = '{"a":' * (unit == '\\"') + unit * count
        start = time.thread_time()
        parse_action(text)
        return time.thread_time() - start

    assert seconds(10_000) < 40 * seconds(1_000) + 0.02


def test_visible_text_leaves_out_every_kind_of_thinking():
    assert visible_text("draft</think> a<think>b</think>c <think>d") == "ac"


@pytest.mark.parametrize(
    ("opening", "closing", "end"),
    [
        ("<|channel>thought\n", "<channel|>", ""),
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>", "<|return|>"),
        ("[THINK]", "[/THINK]", ""),
        ("<seed:think>", "</seed:think>", ""),
        ("◁think▷", "◁/think▷", ""),
        ("<thought>", "</thought>", ""),
        ("<|START_THINKING|>", "<|END_THINKING|><|START_RESPONSE|>", "<|END_RESPONSE|>"),
        ("<think>", "</think><response>", "</response>"),
    ],
)
def test_every_family_thinks_aside(opening, closing, end):
    assert visible_text(f"{opening}Bergen?{closing}Oslo{end}") == visible_text(f"Bergen?{closing}Oslo{end}") == "Oslo"
    assert visible_text(f"{opening}Oslo") == ""
