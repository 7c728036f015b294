"""TRL's own GRPO classes. Importing Unsloth replaces them with rewritten ones whose loss calls the model directly."""

import importlib
import importlib.util
import sys
from typing import Any


def _stock(module_name: str, name: str) -> Any:
    current = getattr(importlib.import_module(module_name), name)
    if "unsloth" not in sys.modules:
        return current
    spec = importlib.util.find_spec(module_name)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, name)


GRPOConfig = _stock("trl.trainer.grpo_config", "GRPOConfig")
GRPOTrainer = _stock("trl.trainer.grpo_trainer", "GRPOTrainer")
