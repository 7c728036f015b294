"""One rule for rewards, environments and tools: what the model's output caused is its failure, and no outage is."""

import os
import signal
import subprocess
import threading
import time

import httpx
import pytest

import kit
from kit.core.waiting import OutOfTime, time_limit
from kit.envs import tool_call
from tests.scripted import play_scripts

ROWS = [{"prompt": f"Task {n}"} for n in range(4)]
PAY = {"good": 1.0, "poor": 0.25}
TIMEOUT = subprocess.TimeoutExpired(["python", "solution.py"], 2)


def as_reward(judge):
    return {"rewards": lambda reply: judge(reply)}


def as_batch_reward(judge):
    return {"rewards": lambda completions: [judge(reply) for reply in completions]}


def as_env(judge):
    class Env:
        def reset(self, row):
            return row["prompt"]

        def step(self, reply):
            return kit.Step(None, pay := judge(reply), True, pay == 1)

    return {"env": Env}


def as_threaded_env(judge):
    return as_env(judge) | {"concurrency": 2}


def as_tool(judge):
    def run(code: str) -> float:
        """Run it.

        Args:
            code: The program.
        """
        return judge(code)

    return {"tools": [run], "rewards": lambda completion: float(completion[1]["content"])}


KINDS = [as_reward, as_batch_reward, as_env, as_threaded_env, as_tool]


def play(kind, judge, replies, rows=None, **options):
    task = kit.Task(ROWS, test=0, dev=0, **kind(judge), **options)
    scripts = [[tool_call("run", code=reply), "Done."] if kind is as_tool else reply for reply in replies]
    return play_scripts(task, scripts, rows)


def raising(error):
    def judge(reply):
        if reply not in PAY:
            raise error
        return PAY[reply]

    return judge


def hanging(reply):
    return PAY[reply] if reply in PAY else threading.Event().wait(60)


@pytest.mark.parametrize("kind", KINDS)
def test_a_time_out_on_one_reply_earns_the_groups_lowest(kind):
    episodes = play(kind, raising(TIMEOUT), ["good", "loop", "poor"])
    assert [(episode.reward, episode.lost) for episode in episodes] == [(1, None), (0.25, None), (0.25, None)]
    assert "TimeoutExpired" in episodes[1].record()["failure"] and not episodes[1].success
    assert "failure" not in episodes[0].record()


@pytest.mark.parametrize("kind", [as_reward, as_threaded_env, as_tool])
def test_so_does_a_hang(kind):
    episodes = play(kind, hanging, ["good", "loop", "poor"], timeout=0.2)
    assert (episodes[1].reward, episodes[1].lost) == (0.25, None)
    assert "no answer in 0.2 s" in episodes[1].failure


@pytest.mark.parametrize("kind", KINDS[:4])
def test_so_does_a_crash_on_one_reply_but_one_on_all_stops_the_run(kind):
    assert [e.reward for e in play(kind, raising(ValueError()), ["good", "illegal", "poor"])] == [1, 0.25, 0.25]
    with pytest.raises(kit.KitError, match="raised ValueError"):
        play(kind, raising(ValueError()), ["illegal", "worse"])


@pytest.mark.parametrize("kind", [as_reward, as_batch_reward, as_env])
def test_in_evaluation_such_episodes_count_as_failures(kind):
    episodes = play(kind, raising(TIMEOUT), ["good", "loop", "loop", "loop"], ROWS)
    assert [(e.reward, e.success, e.lost) for e in episodes] == [(1, True, None)] + [(0, False, None)] * 3


@pytest.mark.parametrize("kind", KINDS)
def test_an_outage_that_begins_in_the_batch_is_unscored(kind):
    down = threading.Event()

    def judge(reply):
        if reply != "good":
            down.set()
        if down.is_set():
            raise httpx.ReadTimeout("slow")
        return 1.0

    episodes = play(kind, judge, ["good", "poor"])
    assert "ReadTimeout" in episodes[1].lost and not any(episode.failure for episode in episodes)


@pytest.mark.parametrize("kind", [as_reward, as_env, as_tool])
@pytest.mark.parametrize(
    "error",
    [
        kit.EnvUnavailable("away"),
        ConnectionRefusedError(),
        httpx.HTTPStatusError("slow down", request=None, response=httpx.Response(429)),
    ],
)
def test_a_service_that_is_away_is_never_blamed_on_the_reply(kind, error):
    good, other = play(kind, raising(error), ["good", "other"])
    assert (good.reward, bool(other.lost), other.failure) == (1, True, None)


def test_a_reply_that_scores_without_the_service_does_not_vouch_for_it():
    up = [True]

    def judge(reply):
        if reply and not up:
            raise TimeoutError
        return float(bool(reply))

    task = kit.Task(ROWS, judge, test=0, dev=0)
    play_scripts(task, ["code", ""])
    up.clear()
    assert [bool(episode.lost) for episode in play_scripts(task, ["code", ""])] == [True, False]


def test_a_broken_row_is_not_the_models_failure():
    def judge(reply, prompt):
        if prompt == "Task 1":
            raise TimeoutError
        return 1

    episodes = play_scripts(kit.Task(ROWS, judge, test=0, dev=0), ["a", "b"], ROWS[:2])
    assert episodes[1].lost and not episodes[1].failure


def test_a_passing_failure_of_a_reward_is_mended_by_the_retry():
    errors = [TimeoutError()]

    def judge(reply):
        if errors:
            raise errors.pop()
        return PAY[reply]

    assert [episode.reward for episode in play(as_reward, judge, ["poor", "good"])] == [0.25, 1]


@pytest.mark.parametrize("kind", KINDS)
def test_a_hang_outlasts_no_deadline(kind):
    began = time.monotonic()
    with pytest.raises(OutOfTime), time_limit(0.3):
        play(kind, hanging, ["loop"] * 3)
    assert time.monotonic() - began < 10


def test_nor_a_signal_though_closing_hangs_too(monkeypatch):
    monkeypatch.setattr("kit.envs.rollouts.CLOSING_SECONDS", 0.1)

    def judge(reply):
        os.kill(os.getpid(), signal.SIGUSR1)
        hanging(reply)

    options = as_threaded_env(judge)
    options["env"].close = hanging
    previous, began = signal.signal(signal.SIGUSR1, signal.default_int_handler), time.monotonic()
    try:
        with pytest.raises(KeyboardInterrupt):
            play(lambda judge: options, None, ["loop"])
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert time.monotonic() - began < 10


def test_sigterm_saves_the_steps_taken_though_a_thread_hangs(tiny, tmp_path):
    steps = []

    def judge(reply):
        if len(steps) == 2:
            os.kill(os.getpid(), signal.SIGTERM)
            threading.Event().wait(60)
        return float(reply == "yes")

    task = kit.Task(ROWS, **as_env(judge), concurrency=1, grammar=["yes", "no"], max_new_tokens=4, test=0, dev=0)
    hooks = {"on_step_complete": lambda step, *_: steps.append(step)}
    with pytest.raises(SystemExit):
        kit.train(task, tiny, output_dir=tmp_path, steps=9, group_size=2, prompts_per_step=1, check=False, hooks=hooks)
    run = kit.Run.open(tmp_path)
    assert (run.summary()["status"], len(run.metrics), run.adapter.is_dir()) == ("stopped", 2, True)
