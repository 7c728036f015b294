"""Finding out what a server is, and playing on it."""

import http.server
import itertools
import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi import FastAPI
from fastapi.responses import JSONResponse, RedirectResponse
from fastmcp import FastMCP
from openenv.core.env_server import Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from openenv.core.generic_client import GenericEnvClient

import kit
from kit.core.episodes import Turn
from kit.data import STAGE
from kit.envs import tool_call
from kit.envs.games import Game
from kit.envs.rollouts import play_fixed
from tests.envs.remote.servers import (
    TURNS,
    Tally,
    adding,
    assert_true_to_the_game,
    global_app,
    openenv_app,
    session_app,
    without_sockets,
)
from tests.scripted import play_scripts
from tests.tiny import letter_task

REPLIES = [adding(amount) for amount in (1, 2, 3)]


def play(task, replies, seed=0):
    left = iter(replies)
    return play_fixed(task, {"seed": seed}, lambda env, row: next(left))


def play_together(task, count):
    """All of them open at once, and stepped side by side."""
    rng = random.Random(0)
    with ThreadPoolExecutor(count) as pool:
        games = list(pool.map(lambda seed: Game(task.env(), {"seed": seed}, task.max_turns), range(count)))
        while live := [game for game in games if game.observation is not None]:
            list(pool.map(Game.play, live, [Turn(game.observation, rng.choice(REPLIES)) for game in live]))
        list(pool.map(Game.close, games))
    return [game.episode.record() for game in games]


def test_the_task_is_made_from_what_the_server_says(serve, capsys):
    task = kit.connect(serve(openenv_app, capacity=3).url)
    assert (task.name, task.grammar, len(task.test)) == ("TallyEnvironment", REPLIES, 200)
    assert not {row["seed"] for row in task.train} & {row["seed"] for row in task.dev + task.test}
    said = capsys.readouterr().err
    assert "room for 3" in said and "Warning" not in said
    won, lost = (play(task, [adding(2)] * TURNS, seed) for seed in (3, 4))
    assert_true_to_the_game(won.record())
    assert (won.success, lost.success) == (True, False)
    assert '"enum": [1, 2, 3]' in won.turns[0].observation[0]["content"]


@pytest.mark.parametrize(
    ("app", "options"),
    [(openenv_app, {"capacity": 32}), (openenv_app, {"capacity": 5}), (openenv_app, {}), (global_app, {})],
    ids=["room for all", "room for five", "room for one", "one global episode"],
)
def test_32_concurrent_episodes_never_mix(serve, app, options):
    task = kit.connect(serve(app, **options).url)
    assert task.open_at_once() >= 32
    for record in play_together(task, 32):
        assert_true_to_the_game(record)


def test_environments_step_side_by_side(serve):
    meeting, together = threading.Barrier(8, timeout=10), []

    def meet(game, amount):
        if together:
            meeting.wait()

    task = kit.connect(serve(openenv_app, 8, before_step=meet).url)
    together.append(True)
    assert not any(record["lost"] for record in play_together(task, 8))


@pytest.mark.parametrize(("app", "options"), [(openenv_app, {"capacity": 4}), (global_app, {})])
def test_with_a_third_of_calls_failing_no_step_is_applied_twice(serve, flaky, app, options):
    proxy = flaky(serve(app, **options))
    for record in play_together(kit.connect(proxy.url), 12):
        assert_true_to_the_game(record)
    assert proxy.failures > 0.25 * proxy.calls


@pytest.mark.parametrize("app", [openenv_app, global_app])
def test_an_episode_outlives_a_restart(serve, app):
    server = serve(app)

    def restarting(env, row):
        if len(env.actions) == 1:
            server.restart()
        return adding(2)

    assert_true_to_the_game(play_fixed(kit.connect(server.url), {"seed": 7}, restarting).record())


@pytest.mark.parametrize(("app", "options"), [(openenv_app, {"capacity": 2}), (global_app, {"state": True})])
def test_a_server_that_ignores_seeds_is_not_replayed_and_a_restart_loses_the_episode(serve, app, options, capsys):
    server = serve(app, seeds=False, **options)
    task = kit.connect(server.url)
    assert "ignores seeds" in capsys.readouterr().err
    assert task.open_at_once() == options.get("capacity", 1)
    assert not play(task, REPLIES).lost
    assert "did not repeat" in play_fixed(task, {"seed": 0}, lambda env, row: server.restart() or adding(1)).lost


def test_a_replay_that_differs_is_left_out_and_ends_the_taking_of_turns(serve, capsys):
    clock = itertools.count()
    task = kit.connect(serve(openenv_app, before_step=lambda game, n: f"{next(clock)} s" if n == 3 else None).url)
    assert task.open_at_once() > 1
    records = play_together(task, 8)
    assert any(record["lost"] for record in records)
    assert task.open_at_once() == 1
    assert capsys.readouterr().err.count("answered a replayed episode differently") == 1


def test_after_a_time_out_no_answer_is_one_behind(serve):
    slow = []
    server = serve(openenv_app, before_step=lambda game, n: time.sleep(slow.pop()) if slow and game.total else None)
    task = kit.connect(server.url, timeout=0.5)
    slow.append(0.8)
    assert_true_to_the_game(play(task, REPLIES).record())
    assert not slow


@pytest.mark.parametrize("seeds", [True, False])
def test_an_illegal_move_that_makes_the_server_raise_is_the_models_failure(serve, seeds):
    server = serve(openenv_app, seeds=seeds, before_step=lambda game, amount: 1 / (amount - 3) and None)
    task = kit.connect(server.url)
    episode = play(task, REPLIES)
    assert (episode.lost, episode.turns[-1].reward, episode.success, bool(episode.failure)) == (None, -1, False, True)
    assert not play(task, [adding(1)] * TURNS).failure


def test_a_server_that_raises_at_every_step_has_an_outage(serve):
    broken = []
    task = kit.connect(serve(openenv_app, before_step=lambda game, amount: 1 / 0 if broken else None).url)
    broken.append(True)
    assert "division by zero" in play(task, REPLIES).lost
    broken.clear()
    assert_true_to_the_game(play(task, [adding(1)] * TURNS).record())


def test_a_lasting_outage_is_waited_out_once_for_all_episodes(serve):
    server = serve(openenv_app)
    task = kit.connect(server.url, patience=0.5)
    server.stop()
    began = time.monotonic()
    assert all("connection" in play(task, REPLIES).lost for _ in range(40))
    assert time.monotonic() - began < 10
    server.start()
    time.sleep(1)
    assert not play(task, REPLIES).lost


def test_it_waits_for_a_server_to_come_up_and_not_for_ever(serve, capsys):
    server = serve(openenv_app)
    server.stop()
    with pytest.raises(kit.KitError, match="Start the server"):
        kit.connect(server.url, patience=0.1)
    (late := threading.Timer(0.3, server.start)).start()
    assert kit.connect(server.url).grammar == REPLIES
    late.join()
    assert "Waiting up to 60 s" in capsys.readouterr().err


def test_a_server_whose_only_session_is_taken_says_so(serve):
    server = serve(openenv_app)
    env = kit.connect(server.url).env()
    env.reset({"seed": 0})
    with pytest.raises(kit.KitError, match="is full"):
        kit.connect(server.url, patience=0.1)
    env.close()


@pytest.mark.parametrize("reply", ["", "[1]", '{"add": 1', '{"add": 4}', '{"add": 1, "more": 1}'])
def test_an_invalid_action_costs_and_leaves_the_episode_as_it_was(serve, reply):
    episode = play(kit.connect(serve(global_app).url), [reply, f"<think>{{}}</think>So: {adding(1)}", *REPLIES[1:]])
    assert [turn.reward for turn in episode.turns] == [-1, 0.01, 0.03, 1.06]
    assert "no valid action" in episode.turns[1].observation


def test_what_the_server_refuses_is_the_models_fault(serve):
    grammar = {"type": "object", "properties": {"add": {"type": "integer"}}, "required": ["add"]}
    for app in (openenv_app, global_app):
        episode = play(kit.connect(serve(app).url, grammar=grammar, invalid_reward=-2), [adding(9), *REPLIES])
        assert (episode.turns[0].reward, episode.success) == (-2, True)
        assert "add: Input should be 1, 2 or 3" in episode.turns[1].observation


def test_the_outcome_and_the_reward_can_be_read_other_ways(serve):
    url = serve(global_app).url
    episode = play(kit.connect(url, reward="last", success=0.05), REPLIES, seed=1)
    assert (episode.reward, episode.success) == (pytest.approx(0.06), True)
    assert [play(kit.connect(url, success=name), REPLIES).success for name in ("total", "left")] == [True, False]
    with pytest.raises(kit.KitError, match=r"names no field.*owner"):
        play(kit.connect(url, success="won"), REPLIES)


def test_rows_go_through_the_resets(serve):
    task = kit.connect(serve(global_app).url, reset=[{"level": 1}, {"level": 2}], rows=4, test=0, dev=0)
    assert task.train == [{"seed": seed, "level": 1 + seed % 2} for seed in range(4)]
    staged = kit.connect(serve(session_app).url, reset=[{}, {}], curriculum=True, rows=4, test=0, dev=0)
    assert ([row[STAGE] for row in staged.train], staged.shuffle) == ([0, 0, 1, 1], False)
    # This server refuses any field in a reset.
    assert not play_fixed(staged, staged.train[3], lambda env, row: adding(1)).lost


def test_a_home_made_server_with_ids_bare_actions_and_no_seeds(serve, capsys):
    episode = play(kit.connect(serve(session_app).url), [adding(n) for n in (1, 3, 1, 1)])
    assert [turn.reward for turn in episode.turns] == [0.01, -1, 0.02, 1.03]
    assert "three is too many" in episode.turns[2].observation
    assert "every seed starts" in capsys.readouterr().err


def test_a_server_from_the_standard_library_needs_a_grammar(stack):
    games = [Tally()]

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if self.path == "/reset":
                games[0] = Tally(body["seed"])
            answer = games[0].shown() if self.path == "/reset" else games[0].add(body["action"]["add"])
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    server = stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler))
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    stack.callback(server.shutdown)
    url = f"127.0.0.1:{server.server_port}"
    with pytest.raises(kit.KitError, match="publishes no schema"):
        kit.connect(url)
    assert_true_to_the_game(play(kit.connect(url, grammar=REPLIES), REPLIES, seed=5).record())


@pytest.mark.parametrize("seeds", [True, False])
def test_routes_that_forget_the_episode_are_refused(serve, seeds):
    stock = serve(lambda: without_sockets(openenv_app(seeds=seeds))).url
    home_made = serve(global_app, seeds=seeds, forgets=True).url
    for url, options in [(stock, {}), (stock, {"max_turns": 1}), (home_made, {})]:
        with pytest.raises(kit.KitError, match="forget the episode"):
            kit.connect(url, **options)
    assert play(kit.connect(home_made, max_turns=1), REPLIES).reward == 0.01
    assert kit.connect(home_made, stateful=True).max_turns > 1


def test_a_server_is_usable_though_its_descriptions_crash(serve):
    app = global_app()
    for route in ("/metadata", "/state"):
        app.get(route)(lambda: 1 / 0)
    assert_true_to_the_game(play(kit.connect(serve(lambda: app).url, patience=1), REPLIES).record())


@pytest.mark.parametrize("status", [500, 503])
def test_an_error_after_the_step_was_taken_does_not_take_it_twice(serve, status):
    app, rng = global_app(), random.Random(0)

    @app.middleware("http")
    async def fail_afterwards(request, handle):
        response = await handle(request)
        return JSONResponse({}, status) if rng.random() < 1 / 3 else response

    task = kit.connect(serve(lambda: app).url)
    for seed in range(3):
        assert_true_to_the_game(play(task, REPLIES, seed).record())


def test_a_global_episode_is_recognised_even_without_seeds_or_state(serve):
    assert kit.connect(serve(global_app, seeds=False).url).open_at_once() == 1


def test_a_tool_server_gives_its_tools_as_the_grammar(serve):
    class Notes(MCPEnvironment):
        state = State()

        def __init__(self):
            tools, notes = FastMCP("notes"), []

            @tools.tool
            def note(text: str) -> int:
                """Keep a note."""
                notes.append(text)
                return len(notes)

            @tools.tool
            def recall(index: int) -> str:
                """Read one back."""
                return notes[index]

            super().__init__(tools)

        def reset(self):
            return Observation(metadata={"message": "Take notes."})

        def _step_impl(self, action, **_):
            raise NotImplementedError

    task = kit.connect(serve(create_fastapi_app, Notes, CallToolAction, CallToolObservation).url, max_turns=5)
    assert [call["properties"]["tool_name"]["const"] for call in task.grammar["anyOf"]] == ["note", "recall"]
    calls = [("note", {"text": "hi"}), ("recall", {"index": 0}), ("recall", {"index": 5}), ("erase", {}), ("x", {})]
    episode = play(task, [json.dumps({"tool_name": name, "arguments": given}) for name, given in calls])
    first, _, recalled, failed, refused = (turn.observation for turn in episode.turns)
    assert "- recall: Read one back." in first[0]["content"] and "Take notes." in first[1]["content"]
    assert json.loads(recalled) == {"tool_name": "recall", "result": "hi"}
    assert "out of range" in failed and "no valid action" in refused


def test_a_trl_environment_around_openenvs_client_frees_its_sessions(serve):
    url = serve(openenv_app, capacity=2).url

    class Adding:
        def __init__(self):
            self.client, self.reward = GenericEnvClient(base_url=url), 0.0

        def reset(self, **row):
            self.client.reset()

        def add(self, amount: int) -> str:
            """Add to the total.

            Args:
                amount: 1, 2 or 3.
            """
            result = self.client.step({"add": amount})
            self.reward = result.reward
            return str(result.observation)

    task = kit.Task([{"prompt": "Add."}], lambda env: env.reward, environment_factory=Adding)
    scripts = [[tool_call("add", amount=amount), "Done."] for amount in (1, 2, 3)]
    for _ in range(2):
        assert [episode.reward for episode in play_scripts(task, scripts[:2])] == [0.01, 0.02]
    assert [bool(episode.lost) for episode in play_scripts(task, scripts)] == [False, False, True]


def test_credentials_are_sent_on_both_wires_and_follow_no_redirect(serve):
    heard = []

    def guarded(app):
        async def guard(scope, receive, send):
            if scope["type"] == "lifespan" or (
                scope["query_string"] == b"key=12345"
                and (b"authorization", b"Basic YW5uOnNlY3JldA==") in scope["headers"]
            ):
                return await app(scope, receive, send)
            await JSONResponse({}, 401)(scope, receive, send)

        return guard

    async def elsewhere(scope, receive, send):
        heard.extend([scope] * (scope["type"] != "lifespan"))

    async def redirecting(scope, receive, send):
        if scope["type"] != "lifespan":
            to = other.url.replace("http", "ws") if scope["type"] == "websocket" else other.url
            await RedirectResponse(to)(scope, receive, send)

    server, other = serve(guarded, openenv_app()), serve(lambda: elsewhere)
    assert not play(kit.connect(f"http://ann:secret@127.0.0.1:{server.port}?key=12345"), REPLIES).lost
    with pytest.raises(kit.KitError, match="refuses access"):
        kit.connect(server.url)
    with pytest.raises(kit.KitError, match="HTTP 307"):
        kit.connect(f"http://ann:secret@127.0.0.1:{serve(lambda: redirecting).port}")
    assert not heard


def test_the_wrong_server_is_refused(serve):
    with pytest.raises(kit.KitError, match=r"HTTP 404.*Check the address"):
        kit.connect(serve(FastAPI).url)
    url = serve(openenv_app).url
    with pytest.raises(kit.KitError, match="knows no other server"):
        kit.connect(url, letter_task())
    with pytest.raises(kit.KitError, match="does not take the actions of ad-review"):
        kit.connect(url, kit.tasks.ad_review("easy"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time_out": 3}, 'Did you mean "timeout"'),
        ({"timeout": 0}, "above zero"),
        ({"replay": "no"}, "True or False"),
        ({"reset": []}, "list of dicts"),
        ({"reset": "task1"}, "list of dicts"),
        ({"reward": "mean"}, '"sum" or "last"'),
        ({"grammar": "[0-9]"}, "JSON schema"),
        ({"max_turns": "many"}, "whole number"),
        ({"task": "ad-review"}, "is a str"),
    ],
)
def test_bad_options_are_refused(serve, options, message):
    with pytest.raises(kit.KitError, match=message):
        kit.connect(serve(global_app).url, **options)
