import random
import time

import pytest
from PIL import Image

from kit.core.errors import KitError
from kit.data import load_rows, problem_ids, row_key, split_rows

ROWS = [{"prompt": f"Problem {number % 70}", "id": number} for number in range(100)]
WORDS = [a + b + c for a in "bdfgklmnprst" for b in "aeiou" for c in "bdgmnprt"]


def prompts(rows):
    return {row["prompt"] for row in rows}


def count(texts):
    return len(set(problem_ids([{"prompt": text} for text in texts])))


def sentences(number, length=12):
    rng = random.Random(0)
    return [" ".join(rng.sample(WORDS, length)) for _ in range(number)]


def test_splits_are_sized_by_problems_keep_their_order_and_share_none():
    splits = split_rows(ROWS, test=0.2, dev=10, seed=0)
    assert [len(prompts(rows)) for rows in splits] == [46, 10, 14]
    assert sum(map(len, splits)) == 100
    assert all(rows == sorted(rows, key=lambda row: row["id"]) for rows in splits)


def test_copies_do_not_shrink_the_test_split_and_are_scored_once():
    rows = [{"prompt": f"Double {n}.", "copy": copy} for copy in range(100) for n in range(500)]
    train, dev, test = split_rows(rows, repeats=False)
    assert (len(train), len(dev), len(test), len(prompts(test))) == (35_000, 50, 100, 100)


def test_the_test_split_depends_on_the_seed_and_not_on_order_or_dev():
    test = prompts(split_rows(ROWS, test=20, dev=0, seed=1)[2])
    assert test == prompts(split_rows(ROWS[::-1], test=20, dev=5, seed=1)[2])
    assert test != prompts(split_rows(ROWS, test=20, dev=0, seed=2)[2])


def test_a_system_prompt_or_examples_do_not_move_the_test_rows():
    examples = [{"prompt": "Problem", "answer": "solved"}]
    preambles = [{}, {"system": "Be brief."}, {"system": "Think first.", "examples": examples}]
    tests = [[row["id"] for row in split_rows(list(load_rows(ROWS, **preamble)))[2]] for preamble in preambles]
    assert tests[0] == tests[1] == tests[2]


def test_a_problem_that_lies_in_the_system_message_counts():
    chats = [[{"role": "system", "content": text}, {"role": "user", "content": "Sum up."}] for text in sentences(20)]
    assert count(chats * 3) == 20


def test_what_counts_as_the_same_row():
    def shown(colour):
        return {"prompt": [{"role": "user", "content": [{"image": Image.new("RGB", (1, 1), colour)}]}]}

    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "what  is 2 + 2\n"}]
    assert row_key({"prompt": "What is 2+2?", "id": 1}) == row_key({"prompt": chat}) != row_key({"prompt": "2-2"})
    assert row_key({"a": 1, "b": 2}) == row_key({"b": 2, "a": 1}) != row_key({"a": 1, "b": 3})
    assert row_key(shown("red")) == row_key(shown("red")) != row_key(shown("blue"))


VARIANTS = {
    "closing punctuation": lambda text: [text + end for end in ("", "?", ".", "!", "??", " ?", "...", "?!", " .")],
    "quotes and emphasis": lambda text: [text, f"“{text}”", f"**{text.upper()}**", text.replace(" ", ", ", 1)],
    "politeness": lambda text: [text, f"Please, {text}", f"{text} Thanks!", f"Question: {text}"],
    "a typo": lambda text: [text, text[1:], text + "x"],
}


@pytest.mark.parametrize("kind", VARIANTS)
def test_near_duplicates_stay_in_one_split(kind):
    rows = [{"prompt": variant, "of": text} for text in sentences(30) for variant in VARIANTS[kind](text)]
    train, dev, test = ({row["of"] for row in split} for split in split_rows(rows))
    assert (len(train), len(dev), len(test)) == (21, 3, 6)


PREAMBLES = sentences(3, length=60)
TEMPLATED = {
    "sums": [f"What is {a} {sign} {b}?" for a in range(9) for b in range(9) for sign in "+-*/"],
    "decimals and signs": ["Halve 1.5", "Halve 15", "Halve -15", "Halve 1,5", "Halve .15"],
    "a long instruction": [f"{PREAMBLES[0]} Is a {a} {b}?" for a in WORDS[:12] for b in WORDS[12:24]],
    "several instructions": [f"{text} Spell {word}s." for text in PREAMBLES for word in WORDS[:40]],
    "brackets": ["()", "(()", "())", "[]", "[()]", "([)]"],
    "mazes": ["#.#\n..#", "##.\n..#", "#..\n.##", ".#.\n#.#"],
}


@pytest.mark.parametrize("kind", TEMPLATED)
def test_templated_problems_stay_apart(kind):
    assert count(TEMPLATED[kind]) == len(TEMPLATED[kind])


def test_a_templates_slots_make_different_problems_where_they_change_the_answer():
    prompts = [f"{text} in {city}, week {n}" for n, text in enumerate(sentences(30)) for city in ("Lima", "Oslo")]
    assert count(prompts) == 30
    assert len(set(problem_ids([{"prompt": prompt, "answer": n} for n, prompt in enumerate(prompts)]))) == 60


ANSWERS = {
    "the same": lambda n: (n, n),
    "written otherwise": lambda n: (1000 + n, f"It is {1000 + n:,}."),
    "a letter of shuffled options": lambda n: ("ABCD"[n % 4], "BCDA"[n % 4]),
    "one unknown": lambda n: (n, None),
    "one empty": lambda n: (n, "-"),
}


@pytest.mark.parametrize("kind", ANSWERS)
def test_answers_that_may_agree_part_no_near_duplicates(kind):
    rows = [
        {"prompt": prompt, "answer": answer}
        for n, text in enumerate(sentences(30))
        for prompt, answer in zip((text, f"Please, {text}"), ANSWERS[kind](n), strict=True)
    ]
    assert len(set(problem_ids(rows))) == 30


def test_copies_are_one_problem_whatever_their_answers():
    rows = [{"prompt": text, "answer": n} for n, text in enumerate(sentences(30) * 2)]
    assert len(set(problem_ids(rows))) == 30


def test_an_environment_row_counts_by_its_id_only_where_no_question_is_written():
    assert len(set(problem_ids([{"id": n, "question": f"q{n % 20}"} for n in range(200)]))) == 20
    assert len(set(problem_ids([{"id": n, "level": "easy"} for n in range(200)]))) == 200


@pytest.mark.parametrize("extra", [lambda n: {"seed": n}, lambda n: {}, lambda n: {"level": n % 2}])
def test_a_task_of_one_prompt_is_split_by_draws(extra):
    rows = [{"prompt": "Write a strategy."} | extra(n) for n in range(1000)]
    assert [len(split) for split in split_rows(rows, repeats=False)] == [736, 64, 200]


def test_rows_that_share_a_value_stay_together_and_so_do_values_that_share_a_problem():
    rows = [{"prompt": f"Ticket {n}", "customer": f"c{n % 40}"} for n in range(400)]
    rows += [{"prompt": f"Ticket {n}", "customer": f"c{n + 20}"} for n in range(20)]
    splits = split_rows(rows, by="customer")
    assert all(splits)
    assert sum(len({row["customer"] for row in split}) for split in splits) == 40
    assert sum(len(prompts(split)) for split in splits) == 400
    assert len(set(problem_ids(rows, by="customer"))) == 20


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"test": 100}, "none to train on"),
        ({"test": 1.0}, "no size"),
        ({"test": -1}, "no size"),
        ({"by": "customer"}, 'Row 1 has no "customer"'),
    ],
)
def test_impossible_splits_are_refused(options, message):
    with pytest.raises(KitError, match=message):
        split_rows(ROWS, **options)


@pytest.mark.slow
def test_100_000_rows_are_split_in_seconds():
    rows = [{"prompt": text} for text in sentences(100_000, length=40)]
    start = time.thread_time()
    assert len(split_rows(rows)[2]) == 200
    assert time.thread_time() - start < 20
