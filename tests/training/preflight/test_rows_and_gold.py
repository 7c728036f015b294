import re

import pytest

import kit
from kit.engine.sampling.chat import Chat
from kit.rewards import choice_match, exact_match, math_answer, regex_format
from kit.training.preflight.checks import check_task
from kit.training.preflight.rows import check_grammar_fits, check_rows
from tests.tiny import letter_task, tiny_tokenizer

NUMBERS = [{"prompt": f"Say {n} plus one in <sum></sum>.", "answer": str(n + 1)} for n in range(230)]


def stops(task):
    return {finding.topic: finding.message for finding in check_task(task).findings if finding.level == "stop"}


def tagged(reply):
    return float(bool(re.search("<answer>.+</answer>", reply)))


def solves(reply, target, nums):
    found = re.search(r"<answer>(\d+)\+(\d+)</answer>", reply)
    terms = sorted(map(int, found.groups())) if found else []
    return float(terms == nums and sum(terms) == target)


def in_sum(reply, answer):
    return 2.0 * (f"<sum>{answer}</sum>" in reply)


def final_only(reply, answer):
    return float(reply == answer.partition("#### ")[2])


@pytest.mark.parametrize("rewards", [[tagged, solves], [tagged]])
def test_a_column_found_unaided_is_no_reply(rewards):
    rows = kit.load_rows(
        [{"prompt": f"Reach {2 * n + 5}.", "target": 2 * n + 5, "nums": [n, n + 5]} for n in range(60)]
    )
    task = kit.Task(rows, rewards)
    assert not stops(task)
    assert task.gold_reply(rows[0]) is None


@pytest.mark.parametrize(
    ("rewards", "answer", "reply"),
    [
        ([exact_match], "{}", "1"),
        ([math_answer], "Add.\n#### {}", r"\boxed{1}"),
        ([regex_format("<answer>.*</answer>"), exact_match], "{}", "<answer>1</answer>"),
        ([tagged, in_sum], "{}", "<sum>1</sum>"),
        ([final_only], "Add.\n#### {}", "1"),
        ([lambda reply, answer: float(reply != answer)], "{}", None),
    ],
)
def test_a_gold_reply_is_one_that_the_rewards_accept(rewards, answer, reply):
    rows = [row | {"answer": answer.format(row["answer"])} for row in NUMBERS]
    assert kit.Task(rows, rewards).gold_reply(rows[0]) == reply


def test_a_gold_reply_obeys_the_grammar():
    task = letter_task(grammar=["yes", "nay"])
    assert [task.gold_reply({"prompt": "?", "answer": answer}) for answer in ("yes", "no")] == ["yes", None]


def test_a_split_that_leaves_little_to_train_on_is_stopped():
    assert "only 7 of the 230 rows" in stops(kit.Task(NUMBERS, exact_match, test=200))["train size"]


def test_near_duplicates_among_given_test_rows_are_a_leak():
    test = [row | {"prompt": row["prompt"].upper() + "!"} for row in NUMBERS[:50]]
    assert "50 of the 50" in stops(kit.Task(NUMBERS, exact_match, test=test, dev=0))["leak"]


def test_a_few_training_rows_that_repeat_given_test_rows_are_left_out():
    task = kit.Task(NUMBERS[:135], exact_match, test=NUMBERS[130:], dev=0)
    assert (task.train, task.test) == (NUMBERS[:130], NUMBERS[130:])


def test_a_passage_that_nobody_sees_is_stopped_unless_a_reward_reads_it():
    rows = [{"prompt": f"Who is {n}?", "passage": f"Bo is {n}."} for n in range(50)]
    assert '"passage"' in stops(kit.Task(rows, lambda reply: len(reply)))["unseen"]
    assert not stops(kit.Task(rows, lambda reply, passage: reply in passage))
    assert not stops(kit.Task(rows, lambda completions, **columns: list(map(len, columns["passage"]))))


def test_options_from_load_rows_raise_no_alarm():
    rows = [
        {"question": f"Which is {n}?", "options": [f"v{n + n % 2}", f"v{n + 2}"], "answer": n % 2} for n in range(50)
    ]
    task = kit.Task(kit.load_rows(rows), choice_match)
    assert not stops(task)
    assert task.gold_reply(task.train[0]) == "AB"[task.train[0]["answer"]]


def test_a_listed_reply_must_fit():
    task, chat = letter_task(grammar=["yes", "quite unlikely"]), Chat(tiny_tokenizer())
    needed = len(chat.encode("quite unlikely")) + 1
    [finding] = check_grammar_fits(task, chat, 4)
    assert finding.level == "stop" and f"Raise that to {needed}" in finding.message
    assert not list(check_grammar_fits(task, chat, needed))


def in_its_own_tags(completions, answer, **kwargs):
    return [5.0 if f"<FINAL>{gold}</FINAL>" in text else -2.5 for text, gold in zip(completions, answer, strict=True)]


def after_the_working(reply, answer):
    return 5.0 * reply.endswith(f"<done><sum>{answer}</sum>") + (f"<sum>{answer}" in reply)


@pytest.mark.parametrize(
    ("reward", "asked"), [(in_its_own_tags, "Add one."), (after_the_working, "Work, write <done>, then <sum></sum>.")]
)
def test_a_reward_with_tags_of_its_own_raises_no_alarm(reward, asked):
    rows = [{"prompt": f"{n}. {asked}", "answer": str(n + 1)} for n in range(600)]
    assert {finding.level for finding in check_task(kit.Task(rows, [tagged, reward])).findings} == {"ok"}


@pytest.mark.parametrize(("second", "warned"), [("no", True), ("Yes", False)])
def test_one_prompt_with_different_answers_is_named(second, warned):
    rows = [{"prompt": f"Is {n} fine?", "answer": "yes"} for n in range(50)]
    rows += [{"prompt": f"IS {n} FINE? ", "answer": second} for n in range(5)]
    findings = check_rows(kit.Task(rows, kit.rewards.exact_match))
    assert any("different answers" in finding.message for finding in findings) == warned


@pytest.mark.parametrize(
    "wording",
    [
        {"template": "Billing or delivery? {text}"},
        {"template": "{text}\nName the queue for this ticket."},
        {"examples": [{"text": "Where is my parcel?", "answer": "delivery"}]},
    ],
)
def test_demonstrations_must_be_worded_as_the_prompts_are(wording):
    def stops(demonstrations):
        task = kit.Task(kit.load_rows(rows[10:], **wording), kit.rewards.exact_match, demonstrations=demonstrations)
        return [finding.level for finding in check_rows(task) if finding.topic == "demonstrations"]

    rows = [{"text": f"{n} euros are owed, order {7 * n}", "answer": ["billing", "delivery"][n % 2]} for n in range(60)]
    assert (stops(rows[:10]), stops(kit.load_rows(rows[:10], **wording))) == (["stop"], [])
