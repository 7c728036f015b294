import random
import subprocess

import pytest

import kit
from kit.report.text import result_lines
from kit.training import evaluation
from kit.training.figures import as_played, compare, pass_at, sources_of_gain
from kit.training.intervals import paired_interval
from tests.tiny import letter_task, right_letter, tiny_policy


def records(*outcomes, **fields):
    return [
        {"row": {}, "success": bool(outcome), "reward": outcome or 0, "parts": {}, "tokens": 1, "turns": []}
        | {"lost": "outage" if outcome is None else None}
        | fields
        for outcome in outcomes
    ]


def replying(task, reply, cut_off=lambda row: False):
    """The records of a model that answers the task's test rows by a function."""
    replies = [reply(row) for row in task.test]
    return [
        {"row": row, "reward": step.reward, "parts": step.parts, "success": step.success, "lost": None, "tokens": 1}
        | {"cut_off": cut_off(row), "turns": [{"observation": row["prompt"], "reply": text}]}
        for row, text, step in zip(task.test, replies, task.grade(task.test, replies), strict=True)
    ]


def told(held_out, **info):
    return "\n".join(result_lines({"held_out": held_out} | info, None))


def test_the_interval_covers_the_true_gain_19_times_in_20():
    rng, covered = random.Random(0), 0
    for _ in range(500):
        pairs = rng.choices([(0, 1), (1, 0), (1, 1)], [0.2, 0.05, 0.75], k=200)
        low, high = paired_interval(*zip(*pairs, strict=True), range(200))
        covered += low <= 0.15 <= high
    assert 465 <= covered <= 487


def simulated_run(rng, problems, copies, lost, graded):
    """Every checkpoint is as good as the start, though each solves other problems. Is a gain claimed?"""
    sizes = [rng.choice(copies) for _ in range(problems)]
    ids = [number for number, size in enumerate(sizes) for _ in range(size)]

    def draw():
        return rng.expovariate(1) ** 2 if graded else float(rng.random() < 0.5)

    def test_scores(lost):
        # The worst kind of outage: it takes only the trained model's failures.
        scores = [draw() for _ in sizes]
        return [None if scores[number] < 0.5 and rng.random() < lost else scores[number] for number in ids]

    dev_rows = [{"seed": number} for number in range(12)]
    step = evaluation.choose({step: [draw() for _ in dev_rows] for step in (0, 10, 20, 30)}, dev_rows)
    base = test_scores(0)
    interval = paired_interval(base, test_scores(lost) if step else base, ids)
    return interval is not None and interval[0] > 0


@pytest.mark.parametrize(
    ("problems", "copies", "lost", "graded"),
    [
        (100, [1], 0, False),
        (4, [1], 0, False),
        (7, [20], 0, False),
        (20, [1, 1, 1, 20], 0, False),
        (60, [1], 0.5, False),
        (30, [1, 4], 0.3, False),
        (8, [1], 0, True),
        (30, [1, 4], 0.3, True),
    ],
)
def test_with_no_true_gain_at_most_one_run_in_twenty_claims_one(problems, copies, lost, graded):
    rng = random.Random(0)
    assert sum(simulated_run(rng, problems, copies, lost, graded) for _ in range(600)) <= 30


class FewQuestions:
    def reset(self, row):
        return f"Question {row['seed'] % 3}"

    def step(self, reply):
        return kit.Step(None, float(reply == "yes"), True, reply == "yes")


def test_seeds_that_give_one_problem_count_once(tiny, tmp_path):
    rows = [{"seed": seed} for seed in range(100)]
    task = kit.Task(rows, env=FewQuestions, grammar=["yes", "no"], max_new_tokens=4, test=40, dev=0)
    run = kit.train(task, tiny, steps=1, check=False, output_dir=tmp_path)
    held_out = run.summary()["held_out"]
    assert (held_out["n"], held_out["problems"], run.compare(run)["problems"]) == (40, 3, 3)


def test_seeds_that_open_alike_and_hide_a_state_stay_apart():
    opened = {"turns": [{"observation": "Pick a door."}]}
    assert as_played("abc", records(0, 0, 0, **opened), records(1, 1, 1, **opened)) == ["a", "a", "a"]
    assert as_played("abc", records(0, 0, 0, **opened), records(1, 0, 1, **opened)) == ["a", "b", "c"]


def test_copies_of_a_prompt_count_once():
    before, after = [0, 0, 0, 1, 1], [1, 1, 1, 1, 1]
    once = paired_interval(before, after, range(5))
    assert paired_interval(before * 40, after * 40, [*range(5)] * 40) == pytest.approx(once)
    assert once[0] < 0


def test_a_row_lost_in_any_scoring_counts_in_no_mean_and_is_shown():
    stages = {"base": records(0, 0, None, 0), "warm": records(1, 0, 0, 0), "trained": records(1, 1, 1, None)}
    result = compare(stages, range(4))
    assert (result["n"], result["base"], result["warm"], result["trained"]) == (2, 0, 0.5, 1)
    assert result["unscored"] == {"base": 1, "warm": 0, "trained": 1}


def test_no_gain_is_claimed_that_unscored_episodes_could_undo():
    base, trained = records(*[0] * 20, *[1] * 80), records(*[1] * 70, *[None] * 30)
    result = compare({"base": base, "trained": trained}, range(100))
    assert result["trained"] - result["base"] == pytest.approx(20 / 70)
    assert result["gain_ci"][0] < -0.1


@pytest.mark.parametrize(
    ("solved", "kept"),
    [({0: 10, 34: 46, 100: 42}, 100), ({0: 10, 34: 60, 100: 30}, 34), ({0: 60, 34: 30, 100: 30}, 0), ({5: 0}, 5)],
)
def test_the_last_checkpoint_is_left_only_on_evidence(solved, kept):
    rng = random.Random(0)
    scores = {step: rng.sample([1.0] * count + [0.0] * (64 - count), 64) for step, count in solved.items()}
    assert evaluation.choose(scores, [{"seed": number} for number in range(64)]) == kept


@pytest.mark.parametrize(("lost", "kept"), [(1, 3), (3, 0)])
def test_a_large_fall_counts_even_on_a_small_dev_split(lost, kept):
    scores = {0: [1.0] * 9 + [0.0], 3: [1.0] * (9 - lost) + [0.0] * (1 + lost)}
    assert evaluation.choose(scores, [{"seed": number} for number in range(10)]) == kept


def test_a_gain_that_is_all_length_is_called_so():
    base = records(*[0] * 100, cut_off=True) + records(*[1] * 261, *[0] * 39)
    trained = records(*[1] * 64, *[0] * 36, *[1] * 258, *[0] * 42)
    result = compare({"base": base, "trained": trained}, range(400)) | sources_of_gain(base, trained, range(400))
    assert result["cut_off"] == {"base": 0.25, "trained": 0}
    assert [result["finished"][key] for key in ("n", "base", "trained")] == [300, 0.87, 0.86]
    text = told(result | {"judges": {}})
    assert "GRPO added +15.3 points" in text
    assert "Length: +16.0 points came from the 100 rows" in text
    assert "On the 300 that it finished, success went from 87.0% to 86.0%" in text


def test_a_gain_that_is_all_format_is_called_so():
    def tagged(reply, answer):
        return float(reply == f"<sum>{answer}</sum>")

    task = kit.Task([{"prompt": f"{n} + 7?", "answer": str(n + 7)} for n in range(200)], [tagged], test=40)
    base = replying(task, lambda row: f"Adding 7 gives {row['answer']}." if row in task.test[:30] else "It is 2.")
    result = evaluation.held_out(None, task, base, [], replying(task, lambda row: f"<sum>{row['answer']}</sum>"))
    assert (result["base"], result["trained"], result["reformatted"]) == (0, 1, 30)
    assert "Format: +75.0 points" in told(result)


def test_grpo_is_credited_only_with_what_it_added_to_sft():
    task = letter_task(grammar=None, test=40)
    base, good = replying(task, lambda row: "?"), replying(task, lambda row: row["answer"])
    result = evaluation.held_out(None, task, base, good, good)
    assert result["gain_ci"][0] < 0 < result["total_gain_ci"][0]
    text = told(result, sft={"steps": 12, "demonstrations": 90}, guided={"episodes": 3, "of": 64})
    for expected in ("together added +100.0", "After SFT, GRPO added +0.0", "12 steps on 90", "3 of 64 training"):
        assert expected in text
    assert "GRPO added" not in told(
        evaluation.held_out(None, task, base, [], good), sft={"steps": 1, "demonstrations": 1}
    )


def test_a_graded_reward_is_reported_by_its_mean_and_its_parts():
    def letters(reply):
        return 0.09 * len(reply)

    def polite(reply):
        return 1.0

    task = letter_task(rewards=[polite, letters], grammar=None)
    result = evaluation.held_out(None, task, replying(task, lambda row: ""), [], replying(task, lambda row: "abcde"))
    assert [result[key] for key in ("base", "trained", "gain_ci", "constant")] == [None] * 4
    assert (result["reward"]["base"], result["reward"]["trained"]) == pytest.approx((1, 1.45))
    assert result["parts"]["letters"]["gain_ci"][0] > 0 > result["parts"]["polite"]["gain_ci"][0]
    assert "GRPO added +0.450 to the mean reward" in told(result)
    assert "success" not in told(result)


def test_a_judge_compares_in_pairs_and_its_own_scores_are_not_reported():
    def judge(completions):
        return [0.5] * len(completions)

    judge.relative = True
    judge.compare = lambda rows, before, after: [float(len(b) > len(a)) for a, b in zip(before, after, strict=True)]
    task = letter_task(rewards=[judge], grammar=None)
    trained = replying(task, lambda row: "longer" if row in task.test[:18] else "")
    result = evaluation.held_out(None, task, replying(task, lambda row: "short"), [], trained)
    assert result["judges"]["judge"]["base"]["win_rate"] == 0.9
    assert 0.5 < result["judges"]["judge"]["base"]["ci"][0] < 0.9
    assert "prefers the trained model to the untrained one in 90.0%" in told(result)
    assert "mean reward" not in told(result)


@pytest.fixture(scope="module")
def policy(tiny):
    return tiny_policy(tiny)


def test_a_task_of_one_prompt_is_scored_by_sampling(policy):
    rows = [{"prompt": "Write a strategy.", "seed": n, "answer": "yes"} for n in range(100)]
    task = letter_task(rows=rows)
    played = evaluation.score(policy, task, task.test, "Test")
    assert {record["turns"][0]["reply"] for record in played} == {"yes", "no"}
    result = evaluation.held_out(policy, task, played, [], played)
    assert (result["sampled"], result["problems"]) == (True, 20)


def test_the_figure_without_the_grammar_is_of_every_test_row(policy):
    task = letter_task(rewards=[right_letter], test=30)
    played = evaluation.score(policy, task, task.test, "Test")
    result = evaluation.held_out(policy, task, played, [], played)
    assert (result["without_grammar"]["n"], result["without_grammar"]["trained"]) == (30, 0)
    assert result["trained"] > 0.2
    assert "trained, no grammar 0.0%" in " ".join(told(result).split())


def test_pass_at_k_is_the_chance_that_k_draws_hold_a_success():
    assert pass_at(records(1, 0, 0, 0, 0, 0, 0, 0), 4) == pytest.approx({"1": 0.125, "2": 0.25, "4": 0.5})


def test_a_crash_is_a_failure_with_the_lowest_reward_of_any_stage():
    task = letter_task(rewards=[lambda reply: -float(len(reply))], grammar=None)
    base, trained = replying(task, lambda row: "long"), replying(task, lambda row: "no")
    trained[:10] = [record | {"failure": "timed out", "reward": -2.0} for record in trained[:10]]
    result = evaluation.held_out(None, task, base, [], trained)
    assert (result["n"], result["crashed"]["trained"], result["reward"]["trained"]) == (20, 10, -3)
    assert "counts as a failure" in told(result)


def test_programs_that_loop_stay_in_the_result_as_failures(policy):
    def passes(reply):
        if reply == "no":
            raise subprocess.TimeoutExpired(["python", "solution.py"], 2)
        return 1.0

    task = letter_task(rewards=[passes], test=40)
    played = evaluation.score(policy, task, task.test, "Test")
    result = evaluation.held_out(policy, task, played, [], played)
    looping = sum(record["turns"][0]["reply"] == "no" for record in played)
    assert 0 < looping < 40
    assert (result["n"], result["crashed"]["trained"], result["trained"]) == (40, looping, (40 - looping) / 40)


def test_a_right_answer_that_became_a_wrong_one_is_no_gain_in_format():
    def played(reply, success):
        scored = {"success": success, "reward": float(success), "lost": None, "parts": {}, "tokens": 1}
        return [scored | {"row": {"answer": "no"}, "turns": [{"reply": reply}]}]

    found = [sources_of_gain(played("no", False), played(reply, True), [0]) for reply in ("yes", "<a>no</a>")]
    assert [own["reformatted"] for own in found] == [0, 1]
