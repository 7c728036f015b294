import pytest
import torch

from kit.engine.fast import layers


@pytest.mark.parametrize("on_amd", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("rows", [1, 32, 200])
def test_a_stack_gives_the_same_product_on_any_makers_cpu(monkeypatch, on_amd, dtype, rows):
    monkeypatch.setattr(layers, "_ON_AMD", on_amd)
    stack = layers._matrices(70, 24, dtype=dtype, device=torch.device("cpu"))
    x = torch.randn(rows, 24, dtype=dtype)
    # The adapter's rows are rewritten in place at each step, so no library may keep a packed copy.
    for _ in range(2):
        expected = x.double() @ stack.normal_().double().T
        assert torch.allclose(layers._stack_product(x, stack).double(), expected, atol=1e-4)
