import pytest

import kit
from kit.training.preflight.checks import check_task
from tests.tiny import Echo, echo_task, letter_task, right_letter

NUMBERS = [{"prompt": f"Say {n} plus one.", "answer": str(n + 1)} for n in range(300)]


def sums(*rewards, rows=NUMBERS, **options):
    return kit.Task(rows, list(rewards), **{"max_new_tokens": 6} | options)


def upside_down(completion, answer):
    return float(completion != answer)


def only_the_tags(completion):
    return float(completion.startswith("<answer>") and completion.endswith("</answer>"))


def contains(completion, answer):
    return float(answer in completion)


def contained(completion, answer):
    return float(completion in answer)


def text_against_number(completion, answer):
    return float(completion == int(answer))


def crashes_on_junk(completion, answer):
    return float(int(completion) == int(answer))


def not_a_number(completions):
    return [float("nan")] * len(completions)


def one_short(completions):
    return [1.0] * (len(completions) - 1)


def wrong_column(completion, solution):
    return 1.0


def judge_is_down(completion):
    raise ConnectionError


def no_else(completion, answer):
    return 1.0 if completion == answer else None


def in_tags(completion, answer):
    return float(f"<answer>{answer}</answer>" in completion)


class Silent(Echo):
    def step(self, reply):
        return kit.Step(None, len(reply), True)


class NeverSucceeds(Echo):
    def expert(self):
        return "letters"

    def step(self, reply):
        return kit.Step(None, 1.0, True, success=False)


BROKEN = {
    "the sign is wrong": (lambda: sums(upside_down), "stop", "gold", "upside_down"),
    "only the format is paid": (lambda: sums(only_the_tags), "stop", "constant", "only_the_tags"),
    "a hedge is paid": (lambda: sums(contains), "warning", "cheap reward", "hedge"),
    "an empty reply is paid": (lambda: sums(contained), "stop", "cheap reward", "empty reply"),
    "the prompt gives it away": (
        lambda: sums(contains, rows=[row | {"prompt": f"Say {row['answer']}."} for row in NUMBERS]),
        *("warning", "cheap reward", "echoed"),
    ),
    "one answer is nearly always right": (
        lambda: sums(right_letter, rows=[row | {"answer": "no" if n % 30 else "yes"} for n, row in enumerate(NUMBERS)]),
        *("warning", "cheap reward", "always 'no'"),
    ),
    "text is compared with a number": (lambda: sums(text_against_number), "warning", "gold", "text_against_number"),
    "the reward crashes": (lambda: sums(crashes_on_junk), "stop", "crash", "crashes_on_junk"),
    "the reward is NaN": (lambda: sums(not_a_number), "stop", "crash", "not_a_number"),
    "the list is short": (lambda: sums(one_short), "stop", "crash", "one_short"),
    "the column is missing": (lambda: sums(wrong_column), "stop", "crash", "solution"),
    "the judge is down": (lambda: sums(judge_is_down), "stop", "outage", "judge_is_down"),
    "a wrong answer gets None": (lambda: sums(no_else), "stop", "gold", "no_else returns None"),
    "the format counts as success": (lambda: sums(in_tags, success=only_the_tags), "stop", "success", "only_the_tags"),
    "the grammar bars an answer": (lambda: letter_task(grammar=["yes", "nay"]), "warning", "grammar", "'no'"),
    "a listed reply cannot fit": (lambda: letter_task(grammar=["yes", "no", "perhaps"]), "stop", "grammar", "perhaps"),
    "the outcome is never told": (lambda: echo_task(env=Silent), "ok", "success", "success=True or False"),
    "test rows leak": (lambda: sums(right_letter, test=NUMBERS[:50], dev=0), "stop", "leak", "50 of the 50"),
    "success is never given": (lambda: echo_task(env=NeverSucceeds), "stop", "gold", "NeverSucceeds"),
    "the task is too hard": (lambda: sums(right_letter, grammar="[a-z]{3}"), "stop", "spread", "right_letter gives 0"),
    "replies are cut off": (
        lambda: sums(kit.rewards.math_answer, settings={"guidance": False}),
        *("stop", "spread", "max_new_tokens=6. Raise max_new_tokens if"),
    ),
    "prompts are too long": (
        lambda: letter_task(rows=[{"prompt": f"{n} " + "q" * 2100, "answer": ["yes", "no"][n % 2]} for n in range(40)]),
        *("stop", "long prompts", "40 of"),
    ),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_each_fault_is_caught_with_its_cause(tiny, fault):
    build, level, topic, culprit = BROKEN[fault]
    report = kit.check(build(), tiny)
    assert any((f.level, f.topic) == (level, topic) and culprit in f.message for f in report.findings), report
    assert not (level == "stop" and report.ok)


def test_sampling_that_makes_every_reply_equal_is_caught(tiny):
    report = kit.check(letter_task(), tiny, config={"top_k": 1}, guidance=False)
    assert not report.ok
    assert "replies are all the same" in repr(report)


def test_answers_that_are_never_sampled_point_to_sft_and_with_it_end_the_search(tiny):
    task = sums(kit.rewards.exact_match, grammar="[a-z]{3}|[0-9]{1,3}", settings={"guidance": False})
    assert "warm_start=True" in repr(kit.check(task, tiny))
    assert "no group of 4 differs" in repr(kit.check(task, tiny, warm_start=True))


def test_a_mastered_task_gets_a_warning_and_the_next_level(tiny):
    rows = [{"prompt": f"q{n}"} for n in range(20)]
    report = kit.check(kit.Task(rows, lambda completion: 1.0, grammar=["yes", "no"], harder='level="hard"'), tiny)
    assert report.ok
    assert 'Try level="hard"' in repr(report)


def test_train_stops_before_it_trains_and_starts_once_the_fault_is_mended(tiny, tmp_path):
    with pytest.raises(kit.KitError, match="upside_down"):
        kit.train(letter_task(rewards=[upside_down]), tiny, output_dir=tmp_path, steps=1)
    assert kit.train(letter_task(), tiny, output_dir=tmp_path, steps=1).summary()["steps"] == 1


@pytest.mark.parametrize(
    "build",
    [
        *(lambda level=level: kit.tasks.ad_review(level) for level in ("easy", "medium", "hard")),
        lambda: sums(kit.rewards.math_answer, (kit.rewards.length_penalty(50, 200), 0.1), test=100),
        lambda: sums(crashes_on_junk, grammar="[0-9]{1,4}", test=100),
        lambda: sums(lambda completion, answer, trainer_state: float(completion == answer), test=100),
        lambda: sums(kit.rewards.exact_match, test=100),
        lambda: sums(in_tags, (only_the_tags, 0.2), test=100),
    ],
)
def test_sound_tasks_raise_no_alarm(build):
    assert {finding.level for finding in check_task(build()).findings} == {"ok"}
