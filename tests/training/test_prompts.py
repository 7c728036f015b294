"""Time goes to the rows from which there is something to learn."""

from collections import Counter
from types import SimpleNamespace

import kit
from kit.training.prompts import Prompts
from tests.tiny import letter_task


def visits(differs, batches=50, rows=100, **changes):
    task = SimpleNamespace(train=[{"n": n} for n in range(rows)])
    config = SimpleNamespace(**{"task": task, "shuffle": True, "seed": 0, "revisit": True, "prompts": 10} | changes)
    place, seen = {}, []
    for batch in range(batches):
        # Made anew from its state each time, as after a resume.
        prompts = Prompts(config, place, batches)
        picked = [row["n"] for row in prompts.pick(batch)]
        prompts.note(batch, list(map(differs, picked)))
        place, seen = prompts.state(), seen + picked
    return seen


def test_rows_that_teach_get_most_of_the_time_and_the_others_still_come_back():
    counts = Counter(visits(lambda n: n < 10))
    assert min(counts[n] for n in range(10)) > 4 * max(counts[n] for n in range(10, 100))
    assert min(counts[n] for n in range(10, 100)) >= 2


def test_while_new_rows_teach_none_is_repeated():
    assert sorted(visits(lambda n: True, batches=10)) == list(range(100))


def test_without_revisiting_every_row_gets_the_same_time():
    assert set(Counter(visits(lambda n: n < 10, revisit=False)).values()) == {5}


def test_rows_that_are_given_in_order_stay_in_order():
    assert visits(lambda n: n < 10, batches=20, shuffle=False) == 2 * list(range(100))


def test_going_on_from_a_runs_adapter_takes_rows_that_it_has_not_seen(tiny, tmp_path):
    seen = []
    options = {"steps": 2, "check": False, "hooks": {"on_rollout_complete": lambda e, _: seen.append(e.row["prompt"])}}
    first = kit.train(letter_task(test=0, dev=0), tiny, output_dir=tmp_path / "a", **options)
    kit.train(letter_task(test=0, dev=0), adapter=first.path, output_dir=tmp_path / "b", **options)
    assert len(set(seen)) == 16
