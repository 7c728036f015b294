"""What is pasted from Unsloth's and TRL's notebooks."""

import dataclasses
import re
from types import SimpleNamespace

import pytest
import torch
from transformers import EarlyStoppingCallback, TrainerCallback

import kit
from kit.training import config_file
from kit.training.resolve import request_of, resolve
from tests.tiny import assert_same_run, letter_task

SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
LOADING = {"max_seq_length": 40, "load_in_4bit": False, "fast_inference": True, "gpu_memory_utilization": 0.9}
LORA = {"r": 8, "lora_alpha": 8, "target_modules": SEVEN, "use_gradient_checkpointing": "unsloth", "random_state": 7}
LORA |= {"bias": "none", "lora_dropout": 0, "use_rslora": False, "loftq_config": None}
TRAINING = {"learning_rate": 4e-3, "warmup_ratio": 0.5, "optim": "paged_adamw_8bit", "max_prompt_length": 32}
TRAINING |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1, "num_generations": 6}
TRAINING |= {"max_steps": 4, "save_steps": 4, "logging_steps": 1, "report_to": "none", "max_grad_norm": 0.1}


def settled(model, config=None, **keywords):
    return resolve(request_of(letter_task(), model, config, keywords))


@pytest.mark.parametrize("as_keywords", [False, True])
def test_a_notebooks_options_are_translated_with_one_line(tiny, capsys, as_keywords):
    config = settled(tiny, TRAINING, **LOADING, **LORA) if as_keywords else settled(tiny, TRAINING | LOADING | LORA)
    assert (config.plan.lora_rank, config.seed, config.task.max_new_tokens) == (8, 7, 8)
    assert (config.prompts, config.group_size, config.trl.get_warmup_steps(10)) == (1, 6, 5)
    assert config.trl.learning_rate == pytest.approx(2e-3)
    (line,) = capsys.readouterr().err.splitlines()
    assert "passed over: fast_inference, gpu_memory_utilization, use_gradient_checkpointing." in line


def test_a_pasted_config_trains_resumes_and_repeats(tiny, tmp_path):
    def interrupt(step, rollouts, metrics):
        if step == 2:
            raise KeyboardInterrupt

    pasted = {"config": TRAINING | LOADING | LORA | {"model_name": tiny}, "check": False}
    with pytest.raises(KeyboardInterrupt):
        kit.train(letter_task(), output_dir=tmp_path / "a", hooks={"on_step_complete": interrupt}, **pasted)
    run = kit.train(letter_task(), output_dir=tmp_path / "a", **pasted)
    assert [row["learning_rate"] for row in run.metrics][:3] == pytest.approx([0, 1e-3, 2e-3])
    saved = config_file.read(run.path / "config.yaml")
    assert_same_run(run, kit.train(letter_task(), output_dir=tmp_path / "b", check=False, **saved))


def test_peft_and_vllm_objects_are_read(tiny, capsys):
    from peft import LoraConfig

    sampling = SimpleNamespace(min_p=0.1, top_p=1.0, top_k=-1, temperature=1.0, max_tokens=16, stop=["<|im_end|>"])
    lora = LoraConfig(r=4, lora_alpha=32, target_modules=["q_proj", "v_proj"])
    given = {"vllm_sampling_params": sampling, "temperature": 0.7, "learning_rate": 1e-5}
    config = settled(tiny, given, peft_config=lora, torch_dtype=torch.float32)
    assert (config.trl.min_p, config.trl.top_k, config.trl.temperature, config.task.max_new_tokens) == (0.1, 0, 0.7, 4)
    assert (config.plan.lora_rank, config.trl.learning_rate) == (4, pytest.approx(4e-5))
    assert "not only on target_modules" in capsys.readouterr().err


def test_unsloths_own_config_class_is_read(tiny):
    from trl import GRPOConfig

    extra = [("vllm_sampling_params", object, None), ("unsloth_num_chunks", int, -1), ("max_seq_length", int, None)]
    theirs = dataclasses.make_dataclass("UnslothGRPOConfig", extra, bases=(GRPOConfig,))
    whole = theirs(use_cpu=True, bf16=False, torch_empty_cache_steps=250, vllm_sampling_params={"min_p": 0.2})
    assert settled(tiny, whole).trl.min_p == 0.2


def test_a_config_file_takes_them_too(tmp_path):
    (tmp_path / "run.yaml").write_text("r: 8\nconfig: {warmup_ratio: 0.1}")
    request = request_of(letter_task(), None, (saved := config_file.read(tmp_path / "run.yaml")).pop("config"), saved)
    assert (request.options, request.config) == ({"lora_rank": 8}, {"warmup_steps": 0.1})


class Clipping(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, **kwargs):
        pass


def test_the_rest_is_refused_together(tiny):
    sampling = {"stop": "</answer>", "presence_penalty": 1.0}
    config = {"target_modules": [*SEVEN, "lm_head"], "full_finetuning": True, "use_rslora": True, "warmup_ratio": 10}
    config |= {"r": 8, "vllm_sampling_params": sampling, "use_liger_kernel": True, "learning_rat": 1}
    with pytest.raises(kit.KitError) as refusal:
        settled(tiny, config, lora_rank=4, callbacks=[print, Clipping, EarlyStoppingCallback()])
    causes = ["lm_head", "full_finetuning", "square root", "warmup_ratio must", "presence_penalty, stop", "liger"]
    causes += ['mean "learning_rate"', "makes it", "as hooks=", "Clipping needs on_pre_optimizer_step", "patience="]
    lines = str(refusal.value).splitlines()
    assert [sum(cause in line for line in lines) for cause in causes] == [1] * len(lines)


def test_a_callback_gets_its_events_and_can_end_the_run(tiny, tmp_path):
    heard = []

    class Listener(TrainerCallback):
        def on_train_begin(self, args, state, control, model, processing_class, **kwargs):
            heard.append(("begin", state.max_steps, args.num_generations, callable(processing_class)))

        def on_step_begin(self, args, state, control, **kwargs):
            heard.append(("step", state.global_step))

        def on_step_end(self, args, state, control, **kwargs):
            control.should_training_stop = state.global_step == 3

        def on_log(self, args, state, control, logs, **kwargs):
            heard.append(("reward", logs["reward"]))

        def on_evaluate(self, args, state, control, metrics, **kwargs):
            heard.append(("evaluated", state.global_step))

        def on_save(self, args, state, control, **kwargs):
            heard.append(("saved", state.global_step))

        def on_train_end(self, args, state, control, **kwargs):
            heard.append(("end", len(state.log_history)))

    config = {"num_generations": 4, "eval_steps": 2, "save_steps": 2}
    run = kit.train(letter_task(), tiny, output_dir=tmp_path, steps=9, config=config, callbacks=[Listener], check=False)
    assert (run.summary()["status"], len(run.metrics)) == ("finished", 3)
    assert (heard[0], heard[-1]) == (("begin", 9, 4, True), ("end", 3))
    assert [event[1] for event in heard if event[0] == "step"] == [0, 1, 2]
    assert [event[1] for event in heard if event[0] == "reward"] == [row["reward"] for row in run.metrics]
    assert {("evaluated", 2), ("saved", 2)} <= set(heard)
    assert not re.search("Listener", (run.path / "run.json").read_text())
