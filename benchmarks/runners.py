"""The same GRPO steps, taken by the kit, by stock Unsloth and by stock TRL. A process holds one of them."""

import random
import sys
import tempfile
import time
from functools import partial, partialmethod
from typing import Any

import torch

import kit
from benchmarks.workloads import GROUP, GSM8K, PROMPTS, RANK, WORKS, Work, prompts, words
from kit.core.hardware import GIB
from kit.engine.families import PROJECTIONS
from kit.engine.models import import_stack

GPU = torch.cuda.is_available()
# A slow peer takes no further step after this long.
PATIENCE_SECONDS = 15
# Unsloth sizes vLLM's batches from a share of the free memory, which the other runners take. Given the whole card it
# would sample all of a step at once and prefill 8192 tokens at a time, so it is told to.
VLLM = {"gpu_memory_utilization": 0.3, "max_num_seqs": PROMPTS * GROUP, "max_num_batched_tokens": 8192}
# Holds the KV cache of a whole step of an 8B model.
VLLM_CACHE_GIB = 4
T4 = kit.Hardware("Tesla T4", 14.5, (7, 5))
# As the peers run it: every group is sampled, and none is replaced.
PLAIN_GRPO: dict[str, Any] = {"warm_start": False, "guidance": False, "revisit": False}
# Each has `steps`, a list of (seconds, of which sampling); `first_step_at`, a wall-clock time; and `peak_gib`.
Timing = dict[str, Any]


def stand_in_for_a_t4(own_kernels: bool = False) -> None:
    torch.cuda.set_per_process_memory_fraction(T4.vram_gib * GIB / torch.cuda.mem_get_info()[1])
    if own_kernels:
        return
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
    from kit.engine.fast import kernels

    kernels.has_fast_dot = lambda x: False


class RandomEnv:
    def __init__(self, work: Work, replied_at: list[float]) -> None:
        self.work, self.replied_at = work, replied_at

    def reset(self, row: dict) -> list[dict]:
        return row["prompt"]

    def step(self, reply: str) -> kit.Step:
        self.replied_at[:] = self.replied_at or [time.time()]
        return kit.Step(words(self.work.observation, random.Random()), random.random())


class Kit:
    def __init__(self, model: str, four_bit: bool | None, t4: bool) -> None:
        self.model, self.four_bit, self.hardware = model, four_bit, T4 if t4 else None

    def planned(self, work: Work, gsm8k: str, first_reply: list[float]) -> tuple[kit.Task, kit.Plan]:
        if work == WORKS["ad review"]:
            ads = kit.tasks.ad_review("hard", mid_episode=0)
            rows, env = ads.train, ads.make_env
            names = ("grammar", "max_turns", "max_new_tokens", "prompt_tokens", "episode_tokens")
            limits = {name: getattr(ads, name) for name in names}
        else:
            rows, env = prompts(work, gsm8k), partial(RandomEnv, work, first_reply)
            limits = {"max_turns": work.turns, "max_new_tokens": work.reply, "prompt_tokens": work.prompt}
        task = kit.Task(rows, env=env, test=0, dev=0, **limits)
        sizes = {"lora_rank": RANK, "group_size": GROUP, "prompts_per_step": PROMPTS}
        return task, kit.plan(self.model, self.hardware, task, load_in_4bit=self.four_bit, **sizes)

    def run(self, work: Work, steps: int, gsm8k: str = GSM8K) -> Timing:
        first_reply: list[float] = []
        task, plan = self.planned(work, gsm8k, first_reply)
        if self.hardware and import_stack(plan):
            # It decides by this whether a family that overflows float16 gets its mixture of precisions.
            vars(sys.modules["unsloth.models._utils"])["SUPPORTS_BFLOAT16"] = False
        _reset_peak()
        with tempfile.TemporaryDirectory() as folder:
            metrics = kit.train(task, plan, output_dir=folder, steps=steps, check=False, **PLAIN_GRPO).metrics
        first = metrics[0]
        return {
            "steps": [(row["seconds"], row["sampling_seconds"]) for row in metrics],
            # Exact for one turn, which is the work that this is reported for.
            "first_step_at": first_reply[0] + first["seconds"] - first["sampling_seconds"] if first_reply else None,
            "t4_seconds": metrics[-1].get("t4_seconds"),
            "peak_gib": metrics[-1].get("peak_gib"),
            "estimated_gib": plan.estimated_gib,
            "four_bit": plan.load_in_4bit,
            "sampler_gap": metrics[-1]["sampler_gap"],
        }


class Trl:
    """TRL's defaults, with SDPA, gradient checkpointing off for speed, and a group a batch."""

    checkpointing = with_vllm = False

    def __init__(self, model: str, four_bit: bool | None, t4: bool) -> None:
        from peft import LoraConfig, get_peft_model
        from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

        dtype = torch.bfloat16 if GPU else torch.float32
        quantised = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
        base = AutoModelForCausalLM.from_pretrained(
            model, dtype=dtype, device_map="cuda" if GPU else "cpu", quantization_config=quantised if four_bit else None
        )
        self.model = get_peft_model(base, LoraConfig(r=RANK, target_modules=PROJECTIONS, task_type="CAUSAL_LM"))
        self.tokenizer = AutoTokenizer.from_pretrained(model)

    def run(self, work: Work, steps: int, gsm8k: str = GSM8K) -> Timing:
        import trl
        from datasets import Dataset
        from transformers import TrainerCallback

        began, sampled, ended = [], [], []

        class Clock(TrainerCallback):
            def on_step_begin(self, *_: Any, **__: Any) -> None:
                began.append(_now())

            def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
                ended.append(_now())
                control.should_training_stop |= ended[-1] - began[0] > PATIENCE_SECONDS

        def random_reward(completions: list, **_: Any) -> list[float]:
            sampled.append(_now())
            return [random.random() for _ in completions]

        _reset_peak()
        with tempfile.TemporaryDirectory() as folder:
            args = trl.GRPOConfig(
                output_dir=folder,
                max_steps=steps,
                num_generations=GROUP,
                per_device_train_batch_size=GROUP,
                gradient_accumulation_steps=PROMPTS,
                max_completion_length=work.reply * work.turns + work.observation * (work.turns - 1),
                beta=0.0,
                bf16=GPU,
                use_cpu=not GPU,
                gradient_checkpointing=self.checkpointing,
                use_vllm=self.with_vllm,
                save_strategy="no",
                report_to="none",
            )
            trl.GRPOTrainer(
                model=self.model,
                processing_class=self.tokenizer,
                reward_funcs=[random_reward],
                args=args,
                train_dataset=Dataset.from_list(prompts(work, gsm8k)),
                callbacks=[Clock()],
                rollout_func=(lambda chats, trainer: self._converse(chats, work)) if work.turns > 1 else None,
            ).train()
        return {
            "steps": [(end - start, mid - start) for start, mid, end in zip(began, sampled, ended, strict=True)],
            "first_step_at": ended[0],
            "peak_gib": torch.cuda.max_memory_allocated() / GIB if GPU else None,
        }

    @torch.no_grad()
    def _converse(self, chats: list, work: Work) -> dict[str, Any]:
        """TRL's documented way to many turns: a `rollout_func` that calls `generate` for the whole batch each turn."""
        ids = self.tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
        so_far = torch.tensor(ids, device=self.model.device)
        written: list[int] = []
        self.model.eval()
        for turn in range(work.turns):
            if turn:
                told = torch.randint(3, 40000, (len(ids), work.observation), device=so_far.device)
                so_far, written = torch.cat([so_far, told], 1), written + [0] * work.observation
            so_far = self.model.generate(
                input_ids=so_far,
                attention_mask=torch.ones_like(so_far),
                max_new_tokens=work.reply,
                do_sample=True,
                top_k=0,
                use_cache=True,
            )
            written += [1] * work.reply
        self.model.train()
        replies = so_far[:, work.prompt :].tolist()
        return {"prompt_ids": ids, "completion_ids": replies, "logprobs": None, "env_mask": [written] * len(ids)}


class Unsloth(Trl):
    """As in Unsloth's GRPO notebooks without vLLM: its loader, its checkpointing and its rewritten trainer."""

    checkpointing = True

    def __init__(self, model: str, four_bit: bool | None, t4: bool) -> None:
        from unsloth import FastLanguageModel

        vllm = {"fast_inference": True, "max_lora_rank": RANK, **VLLM}
        base, self.tokenizer = FastLanguageModel.from_pretrained(
            model, max_seq_length=4096, load_in_4bit=bool(four_bit), **vllm if self.with_vllm else {}
        )
        self.model = FastLanguageModel.get_peft_model(
            base, r=RANK, target_modules=PROJECTIONS, use_gradient_checkpointing="unsloth"
        )


class Vllm(Unsloth):
    """Unsloth with `fast_inference`, as most of its notebooks run."""

    with_vllm = True

    def __init__(self, model: str, four_bit: bool | None, t4: bool) -> None:
        import unsloth  # noqa: F401  It must be imported before vLLM.
        from vllm import LLM

        # vLLM's memory profiling fails if another process allocates or frees meanwhile. A cache of a fixed size skips
        # it, and Unsloth has no argument for that.
        LLM.__init__ = partialmethod(LLM.__init__, kv_cache_memory_bytes=int(VLLM_CACHE_GIB * GIB))
        super().__init__(model, four_bit, t4)


def _now() -> float:
    if GPU:
        torch.cuda.synchronize()
    return time.time()


def _reset_peak() -> None:
    if GPU:
        torch.cuda.reset_peak_memory_stats()
