"""The decoder's matrix products. Both decoding and a small batch's update are bound by the number of kernels,
so the projections of one input are fused, adapters included, and differentiated by hand."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import mkldnn

# Up to here 4-bit weights are multiplied as they are. Beyond, unpacking them first is faster.
FEW_ROWS = 128
# An older torch does not say whose CPU this is.
_ON_AMD = hasattr(torch.cpu, "get_capabilities") and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """For a weight that is stored as the model stores it."""
    if x.is_cpu and len(x) <= FEW_ROWS // 2:
        # The other way round, a CPU's library repacks all the weights for these few rows, and takes twice as long.
        return weight.mm(x.T).T.contiguous()
    return F.linear(x, weight)


def _stack_product(x: Tensor, stack: Tensor) -> Tensor:
    if _ON_AMD and x.is_cpu and len(x) <= FEW_ROWS // 2 and x.dtype == torch.float32 and mkldnn.is_available():
        # There oneDNN multiplies few rows a third faster than MKL, which torch would choose.
        return torch.ops.mkldnn._linear_pointwise(x, stack, None, "none", [], "")
    return F.linear(x, stack)


def _matrices(*shape: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Zeros. On a CPU they lie column by column, which its library multiplies without repacking them."""
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    return torch.zeros(*shape[:-2], shape[-1], shape[-2], dtype=dtype).mT


class FourBit:
    """NF4 weights of one input as one matrix. The model is left with views of its codes, so none is held twice."""

    def __init__(self, weights: list[Any]) -> None:
        self.weights, joined = weights, torch.cat([weight.data for weight in weights])
        for weight, own in zip(weights, joined.split([len(weight.data) for weight in weights]), strict=True):
            weight.data = own
        self.codes = joined.flatten().view(torch.int32)
        self._scales: Tensor | None = None

    def scales(self, dtype: torch.dtype) -> Tensor:
        """Unpacked, as [blocks along the depth, columns]. Only a GPU whose kernel reads them pays for the room."""
        from bitsandbytes.functional import dequantize_blockwise

        if self._scales is None:
            states = [weight.quant_state for weight in self.weights]
            each = [(dequantize_blockwise(s.absmax, s.state2) + s.offset).view(s.shape[0], -1) for s in states]
            self._scales = torch.cat(each).T.contiguous().to(dtype)
        return self._scales

    def product(self, x: Tensor) -> Tensor:
        from bitsandbytes import matmul_4bit

        return torch.cat([matmul_4bit(x, weight, weight.quant_state) for weight in self.weights], dim=1)


class Fused:
    """In each layer, several LoRA projections of one input as two products: [W; A] x, then a block-diagonal B.

    The base weights are moved into the stack and the model left with views of it, so nothing is held twice.
    Four-bit weights are joined apart from it, and the stack is then A alone.
    """

    def __init__(self, layers: list[list[Any]], dtype: torch.dtype) -> None:
        first = layers[0]
        self.widths = [projection.base_layer.out_features for projection in first]
        self.rank, self.scale = first[0].r["default"], first[0].scaling["default"]
        self.sizes = [sum(self.widths), self.rank * len(first)]
        self.quantised = hasattr(first[0].base_layer.weight, "quant_state")
        self.bases = [[projection.base_layer for projection in layer] for layer in layers]
        self.four_bit = [FourBit([base.weight for base in bases]) if self.quantised else None for bases in self.bases]
        self.stacks = [self._stack(bases, dtype) for bases in self.bases]
        self.a = [stack[-self.sizes[1] :] for stack in self.stacks]
        self._every_b = _matrices(len(layers), *self.sizes, dtype=dtype, device=self.stacks[0].device)
        self.b = self._every_b.unbind()
        self.biases = [
            None if bases[0].bias is None else torch.cat([base.bias.data for base in bases]).to(dtype)
            for bases in self.bases
        ]
        # The trainable weights, by side and projection, each a list over the layers.
        self.weights = [
            [getattr(layer[n], side)["default"].weight for layer in layers]
            for side in ("lora_A", "lora_B")
            for n in range(len(first))
        ]
        self._copies_of_a = [a.narrow(0, n * self.rank, self.rank) for n in range(len(first)) for a in self.a]

    def refresh(self) -> None:
        """Bring the products' copy of the adapter up to date."""
        count = len(self.widths)
        torch._foreach_copy_(self._copies_of_a, [weight for own in self.weights[:count] for weight in own])
        for block, weights in zip(self._diagonal(self._every_b), self.weights[count:], strict=True):
            block.copy_(torch.stack(weights).mul_(self.scale))

    def project(self, index: int, x: Tensor, ops: Any) -> tuple[Tensor, Tensor]:
        """The result, and the adapter's low-rank middle."""
        by_kernel = ops.project(x, self.four_bit[index], self.stacks[index], self.b[index])
        (result, middle), bias = by_kernel or self._by_library(index, x, ops), self.biases[index]
        return result if bias is None else result.add_(bias), middle

    def back(self, index: int, gradient: Tensor, ops: Any) -> tuple[Tensor, Tensor]:
        """The gradients of the input and of the middle."""
        to_middle = gradient.mm(self.b[index])
        return gradient.mm(self._base(index, ops)).addmm_(to_middle, self.a[index]), to_middle

    def empty_gradients(self) -> tuple[Tensor, Tensor]:
        """Of every layer's stacked A and block-diagonal B."""
        return self._every_b.new_empty(len(self.a), *self.a[0].shape), torch.empty_like(self._every_b)

    def by_weight(self, to_a: Tensor, to_b: Tensor) -> list[Tensor]:
        """Those gradients in float32, in the order of `weights`."""
        blocks = [(block, 1) for block in to_a.split(self.rank, 1)] + [(b, self.scale) for b in self._diagonal(to_b)]
        return [own for block, scale in blocks for own in block.float().contiguous().mul_(scale).unbind()]

    def _by_library(self, index: int, x: Tensor, ops: Any) -> tuple[Tensor, Tensor]:
        if four_bit := self.four_bit[index]:
            result = F.linear(x, self._base(index, ops)) if len(x) > FEW_ROWS else four_bit.product(x)
            middle = F.linear(x, self.a[index])
        else:
            result, middle = _stack_product(x, self.stacks[index]).split_with_sizes(self.sizes, 1)
        return result.addmm_(middle, self.b[index].T), middle

    def _diagonal(self, every_b: Tensor) -> list[Tensor]:
        return [rows.narrow(2, n * self.rank, self.rank) for n, rows in enumerate(every_b.split(self.widths, 1))]

    def _base(self, index: int, ops: Any) -> Tensor:
        stack = self.stacks[index]
        if not self.quantised:
            return stack[: self.sizes[0]]
        whole = stack.new_empty(self.sizes[0], stack.shape[1])
        for base, rows in zip(self.bases[index], whole.split_with_sizes(self.widths), strict=True):
            ops.dequantise(base.weight, rows)
        return whole

    def _stack(self, bases: list[Any], dtype: torch.dtype) -> Tensor:
        rows = self.sizes[1] if self.quantised else sum(self.sizes)
        stack = _matrices(rows, bases[0].in_features, dtype=dtype, device=bases[0].weight.device)
        if not self.quantised:
            for base, own in zip(bases, stack[: self.sizes[0]].split(self.widths), strict=True):
                base.weight.data = own.copy_(base.weight.data)
        return stack
