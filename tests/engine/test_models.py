from unittest.mock import MagicMock

import pytest

import kit
from kit.engine import models
from tests.tiny import tiny_model


@pytest.mark.parametrize(("positions", "asked"), [(2048, 2048), (32768, 4096)])
def test_unsloth_is_never_asked_for_more_than_the_models_length(tmp_path, monkeypatch, positions, asked):
    loader = MagicMock()
    loader.from_pretrained.return_value = MagicMock(), None
    monkeypatch.setattr(models, "import_stack", lambda plan: loader)
    monkeypatch.setattr(models.torch.cuda, "current_device", lambda: 0)
    models.load_model(kit.plan(tiny_model(tmp_path, max_position_embeddings=positions)), None, 0)
    assert loader.from_pretrained.call_args.kwargs["max_seq_length"] == asked
