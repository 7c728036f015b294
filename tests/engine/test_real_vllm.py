"""vLLM itself, beside the trainer on one GPU. A process can start it only once, so each test has its own."""

import importlib.util
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

import kit
from tests.tiny import echo_task, tiny_model

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="vLLM is not installed")]


def train(model, folder, unsloth, sleeps):
    config = {"use_vllm": True, "vllm_gpu_memory_utilization": 0.04, "vllm_enable_sleep_mode": sleeps}
    # So high that weights which were not sent would show at once.
    config |= {"learning_rate": 0.02, "warmup_steps": 0, "temperature": 0.8}
    sizes = {"steps": 3, "group_size": 4, "prompts_per_step": 2, "check": False}
    run = kit.train(echo_task(test=0, dev=0), model, output_dir=folder, config=config, unsloth=unsloth, **sizes)
    return run.metrics


@pytest.mark.parametrize(("unsloth", "sleeps"), [(False, False), (False, True), (True, False)])
def test_it_samples_with_each_steps_weights(tmp_path, unsloth, sleeps):
    model = tiny_model(tmp_path / "model", hidden_size=256, head_dim=64, initializer_range=0.05)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        metrics = pool.submit(train, model, tmp_path / "run", unsloth, sleeps).result()
    print([row["sampler_gap"] for row in metrics])
    assert [row["grad_norm"] > 0 and row["sampler_gap"] < 0.08 for row in metrics] == [True] * 3
