"""The fused tier: the forward pass of Llama and its near relatives, over a flat list of tokens.

It walks the loaded model's layers itself, because Unsloth's forward ignores a custom mask without a word.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kit.engine.fast import ops
from kit.engine.fast.attention import TreeAttention
from kit.engine.fast.layers import Fused, linear
from kit.engine.fast.ops import Rotation
from kit.engine.fast.tree import Segment, Tree
from kit.engine.fast.work import Work
from kit.engine.sampling.distribution import to_device
from kit.engine.vision import Patch

# Takes a layer's index and its raw queries, keys and values. Gives the result, and notes for a backward pass.
Attend = Callable[[int, Tensor], tuple[Tensor, Any]]
# Takes queries, a layer's store and its sliding window, if any. Gives each row's attention along its path.
Read = Callable[..., Tensor]
_PRODUCTS = (
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    ("self_attn.o_proj",),
    ("mlp.gate_proj", "mlp.up_proj"),
    ("mlp.down_proj",),
)


class Kept(NamedTuple):
    """What the backward pass needs of one layer. The rest is cheaper to compute again."""

    x: Tensor
    qkv: Tensor
    attended: Tensor
    notes: Any
    halfway: Tensor
    gate_and_value: Tensor
    middles: tuple[Tensor, ...]

    def compact(self) -> "Kept":
        """A middle is a view of its whole product, and would keep alive the two that are not needed."""
        qkv, out, gate_up, down = self.middles
        return self._replace(middles=(qkv, out.clone(), gate_up, down.clone()))


class Unsupported(Exception):
    """The model has a feature that this forward pass lacks."""


class Decoder:
    # No shape or branch depends on a tensor's values, so a decode step can be recorded as a CUDA graph.
    static = True

    def __init__(self, model: Any, dtype: torch.dtype, work: Work) -> None:
        self.work = work
        causal_lm = model.get_base_model()
        config, self.lm_head = causal_lm.config.get_text_config(), causal_lm.lm_head
        inner = causal_lm.model
        self.body = getattr(inner, "language_model", None) or getattr(inner, "text_model", None) or inner
        if config.hidden_act != "silu":
            raise Unsupported(f"its activation is {config.hidden_act}")
        if getattr(config, "sliding_window", None) and config.sliding_window < config.max_position_embeddings:
            raise Unsupported("it attends through a sliding window")
        self.dtype, self.device = dtype, self.lm_head.weight.device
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
        layers = list(self.body.layers)
        # SmolLM3 leaves every fourth layer unrotated, and marks it with a zero.
        self._rotates: Sequence[int] = getattr(config, "no_rope_layers", None) or [1] * len(layers)

        def norms(module: Any, *names: str) -> Any:
            return tuple(getattr(module, name).weight.data.to(dtype) for name in names if hasattr(module, name))

        self.norms = [norms(layer, "input_layernorm", "post_attention_layernorm") for layer in layers]
        self.head_norms = [norms(layer.self_attn, "q_norm", "k_norm") or None for layer in layers]
        (self.last_norm,) = norms(self.body, "norm")
        self._embedding_scale = 1.0
        if config.model_type == "granite":
            self._fold_multipliers(config)
        self.products = [Fused([[*map(layer.get_submodule, names)] for layer in layers], dtype) for names in _PRODUCTS]
        self.qkv, self.out, self.gate_up, self.down = self.products
        self.weights = [weight for fused in self.products for own in fused.weights for weight in own]
        # With Triton's kernels, ragged attention and CUDA graphs, or in plain torch.
        self.tuned = False

    def _fold_multipliers(self, config: Any) -> None:
        """Granite's four multipliers go into what is multiplied anyway, so the kernels need know none of them."""
        # The residual stream is kept divided by its multiplier, which a norm sees only in its epsilon.
        self._embedding_scale = config.embedding_multiplier / config.residual_multiplier
        self.eps /= config.residual_multiplier**2
        # The rotation scales both the query and the key.
        self._rotary_scale *= (config.attention_multiplier * self.head_dim**0.5) ** 0.5
        self.last_norm = self.last_norm / config.logits_scaling

    @property
    def ops(self) -> Any:
        if not self.tuned:
            return ops
        # Only a GPU's torch brings Triton.
        from kit.engine.fast import kernels

        return kernels

    @torch.no_grad()
    def refresh(self) -> None:
        for fused in self.products:
            fused.refresh()

    def embed(self, tokens: Tensor) -> Tensor:
        x = F.embedding(tokens, self.body.embed_tokens.weight).to(self.dtype)
        return x if self._embedding_scale == 1 else x * self._embedding_scale

    def inputs(self, tree: Tree, nodes: Sequence[int]) -> tuple[Tensor, list[Rotation]]:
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

    def allocate(self, nodes: int) -> list[Tensor]:
        """A KV cache: for each layer, [2, nodes, key heads, width]."""
        shape = (len(self.norms), 2, nodes, self.key_heads, self.head_dim)
        return list(torch.empty(shape, dtype=self.dtype, device=self.device))

    def prefill(self, tree: Tree, segments: list[Segment], stores: list[Tensor]) -> Tensor:
        """The hidden states of the segments' new nodes, whose keys and values go into the stores."""
        nodes = [node for segment in segments for node in segment.fresh]
        x, rotation = self.inputs(tree, nodes)
        slots, attention = to_device(nodes, self.device), self.attention(segments)

        def attend(index: int, qkv: Tensor) -> tuple[Tensor, Any]:
            return attention(self.rotate(index, qkv, rotation, stores[index], slots), stores[index])

        return self.forward(x, attend)

    def decode(self, tokens: Tensor, positions: Tensor, slots: Tensor, stores: list[Tensor], read: Read) -> Tensor:
        """As `prefill`, from tensors that are already on the GPU."""
        rotation = self.rotation(positions[:, None].expand(-1, 3))

        def attend(index: int, qkv: Tensor) -> tuple[Tensor, None]:
            return read(self.rotate(index, qkv, rotation, stores[index], slots), stores[index]), None

        return self.forward(self.embed(tokens), attend)

    def forward(self, x: Tensor, attend: Attend) -> Tensor:
        """The final hidden state of each embedding. `update.hidden_states` gives it with gradients."""
        change = None
        for index in range(len(self.norms)):
            x, change, _ = self.layer(index, attend, x, change)
        return self.ops.add_and_norm(x, change, self.last_norm, self.eps)[1]

    def layer(self, index: int, attend: Attend, x: Tensor, change: Tensor | None) -> tuple[Tensor, Tensor, Kept]:
        """Adding a layer's change to the residual stream is left to the next, which does it in its norm's kernel."""
        kept = self.before_down(index, attend, x, change)
        change, middle = self.down.project(index, self.ops.swiglu(kept.gate_and_value), self.ops)
        return kept.halfway, change, kept._replace(middles=(*kept.middles, middle))

    def before_down(self, index: int, attend: Attend, x: Tensor, change: Tensor | None) -> Kept:
        """A layer without its last product, of which the backward pass needs only the middle."""
        ops, (first_norm, second_norm) = self.ops, self.norms[index]
        x, normed = ops.add_and_norm(x, change, first_norm, self.eps)
        qkv, qkv_middle = self.qkv.project(index, normed, ops)
        attended, notes = attend(index, qkv)
        change, out_middle = self.out.project(index, attended, ops)
        halfway, normed = ops.add_and_norm(x, change, second_norm, self.eps)
        both, gate_up_middle = self.gate_up.project(index, normed, ops)
        return Kept(x, qkv, attended, notes, halfway, both, (qkv_middle, out_middle, gate_up_middle))

    def head(self, hidden: Tensor) -> Tensor:
        return linear(hidden, self.lm_head.weight)

    def attention(self, segments: list[Segment], learning: bool = False) -> TreeAttention:
        return TreeAttention(segments, self.dtype, self.device, ragged=self.tuned, learning=learning)

    def rotation(self, positions: Tensor) -> list[Rotation]:
        """One for each layer. A position has three axes."""
        angles = positions.float()[:, None, self._axes] * self._frequencies
        cos, sin = angles.cos() * self._rotary_scale, angles.sin() * self._rotary_scale
        turned = torch.cat([cos, cos], -1).to(self.dtype), torch.cat([-sin, sin], -1).to(self.dtype)
        still = turned if all(self._rotates) else (torch.ones_like(turned[0]), torch.zeros_like(turned[1]))
        return [turned if rotates else still for rotates in self._rotates]

    def rotate(self, index: int, qkv: Tensor, rotation: list[Rotation], store: Tensor, slots: Tensor) -> Tensor:
        return self.ops.rotate(qkv, rotation[index], self.head_norms[index], self.eps, store, slots)


def _rotary_frequencies(config: Any, head_dim: int) -> tuple[Tensor, float]:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    kind = config.rope_parameters.get("rope_type", "default")
    if kind == "default":
        return config.rope_parameters["rope_theta"] ** -(torch.arange(0, head_dim, 2).float() / head_dim), 1.0
    if kind not in ("linear", "llama3", "yarn"):
        raise Unsupported(f"its {kind} rotary embedding changes with the length")
    return ROPE_INIT_FUNCTIONS[kind](config)
