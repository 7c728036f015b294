"""The start-up check of the fast path, on a few tokens: no GPU is taken on trust."""

from collections.abc import Mapping
from typing import Any

import torch

from kit.core.episodes import Episode, Observation, Turn
from kit.core.images import with_image
from kit.engine.learners import Learner, TreeLearner
from kit.engine.sampling.chat import Chat
from kit.engine.sampling.completions import Completion, Decoding

# Mean difference in nats a token. Rounding stays well under these, and a wrong mask or rotation far over.
AGREEMENT = {torch.float32: 0.01, torch.float16: 0.1, torch.bfloat16: 0.25}
# As a share of the gradient's norm.
GRADIENT_AGREEMENT = 0.5
TOKENS, ONE_PACK = 8, 10**6


def with_random_b(adapter: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """A new adapter's B is zero, and would hide any fault in applying it. This one changes each product by a few %."""
    generator = torch.Generator().manual_seed(0)
    return {
        name: torch.randn(weight.shape, generator=generator) * 0.04 / weight.shape[1] ** 0.5
        if ".lora_B." in name
        else weight
        for name, weight in adapter.items()
    }


@torch.enable_grad()
def disagreement(chat: Chat, sampler: Any, learner: TreeLearner, reference: Learner) -> str | None:
    """What is wrong, if anything."""
    decoder, episodes = learner.decoder, probe(chat, sampler)
    learner = type(learner)(decoder, ONE_PACK, learner.checkpointing)
    gap = max(sampler_gap(episodes, own) for own in (reference, learner))
    if not gap <= AGREEMENT[decoder.dtype]:
        return f"is {gap:.2f} nats a token from the reference here"
    if not decoder.tuned:
        return None
    # The kernels of the backward pass, against the same in plain torch.
    gradients = []
    for decoder.tuned in (False, True):
        total = learner.score(episodes, [[True] * TOKENS] * len(episodes), entropy=False).logprobs.mean()
        gradients.append(torch.cat([own.flatten() for own in torch.autograd.grad(total, decoder.weights)]))
    plain, tuned = gradients
    error = ((tuned - plain).norm() / plain.norm()).item()
    return None if error <= GRADIENT_AGREEMENT else f"has a gradient that is {error:.0%} off here"


@torch.no_grad()
def sampler_gap(episodes: list[Episode], learner: Learner, temperature: float = 1.0) -> float:
    """Infinite where either is not a number."""
    scored = learner.score(episodes, [[True] * TOKENS] * len(episodes), temperature).logprobs.cpu()
    sampled = torch.tensor([episode.turns[0].logprobs for episode in episodes])
    return (scored - sampled).abs().mean().nan_to_num(torch.inf).item()


def probe(chat: Chat, sampler: Any, temperature: float = 1.0) -> list[Episode]:
    prompts: list[Observation] = ["Name a colour.", "Name a colour.", "Name a river and say where it flows."]
    if chat.vision:
        from PIL import Image

        prompts[0] = with_image(prompts[0], Image.radial_gradient("L").resize((112, 56)))
    decoding = Decoding(max_new_tokens=TOKENS, end_ids=frozenset(), temperature=temperature)
    completions = [Completion(chat.context(prompt), decoding, str(seed)) for seed, prompt in enumerate(prompts)]
    sampler.cache_tokens = len(completions) * (max(len(c.context) for c in completions) + TOKENS)
    sampler.complete(completions)
    return [Episode({}, [Turn("", "", c.context, c.tokens, c.logprobs, c.masks)]) for c in completions]
