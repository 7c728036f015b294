"""How much better than its group each episode did. A lost episode is no part of any mean."""

from statistics import fmean, stdev
from typing import TypeVar

from kit.core.episodes import Episode
from kit.training.config import ALPHA

# TRL's guard against dividing by a standard deviation of zero.
EPSILON = 1e-4

T = TypeVar("T")
# None where there is nothing to compare.
Rewards = list[float | None]


def groups_of(items: list[T], size: int) -> list[list[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def reward_std(episodes: list[Episode]) -> float:
    return _deviation(_rewards(episodes))


def advantages(episodes: list[Episode], group_size: int, scale: str, alpha: float = ALPHA) -> list[list[float]]:
    """One for each turn of each episode: `alpha` times the episode's, and the rest the turn's own where it has one.

    `scale` is TRL's `scale_rewards`: divide by the standard deviation of the "group", of the "batch", or by "none".
    """
    whole = _centred(_rewards(episodes), group_size, scale)
    if not has_turn_rewards(episodes):
        return [[gain] * len(episode.turns) for gain, episode in zip(whole, episodes, strict=True)]
    by_turn = [
        _centred([None if e.lost or n >= len(e.turns) else e.turns[n].turn_reward for e in episodes], group_size, scale)
        for n in range(max(len(episode.turns) for episode in episodes))
    ]
    return [
        [alpha * whole[index] + (1 - alpha) * own[index] for own in by_turn[: len(episode.turns)]]
        for index, episode in enumerate(episodes)
    ]


def has_turn_rewards(episodes: list[Episode]) -> bool:
    return any(turn.turn_reward is not None for episode in episodes for turn in episode.turns)


def _rewards(episodes: list[Episode]) -> Rewards:
    return [None if episode.lost else episode.reward for episode in episodes]


def _centred(rewards: Rewards, group_size: int, scale: str) -> list[float]:
    result = []
    batch_std = _deviation(rewards)
    for group in groups_of(rewards, group_size):
        if not (group_std := _deviation(group)):
            result += [0.0] * len(group)
            continue
        mean = fmean(reward for reward in group if reward is not None)
        divisor = {"group": group_std + EPSILON, "batch": batch_std + EPSILON, "none": 1.0}[scale]
        result += [0.0 if reward is None else (reward - mean) / divisor for reward in group]
    return result


def _deviation(rewards: Rewards) -> float:
    known = [reward for reward in rewards if reward is not None]
    # Sums of the same parts in another order differ in their last bits, which is no variance.
    return stdev(known) if known and max(known) - min(known) > 1e-9 else 0.0
