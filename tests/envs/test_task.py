"""Success, splits, demonstrations, and rewards beside an environment."""

import json
import threading

import pytest
from pydantic import BaseModel

import kit
from kit.envs.rollouts import play_fixed
from tests.data.test_splits import sentences
from tests.scripted import play_scripts

ROWS = [{"prompt": f"Double {n}.", "answer": str(2 * n), "customer": n % 10} for n in range(1, 101)]


def well_formed(reply):
    return reply.isdigit()


def right(reply, answer):
    return reply == answer


@pytest.mark.parametrize(
    ("options", "outcomes"),
    [
        ({"rewards": right}, [True, False]),
        ({"rewards": (right, 5)}, [True, False]),
        ({"rewards": [well_formed, kit.rewards.exact_match]}, [True, False]),
        ({"rewards": [well_formed, right], "success": right}, [True, False]),
        ({"rewards": [well_formed, right]}, [None, None]),
        ({"rewards": lambda reply, answer: 5 if reply == answer else 1}, [None, None]),
        ({"rewards": lambda reply, answer: 0.9 * (reply == answer)}, [None, None]),
    ],
)
def test_success_is_known_only_where_something_tells_it(options, outcomes):
    task = kit.Task(ROWS, test=0, dev=0, **options)
    assert [episode.record()["success"] for episode in play_scripts(task, ["2", "3"])] == outcomes
    assert task.knows_success(outcomes) == (None not in outcomes)


def test_a_sole_reward_that_is_once_graded_tells_no_success_and_an_environment_may_tell_only_wins():
    assert not kit.Task(ROWS, right).knows_success([False, None])
    assert kit.Task(ROWS, env=Guess).knows_success([True, None])


def test_the_options_that_training_reads():
    class Verdict(BaseModel):
        fine: bool

    task = kit.Task(ROWS, right, split_by="customer", grammar=Verdict)
    assert not {row["customer"] for row in task.train} & {row["customer"] for row in task.test + task.dev}
    assert (task.grammar, task.max_new_tokens_given, task.is_remote) == (Verdict.model_json_schema(), False, False)
    assert kit.Task(ROWS, right, max_new_tokens=256).max_new_tokens_given
    assert len(kit.Task([{"prompt": "Play."}] * 1000, well_formed).test) == 200
    with pytest.raises(kit.KitError, match='needs "answer"'):
        kit.Task([{"prompt": "Play."}], right).check_columns()


def test_a_reward_written_for_trl_gets_whole_chats_and_its_loggers():
    def reward(prompts, completions, log_metric, log_extra, **kwargs):
        log_metric("messages", len(prompts[0] + completions[0]))
        log_extra("role", [chat[0]["role"] for chat in prompts])
        return [len(chat) for chat in completions]

    rows = [{"prompt": [{"role": "system", "content": "Shout."}, {"role": "user", "content": "Hi."}]}]
    (episode,) = play_scripts(kit.Task(rows, reward), ["HELLO"])
    assert (episode.reward, episode.metrics, episode.turns[0].info["role"]) == (1, {"messages": 3}, "system")


def test_slow_rewards_overlap_when_asked_and_an_equal_reply_is_judged_once():
    together, judged = threading.Barrier(3, timeout=10), []

    def judge(reply):
        judged.append(reply)
        together.wait()
        return len(reply)

    episodes = play_scripts(kit.Task(ROWS, judge, concurrency=3), ["a", "bb", "a", "ccc", "bb"])
    assert ([episode.reward for episode in episodes], sorted(judged)) == ([1, 2, 1, 3, 2], ["a", "bb", "ccc"])


class Guess:
    closed = False

    def reset(self, row):
        return row["prompt"]

    def step(self, reply):
        return kit.Step({"role": "system", "content": "Warmer."}, 0.5, reply == "2")

    def close(self):
        self.closed = True


@pytest.mark.parametrize("concurrency", [None, 1])
def test_rewards_go_with_an_environment_which_appends_any_role(concurrency):
    def brief(completion, env):
        assert not env.closed
        return -[message["role"] for message in completion].count("system")

    task = kit.Task(ROWS, brief, env=Guess, success=right, test=0, dev=0, concurrency=concurrency, max_turns=3)
    won, lost = play_scripts(task, [["1", "2"], ["1", "3", "4"]])
    assert (won.reward, won.parts, won.success, lost.success) == (0, {"brief": -1}, True, False)
    first, second = won.turns
    assert second.context[: len(first.context + first.tokens)] == first.context + first.tokens
    replies = iter("12")
    assert play_fixed(task, ROWS[0], lambda env, row: next(replies)).parts == won.parts


def test_demonstrations_become_whole_chats_under_the_tasks_system_prompt(tmp_path, capsys):
    rows = kit.load_rows(ROWS, system="Be exact.")
    file = tmp_path / "demos.jsonl"
    worked = [{"prompt": row["prompt"].upper(), "answer": "?", "completion": f"So {row['answer']}."} for row in ROWS]
    file.write_text("\n".join(map(json.dumps, worked)))
    task = kit.Task(rows, right, demonstrations=file)
    assert "30 of 100 demonstrations" in capsys.readouterr().err
    assert [demonstration["messages"] for demonstration in task.demonstrations] == [
        [system, user | {"content": user["content"].upper()}, {"role": "assistant", "content": f"So {row['answer']}."}]
        for row in task.train
        for system, user in [row["prompt"]]
    ]
    with pytest.raises(kit.KitError, match="Demonstration 1 has no reply"):
        kit.Task(rows, right, demonstrations=[{"prompt": "Double 7."}])


def test_demonstrations_of_an_environment_are_checked_against_its_held_out_openings():
    rows = [{"n": n} for n in range(30)]
    env = type("Counting", (Guess,), {"reset": lambda self, row: f"Count to {row['n']}."})
    chats = [[{"role": "user", "content": f"Count to {n}."}, {"role": "assistant", "content": "1"}] for n in range(30)]
    task = kit.Task(rows, env=env, demonstrations=chats)
    assert [demonstration["messages"] for demonstration in task.demonstrations] == [chats[r["n"]] for r in task.train]


def test_a_demonstration_near_a_test_problem_is_left_out_only_if_it_gives_the_answer_away():
    rows = [{"prompt": f"{text} in Lima", "answer": 100 + n} for n, text in enumerate(sentences(60))]
    other = {"prompt": rows[0]["prompt"].replace("Lima", "Oslo"), "completion": "So it is 7."}
    reworded = {"prompt": f"Please, {rows[1]['prompt']}", "completion": "So it is 101."}
    task = kit.Task(rows[10:], right, test=rows[:10], demonstrations=[other, reworded])
    assert [shown["messages"][0]["content"] for shown in task.demonstrations] == [other["prompt"]]


def test_unreadable_demonstrations_are_named_with_a_remedy_that_works():
    rows, shown = [{"prompt": f"Ticket {n}", "answer": "a"} for n in range(9)], [{"ticket": "It broke.", "team": "b"}]
    with pytest.raises(kit.KitError, match=r"(?s)The demonstrations cannot be read.*demonstrations=kit\.load_rows"):
        kit.Task(rows, kit.rewards.exact_match, demonstrations=shown)
    shown = kit.load_rows(shown, prompt="ticket", answer="team")
    task = kit.Task(rows, kit.rewards.exact_match, demonstrations=shown)
    assert [message["content"] for message in task.demonstrations[0]["messages"]] == ["It broke.", "b"]
