"""Replies that pause for a tool, grammars that change by turn, and environments that step side by side."""

import threading

import pytest

import kit
from kit.engine.learners import sequences_of
from kit.engine.sampling.reference import ReferenceSampler
from kit.envs.rollouts import roll_out
from tests.engine.fast.test_equality import assert_learners_agree, tokens
from tests.tiny import tiny_policy


class Calculator:
    def reset(self, row):
        self.calls = row["calls"]
        return "Say the number."

    def grammar(self):
        return "<c>[0-9]</c> never written" if self.calls else ["yes", "no"]

    def step(self, reply):
        self.calls -= 1
        return kit.Step(f" = {reply[3:4]};", done=self.calls < 0, success=True, info={"left": self.calls})


def play(policy, task):
    return roll_out(policy, task, task.train, policy.decoding(task.max_new_tokens, task.grammar, temperature=0.8), "s")


def calculator(**options):
    rows = [{"calls": calls} for calls in (0, 1, 2)]
    return kit.Task(rows, env=Calculator, grammar=Calculator.grammar, stop="</c>", test=0, dev=0, **options)


def test_a_tools_output_is_spliced_into_the_reply_and_never_trained_on(tiny):
    policy = tiny_policy(tiny)
    episodes = play(policy, calculator())
    first, second, last = episodes[2].turns
    assert [turn.paused for turn in episodes[2].turns] == [True, True, False]
    assert not any(turn.cut_off for turn in episodes[2].turns)
    whole = policy.chat.decode(last.context + last.tokens)
    said = f"{first.text} = {first.text[3]};{second.text} = {second.text[3]};{last.text}"
    assert whole.endswith(f"assistant\n{said}<|im_end|>")
    (sequence,) = sequences_of(episodes[2], [True] * episodes[2].length, 0)
    trained = policy.chat.decode([sequence.ids[target.position] for target in sequence.targets])
    assert trained == f"{first.text}{second.text}{last.text}<|im_end|>"
    assert episodes[2].record()["turns"][0]["info"] == {"left": 1}
    assert_learners_agree(policy, episodes)
    policy.sampler = ReferenceSampler(policy.model, 10**6)
    assert tokens(play(policy, calculator())) == tokens(episodes)


def test_max_new_tokens_bounds_all_the_pieces_of_a_reply(tiny):
    *_, episode = play(tiny_policy(tiny), calculator(max_new_tokens=11))
    call, rest, *_ = episode.turns
    assert (call.paused, len(call.tokens) + len(rest.tokens), rest.cut_off) == (True, 11, True)


def test_max_context_ends_an_episode_and_loses_one_that_never_spoke(tiny):
    policy = tiny_policy(tiny)
    opening = len(policy.chat.context("Say the number."))
    assert [len(e.turns) for e in play(policy, calculator(max_new_tokens=30, max_context=opening + 30))] == [1, 1, 1]
    assert all(episode.lost for episode in play(policy, calculator(max_context=opening)))


@pytest.mark.parametrize("concurrency", [3, lambda: 3])
def test_so_many_environments_are_open_at_once_and_step_together(tiny, concurrency):
    together, open_now, most = threading.Barrier(3, timeout=20), set(), []

    class Waiting:
        def reset(self, row):
            open_now.add(self)
            most.append(len(open_now))
            return str(row["n"])

        def step(self, reply):
            together.wait()
            return kit.Step(done=True)

        def close(self):
            open_now.remove(self)

    task = kit.Task([{"n": n} for n in range(9)], env=Waiting, concurrency=concurrency, max_new_tokens=2, test=0, dev=0)
    episodes = play(tiny_policy(tiny), task)
    assert [episode.turns[0].observation for episode in episodes] == list(map(str, range(9)))
    assert (max(most), open_now) == (3, set())


def test_a_stop_string_is_not_looked_for_in_the_end_token(tiny):
    task = kit.Task([{"prompt": "Say"}], lambda completion: 0, grammar=["no"], stop=">", test=0, dev=0)
    assert not play(tiny_policy(tiny), task)[0].turns[0].paused
