"""A decoder layer's matrix products, in two forms over the same weights: one to train, one to sample."""

from typing import Any

import torch
import torch.nn.functional as F

QKV = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


class TrainingLayer:
    """The model's own modules, with Unsloth's fused LoRA kernels where it has put them."""

    def __init__(self, layer: Any) -> None:
        self.attention, self._mlp = layer.self_attn, layer.mlp

    def qkv(self, x: torch.Tensor) -> QKV:
        attention = self.attention
        if hasattr(attention, "apply_qkv"):
            q, k, v = attention.apply_qkv(attention, x[None])
            return q.squeeze(0), k.squeeze(0), v.squeeze(0)
        return attention.q_proj(x), attention.k_proj(x), attention.v_proj(x)

    def out(self, x: torch.Tensor) -> torch.Tensor:
        attention = self.attention
        return attention.apply_o(attention, x[None]).squeeze(0) if hasattr(attention, "apply_o") else attention.o_proj(x)

    def mlp(self, x: torch.Tensor) -> torch.Tensor:
        return self._mlp(x[None]).squeeze(0)


class SamplingLayer:
    """Decoding is bound by the number of kernels, so projections of one input are fused, adapters included."""

    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._qkv = Fused([attention.q_proj, attention.k_proj, attention.v_proj], dtype)
        self.out = Fused([attention.o_proj], dtype)
        self._gate_up = Fused([mlp.gate_proj, mlp.up_proj], dtype)
        self._down = Fused([mlp.down_proj], dtype)
        self.copies = self._qkv.copies + self.out.copies + self._gate_up.copies + self._down.copies

    def qkv(self, x: torch.Tensor) -> QKV:
        q, k, v = self._qkv(x).split(self._qkv.widths, dim=1)
        return q, k, v

    def mlp(self, x: torch.Tensor) -> torch.Tensor:
        gate, up = self._gate_up(x).chunk(2, dim=1)
        return self._down(F.silu(gate).mul_(up))


class Fused:
    """Several LoRA projections of one input in two products: [W; A] x, then a block-diagonal B.

    The base weights are moved into the stack and the model left with views of it, so nothing is held twice.
    Four-bit weights cannot be stacked, and stay apart.
    """

    def __init__(self, projections: list[Any], dtype: torch.dtype) -> None:
        bases = [projection.base_layer for projection in projections]
        self.widths = [base.out_features for base in bases]
        self.width, self.scale = sum(self.widths), projections[0].scaling["default"]
        self.quantised = bases if hasattr(bases[0].weight, "quant_state") else []
        rank, device = projections[0].r["default"], bases[0].weight.device
        ranks, stacked = rank * len(bases), 0 if self.quantised else self.width
        self.stack = torch.zeros(stacked + ranks, bases[0].in_features, dtype=dtype, device=device)
        self.up = torch.zeros(self.width, ranks, dtype=dtype, device=device)
        self.bias = None if bases[0].bias is None else torch.cat([base.bias.data for base in bases]).to(dtype)
        if not self.quantised:
            for base, rows in zip(bases, self.stack[:stacked].split(self.widths), strict=True):
                base.weight.data = rows.copy_(base.weight.data)
        # Pairs of a copy and the trainable weight that it follows.
        self.copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        for index, (projection, rows) in enumerate(zip(projections, self.up.split(self.widths), strict=True)):
            own = slice(index * rank, (index + 1) * rank)
            self.copies.append((self.stack[stacked:][own], projection.lora_A["default"].weight))
            self.copies.append((rows[:, own], projection.lora_B["default"].weight))

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        product = F.linear(x, self.stack)
        if self.quantised:
            from bitsandbytes import matmul_4bit

            parts = [matmul_4bit(x, base.weight, base.weight.quant_state) for base in self.quantised]
            result, low_rank = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1), product
        else:
            result, low_rank = product[:, : self.width], product[:, self.width :]
        result.addmm_(low_rank, self.up.T, alpha=self.scale)
        return result if self.bias is None else result.add_(self.bias)
