"""The main process's hold on its workers: it gives each an order, does its own share, and takes their answers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch

from kit.core.errors import KitError
from kit.engine.parallel.link import MAIN_PATIENCE, Link


class Team:
    def __init__(self, link: Link, last_words: Callable[[int], str] = lambda rank: "") -> None:
        self.link, self.size, self._last_words = link, link.size, last_words
        # Set once an exchange was cut short, after which nobody knows whose turn it is.
        self.broken = False
        # The fingerprint of the adapter that the workers hold.
        self.adapter: list[int] | None = None

    def order(self, name: str, shares: Sequence[tuple], own: Callable[..., Any]) -> list[Any]:
        """Run a `Worker`'s method on each share but the first, and `own` on that. Errors are raised here."""
        failure = None
        with self._exchange():
            self._send(name, shares[1:])
            try:
                results = [own(*shares[0])]
            except Exception as error:
                # Their answers must still be taken, so that the caller can try again.
                failure = error
            answers = self._receive()
        if failure:
            try:
                raise failure
            finally:
                # A cycle through its traceback would keep the tensors that ran out of memory.
                failure = None
        for rank, (outcome, result) in enumerate(answers, 1):
            if outcome != "done":
                raise (torch.OutOfMemoryError if outcome == "out of memory" else KitError)(f"Worker {rank}: {result}")
            results.append(result)
        return results

    def all_together(self, name: str, own: Callable[[], None]) -> None:
        """A collective call, which no process can finish alone."""
        with self._exchange():
            self._send(name, [()] * (self.size - 1))
            with self._reaching(*range(1, self.size)):
                own()

    def dismiss(self) -> None:
        with suppress(KitError), self._exchange():
            self._send("leave", [()] * (self.size - 1))
        self.link.close()

    def _send(self, name: str, shares: Sequence[tuple]) -> None:
        for rank, share in enumerate(shares, 1):
            with self._reaching(rank):
                self.link.send(rank, (name, share))

    def _receive(self) -> list[tuple[str, Any]]:
        answers = []
        for rank in range(1, self.size):
            with self._reaching(rank):
                answers.append(self.link.receive(rank))
        return answers

    @contextmanager
    def _exchange(self) -> Iterator[None]:
        if self.broken:
            raise KitError("The workers are lost. Start the run again to resume it.")
        self.broken = True
        yield
        self.broken = False

    @contextmanager
    def _reaching(self, *ranks: int) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            who = f"Worker {ranks[0]}" if len(ranks) == 1 else "A worker"
            words = "\n".join(filter(None, map(self._last_words, ranks)))
            raise KitError(
                f"{who} has died, or was silent for {MAIN_PATIENCE.seconds // 60} minutes ({str(error)[:200]}). "
                "Start the run again to resume it, with any number of processes."
                + (f" Its last output:\n{words}" if words else "")
            ) from error
