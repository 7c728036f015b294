from typing import ClassVar

import pytest

import kit
from kit.envs.rollouts import roll_out
from tests.tiny import Echo, echo_task, letter_task, tiny_policy


@pytest.fixture(scope="module")
def play(tiny):
    policy = tiny_policy(tiny)
    return lambda task, rows=None: roll_out(policy, task, rows or task.train[:6], policy.decoding(4), "seed")


class Closing(Echo):
    closed: ClassVar[list] = []

    def close(self):
        self.closed.append(self)


def test_an_outage_leaves_that_episode_unscored_and_all_are_closed(play):
    class Flaky(Closing):
        def step(self, reply):
            if self.left == 3:
                raise kit.EnvUnavailable("down")
            return super().step(reply)

    Closing.closed.clear()
    episodes = play(echo_task(env=Flaky))
    assert [episode.lost for episode in episodes] == ["down" if e.row["turns"] == 3 else None for e in episodes]
    assert any(episode.lost for episode in episodes)
    assert len(Closing.closed) == 6


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda self, reply: 1 / 0, "Broken.step raised ZeroDivisionError"),
        (lambda self, reply: ("obs", 1.0, True), "returned a tuple"),
        (lambda self, reply: kit.Step("obs", float("nan")), "reward of nan"),
        (lambda self, reply: kit.Step({"text": "obs"}), "as an observation"),
    ],
)
def test_a_broken_environment_is_named_and_never_scored(play, step, cause):
    Closing.closed.clear()
    with pytest.raises(kit.KitError, match=cause):
        play(echo_task(env=type("Broken", (Closing,), {"step": step})))
    assert len(Closing.closed) == 6


def test_episodes_end_at_max_turns(play):
    assert max(len(episode.turns) for episode in play(echo_task(max_turns=2))) == 2


def test_a_batch_reward_sees_the_whole_batch_once(play):
    calls = []

    def rank(completions, **columns):
        calls.append(len(completions))
        return list(range(len(completions)))

    episodes = play(letter_task(rewards=[(rank, 0.5)]))
    assert calls == [6]
    assert [episode.parts for episode in episodes] == [{"rank": n / 2} for n in range(6)]


def test_a_prompt_beyond_the_context_is_left_out_and_not_cut(play):
    long, short = play(letter_task(), [{"prompt": "q" * 3000, "answer": "no"}, {"prompt": "q", "answer": "no"}])
    assert "2048 tokens" in long.lost
    assert not long.turns
    assert short.lost is None
