"""A stand-in for vLLM 0.30, written from its source: a second copy of a model, behind its routes and its `LLM` class.

TRL's real client and its real colocated class drive it. A queue takes the place of NCCL.
"""

import json
import queue
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import ModuleType, SimpleNamespace

import pytest
import torch


class FakeLLM:
    def __init__(self, model, max_model_len=2048, logprobs_mode="processed_logprobs", tokenizer=None, **_):
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self.name, self.longest, self.mode = model, max_model_len, logprobs_mode
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).requires_grad_(False)
        self.tokenizer = tokenizer or AutoTokenizer.from_pretrained(model)
        self.asleep, self.stale, self.requests, self.lock = set(), False, [], threading.Lock()
        worker = SimpleNamespace(model_runner=SimpleNamespace(model=self))
        self.llm_engine = SimpleNamespace(
            model_config=SimpleNamespace(max_model_len=max_model_len),
            model_executor=SimpleNamespace(driver_worker=worker),
        )

    def load_weights(self, weights):
        assert "weights" not in self.asleep
        for name, weight in weights:
            self.model.get_parameter(name).copy_(weight)
        self.stale = True

    def reset_prefix_cache(self):
        self.stale = False

    def sleep(self, level):
        self.asleep = {"weights", "kv_cache"}
        for weight in self.model.parameters():
            weight.zero_()

    def wake_up(self, tags):
        self.asleep -= set(tags)

    def generate(self, prompts, sampling_params, use_tqdm):
        outputs = []
        for prompt, parameters in zip(prompts, sampling_params, strict=True):
            tokens, logprobs = self.complete(prompt["prompt_token_ids"], **vars(parameters))
            ranked = [{token: SimpleNamespace(logprob=p, rank=1)} for token, p in zip(tokens, logprobs, strict=True)]
            outputs.append(SimpleNamespace(outputs=[SimpleNamespace(token_ids=tokens, logprobs=ranked)]))
        return outputs

    def complete(self, prompt, temperature, max_tokens, seed, stop_token_ids, stop, ignore_eos, **rest):
        assert not self.asleep
        assert not self.stale, "the prefix cache is of older weights"
        assert len(prompt) + max_tokens <= self.longest
        assert (rest["top_p"], rest["top_k"], rest["min_p"], rest["repetition_penalty"]) == (1, 0, 0, 1)
        self.requests.append(prompt)
        ends = {*stop_token_ids, *[self.tokenizer.eos_token_id] * (not ignore_eos)}
        generator, tokens, logprobs = torch.Generator().manual_seed(seed), [], []
        with self.lock:
            while len(tokens) < max_tokens and not ends & set(tokens):
                raw = self.model(torch.tensor([prompt + tokens])).logits[0, -1].log_softmax(-1)
                tempered = (raw / (temperature or 1)).log_softmax(-1)
                token = torch.multinomial(tempered.exp(), 1, generator=generator) if temperature else raw.argmax()
                tokens.append(int(token))
                logprobs.append(float((tempered if self.mode == "processed_logprobs" else raw)[tokens[-1]]))
                text = self.tokenizer.decode(tokens, skip_special_tokens=rest["skip_special_tokens"])
                if any(string in text for string in stop):
                    break
        return tokens, logprobs


class FakeServer(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, llm, wire):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.llm, self.wire, self.url = llm, wire, f"http://127.0.0.1:{self.server_port}"
        self.updates, self.joined, self.updating, self.refusing = 0, False, False, False

    def answer(self, path, body):
        llm = self.llm
        if path == "/v1/models":
            return {"data": [{"id": llm.name, "root": llm.name, "max_model_len": llm.longest}]}
        if path == "/tokenize":
            return {"tokens": llm.tokenizer.encode(body["prompt"], add_special_tokens=body["add_special_tokens"])}
        if path == "/v1/completions":
            assert not self.refusing, "the engine is dead"
            assert body["return_token_ids"]
            assert body["return_tokens_as_token_ids"]
            return {"choices": [self._choice(prompt, body) for prompt in body.pop("prompt")]}
        if path == "/update_weights":
            assert self.joined
            assert self.updating
            for name, dtype, shape in zip(*body["update_info"].values(), strict=True):
                weight = self.wire.get(timeout=30)
                assert (str(weight.dtype), list(weight.shape)) == (f"torch.{dtype}", shape)
                llm.load_weights([(name, weight)])
            self.updates += 1
        elif path == "/init_weight_transfer_engine":
            self.joined = body["init_info"]["world_size"] == 2
        elif path in ("/start_weight_update", "/finish_weight_update"):
            self.updating = "start" in path
        elif path == "/reset_prefix_cache":
            llm.reset_prefix_cache()
        else:
            return {"/health": {}, "/get_world_size": {"world_size": 1}}[path]
        return {"success": True}

    def _choice(self, prompt, body):
        tokens, logprobs = self.llm.complete(prompt, **body)
        names = [f"token_id:{token}" for token in tokens]
        top = [{name: logprob} for name, logprob in zip(names, logprobs, strict=True)]
        listed = {"tokens": names, "token_logprobs": logprobs, "top_logprobs": top}
        return {"prompt_token_ids": prompt, "token_ids": tokens, "logprobs": listed}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        try:
            status, answer = 200, self.server.answer(self.path, body)
        except Exception as error:
            status, answer = 400, {"error": {"message": repr(error)}}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture(name="fake_vllm")
def fake_vllm_fixture(monkeypatch):
    """Makes TRL believe that vLLM is installed, and gives a function that starts a server."""
    from trl.generation import vllm_client, vllm_generation

    from kit.engine.vllm import engines

    wire, servers = queue.Queue(), []

    def broadcast(iterator, group, src, post_iter_func):
        for item in iterator:
            wire.put(post_iter_func(item).clone())

    imported = {
        "is_vllm_available": lambda: True,
        "get_ip": lambda: "127.0.0.1",
        "open_trainer_endpoint": lambda info: SimpleNamespace(group=SimpleNamespace()),
        "packed_nccl_broadcast_producer": broadcast,
        "LLM": FakeLLM,
    }
    imported |= {f"_HAS_{name}": True for name in ("STATEFUL_TRAINER_ENGINE", "WEIGHT_UPDATE_LIFECYCLE")}
    for module in (vllm_client, vllm_generation):
        for name, value in imported.items():
            monkeypatch.setattr(module, name, value, raising=False)
    monkeypatch.setattr(vllm_generation, "ensure_master_addr_port", lambda: None)
    monkeypatch.setitem(sys.modules, "vllm", ModuleType("vllm"))
    sys.modules["vllm"].SamplingParams = SimpleNamespace
    monkeypatch.setattr(engines, "check_machine", lambda plan: None)

    def serve(model, **options):
        servers.append(FakeServer(FakeLLM(model, **options), wire))
        threading.Thread(target=servers[-1].serve_forever, args=(0.02,), daemon=True).start()
        return servers[-1]

    yield serve
    for server in servers:
        server.shutdown()
        server.server_close()
