"""Finding out what a server is, by asking it and by playing a few short episodes."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from kit.core.errors import EnvUnavailable, KitError
from kit.envs.remote.http import Http
from kit.envs.remote.schemas import Schema, action_schema, plain_schema
from kit.envs.remote.sessions import Broken, Diverged, Server, Session
from kit.envs.remote.wires import Answer, Full, NoSocket, Refused, Socket

# Each of this many rows is played twice, for this many steps.
ROWS_TRIED, STEPS_TRIED = 3, 3
# How often a trial is begun again, when an outage cuts it short on a server that does not repeat itself.
MOST_TRIALS = 40
MOST_SERVER_ERRORS = 10

Trial = list[Answer]


@dataclass
class Published:
    """What a server says of itself."""

    name: str = ""
    description: str = ""
    action: Schema | None = None
    # Whether /step takes {"action": ...}, as OpenEnv's does, or the action itself.
    wrapped: bool = True


def get_json(http: Http, path: str) -> dict[str, Any]:
    """Empty where the server has no such route, or one that always crashes, as /state often does."""
    for _ in range(MOST_SERVER_ERRORS):
        response = http.backoff.retry(partial(http.send, "GET", path))
        if response.status_code != 500:
            break
    with suppress(ValueError):
        if response.is_success and isinstance(found := response.json(), dict):
            return found
    return {}


def count_sockets(http: Http, most: int) -> int:
    """How many sessions the server grants, up to `most`; none if it has no WebSocket. It tells only when it is full."""

    def one_more() -> bool:
        try:
            with ExitStack() as opening:
                opening.enter_context(closing(Socket(http))).greet()
                held.enter_context(opening.pop_all())
        except (Full, NoSocket) as refusal:
            if isinstance(refusal, Full) and not count:
                raise
            return False
        return True

    with ExitStack() as held:
        count = 0
        while count < most and http.backoff.retry(one_more):
            count += 1
    return count


def read_published(http: Http, sockets: bool) -> Published:
    about, schemas = get_json(http, "/metadata"), get_json(http, "/schema")
    found = Published(str(about.get("name") or ""), str(about.get("description") or ""))
    if isinstance(schemas.get("action"), dict):
        found.action = action_schema(schemas["action"])
    if not sockets:
        api = get_json(http, "/openapi.json")
        body: Any = api
        for key in ("paths", "/step", "post", "requestBody", "content", "application/json", "schema"):
            body = body.get(key, {})
        if fields := plain_schema(body, api).get("properties"):
            inner = fields.get("action")
            found.wrapped = inner is not None and inner.get("type", "object") == "object"
            written = action_schema(inner) if found.wrapped else action_schema(body, api)
            found.action = found.action or (written if written.keys() & {"properties", "anyOf"} else None)
    return found


def list_tools(server: Server, row: dict[str, Any], action: Schema | None) -> list[dict[str, Any]]:
    fields = (action or {}).get("properties")
    if fields is None or (fields and "tool_name" not in fields):
        return []
    return play(server, row, [{"type": "list_tools"}])[-1].facts.get("tools") or []


def play(server: Server, row: dict[str, Any], actions: list[dict[str, Any]]) -> Trial:
    """The answers to a reset, and to as many of the actions as the server takes."""
    for _ in range(MOST_TRIALS):
        with closing(Session(server)) as session, suppress(Diverged):
            answers = [session.reset(row)]
            with suppress(Refused, Broken):
                for action in actions:
                    if not answers[-1].done:
                        answers.append(session.step(action))
            return answers
    raise EnvUnavailable(f"{server.http.address.url} failed in every trial episode")


@dataclass
class Trials:
    """A few rows, each played twice with one action over and over."""

    first: list[Trial]
    again: list[Trial]

    @classmethod
    def of(cls, server: Server, rows: list[dict[str, Any]], action: dict[str, Any]) -> "Trials":
        return cls(*([play(server, row, [action] * STEPS_TRIED) for row in rows] for _ in range(2)))

    @property
    def stepped(self) -> bool:
        return any(len(trial) > 1 for trial in self.first)

    @property
    def show_memory(self) -> bool:
        """Whether some value in a step's answer depends on the calls before it. To differ by chance is not enough."""
        runs = [[dict(_values(answer)) for answer in trial] for trial in self.first + self.again]
        for name in {name for run in runs for values in run[1:] for name in values}:
            seen = [[values.get(name) for values in run] for run in runs]
            stepped = [run[1:] for run in seen]
            repeats = stepped[: len(self.first)] == stepped[len(self.first) :]
            if repeats and len({value for run in stepped for value in run}) > 1:
                return True
            if all(len(run) > 1 and len(set(run)) == 1 for run in seen) and len({run[0] for run in seen}) > 1:
                return True
        return False


def state_follows(server: Server, row: dict[str, Any], action: dict[str, Any]) -> bool | None:
    """Whether /state stands still between calls and moves with a step. None where it does not tell."""
    state = partial(get_json, server.http, "/state")
    play(server, row, [])
    before = state()
    steady = before == state()
    if not before or len(play(server, row, [action])) < 2:
        return None
    after = state()
    if after.get("step_count") == 0:
        return False
    return True if steady and after != before else None


def takes_seed(server: Server, row: dict[str, Any]) -> bool:
    """A strict server refuses a reset with a field that it does not know."""
    for tried in (row, without_seed(row)):
        try:
            play(server, tried, [])
        except Refused as refusal:
            trouble = f"{server.http.address.url} refuses to reset with {tried} ({refusal})"
        except Broken as crash:
            trouble = str(crash)
        else:
            return tried is row
    hint = " For a private Space, set HF_TOKEN." * server.http.address.is_space
    raise KitError(f"{trouble}. Check the address, and give what a reset needs as reset={{...}}.{hint}")


def without_seed(row: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in row.items() if name != "seed"}


def _values(answer: Answer) -> Iterator[tuple[str, str]]:
    yield from (("reward", repr(answer.reward)), ("done", repr(answer.done)))
    fields = answer.shown if isinstance(answer.shown, dict) else {"": answer.shown}
    yield from ((f".{name}", repr(value)) for name, value in fields.items())
