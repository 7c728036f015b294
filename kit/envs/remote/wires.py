"""The two ways to reach one episode: OpenEnv's WebSocket, and plain /reset and /step. Nothing here retries a step."""

import json
import math
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from websockets.exceptions import ConnectionClosed, InvalidMessage, InvalidStatus, WebSocketException
from websockets.sync.client import ClientConnection, connect

from kit.core.blame import Crash
from kit.core.errors import KitError
from kit.envs.remote.address import is_loopback
from kit.envs.remote.http import BUSY, Http, Outage, Silent, certificates

# How `kit serve` marks an error in the task's own code, so that the client treats it as if it were embedded.
FAULT, CRASH, NO_ANSWER = "The task failed: ", "The task crashed: ", "The task got no answer: "
EPISODE_IDS = ("session_id", "episode_id")
# These differ between equal episodes, or are not meant for the model.
BOOKKEEPING = (*EPISODE_IDS, "metadata", "info", "timestamp", "reward", "done", "terminated", "truncated")
LARGEST_MESSAGE = 64 * 2**20
FREEING_SECONDS, CLOSING_SECONDS = 10.0, 1.0


class Refused(Exception):
    """The server found the call malformed, and did not act on it."""


class Crashed(Outage):
    """The server took the call and failed at it."""


class Full(Outage):
    """The server has no session to spare."""


class NoSocket(Outage):
    """Something answers at /ws, and it is no WebSocket."""


@dataclass(frozen=True)
class Answer:
    """Two are equal if they show the model the same, and pay the same."""

    shown: Any
    reward: float
    done: bool
    # Every named value in the answer: of the observation, its metadata and its info.
    facts: dict[str, Any] = field(compare=False)

    @classmethod
    def of(cls, body: Any) -> "Answer":
        body = body if isinstance(body, dict) else {"observation": body}
        shown, facts = body.get("observation", body), dict(body)
        if isinstance(shown, dict):
            facts = shown | {name: value for name, value in body.items() if value is not None}
            shown = _without_bookkeeping(shown) or _without_bookkeeping(shown.get("metadata"))
        for name in ("metadata", "info"):
            facts = (facts[name] if isinstance(facts.get(name), dict) else {}) | facts
        reward = body.get("reward") or 0
        if not isinstance(reward, int | float) or not math.isfinite(reward):
            raise KitError(f"The server gave a reward of {reward!r:.80}. It must give a finite number, or null.")
        error = facts.get("error") if "tool_name" in facts else None
        if isinstance(error, dict) and error.get("error_type") in ("timeout", "transport_error"):
            raise Crashed(f"the server's tool did not answer ({error['error_type']})")
        return cls(shown, float(reward), any(body.get(name) for name in ("done", "terminated", "truncated")), facts)


class Socket:
    """One connection, which to an OpenEnv server is one environment."""

    def __init__(self, http: Http) -> None:
        self.address, self.timeout = http.address, http.timeout
        self._in_step, self._stack = True, ExitStack()
        try:
            opened = connect(
                "ws" + self.address.route("/ws").removeprefix("http"),
                ssl=certificates() if self.address.url.startswith("https") else None,
                additional_headers=self.address.headers,
                proxy=None if is_loopback(self.address.host) else True,
                open_timeout=self.timeout,
                close_timeout=CLOSING_SECONDS,
                # A server that is busy with a long step answers no ping. Its own pings are still answered.
                ping_interval=None,
                max_size=LARGEST_MESSAGE,
                create_connection=_Unredirected,
            )
            self._socket = self._stack.enter_context(opened)
        except (OSError, WebSocketException) as error:
            raise self._outage(error) from None

    def reset(self, data: dict[str, Any]) -> Answer:
        return Answer.of(self._ask({"type": "reset", "data": data}))

    def step(self, action: dict[str, Any]) -> Answer:
        return Answer.of(self._ask({"type": "step", "data": action}))

    def greet(self) -> None:
        """Raise Full unless there was room. Many servers fail at `state`, which is as good an answer."""
        with suppress(Crashed, Refused):
            self._ask({"type": "state"})

    def intact(self) -> bool:
        """Whether the episode is still where the last call left it."""
        return True

    def close(self) -> None:
        if self._in_step:
            # The server hangs up only once it has freed the session, so the next episode is sure of its place.
            with suppress(OSError, WebSocketException):
                self._socket.send('{"type": "close"}')
                self._socket.recv(min(self.timeout, FREEING_SECONDS))
        self._stack.close()

    def _ask(self, message: dict[str, Any]) -> Any:
        self._in_step = False
        try:
            # A full server has hung up already, and said why.
            with suppress(ConnectionClosed):
                self._socket.send(json.dumps(message))
            reply = json.loads(self._socket.recv(self.timeout))
            kind, data = reply["type"], reply["data"]
        except (OSError, WebSocketException, ValueError, KeyError, TypeError) as error:
            raise self._outage(error, Silent if isinstance(error, TimeoutError) else Outage) from None
        self._in_step = True
        if kind != "error":
            return data
        code, said = data.get("code"), self.address.quote(_faults(data.get("errors")) or data.get("message"))
        if code == "VALIDATION_ERROR":
            raise Refused(said)
        if code == "CAPACITY_REACHED":
            raise Full(f"{self.address.url} is full ({said})")
        for mark, raised in ((FAULT, KitError), (CRASH, Crash), (NO_ANSWER, TimeoutError)):
            if said.startswith(mark):
                raise raised(f"At {self.address.url}: {said.removeprefix(mark)}")
        raise Crashed(f"{self.address.url} failed at a {message['type']} ({said})")

    def _outage(self, error: Exception, kind: type[Outage] = Outage) -> Outage:
        cause = f"no answer in {self.timeout:g} s" if isinstance(error, TimeoutError) else self.address.quote(error)
        return kind(f"the connection to {self.address.url} failed ({cause})")


class _Unredirected(ClientConnection):
    """A redirect would take the credentials elsewhere, so it counts as any other refusal to upgrade."""

    def handshake(self, *args: Any, **kwargs: Any) -> None:
        try:
            super().handshake(*args, **kwargs)
        except InvalidStatus as error:
            if (status := error.response.status_code) in (500, *BUSY):
                raise
            raise NoSocket(f"the server answered HTTP {status} at /ws") from None
        except InvalidMessage as error:
            if not isinstance(error.__cause__, ValueError):
                raise
            raise NoSocket("the server speaks no HTTP/1.1 at /ws") from None


class Routes:
    """An episode behind /reset and /step. No connection breaks when such a server restarts, so `guard` stands in:
    "replay" the episode before every step, or see that its "state" has not changed since the last.
    """

    def __init__(self, http: Http, wrapped: bool, guard: Literal["replay", "state"] | None) -> None:
        self.http, self.wrapped, self.guard = http, wrapped, guard
        self._ids: dict[str, Any] = {}
        self._state: bytes | None = None
        self._certain = True

    def reset(self, data: dict[str, Any]) -> Answer:
        body = self._post("/reset", data)
        self._ids = {name: body[name] for name in EPISODE_IDS if isinstance(body, dict) and body.get(name)}
        return Answer.of(body)

    def step(self, action: dict[str, Any]) -> Answer:
        body = self._post("/step", ({"action": action} if self.wrapped else action) | self._ids)
        if not (isinstance(body, dict) and body.keys() & {"reward", "done"}):
            raise Crashed(f'{self.http.address.url}/step gave no "reward" or "done": {self.http.address.quote(body)}')
        return Answer.of(body)

    def intact(self) -> bool:
        if self.guard == "state":
            return self.http.request("GET", "/state").content == self._state
        self._certain = False
        return self.guard is None

    def close(self) -> None:
        pass

    def _post(self, path: str, body: dict[str, Any]) -> Any:
        address, response = self.http.address, self.http.send("POST", path, json=body)
        try:
            data = response.json()
        except ValueError:
            data = None
        if response.is_success and data is not None:
            self._note_state()
            return data
        said = address.quote(_faults(data.get("detail") if isinstance(data, dict) else None) or response.text)
        # A 400 is also how a restarted server says "reset first", which is no fault of the action's.
        if response.status_code == 422 or (response.status_code == 400 and self._certain):
            raise Refused(said)
        raise Crashed(f"{address.url}{path} answered HTTP {response.status_code} ({said})")

    def _note_state(self) -> None:
        # One try: a later one might read a restarted server, and take its state for the episode's.
        self._state = None
        if self.guard == "state":
            with suppress(Outage):
                self._state = self.http.send("GET", "/state").content


# After an Outage a link is closed and never used again, as a late answer would pass for the next one.
Link = Socket | Routes


def _without_bookkeeping(fields: Any) -> dict[str, Any]:
    items = fields.items() if isinstance(fields, dict) else ()
    return {name: value for name, value in items if name not in BOOKKEEPING and value is not None}


def _faults(errors: Any) -> str:
    """Pydantic's list of validation errors, in a line."""
    listed = [error for error in errors if isinstance(error, dict)] if isinstance(errors, list) else []
    return "; ".join(f"{'.'.join(map(str, error.get('loc', ())))}: {error.get('msg')}" for error in listed)
