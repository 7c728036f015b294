"""The generic tier: the model's own layers and autograd run over a prefix tree, and only attention is the kit's."""

from contextlib import AbstractContextManager
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from kit.engine.families import Family
from kit.engine.fast.attention import TreeAttention
from kit.engine.fast.decoder import Read
from kit.engine.fast.tree import Segment, Tree
from kit.engine.fast.work import Work
from kit.engine.sampling.distribution import to_device

ATTENTION = "prefix_tree"


class GenericDecoder:
    def __init__(self, model: Any, dtype: torch.dtype, work: Work, family: Family) -> None:
        self.model, self.dtype, self.work, self.family = model, dtype, work, family
        self.body, self.lm_head = model.get_base_model().get_decoder(), model.get_output_embeddings()
        self.device = self.lm_head.weight.device
        self.weights = [weight for weight in model.parameters() if weight.requires_grad]
        # With a GPU's ragged attention and CUDA graphs, or masked in plain torch.
        self.tuned = False
        # Routing to experts, or rescaling the rotation, reads a tensor's values, which a graph cannot record.
        self.static = False
        AttentionInterface.register(ATTENTION, _attention)
        AttentionMaskInterface.register(ATTENTION, sdpa_mask)
        self.body.config._attn_implementation = ATTENTION
        for layer in self.body.layers:
            if hasattr(layer, family.recurrent):
                _give_sequences_their_own_rows(layer, getattr(layer, family.recurrent))

    def refresh(self) -> None:
        """It keeps no copy of the adapter."""

    def allocate(self, nodes: int) -> list[Tensor]:
        """A KV cache: for each layer that attends, [2, nodes, key heads, width]."""
        return [torch.empty(2, nodes, *layout, dtype=self.dtype, device=self.device) for layout in self._layouts]

    def prefill(self, tree: Tree, segments: list[Segment], stores: list[Tensor]) -> Tensor:
        return self._forward(tree, _Pass(self, segments, stores))

    def decode(self, tokens: Tensor, positions: Tensor, slots: Tensor, stores: list[Tensor], read: Read) -> Tensor:
        """As `prefill`, from tensors that are already on the GPU."""
        # In training mode a checkpointed layer reads the random state, which a graph cannot record either.
        self.model.eval()
        slots, waiting = slots.long(), iter(stores)

        def attend(queries: Tensor, pairs: Tensor, window: int | None) -> Tensor:
            return read(queries, next(waiting).index_copy_(1, slots, pairs), window)

        return self._run(tokens.long(), positions.long(), SimpleNamespace(attend=attend, dtype=self.dtype))

    def hidden_states(self, tree: Tree, segments: list[Segment]) -> Tensor:
        return self._forward(tree, _Pass(self, segments))

    def head(self, hidden: Tensor) -> Tensor:
        logits = self.lm_head(hidden.to(self.dtype))
        cap = getattr(self.body.config, "final_logit_softcapping", None)
        return (logits / cap).tanh() * cap if cap else logits

    def autocast(self) -> AbstractContextManager:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False)

    @cached_property
    @torch.no_grad()
    def _layouts(self) -> list[torch.Size]:
        """Layers may differ in their key heads and their width, which one token shows."""
        tree = Tree()
        trial = _Pass(self, [tree.extend([], [0])])
        self._forward(tree, trial)
        return trial.layouts

    def _forward(self, tree: Tree, tree_pass: "_Pass") -> Tensor:
        columns = [[own[node] for node in tree_pass.nodes] for own in (tree.tokens, tree.positions)]
        tokens, positions = to_device(columns, self.device)
        return self._run(tokens, positions, tree_pass)

    def _run(self, tokens: Tensor, positions: Tensor, tree_pass: Any) -> Tensor:
        tokens, positions = tokens[None], positions[None]
        # Given a mask of four axes, transformers builds none of its own.
        unread = tokens.new_empty(1, 1, 0, 0)
        with self.autocast():
            output = self.body(
                input_ids=tokens, position_ids=positions, attention_mask=unread, use_cache=False, tree_pass=tree_pass
            )
        return output.last_hidden_state[0]


class _Pass:
    """The new nodes of some segments, on their way through the layers. With `stores` they join the KV cache."""

    def __init__(self, decoder: GenericDecoder, segments: list[Segment], stores: list[Tensor] | None = None) -> None:
        self.decoder, self.segments, self.stores, self.dtype = decoder, segments, stores, decoder.dtype
        self.nodes = [node for segment in segments for node in segment.fresh]
        self.layouts: list[torch.Size] = []
        self._slots = to_device(self.nodes, decoder.device)
        self._longest = max(len(segment.path) for segment in segments)
        self._attentions: dict[tuple[int | None, int], TreeAttention] = {}

    def attend(self, queries: Tensor, pairs: Tensor, window: int | None) -> Tensor:
        attention = self._attention(window if window and window < self._longest else None, pairs.shape[2])
        if self.stores is None:
            attended = _Differentiable.apply(attention, queries, pairs)
        else:
            attended, _ = attention(queries, self.stores[len(self.layouts)].index_copy_(1, self._slots, pairs))
        self.layouts.append(pairs.shape[2:])
        return attended

    @cached_property
    def rows(self) -> tuple[Tensor, Tensor]:
        """Each path as a row, padded at the right; and where each node is in those rows."""
        paths = [path + path[-1:] * (self._longest - len(path)) for path, _ in self.segments]
        places = [
            row * self._longest + column
            for row, (path, new) in enumerate(self.segments)
            for column in range(len(path) - new, len(path))
        ]
        return to_device(paths, self.decoder.device), to_device(places, self.decoder.device)

    def _attention(self, window: int | None, key_heads: int) -> TreeAttention:
        if (window, key_heads) not in self._attentions:
            decoder = self.decoder
            self._attentions[window, key_heads] = TreeAttention(
                self.segments, decoder.dtype, decoder.device, decoder.tuned, self.stores is None, window
            )
        return self._attentions[window, key_heads]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, attention: TreeAttention, queries: Tensor, pairs: Tensor) -> Tensor:
        result, ctx.notes = attention(queries, pairs)
        ctx.attention = attention
        ctx.save_for_backward(queries, pairs, result)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.attention.back(gradient.contiguous(), *ctx.saved_tensors, ctx.notes)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, tree_pass: _Pass | None = None, **options: Any
) -> tuple[Tensor, None]:
    if tree_pass is None:
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    # Each comes as [1, heads, nodes, width]. The kit divides by the root of the width, whatever the model's scale is.
    queries = (
        (query[0] * (options["scaling"] * query.shape[-1] ** 0.5)).transpose(0, 1).to(tree_pass.dtype).contiguous()
    )
    pairs = torch.cat([key, value]).transpose(1, 2).to(tree_pass.dtype).contiguous()
    return tree_pass.attend(queries, pairs, options.get("sliding_window")).view(1, *queries.shape), None


def _give_sequences_their_own_rows(layer: Any, recurrent: Any) -> None:
    """A recurrent state would leak from one branch into the next. The rest of the layer still runs once a node."""
    own_forward = recurrent.forward

    def note_the_pass(_: Any, args: Any, kwargs: dict[str, Any]) -> None:
        recurrent.tree_pass = kwargs.get("tree_pass")

    def forward(hidden_states: Tensor, **options: Any) -> Tensor:
        if recurrent.tree_pass is None:
            return own_forward(hidden_states=hidden_states, **options)
        paths, places = recurrent.tree_pass.rows
        return own_forward(hidden_states=F.embedding(paths, hidden_states[0])).flatten(0, 1)[None, places]

    layer.register_forward_pre_hook(note_the_pass, with_kwargs=True)
    recurrent.forward = forward
