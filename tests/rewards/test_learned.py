import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from kit.core.errors import KitError
from kit.rewards import reward_model

REPLIES = ["yes", "<think>hm</think>no, and at some length"]


def classifier(tiny, folder, **config):
    model = AutoModelForSequenceClassification.from_pretrained(tiny, dtype=torch.float32, **config)
    model.save_pretrained(folder)
    (tokenizer := AutoTokenizer.from_pretrained(tiny)).save_pretrained(folder)
    chats = [[{"role": "user", "content": "Say"}, {"role": "assistant", "content": r.split(">")[-1]}] for r in REPLIES]
    with torch.no_grad():
        return torch.cat([model(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits for chat in chats])


@pytest.mark.parametrize("pad", [0, None])
def test_a_batch_scores_as_each_chat_does_alone(tiny, tmp_path, pad):
    logits = classifier(tiny, tmp_path, num_labels=1, pad_token_id=pad)
    assert reward_model(tmp_path)(REPLIES, ["Say", "Say"]) == pytest.approx(logits[:, 0].tolist(), abs=1e-4)


def test_a_classifier_needs_its_good_label(tiny, tmp_path):
    logits = classifier(tiny, tmp_path, id2label={0: "kind", 1: "rude"})
    with pytest.raises(KitError, match=r"'kind', 'rude'.*label="):
        reward_model(tmp_path)(REPLIES, ["Say", "Say"])
    scores = reward_model(tmp_path, label="kind")(REPLIES, ["Say", "Say"])
    assert scores == pytest.approx(logits.softmax(1)[:, 0].tolist(), abs=1e-4)


def test_a_model_with_no_trained_head_is_refused(tiny):
    with pytest.raises(KitError, match="no reward model"):
        reward_model(tiny)(["yes"], ["Say"])
