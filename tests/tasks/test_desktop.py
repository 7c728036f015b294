"""The desktop agent's actions, and its embedded desktop."""

import io
import json
import re
from collections import Counter
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageColor

import kit
from kit.envs.rollouts import play_fixed
from kit.tasks.screen.actions import FIELDS, FORMS, Action, read_reply, reply_pattern, write_reply
from kit.tasks.screen.calls import action_calls, read_script, write_script
from kit.tasks.screen.film import FRAME_WIDTH, GAP, MARK, filmstrip
from kit.tasks.screen.layouts import layout_of
from kit.training.preflight.checks import check_task

LEVELS = ("easy", "medium", "hard")
CLICK = Action("click", 0.35, 0.42)
MISS = "CLICK(x=0.00, y=0.00)"


@pytest.fixture(scope="module")
def tasks():
    return {level: kit.tasks.desktop(level) for level in LEVELS}


def expert(env, row):
    return env.expert()


def scripted(*replies):
    """These replies in turn, where None is the expert's; then DONE."""

    def policy(env, row):
        turn = len(env.history)
        return "DONE()" if turn >= len(replies) else env.expert() if replies[turn] is None else replies[turn]

    return policy


def picture(observation):
    return observation[0]["content"][0]["image"]


def words(observation):
    return observation[0]["content"][1]["text"]


@pytest.mark.parametrize(
    ("reply", "action"),
    [
        ("Thought: the button.\nAction: CLICK(x=0.35, y=0.42)", CLICK),
        ("Thought: not DONE() yet. Action: click(y=.42,x=0.35).", CLICK),
        ("**Action:** `CLICK(x=0.35, y=0.42)`\r\n", CLICK),
        ("<think>\nAction: DONE()\n</think>\nAction:\nCLICK(x=0.35, y=0.42)", CLICK),
        ('```json\n{"type": "click", "x": 0.35, "y": 0.42, "text": null}\n```', CLICK),
        ('Thought: there.\nAction: {"action_type": "click", "coordinate": [0.35, 0.42]}', CLICK),
        (r'Action: TYPE(text="say \"hi\" in C:\new")', Action("type", text=r'say "hi" in C:\new')),
        ("Action: TYPE(text='a\nAction: DONE()\n')", Action("type", text="a\nAction: DONE()\n")),
        ("Action: TYPE(text=\"{'type': 'done'}\")", Action("type", text="{'type': 'done'}")),
        ('{"type": "type", "text": "Action: DONE()"}', Action("type", text="Action: DONE()")),
        ('{"type": "type", "text": "a", "x": 0, "y": 1}', Action("type", 0, 1, "a")),
        ('{"type": "key", "key": "Ctrl+S"}', Action("key", key="ctrl+s")),
        ('{"type": "scroll"}', Action("scroll", 0.5, 0.5)),
        ('{"type": "noop"}', Action("wait")),
        ("WAIT()", Action("wait")),
        ("Action: DONE()", Action("done")),
    ],
)
def test_both_forms_are_read(reply, action):
    assert read_reply(reply) == action


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "I am done.",
        "Thought: when all is typed I will say DONE() and stop",
        "Action: CLICK(x=..., y=...)",
        "Action: CLICK(x=350, y=420)",
        "Action: CLICK(x=-0.1, y=0.4)",
        "Action: CLICK(x=0.35)",
        "Action: CLICK(x=0.1, x=0.2, y=0.3)",
        'Action: CLICK(x="0.1", y=0.3)',
        "Action: CLICK(x=0.1, y=0.1)\nAction: DONE()",
        "Action: TYPE(text=\"{'type': 'done'}",
        "<think>Action: DONE()",
        "{}",
        "[1]",
        '{"type": "explode"}',
        '{"type": "click", "x": true, "y": 0.5}',
        '{"type": "type", "text": 7}',
        '{"type": "key", "key": "a\'); quit(\'"}',
    ],
)
def test_unusable_output_is_no_action_and_never_done(reply):
    assert read_reply(reply) is None


@settings(max_examples=60, deadline=None)
@given(st.text(st.sampled_from("'\"\\\n(){};#é ") | st.characters(codec="utf-8"), min_size=1), st.sampled_from(FORMS))
def test_typed_text_stays_text_from_the_reply_to_the_machine(text, form):
    action = read_reply(write_reply(Action("type", text=text), "Fill it in", form))
    assert action == Action("type", text=text)
    script = write_script(action_calls(action, (800, 600)))
    assert script.isascii()
    typed, *rest = read_script(script)
    assert typed.args == (text,)
    assert {each.function for each in rest} <= {"pyautogui.hotkey", "time.sleep"}


@pytest.mark.parametrize("form", FORMS)
def test_whatever_the_grammar_allows_can_be_read(form):
    @settings(max_examples=40, deadline=None)
    @given(st.from_regex(reply_pattern(form), fullmatch=True))
    def readable(reply):
        assert read_reply(reply) is not None

    readable()
    values = {"x": 0.1, "y": 0.25, "text": 'a "b"', "key": "ctrl+s"}
    for kind, names in FIELDS.items():
        action = Action(kind, **{name: values[name] for name in names})
        assert re.fullmatch(reply_pattern(form), reply := write_reply(action, "So", form))
        assert read_reply(reply) == action


def test_a_click_keeps_out_of_the_corners_where_pyautogui_would_lock_up():
    assert [Action("click", share, share).pixel(1920, 1080) for share in (0, 0.5, 1)] == [
        (1, 1),
        (960, 540),
        (1918, 1078),
    ]


@pytest.mark.parametrize("level", LEVELS)
def test_the_expert_earns_the_whole_reward_within_the_grammar(tasks, level):
    task = tasks[level]
    for row in task.test[:18]:
        episode = play_fixed(task, row, expert)
        assert (episode.success, episode.reward) == (True, 1.0)
        assert len(episode.turns[-1].info["milestones"]) == len(row["milestones"])
        for turn in episode.turns:
            assert turn.text in task.grammar if level == "easy" else re.fullmatch(task.grammar, turn.text)


def test_the_preflight_accepts_the_task(tasks):
    assert {finding.level for finding in check_task(tasks["medium"]).findings} == {"ok"}


@pytest.mark.parametrize("level", LEVELS)
def test_layouts_repeat_with_the_seed_and_no_split_shares_one(tasks, level):
    task = tasks[level]
    scenes = [layout_of(row).scene for row in task.train + task.dev + task.test]
    assert len(set(scenes)) == len(scenes)
    assert kit.tasks.desktop(level, test_cases=5).test == task.test[:5]
    assert not {row["id"] for row in kit.tasks.desktop(level, seed=1).train} & {row["id"] for row in task.test}


def test_only_the_picture_tells_where_to_click(tasks):
    task = tasks["easy"]
    for policy in task.baselines.values():
        assert sum(play_fixed(task, row, policy).success for row in task.test[:20]) == 5
    # The best guess from the goal's words, learned on the training rows.
    seen = Counter((row["name"], row["domain"]) for row in task.train)
    guesses = {goal: side for (goal, side), _ in reversed(seen.most_common())}
    assert sum(guesses[row["name"]] == row["domain"] for row in task.test) / len(task.test) < 0.33


def test_blank_screens_differ_in_nothing_and_keep_the_rows(tasks):
    blank = kit.tasks.desktop("easy", blank=True)
    assert blank.test == tasks["easy"].test
    (png,) = {picture(blank.env().reset(row)) for row in blank.test[:8]}
    assert len(Image.open(io.BytesIO(png)).getcolors()) == 1
    assert play_fixed(blank, blank.test[0], expert).success


def test_an_unreadable_reply_is_an_invalid_step_and_the_episode_goes_on(tasks):
    task = tasks["hard"]
    episode = play_fixed(task, task.test[0], scripted("Hmm.", *[None] * 9))
    assert episode.turns[0].reward == -0.1
    assert "no action could be read" in words(episode.turns[1].observation)
    assert (episode.success, episode.reward) == (True, pytest.approx(0.9))


def test_milestones_pay_their_share_and_are_kept_once_passed(tasks):
    task = tasks["hard"]
    # The menu is opened, and shut again by a click elsewhere.
    episode = play_fixed(task, task.test[0], scripted(None, MISS))
    assert picture(episode.turns[2].observation) == picture(episode.turns[0].observation)
    assert (episode.success, episode.reward) == (False, 1 / 8)


def test_the_reward_is_the_greater_of_milestones_and_outcome_and_not_their_sum():
    task = kit.tasks.desktop("hard", rewards={"milestones": 0.5, "outcome": 2, "step": -0.125})
    episode = play_fixed(task, task.test[0], expert)
    assert episode.parts == {"outcome": 2, "milestones": 0, "step": -9 / 8, "invalid": 0}


def test_a_form_with_a_slip_fails_unless_it_is_mended(tasks):
    task = tasks["medium"]
    row = next(row for row in task.test if row["domain"] == "form")
    right = [turn.text for turn in play_fixed(task, row, expert).turns]
    slipped = play_fixed(task, row, scripted(*right[:2], 'TYPE(text="x")', right[2]))
    assert (slipped.success, slipped.reward) == (False, 2 / 3)
    assert play_fixed(task, row, scripted(*right[:2], 'TYPE(text="é")', 'KEY(key="backspace")', right[2])).success
    assert not play_fixed(task, row, scripted(right[1], right[2])).success


def test_a_wrong_button_cannot_be_taken_back(tasks):
    task = tasks["medium"]
    row = next(row for row in task.test if row["domain"] == "button")
    scene = layout_of(row).scene
    x, y = scene.windows[0].widgets[1].box.centre
    wrong = str(Action("click", x / scene.size[0], y / scene.size[1]))
    assert play_fixed(task, row, scripted(wrong, None)).reward == 0


def test_an_episode_ends_at_three_identical_screens_or_at_its_cap(tasks):
    task = tasks["medium"]
    row = next(row for row in task.test if row["domain"] == "form")
    stuck = play_fixed(task, row, lambda env, row: MISS)
    assert (len(stuck.turns), stuck.turns[-1].info["ended"]) == (2, "stuck")
    busy = play_fixed(task, row, scripted(None, *['TYPE(text="x")'] * 9))
    assert (len(busy.turns), busy.turns[-1].info["ended"]) == (6, "out of steps")


def test_the_prompt_and_the_form_are_the_users_to_choose():
    task = kit.tasks.desktop("medium", prompt='{goal} {"so far": {history}}', form="json", grammar=False)
    episode = play_fixed(task, task.test[1], expert)
    first = read_reply(episode.turns[0].text)
    assert json.loads(episode.turns[0].text)["x"] == first.x
    assert words(episode.turns[1].observation) == f'{task.test[1]["name"]} {{"so far": {first}}}'
    assert task.grammar is None


def test_the_level_follows_the_model_and_the_default_fits_a_t4():
    task = kit.tasks.desktop(test_cases=3)
    assert (task.name, task.small().name, len(task.small().test)) == ("desktop (medium)", "desktop (easy)", 3)
    assert all(kit.tasks.desktop(level, test_cases=1).small().settings["warm_start"] for level in ("easy", "hard"))
    assert kit.tasks.desktop("easy", test_cases=1).settings == task.settings
    plan = partial(kit.plan, task=task)
    on_t4 = plan(hardware=kit.Hardware("Tesla T4", 14.7, (7, 5)))
    assert (on_t4.model, on_t4.load_in_4bit) == ("Qwen/Qwen2.5-VL-7B-Instruct", True)
    assert plan(hardware=kit.Hardware("CPU")).model == "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"level": "expert"}, "easy, medium, hard"),
        ({"level": "easy", "folder": "tasks"}, "one of the two"),
        ({"task_ids": ["a"]}, "folder="),
        ({"form": "xml"}, '"text" or "json"'),
        ({"prompt": "Go."}, "{goal}"),
        ({"rewards": {"milestone": 1}}, "milestones, outcome"),
        ({"test_cases": -1}, "whole number"),
        ({"evaluate_timeout": 0}, "above zero"),
    ],
)
def test_bad_options_are_refused(options, remedy):
    with pytest.raises(kit.KitError, match=re.escape(remedy)):
        kit.tasks.desktop(**options)


def test_the_filmstrip_marks_each_click_where_it_fell(tasks):
    task = tasks["easy"]
    for row, share in zip(task.test, (0.2, 0.8), strict=False):
        strip = filmstrip(play_fixed(task, row, expert).record())
        marked = strip.load()
        columns = [
            x for x in range(strip.width) for y in range(strip.height) if marked[x, y] == ImageColor.getrgb(MARK)
        ]
        assert sum(columns) / len(columns) == pytest.approx(GAP + share * FRAME_WIDTH, abs=1)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("seed", [0, 1])
def test_a_small_model_learns_to_look(tmp_path, seed):
    model = "HuggingFaceTB/SmolVLM-256M-Instruct"
    run = kit.train(kit.tasks.desktop("easy"), model, output_dir=tmp_path / "run", seed=seed, unsloth=False)
    seeing = run.summary()["held_out"]
    assert seeing["n"] == 200 and seeing["gain_ci"][0] > 0
    assert seeing["trained"] >= max(seeing["base"], seeing["constant"]) + 0.1
    blind = run.evaluate(task=kit.tasks.desktop("easy", blank=True))["held_out"]
    assert blind["trained"] < blind["constant"] + 0.1
