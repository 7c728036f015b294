import functools
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kit import rewards
from kit.core.errors import KitError
from kit.rewards import action_match, choice_match, exact_match, math_answer, numeric_match
from kit.rewards.gold import gold_reply
from kit.rewards.scoring import Scorer

SCHEMA = {"type": "object", "properties": {"age": {"type": "integer"}}, "required": ["age"]}
json_format = rewards.json_format(SCHEMA)
regex_format = rewards.regex_format(r"<think>.*</think>\s*\d+")
EVERY = [exact_match, numeric_match, choice_match, action_match, math_answer, json_format, regex_format]
CITIES = ["Rome", "Paris", "Oslo"]

# A reward, its row, the replies that earn 1, and those that earn 0.
TABLE = [
    (
        exact_match,
        {"answer": "São Paulo"},
        ["são  paulo.", '**"Sa\u0303o Paulo"**', "<think>Rio</think>São Paulo", "Hm.\nAnswer: São Paulo"],
        ["", "São Paulo or Rio", "not São Paulo", "<think>São Paulo"],
    ),
    (exact_match, {"answer": ["007", "Bond"]}, ["007", r"\boxed{\text{Bond}}"], ["7"]),
    (exact_match, {"answer": "St. Louis"}, ["St. Louis", "Answer: St. Louis"], ["St"]),
    (exact_match, {"answer": "*"}, ["*"], ["", "."]),
    (
        numeric_match,
        {"answer": "-1,200.5"},
        ["−1200.50", "It is -1,200.5 dollars.", "-2401/2", "3 - 4 = -1, so the answer is -1200.5", "-1.2005e3"],
        ["1200.5", "-1200.5 or 3", "-1200.4", "-1200 - 0.5", "nan", "1/0"],
    ),
    (numeric_match, {"answer": "4 + 1\n#### 5"}, ["5", "x = 5", "5 cm"], ["5 million", r"\sqrt{5}", "5.1.1", "H5"]),
    (numeric_match, {"answer": 0.3, "tolerance": "0.1"}, ["0.4", "0.2", "30%"], ["0.41"]),
    (functools.partial(numeric_match, tolerance=1), {"answer": "50%"}, ["51%", "49", "0.5"], ["52%", "1", "0"]),
    (
        choice_match,
        {"answer": "B"},
        ["b", "(B)", "**B.** Paris", "The answer is B.", "Option B", r"\boxed{B}", "Answer: B) Paris"],
        ["A", "B or C", "B, C", "B) Paris C) Oslo", "(B) or (C)", "B. Paris\nC. Oslo", "Bergen", "A B"],
    ),
    (choice_match, {"answer": 1, "choices": CITIES}, ["B", "paris", "B) Paris"], ["1", "Rome", "B) Rome", ""]),
    (choice_match, {"answer": "Rome", "choices": CITIES}, ["A", "Rome"], ["A city", "D"]),
    (action_match, {"answer": "go"}, ['{"action_type": "go", "why": 1}'], ["go", '{"action_type": "stay"}']),
    (
        functools.partial(action_match, action_key="tool"),
        {"answer": '{"tool": "go", "to": [1]}'},
        ["{'tool': 'go', 'to': [1], 'fast': True}"],
        ['{"tool": "go"}', '{"tool": "go", "to": [2]}'],
    ),
    (math_answer, {"answer": r"So $\boxed{\frac{1}{2}}$."}, [r"\boxed{0.5}"], ["0.5"]),
    (
        json_format,
        {},
        ['{"age": 3}', '<think>{</think>```json\n{"age": 3}\n```'],
        ['{"age": "3"}', "{'age': 3}", 'So {"age": 3}', '{"age": 3, "age": 4}', '{"age": 3, "a": "\n"}', "[" * 9999],
    ),
    (regex_format, {}, ["<think>a\nb</think> 4\n", "opened by the template</think>4"], ["4", "<think></think>4!"]),
]


@pytest.mark.parametrize(("reward", "row", "right", "wrong"), TABLE)
def test_scores_under_trl_and_under_the_kit(reward, row, right, wrong):
    if (gold := gold_reply(reward, row)) is not None:
        right = [*right, gold]
    assert (gold is None) == ("answer" not in row)
    replies = right + wrong
    expected = dict.fromkeys(right, 1.0) | dict.fromkeys(wrong, 0.0)
    columns = {name: [value] * len(replies) for name, value in row.items()}
    for completions in (replies, [[{"role": "assistant", "content": reply}] for reply in replies]):
        scores = reward(prompts=replies, completions=completions, completion_ids=[], trainer_state=None, **columns)
        assert dict(zip(replies, scores, strict=True)) == expected
    assert [part["r"] for part in Scorer({"r": reward})([row] * len(replies), replies)] == scores


def test_an_unusable_gold_does_not_apply():
    assert exact_match(["", "nan"], [" ", float("nan")]) == [None, None]
    assert numeric_match(["1"], ["many"]) == [None]
    assert choice_match(["A"], [7], choices=[CITIES]) == [None]


def test_length_penalty_falls_from_free_to_limit():
    ids = [[0] * count for count in (0, 10, 15, 20, 99)]
    assert rewards.length_penalty(10, 20)([""] * 5, completion_ids=ids) == [0, 0, -0.5, -1, -1]


@pytest.mark.parametrize(
    "build",
    [lambda: rewards.regex_format("("), lambda: rewards.json_format({"type": 3}), lambda: rewards.length_penalty(9, 9)],
)
def test_bad_settings_are_refused_at_once(build):
    with pytest.raises(KitError):
        build()


def test_forgetting_to_call_a_builder_is_explained():
    with pytest.raises(KitError, match=r"regex_format.*call it with its settings"):
        Scorer(rewards.regex_format)([{"prompt": ""}], ["("])


PIECES = [*"{}()[]$%^/\\.,:=-e 019x\n²٣", r"\boxed{", r"\frac", r"\text{", "Answer:", "####", "<answer>", "</think>"]
texts = st.lists(st.sampled_from(PIECES) | st.text(max_size=2), max_size=10).map("".join)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(texts, texts | st.integers() | st.floats() | st.none())
def test_no_text_makes_a_reward_raise(text, gold):
    for reward in EVERY:
        assert set(reward([text, rf"\boxed{{{text}}}"], answer=[gold, gold])) <= {0.0, 1.0, None}


@pytest.mark.parametrize("unit", [r"\boxed{", "answer ", "<answer>", "#", "#### ab", "1,", "1", " ", "*", "```", "a) "])
def test_runaway_replies_are_graded_at_once(unit):
    start = time.thread_time()
    for reward in EVERY:
        for count in (900 // len(unit), 20_000):
            assert reward([f"Answer: ?{unit * count}?", unit * count], answer=["5", "5"]) == [0, 0]
    assert time.thread_time() - start < 3


DRESSES = ["Answer: $%s$", r"The answer is \(%s\).", r"\boxed{\textbf{%s}}", "Answer: [%s]", "**Answer: (%s)**"]
DRESSES += [r"\boxed{\text{%s}}", "Answer: `%s`", r"<answer>$\mathbf{%s}$</answer>", 'Final answer: "%s".']
MENTIONS = [
    "Tell me if this answer is unclear!",
    "This answer is supported by paragraph 2.",
    "The answer is based on the 3 facts above.",
    "I am sure the answer is correct.",
    "To check the answer: 7 - 3 = 4",
    "I hope that is a good answer\n\nBye",
]
MATCHERS = [
    (exact_match, "Oslo", "Rome"),
    (choice_match, "C", "D"),
    (numeric_match, "31", "3"),
    (math_answer, "31", "3"),
]


@pytest.mark.parametrize(("reward", "right", "wrong"), [*MATCHERS, (rewards.f1, "Oslo", "Rome")])
def test_every_reward_undresses_alike_and_ignores_a_later_mention(reward, right, wrong):
    forms = DRESSES + [f"The answer is %s.\n\n{mention}" for mention in MENTIONS]
    forms += [r"\boxed{%s}, in \boxed{} as asked", "<answer>%s</answer> is in <answer> tags, as <answer>...</answer>"]
    forms += [f"The answer is {wrong}. No, wait. The answer is %s."]
    for form in forms:
        assert reward([form % right, form % wrong], [right, right]) == [1, 0], form


@pytest.mark.parametrize(
    "remark", ["Note: the answer is in dollars.", "The answer is positive.", "The answer is not 30."]
)
def test_words_about_a_value_do_not_displace_it(remark):
    assert numeric_match([f"Answer: 31\n{remark}", "Answer: 31\nNo, the answer is none"], [31, 31]) == [1, 0]


def test_dress_that_is_the_point_stays():
    assert choice_match([r"\boxed{\textbf{(C) } 40}"], ["C"]) == [1]
    assert exact_match(["5", "()", "init", "5", "C"], ["[5]", "[]", "__init__", "$5", "C++"]) == [0] * 5
    labels = ["top_up", "top_up?", "top_up_failed", "topup"]
    assert [exact_match([label.replace("_", r"\_")] * 4, labels) for label in labels] == [
        [float(one == other) for other in labels] for one in labels
    ]


def test_f1_counts_shared_words():
    replies = ["The Eiffel Tower.", "a tower in Paris", "", "tower tower", "x"]
    golds = ["Eiffel tower", ["Louvre", "Eiffel Tower"], "Paris", "tower", None]
    assert rewards.f1(replies, golds) == [1, 0.4, 0, 2 / 3, None]


def test_a_gold_inside_an_object_is_refused_until_it_is_named():
    with pytest.raises(KitError, match=r"answer=.*\.ground_truth"):
        math_answer([r"\boxed{21}"], [{"style": "rule", "ground_truth": "21"}])


@pytest.mark.parametrize(
    "reply",
    [
        "The correct option is D.\nA is too small.",
        "答案：D",
        "<unused94>thought\nThe answer is A.<unused95>D",
        "<|begin_of_box|>D<|end_of_box|>",
    ],
)
def test_other_families_ways_to_mark_an_answer(reply):
    assert rewards.choice_match([reply] * 2, answer=["D", "A"]) == [1, 0]
