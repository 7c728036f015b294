"""`kit.connect`: a server as a task."""

import functools
import json
from contextlib import suppress
from typing import Any

from kit.core.errors import EnvUnavailable, KitError
from kit.envs.remote.address import Address
from kit.envs.remote.base import TRANSPORT, Options, RemoteTask
from kit.envs.task import Task

# A Space that sleeps has to start its container first.
SPACE_WAKES_WITHIN = 300.0


def connect(url: str, task: Task | None = None, **options: Any) -> Task:
    """A task whose episodes are played on a server: one of OpenEnv's, or any with /reset and /step.

    url: the server's address, or a Hub Space as "owner/name".
    task: the task that the server offers. Left out, it is made from what the server says of itself.

    timeout, patience: seconds to wait for one answer (60), and for an outage to pass (60).
    connections: the most sessions to hold at once. Left out, what the server grants, up to 32.
    replay: whether more episodes than that may take turns, by reset and replay. Left out, if the server repeats itself.

    For a server other than `python -m kit serve`:
    reset: what to send with each seed: a dict, or a list of dicts that the rows go through in turn.
    curriculum: True takes the list of resets in order instead, each for an equal part of the run.
    rows: how many seeds there are, the held-out ones included.
    instructions: the system prompt. Left out, the server's description and its schema or tools.
    success: the field of the last answer that tells the true outcome, or the last reward that counts as one.
    reward: "sum", or "last" where each step's reward is the score so far.
    invalid_reward: for a reply that is no valid action (-1).
    stateful: True vouches that /reset and /step keep an episode, where the kit sees no sign of it.
    Also `grammar`, `max_turns`, `max_new_tokens`, `test`, `dev`, `baselines`, `settings` and so on, as for a Task.
    """
    return remote_task(url, task, options, small=False)


def remote_task(url: str, task: Task | None, given: dict[str, Any], small: bool) -> Task:
    if task is not None and not isinstance(task, Task):
        raise KitError(f"The task is a {type(task).__name__}. Build one with kit.Task(...) or kit.tasks, or give none.")
    if isinstance(task, RemoteTask):
        raise KitError(f"{task.name} is on a server already. Drop --env-url and ENV_URL, or the task's kit.connect.")
    address = Address.of(url)
    try:
        remote, has_small = _build(address, task, given, small)
    except EnvUnavailable as outage:
        raise KitError(f"The server cannot be used: {outage}. Mend that, and connect again.") from None
    if has_small:
        remote.small = functools.cache(lambda: remote_task(url, task and task.small and task.small(), given, True))
    # A task or an option that only this process knows cannot be built again from a run folder.
    with suppress(TypeError):
        if task is None or task.source:
            arguments = {"url": address.url, "task": task and task.source, "small": small, **given}
            remote.source = {"task": "remote", "arguments": json.loads(json.dumps(arguments))}
    return remote


def _build(address: Address, task: Task | None, given: dict[str, Any], small: bool) -> tuple[RemoteTask, bool]:
    # The network libraries are imported here, to keep `import kit` quick.
    from kit.envs.remote.foreign import foreign_task
    from kit.envs.remote.http import Http
    from kit.envs.remote.served import ROUTE, served_task
    from kit.envs.remote.survey import get_json

    options = Options.of(given)
    http = Http(address, options.timeout, options.patience)
    http.wait_until_up(seconds=SPACE_WAKES_WITHIN if address.is_space and "patience" not in given else None)
    about = get_json(http, ROUTE)
    if about.keys() >= {"version", "tasks"}:
        if extra := sorted(given.keys() - set(TRANSPORT)):
            raise KitError(f"{address.url} serves a task of the kit's, which decides {extra[0]} itself. Drop it.")
        has_small = bool(task.small) if task else len(about["tasks"]) > 1 and not small
        return served_task(http, about, options, task, small), has_small
    if task is None:
        return foreign_task(http, options, None), False
    if task.remote is None:
        raise KitError(
            f"{address.url} is not `python -m kit serve`, and {task.name} knows no other server. Serve the task; or "
            "to train on what this server offers, connect without a task (on the command line, TASK is `remote`)."
        )
    own = {"name": task.name.split(" (")[0] + " (remote)", "model": task.model, **task.remote}
    return foreign_task(http, Options.of(own | given), task.name), bool(task.small)
