"""A stand-in for the Hugging Face Hub on loopback, which the real client talks to.

Import `fake_hub_fixture` to get the `fake_hub` fixture. It points this process, and any that it starts, at a
new stand-in. Without pytest: `with FakeHub() as hub: subprocess.run(..., env=os.environ | hub.env)`.
"""

import base64
import functools
import hashlib
import json
import math
import re
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest

USER = "you"
WRITE_TOKEN = "hf_standInTokenThatMayWrite"
READ_TOKEN = "hf_standInTokenThatMayOnlyRead"
WINDOW_SECONDS = 300

REPO = r"(?P<name>[^/]+/[^/]+)"
# Name, methods, path, and the access needed.
ROUTES = [
    ("whoami", "GET", r"/api/whoami-v2", "read"),
    ("create", "POST", r"/api/repos/create", "write"),
    ("validate", "POST", r"/api/validate-yaml", "read"),
    ("info", "GET", rf"/api/models/{REPO}(/revision/[^/]+)?", "read"),
    ("tree", "GET", rf"/api/models/{REPO}/tree/[^/]+", "read"),
    ("preupload", "POST", rf"/api/models/{REPO}/preupload/main", "write"),
    ("batch", "POST", rf"/{REPO}\.git/info/lfs/objects/batch", "write"),
    ("upload", "PUT", r"/lfs/(?P<oid>\w+)", "none"),
    ("commit", "POST", rf"/api/models/{REPO}/commit/main", "write"),
    ("squash", "POST", rf"/api/models/{REPO}/super-squash/main", "write"),
    ("download", "GET HEAD", rf"/{REPO}/resolve/[^/]+/(?P<path>.+)", "read"),
]


@dataclass
class Repo:
    private: bool = True
    files: dict[str, bytes] = field(default_factory=lambda: {".gitattributes": b"*.safetensors filter=lfs\n"})
    commits: int = 1

    @property
    def sha(self):
        return hashlib.sha1(repr([(path, oid(path, data)) for path, data in self.files.items()]).encode()).hexdigest()


class Refusal(Exception):
    def __init__(self, status, message, code=None):
        self.reply = status, {"error": message}, {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {})


def is_lfs(path):
    return path.endswith((".safetensors", ".pt", ".bin", ".png", ".gguf"))


# Else every request would hash a real model's gigabytes again.
@functools.lru_cache(64)
def oid(path, data):
    return (hashlib.sha256(data) if is_lfs(path) else hashlib.sha1(b"blob %d\0" % len(data) + data)).hexdigest()


class FakeHub:
    """`repos` maps ids to Repo; `requests` lists the routes called; `received` and `served` list files' paths.

    `quota` is in bytes of large files, and nothing is ever freed, as the Hub may take a day and a half to.
    `rate_limit` is in requests to a window, by a clock that only the client's `waits` advance.
    """

    def __init__(self):
        self.quota, self.rate_limit, self.waits, self.windows = math.inf, math.inf, [], Counter()
        self.repos, self.blobs, self.faults = {}, {}, {}
        self.requests, self.received, self.served = [], [], []
        self.lock = threading.Lock()
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.server.hub = self
        self.url = f"http://127.0.0.1:{self.server.server_port}"
        # Xet is a separate service; without it the client uploads through LFS.
        self.env = {"HF_ENDPOINT": self.url, "HF_TOKEN": WRITE_TOKEN, "HF_HUB_DISABLE_XET": "1", "HF_HUB_OFFLINE": "0"}

    def __enter__(self):
        threading.Thread(target=self.server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.server.shutdown()
        self.server.server_close()

    @property
    def stored(self):
        return sum(map(len, self.blobs.values()))

    def fail(self, route, fault, times=10**6):
        """Answer the next calls of a route with a status, or "drop" them, "drop after" serving them, or "stall"."""
        assert route in [name for name, *_ in ROUTES]
        self.faults[route] = (fault, times)

    def answer(self, method, path, token, body):
        """The status, content and headers of the reply, or None to drop the connection."""
        for route, methods, pattern, access in ROUTES:
            if method in methods.split() and (match := re.fullmatch(pattern, path)):
                with self.lock:
                    self.requests.append(route)
                    window, passed = divmod(int(sum(self.waits)), WINDOW_SECONDS)
                    self.windows[window] += 1
                    if self.windows[window] > self.rate_limit:
                        return 429, {"error": "Rate limited"}, {"RateLimit": f'"api";r=0;t={WINDOW_SECONDS - passed}'}
                    fault, times = self.faults.pop(route, (None, 0))
                    if times > 1:
                        self.faults[route] = (fault, times - 1)
                    if fault in (None, "drop after"):
                        self.authorise(access, token, match.groupdict().get("name"))
                        reply = getattr(self, route)(body, **match.groupdict())
                        return None if fault else reply if isinstance(reply, tuple) else (200, reply, {})
                if fault == "stall":
                    time.sleep(2)
                if isinstance(fault, str):
                    return None
                if fault >= 500:
                    return fault, b"<html>Unavailable</html>", {"Content-Type": "text/html"}
                # It repeats the token, to catch code that passes a server's words on unread.
                return fault, {"error": f"Fault for {token}"}, {"Retry-After": "7"} if fault == 429 else {}
        raise Refusal(404, f"The stand-in has no {method} {path}")

    def authorise(self, access, token, name):
        if access != "none" and token not in (WRITE_TOKEN, READ_TOKEN):
            raise Refusal(401, "Invalid credentials in Authorization header")
        if name and name not in self.repos:
            raise Refusal(404, "Repository not found", "RepoNotFound")
        if access == "write" and (token != WRITE_TOKEN or (name and not name.startswith(f"{USER}/"))):
            raise Refusal(403, "You don't have the rights to write here")

    def whoami(self, body):
        return {"type": "user", "name": USER, "orgs": []}

    def create(self, body):
        request = json.loads(body)
        name = f"{request['organization'] or USER}/{request['name']}"
        if not name.startswith(f"{USER}/"):
            raise Refusal(403, "You don't have the rights to create a model under this namespace")
        status = 409 if name in self.repos else 200
        self.repos.setdefault(
            name, Repo(private=request.get("visibility") == "private" or request.get("private", False))
        )
        return status, {"url": f"{self.url}/{name}"}, {}

    def validate(self, body):
        return {}

    def info(self, body, name):
        repo = self.repos[name]
        siblings = [{"rfilename": path} for path in repo.files]
        return {"id": name, "private": repo.private, "sha": repo.sha, "siblings": siblings}

    def tree(self, body, name):
        files = self.repos[name].files
        return [
            {"type": "file", "path": path, "size": len(data), "oid": oid(path, data)} for path, data in files.items()
        ]

    def preupload(self, body, name):
        files = self.repos[name].files
        return {
            "files": [
                {
                    "path": path,
                    "uploadMode": "lfs" if is_lfs(path) else "regular",
                    "shouldIgnore": False,
                    "oid": oid(path, files[path]) if path in files else None,
                }
                for path in (file["path"] for file in json.loads(body)["files"])
            ]
        }

    def batch(self, body, name):
        objects = json.loads(body)["objects"]
        if self.stored + sum(item["size"] for item in objects if item["oid"] not in self.blobs) > self.quota:
            raise Refusal(403, "Private repository storage limit reached, please upgrade your plan")
        for item in objects:
            if item["oid"] not in self.blobs:
                item["actions"] = {"upload": {"href": f"{self.url}/lfs/{item['oid']}"}}
        return {"transfer": "basic", "objects": objects}

    def upload(self, body, oid):
        if hashlib.sha256(body).hexdigest() != oid:
            raise Refusal(400, "The content does not match its hash")
        self.blobs[oid] = body
        return {}

    def commit(self, body, name):
        repo = self.repos[name]
        files = dict(repo.files)
        for line in body.splitlines()[1:]:
            key, value = map(json.loads(line).get, ("key", "value"))
            if key == "deletedFile":
                if files.pop(value["path"], None) is None:
                    raise Refusal(404, "A file with this name doesn't exist", "EntryNotFound")
            else:
                files[value["path"]] = (
                    self.blobs[value["oid"]] if key == "lfsFile" else base64.b64decode(value["content"])
                )
                self.received.append(value["path"])
        repo.files, repo.commits = files, repo.commits + 1
        return {"commitUrl": f"{self.url}/{name}/commit/{repo.sha}", "commitOid": repo.sha}

    def squash(self, body, name):
        self.repos[name].commits = 1
        return {}

    def download(self, body, name, path):
        repo = self.repos[name]
        if path not in repo.files:
            raise Refusal(404, "Entry not found", "EntryNotFound")
        self.served.append(path)
        return 200, repo.files[path], {"ETag": f'"{oid(path, repo.files[path])}"', "X-Repo-Commit": repo.sha}


class Handler(BaseHTTPRequestHandler):
    def serve(self):
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        if len(body) < length:  # The client was killed.
            return
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        try:
            reply = self.server.hub.answer(self.command, unquote(urlsplit(self.path).path), token, body)
        except Refusal as refusal:
            reply = refusal.reply
        if reply is None:
            return
        status, content, headers = reply
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for key, value in (headers | {"Content-Length": str(len(data))}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    do_GET = do_HEAD = do_POST = do_PUT = serve

    def log_message(self, *_):
        pass


@pytest.fixture(name="fake_hub")
def fake_hub_fixture(monkeypatch, tmp_path):
    """A running stand-in. This process's waits between retries are skipped, and listed in `waits`."""
    from huggingface_hub import constants

    with FakeHub() as hub:
        for name, value in hub.env.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-login"))
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
        clock = SimpleNamespace(**vars(time) | {"sleep": hub.waits.append})
        for module in ("tenacity.nap", "huggingface_hub.utils._http", "huggingface_hub.file_download"):
            monkeypatch.setattr(f"{module}.time", clock)
        yield hub
