import pytest
from PIL import Image

from kit.core.errors import KitError
from kit.data import row_key, split_rows

ROWS = [{"prompt": f"Problem {number % 70}", "id": number} for number in range(100)]


def prompts(rows):
    return {row["prompt"] for row in rows}


def test_splits_have_their_sizes_keep_their_order_and_share_no_prompt():
    splits = split_rows(ROWS, test=0.2, dev=10, seed=0)
    assert [len(rows) for rows in splits] == [70, 10, 20]
    assert sum(len(prompts(rows)) for rows in splits) == 70
    assert all(rows == sorted(rows, key=lambda row: row["id"]) for rows in splits)


def test_the_test_split_depends_on_the_seed_and_not_on_order_or_dev():
    test = prompts(split_rows(ROWS, test=20, dev=0, seed=1)[2])
    assert test == prompts(split_rows(ROWS[::-1], test=20, dev=5, seed=1)[2])
    assert test != prompts(split_rows(ROWS, test=20, dev=0, seed=2)[2])


def test_what_counts_as_the_same_problem():
    def shown(colour):
        return {"prompt": [{"role": "user", "content": [{"image": Image.new("RGB", (1, 1), colour)}]}]}

    chat = [{"role": "user", "content": "what  is 2+2?\n"}]
    assert row_key({"prompt": "What is 2+2?", "id": 1}) == row_key({"prompt": chat}) != row_key({"prompt": "2-2"})
    assert row_key({"a": 1, "b": 2}) == row_key({"b": 2, "a": 1}) != row_key({"a": 1, "b": 3})
    assert row_key(shown("red")) == row_key(shown("red")) != row_key(shown("blue"))


@pytest.mark.parametrize(("test", "message"), [(100, "none to train on"), (1.0, "no size"), (-1, "no size")])
def test_impossible_sizes_are_refused(test, message):
    with pytest.raises(KitError, match=message):
        split_rows(ROWS, test=test, dev=0, seed=0)
