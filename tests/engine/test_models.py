import logging
from unittest.mock import MagicMock

import pytest
import torch

import kit
from kit.engine import models
from tests.engine.fast.test_equality import play, scores_and_gradient
from tests.engine.fast.test_families import checkpoint
from tests.tiny import tiny_model, tiny_policy


@pytest.mark.parametrize(("positions", "asked"), [(2048, 2048), (32768, 4096)])
def test_unsloth_is_never_asked_for_more_than_the_models_length(tmp_path, monkeypatch, positions, asked):
    loader = MagicMock()
    loader.from_pretrained.return_value = MagicMock(), None
    monkeypatch.setattr(models, "import_stack", lambda plan: loader)
    monkeypatch.setattr(models.torch.cuda, "current_device", lambda: 0)
    models.load_model(kit.plan(tiny_model(tmp_path, max_position_embeddings=positions)), None, 0)
    assert loader.from_pretrained.call_args.kwargs["max_seq_length"] == asked


@pytest.mark.parametrize(
    ("family", "rates"), [("llama", {"attention_dropout": 0.5}), ("opt", {"dropout": 0.5, "layerdrop": 0.5})]
)
def test_dropout_is_off_in_the_learner_wherever_its_rate_is_kept(tmp_path, family, rates):
    policy = tiny_policy(tiny_model(tmp_path, family, **rates), fast_path=False)
    (episode, *_) = episodes = play(policy, rows=[0])
    scores, _ = scores_and_gradient(policy, policy.learner, episodes)
    sampled = [logprob for turn in episode.turns for logprob in turn.logprobs]
    assert policy.model.training
    assert scores[0, 0, : len(sampled)].tolist() == pytest.approx(sampled, abs=1e-4)


def test_an_overflow_in_the_last_block_of_qwens_tower_stays_finite(tmp_path, monkeypatch):
    monkeypatch.setattr(models, "_processor", lambda *_: MagicMock())
    model, _ = models.load_model(kit.plan(checkpoint(tmp_path, "qwen2_5_vl"), dtype="float16", image_side=512), None, 0)
    tower = model.get_base_model().model.visual
    tower.blocks[-1].mlp.down_proj.bias.data[0] = torch.inf
    features = tower(torch.ones(4, 3 * 2 * 14 * 14, dtype=torch.float16), torch.tensor([[1, 2, 2]])).pooler_output
    assert features.isfinite().all()


def test_bitsandbytes_says_nothing_of_a_cpu_kernel_that_is_never_used(caplog):
    logger = logging.getLogger("bitsandbytes.backends.cpu.ops")
    logger.warning("Failed to load CPU gemm_4bit_forward from kernels-community: %s.", "no module")
    logger.warning("Something else")
    assert caplog.messages == ["Something else"]
