"""Episodes that outlive their connections. A step in doubt is never sent again: the episode is reset and replayed."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from kit.core.blame import OwnFault, retry_beside
from kit.core.errors import EnvUnavailable, KitError, say
from kit.envs.remote.http import Http, Outage, Silent
from kit.envs.remote.wires import Answer, Crashed, Link, Refused

# How many episodes are open at once, where they can take turns at the server.
MOST_EPISODES = 256
# A call that crashes the server this often is no passing trouble.
MOST_CRASHES = 5


class Diverged(EnvUnavailable):
    """The replay went another way, so the episode cannot go on."""


class Broken(EnvUnavailable):
    """The server fails at this one call, every time."""


class Suspect(Exception):
    """The server failed at a step, which may be the fault of that step's action."""


class Server:
    """A server's places, `capacity` of them. An idle episode gives its place up to one that has a step to take."""

    def __init__(self, http: Http, open_link: Callable[["Server"], Link], capacity: int, replays: bool) -> None:
        self.http, self.open_link, self.capacity, self.replays = http, open_link, capacity, replays
        self._changed = threading.Condition()
        self._taken = 0
        self._idle: dict[Session, Link] = {}
        # A reset and a step that it has answered.
        self.known_to_work: list[dict[str, Any]] = []

    def open_at_once(self) -> int:
        """Without replay no more episodes are open than there are places, so none has to give its own up."""
        return max(MOST_EPISODES, self.capacity) if self.replays else self.capacity

    @contextmanager
    def place(self, session: "Session") -> Iterator[None]:
        """While this is held, `session.link` is the link that it had, or None and free to be opened."""
        evicted = None
        with self._changed:
            self._changed.wait_for(lambda: self._idle or self._taken < self.capacity)
            session.link = self._idle.pop(session, None)
            if session.link is None and self._taken < self.capacity:
                self._taken += 1
            elif session.link is None:
                # Episodes step in rounds, so the last to have stepped is the last to be needed again.
                evicted = self._idle.popitem()[1]
        try:
            if evicted:
                evicted.close()
            yield
        finally:
            self._leave(session)

    def release(self, session: "Session") -> None:
        with self._changed:
            link = self._idle.pop(session, None)
        if link:
            try:
                link.close()
            finally:
                self._leave(session)

    def stop_replaying(self) -> None:
        with self._changed:
            replayed, self.replays = self.replays, False
        if replayed:
            say(
                f"Warning: {self.http.address.url} answered a replayed episode differently. Such episodes are left "
                f"out, and from now on {self.capacity} will be played at a time. Pass replay=False to start so."
            )

    def _leave(self, session: "Session") -> None:
        with self._changed:
            if session.link:
                self._idle[session], session.link = session.link, None
            else:
                self._taken -= 1
            self._changed.notify()


class Session:
    """One episode. Its calls raise EnvUnavailable if it is lost, and Refused for what the server will not take."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self.link: Link | None = None
        # The reset, then each step that the server answered.
        self._history: list[tuple[dict[str, Any], Answer]] = []
        # How often the server has failed at the latest call.
        self._crashes = 0
        self._trouble = ""

    def reset(self, data: dict[str, Any]) -> Answer:
        self.close()
        return self._call(data)

    def step(self, action: dict[str, Any]) -> Answer:
        if not self._history:
            raise KitError("The episode has not begun, or is closed. Call reset(row) first.")
        return self._call(action)

    def close(self) -> None:
        self._history = []
        self.server.release(self)

    def broke_the_server(self, action: dict[str, Any], error: Exception) -> bool:
        """After `step` has raised: whether this action is the cause, as an illegal move may be."""

        def attempt(cases: list[list[dict[str, Any]]]) -> list[Exception | None]:
            return [Session(self.server)._failure_of(calls) for calls in cases]

        if not (self._crashes and self.server.known_to_work):
            return False
        calls = [*(payload for payload, _ in self._history), action]
        return isinstance(retry_beside(self.server.known_to_work, [calls], [Suspect(error)], attempt)[0], OwnFault)

    def _failure_of(self, calls: list[dict[str, Any]]) -> Exception | None:
        try:
            for payload in calls:
                self._call(payload)
        except (EnvUnavailable, Refused) as error:
            at_the_last = self._crashes and len(self._history) == len(calls) - 1
            return Suspect(error) if at_the_last else EnvUnavailable(error)
        finally:
            self.close()
        return None

    def _call(self, payload: dict[str, Any]) -> Answer:
        self._crashes, self._trouble = 0, ""
        answer = self.server.http.backoff.retry(partial(self._try, payload), partial(self.server.place, self))
        self._history.append((payload, answer))
        if len(self._history) == 2:
            self.server.known_to_work = [payload for payload, _ in self._history]
        return answer

    def _try(self, payload: dict[str, Any]) -> Answer:
        keep = False
        try:
            if self.link and not self.link.intact():
                self._hang_up()
            answer = self._send(self.link or self._replayed(), payload)
            keep = not answer.done
            return answer
        except Refused:
            keep = bool(self._history)
            raise
        except Outage as outage:
            self._trouble = f"{outage}, and then "
            raise
        finally:
            if not keep:
                self._hang_up()

    def _send(self, link: Link, payload: dict[str, Any]) -> Answer:
        try:
            return link.step(payload) if self._history else link.reset(payload)
        except (Crashed, Silent) as crash:
            self._crashes += 1
            if self._crashes >= MOST_CRASHES:
                raise Broken(str(crash)) from None
            raise

    def _replayed(self) -> Link:
        link = self.link = self.server.open_link(self.server)
        for number, (payload, earlier) in enumerate(self._history):
            try:
                answer = link.step(payload) if number else link.reset(payload)
            except Refused:
                answer = None
            self.server.http.backoff.answered()
            if answer != earlier:
                self.server.stop_replaying()
                raise Diverged(f"{self._trouble}{self.server.http.address.url} did not repeat the episode's start")
        return link

    def _hang_up(self) -> None:
        link, self.link = self.link, None
        if link:
            link.close()
