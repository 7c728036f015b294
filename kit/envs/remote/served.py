"""What `kit serve` and its client agree on, and that client. Replies are judged on the server, by the task's code."""

import base64
import io
from functools import partial
from typing import Any

from kit.core.episodes import Observation, Row, Step
from kit.core.errors import EnvUnavailable, KitError, say
from kit.core.images import map_images, open_image
from kit.data import STAGE
from kit.envs.identity import changes, digest, task_identity
from kit.envs.remote.base import Options, RemoteTask
from kit.envs.remote.http import Http
from kit.envs.remote.sessions import Server, Session
from kit.envs.remote.wires import Answer, Socket
from kit.envs.task import SPLITS, GrammarSpec, Task

ROUTE, VERSION = "/kit", 2
EXPERT = "expert()"
# What the trainer needs of a task, besides its rows and its grammar.
CARRIED = (
    *("name", "stop", "images", "model", "max_turns", "max_new_tokens", "prompt_tokens", "episode_tokens"),
    *("max_context", "shuffle", "settings", "harder"),
)
_PICTURE = "data:image/png;base64,"


def identity(task: Task) -> dict[str, Any]:
    """What must agree between a served task and the client's. How long to sample, and how to train, need not."""
    return {k: v for k, v in task_identity(task).items() if k not in ("max_new_tokens", "the task's settings")}


def describe(task: Task) -> dict[str, Any]:
    """Enough to train on the task without its code. Of a row it gives only what decides the order."""
    env = task.env()
    getattr(env, "close", lambda: None)()
    ordering = [name for name in (STAGE, task.shuffle) if isinstance(name, str)]
    return {
        "identity": identity(task),
        "options": {name: getattr(task, name) for name in CARRIED},
        "rows": {
            split: [{name: row[name] for name in ordering if name in row} for row in getattr(task, split)]
            for split in SPLITS
        },
        "grammar": None if callable(task.grammar) else task.grammar,
        "grammar_by_turn": callable(task.grammar),
        "baselines": list(task.baselines),
        "expert": hasattr(env, "expert"),
        "concurrency": task.open_at_once(),
        "max_new_tokens_given": task.max_new_tokens_given,
        "infers_success": not task.knows_success([True, None]),
    }


def encode_pictures(observation: Observation | None) -> Any:
    def encode(image: Any) -> str:
        open_image(image).save(file := io.BytesIO(), "PNG")
        return _PICTURE + base64.b64encode(file.getvalue()).decode()

    return map_images(observation, encode)


def decode_pictures(observation: Any) -> Any:
    # Always to bytes: a string would be read as the path of a file on this machine.
    return map_images(observation, lambda text: base64.b64decode(text.removeprefix(_PICTURE)))


class ServedEnv:
    def __init__(self, server: Server, task_id: str, places: dict[str, tuple[str, int]]) -> None:
        self.session, self.task_id, self.places = Session(server), task_id, places
        self.grammar: GrammarSpec | None = None
        self._outage: EnvUnavailable | None = None

    def reset(self, row: Row) -> Observation:
        if (key := digest(row)) not in self.places:
            raise KitError(f"A served task is played on its own rows, and {row!r:.80} is none of them.")
        split, index = self.places[key]
        self._outage = None
        return self._observe(self.session.reset({"task": self.task_id, "split": split, "index": index}))

    def step(self, reply: str) -> Step:
        if self._outage:
            raise self._outage
        answer = self.session.step({"reply": reply})
        told = {name: answer.facts[name] for name in ("success", "parts", "turn_reward", "info", "failure")}
        return Step(self._observe(answer), answer.reward, answer.done, **told)

    def advice(self, policy: str) -> Any:
        """What the expert or a fixed policy would reply. They read the environment's insides, so they run there."""
        try:
            return self.session.step({"reply": "", "ask": policy}).facts["advice"]
        except EnvUnavailable as outage:
            # Only a reset or a step can lose an episode, so the step that follows will.
            self._outage = outage
            return ""

    def close(self) -> None:
        self.session.close()

    def _observe(self, answer: Answer) -> Any:
        self.grammar = answer.facts["grammar"]
        return decode_pictures(answer.facts["prompt"])


class ServedEnvWithExpert(ServedEnv):
    def expert(self) -> str | None:
        return self.advice(EXPERT)


def served_task(http: Http, about: dict[str, Any], options: Options, task: Task | None, small: bool) -> RemoteTask:
    """`about` is the server's description of its task and, where it has one, of the stand-in for small models."""
    url = http.address.url
    if about["version"] != VERSION:
        raise KitError(f"{url} is served by another version of the kit. Install the same one on both machines.")
    if task is None:
        served = about["tasks"][-1 if small else 0]
        rows = {
            split: [{"split": split, "index": index} | row for index, row in enumerate(served["rows"][split])]
            for split in SPLITS
        }
        carried = served["options"]
    else:
        served = _matching(about["tasks"], task, url)
        rows = {split: getattr(task, split) for split in SPLITS}
        carried = {name: getattr(task, name) for name in CARRIED}
    capacity = min(about["capacity"], options.connections or about["capacity"])
    # A task that limits its own concurrency stands for something scarce or slow, which a replay would tie up.
    replays = served["concurrency"] is None if options.replay is None else options.replay
    server = Server(http, lambda server: Socket(http), capacity, replays)
    places = {digest(row): (split, index) for split in SPLITS for index, row in enumerate(rows[split])}
    say(f"Connected to {url}: the kit's {served['options']['name']}, with room for {capacity}.")
    remote = RemoteTask(
        rows["train"],
        server,
        partial(ServedEnvWithExpert if served["expert"] else ServedEnv, server, digest(served["identity"]), places),
        served["identity"],
        dev=rows["dev"],
        test=rows["test"],
        grammar=_grammar_of if served["grammar_by_turn"] else served["grammar"],
        baselines={name: partial(_advised, name) for name in served["baselines"]},
        **carried,
    )
    remote.infers_success = served["infers_success"]
    remote.max_new_tokens_given = task.max_new_tokens_given if task else served["max_new_tokens_given"]
    remote.demonstrations, remote.split_by = (task.demonstrations, task.split_by) if task else ([], None)
    return remote


def _matching(tasks: list[dict[str, Any]], task: Task, url: str) -> dict[str, Any]:
    own = identity(task)
    for served in tasks:
        if not changes(served["identity"], own):
            return served
    raise KitError(
        f"{url} serves {tasks[0]['options']['name']}, which differs from this task in: "
        f"{'; '.join(changes(tasks[0]['identity'], own))}. Serve it with the same level and options; or to take it "
        "as it is served, connect without a task (on the command line, TASK is `remote`)."
    )


def _grammar_of(env: ServedEnv) -> GrammarSpec | None:
    return env.grammar


def _advised(policy: str, env: ServedEnv, row: Row) -> str:
    return env.advice(policy)
