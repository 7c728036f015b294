"""The forward pass of Llama, Mistral, Qwen2 and Qwen3 over a flat list of tokens, with attention left to the caller.

It walks the loaded model's layers itself, because Unsloth's forward ignores a custom mask without a word.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from kit.fast.layers import Products
from kit.fast.tree import Segment, Tree, TreeAttention
from kit.sampling.distribution import to_device
from kit.vision import Patch

# Takes a layer's index and its raw queries, keys and values.
Attend = Callable[[int, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
Rotation = tuple[torch.Tensor, torch.Tensor]


class Unsupported(Exception):
    """The model has a feature that this forward pass lacks."""


class Decoder:
    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        causal_lm = model.get_base_model()
        config, self._head = causal_lm.config.get_text_config(), causal_lm.lm_head
        inner = causal_lm.model
        self.body = getattr(inner, "language_model", None) or getattr(inner, "text_model", None) or inner
        if config.hidden_act != "silu":
            raise Unsupported(f"its activation is {config.hidden_act}")
        if getattr(config, "sliding_window", None) and config.sliding_window < config.max_position_embeddings:
            raise Unsupported("it attends through a sliding window")
        self.dtype, self.device = dtype, self._head.weight.device
        self.heads, self.key_heads, self.eps = (
            config.num_attention_heads,
            config.num_key_value_heads,
            config.rms_norm_eps,
        )
        self.head_dim = getattr(config, "head_dim", None) or config.hidden_size // self.heads
        frequencies, self._rotary_scale = _rotary_frequencies(config, self.head_dim)
        self._frequencies = frequencies.to(self.device)
        # Qwen's vision models turn each frequency by one of time, height and width.
        sections = config.rope_parameters.get("mrope_section") or [len(frequencies)]
        self._axes = torch.arange(len(sections)).repeat_interleave(torch.tensor(sections)).to(self.device)
        self.layers = list(self.body.layers)
        self._products = [Products(layer, dtype) for layer in self.layers]

    @torch.no_grad()
    def refresh(self) -> None:
        """Bring the products' copy of the adapter up to date."""
        every = [fused for products in self._products for fused in products.all]
        torch._foreach_copy_(
            [c for fused in every for c in fused.copies], [w for fused in every for w in fused.weights]
        )

    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        return F.embedding(tokens, self.body.embed_tokens.weight).to(self.dtype)

    def inputs(self, tree: Tree, nodes: Sequence[int]) -> tuple[torch.Tensor, Rotation]:
        """The nodes' embeddings, a picture's patches among them, and their rotation."""
        tokens = [tree.tokens[node] for node in nodes]
        patches = {row: token for row, token in enumerate(tokens) if isinstance(token, Patch)}
        positions = np.array([[tree.positions[node] + tree.shifts[node]] * 3 for node in nodes])
        for row, patch in patches.items():
            tokens[row] = 0
            positions[row] += patch.offsets
        x = self.embed(to_device(tokens, self.device))
        if patches:
            features = torch.stack([patch.picture.features[patch.row] for patch in patches.values()])  # type: ignore[index]
            x.index_copy_(0, to_device(list(patches), self.device), features.to(self.device, self.dtype))
        return x, self.rotation(to_device(positions, self.device))

    def forward(self, x: torch.Tensor, attend: Attend, checkpointing: bool = False) -> torch.Tensor:
        """The final hidden state of each embedding."""
        x = x.requires_grad_(checkpointing)
        for index in range(len(self.layers)):
            layer = partial(self._layer, index, attend)
            x = checkpoint(layer, x, use_reentrant=True, preserve_rng_state=False) if checkpointing else layer(x)
        return self.norm(x, self.body.norm)

    def learn(self, tree: Tree, segments: list[Segment], checkpointing: bool) -> torch.Tensor:
        """The final hidden state of every node, with gradients to the adapter."""
        self.refresh()
        x, rotation = self.inputs(tree, range(len(tree)))
        attention = self.attention(segments)
        return self.forward(
            x,
            lambda index, q, k, v: attention(*self.rotate(index, q, k, v, rotation)),
            checkpointing and torch.is_grad_enabled(),
        )

    def head(self, hidden: torch.Tensor) -> torch.Tensor:
        return F.linear(hidden, self._head.weight)

    def attention(self, segments: list[Segment]) -> TreeAttention:
        return TreeAttention(segments, self.dtype, self.device)

    def rotation(self, positions: torch.Tensor) -> Rotation:
        """Cosines, and sines signed so that rotating is `x * cos + swap_halves(x) * sin`. A position has three axes."""
        angles = positions.float()[:, None, self._axes] * self._frequencies
        cos, sin = angles.cos() * self._rotary_scale, angles.sin() * self._rotary_scale
        return torch.cat([cos, cos], -1).to(self.dtype), torch.cat([-sin, sin], -1).to(self.dtype)

    def rotate(
        self, index: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, rotation: Rotation
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        q, k, v = (tensor.unflatten(1, (-1, self.head_dim)) for tensor in (q, k, v))
        attention = self.layers[index].self_attn
        if hasattr(attention, "q_norm"):
            q, k = self.norm(q, attention.q_norm), self.norm(k, attention.k_norm)
        cos, sin = rotation
        q, k = (torch.addcmul(tensor * cos, tensor.roll(self.head_dim // 2, -1), sin) for tensor in (q, k))
        return q, k, v

    def norm(self, x: torch.Tensor, module: Any) -> torch.Tensor:
        return F.rms_norm(x, x.shape[-1:], module.weight.to(x.dtype), self.eps)

    def _layer(self, index: int, attend: Attend, x: torch.Tensor) -> torch.Tensor:
        layer, products = self.layers[index], self._products[index]
        q, k, v = products.qkv(self.norm(x, layer.input_layernorm)).split(products.qkv.widths, dim=1)
        x = x + products.out(attend(index, q, k, v))
        return x + products.down(products.gate_up(self.norm(x, layer.post_attention_layernorm)))


def _rotary_frequencies(config: Any, head_dim: int) -> tuple[torch.Tensor, float]:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    kind = config.rope_parameters.get("rope_type", "default")
    if kind == "default":
        return config.rope_parameters["rope_theta"] ** -(torch.arange(0, head_dim, 2).float() / head_dim), 1.0
    if kind not in ("linear", "llama3", "yarn"):
        raise Unsupported(f"its {kind} rotary embedding changes with the length")
    return ROPE_INIT_FUNCTIONS[kind](config)
