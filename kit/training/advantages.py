"""How much better than its group each episode did. A lost episode is no part of any mean."""

from statistics import fmean, stdev

from kit.episodes import Episode

# TRL's guard against dividing by a spread of zero.
EPSILON = 1e-4


def groups_of(episodes: list[Episode], size: int) -> list[list[Episode]]:
    return [episodes[start : start + size] for start in range(0, len(episodes), size)]


def spread(episodes: list[Episode]) -> float:
    rewards = [episode.reward for episode in episodes if not episode.lost]
    # Sums of the same parts in another order differ in their last bits, which is no spread.
    return stdev(rewards) if rewards and max(rewards) - min(rewards) > 1e-9 else 0.0


def advantages(episodes: list[Episode], group_size: int, scale: str) -> list[float]:
    """`scale` is TRL's `scale_rewards`: divide by the spread of the "group", of the "batch", or by "none"."""
    result = []
    batch_spread = spread(episodes)
    for group in groups_of(episodes, group_size):
        if not (own_spread := spread(group)):
            result += [0.0] * len(group)
            continue
        mean = fmean(episode.reward for episode in group if not episode.lost)
        divisor = {"group": own_spread + EPSILON, "batch": batch_spread + EPSILON, "none": 1.0}[scale]
        result += [0.0 if episode.lost else (episode.reward - mean) / divisor for episode in group]
    return result
