"""The start-up check of the fast path, on a few tokens: no GPU is taken on trust."""

import torch

from kit.core.episodes import Episode, Observation, Turn
from kit.core.images import with_image
from kit.engine.learners import FastLearner, Learner
from kit.engine.sampling.chat import Chat
from kit.engine.sampling.drafts import Decoding, Draft
from kit.engine.sampling.fast import FastSampler

# Mean difference in nats a token. Rounding stays well under these, and a wrong mask or rotation far over.
AGREEMENT = {torch.float32: 0.01, torch.float16: 0.1, torch.bfloat16: 0.25}
# As a share of the gradient's norm.
GRADIENT_AGREEMENT = 0.5
TOKENS, ONE_PACK = 8, 10**6


def disagreement(chat: Chat, sampler: FastSampler, learner: FastLearner, reference: Learner) -> str | None:
    """What is wrong, if anything."""
    decoder, episodes = learner.decoder, _sampled(chat, sampler)
    learner = FastLearner(decoder, ONE_PACK, learner.checkpointing)
    wanted = [[True] * TOKENS] * len(episodes)
    with torch.no_grad():
        expected, scored = (own.score(episodes, wanted).logprobs.cpu() for own in (reference, learner))
    sampled = torch.tensor([episode.turns[0].logprobs for episode in episodes])
    gap = (torch.stack([sampled, scored]) - expected).abs().mean((1, 2)).max().item()
    if not gap <= AGREEMENT[decoder.dtype]:
        return f"is {gap:.2f} nats a token from the reference here"
    if not decoder.tuned:
        return None
    # The kernels of the backward pass, against the same in plain torch.
    gradients = []
    for decoder.tuned in (False, True):
        total = learner.score(episodes, wanted, entropy=False).logprobs.mean()
        gradients.append(torch.cat([own.flatten() for own in torch.autograd.grad(total, decoder.weights)]))
    plain, tuned = gradients
    error = ((tuned - plain).norm() / plain.norm()).item()
    return None if error <= GRADIENT_AGREEMENT else f"has a gradient that is {error:.0%} off here"


def _sampled(chat: Chat, sampler: FastSampler) -> list[Episode]:
    prompts: list[Observation] = ["Name a colour.", "Name a colour.", "Name a river and say where it flows."]
    if chat.vision:
        from PIL import Image

        prompts[0] = with_image(prompts[0], Image.radial_gradient("L").resize((112, 56)))
    decoding = Decoding(max_new_tokens=TOKENS, end_ids=frozenset())
    drafts = [Draft(chat.context(prompt), decoding, str(seed)) for seed, prompt in enumerate(prompts)]
    sampler.cache_tokens = sum(len(draft.context) + TOKENS for draft in drafts)
    sampler.complete(drafts)
    return [Episode({}, [Turn("", "", d.context, d.tokens, d.logprobs, d.masks)]) for d in drafts]
