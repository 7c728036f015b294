"""Servers for the tests, on loopback: one small game behind every kind of wire, and a proxy that fails."""

import asyncio
import json
import random
import socket
import threading
import time
import uuid
from contextlib import suppress
from typing import Literal

import uvicorn
from fastapi import FastAPI, HTTPException
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from pydantic import BaseModel, ConfigDict

from kit.app.commands.serve import listen

TURNS = 3


class Tally:
    """Add to a total three times. Each step pays for the total so far, so one that is applied twice shows."""

    def __init__(self, seed=0):
        self.owner, self.total, self.left = seed, 0, TURNS

    def shown(self):
        return {"owner": self.owner, "total": self.total, "left": self.left}

    def add(self, amount):
        self.total, self.left = self.total + amount, self.left - 1
        won = not self.left and self.total % 3 == self.owner % 3
        return {"observation": self.shown(), "reward": self.total / 100 + won, "done": not self.left}


def adding(amount):
    return json.dumps({"add": amount})


def assert_true_to_the_game(record):
    """A stored episode is what its row and its replies give when played here."""
    game = Tally(record["row"]["seed"])
    assert (record["lost"], len(record["turns"])) == (None, TURNS)
    for number, turn in enumerate(record["turns"]):
        assert json.loads(turn["observation"] if number else turn["observation"][1]["content"]) == game.shown()
        assert turn["reward"] == game.add(json.loads(turn["reply"])["add"])["reward"]


class Add(Action):
    add: Literal[1, 2, 3]


class Shown(Observation):
    owner: int = 0
    total: int = 0
    left: int = 0
    note: str | None = None


def openenv_app(capacity=1, seeds=True, before_step=None):
    """`before_step(game, amount)` may sleep or raise, and what it returns is shown as a note."""

    class TallyEnvironment(Environment):
        SUPPORTS_CONCURRENT_SESSIONS = True

        def __init__(self):
            super().__init__()
            self.game = Tally(0 if seeds else random.randrange(10**9))

        def reset(self, seed=0):
            self.game = Tally(seed if seeds else random.randrange(10**9))
            return Shown(**self.game.shown(), metadata={"episode": uuid.uuid4().hex})

        def step(self, action):
            note = before_step and before_step(self.game, action.add)
            answer = self.game.add(action.add)
            return Shown(**answer.pop("observation"), **answer, note=note)

        @property
        def state(self):
            return State(step_count=TURNS - self.game.left)

    return create_fastapi_app(TallyEnvironment, Add, Shown, max_concurrent_envs=capacity)


def without_sockets(app):
    """As behind a proxy that passes no upgrade."""

    async def http_only(scope, receive, send):
        await (send({"type": "websocket.close"}) if scope["type"] == "websocket" else app(scope, receive, send))

    return http_only


class Amount(BaseModel):
    add: Literal[1, 2, 3]


class Wrapped(BaseModel):
    action: Amount


class Nothing(BaseModel):
    model_config = ConfigDict(extra="forbid")


def global_app(seeds=True, state=False, forgets=False, **fastapi):
    """A home-made server with one episode for everybody. Started afresh, it plays on without complaint."""
    app, games = FastAPI(**fastapi), [Tally(-1)]

    def new(seed):
        return Tally(seed if seeds else random.randrange(10**9))

    @app.post("/reset")
    async def reset(body: dict):
        games[0] = new(body.get("seed", 0))
        return {"observation": games[0].shown()}

    @app.post("/step")
    async def step(body: Wrapped):
        return (new(0) if forgets else games[0]).add(body.action.add)

    if state:
        app.get("/state")(lambda: games[0].shown())
    return app


def session_app():
    """Episodes by id, a bare action, a bare first observation, and a reset that takes nothing."""
    app, games = FastAPI(), {}

    class Move(Amount):
        session_id: str

    @app.post("/reset")
    async def reset(body: Nothing):
        games[key := uuid.uuid4().hex] = Tally()
        return {"session_id": key, **games[key].shown()}

    @app.post("/step")
    async def step(move: Move):
        if move.add == 3:
            raise HTTPException(400, "three is too many")
        return games[move.session_id].add(move.add)

    return app


class Running:
    """An application in a thread. `restart` builds it anew, on the same port."""

    def __init__(self, build):
        self.build, self.port = build, 0
        self.start()
        self.url = f"http://127.0.0.1:{self.port}"

    def start(self):
        listener = listen("127.0.0.1", self.port)
        self.port = listener.getsockname()[1]
        config = uvicorn.Config(self.build(), log_config=None, log_level="critical", timeout_graceful_shutdown=1)
        self.server = uvicorn.Server(config)
        self.thread = threading.Thread(target=self.server.run, args=([listener],), daemon=True)
        self.thread.start()
        while not self.server.started:
            assert self.thread.is_alive()
            time.sleep(0.005)

    def stop(self):
        self.server.should_exit = True
        self.thread.join()

    def restart(self, after=0.0):
        self.stop()
        time.sleep(after)
        self.start()


class FlakyProxy:
    """Cuts the connection at a share of all calls: half before the server hears, half after it has acted."""

    def __init__(self, port, share):
        self.port, self.share, self.calls, self.failures = port, share, 0, 0
        self.rng = random.Random(0)
        listener = socket.create_server(("127.0.0.1", 0))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self.stopping = threading.Event()
        self.thread = threading.Thread(target=asyncio.run, args=(self._serve(listener),), daemon=True)
        self.thread.start()

    def stop(self):
        self.stopping.set()
        self.thread.join()

    async def _serve(self, listener):
        server = await asyncio.start_server(self._relay, sock=listener)
        await asyncio.to_thread(self.stopping.wait)
        server.close()

    async def _relay(self, from_client, to_client):
        swallow = False

        async def calls():
            nonlocal swallow
            while data := await from_client.read(65536):
                # A request's body may follow its head in a piece of its own.
                if not data.startswith(b"{"):
                    self.calls += 1
                    if (draw := self.rng.random()) < self.share:
                        self.failures += 1
                        if draw < self.share / 2:
                            return
                        swallow = True
                to_server.write(data)

        async def answers():
            while (data := await from_server.read(65536)) and not swallow:
                to_client.write(data)

        async def until_cut(direction):
            with suppress(OSError):
                await direction()
            to_server.close()
            to_client.close()

        with suppress(OSError, asyncio.CancelledError):
            from_server, to_server = await asyncio.open_connection("127.0.0.1", self.port)
            await asyncio.gather(until_cut(calls), until_cut(answers))
        to_client.close()
