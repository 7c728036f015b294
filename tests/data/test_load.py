import datetime
import json
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from kit.core.errors import KitError
from kit.data import STAGE, load_rows

QUIZ = [
    {"Problem": "2+2", "Solution": "4", "level": "10", "kind": "hard"},
    {"Problem": "1+1", "Solution": "2", "level": "9", "kind": "easy"},
    {"Problem": "3+3", "Solution": "6", "level": "10", "kind": "Easy"},
]


def turn(role, content):
    return {"role": role, "content": content}


def test_columns_that_a_reward_may_ask_for_are_kept():
    assert list(load_rows(QUIZ)[0]) == ["prompt", "answer", "Solution", "level", "kind"]
    rows = load_rows([{"prompt": "a", "answer": "b", "Frage": "c", "Antwort": "d"}], prompt="frage", answer="antwort")
    assert list(rows) == [{"prompt": "c", "answer": "d", "original_prompt": "a", "original_answer": "b"}]


def test_template_system_and_examples_make_one_chat():
    rows = load_rows(QUIZ, template="{problem} in \\boxed{{}}", system="Be brief.", examples=QUIZ[1:2])
    assert rows[0]["prompt"] == [
        turn("system", "Be brief."),
        turn("user", "1+1 in \\boxed{}"),
        turn("assistant", "2"),
        turn("user", "2+2 in \\boxed{}"),
    ]
    assert load_rows(QUIZ, template="{kind}: {prompt}")[0]["prompt"] == "hard: 2+2"


def test_a_chat_gives_up_its_last_reply_as_the_answer():
    chat = [turn("system", "Be kind."), turn("user", "Hi"), turn("assistant", "Hello")]
    share_gpt = [{"from": who, "value": m["content"]} for who, m in zip(["system", "human", "gpt"], chat, strict=True)]
    expected = [{"prompt": [turn("system", "Be brief.\n\nBe kind."), chat[1]], "answer": "Hello"}]
    for row in ({"messages": chat}, {"conversations": share_gpt}, {"messages": json.dumps(chat)}, chat):
        assert list(load_rows([row], system="Be brief.")) == expected


def test_dots_reach_inside_a_column():
    verl = {"prompt": [turn("user", "Triple 7.")], "reward_model": {"style": "rule", "ground_truth": "21"}}
    for answer in (None, "reward_model.ground_truth"):
        assert load_rows([verl], answer=answer)[0]["answer"] == "21"
    row = {"q": {"stem": "Who?"}, "answers": '[{"text": "Ann"}, {"text": "Bo"}]'}
    loaded = load_rows([row], template="Say: {q.stem}", answer="answers.text")[0]
    assert (loaded["prompt"], loaded["answer"]) == ("Say: Who?", ["Ann", "Bo"])
    with pytest.raises(KitError, match=r'no column "reward_model\.gold"'):
        load_rows([verl], answer="reward_model.gold")


def test_an_alpaca_instruction_keeps_its_input():
    rows = load_rows([{"instruction": "Sort", "input": text, "output": "a b"} for text in ("b a", "")])
    assert [(row["prompt"], row["answer"]) for row in rows] == [("Sort\n\nb a", "a b"), ("Sort", "a b")]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"where": {"level": 10, "KIND": ["easy"]}}, [("6", None)]),
        ({"where": lambda row: row["Problem"] < "3"}, [("4", None), ("2", None)]),
        ({"curriculum": "level"}, [("2", 0), ("4", 1), ("6", 1)]),
        ({"curriculum": ("kind", ["easy", "medium", "hard"])}, [("2", 0), ("6", 0), ("4", 1)]),
    ],
)
def test_filters_and_curricula(options, expected):
    assert [(row["answer"], row.get(STAGE)) for row in load_rows(QUIZ, **options)] == expected


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (QUIZ, {"prompt": "question"}, 'no column "question". Its columns are "Problem", .* Pass prompt="Problem"'),
        (QUIZ, {"template": "{problem} \\boxed{x}"}, 'no column "x".*brace twice'),
        (QUIZ, {"template": "{problem} \\boxed{}"}, "brace twice"),
        (QUIZ, {"where": {"kind": "medium"}}, 'no row whose "kind" is .*"hard", "easy"'),
        (QUIZ, {"where": lambda row: row["level"] > 9}, "row 1 made where= raise TypeError"),
        (QUIZ, {"curriculum": "kind"}, "row 1 has 'hard'.*easiest first"),
        (QUIZ, {"examples": ["1+1"]}, "Example 1 has no answer"),
        (QUIZ, {"split": "test"}, "has no parts"),
        ([{"prompt": "a", "x": {1: 2}}], {}, 'cannot hold the column "x"'),
        ("data/missing.csv", {}, "data/missing.csv is no file"),
        (7, {}, "no source of rows"),
    ],
)
def test_a_bad_argument_is_refused_with_its_remedy(source, options, message):
    with pytest.raises(KitError, match=message):
        load_rows(source, **options)


def test_a_gap_in_the_answers_is_none_and_reported(capsys):
    frame = pd.DataFrame({"prompt": ["a", "b"], "answer": [1.5, np.nan], "x": [np.array([1, 2]), (3,)]})
    assert [(row["answer"], row["x"]) for row in load_rows(frame)] == [(1.5, [1, 2]), (None, [3])]
    assert "no answer in 1 of its 2 rows, first at row 2" in capsys.readouterr().err


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.sampled_from(["007", "null", "7", ""]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)


@settings(derandomize=True, deadline=None, max_examples=80)
@given(st.lists(values, min_size=1, max_size=3))
def test_the_dataset_gives_back_any_json_exactly(payloads):
    rows = [{"prompt": "?", "payload": payload} for payload in payloads]
    assert repr(list(load_rows(rows))) == repr(rows)


def test_values_survive_what_people_do_with_a_dataset():
    answers = ["7", 7, 0.1 + 0.2, 10**30, {"a": 1}, {"b": None}]
    rows = load_rows([{"prompt": "?", "answer": answer} for answer in answers])
    for view in (rows, rows.select(range(6)), rows.filter(lambda row: True), rows.map(lambda row: {"n": 1})):
        assert list(view["answer"]) == [row["answer"] for row in load_rows(view)] == answers


def test_images_and_dates_are_kept():
    row = {"prompt": "?", "image": Image.new("RGB", (2, 2), "red"), "day": datetime.date(2024, 3, 1)}
    loaded = load_rows([row])[0]
    assert (loaded["image"].getpixel((0, 0)), loaded["day"]) == ((255, 0, 0), row["day"])


def test_importing_loads_no_heavy_library():
    heavy = ["datasets", "jsonschema", "openpyxl", "pandas", "pyarrow", "sympy", "torch"]
    code = (
        f"import sys, kit.data, kit.rewards, kit.rewards.scoring; sys.exit(' '.join(sys.modules.keys() & {heavy}) or 0)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("count", [10_000, pytest.param(100_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("line", ['"What is {0}, doubled?",{0}', '{{"prompt": "Why {0}?", "x": {{"k{0}": 1}}}}'])
def test_ten_times_the_rows_cost_about_ten_times_as_much(tmp_path, line, count):
    def seconds(count):
        path = tmp_path / "rows"
        path.write_text("question,answer\n" * line.startswith('"') + "\n".join(map(line.format, range(count))))
        start = time.thread_time()
        assert len(load_rows(path)) == count
        return time.thread_time() - start

    small, large = seconds(count // 10), seconds(count)
    assert large < min(30 * small + 0.5, 15)
