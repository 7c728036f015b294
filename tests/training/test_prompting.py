"""Thinking, chat templates and the length of a reply, each through `kit.train`."""

import pytest
from transformers import AutoTokenizer

import kit
from kit.engine.sampling.completions import Completion
from tests.tiny import CHATML, letter_task, tiny_model, tiny_tokenizer

HYBRID = CHATML + "{% if enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}"
QUICK = {"steps": 1, "check": False, "prompts_per_step": 1, "group_size": 2}


def prompt_in_training(task, model, folder, **options):
    contexts = []
    hooks = {"on_rollout_complete": lambda episode, _: contexts.append(episode.turns[0].context)}
    run = kit.train(task, model, output_dir=folder, hooks=hooks, **QUICK | options)
    return run, tiny_tokenizer().decode(contexts[0])


@pytest.mark.parametrize(("thinking", "closed"), [(None, True), (False, True), (True, False)])
def test_thinking_is_off_unless_asked_and_the_export_prompts_alike(tmp_path, thinking, closed):
    model = tiny_model(tmp_path / "model")
    tiny_tokenizer(HYBRID).save_pretrained(model)
    run, prompt = prompt_in_training(letter_task(), model, tmp_path / "run", thinking=thinking)
    exported = AutoTokenizer.from_pretrained(run.merge()).apply_chat_template(
        [{"role": "user", "content": "?"}], tokenize=False, add_generation_prompt=True
    )
    assert prompt.endswith("</think>") == exported.endswith("</think>") == closed


def test_a_given_template_trains_and_an_adapter_goes_on_with_its_own(tiny, tmp_path):
    first, prompt = prompt_in_training(letter_task(), tiny, tmp_path / "a", chat_template="House style. " + CHATML)
    assert prompt.startswith("House style.")
    assert prompt_in_training(letter_task(), None, tmp_path / "b", adapter=first.adapter)[1].startswith("House style.")


@pytest.mark.parametrize(("given", "chosen"), [(None, 384), (256, 256)])
def test_the_preflight_finds_room_for_the_models_own_replies(tiny, tmp_path, monkeypatch, given, chosen):
    add = Completion.add

    def of_300_tokens(self, token, logprob, mask):
        ends = self.decoding.end_ids
        add(self, min(ends) if ends and len(self.tokens) == 299 else 50 if token in ends else token, logprob, mask)

    monkeypatch.setattr(Completion, "add", of_300_tokens)
    monkeypatch.setattr("kit.training.preflight.length.ROWS", 2)
    rows = [{"prompt": f"q{n}"} for n in range(9)]
    task = kit.Task(rows, lambda completion: completion.count("e") / 300, max_new_tokens=given, test=0)
    run = kit.train(task, tiny, output_dir=tmp_path, **QUICK | {"check": True, "group_size": 4})
    assert run.metrics[0]["length"] == min(300, chosen)
    assert kit.Run.open(tmp_path, task).summary()["status"] == "finished"
    assert (f"max_completion_length: {chosen}" in (tmp_path / "config.yaml").read_text()) == (given is None)


def test_the_preflight_shows_one_prompt_as_the_model_sees_it(tiny):
    task = letter_task()
    (finding,) = [own for own in kit.check(task, tiny).findings if own.topic == "prompt"]
    assert finding.message.endswith(f"<|im_start|>user\n{task.train[0]['prompt']}<|im_end|>\n<|im_start|>assistant\n")
