"""The embedded desktop behind Windows Agent Arena's routes. It reads the Python that it is sent, and runs none."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from kit.tasks.screen.calls import read_script
from kit.tasks.screen.embedded import Embedded

LONGEST_REQUEST = 1 << 20


class DesktopServer(ThreadingHTTPServer):
    """One desktop, so one episode at a time."""

    def __init__(self, host: str = "127.0.0.1", port: int = 0) -> None:
        super().__init__((host, port), _Handler)
        self.url = f"http://{host}:{self.server_port}"
        self._desktop, self._lock = Embedded(), threading.Lock()

    def answer(self, route: str, body: Any) -> tuple[int, bytes | dict[str, Any]]:
        try:
            with self._lock:
                found = self._answer(route, body)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            return 500, {"status": "error", "message": f"{error!r:.300}"}
        return (404, {"status": "error", "message": f"no route {route:.80}"}) if found is None else (200, found)

    def _answer(self, route: str, body: Any) -> bytes | dict[str, Any] | None:
        match route:
            case "GET /probe":
                return {"status": "Probe successful"}
            case "GET /screenshot":
                return self._desktop.screenshot()
            case "POST /execute_windows":
                self._desktop.run(read_script(body["command"]))
                return {"status": "success"}
            case "POST /execute":
                output = self._desktop.output(body["command"])
                return {"status": "success", "output": f"{output}\n", "error": "", "returncode": 0}
            case "POST /setup":
                self._desktop.set_up({"setup": body["config"]})
                return {"status": "ok", "results": [{"type": step["type"], "status": "ok"} for step in body["config"]]}
            case "POST /evaluate":
                wanted = body["evaluator"]
                if wanted["func"] != "exact_match":
                    raise ValueError("the embedded desktop has exact_match alone")
                same = self._desktop.output(wanted["result"]["command"]) == wanted["expected"]["value"]
                return {"success": same, "score": float(same), "reason": f"Score: {same:.2f}"}
        return None


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: DesktopServer

    def do_GET(self) -> None:
        self._reply(*self.server.answer(f"GET {self.path.partition('?')[0]}", None))

    def do_POST(self) -> None:
        try:
            length = int(self.headers.get("Content-Length", ""))
            if not 0 <= length <= LONGEST_REQUEST:
                raise ValueError
            body = json.loads(self.rfile.read(length))
        except (ValueError, RecursionError):
            self.close_connection = True
            self._reply(400, {"status": "error", "message": f"send JSON of at most {LONGEST_REQUEST} bytes"})
        else:
            self._reply(*self.server.answer(f"POST {self.path.partition('?')[0]}", body))

    def log_message(self, format: str, *args: Any) -> None:
        """A run makes thousands of requests."""

    def _reply(self, status: int, answer: bytes | dict[str, Any]) -> None:
        content = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "image/png" if isinstance(answer, bytes) else "application/json")
        self.send_header("Content-Length", str(len(content)))
        if self.close_connection:
            self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(content)
