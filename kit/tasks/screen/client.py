"""Windows Agent Arena machines. Whatever keeps one from answering raises EnvUnavailable, so it is never scored."""

import io
import re
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

import httpx
from PIL import Image

from kit.core import EnvUnavailable, KitError
from kit.envs import Address, Http, Outage
from kit.tasks.common import data_file
from kit.tasks.screen.calls import COMMAND_SECONDS, KEY_SECONDS, Call, setup_calls, write_script

# How long a machine is waited for before an episode, and how long one that failed is passed over for the others.
PATIENCE_SECONDS, REST_SECONDS = 30.0, 120.0
REQUEST_SECONDS, SCREENSHOT_TRIES = 30.0, 3
ROUTED_STEPS = data_file("screen/protocol.yaml")["routed_steps"]
# The evaluation server says these with HTTP 200 and a score of 0.
_NO_VERDICT = re.compile(r"^error|^failed to|^no evaluator|^no metrics|could not determine expected", re.I)
_NO_READING = "could not retrieve actual value"
# What Python and cmd say of a check that could never hold. A missing file, though, may be the model's doing.
_BROKEN_CHECK = re.compile(r"^(ModuleNotFound|Import|Name)Error: .*|^.* is not recognized as an internal .*", re.M)


class Arena:
    """One machine and, perhaps, its evaluation server."""

    def __init__(self, url: str, evaluate_url: str | None, evaluate_timeout: float) -> None:
        self._machine = Http(Address.of(url), REQUEST_SECONDS, PATIENCE_SECONDS)
        self._evaluator = Http(Address.of(evaluate_url), REQUEST_SECONDS, PATIENCE_SECONDS) if evaluate_url else None
        self.url, self._evaluate_timeout = self._machine.address.url, evaluate_timeout
        self.rests_until = 0.0

    def connect(self) -> None:
        for server in filter(None, (self._machine, self._evaluator)):
            server.wait_until_up("/probe")
            if not server.request("GET", "/probe").is_success:
                raise KitError(f"{server.address.url} has no /probe, so it is no desktop server. Check its address.")

    def set_up(self, row: Mapping[str, Any]) -> None:
        # Only here is a silent machine waited for. Later it may come back restarted, without the episode's work.
        self._machine.backoff.retry(lambda: self._send("GET", "/probe"))
        self.rests_until = 0.0
        if "evaluator" in row:
            self._set_up_there(row["setup"])
            return
        for step in row["setup"]:
            if (calls := setup_calls(step)) is not None:
                self.run(calls, COMMAND_SECONDS)
            elif step["type"] in ROUTED_STEPS:
                self._send("POST", f"/setup/{step['type']}", json=step["parameters"])
            else:
                self._set_up_there([step])

    def screenshot(self) -> bytes:
        for _ in range(SCREENSHOT_TRIES):
            # The server reuses one file, and at times sends half of it.
            png = self._send("GET", "/screenshot").content
            try:
                Image.open(io.BytesIO(png)).load()
                return png
            except (OSError, SyntaxError):
                continue
        raise self._outage(f"{self.url}/screenshot gave no picture")

    def run(self, calls: Sequence[Call], seconds: float = 0.0) -> None:
        """Sent once: a click whose answer was lost may have been made."""
        seconds += sum(each.args[0] for each in calls if each.function == "time.sleep")
        seconds += sum(2 * KEY_SECONDS * len(each.args[0]) for each in calls if each.function == "pyautogui.write")
        self._post("/execute_windows", {"command": write_script(calls)}, REQUEST_SECONDS + seconds)

    def output(self, command: str | list[str]) -> str:
        """What a command prints. A string goes through the shell."""
        answer = self._post("/execute", {"command": command, "shell": isinstance(command, str)}, self._evaluate_timeout)
        if not isinstance(answer.get("output"), str):
            raise self._outage(f"{self.url}/execute answered without the command's output")
        if not answer["output"].strip() and (fault := _BROKEN_CHECK.search(str(answer.get("error")))):
            raise KitError(f"The check {command!r:.120} cannot run on {self.url}: {fault[0]:.200}. Mend its task file.")
        return answer["output"]

    def evaluate(self, evaluator: Mapping[str, Any]) -> float:
        answer = self._post("/evaluate", {"evaluator": evaluator}, self._evaluate_timeout, self._evaluator)
        score, reason = answer.get("score"), str(answer.get("reason", ""))
        getters = evaluator.get("result", {})
        # A file that cannot be read may be one that the model failed to make.
        reads_file = any(g.get("type") == "vm_file" for g in (getters if isinstance(getters, list) else [getters]))
        unread = _NO_VERDICT.search(reason) or (_NO_READING in reason and not reads_file)
        if not isinstance(score, int | float) or not 0 <= score <= 1 or (unread and not score):
            raise EnvUnavailable(f"the evaluation server of {self.url} gave no verdict: {reason:.200}")
        if score < 1:
            # Some versions give no reason, so a failure counts only if the machine is still there.
            self._send("GET", "/probe")
        return float(score)

    def _set_up_there(self, steps: Sequence[Mapping[str, Any]]) -> None:
        answer = self._post("/setup", {"config": steps}, 5 * COMMAND_SECONDS, self._evaluator)
        if skipped := [result["type"] for result in answer.get("results", []) if result.get("status") == "skipped"]:
            raise KitError(f'The evaluation server knows no set-up step "{skipped[0]}". Write it as an execute step.')

    def _post(self, path: str, body: dict[str, Any], timeout: float, server: Http | None = None) -> dict[str, Any]:
        server = server or self._machine
        response = self._send("POST", path, server, json=body, timeout=timeout)
        try:
            answer = response.json()
        except ValueError:
            answer = None
        if not isinstance(answer, dict) or answer.get("status") == "error":
            raise self._outage(f"{server.address.url}{path} answered {server.address.quote(response.text)}")
        return answer

    def _send(self, method: str, path: str, server: Http | None = None, **options: Any) -> httpx.Response:
        server = server or self._machine
        try:
            response = server.send(method, path, **options)
        except Outage as outage:
            raise self._outage(str(outage)) from None
        if not response.is_success:
            said = server.address.quote(response.text)
            raise self._outage(f"{server.address.url}{path} answered HTTP {response.status_code}: {said}")
        return response

    def _outage(self, reason: str) -> Outage:
        self.rests_until = time.monotonic() + REST_SECONDS
        return Outage(reason)


class Pool:
    """Lends each machine to one episode at a time."""

    def __init__(self, machines: list[Arena]) -> None:
        urls = [machine.url for machine in machines]
        if twice := [url for url in urls if urls.count(url) > 1]:
            raise KitError(f"env_url names {twice[0]} twice, and a machine holds one episode. Name it once.")
        self.machines = machines
        self._free, self._unmet = list(machines), list(machines)
        self._lock = threading.Lock()

    def connect(self) -> None:
        """Refuse an address that has never answered. A later silence is only an outage."""
        with self._lock:
            while self._unmet:
                self._unmet[0].connect()
                del self._unmet[0]

    def capacity(self) -> int:
        """Machines that are down are not counted: failing at once, they would be handed most of the episodes."""
        return max(1, sum(machine.rests_until <= time.monotonic() for machine in self.machines))

    def take(self) -> Arena:
        with self._lock:
            if not self._free:
                raise KitError("Every machine is in an episode. Call close() on one of their environments first.")
            machine = min(self._free, key=lambda machine: machine.rests_until)
            self._free.remove(machine)
            return machine

    def give_back(self, machine: Arena) -> None:
        with self._lock:
            self._free.append(machine)
