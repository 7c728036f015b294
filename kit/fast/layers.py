"""A decoder layer's matrix products. Both decoding and a small batch's update are bound by the number of kernels,
so the projections of one input are fused, adapters included, and differentiated by hand."""

from typing import Any

import torch
import torch.nn.functional as F


class Products:
    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self.qkv = Fused([attention.q_proj, attention.k_proj, attention.v_proj], dtype)
        self.out = Fused([attention.o_proj], dtype)
        self.gate_up = Fused([mlp.gate_proj, mlp.up_proj], dtype)
        self.down = Fused([mlp.down_proj], dtype, gated=True)
        self.all = (self.qkv, self.out, self.gate_up, self.down)


class Fused:
    """Several LoRA projections of one input in two products: [W; A] x, then a block-diagonal B.

    The base weights are moved into the stack and the model left with views of it, so nothing is held twice.
    Four-bit weights cannot be stacked, and stay apart. A gated input is a gate and a value, to be joined by SwiGLU.
    """

    def __init__(self, projections: list[Any], dtype: torch.dtype, gated: bool = False) -> None:
        bases = [projection.base_layer for projection in projections]
        self.gated, self.widths = gated, [base.out_features for base in bases]
        self.rank, self.scale = projections[0].r["default"], projections[0].scaling["default"]
        self.quantised = [base.weight for base in bases if hasattr(base.weight, "quant_state")]
        ranks, stacked = self.rank * len(bases), 0 if self.quantised else sum(self.widths)
        self.stack = torch.zeros(stacked + ranks, bases[0].in_features, dtype=dtype, device=bases[0].weight.device)
        self.base, self.a = self.stack.split([stacked, ranks])
        self.b = self.stack.new_zeros(sum(self.widths), ranks)
        self.bias = None if bases[0].bias is None else torch.cat([base.bias.data for base in bases]).to(dtype)
        if not self.quantised:
            for base, rows in zip(bases, self.base.split(self.widths), strict=True):
                base.weight.data = rows.copy_(base.weight.data)
        # The trainable weights, and the copies of them that the products use.
        self.weights = [getattr(own, side)["default"].weight for side in ("lora_A", "lora_B") for own in projections]
        self.copies = self.by_weight(self.a, self.b)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return _Differentiable.apply(self, x, *self.weights) if torch.is_grad_enabled() else self.project(x)[0]

    def project(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The result, and the adapter's low-rank middle."""
        if self.gated:
            gate, value = x.chunk(2, dim=1)
            x = F.silu(gate).mul_(value)
        result, middle = F.linear(x, self.stack).split([len(self.base), len(self.a)], dim=1)
        if self.quantised:
            from bitsandbytes import matmul_4bit

            parts = [matmul_4bit(x, weight, weight.quant_state) for weight in self.quantised]
            result = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
        result.addmm_(middle, self.b.T, alpha=self.scale)
        return result if self.bias is None else result.add_(self.bias), middle

    def back_through_base(self, gradient: torch.Tensor, into: torch.Tensor) -> torch.Tensor:
        if not self.quantised:
            return into.addmm_(gradient, self.base)
        from bitsandbytes.functional import dequantize_4bit

        for weight, part in zip(self.quantised, gradient.split(self.widths, dim=1), strict=True):
            into.addmm_(part, dequantize_4bit(weight.data, weight.quant_state).to(part.dtype))
        return into

    def by_weight(self, a: torch.Tensor, b: torch.Tensor) -> list[torch.Tensor]:
        """Views of a stacked A and a block-diagonal B, in the order of `weights`."""
        blocks = [rows.narrow(1, index * self.rank, self.rank) for index, rows in enumerate(b.split(self.widths))]
        return [*a.split(self.rank), *blocks]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fused: Fused, x: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
        result, middle = fused.project(x)
        ctx.fused = fused
        # The middle is a view of the whole product, which it would keep alive.
        ctx.save_for_backward(x, middle * fused.scale)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        fused, (x, middle) = ctx.fused, ctx.saved_tensors
        if fused.gated:
            gate, value = x.chunk(2, dim=1)
            opened = F.silu(gate)
            x = opened * value
        to_middle = (gradient @ fused.b).mul_(fused.scale)
        to_weights = fused.by_weight((to_middle.T @ x).float(), (gradient.T @ middle).float())
        to_x = fused.back_through_base(gradient, to_middle @ fused.a) if ctx.needs_input_grad[1] else None
        if fused.gated and to_x is not None:
            to_x = torch.cat([torch.ops.aten.silu_backward(to_x * value, gate), opened.mul_(to_x)], dim=1)
        return None, to_x, *to_weights
