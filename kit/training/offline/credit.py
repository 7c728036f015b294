"""The advantages of logged trajectories: the live run's own, with groups of any size and rewards that are missing."""

from collections import defaultdict
from statistics import fmean

from kit.core.episodes import Episode, Turn
from kit.store.logs import Trajectory
from kit.training.advantages import advantages


def logged_advantages(trajectories: list[Trajectory], alpha: float) -> list[list[float]]:
    """One for each turn. A trajectory that is alone with its question is compared with the mean of the whole log."""
    groups = defaultdict(list)
    for index, trajectory in enumerate(trajectories):
        groups[trajectory.group].append(index)
    result = dict(enumerate(_compared(trajectories, alpha))) if min(map(len, groups.values())) == 1 else {}
    for members in groups.values():
        if len(members) > 1:
            result |= zip(members, _compared([trajectories[index] for index in members], alpha), strict=True)
    return [result[index] for index in range(len(trajectories))]


def _compared(trajectories: list[Trajectory], alpha: float) -> list[list[float]]:
    names = sorted({name for trajectory in trajectories for name in trajectory.rewards})
    # A missing reward stands at the others' mean, where it earns neither credit nor blame.
    means = {name: fmean(t.rewards[name] for t in trajectories if name in t.rewards) for name in names}
    episodes = []
    for trajectory in trajectories:
        turns = [Turn("", "", turn_reward=turn.get("r_update")) for turn in trajectory.turns]
        turns[-1].reward = sum((means | trajectory.rewards).values())
        episodes.append(Episode({}, turns))
    return advantages(episodes, len(episodes), "none", alpha)
