"""A sampler and a learner that share each call among the processes.

Rewards, advantages and TRL's loss stay in the main process and see the whole batch. So the update is that of one
process, whatever the loss type, and however unequal the shares' turns and tokens are.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, TypeVar

import torch

from kit.core.episodes import Episode
from kit.engine.learners import Scores
from kit.engine.loading import Recipe
from kit.engine.parallel.team import Team
from kit.engine.parallel.worker import Order, gpu_of
from kit.engine.policy import Policy
from kit.engine.sampling.completions import Completion

T = TypeVar("T")


def share(policy: Policy, recipe: Recipe, team: Team) -> None:
    """Have every worker load the model, and from then on take a part of the policy's work."""
    # One vLLM server samples for all.
    served = recipe.vllm is not None and recipe.vllm["mode"] == "server"
    theirs = replace(recipe, vllm=None) if served else recipe
    gpus = team.order("load", [(theirs,)] * team.size, lambda _: gpu_of(policy))
    team.adapter = None
    if len(set(gpus)) == team.size:
        team.all_together("use_nccl", team.link.use_nccl)
    policy.learner = SharedLearner(policy.learner, policy, team)
    if not served:
        policy.sampler = SharedSampler(policy.sampler, policy, team)


class _Shared:
    """Settings such as `pack_tokens` are read from, and written to, the main process's own part."""

    def __init__(self, own: Any, policy: Policy, team: Team) -> None:
        vars(self).update(own=own, policy=policy, team=team, weights=list(policy.trainable.values()))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.own, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.own, name, value)

    def _send_weights(self) -> None:
        if (now := self.policy.fingerprint()) != self.team.adapter:
            self.team.all_together("weights", lambda: self.team.link.copy_from_main(self.weights))
            self.team.adapter = now

    def _split(self, items: list[T]) -> list[list[T]]:
        # Neighbours share prefixes, so they stay together.
        size = self.team.size
        return [items[-(-len(items) * rank // size) : -(-len(items) * (rank + 1) // size)] for rank in range(size)]


class SharedSampler(_Shared):
    def forget(self, free_memory: bool = False) -> None:
        if self.team.broken:
            return self.own.forget(free_memory)
        self.team.order("forget", [(free_memory,)] * self.team.size, self.own.forget)

    def complete(self, completions: list[Completion]) -> None:
        self._send_weights()
        mine, *others = self._split(completions)
        orders = [([Order.of(completion) for completion in part],) for part in others]
        _, *answers = self.team.order("complete", [(mine,), *orders], self.own.complete)
        for completion, answer in zip(chain(*others), chain(*answers), strict=True):
            completion.tokens, completion.logprobs, completion.masks, completion.paused = answer
            completion.done = True


class SharedLearner(_Shared):
    def score(
        self, episodes: list[Episode], wanted: Sequence[Sequence[bool]], temperature: float = 1.0, entropy: bool = True
    ) -> Scores:
        busy = [row for row, own in enumerate(wanted) if any(own)]
        # A run that has lost its workers still scores one probe as it stops.
        if len(busy) < 2 or self.team.broken:
            return self.own.score(episodes, wanted, temperature, entropy)
        self._send_weights()
        parts, learning = self._split(busy), torch.is_grad_enabled()
        settings = (temperature, entropy), (self.own.pack_tokens, self.own.checkpointing), learning
        shares = [([_bare(episodes[row]) for row in rows], [wanted[row] for row in rows], *settings) for rows in parts]
        tables = self.team.order(
            "score", shares, lambda own, cells, *_: torch.stack(self.own.score(own, cells, temperature, entropy), -1)
        )
        mine = tables[0]
        table = mine.new_zeros(len(episodes), *mine.shape[1:])
        table[busy] = torch.cat([part.detach().to(mine.device) for part in tables if part is not None])

        def backward(gradient: torch.Tensor) -> None:
            gradients = [(gradient[parts[0]],), *((gradient[rows].cpu(),) for rows in parts[1:])]
            self.team.order("backward", gradients, mine.backward)
            self.team.all_together("gradients", lambda: self.team.link.add_gradients_to_main(self.weights))

        if learning:
            table.requires_grad_().register_hook(backward)
        return Scores(*table.unbind(-1))


def _bare(episode: Episode) -> Episode:
    """Without what the task put there, which may be of classes that only a notebook knows."""
    return Episode({}, [replace(turn, observation="", parts={}, info={}) for turn in episode.turns])
