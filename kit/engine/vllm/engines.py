"""Three ways to reach vLLM: a server through TRL's client, TRL's colocated engine, and Unsloth's fast_inference."""

import importlib.util
import re
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from kit.core.errors import KitError
from kit.engine.agreement import probe, sampler_gap
from kit.engine.plans import Plan
from kit.engine.policy import Policy
from kit.engine.vllm.sampler import Output, Request, VllmSampler

REQUESTS_AT_ONCE = 256
TOKENIZER_PROBE = "It's 1234.5 °C, naïve 漢字 🙂\n\tdef f(x):\n    return x"
# Far from 1, so that log-probabilities from before the temperature show.
PROBE_TEMPERATURE = 2.0
# In nats a token. The rounding of bfloat16 stays well under this, whatever the learner's own precision.
MOST_GAP = 0.25


def loader_options(plan: Plan, options: Mapping[str, Any]) -> dict[str, Any] | None:
    """What Unsloth must be told as it loads the model. Refuses, before that, what cannot work here."""
    check_machine(plan)
    if options["mode"] == "server":
        return None
    if plan.unsloth:
        share = options["gpu_memory_utilization"]
        return {"fast_inference": True, "max_lora_rank": plan.lora_rank, "gpu_memory_utilization": share}
    if plan.load_in_4bit:
        raise KitError('Colocated vLLM would hold 16-bit weights beside the 4-bit. Use Unsloth, or vllm_mode="server".')
    return None


def check_machine(plan: Plan) -> None:
    if plan.device != "cuda":
        raise KitError("use_vllm needs a CUDA GPU in the trainer, which sends it the weights. Leave it out here.")
    if importlib.util.find_spec("vllm") is None:
        raise KitError('use_vllm needs vLLM. Run `pip install "trl[vllm]"`, which may replace your torch.')


def attach_vllm(policy: Policy, options: Mapping[str, Any]) -> None:
    """Make vLLM the policy's sampler, once it is seen to sample what the learner scores."""
    kind = Server if options["mode"] == "server" else FastInference if policy.plan.unsloth else Colocated
    policy.sampler = kind(policy, options)
    policy.path += f", sampled by {kind.name}"
    episodes = probe(policy.chat, policy.sampler, PROBE_TEMPERATURE)
    if not (gap := sampler_gap(episodes, policy.learner, PROBE_TEMPERATURE)) <= MOST_GAP:
        raise KitError(
            f"{kind.name} is {gap:.2f} nats a token from the learner, so training would follow the wrong "
            f"distribution. It must run {policy.plan.model}, unquantised, with --logprobs-mode processed_logprobs."
        )


class Merged(torch.nn.Module):
    """The model as vLLM knows it, with the adapter added to one weight at a time.

    TRL would merge in place and subtract again, which rounds the base weights a little more at every step.
    """

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy, self.name_or_path = policy, policy.plan.model

    def named_parameters(self, *_: Any, **__: Any) -> Iterator[tuple[str, Any]]:
        from peft.utils.integrations import dequantize_module_weight

        model, dtype = self.policy.model.get_base_model(), getattr(torch, self.policy.plan.dtype)
        for name, weight in model.named_parameters():
            if ".lora_" in name:
                continue
            merged = weight.data
            if name.endswith(".base_layer.weight"):
                layer = model.get_submodule(name.removesuffix(".base_layer.weight"))
                with torch.no_grad():
                    merged = dequantize_module_weight(layer.base_layer) + layer.get_delta_weight("default")
            yield name.replace(".base_layer", ""), merged.to(dtype)


class Server(VllmSampler):
    name = "the vLLM server"

    def __init__(self, policy: Policy, options: Mapping[str, Any]) -> None:
        from requests.adapters import HTTPAdapter
        from trl.generation.vllm_client import VLLMClient

        super().__init__(policy)
        self._merged = Merged(policy)
        address = options["server_base_url"] or f"http://{options['server_host']}:{options['server_port']}"
        with self._calling():
            self._client = client = VLLMClient(
                address.rstrip("/"), group_port=options["group_port"], connection_timeout=options["server_timeout"]
            )
            retries = client.session.get_adapter(client.base_url).max_retries
            client.session.mount(client.base_url, HTTPAdapter(pool_maxsize=REQUESTS_AT_ONCE, max_retries=retries))
            (card, *_) = self._ask("GET", "/v1/models")["data"]
            self._check_model(policy, card)
            self._check_tokenizer(policy)
            self.limit_context(card["max_model_len"], "Start it with --max-model-len")
            client.init_communicator(torch.device("cuda"))
        self._announced = [
            (name, policy.plan.dtype, list(weight.shape)) for name, weight in self._merged.named_parameters()
        ]

    def send_weights(self) -> None:
        with self._calling():
            self._client.update_named_params(self._announced, self._merged.named_parameters())
            self._client.reset_prefix_cache()

    def generate(self, requests: list[Request]) -> list[Output]:
        # One request for each, since a request has one seed and one limit.
        with self._calling(), ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            return list(pool.map(self._generate, requests))

    def _generate(self, request: Request) -> Output:
        answer = self._client.generate([request[0]], generation_kwargs=request[1])
        return _output(answer["completion_ids"][0], answer["logprob_token_ids"][0], answer["logprobs"][0])

    def _check_model(self, policy: Policy, card: dict[str, Any]) -> None:
        # Another machine may keep the model at another path, or in the Hub's cache.
        served = re.split("/|--", f"{card['id']}/{card['root']}".lower())
        if Path(policy.plan.model).name.lower() not in served:
            raise KitError(
                f"The vLLM server runs {card['root']}, and the trainer {policy.plan.model}. Serve that; or, if they "
                f"are the same model, start the server with --served-model-name {Path(policy.plan.model).name}."
            )

    def _check_tokenizer(self, policy: Policy) -> None:
        text = policy.chat.decode(policy.chat.context(TOKENIZER_PROBE))
        theirs = self._ask("POST", "/tokenize", json={"prompt": text, "add_special_tokens": False})["tokens"]
        if theirs != policy.chat.encode(text):
            raise KitError(f"The vLLM server's tokenizer is not that of {policy.plan.model}. Drop its --tokenizer.")

    def _ask(self, method: str, path: str, **request: Any) -> Any:
        response = self._client.session.request(method, self._client.base_url + path, timeout=60, **request)
        response.raise_for_status()
        return response.json()

    @contextmanager
    def _calling(self) -> Iterator[None]:
        try:
            yield
        except (KitError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # TRL's client raises bare exceptions.
            raise KitError(
                f"The vLLM server failed: {str(error)[:500]}\nStart it as docs/scaling.md shows, on a GPU of its own "
                "and with VLLM_SERVER_DEV_MODE=1, then train again to resume."
            ) from error


class Colocated(VllmSampler):
    name = "colocated vLLM"

    def __init__(self, policy: Policy, options: Mapping[str, Any]) -> None:
        from accelerate.utils import patch_environment
        from trl.generation.vllm_generation import VLLMGeneration

        super().__init__(policy)
        # All that TRL asks of an accelerator. A real one would fix the precision before the trainer has chosen it.
        alone = SimpleNamespace(
            state=SimpleNamespace(deepspeed_plugin=None),
            is_main_process=True,
            num_processes=1,
            process_index=0,
            local_process_index=0,
            wait_for_everyone=lambda: None,
        )
        self._sleeps = options["enable_sleep_mode"]
        # TRL sets these and leaves them, and the next trainer would believe in a launcher.
        with patch_environment(rank=0, local_rank=0, world_size=1):
            self._trl = VLLMGeneration(
                Merged(policy),
                alone,
                policy.tokenizer,
                mode="colocate",
                gpu_memory_utilization=options["gpu_memory_utilization"],
                max_model_length=options["max_model_length"] or min(policy.longest_context, policy.plan.ample_tokens),
                enable_sleep_mode=self._sleeps,
                model_impl=options["model_impl"],
            )
        self.limit_context(self._trl.llm.llm_engine.model_config.max_model_len, "Set vllm_max_model_length to")

    def send_weights(self) -> None:
        self._trl.sync_weights()
        if self._sleeps:
            self._trl.llm.wake_up(tags=["kv_cache"])

    def generate(self, requests: list[Request]) -> list[Output]:
        return _generate_here(self._trl.llm, requests)

    def forget(self, free_memory: bool = False) -> None:
        if self._sleeps and self._sent is not None:
            # The weights go with the memory.
            self._trl.llm.sleep(level=2)
            self._sent = None


class FastInference(VllmSampler):
    """vLLM shares the base weights with the learner, and is handed the adapter alone."""

    name = "Unsloth's vLLM"

    def __init__(self, policy: Policy, options: Mapping[str, Any]) -> None:
        super().__init__(policy)
        self._llm: Any = getattr(policy.model, "vllm_engine", None)
        if self._llm is None:
            raise KitError('Unsloth did not start vLLM for this model or GPU. Use vllm_mode="server", or leave it out.')
        # Unsloth keeps the adapter's config there.
        self._folder = tempfile.TemporaryDirectory(prefix="grpo-kit-")
        self.limit_context(self._llm.llm_engine.model_config.max_model_len, "Use a server with --max-model-len")

    def send_weights(self) -> None:
        self._adapter = self.policy.model.load_lora(self._folder.name, load_tensors=True)

    def generate(self, requests: list[Request]) -> list[Output]:
        return _generate_here(self._llm, requests, lora_request=self._adapter)


def _generate_here(llm: Any, requests: list[Request], **options: Any) -> list[Output]:
    from trl.generation.vllm_generation import extract_logprobs
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": prompt} for prompt, _ in requests]
    outputs = llm.generate(prompts, [SamplingParams(**own) for _, own in requests], use_tqdm=False, **options)
    logprobs, candidates = extract_logprobs(outputs)
    return list(map(_output, (output.outputs[0].token_ids for output in outputs), candidates, logprobs))


def _output(tokens: list[int], candidates: list[list[int]], logprobs: list[list[Any]]) -> Output:
    return list(tokens), [own[ids.index(token)] for token, ids, own in zip(tokens, candidates, logprobs, strict=True)]
