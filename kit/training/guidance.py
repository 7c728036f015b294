"""Right replies, an expert's or a gold answer. GRPO cannot learn what is never sampled, so they are offered to it."""

from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Any

from kit.core.episodes import Episode, Row, expert_reply
from kit.engine.policy import Policy
from kit.envs.openings import HeldOutOpenings
from kit.envs.rollouts import open_game, play_fixed
from kit.envs.task import Task
from kit.training.advantages import groups_of

ANSWERS_KNOWN = 2000
# A reply this much longer than the answer, as "The answer is 18." is, has had no room to reason.
BARE_FACTOR, BARE_TOKENS = 1.5, 5


@dataclass
class Expert:
    """An environment's `expert()`, or the gold answers of a one-turn task."""

    policy: Policy
    task: Task
    held_out: HeldOutOpenings | None = None

    def guide(self, episodes: list[Episode], group_size: int) -> list[Episode]:
        """The batch, where the expert takes the last place of each group that wholly failed, if it outscores it."""
        groups = groups_of(episodes, group_size)
        failed = [group for group in groups if not any(episode.lost or episode.success for episode in group)]
        if failed and self.suits(episodes):
            for group in failed:
                right = self.play(group[0].row)
                if right and right.reward > max(episode.reward for episode in group):
                    group[-1] = replace(right, guided=True)
        return [episode for group in groups for episode in group]

    def play(self, row: Row) -> Episode | None:
        """Its episode, with the true reward and the model's ids. None where it has no reply, or fails."""
        try:
            episode = play_fixed(self.task, row, _reply)
        except _NoReply:
            return None
        if episode.lost or episode.success is False or not episode.turns:
            return None
        if self.held_out and self.held_out.repeated_by(episode):
            return None
        episode = self.policy.chat.tokenized(episode)
        for turn in episode.turns:
            # Nothing was sampled.
            turn.logprobs = [0.0] * len(turn.tokens)
        return episode if fits_context(self.policy, self.task, episode) else None

    @cached_property
    def exists(self) -> bool:
        if self.task.one_turn:
            scorers = filter(None, (self.task.scorer, self.task.outcome))
            return any(scorer.may_read("answer") for scorer in scorers) and bool(self._answers)
        with open_game(self.task, self.task.train[0]) as game:
            # With tools, the user's own object is inside the kit's.
            return hasattr(getattr(game.env, "instance", game.env), "expert")

    def suits(self, own: list[Episode]) -> bool:
        """Whether its replies are of the kind of the model's `own`, which would else learn to skip its reasoning."""
        own = [episode for episode in own if episode.turns]
        if not (own and self.exists):
            return False
        if self.task.one_turn:
            bare = [self._is_bare(episode) for episode in own if self.task.gold.written(episode.row)]
            return fmean(bare or [False]) > 0.5
        if fmean(map(_thinks, own)) < 0.5:
            return True
        right = self.play(own[0].row)
        return bool(right and _thinks(right))

    def _is_bare(self, episode: Episode) -> bool:
        """An answer alone, or one that opens the reply: what follows an answer is no reasoning."""
        turn, gold = episode.turns[0], self.policy.chat.encode(self._written(episode.row))
        if len(turn.tokens) <= BARE_FACTOR * len(gold) + BARE_TOKENS:
            return True
        return turn.text.strip().partition("\n")[0].strip().casefold() in self._answers

    @cached_property
    def _answers(self) -> set[str]:
        return {self._written(row).casefold() for row in self.task.train[:ANSWERS_KNOWN]} - {""}

    def _written(self, row: Row) -> str:
        gold = self.task.gold
        return gold.form(answer) if (answer := gold.written(row)) and gold.form else ""


def fits_context(policy: Policy, task: Task, episode: Episode) -> bool:
    longest = task.longest_context(policy.longest_context)
    return all(len(turn.context) + len(turn.tokens) <= longest for turn in episode.turns)


def _thinks(episode: Episode) -> bool:
    return episode.turns[0].text.lstrip().startswith("<think>")


class _NoReply(Exception):
    pass


def _reply(env: Any, row: Row) -> str:
    if (reply := expert_reply(env)) is None:
        raise _NoReply
    return reply
