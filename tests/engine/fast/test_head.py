import pytest
import torch

from kit.engine.fast import head

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def by_autograd(states, weight, tokens, temperature):
    return (states.double() @ weight.double().T / temperature).log_softmax(-1).gather(1, tokens[:, None]).flatten()


def gradient_of(logprobs_of, states, *rest):
    states = states.clone().requires_grad_()
    # As under float16's loss scaler.
    return torch.autograd.grad(1024 * logprobs_of(states, *rest).sum(), states)[0].double()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_nearly_certain_token_keeps_its_small_gradient_in_16_bits(device, dtype):
    # The logits are whole numbers, and so exact. The rivals' probabilities go below float16's least number.
    weight = torch.zeros(20_000, 8, dtype=dtype, device=device)
    # The token comes last, or the float32 sum drops the rivals in its lane, and CPUs differ in their number of lanes.
    weight[-1, 0], weight[:-1, 1] = 1, 1
    states = torch.zeros(3, 8, dtype=dtype, device=device)
    states[:, 0] = torch.tensor([13, 15, 17])
    inputs = states, weight, torch.full((3,), len(weight) - 1, device=device), 1.0
    expected = gradient_of(by_autograd, *inputs)
    assert ((gradient_of(head.token_logprobs, *inputs) - expected).norm(dim=1) < 0.05 * expected.norm(dim=1)).all()


def test_logits_are_made_once_a_lot_at_a_time_and_none_is_kept(monkeypatch):
    made, kept = [], []
    monkeypatch.setattr(head, "ROWS", 4)
    monkeypatch.setattr(head, "linear", lambda x, weight: made.append(len(x)) or x @ weight.T)
    inputs = torch.randn(10, 8), torch.randn(500, 8), torch.arange(10), 0.7
    with torch.autograd.graph.saved_tensors_hooks(lambda own: kept.append(own.numel()) or own, lambda own: own):
        gradient = gradient_of(head.token_logprobs, *inputs)
    assert made == [4, 4, 2]
    assert max(kept) == inputs[0].numel()
    assert torch.allclose(gradient, gradient_of(by_autograd, *inputs), atol=0.05)
