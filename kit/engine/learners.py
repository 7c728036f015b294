"""Log-probabilities with gradients, by the reference path and by the fast one. Memory is that of one pack."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from kit.core.episodes import Episode, Mask
from kit.engine.fast.decoder import Decoder
from kit.engine.fast.generic import GenericDecoder
from kit.engine.fast.head import token_logprobs
from kit.engine.fast.tree import Segment, Tree
from kit.engine.fast.update import hidden_states
from kit.engine.memory import LOGIT_ROWS
from kit.engine.sampling.distribution import FORBIDDEN, constrain, tempered, to_device
from kit.engine.vision import Vision, model_inputs


class Target(NamedTuple):
    """A token to score: where it stands in its sequence, what was allowed there, and where its scores go."""

    position: int
    mask: Mask | None
    cell: int


class Pick(NamedTuple):
    """A token to score, by the row of the state that it follows."""

    row: int
    mask: Mask | None
    token: int


@dataclass
class TokenSequence:
    """Turns that extend one context."""

    ids: list[int]
    targets: list[Target] = field(default_factory=list)


class Scores(NamedTuple):
    """One row an episode and one column for each token that it wrote; zero where a token was not scored."""

    logprobs: torch.Tensor
    entropies: torch.Tensor
    # Minus the log of the probability that the model, left alone, gives to what the grammar allows.
    format_nll: torch.Tensor
    # The mean log-probability of the tokens that the grammar allows.
    coverage: torch.Tensor


def sequences_of(episode: Episode, wanted: Sequence[bool], first_cell: int) -> list[TokenSequence]:
    """The sequences that hold the wanted tokens of an episode, each cut after its last one."""
    sequences: list[TokenSequence] = []
    written = 0
    for turn in episode.turns:
        if not sequences or turn.context[: len(sequences[-1].ids)] != sequences[-1].ids:
            sequences.append(TokenSequence([]))
        sequences[-1].ids = turn.context + turn.tokens
        for offset, mask in enumerate(turn.masks):
            if wanted[written + offset]:
                sequences[-1].targets.append(Target(len(turn.context) + offset, mask, first_cell + written + offset))
        written += len(turn.tokens)
    return [TokenSequence(s.ids[: s.targets[-1].position + 1], s.targets) for s in sequences if s.targets]


class Learner(ABC):
    def __init__(self, device: torch.device, pack_tokens: int, checkpointing: bool) -> None:
        self.device, self.pack_tokens, self.checkpointing = device, pack_tokens, checkpointing

    @abstractmethod
    def packs(self, sequences: list[TokenSequence]) -> list[list[TokenSequence]]: ...

    @abstractmethod
    def forward(self, pack: list[TokenSequence]) -> tuple[torch.Tensor, list[list[int]]]:
        """A state for each token, and for each sequence the rows of its tokens' states."""

    @abstractmethod
    def head(self, states: torch.Tensor) -> torch.Tensor: ...

    def score(
        self, episodes: list[Episode], wanted: Sequence[Sequence[bool]], temperature: float = 1.0, entropy: bool = True
    ) -> Scores:
        width = len(wanted[0])
        sequences = [s for row, e in enumerate(episodes) for s in sequences_of(e, wanted[row], row * width)]
        table = torch.zeros(len(episodes) * width, len(Scores._fields), device=self.device)
        if sequences:
            packs = self.packs(sequences)
            jobs = [(partial(self._score_pack, pack, temperature, entropy), table) for pack in packs]
            cells = [target.cell for pack in packs for sequence in pack for target in sequence.targets]
            table = table.index_copy(0, to_device(cells, self.device), _one_at_a_time(jobs))
        return Scores(*table.view(len(episodes), width, -1).unbind(-1))

    def _score_pack(
        self, pack: list[TokenSequence], temperature: float, entropy: bool, _: torch.Tensor
    ) -> torch.Tensor:
        states, rows = self.forward(pack)
        picks = [
            Pick(own[position - 1], mask, sequence.ids[position])
            for sequence, own in zip(pack, rows, strict=True)
            for position, mask, _cell in sequence.targets
        ]
        return self._score_picks(states, picks, temperature, entropy)

    def _score_picks(self, states: torch.Tensor, picks: list[Pick], temperature: float, entropy: bool) -> torch.Tensor:
        # Tokens after one prefix, under one mask, share their logits.
        followers: dict[tuple[int, Mask | None], list[tuple[int, int]]] = {}
        for order, (row, mask, token) in enumerate(picks):
            followers.setdefault((row, mask), []).append((order, token))
        keys = list(followers)
        jobs, lot = [], LOGIT_ROWS[self.device.type]
        rows = to_device([row for row, _ in keys], self.device)
        for index, chunk in enumerate(states.index_select(0, rows).split(lot)):
            own_keys = keys[index * lot : (index + 1) * lot]
            cells = [(row, token) for row, key in enumerate(own_keys) for _, token in followers[key]]
            masks = [mask for _, mask in own_keys]
            jobs.append((partial(self._score_rows, masks, to_device(cells, self.device), temperature, entropy), chunk))
        orders = [order for key in keys for order, _ in followers[key]]
        return _one_at_a_time(jobs)[to_device(orders, self.device).argsort()]

    def _score_rows(
        self, masks: list[Mask | None], cells: torch.Tensor, temperature: float, entropy: bool, states: torch.Tensor
    ) -> torch.Tensor:
        rows, tokens = cells.T
        logprobs = tempered(self.head(states), temperature).log_softmax(-1)
        format_nll = entropies = coverage = torch.zeros(len(states), device=self.device)
        if any(masks):
            logprobs = constrain(logprobs, masks)
            format_nll = -logprobs.logsumexp(-1)
            logprobs = logprobs + format_nll[:, None]
        if entropy:
            entropies = -(logprobs.exp() * logprobs).sum(-1)
        if entropy and any(masks):
            allowed = logprobs > FORBIDDEN / 2
            coverage = logprobs.where(allowed, 0).sum(-1) / allowed.sum(-1)
        return torch.stack([logprobs[rows, tokens], entropies[rows], format_nll[rows], coverage[rows]], dim=1)


def _one_at_a_time(jobs: Sequence[tuple[Callable[[torch.Tensor], torch.Tensor], torch.Tensor]]) -> torch.Tensor:
    """Join the jobs' results, keeping the activations of the last alone: the others run again in the backward pass."""
    results = []
    for job, argument in jobs[:-1]:
        if torch.is_grad_enabled():
            # A checkpoint is differentiated only if one of its inputs is.
            argument = argument if argument.requires_grad else argument.new_zeros((), requires_grad=True)
            results.append(checkpoint(job, argument, use_reentrant=True, preserve_rng_state=False))
        else:
            results.append(job(argument))
    return torch.cat([*results, jobs[-1][0](jobs[-1][1])])


def _prepare_layers(model: Any, checkpointing: bool) -> None:
    """For a backward pass through the model's own layers, which transformers checkpoints only in training mode."""
    if not torch.is_grad_enabled():
        return
    if checkpointing and model.supports_gradient_checkpointing and not model.is_gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if not model.training:
        model.train()


class ReferenceLearner(Learner):
    """The model's own forward pass, on sequences padded at the right, where a causal model cannot see the padding."""

    def __init__(self, model: Any, pack_tokens: int, vision: Vision | None = None, checkpointing: bool = False) -> None:
        super().__init__(model.device, pack_tokens, checkpointing)
        self.model, self.vision = model, vision

    def packs(self, sequences: list[TokenSequence]) -> list[list[TokenSequence]]:
        size = 1 if self.vision else max(1, self.pack_tokens // max(len(sequence.ids) for sequence in sequences))
        return [sequences[start : start + size] for start in range(0, len(sequences), size)]

    def forward(self, pack: list[TokenSequence]) -> tuple[torch.Tensor, list[list[int]]]:
        _prepare_layers(self.model, self.checkpointing)
        width = max(len(sequence.ids) for sequence in pack)
        ids = [s.ids + s.ids[-1:] * (width - len(s.ids)) for s in pack]
        dtype = self.model.get_input_embeddings().weight.dtype
        autocast = torch.autocast(self.device.type, dtype, enabled=dtype != torch.float32)
        with autocast, model_inputs(ids, self.vision, self.device) as inputs:
            logits = self.model(**inputs, use_cache=False).logits
        return logits.flatten(0, 1), [list(range(row * width, (row + 1) * width)) for row in range(len(pack))]

    def head(self, states: torch.Tensor) -> torch.Tensor:
        return states


class TreeLearner(Learner):
    """Sequences packed as a prefix tree, so that what they share is computed once."""

    def __init__(self, decoder: Any, pack_tokens: int, checkpointing: bool) -> None:
        super().__init__(decoder.device, pack_tokens, checkpointing)
        self.decoder = decoder

    def packs(self, sequences: list[TokenSequence]) -> list[list[TokenSequence]]:
        packs: list[list[TokenSequence]] = []
        tree = Tree()
        for sequence in sequences:
            inputs = sequence.ids[:-1]
            known = tree.find(inputs)
            if not packs or self._overfills(packs[-1], sequence, len(tree), len(inputs) - len(known)):
                packs.append([])
                tree, known = Tree(), []
            tree.extend(known, inputs[len(known) :])
            packs[-1].append(sequence)
        # The last pack is the one that need not be computed twice, so it should be a full one.
        return packs[::-1]

    def _overfills(self, pack: list[TokenSequence], sequence: TokenSequence, nodes: int, added: int) -> bool:
        """Whether a pack of so many nodes has no room for the sequence, which adds so many."""
        return added > 0 and nodes + added > self.pack_tokens

    def forward(self, pack: list[TokenSequence]) -> tuple[torch.Tensor, list[list[int]]]:
        tree = Tree()
        segments = [tree.extend([], sequence.ids[:-1]) for sequence in pack]
        self.decoder.work.update(segments, torch.is_grad_enabled(), self.checkpointing)
        return self.states(tree, segments), [segment.path for segment in segments]

    @abstractmethod
    def states(self, tree: Tree, segments: list[Segment]) -> torch.Tensor:
        """The final hidden state of every node."""

    def head(self, states: torch.Tensor) -> torch.Tensor:
        self.decoder.work.logits(len(states), torch.is_grad_enabled())
        return self.decoder.head(states)


class GenericLearner(TreeLearner):
    decoder: GenericDecoder

    def _overfills(self, pack: list[TokenSequence], sequence: TokenSequence, nodes: int, added: int) -> bool:
        if not (unshared := self.decoder.family.unshared):
            return super()._overfills(pack, sequence, nodes, added)
        # Recurrent layers keep activations for each padded sequence, whatever it shares.
        padded = (len(pack) + 1) * max(len(own.ids) - 1 for own in (*pack, sequence))
        return (1 - unshared) * (nodes + added) + unshared * padded > self.pack_tokens

    def states(self, tree: Tree, segments: list[Segment]) -> torch.Tensor:
        _prepare_layers(self.decoder.model, self.checkpointing)
        return self.decoder.hidden_states(tree, segments)


class FastLearner(TreeLearner):
    """The fused tier's."""

    decoder: Decoder

    def states(self, tree: Tree, segments: list[Segment]) -> torch.Tensor:
        return hidden_states(self.decoder, tree, segments, self.checkpointing)

    def _score_picks(self, states: torch.Tensor, picks: list[Pick], temperature: float, entropy: bool) -> torch.Tensor:
        if entropy or any(pick.mask for pick in picks):
            return super()._score_picks(states, picks, temperature, entropy)
        distinct: dict[Pick, int] = {}
        places = [distinct.setdefault(pick, len(distinct)) for pick in picks]
        rows, tokens = to_device([(pick.row, pick.token) for pick in distinct], self.device).T
        self.decoder.work.logits(len(rows), torch.is_grad_enabled())
        # On a CPU, plain indexing would add up a repeated row's gradients in the order that threads happen to come.
        logprobs = token_logprobs(states.index_select(0, rows), self.decoder.lm_head.weight, tokens, temperature)
        # In free text the other scores are zero.
        return F.pad(logprobs[to_device(places, self.device), None], (0, len(Scores._fields) - 1))
