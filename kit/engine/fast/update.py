"""The decoder's backward pass, written out: it keeps less than autograd would, and launches far fewer kernels."""

from typing import Any

import torch
from torch import Tensor

from kit.engine.fast.decoder import Decoder, Kept
from kit.engine.fast.layers import Fused
from kit.engine.fast.tree import Segment, Tree


def hidden_states(decoder: Decoder, tree: Tree, segments: list[Segment], checkpointing: bool) -> Tensor:
    """The final hidden state of every node, with gradients to the adapter."""
    decoder.refresh()
    work = _Pass(decoder, tree, segments, checkpointing)
    if not torch.is_grad_enabled():
        return decoder.forward(work.x, work.attend)
    return _Differentiable.apply(work, *decoder.weights)


class _Pass:
    def __init__(self, decoder: Decoder, tree: Tree, segments: list[Segment], checkpointing: bool) -> None:
        self.decoder, self.checkpointing = decoder, checkpointing
        self.x, self.rotation = decoder.inputs(tree, range(len(tree)))
        self.attention = decoder.attention(segments, learning=True)
        # One store serves every layer in turn, as a layer's keys are made again in the backward pass.
        self.store = self.x.new_empty(2, len(tree), decoder.key_heads, decoder.head_dim)
        self.slots = torch.arange(len(tree), device=decoder.device)
        self.tape: list[Any] = []

    def attend(self, index: int, qkv: Tensor) -> tuple[Tensor, Any]:
        return self.attention(self.decoder.rotate(index, qkv, self.rotation, self.store, self.slots), self.store)

    def forward(self) -> Tensor:
        decoder, x, change = self.decoder, self.x, None
        for index in range(len(decoder.norms)):
            x, change, kept = decoder.layer(index, self.attend, x, change)
            self.tape.append((kept.x, kept.middles[3].clone()) if self.checkpointing else kept.compact())
        self.x, hidden = decoder.ops.add_and_norm(x, change, decoder.last_norm, decoder.eps)
        return hidden

    def backward(self, gradient: Tensor) -> list[Tensor]:
        decoder = self.decoder
        self.gradients = {fused: fused.empty_gradients() for fused in decoder.products}
        gradient, _ = decoder.ops.norm_back(gradient.contiguous(), self.x, decoder.last_norm, decoder.eps, None)
        for index in reversed(range(len(self.tape))):
            kept = self.tape.pop()
            if self.checkpointing:
                x, middle = kept
                kept = decoder.before_down(index, self.attend, x, None)
                kept = kept._replace(middles=(*kept.middles, middle))
            gradient = self._back_through_attention(index, kept, self._back_through_mlp(index, kept, gradient))
        return [own for fused in decoder.products for own in fused.by_weight(*self.gradients.pop(fused))]

    def _back_through_mlp(self, index: int, kept: Kept, gradient: Tensor) -> Tensor:
        decoder, ops = self.decoder, self.decoder.ops
        to_inner, to_middle = decoder.down.back(index, gradient, ops)
        to_both, inner = ops.swiglu_back(to_inner, kept.gate_and_value)
        self._note(decoder.down, index, inner, kept.middles[3], to_middle, gradient)
        to_normed, to_middle = decoder.gate_up.back(index, to_both, ops)
        to_x, normed = ops.norm_back(to_normed, kept.halfway, decoder.norms[index][1], decoder.eps, gradient)
        self._note(decoder.gate_up, index, normed, kept.middles[2], to_middle, to_both)
        return to_x

    def _back_through_attention(self, index: int, kept: Kept, gradient: Tensor) -> Tensor:
        decoder, ops = self.decoder, self.decoder.ops
        to_attended, to_middle = decoder.out.back(index, gradient, ops)
        self._note(decoder.out, index, kept.attended, kept.middles[1], to_middle, gradient)
        queries = decoder.rotate(index, kept.qkv, self.rotation, self.store, self.slots)
        to_queries, to_store = self.attention.back(to_attended, queries, self.store, kept.attended, kept.notes)
        to_qkv = ops.rotate_back(
            to_queries, to_store, kept.qkv, self.rotation[index], decoder.head_norms[index], decoder.eps
        )
        to_normed, to_middle = decoder.qkv.back(index, to_qkv, ops)
        to_x, normed = ops.norm_back(to_normed, kept.x, decoder.norms[index][0], decoder.eps, gradient)
        self._note(decoder.qkv, index, normed, kept.middles[0], to_middle, to_qkv)
        return to_x

    def _note(self, fused: Fused, index: int, x: Tensor, middle: Tensor, to_middle: Tensor, to_result: Tensor) -> None:
        to_a, to_b = self.gradients[fused]
        torch.mm(to_middle.T, x, out=to_a[index])
        torch.mm(to_result.T, middle, out=to_b[index])


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: _Pass, *weights: Tensor) -> Tensor:
        ctx.work = work
        return work.forward()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        work, ctx.work = ctx.work, None
        return None, *work.backward(gradient)
