"""A worker process, started with its address. It holds a copy of the model, and knows no task and no folder."""

import gc
import os
import sys
import threading
import traceback
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from kit.core.episodes import Episode
from kit.core.errors import KitError, say
from kit.engine.parallel.link import Link, meet
from kit.engine.parallel.starting import forget_launcher

if TYPE_CHECKING:
    from kit.engine.loading import Recipe
    from kit.engine.policy import Policy
    from kit.engine.sampling.completions import Completion, Decoding


class Order(NamedTuple):
    """A completion to write, in a form that can be sent."""

    context: list[int]
    seed: str
    decoding: "Decoding"
    grammar: Any

    @classmethod
    def of(cls, completion: "Completion") -> "Order":
        grammar = completion.decoding.grammar
        plain = replace(completion.decoding, grammar=None, grammar_of=None, decode=str)
        return cls(completion.context, completion.seed, plain, grammar and grammar.spec)


class Worker:
    policy: "Policy"

    def __init__(self, link: Link) -> None:
        self.link = link
        self._scores: torch.Tensor | None = None

    def serve(self) -> None:
        collective = {"use_nccl": self.link.use_nccl, "weights": self._weights, "gradients": self._gradients}
        while (order := self.link.receive(0))[0] != "leave":
            if order[0] in collective:
                collective[order[0]]()
            else:
                self.link.send(0, self._answer(*order))

    def load(self, recipe: "Recipe") -> str | None:
        vars(self).pop("policy", None)
        gc.collect()
        self.policy = recipe.load()
        return gpu_of(self.policy)

    def forget(self, free_memory: bool) -> None:
        self.policy.sampler.forget(free_memory)

    def complete(self, orders: list[Order]) -> list[tuple]:
        chat, grammars = self.policy.chat, self.policy.grammars
        contexts, seeds = [order.context for order in orders], [order.seed for order in orders]
        decodings = [replace(o.decoding, grammar=grammars(o.grammar), decode=chat.decode) for o in orders]
        completions = self.policy.sample(contexts, seeds, decodings) if orders else []
        return [(c.tokens, c.logprobs, c.masks, c.paused) for c in completions]

    def score(
        self, episodes: list[Episode], wanted: list[list[bool]], options: tuple, sizes: tuple[int, bool], learning: bool
    ) -> torch.Tensor | None:
        learner, self._scores = self.policy.learner, None
        self.policy.model.zero_grad()
        if not episodes:
            return None
        learner.pack_tokens, learner.checkpointing = sizes
        with torch.set_grad_enabled(learning):
            self._scores = torch.stack(learner.score(episodes, wanted, *options), -1)
        return self._scores.detach().cpu()

    def backward(self, gradient: torch.Tensor) -> None:
        scores, self._scores = self._scores, None
        if scores is not None:
            scores.backward(gradient.to(scores.device))

    def _weights(self) -> None:
        self.link.copy_from_main(list(self.policy.trainable.values()))
        self.policy.sampler.forget()

    def _gradients(self) -> None:
        self.link.add_gradients_to_main(list(self.policy.trainable.values()))

    def _answer(self, name: str, arguments: tuple) -> tuple[str, Any]:
        try:
            return "done", getattr(self, name)(*arguments)
        except torch.OutOfMemoryError as error:
            return "out of memory", str(error)
        except KitError as error:
            return "failed", str(error)
        except Exception:  # The main process tells the user, and saves the run.
            return "failed", traceback.format_exc()


def gpu_of(policy: "Policy") -> str | None:
    return str(torch.cuda.get_device_properties(policy.model.device).uuid) if policy.plan.device == "cuda" else None


def main(address: str) -> int:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if count := torch.cuda.device_count():
        # Shown one GPU alone, no library can pick the wrong one.
        shown = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
        os.environ["CUDA_VISIBLE_DEVICES"] = shown[int(os.environ.get("LOCAL_RANK", 0)) % count]
    if address.startswith("file:"):
        threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        store = meet(address, rank, size)
        store.set(f"ready {rank}", "")
        forget_launcher()
        Worker(Link(store, rank, size)).serve()
    except RuntimeError as error:
        say(f"Worker {rank} has lost the main process, and ends ({str(error)[:200]}).")
        return 1
    return 0


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    # Nothing here is worth saving, and tearing down a group whose peers have gone can hang.
    os._exit(main(sys.argv[1]))
