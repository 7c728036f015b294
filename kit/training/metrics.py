"""A batch of episodes in figures."""

from itertools import compress
from statistics import fmean
from typing import Any

from kit.core.episodes import Episode, Turn
from kit.envs.task import Task
from kit.training.advantages import groups_of, reward_std


def describe(task: Task, episodes: list[Episode], group_size: int) -> dict[str, Any]:
    """Of the model's own episodes. `success` is None where the task does not say what that is."""
    scored = [episode for episode in episodes if not episode.lost]
    turns = [turn for episode in scored for turn in episode.turns]
    groups = groups_of(episodes, group_size)
    parts, logged = [episode.parts for episode in scored], [episode.metrics for episode in scored]
    outcomes = [episode.success for episode in scored]
    surprises = [-p for turn in turns for p in compress(turn.logprobs, free_in(turn))]
    replies = [tuple(turn.text for turn in episode.turns) for episode in scored]
    return {
        **{name: fmean(own[name] for own in logged if name in own) for name in sorted(set().union(*logged))},
        "reward": fmean(episode.reward for episode in scored),
        "reward_std": fmean(map(reward_std, groups)),
        "frac_reward_zero_std": fmean(not reward_std(group) for group in groups),
        "success": fmean(map(bool, outcomes)) if task.knows_success(outcomes) else None,
        **{f"rewards/{name}": fmean(own.get(name, 0.0) for own in parts) for name in sorted(set().union(*parts))},
        # The mean surprise of sampled tokens estimates the entropy without another pass over the vocabulary.
        "entropy": fmean(surprises or [0.0]),
        "length": fmean(episode.length for episode in scored),
        "cut_off": fmean(turn.cut_off for turn in turns),
        **({} if task.one_turn else {"out_of_room": fmean(episode.out_of_room for episode in scored)}),
        **(_tool_figures(scored) if task.toolbox else {}),
        "distinct_replies": len(set(replies)),
        "lost": len(episodes) - len(scored),
    }


def _tool_figures(episodes: list[Episode]) -> dict[str, float]:
    """Under TRL's names: the calls an episode, and the share of them that failed."""
    infos = [turn.info for episode in episodes for turn in episode.turns]
    calls, errors = (sum(info.get(name, 0) for info in infos) for name in ("tool_calls", "tool_errors"))
    return {"tools/call_frequency": calls / len(episodes), "tools/failure_frequency": errors / max(calls, 1)}


def free_in(turn: Turn) -> list[bool]:
    """Which tokens the model chose, as opposed to those that a grammar forced."""
    return [not mask or mask.count > 1 for mask in turn.masks]
