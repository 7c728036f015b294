"""Each Triton kernel against plain torch. TRITON_INTERPRET=1 runs them without a GPU."""

import os

import pytest
import torch

from kit.engine.fast import ops
from kit.engine.fast.layers import FourBit

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
pytestmark = [] if INTERPRETED else [pytest.mark.gpu]
DEVICE = "cpu" if INTERPRETED else "cuda"


@pytest.fixture
def kernels():
    from kit.engine.fast import kernels

    return kernels


def random(*shape):
    return torch.randn(*shape, device=DEVICE)


def assert_same(kernels, name, *arguments):
    torch.testing.assert_close(getattr(kernels, name)(*arguments), getattr(ops, name)(*arguments), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("first", [True, False])
def test_norms_and_swiglu_at_a_width_that_is_no_power_of_two(kernels, first):
    assert_same(kernels, "add_and_norm", random(3, 40), None if first else random(3, 56)[:, :40], random(40), 1e-5)
    assert_same(kernels, "norm_back", random(3, 40), random(3, 40), random(40), 1e-5, None if first else random(3, 40))
    both = random(3, 2232)[:, :2200]
    assert_same(kernels, "swiglu", both)
    assert_same(kernels, "swiglu_back", random(3, 1100), both)


@pytest.mark.parametrize("head_norms", [True, False])
def test_rotation(kernels, head_norms):
    qkv, rotation = random(3, 8 * 24 + 16)[:, :-16], (random(3, 1, 24), random(3, 1, 24))
    norms = (random(24), random(24)) if head_norms else None
    stores, slots = torch.zeros(2, 2, 5, 2, 24, device=DEVICE), torch.tensor([4, 0, 2], device=DEVICE)
    ours, theirs = (own.rotate(qkv, rotation, norms, 1e-5, stores[n], slots) for n, own in enumerate((kernels, ops)))
    torch.testing.assert_close((ours, stores[0]), (theirs, stores[1]), atol=1e-4, rtol=1e-4)
    assert_same(kernels, "rotate_back", random(3, 4, 24), random(2, 3, 2, 24), qkv, rotation, norms, 1e-5)


@pytest.mark.parametrize("by_group", [True, False])
@pytest.mark.parametrize("window", [None, 70])
@pytest.mark.parametrize("width", [24, 512])
def test_decode_attention(kernels, monkeypatch, by_group, window, width):
    from kit.engine.fast.decoding import attend_to_cache

    monkeypatch.setattr(kernels, "has_fast_dot", lambda x: by_group)
    queries, store = random(2, 4, width).half(), random(2, 300, 2, width).half()
    paths = torch.stack([torch.randperm(300, device=DEVICE) for _ in range(2)]).int()
    positions, lanes = torch.tensor([[200, 0], [1, 0]], dtype=torch.int32, device=DEVICE)
    for row, ours in enumerate(attend_to_cache(queries, store, window, positions=positions, lanes=lanes, paths=paths)):
        seen = paths[lanes[row], : positions[row] + 1][-(window or 300) :]
        keys, values = store.float()[:, seen].repeat_interleave(2, dim=2)
        weights = ((keys * queries[row]).sum(-1, keepdim=True) / width**0.5).softmax(0)
        torch.testing.assert_close(ours.float(), (weights * values).sum(0).flatten(), atol=1e-3, rtol=1e-3)


def test_four_bit_weights(kernels):
    from bitsandbytes.functional import quantize_4bit

    weight, state = quantize_4bit(random(150, 128), blocksize=64, compress_statistics=True, quant_type="nf4")
    weight.quant_state = state
    ours, theirs = torch.zeros(2, 150, 128, device=DEVICE)
    kernels.dequantise(weight, ours)
    ops.dequantise(weight, theirs)
    torch.testing.assert_close(ours, theirs)


def assert_projects(kernels, x, four_bit, weight, rank):
    a, b = random(rank, x.shape[1]).to(x.dtype) / 8, random(len(weight), rank).to(x.dtype)
    result, middle = kernels.project(x, four_bit, a if four_bit else torch.cat([weight, a]), b)
    right_middle = x.float() @ a.float().T
    for ours, right in [(middle, right_middle), (result, x.float() @ weight.float().T + right_middle @ b.float().T)]:
        assert (ours - right).norm() / right.norm() < 2 * torch.finfo(x.dtype).eps


@pytest.mark.parametrize(("rows", "depth", "rank"), [(3, 256, 8), (32, 1280, 72)])
def test_a_product_with_its_adapter(kernels, monkeypatch, rows, depth, rank):
    monkeypatch.setattr(kernels, "has_fast_dot", lambda x: True)
    assert_projects(kernels, random(rows, depth).half(), None, random(256, depth).half(), rank)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("rows", "depth"), [(3, 256), (70, 1280)])
def test_a_product_with_four_bit_weights(kernels, dtype, rows, depth):
    from bitsandbytes.functional import dequantize_4bit
    from bitsandbytes.nn import Params4bit

    weights = [Params4bit(torch.randn(width, depth, dtype=dtype), quant_type="nf4").cuda() for width in (208, 48)]
    whole = torch.cat([dequantize_4bit(weight.data, weight.quant_state) for weight in weights])
    assert_projects(kernels, random(rows, depth).to(dtype), FourBit(weights), whole, 24)
