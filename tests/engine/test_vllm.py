"""vLLM through TRL's real client and colocated class, against the stand-in of `tests/fake_vllm.py`."""

import os
import socket
from dataclasses import replace
from string import ascii_uppercase
from types import SimpleNamespace

import pytest
import torch

import kit
from kit.engine.vllm import engines
from kit.engine.vllm.engines import attach_vllm
from tests.fake_vllm import FakeLLM, fake_vllm_fixture  # noqa: F401
from tests.tiny import Echo, echo_task, letter_task, tiny_model, tiny_policy, tiny_tokenizer

SMALL = {"steps": 3, "group_size": 4, "prompts_per_step": 2, "check": False}
# So high that weights which were not sent would show at once.
FAST = {"learning_rate": 0.02, "warmup_steps": 0, "temperature": 0.8}


def through(server, **config):
    where = {"vllm_mode": "server", "vllm_server_base_url": server.url} if server else {}
    return FAST | {"use_vllm": True} | where | config


def assert_in_step(run):
    assert all(row["grad_norm"] > 0 for row in run.metrics)
    assert max(row["sampler_gap"] for row in run.metrics) < 1e-3
    assert [row["sampler_ratio"] for row in run.metrics] == pytest.approx([1, 1, 1], abs=0.01)


def test_a_server_samples_conversations_with_each_steps_weights(tiny, tmp_path, fake_vllm):
    server = fake_vllm(tiny)
    run = kit.train(echo_task(), tiny, output_dir=tmp_path, config=through(server), log_episodes="all", **SMALL)
    assert_in_step(run)
    turns = [turn for record in run.episodes("train") for turn in record["turns"]]
    assert len(turns) > 24
    assert all(turn["context_ids"] in server.llm.requests for turn in turns)
    # The start, and once after each step: not for every turn.
    assert server.updates == 4


@pytest.mark.slow
def test_weights_that_are_not_sent_show_in_the_gap(tiny, tmp_path, fake_vllm, monkeypatch):
    monkeypatch.setattr(engines.Server, "send_weights", lambda self: None)
    run = kit.train(echo_task(test=0, dev=0), tiny, output_dir=tmp_path, config=through(fake_vllm(tiny)), **SMALL)
    assert run.metrics[0]["sampler_gap"] < 1e-3 < 0.1 < run.metrics[1]["sampler_gap"]


@pytest.mark.parametrize("sleeps", [False, True])
def test_the_colocated_engine_keeps_in_step(tiny, tmp_path, fake_vllm, sleeps):
    config = through(None, vllm_enable_sleep_mode=sleeps)
    assert_in_step(kit.train(echo_task(test=0, dev=0), tiny, output_dir=tmp_path, config=config, **SMALL))
    assert "LOCAL_RANK" not in os.environ


@pytest.mark.slow
def test_a_reply_pauses_at_a_stop_string_and_goes_on_within_its_budget(tiny, tmp_path, fake_vllm):
    class Tool(Echo):
        def step(self, reply):
            return kit.Step("!", len(set(reply)), False, False)

    task = echo_task(env=Tool, stop=list(ascii_uppercase), max_turns=3, max_new_tokens=8, test=0, dev=0)
    run = kit.train(task, tiny, output_dir=tmp_path, config=through(fake_vllm(tiny)), log_episodes="all", **SMALL)
    assert_in_step(run)
    paused = [record["turns"][:2] for record in run.episodes("train") if record["turns"][0].get("paused")]
    assert paused
    for first, *second in paused:
        assert set(first["reply"]) & set(ascii_uppercase)
        assert sum(len(turn["reply_ids"]) for turn in (first, *second)) <= 8


def test_unsloths_engine_is_handed_each_new_adapter(tiny, fake_vllm):
    policy, llm, handed = tiny_policy(tiny), FakeLLM(tiny), []
    policy.plan = replace(policy.plan, unsloth=True)
    options = {"mode": "colocate", "gpu_memory_utilization": 0.6}
    assert engines.loader_options(policy.plan, options)["fast_inference"]
    with pytest.raises(kit.KitError, match="Unsloth did not start vLLM"):
        attach_vllm(policy, options)

    def generate(*arguments, lora_request, **rest):
        handed.append(lora_request)
        llm.load_weights(lora_request)
        llm.reset_prefix_cache()
        return llm.generate(*arguments, **rest)

    policy.model.vllm_engine = SimpleNamespace(generate=generate, llm_engine=llm.llm_engine)
    policy.model.load_lora = lambda folder, load_tensors: list(engines.Merged(policy).named_parameters())
    attach_vllm(policy, options)
    policy.sample([[5, 6]], ["a"], policy.decoding(2))
    policy.set_weights({name: 2 * weight for name, weight in policy.weights().items()})
    policy.sample([[5, 6]], ["a"], policy.decoding(2))
    assert handed[0] is handed[1] is not handed[2]


def test_merging_for_vllm_leaves_the_model_as_it_was(tiny):
    policy = tiny_policy(tiny, dtype="bfloat16")
    before = {name: weight.clone() for name, weight in policy.model.state_dict().items()}
    merged = dict(engines.Merged(policy).named_parameters())
    torch.testing.assert_close(dict(policy.model.state_dict()), before, rtol=0, atol=0)
    torch.testing.assert_close(merged, dict(policy.model.merge_and_unload().named_parameters()), rtol=0, atol=4e-3)


def test_a_server_that_disagrees_with_the_trainer_is_refused(tiny, tmp_path, fake_vllm):
    other_tokenizer = tiny_tokenizer()
    other_tokenizer.add_tokens(["1234"])
    servers = {
        "runs .*other, and the trainer": fake_vllm(tiny_model(tmp_path / "other")),
        "tokenizer is not that of": fake_vllm(tiny, tokenizer=other_tokenizer),
        "takes 64 tokens.*--max-model-len": fake_vllm(tiny, max_model_len=64),
        "nats a token from the learner": fake_vllm(tiny, logprobs_mode="raw_logprobs"),
    }
    for cause, server in servers.items():
        with pytest.raises(kit.KitError, match=cause):
            kit.train(echo_task(), tiny, output_dir=tmp_path / "run", config=through(server), **SMALL)


def test_an_absent_server_is_one_message(tiny, tmp_path, fake_vllm):
    with socket.socket() as unheard, pytest.raises(kit.KitError, match="can't be reached"):
        unheard.bind(("127.0.0.1", 0))
        server = SimpleNamespace(url=f"http://127.0.0.1:{unheard.getsockname()[1]}")
        kit.train(echo_task(), tiny, output_dir=tmp_path, config=through(server, vllm_server_timeout=0), **SMALL)


@pytest.mark.slow
def test_a_run_that_loses_its_server_stops_and_resumes_on_another(tiny, tmp_path, fake_vllm):
    server, task = fake_vllm(tiny), echo_task(test=0, dev=0)
    hooks = {"on_step_complete": lambda *_: setattr(server, "refusing", True)}
    with pytest.raises(kit.KitError, match=r"vLLM server failed.*engine is dead"):
        kit.train(task, tiny, output_dir=tmp_path, config=through(server), hooks=hooks, **SMALL)
    assert kit.Run.open(tmp_path).summary()["steps"] == 1
    assert_in_step(kit.train(task, tiny, output_dir=tmp_path, config=through(fake_vllm(tiny)), **SMALL))


@pytest.mark.parametrize(
    ("task", "config", "cause"),
    [
        (letter_task, {}, "task with a grammar"),
        (echo_task, {"top_p": 0.9}, "top_p=0.9"),
        (echo_task, {"top_k": 50}, "top_k=50"),
        (echo_task, {"min_p": 0.1}, "min_p=0.1"),
        (echo_task, {"vllm_structured_outputs_regex": "a+"}, "cannot see what vLLM ruled out"),
        (echo_task, {"vllm_tensor_parallel_size": 2}, 'vllm_mode="server"'),
        (echo_task, {"vllm_mode": "remote"}, "colocate, server"),
        (echo_task, {"loss_type": "vespo"}, "token_truncate or token_mask"),
        (echo_task, {"use_cpu": True}, "needs a CUDA GPU"),
    ],
)
def test_what_vllm_cannot_reproduce_is_refused(tiny, tmp_path, task, config, cause):
    with pytest.raises(kit.KitError, match=cause):
        kit.train(task(), tiny, output_dir=tmp_path, config={"use_vllm": True} | config, check=False)
