"""A few supervised steps on the look of a right reply, for a model that cannot write one unaided."""

import random
from collections.abc import Hashable, Iterator
from functools import partial

import torch
from tqdm.auto import trange

from kit.core.episodes import Episode, Row, Turn, expert_reply
from kit.core.errors import KitError
from kit.engine.policy import Policy
from kit.envs.rollouts import play_fixed
from kit.envs.task import Task
from kit.training.optimiser import Optimiser

EPISODES_A_STEP = 8
LEARNING_RATES = {"small": 5e-4, "standard": 1e-4}


def warm_start(policy: Policy, task: Task, steps: int, seed: int) -> None:
    """Each observation is paired with the expert's reply to another, which teaches the format and no judgement."""
    rng = random.Random(f"{seed} warm start")
    optimiser = Optimiser.adamw(policy, LEARNING_RATES[policy.plan.preset], steps, (0.9, 0.999))
    for step in trange(steps, desc="Warm start", leave=False):
        turns, others = (_expert_turns(policy, task, rng.choices(task.train, k=EPISODES_A_STEP)) for _ in range(2))
        if not (turns and others):
            raise KitError("The environment was unavailable during the warm start. Mend that, and train again.")
        replies = [rng.choice([t for own, t in others if own == kind] or [turn]).tokens for kind, turn in turns]
        episodes = [
            Episode({}, [Turn("", "", turn.context, reply, masks=[None] * len(reply))])
            for (_, turn), reply in zip(turns, replies, strict=True)
        ]
        optimiser.backward(partial(_losses, policy, episodes))
        optimiser.step(step)


def _losses(policy: Policy, episodes: list[Episode]) -> Iterator[torch.Tensor]:
    lengths = [episode.length for episode in episodes]
    scores = policy.learner.score(episodes, [[True] * max(lengths)] * len(episodes), entropy=False)
    yield -scores.logprobs.sum() / sum(lengths)


def _expert_turns(policy: Policy, task: Task, rows: list[Row]) -> list[tuple[Hashable, Turn]]:
    """Each with its kind: whether it pauses, goes on from a pause, or closes an episode of several turns."""
    turns: list[tuple[Hashable, Turn]] = []
    for row in rows:
        previous, played = None, play_fixed(task, row, _expert).turns
        for turn in played:
            turn.context = policy.chat.context(turn.observation, previous)
            turn.tokens = policy.chat.encode(turn.text) + [policy.chat.end_of_turn] * (not turn.paused)
            # Where one grammar serves every turn, being the last is judgement and not format.
            closes = turn is played[-1] and callable(task.grammar)
            turns.append(((turn.paused, bool(previous and previous.paused), closes), turn))
            previous = turn
    return turns


def _expert(env: object, row: Row) -> str:
    reply = expert_reply(env)
    if reply is None:
        raise KitError('A warm start needs right replies: give the rows an "answer", or the environment an expert().')
    return reply
