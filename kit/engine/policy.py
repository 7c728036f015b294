"""A loaded model with its sampler and learner: the fastest pair that agrees with the reference on this machine."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from kit.core.errors import KitError, say
from kit.core.hardware import release_memory
from kit.engine.adapters import adapter_weights
from kit.engine.agreement import disagreement, with_random_b
from kit.engine.families import family_of
from kit.engine.fast.decoder import Decoder, Unsupported
from kit.engine.fast.generic import GenericDecoder
from kit.engine.fast.recurrent import RecurrentSampler
from kit.engine.fast.sampler import FastSampler
from kit.engine.fast.work import Work
from kit.engine.learners import FastLearner, GenericLearner, ReferenceLearner
from kit.engine.models import load_model
from kit.engine.planning import without_fast_path
from kit.engine.plans import Plan
from kit.engine.sampling.chat import Chat
from kit.engine.sampling.completions import Completion, Decoding
from kit.engine.sampling.grammars import Grammars
from kit.engine.sampling.reference import ReferenceSampler
from kit.engine.shapes import read_shape
from kit.engine.vision import Vision
from kit.envs.task import checked_grammar

Weights = Mapping[str, torch.Tensor]
SMALLEST_PACK = 64


class Policy:
    def __init__(
        self,
        plan: Plan,
        revision: str | None = None,
        seed: int = 0,
        template_options: dict[str, Any] | None = None,
        loader_options: dict[str, Any] | None = None,
    ) -> None:
        self.plan = plan
        has_template = bool((template_options or {}).get("chat_template"))
        self.model, self.processor = load_model(plan, revision, seed, has_template, **loader_options or {})
        self.tokenizer = self.processor.tokenizer if plan.image_side else self.processor
        self.model.eval()
        self.chat = Chat(self.tokenizer, self.model.generation_config.eos_token_id, **template_options or {})
        self.vision = self.chat.vision = Vision(self.model, self.processor) if plan.image_side else None
        self.grammars = Grammars(self.chat, self.model.get_output_embeddings().weight.shape[0])
        self.trainable = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        self.longest_context: int = getattr(self.model.config.get_text_config(), "max_position_embeddings", 2**20)
        self.shape = read_shape(plan.model)
        self.work = Work(self.shape, plan.load_in_4bit, plan.lora_rank)
        self._take_reference_path()
        if plan.fast_path and not self._take_fast_path():
            self.plan = without_fast_path(plan)
            self._take_reference_path()

    def decoding(self, max_new_tokens: int, grammar: Any = None, **sampling: Any) -> Decoding:
        """`grammar` is as a task holds it."""
        decoding = Decoding(max_new_tokens, self.chat.end_ids, decode=self.chat.decode, **sampling)
        if callable(grammar):
            return replace(decoding, grammar_of=lambda env: self.grammars(checked_grammar(grammar(env))))
        return replace(decoding, grammar=self.grammars(grammar))

    def sample(
        self,
        contexts: list[list[int]],
        seeds: list[str],
        decoding: Decoding | list[Decoding],
        begun: Sequence[Completion] = (),
        stragglers: int = 0,
    ) -> list[Completion]:
        """Those that were `begun`, and then one for each context. Up to `stragglers` may come back unfinished.

        Out of memory, it tries again with a smaller KV cache, and the same random draws.
        """
        decodings = decoding if isinstance(decoding, list) else [decoding] * len(contexts)
        completions = [*begun, *map(Completion, contexts, decodings, seeds)]
        while True:
            try:
                if isinstance(self.sampler, FastSampler):
                    self.sampler.complete(completions, stragglers)
                else:
                    self.sampler.complete(completions)
                return completions
            except torch.OutOfMemoryError:
                completions = [Completion(own.context, own.decoding, own.seed) for own in completions]
            if self.sampler.cache_tokens <= max(len(own.context) for own in completions):
                raise KitError(f"One completion alone runs out of memory. {self._memory_remedy()}")
            self.sampler.cache_tokens //= 2
            self.free_memory()
            say(f"Out of memory while sampling. Trying again with a KV cache of {self.sampler.cache_tokens} tokens.")

    def shrink_update(self) -> None:
        """After running out of memory in the update: make it smaller, with the same result."""
        if self.learner.pack_tokens <= SMALLEST_PACK:
            raise KitError(f"One sequence alone runs out of memory in the update. {self._memory_remedy()}")
        self.learner.pack_tokens //= 2
        self.learner.checkpointing |= self.learner.pack_tokens < self.plan.max_tokens
        self.free_memory()
        say(f"Out of memory in the update. Repeating the step in packs of {self.learner.pack_tokens} tokens.")

    def free_memory(self) -> None:
        self.sampler.forget(free_memory=True)
        release_memory()

    def weights(self) -> dict[str, torch.Tensor]:
        return {name: weight.detach().to("cpu", copy=True) for name, weight in self.trainable.items()}

    def fingerprint(self) -> list[int]:
        """Tells whether a copy of the adapter is stale. It sums each tensor's bits, so the least change shows."""
        return torch.stack([weight.detach().view(torch.int32).sum() for weight in self.trainable.values()]).tolist()

    @torch.no_grad()
    def set_weights(self, weights: Weights) -> None:
        for name, weight in self.trainable.items():
            weight.copy_(weights[name])
        self.sampler.forget()

    @contextmanager
    def use_weights(self, weights: Weights) -> Iterator[None]:
        own = self.weights()
        try:
            self.set_weights(weights)
            yield
        finally:
            self.set_weights(own)

    def save_adapter(self, folder: Path) -> None:
        self.model.save_pretrained(str(folder), save_embedding_layers=False)
        self.processor.chat_template = self.tokenizer.chat_template
        self.processor.save_pretrained(str(folder))
        if self.vision:
            # Older readers take the picture's size from this file, which would otherwise be the base model's.
            self.processor.image_processor.save_pretrained(str(folder))
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": sorted(self.chat.end_ids)}))
        (folder / "README.md").unlink(missing_ok=True)

    def load_adapter(self, folder: str | Path) -> None:
        self.set_weights(adapter_weights(str(folder), self.weights()))

    def _memory_remedy(self) -> str:
        smaller = "a smaller model" if self.plan.load_in_4bit else "load_in_4bit=True"
        return f"Shorten the prompts or max_new_tokens, or use {smaller}."

    def _take_reference_path(self) -> None:
        plan, self.path = self.plan, "reference"
        self.sampler: Any = ReferenceSampler(self.model, plan.cache_tokens, self.vision)
        self.learner: Any = ReferenceLearner(self.model, plan.pack_tokens, self.vision, plan.gradient_checkpointing)

    def _take_fast_path(self) -> bool:
        """Whether there is one that agrees with the reference here."""
        plan, fused = self.plan, self.shape.tier == "fused"
        dtype, family = getattr(torch, plan.dtype), family_of(self.shape.family)
        decoder: Any
        try:
            if fused:
                decoder = Decoder(self.model, dtype, self.work)
            else:
                # The T4's prices leave out what binds this tier, its kernel launches, so its work is counted apart.
                decoder = GenericDecoder(self.model, dtype, copy(self.work), family)
                decoder.static = not (self.shape.experts or self.shape.rescales_at)
        except Unsupported as reason:
            say(f"The fast path does not cover this model, as {reason}. Using the reference path.")
            return False
        sampler = RecurrentSampler if family.recurrent else FastSampler
        learner = (FastLearner if fused else GenericLearner)(decoder, plan.pack_tokens, plan.gradient_checkpointing)
        if self.vision:
            self.vision.encodes = True
        for decoder.tuned in (True, False) if plan.device == "cuda" else (False,):
            name = "fast, generic" if not fused else "fast, with CUDA graphs" if decoder.tuned else "fast"
            try:
                with self.use_weights(with_random_b(self.weights())):
                    fault = disagreement(self.chat, sampler(decoder, 1), learner, self.learner)
            except Exception as error:  # Whatever a kernel or a compiler raises on a GPU that we have not met.
                fault = f"fails here ({type(error).__name__}: {str(error)[:200]})"
            if not fault:
                self.sampler, self.learner, self.path = sampler(decoder, plan.cache_tokens), learner, name
                self.longest_context = min(self.longest_context, self.shape.rescales_at or self.longest_context)
                return True
            say(f"The path '{name}' {fault}. Using a slower one.")
        return False
