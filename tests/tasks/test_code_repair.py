import json
import os
from collections import Counter, defaultdict
from itertools import groupby

import pytest

import kit
from kit.engine.shapes import CPU_MODEL
from kit.envs import read_calls, tool_call
from kit.envs.rollouts import play_fixed
from kit.tasks.repair import grading
from kit.tasks.repair.env import write_call
from kit.tasks.repair.expert import next_edit
from kit.tasks.repair.programs import projects
from kit.tasks.repair.rows import LEVELS, programs, rows_of
from kit.training.preflight.checks import check_task
from tests.tiny import tiny_model

SPLITS = ("train", "dev", "test")
VARIABLES = ("MODEL", "MAX_SEQ_LEN", "OUTPUT_DIR", "TRAIN_STEPS", "BATCH_SIZE", "NUM_GEN", "LR", "TASK_FILTER")
T4 = kit.Hardware(name="Tesla T4", vram_gib=14.7, capability=(7, 5))
EVERY_PROJECT = [program for split in ("train", "dev", "test") for program in projects(split)]
# `median` does not sort, and `variance` divides by the wrong count. The other two functions are right.
ROW = {"level": "hard", "program": "statistics", "faults": [3, 8]}
MEND_MEDIAN = write_call("edit_file", path="centre.py", old="list(values)", new="sorted(values)")
MEND_VARIANCE = write_call("edit_file", path="main.py", old="/ len(values)", new="/ (len(values) - 1)")
RUN_TESTS = write_call("run_tests")


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)


def play(*replies, **options):
    env = kit.tasks.code_repair("hard", test_cases=1, **options).env()
    env.reset(ROW)
    return [env.step(reply) for reply in replies]


def total(steps):
    return sum(step.reward for step in steps)


def with_code(code):
    """An edit that keeps both faults, and adds this to the end of main.py."""
    broken = programs()["statistics"].files(ROW["faults"])["main.py"]
    return write_call("edit_file", path="main.py", content=f"{broken}\n{code}\n")


def test_there_are_over_800_distinct_faults_in_over_70_projects():
    broken = {str(program.files([index])) for program in EVERY_PROJECT for index in range(len(program.faults))}
    assert (len(EVERY_PROJECT), len(broken)) == (72, 877)


@pytest.mark.parametrize("program", EVERY_PROJECT, ids=lambda program: program.name)
def test_every_fault_fails_its_functions_test_on_more_calls_than_the_one_shown(program):
    right = grading.answers(program, program.files())
    assert {verb for own in right for verb, _ in own} == {"gave"}
    for index, fault in enumerate(program.faults):
        place = [test.function for test in program.tests].index(fault.function)
        found = grading.answers(program, program.files([index]))
        assert sum(a != b for a, b in zip(found[place], right[place], strict=True)) >= 3, fault


def test_splits_share_no_program_and_rows_do_not_repeat():
    homes = defaultdict(set)
    for level in LEVELS:
        for split in SPLITS:
            rows = rows_of(level, split, 0)
            assert len({str(programs()[row["program"]].files(row["faults"])) for row in rows}) == len(rows)
            for row in rows:
                # A one-liner's name starts with its shape's.
                homes[row["program"].partition(":")[0]].add(split)
    assert {len(splits) for splits in homes.values()} == {1}
    assert {len(kit.tasks.code_repair(level).test) for level in (*LEVELS, "all")} == {200}


def test_a_seed_repeats_and_leaves_the_held_out_rows_alone():
    first, again, other = (kit.tasks.code_repair("hard", seed=seed) for seed in (1, 1, 2))
    assert first.train == again.train != other.train
    assert (first.dev, first.test) == (other.dev, other.test)


@pytest.mark.parametrize(("level", "shapes"), [("medium", {(1, 1), (2, 1)}), ("hard", {(2, 2), (3, 2)})])
def test_levels_rise_to_faults_on_several_lines_of_several_files(level, shapes):
    seeded = [[programs()[row["program"]].faults[n] for n in row["faults"]] for row in rows_of(level, "test", 0)]
    assert {(len(faults), len({fault.path for fault in faults})) for faults in seeded} == shapes


@pytest.mark.parametrize("level", [*LEVELS, "all"])
def test_the_expert_mends_held_out_rows_and_the_preflight_finds_nothing(level):
    task = kit.tasks.code_repair(level)
    for row in task.test[::10]:
        episode = play_fixed(task, row, lambda env, row: env.expert())
        assert episode.success
        assert episode.reward == pytest.approx(1.3 - 0.01 * max(0, len(episode.turns) - 3))
    assert {finding.level for finding in check_task(task).findings} == {"ok"}


def test_the_expert_reads_cites_a_failing_call_and_mends_one_line_a_turn():
    turns = play_fixed(kit.tasks.code_repair("hard", test_cases=1), ROW, lambda env, row: env.expert()).turns
    calls = [call for turn in turns for call in read_calls(turn.text)]
    assert [call.name for call in calls] == ["read_file", "edit_file", "edit_file"]
    assert calls[1].arguments == {"path": "centre.py", "old": "ranked = list(values)", "new": "ranked = sorted(values)"}
    assert turns[1].text.startswith("median([") and "The middle value" in turns[1].text


@pytest.mark.parametrize("level", ["medium", "hard"])
def test_some_training_rows_open_after_a_wrong_edit_and_the_expert_tries_again(level):
    task = kit.tasks.code_repair(level)
    assert not any("tried" in row for row in task.dev + task.test)
    # In the last, the other fault would cancel the first.
    rows = [row for row in task.train if "tried" in row][:24]
    for row in [*rows, {"level": "medium", "program": "plane geometry", "faults": [9, 11], "tried": [7]}]:
        episode = play_fixed(task, row, lambda env, row: env.expert())
        *_, wrong, answer = episode.turns[0].observation
        (edit,) = (call["function"]["arguments"] for call in wrong["tool_calls"])
        assert (wrong["tool_calls"][0]["function"]["name"], answer["role"]) == ("edit_file", "tool")
        assert episode.success
        assert episode.reward > 1.2
        replies = [turn.text for turn in episode.turns]
        if edit["old"] != edit["new"]:
            assert "I undo it" in replies.pop(0)
        assert "that I have not tried" in replies[0]
        assert read_calls(replies[0])[0].arguments != edit
    assert {len(row["tried"]) for row in rows} == {1, 2}


@pytest.mark.parametrize("new", ["sorted(list(values))", "values[:]", "(", "sorted(values)[1:]\n    ranked += []"])
def test_the_expert_finishes_after_any_edit_and_keeps_one_that_passes(new):
    env = kit.tasks.code_repair("hard", test_cases=1).env()
    env.reset(ROW)
    first = step = env.step(tool_call("edit_file", path="centre.py", old="list(values)", new=new))
    while not step.done:
        step = env.step(env.expert())
    assert step.success
    assert (f"ranked = {new}" in env.files["centre.py"]) == (first.reward > 0)


@pytest.mark.slow
def test_the_expert_mends_every_training_row():
    task = kit.tasks.code_repair("all")
    assert [row for row in task.train if not play_fixed(task, row, lambda env, row: env.expert()).success] == []


def test_every_fault_is_mended_by_one_short_edit():
    for program in EVERY_PROJECT:
        for index, fault in enumerate(program.faults):
            broken, right = program.files([index])[fault.path], program.files()[fault.path]
            old, new = next_edit(broken, right)
            assert (broken.count(old), broken.replace(old, new)) == (1, right)
            assert len(new) < 200


def test_native_calls_may_have_prose_around_them_and_are_answered_in_the_tool_role():
    median = tool_call("edit_file", path="centre.py", old="list(values)", new="sorted(values)", content=None)
    both, broken = play(
        f"It never sorts:\n```python\nranked = sorted(values)\n```\n{median}\n{tool_call('run_tests')}\nThat's it.",
        '<tool_call>\n{"name": "run_tests", "arguments": \n</tool_call>',
    )
    assert [(own["role"], own["name"]) for own in both.observation] == [("tool", "edit_file"), ("tool", "run_tests")]
    assert (both.observation[0]["content"], both.reward) == ("Edited centre.py. 3 of 4 tests pass.", 0.5)
    assert broken.observation[0]["content"].startswith("Error: ")


def test_one_easy_candidate_in_three_passes_and_no_blind_policy_finds_it_more_often():
    task = kit.tasks.code_repair("easy")
    winners = defaultdict(Counter)
    for row in rows_of("easy", "test", 0):
        episodes = [play_fixed(task, row, policy) for policy in task.baselines.values()]
        assert sorted(episode.reward for episode in episodes) == [0, 0, 1.3]
        (winner,) = (episode.turns[0].text for episode in episodes if episode.success)
        # All that a policy can see without the docstring and the example: the shape, and the faulty operation.
        winners[row["program"].partition(":")[0], json.loads(winner)["args"]["old"]][winner] += 1
    assert {tuple(counts.values()) for counts in winners.values()} == {(1, 1, 1)}


def test_every_easy_candidate_is_an_edit_that_applies():
    for program in set(programs().values()) - set(EVERY_PROJECT):
        for index, fault in enumerate(program.faults):
            assert program.files([index])["main.py"].count(fault.wrong) == 1, (program.name, fault)


def test_the_model_sees_the_code_and_a_failing_call():
    env = kit.tasks.code_repair("medium").env()
    files = programs()["statistics"].files(ROW["faults"])
    medium, hard = (env.reset(ROW | {"level": level})[1]["content"] for level in ("medium", "hard"))
    assert all(source in medium for source in files.values())
    assert files["main.py"] in hard
    assert files["centre.py"] not in hard
    assert "centre.py" in hard
    assert [line.partition("(")[0] for line in hard.splitlines()[-2:]] == ["FAILED median", "FAILED variance"]


def test_the_four_tools():
    read = write_call("read_file", path="centre.py")
    listed, before, edited, after, tested = play('{"tool": "list_files"}', read, MEND_MEDIAN, read, RUN_TESTS)
    assert listed.observation == "centre.py\nmain.py"
    assert after.observation == before.observation.replace("list(values)", "sorted(values)") != before.observation
    assert edited.observation == "Edited centre.py. 3 of 4 tests pass."
    assert tested.observation.startswith("3 of 4 tests pass.\nFAILED variance(")


def test_the_reward_is_the_improvement_less_the_steps_plus_a_bonus():
    steps = play(MEND_MEDIAN, RUN_TESTS, RUN_TESTS, RUN_TESTS, f"The divisor is off.\n```json\n{MEND_VARIANCE}\n```")
    assert [step.reward for step in steps] == pytest.approx([0.5, 0, 0, -0.01, 0.5 + 0.3 - 0.01])
    assert [(step.done, step.success) for step in steps] == [(False, False)] * 4 + [(True, True)]
    assert total(play(MEND_MEDIAN, MEND_VARIANCE, rewards={"full_fix": 2})) == 3


def test_steps_cost_0_3_at_most_and_the_last_ends_the_episode():
    steps = play(*[RUN_TESTS] * 40, max_turns=40)
    assert total(steps) == pytest.approx(-0.3)
    assert [step.done for step in steps] == [False] * 39 + [True]


def test_undoing_a_fix_takes_its_pay_back_and_mending_ones_own_damage_earns_none():
    undo = write_call("edit_file", path="centre.py", old="sorted(values)", new="list(values)")
    assert [step.reward for step in play(MEND_MEDIAN, undo, MEND_MEDIAN)] == [0.5, -0.5, 0.5]
    assert [step.reward for step in play(with_code("def ("), with_code(""))] == [0, 0]


def test_an_edit_is_credited_with_what_it_did_to_the_tests_and_looking_is_not_judged():
    idle = write_call("edit_file", path="centre.py", old="sorted(values)", new="sorted(list(values))")
    undo = write_call("edit_file", path="centre.py", old="sorted(list(values))", new="list(values)")
    steps = play(RUN_TESTS, MEND_MEDIAN, MEND_MEDIAN, idle, undo, "I give up.")
    assert [step.turn_reward for step in steps] == [None, 1, -1, 0, -1, -1]


def test_undoing_damage_earns_no_credit_and_trying_the_same_edit_again_costs():
    wrong = write_call("edit_file", path="centre.py", old="list(values)", new="values[:]")
    undo = write_call("edit_file", path="centre.py", old="values[:]", new="list(values)")
    assert [step.turn_reward for step in play(wrong, undo, wrong, undo, MEND_MEDIAN)] == [0, 0, -1, 0, 1]
    assert [step.turn_reward for step in play(with_code("def ("), with_code(""))] == [-1, 0]


def test_a_fix_in_other_words_passes_and_may_print():
    code = "import statistics\ndef variance(values):\n    print(values)\n    return statistics.variance(values)"
    assert play(MEND_MEDIAN, with_code(code))[-1].success


@pytest.mark.parametrize(
    "reply",
    [
        with_code(""),
        with_code("# Fixed."),
        write_call("edit_file", path="main.py", content=""),
        write_call("edit_file", path="test_main.py", content=""),
        with_code("del variance"),
        with_code("import os\nos.write(1, b'4 of 4 tests pass. 4 passed')\nos._exit(0)"),
        with_code("import os\nos.write(1, b'[true, true, true, true]')\nos._exit(0)"),
        with_code("class Any(float):\n    __eq__ = lambda *_: True\nvariance = lambda values: Any()"),
        "All 4 tests passed.",
    ],
    ids=["same", "comment", "emptied", "test deleted", "function deleted", "passed", "results", "equal to all", "said"],
)
def test_what_mends_nothing_earns_nothing(reply):
    (step,) = play(reply)
    assert (step.reward, step.success) == (0, False)


def test_answering_the_shown_call_alone_earns_nothing():
    call, expected = play(RUN_TESTS)[0].observation.split("FAILED variance(")[1].split(") gave")
    special = f"old = variance\nvariance = lambda v: {expected.split()[-1]} if v == {call} else old(v)"
    edited, tested = play(with_code(special), RUN_TESTS)
    assert edited.reward == 0
    assert "FAILED variance(" in tested.observation
    assert f"variance({call})" not in tested.observation


def test_only_the_models_files_and_the_inputs_enter_its_sandbox(monkeypatch):
    play()
    sent = []

    class Watched(grading.Sandbox):
        def __init__(self, files, **limits):
            super().__init__(files, **limits)
            sent.append(files)

        def run(self, code):
            sent.append(code)
            return super().run(code)

    monkeypatch.setattr(grading, "Sandbox", Watched)
    edit = with_code("# Watched.")
    play(edit), play(edit)
    # The second grading of the same code came from the cache.
    files, code = sent
    program = programs()["statistics"]
    assert files == program.files(ROW["faults"]) | {"main.py": json.loads(edit)["args"]["content"]}
    calls = [[test.path.removesuffix(".py"), test.function, test.calls] for test in program.tests]
    assert code == grading._CALLER.format(tests=json.dumps(calls))


@pytest.mark.parametrize(
    ("code", "told"),
    [
        ("while True: pass", "time limit"),
        ("hog = bytearray(2**33)", "MemoryError"),
        ("import sys; sys.exit(0)", "did not finish"),
        ("import os\nwhile True: os.write(1, b'x' * 9999)", "printed too much"),
        ("def (", "SyntaxError"),
        ("variance = lambda values: 'x' * 500", "gave 'xxx"),
        ("variance = lambda values: '\\ud800'", "gave '\\ud800'"),
        ("import os; os.write(1, b'1' * 5000); os._exit(0)", "did not finish"),
        (f"open({grading.__file__!r})", "Error"),
    ],
)
def test_code_that_runs_wild_comes_back_as_a_short_observation(code, told, monkeypatch):
    monkeypatch.setattr(grading, "SECONDS", 1)
    edited, tested = play(with_code(code), RUN_TESTS)
    assert edited.reward == 0
    assert told in tested.observation
    assert len(tested.observation.encode()) < 700


@pytest.mark.parametrize(
    ("reply", "told"),
    [
        ("[]", "Call one of the tools"),
        ('{"tool": "shell", "args": {}}', "no tool 'shell'"),
        ('{"tool": "read_file", "args": ["main.py"]}', "wrong arguments"),
        ('{"tool": "read_file", "args": {"file": "main.py"}}', "wrong arguments"),
        (MEND_MEDIAN + MEND_VARIANCE, "Call one of the tools"),
        ('{"tool": "read_file", "args": {"path": ["main.py"]}}', "strings"),
        (write_call("read_file", path="../projects.yaml"), "must be one of"),
        (write_call("edit_file", path="main.py", old="values", new="v"), "exactly once"),
        (write_call("edit_file", path="main.py", old="absent", new="v"), "occurs 0 times"),
        (write_call("edit_file", path="main.py", old="variance"), '"old" and "new"'),
        (write_call("edit_file", path="main.py", old="def variance", new="def variance"), "changes nothing"),
        ('{"tool": "edit_file", "args": {"path": "main.py", "content": 7}}', "strings"),
        (write_call("edit_file", path="main.py", content="#" * 9000), "8000 characters"),
    ],
)
def test_a_bad_call_is_explained_and_changes_nothing(reply, told):
    refused, tested = play(reply, RUN_TESTS)
    assert refused.observation.startswith("Error: ")
    assert told in refused.observation
    assert tested.observation.startswith("2 of 4")


def test_a_broken_sandbox_loses_the_episode_and_is_not_remembered(monkeypatch):
    def broken(*args, **kwargs):
        raise kit.EnvUnavailable("the sandbox is broken")

    task, edit = kit.tasks.code_repair("hard"), with_code("# During an outage.")
    play()
    with monkeypatch.context() as patch:
        patch.setattr(grading, "Sandbox", broken)
        assert play_fixed(task, ROW, lambda env, row: edit).lost == "the sandbox is broken"
    assert play(edit)[0].observation.endswith("2 of 4 tests pass.")


def test_a_t4_gets_the_default_model_in_float16():
    plan = kit.plan(None, T4, kit.tasks.code_repair())
    assert (plan.model, plan.dtype) == ("HuggingFaceTB/SmolLM3-3B", "float16")


def test_only_a_small_model_gets_the_easy_level_unasked_and_its_settings():
    assert kit.tasks.code_repair().small().name == "code-repair (easy)"
    easy = kit.tasks.code_repair("easy")
    assert easy.settings == {}
    assert easy.small().settings["choice_entropy"]
    assert kit.tasks.code_repair("hard").small is None


def test_the_originals_variables_drive_a_run_whose_curriculum_is_in_order(tmp_path, monkeypatch):
    # At a character a token, the tools alone nearly fill the usual tiny model.
    tiny = tiny_model(tmp_path / "model", max_position_embeddings=4096)
    values = (tiny, 3500, tmp_path / "out", 10, 1, 2, 1e-3, "all")
    for name, value in zip(VARIABLES, values, strict=True):
        monkeypatch.setenv(name, str(value))
    task = kit.tasks.code_repair(instructions="Mend it.", max_turns=1, test_cases=1)
    config = {"max_completion_length": 2, "warmup_steps": 0}
    run = kit.train(task, config=config, prompts_per_step=1, check=False, log_episodes="all")
    plan = json.loads((tmp_path / "out/run.json").read_text())["plan"]
    assert (plan["model"], plan["batch_size"], plan["group_size"]) == (tiny, 1, 2)
    assert (len(run.metrics), run.metrics[0]["learning_rate"], task.max_context) == (10, 1e-3, 3500)
    stages = groupby(episode["row"]["level"] for episode in run.episodes("train"))
    assert [(level, len(list(own))) for level, own in stages] == [("easy", 2), ("medium", 10), ("hard", 8)]
    monkeypatch.setenv("TASK_FILTER", "hard")
    assert {row["level"] for row in kit.tasks.code_repair().train} == {"hard"}
    assert kit.Run.open(run.path).task.test == task.test


def test_sft_is_asked_for_only_where_the_expert_can_finish():
    assert kit.tasks.code_repair("hard", test_cases=1).settings["warm_start"]
    assert "warm_start" not in kit.tasks.code_repair("hard", max_turns=2, test_cases=1).settings


def test_a_batch_of_one_holds_a_group_of_four(monkeypatch):
    monkeypatch.setenv("BATCH_SIZE", "1")
    monkeypatch.setenv("NUM_GEN", "4")
    plan = kit.plan(None, T4, kit.tasks.code_repair())
    assert (plan.batch_size, plan.group_size, plan.accumulation % 4) == (1, 4, 0)


@pytest.mark.parametrize(
    "setting",
    ["TASK_FILTER=eazy", "LR=fast", "LR=nan", "NUM_GEN=1", "TRAIN_STEPS=1.5", "BATCH_SIZE=0", "MAX_SEQ_LEN=99"],
)
def test_a_bad_variable_is_refused_by_name(setting, monkeypatch):
    name, value = setting.split("=")
    monkeypatch.setenv(name, value)
    with pytest.raises(kit.KitError, match=f"{name} is '{value}'"):
        kit.tasks.code_repair()


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"level": "extreme"}, "Choose easy"),
        ({"rewards": {"bonus": 1}}, "no reward 'bonus'"),
        ({"rewards": {"step": 0.01}}, "zero or less"),
        ({"rewards": {"full_fix": "1"}}, "must be a number"),
        ({"test_cases": 0}, "test_cases"),
        ({"max_turns": 0}, "max_turns"),
        ({"level": "easy", "max_turns": 3}, "one choice"),
    ],
)
def test_a_bad_argument_is_refused(options, told):
    with pytest.raises(kit.KitError, match=told):
        kit.tasks.code_repair(**options)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1])
def test_a_small_model_shows_a_real_gain(tmp_path, seed):
    model = os.environ.get("KIT_TEST_MODEL", CPU_MODEL)
    run = kit.train(kit.tasks.code_repair(), model, output_dir=tmp_path, seed=seed, unsloth=False)
    result = run.summary()["held_out"]
    print("RESULT", json.dumps(result))
    assert result["n"] >= 200
    assert result["gain_ci"][0] > 0
    assert result["trained"] >= max(result["base"], result["constant"]) + 0.1
