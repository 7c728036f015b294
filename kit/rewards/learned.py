"""A trained reward model as the reward."""

import os
from collections.abc import Sequence
from typing import Any

from kit.core.actions import Completion, content_text, visible_text
from kit.core.episodes import Observation, as_messages
from kit.core.errors import KitError

BATCH = 8


def reward_model(model: str | os.PathLike[str], *, label: str | None = None, device: str = "cpu") -> "RewardModel":
    """The score that a sequence-classification model gives to the prompt and the reply, less its thinking.

    Args:
        model: A Hub id or a folder. It is loaded when first called.
        label: For a model with several outputs, the one to reward. The reward is then its probability.
        device: The plan leaves no room for a second model, so "cuda" needs memory to spare.
    """
    return RewardModel(os.path.expanduser(model), label, device)


class RewardModel:
    # Padding moves a score in its last digits.
    repeatable = False

    def __init__(self, model: str, label: str | None, device: str) -> None:
        self.__name__ = "reward_model"
        self.model, self.label, self._device = model, label, device
        self._loaded: list[Any] = []

    def __call__(
        self, completions: Sequence[Completion], prompts: Sequence[list[dict[str, Any]]], **kwargs: Any
    ) -> list[float]:
        import torch

        self._loaded = self._loaded or self._load()
        model, tokenizer = self._loaded
        limit = min(tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", 2**20))
        encoded = [_encode(tokenizer, p, visible_text(c), limit) for p, c in zip(prompts, completions, strict=True)]
        # A model with no padding token finds the end of a text only when that stands alone.
        size = BATCH if model.config.pad_token_id == tokenizer.pad_token_id is not None else 1
        scores = []
        for start in range(0, len(encoded), size):
            batch = tokenizer.pad(encoded[start : start + size], padding=size > 1, return_tensors="pt")
            with torch.no_grad():
                logits = model(**batch.to(model.device)).logits.float()
            chosen = logits[:, 0] if logits.shape[1] == 1 else logits.softmax(1)[:, _index(model, self.label)]
            scores += chosen.tolist()
        return scores

    def _load(self) -> list[Any]:
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        dtype = "float32" if self._device == "cpu" else "auto"
        try:
            tokenizer = AutoTokenizer.from_pretrained(self.model, padding_side="right", truncation_side="left")
            model, found = AutoModelForSequenceClassification.from_pretrained(
                self.model, dtype=dtype, output_loading_info=True
            )
        except (OSError, ValueError) as error:
            raise KitError(f"The reward model {self.model} cannot be loaded: {error}") from error
        if found["missing_keys"]:
            raise KitError(
                f"{self.model} is no reward model: it has no weights for {min(found['missing_keys'])}, so its scores "
                "would be random. Choose one that was trained for sequence classification."
            )
        return [model.to(self._device).eval(), tokenizer]


def _encode(tokenizer: Any, prompt: Observation, reply: str, limit: int) -> dict[str, list[int]]:
    """A chat where the model has a template, and otherwise a pair of texts. What is too long loses its start."""
    chat = [{"role": turn["role"], "content": content_text(turn.get("content"))} for turn in as_messages(prompt)]
    if not tokenizer.chat_template:
        return dict(tokenizer("\n\n".join(turn["content"] for turn in chat), reply, truncation=True, max_length=limit))
    text = tokenizer.apply_chat_template([*chat, {"role": "assistant", "content": reply}], tokenize=False)
    return {"input_ids": tokenizer(text, add_special_tokens=False, truncation=True, max_length=limit)["input_ids"]}


def _index(model: Any, label: str | None) -> int:
    labels = {name: index for index, name in model.config.id2label.items()}
    if label not in labels:
        raise KitError(f"The reward model has the labels {', '.join(map(repr, labels))}. Pass the good one as label=.")
    return labels[label]
