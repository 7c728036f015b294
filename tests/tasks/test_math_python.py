import itertools
import json
import math
import re
from fractions import Fraction

import pytest

import kit
from kit import Sandbox
from kit.envs.rollouts import play_fixed
from kit.tasks import math_python
from kit.tasks.common import data_file
from kit.tasks.maths import data
from kit.tasks.maths.problems import LEVELS, generate, solved

ROW = {"prompt": "What is 6 times 7?", "answer": "42"}


@pytest.fixture(autouse=True)
def few_problems(monkeypatch, request):
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(data, "TRAIN_PROBLEMS", 48)


def call(code):
    return f"<tool_call>{code}</tool_call>"


def play(*pieces, **options):
    replies = iter(pieces)
    return play_fixed(math_python("medium", test_cases=1, dev_split=0, **options), ROW, lambda env, row: next(replies))


def outputs(episode):
    return [re.fullmatch(r"\n```output\n(.*)\n```\n", turn.observation, re.S)[1] for turn in episode.turns[1:]]


def write_rows(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return str(path)


def sums(numbers, key="problem"):
    return [{key: f"Add {n} and 1.", "answer": f"One more is {n + 1}.\n#### {n + 1:,}"} for n in numbers]


def test_calls_share_variables_and_the_reply_goes_on():
    episode = play(
        f"First: {call('x = 6')}", call("import sympy\nx * sympy.Integer(7)") + "\n", r"So it is \boxed{42}."
    )
    assert outputs(episode) == ["(Nothing was printed.)", "42"]
    assert [turn.paused for turn in episode.turns] == [True, True, False]
    assert episode.success
    assert episode.parts == {"accuracy": 1.0, "code_format": 0.1}
    assert "NameError" in outputs(play(call("x"), ""))[0]


@pytest.mark.parametrize(
    "piece",
    [
        call("\n  x = 6\n  print(x * 7)\n"),
        call("\n```python\nprint(6 * 7)\n```\n"),
        call(json.dumps({"name": "python", "arguments": {"code": "print(6 * 7)"}})),
        "I write <tool_call> and then code. " + call("6 * 7"),
        "<think>" + call("6 * 7"),
    ],
)
def test_the_usual_ways_to_write_a_call_all_run(piece):
    assert outputs(play(piece, "")) == ["42"]


@pytest.mark.parametrize(
    ("piece", "said"),
    [
        (call("import time\nend = time.time() + 30\nwhile time.time() < end: pass"), "time limit"),
        (call("bytes(600 * 2**20)[0]"), "memory limit"),
        (call("for _ in range(300): print('x' * 10000)"), "printed too much"),
        (call("import os\nfor _ in range(4):\n    if not os.fork(): os._exit(0)"), "no processes"),
        (call("import sys; sys.exit(0)"), "SystemExit"),
        ("6 * 7</tool_call>", "Nothing was run"),
    ],
)
def test_a_failed_call_is_an_observation_and_earns_nothing(piece, said):
    episode = play(piece, r"\boxed{42}", seconds=0.5)
    assert said in outputs(episode)[0]
    assert episode.parts == {"accuracy": 1.0, "code_format": 0.0}


@pytest.mark.parametrize("weights", [None, {"accuracy": 0.1, "code_format": 1.0}])
def test_code_pays_nothing_without_the_right_answer(weights):
    def reward(*pieces):
        return play(*pieces, rewards=weights).reward

    assert reward(call("6 * 7"), r"\boxed{42}") > reward(r"\boxed{42}") > 0
    assert reward("```output\n42\n```\n" + r"\boxed{42}") == reward(r"\boxed{42}")
    assert reward(call("6 * 6"), r"\boxed{36}") == 0
    assert reward(call(r"print('\\boxed{42}')"), "Done.") == 0
    assert reward(call("6 * 7"), r"\boxed{36} or \boxed{42}") == 0
    assert reward("<tool_call>print(42)") == 0


def test_a_reward_that_is_left_out_is_not_paid():
    assert play(call("6 * 7"), r"\boxed{42}", rewards={"accuracy": 2}).parts == {"accuracy": 2}


def test_the_limits():
    episode = play(call("'x' * 99"), call("2"), call("3"), r"\boxed{42}", max_calls=2, output_chars=5)
    assert outputs(episode) == ["'xxxx\n[Output cut at 5 characters.]", "2", "No calls are left. Give your answer."]
    assert episode.success
    endless = play(*[call("1")] * 99)
    assert outputs(endless).count("1") == 50
    assert (len(endless.turns), endless.success) == (52, False)


def test_with_the_tool_off_nothing_runs_and_the_problems_are_the_same(monkeypatch):
    monkeypatch.delattr(Sandbox, "run")
    episode = play(call("6 * 7") + r" \boxed{42}", tool=False)
    assert (len(episode.turns), episode.reward) == (1, 1)
    assert "tool_call" not in str(episode.turns[0].observation)
    on, off = (math_python("easy", tool=tool) for tool in (True, False))
    assert (on.test, off.stop) == (off.test, ())


def test_a_broken_sandbox_leaves_the_episode_unscored(monkeypatch):
    def broken(self, code):
        raise kit.EnvUnavailable("no worker")

    monkeypatch.setattr(Sandbox, "run", broken)
    assert play(call("6 * 7"), r"\boxed{42}").lost == "no worker"


@pytest.mark.parametrize("level", LEVELS)
def test_generated_problems_repeat_by_seed_share_none_and_the_expert_solves_them(level):
    task = math_python(level, test_cases=24)
    assert task.train == math_python(level, test_cases=1).train != math_python(level, test_cases=1, seed=1).train
    assert all(play_fixed(task, row, lambda env, row: env.expert()).reward == 1.1 for row in task.test)
    splits = [generate(96, level, split, seed) for seed, split in enumerate(["train", "dev", "test"])]
    assert len({row["expert_code"] for rows in splits for row in rows}) == 3 * 96
    assert all(int(row["answer"]) >= 0 for rows in splits for row in rows)


def test_the_easy_level_holds_out_its_numbers_and_only_its_words_tell_the_operation():
    def pairs(rows):
        return {tuple(sorted(map(int, re.findall(r"\d+", row["prompt"])))) for row in rows}

    task = math_python("easy", test_cases=48)
    assert not pairs(generate(2400, "easy", "train", 0)) & pairs(generate(200, "easy", "test", 0))
    assert all(large % small == 0 for small, large in pairs(task.test))
    rates = [sum(play_fixed(task, row, policy).success for row in task.test) / 48 for policy in task.baselines.values()]
    assert max(rates) == 0.25
    env = task.env()
    env.reset(task.test[0])
    assert env.expert() in task.grammar_for(env)
    assert len(task.grammar_for(env)) == 8
    env.step(env.expert())
    assert re.fullmatch(task.grammar_for(env), env.expert())


def test_the_expressions_agree_with_their_wordings():
    """Each is worked out again, the slow way, with small numbers."""
    a, b, c, k, m, n = 200, 14, 9, 3, 5, 4
    grid = list(itertools.product(range(1, 15), repeat=2))
    coins = itertools.product(range(30), repeat=3)
    paths = itertools.combinations(range(m + k + n), n)
    digits = "2202011"
    assert int(digits, k) == math.comb(b, m)
    expected = [
        *(830, 1744 - 193 * 9, 223, 9126 - 814, 194 * 8 * 5, 14 * 200 + 5 * 91, 2660 - 106, 630 + 5400 - 800),
        sum(sum(x % d == 0 for d in (k, m, b)) == 1 for x in range(1, a + 1)),
        (b ** (c**m) + 24) % a,
        sum(sum(step < 2 * k for step in ups) != k for ups in paths) % a,
        sum(b * x + c * y + z == a and z <= m for x, y, z in coins),
        4 * sum(k * x * x + m * y * y < a for x, y in grid),
        len({Fraction(p, q) for p, q in grid if Fraction(1, m) < Fraction(p, q) < Fraction(1, k)}),
        sum(map(int, digits)),
        sum(sum(roll) == m + n for roll in itertools.product(range(1, k + 1), repeat=m)) % a,
    ]
    numbers = {"a": a, "b": b, "c": c, "k": k, "m": m, "n": n}
    levels = data_file("maths/problems.yaml")["levels"]
    solutions = [kind["solution"].format(**numbers) for kind in levels["medium"] + levels["hard"]]
    assert [int(solved(solution)["answer"]) for solution in solutions] == expected


def test_a_dataset_with_its_own_columns_prompts_and_examples(tmp_path, capsys):
    rows = [*sums(range(990, 1090), "body"), {"body": "Unanswered?", "answer": ""}]
    (tmp_path / "shots.txt").write_text("One and one: \\boxed{2}\n")
    options = {"dataset": write_rows(tmp_path / "sums.jsonl", rows), "input_key": "body", "dev_split": 15}
    task = math_python(
        **options,
        instructions="Like so: {examples} Use \\boxed{}.",
        template="Question: {question} \\boxed{}",
        examples=str(tmp_path / "shots.txt"),
    )
    assert "Left out 1 of the 101 rows" in capsys.readouterr().err
    assert (len(task.train), len(task.dev), len(task.test)) == (65, 15, 20)
    assert (task.max_new_tokens, task.small, task.name) == (5000, None, "math-python (sums)")
    assert task.env().reset(task.train[0]) == [
        {"role": "system", "content": "Like so: One and one: \\boxed{2} Use \\boxed{}."},
        {"role": "user", "content": f"Question: {task.train[0]['prompt']} \\boxed{{}}"},
    ]
    for row in task.test:
        number = int(re.search(r"\d+", row["prompt"])[0])
        judged = [play_fixed(task, row, lambda env, row, n=n: f"\\boxed{{{n}}}").success for n in (number, number + 1)]
        assert judged == [False, True]
    again, other = math_python(**options), math_python(**options, seed=1)
    assert task.dev == again.dev != other.dev
    assert task.test == other.test


def test_a_test_set_of_its_own_is_kept_out_of_training(tmp_path):
    train, test = (
        write_rows(tmp_path / "a.jsonl", sums(range(50))),
        write_rows(tmp_path / "b.jsonl", sums(range(45, 55))),
    )
    task = math_python(dataset=train, test_dataset=test, dev_split=0)
    assert (len(task.train), len(task.test)) == (45, 10)


def test_gsm8k_has_its_own_test_split_and_no_expert_that_only_guesses(monkeypatch):
    import datasets

    def hub(name, subset, split):
        assert (name, subset) == ("openai/gsm8k", "main")
        return datasets.Dataset.from_list(sums({"train": range(100), "test": range(1000, 1300)}[split], "question"))

    monkeypatch.setattr(datasets, "load_dataset", hub)
    task = math_python(dataset="openai/gsm8k")
    assert (task.name, len(task.train), len(task.dev), len(task.test)) == ("math-python (gsm8k)", 90, 10, 200)
    assert all(re.search(r"\d{4}", row["prompt"]) for row in task.test)
    env = task.env()
    env.reset(task.train[0])
    assert env.expert() is None


def test_the_default_is_medium_and_only_a_small_model_gets_the_easy_level_and_its_settings():
    task = math_python(rewards={"accuracy": 3})
    assert (task.name, len(task.dev), task.model) == ("math-python (medium)", 64, None)
    assert set(task.settings) - {"steps"} == set(math_python("easy").settings) == {"temperature_schedule"}
    small = task.small()
    assert (small.name, small.settings["choice_entropy"]) == ("math-python (easy)", 0.04)
    assert play_fixed(small, small.test[0], lambda env, row: env.expert()).reward == 3


def test_the_expert_plans_calls_python_and_boxes_what_it_printed():
    task = math_python("medium", test_cases=1)
    episode = play_fixed(task, task.test[0], lambda env, row: env.expert())
    first, last = (turn.text for turn in episode.turns)
    assert re.fullmatch(r"The goods cost .+\n<tool_call>\ngoods = .+\nprint\(.+\)\n</tool_call>", first)
    assert last == rf"The answer is \boxed{{{outputs(episode)[0]}}}."


def test_a_dataset_out_of_reach_is_refused(monkeypatch):
    import datasets

    def offline(*arguments, **keywords):
        raise ConnectionError("no route")

    monkeypatch.setattr(datasets, "load_dataset", offline)
    with pytest.raises(kit.KitError, match="no route"):
        math_python(dataset="someone/sums")


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"level": "brutal"}, "easy, medium, hard"),
        ({"dataset": "a.csv"}, "one or the other"),
        ({"level": None, "input_key": "problem"}, "needs a dataset"),
        ({"rewards": {"acuracy": 1}}, "code_format"),
        ({"rewards": {"code_format": 1}}, "nothing to learn"),
        ({"rewards": {"accuracy": -1}}, "0 or more"),
        ({"template": "Solve {problem}"}, "{question}"),
        ({"examples": "missing.txt"}, "cannot be read"),
        ({"max_calls": 0}, "above 0"),
        ({"seconds": None}, "above 0"),
        ({"temp_b": 0}, "above 0"),
        ({"dev_split": 1.5}, "share"),
        ({"temp_a_step": 200}, "earlier"),
        ({"tool": "no"}, "True or False"),
    ],
)
def test_bad_options_are_refused(options, said):
    with pytest.raises(kit.KitError, match=re.escape(said)):
        math_python(**{"level": "easy"} | options)


def test_training_follows_the_temperature_and_never_trains_on_output(tiny, tmp_path):
    from kit.engine.learners import sequences_of
    from tests.tiny import tiny_tokenizer

    schedule = {"temp_a_step": 1, "temp_a": 2.0, "temp_b_step": 3, "temp_b": 0.5}
    task = math_python("easy", test_cases=2, dev_split=0, **schedule)
    episodes = []
    run = kit.train(
        task,
        tiny,
        output_dir=tmp_path,
        steps=5,
        group_size=2,
        prompts_per_step=1,
        check=False,
        hooks={"on_rollout_complete": lambda rollout, index: episodes.append(rollout)},
    )
    assert [row["temperature"] for row in run.metrics] == [2.0, 2.0, 1.25, 0.5, 0.5]
    assert max(row["sampler_gap"] for row in run.metrics) < 1e-3
    decode = tiny_tokenizer().decode
    assert len(episodes) == 10
    for episode in episodes:
        code, answer = episode.turns
        printed = eval(re.fullmatch(r"<tool_call>print\((\d+ \S+ \d+)\)</tool_call>", code.text)[1])
        (sequence,) = sequences_of(episode, [True] * episode.length, 0)
        assert decode(sequence.ids).endswith(
            f"assistant\n{code.text}\n```output\n{printed}\n```\n{answer.text}<|im_end|>"
        )
        trained = decode([sequence.ids[target.position] for target in sequence.targets])
        assert trained == f"{code.text}{answer.text}<|im_end|>"
    without = kit.Run.open(tmp_path).evaluate(task=math_python("easy", test_cases=2, tool=False))["held_out"]
    assert 0 < without["tokens"]["trained"] < run.summary()["held_out"]["tokens"]["trained"]


def test_sampled_episodes_side_by_side_each_keep_their_own_variables(tiny):
    from kit.training.evaluation import score
    from tests.tiny import tiny_policy

    task = math_python("medium", test_cases=6, instructions="")

    def dictated(env):
        """The grammar stands in for a model that can write code."""
        if len(env.outputs) == 2:
            return [rf"\boxed{{{env.outputs[1]}}}"]
        return [call("x" if env.outputs else f"x = {env.row['answer']}")]

    task.grammar = dictated
    records = score(tiny_policy(tiny), task, task.test, "test")
    assert [(len(record["turns"]), record["reward"]) for record in records] == [(3, 1.1)] * 6


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1])
def test_a_small_pretrained_model_gains(seed, tmp_path):
    run = kit.train(math_python("easy"), "HuggingFaceTB/SmolLM2-135M-Instruct", output_dir=tmp_path, seed=seed)
    result = run.summary()["held_out"]
    print(result, run.evaluate(task=math_python("easy", tool=False))["held_out"])
    assert result["n"] == 200
    assert result["gain_ci"][0] > 0
    assert result["trained"] >= max(result["base"], result["constant"]) + 0.1
