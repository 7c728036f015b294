"""Task files, the Windows Agent Arena client, judges and the served desktop. Every server here is the test's own."""

import json
import re
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from unittest.mock import MagicMock

import httpx
import pytest
import yaml

import kit
from kit.app.sources import find_task
from kit.envs.rollouts import play_fixed
from kit.tasks.screen import client
from kit.tasks.screen.folders import read_folder
from kit.tasks.screen.server import DesktopServer
from tests.tiny import adapter_of

SAYS_YES = {"check": "command", "run": "echo yes", "expect": "yes"}
SAYS_NO = SAYS_YES | {"run": "echo no"}
LOOKS_RIGHT = {"check": "screenshot", "description": "Notepad is open"}
EVALUATOR = {
    "func": "exact_match",
    "result": {"type": "vm_command_line", "command": "read pressed"},
    "expected": {"type": "literal", "value": "Save"},
}


class Served(DesktopServer):
    """The served desktop, which notes its requests, and lets `fault(route, body)` answer in its place."""

    def __init__(self, port=0):
        super().__init__(port=port)
        self.requests, self.connections, self.fault = [], [], lambda route, body: None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def answer(self, route, body):
        self.requests.append((route, body))
        return self.fault(route, body) or super().answer(route, body)

    def process_request(self, request, address):
        self.connections.append(request)
        super().process_request(request, address)

    def stop(self):
        self.shutdown()
        self.server_close()
        for connection in self.connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class Windows(Served):
    """As the real server does, it executes Python and commands. The Python's modules only note their calls."""

    def __init__(self):
        super().__init__()
        self.modules = MagicMock()

    def _answer(self, route, body):
        if route == "POST /execute_windows":
            exec(body["command"], {"__builtins__": {"__import__": self._module}})
            return {"status": "success"}
        if route == "POST /execute":
            command = body["command"] if body["shell"] else [sys.executable, "-S", *body["command"][1:]]
            result = subprocess.run(command, shell=body["shell"], capture_output=True, text=True, check=False)
            return {"status": "success", "output": result.stdout, "error": result.stderr}
        return b"Done." if route.startswith("POST /setup/") else super()._answer(route, body)

    def _module(self, name, *rest):
        return getattr(self.modules, name.partition(".")[0])

    def calls(self):
        return [(name, *args) for name, args, _ in self.modules.mock_calls]


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.setattr(client, "PATIENCE_SECONDS", 0.05)
    monkeypatch.setattr("kit.rewards.client.PATIENCE_SECONDS", 0.05)
    with ExitStack() as stack:

        def start(kind=Served, **options):
            server = kind(**options)
            stack.callback(server.stop)
            return server

        yield start


def folder_of(path, **tasks):
    for name, task in tasks.items():
        (path / f"{name}.yaml").write_text(task if isinstance(task, str) else yaml.safe_dump(task), encoding="utf-8")
    return str(path)


def play(task, *replies):
    left = iter(replies)
    return play_fixed(task, task.train[0], lambda env, row: next(left, "DONE()"))


def expert(env, row):
    return env.expert()


def test_a_task_file_gets_its_defaults(tmp_path):
    (row,) = read_folder(folder_of(tmp_path, notes={"evaluate": [SAYS_YES], "setup": None}))
    assert row == {
        **{"id": "notes", "name": "notes", "domain": "desktop", "combine": "and", "max_steps": 15},
        **{"setup": [], "evaluate": [SAYS_YES | {"match": "exact"}], "milestones": []},
    }


@pytest.mark.parametrize(
    ("task", "fault"),
    [
        ({"milestone": []}, 'no field "milestone"'),
        ({"combine": "xor"}, "combine must be one of and, or"),
        ({"max_steps": "ten"}, '"max_steps" in the task must be a whole number'),
        ({"max_steps": 0}, "max_steps must be 1 or more"),
        ({"evaluate": []}, "nothing says when the task is done"),
        ({"evaluate": [{"check": "registry"}]}, '"check" in check 1 of evaluate must be one of'),
        ({"evaluate": [SAYS_YES, SAYS_YES | {"expected": "x"}]}, 'check 2 of evaluate has no field "expected"'),
        ({"evaluate": [SAYS_YES | {"expect": True}]}, '"expect" in check 1 of evaluate must be text'),
        ({"evaluate": [SAYS_YES | {"match": "like"}]}, '"match" in check 1'),
        ({"evaluate": [SAYS_YES | {"match": "regex", "expect": "("}]}, '"expect" in check 1 of evaluate does not'),
        ({"milestones": [{"name": "a", "check": "file"}]}, 'milestone 1 needs the field "path"'),
        ({"milestones": [{"check": "python", "code": "print(("}]}, '"code" in milestone 1 does not compile'),
        ({"setup": [{"lunch": "notepad"}]}, 'setup step 1 has no field "lunch"'),
        ({"setup": [{"launch": "notepad", "sleep": 1}]}, "setup step 1 must do one thing"),
        ({"setup": [{"sleep": -1}]}, "sleeps for -1"),
        ({"setup": [{"download": {"url": "u"}}]}, 'needs the field "dest"'),
        ({"setup": [{"type": "open", "parameters": {}}]}, 'needs the field "path"'),
        ("- a list", "must be a mapping"),
        ("name: [", "line 1"),
    ],
)
def test_a_wrong_field_is_named_with_its_file(tmp_path, task, fault):
    folder = folder_of(tmp_path, bad=task if isinstance(task, str) else {"evaluate": [SAYS_YES]} | task)
    with pytest.raises(kit.KitError, match=rf"(?s)bad\.yaml: .*{re.escape(fault)}"):
        read_folder(folder)


def test_tasks_are_picked_by_id_or_name_and_a_miss_lists_the_ids(tmp_path, serve):
    tasks = {letter: {"name": f"Do {letter}", "evaluate": [SAYS_YES]} for letter in "abc"}
    given = {"folder": folder_of(tmp_path, **tasks), "env_url": serve().url}
    task = kit.tasks.desktop(**given, task_ids=["a", "Do b"], test_ids="c")
    assert ([row["id"] for row in task.train], [row["id"] for row in task.test]) == (["a", "b"], ["c"])
    for wanted in (["z"], ["a", "z"], []):
        with pytest.raises(kit.KitError, match=r"matches no task\. The ids are a, b, c"):
            kit.tasks.desktop(**given, task_ids=wanted)
    folder_of(tmp_path, d=tasks["a"] | {"id": "a"})
    with pytest.raises(kit.KitError, match=r"a\.yaml and .*d\.yaml both have"):
        kit.tasks.desktop(**given)


def test_a_run_can_build_its_task_again_and_stores_no_credentials(tmp_path, serve, monkeypatch):
    monkeypatch.chdir(folder_of(tmp_path, a={"evaluate": [LOOKS_RIGHT]}))
    url = serve().url
    secret = url.replace("//", "//me:sesame@")
    task = kit.tasks.desktop(folder=".", env_url=secret, evaluate_url=[secret], judge=secret, judge_model="seer")
    assert "sesame" not in json.dumps(task.source)
    monkeypatch.chdir(tmp_path.parent)
    again = find_task(task.source["task"], task.source["arguments"])
    assert (again.train, again.env().machines[0].url) == (task.train, url)
    assert kit.tasks.desktop(folder=tmp_path, env_url=url, judge=lambda png, description: True).source is None


def test_what_cannot_be_set_up_or_judged_is_refused_before_training(tmp_path, serve):
    seen = {"evaluate": [SAYS_YES], "milestones": [LOOKS_RIGHT]}
    folder = folder_of(tmp_path, seen=seen, raw={"evaluate": [SAYS_YES], "setup": [{"type": "verify_apps"}]})
    server = serve()
    for options, remedy in [
        ({"env_url": None}, "there is no default"),
        ({"task_ids": "seen"}, '"seen" has a screenshot check'),
        ({"task_ids": "seen", "judge": server.url}, "needs judge_model"),
        ({"task_ids": "raw"}, '"verify_apps", which needs the evaluation server'),
        ({"env_url": [server.url] * 2}, "twice"),
        ({"evaluate_url": [server.url] * 2}, "one address for each"),
        ({"folder": str(tmp_path / "none")}, "no folder with"),
    ]:
        with pytest.raises(kit.KitError, match=remedy):
            kit.tasks.desktop(**{"folder": folder, "env_url": server.url} | options)
    assert not server.requests


def test_every_set_up_step_and_action_reaches_the_machine_as_written(tmp_path, serve):
    command, text = "powershell -c 'Remove-Item \"C:\\new\"'", "it's\n\\'); print('"
    setup = [
        {"launch": "notepad"},
        {"open": "C:\\a's.txt"},
        {"execute": command},
        "echo bare",
        {"sleep": 2},
        {"download": {"url": "file:///a", "dest": "C:\\in\\a.txt"}},
        {"type": "launch", "parameters": {"command": ["code", "-n"]}},
        {"type": "activate_window", "parameters": {"window_name": "Notepad"}},
        {"type": "verify_apps", "parameters": {"apps": ["vlc"]}},
    ]
    machine, second = serve(Windows), serve()
    second.fault = lambda route, body: (200, {"status": "ok", "results": [{"type": "verify_apps", "status": "ok"}]})
    folder = folder_of(tmp_path, a={"setup": setup, "evaluate": [SAYS_YES]})
    task = kit.tasks.desktop(folder=folder, env_url=machine.url, evaluate_url=second.url)
    assert play(task, json.dumps({"type": "type", "text": text, "x": 0.5, "y": 0.25})).success
    assert play(task, 'KEY(key="Control+s")', "WAIT()").success
    calls = machine.calls()
    assert calls[:11] == [
        ("subprocess.Popen", "notepad"),
        ("os.startfile", "C:\\a's.txt"),
        ("subprocess.run", command),
        ("subprocess.run", "echo bare"),
        ("time.sleep", 2),
        ("os.makedirs", "C:\\in"),
        ("urllib.request.urlretrieve", "file:///a", "C:\\in\\a.txt"),
        ("subprocess.Popen", ["code", "-n"]),
        ("pyautogui.click", 336, 126),
        ("pyautogui.write", text),
        ("time.sleep", 0.5),
    ]
    assert calls[-3:] == [("pyautogui.hotkey", "ctrl", "s"), ("time.sleep", 0.5), ("time.sleep", 2)]
    assert ("POST /setup/activate_window", {"window_name": "Notepad"}) in machine.requests
    assert ("POST /setup", {"config": setup[-1:]}) in second.requests
    second.fault = lambda route, body: (200, {"results": [{"type": "verify_apps", "status": "skipped"}]})
    with pytest.raises(kit.KitError, match='knows no set-up step "verify_apps"'):
        play(task)


def test_every_kind_of_check_tells_true_from_false(tmp_path, serve):
    plain, wide, absent = (str(tmp_path / name) for name in ("it's.txt", "wide.txt", "absent.txt"))
    (tmp_path / "it's.txt").write_text("Hello\r\nWorld", encoding="utf-8")
    (tmp_path / "wide.txt").write_text("Grüße", encoding="utf-16")
    command = {"check": "command", "run": "echo Hello World\n"}
    pairs = [
        (command, {"expect": "Hello World"}, {"expect": "Hello"}),
        (command | {"match": "contains"}, {"expect": "lo W"}, {"expect": "hello"}),
        (command | {"match": "regex"}, {"expect": r"^H\w+ W"}, {"expect": "^W"}),
        (command | {"match": "fuzzy"}, {"expect": "Hallo Wor1d"}, {"expect": "Hullo Wxxld"}),
        ({"check": "file"}, {"path": plain}, {"path": absent}),
        ({"check": "file", "exists": False}, {"path": absent}, {"path": plain}),
        ({"check": "file", "path": plain}, {"contains": "o\nW"}, {"contains": "Bye"}),
        ({"check": "file", "contains": "üß"}, {"path": wide}, {"path": absent}),
        ({"check": "python"}, {"code": 'x = "a"\nprint(x == "a")'}, {"code": f"open({absent!r})\nprint(True)"}),
        ({"check": "screenshot"}, {"description": "true"}, {"description": "false"}),
    ]
    milestones = [
        both | own | {"name": f"{n} {truth}"}
        for n, (both, *cases) in enumerate(pairs)
        for own, truth in zip(cases, (True, False), strict=True)
    ]
    task = kit.tasks.desktop(
        folder=folder_of(tmp_path, a={"milestones": milestones}),
        env_url=serve(Windows).url,
        judge=lambda png, description: (png.startswith(b"\x89PNG") and description == "true", 0.9),
    )
    episode = play(task)
    assert episode.turns[-1].info["milestones"] == [f"{n} True" for n in range(len(pairs))]
    assert (episode.reward, episode.success) == (0.5, False)


def test_a_check_that_cannot_run_is_not_the_models_failure(tmp_path, serve):
    folder = folder_of(tmp_path, a={"evaluate": [{"check": "python", "code": "import no_such_module"}]})
    with pytest.raises(kit.KitError, match=r"cannot run on .*no_such_module"):
        play(kit.tasks.desktop(folder=folder, env_url=serve(Windows).url))


@pytest.mark.parametrize(("combine", "reward", "success"), [("and", 0.5, False), ("or", 1, True)])
def test_checks_combine(tmp_path, serve, combine, reward, success):
    checks = [SAYS_NO, SAYS_YES]
    folder = folder_of(tmp_path, a={"evaluate": checks, "combine": combine, "milestones": checks})
    episode = play(kit.tasks.desktop(folder=folder, env_url=serve(Windows).url))
    assert (episode.reward, episode.success) == (reward, success)


def test_a_judge_at_an_address(tmp_path, serve, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "sesame-42")
    folder, model = folder_of(tmp_path, a={"evaluate": [LOOKS_RIGHT], "milestones": [LOOKS_RIGHT]}), serve()
    task = kit.tasks.desktop(folder=folder, env_url=serve().url, judge=f"{model.url}/v1", judge_model="seer")

    def answered(status, text):
        model.fault = lambda route, body: (status, {"choices": [{"message": {"content": text}}]})
        return play(task, "WAIT()")

    assert answered(200, "**Yes**, it is.").success
    ((route, body),) = model.requests
    image, question = body["messages"][0]["content"]
    assert (route, body["model"]) == ("POST /v1/chat/completions", "seer")
    assert image["image_url"]["url"].startswith("data:image/png;base64,iVBOR") and "Notepad" in question["text"]
    assert answered(200, "No.").success is False
    assert "neither yes nor no: <hidden>" in answered(200, "sesame-42").lost
    with pytest.raises(kit.KitError, match="Check the model's name"):
        answered(404, "")
    assert "HTTP 503" in answered(503, "").lost
    with pytest.raises(kit.KitError, match="Return True or False"):
        play(kit.tasks.desktop(folder=folder, env_url=serve().url, judge=lambda png, description: "no"))


def test_an_arena_task_is_scored_at_the_second_address_and_its_false_zeros_are_not(tmp_path, serve):
    config = [{"type": "launch", "parameters": {"command": "layout easy 0"}}]
    data = {"instruction": "Save.", "config": config, "evaluator": EVALUATOR, "related_apps": []}
    (tmp_path / "a.json").write_text(json.dumps(data))
    server = serve()
    task = kit.tasks.desktop(folder=str(tmp_path), env_url=server.url, evaluate_url=server.url)
    assert [play(task, f"CLICK(x={x}, y=0.5)").reward for x in (0.2, 0.8)] == [1, 0]

    def scored(reason, then_down=False):
        def fault(route, body):
            if route == "POST /evaluate":
                server.fault = (lambda route, body: (502, {})) if then_down else fault
                return 200, {"success": False, "score": 0.0, "reason": reason}

        server.fault = fault
        return not play(task).lost

    assert scored("Task not completed (score=0.00)")
    assert not scored("Task not completed (score=0.00) - could not retrieve actual value")
    assert not scored("Failed to load evaluators: no module")
    assert not scored("Score: 0.00", then_down=True)


def test_the_served_desktop_plays_as_the_embedded_one_does(serve):
    here, there = (kit.tasks.desktop("hard", env_url=url, test_cases=2) for url in (None, serve().url))
    for row in here.test:
        episode = play_fixed(there, row, expert)
        assert episode.success and episode.record() == play_fixed(here, row, expert).record()


def test_the_served_desktop_runs_nothing_that_it_is_sent(tmp_path, serve):
    mark, url = tmp_path / "mark", serve().url
    touch = f"open({str(mark)!r}, 'w')"
    scripts = [touch, f"x = {touch}", f"pyautogui.write({touch})", f"subprocess.run('touch {mark}', shell=True)", "("]
    requests = [("/execute_windows", script) for script in scripts]
    requests += [("/execute", f"touch {mark}"), ("/execute", ["python", "-c", touch]), ("/execute", None)]
    with httpx.Client(base_url=url, trust_env=False) as http:
        for path, command in requests:
            answer = http.post(path, json={"command": command, "shell": True})
            assert (answer.status_code, answer.json()["status"]) == (500, "error")
        assert http.post("/execute", content=b"{").status_code == 400
        assert http.get("/nothing").status_code == 404
        assert http.get("/screenshot").content.startswith(b"\x89PNG")
    assert not mark.exists()


@pytest.mark.parametrize("answer", [(500, {"status": "error"}), (200, b"<html>Tunnel offline</html>")])
def test_a_fault_at_any_request_is_ridden_out_or_unscored_and_never_a_failure(serve, answer):
    server = serve()
    task = kit.tasks.desktop("medium", env_url=server.url, test_cases=3)
    task.env()
    server.requests.clear()
    replies = [turn.text for turn in play_fixed(task, task.test[2], expert).turns]
    lost = 0
    for broken in range(1, len(server.requests) + 1):
        server.requests.clear()
        server.fault = lambda route, body, broken=broken: answer if len(server.requests) == broken else None
        episode = play_fixed(task, task.test[2], lambda env, row: replies[len(env.history)])
        assert episode.lost or (episode.success, episode.reward) == (True, 1)
        lost += bool(episode.lost)
        sent = [body["command"] for route, body in server.requests if route == "POST /execute_windows"]
        assert len(sent) == len(set(sent))
    assert lost >= 10


def test_a_server_that_restarts_in_mid_episode_is_an_outage(serve):
    server = serve()
    task = kit.tasks.desktop("easy", env_url=server.url, test_cases=1)
    env = task.env()
    env.reset(task.test[0])
    reply = env.expert()
    server.stop()
    serve(port=server.server_port)
    for _ in range(2):  # On the old connection, and on a new one.
        with pytest.raises(kit.EnvUnavailable):
            env.step(reply)
    env.close()
    assert play_fixed(task, task.test[0], expert).success


def test_an_address_that_is_no_desktop_is_refused_at_first_contact(serve):
    server = serve()
    server.fault = lambda route, body: (404, {})
    with pytest.raises(kit.KitError, match="no desktop server"):
        kit.tasks.desktop("easy", env_url=server.url).env()


def test_a_machine_holds_one_episode_at_a_time(serve):
    urls = [serve().url, serve().url]
    task = kit.tasks.desktop("easy", env_url=",".join(urls), test_cases=1)
    first, second, third = (task.env() for _ in range(3))
    for env in (first, second):
        env.reset(task.test[0])
    assert [first.machine.url, second.machine.url] == urls
    with pytest.raises(kit.KitError, match="Every machine is in an episode"):
        third.reset(task.test[0])
    second.close()
    third.reset(task.test[0])
    assert third.machine.url == urls[1]


def test_the_command_serves_the_desktop():
    with subprocess.Popen([sys.executable, "-m", "kit", "serve-desktop"], stdout=subprocess.PIPE, text=True) as process:
        try:
            task = kit.tasks.desktop("medium", env_url=process.stdout.readline(), test_cases=1)
            assert play_fixed(task, task.test[0], expert).success
        finally:
            process.terminate()


def test_training_runs_over_http_and_an_outage_is_not_scored(tmp_path, serve, tiny_vision):
    servers, steps = [serve(), serve()], []
    task = kit.tasks.desktop("easy", env_url=[server.url for server in servers], test_cases=4)

    def on_before_collect(task_id, env):
        # In the second step, one machine dies with an episode open.
        if len(steps) == 1:
            servers[1].fault = lambda route, body: (503, {}) if route == "POST /execute" else None

    def on_step_complete(step, rollouts, metrics):
        steps.append((rollouts, metrics))
        assert step > 1 or all(len(server.requests) > 20 for server in servers)

    hooks = {"on_before_collect": on_before_collect, "on_step_complete": on_step_complete}
    options = {"steps": 2, "warm_start": 0, "group_size": 4, "prompts_per_step": 2, "check": False}
    run = kit.train(task, tiny_vision, output_dir=tmp_path / "run", hooks=hooks, **options)
    assert [metrics["lost"] for _, metrics in steps] == [0, 1]
    assert {episode.reward for rollouts, _ in steps for episode in rollouts if not episode.lost} == {0, 1}
    rollouts, metrics = steps[1]
    scored = [episode for episode in rollouts if not episode.lost]
    assert len(scored) == 7 and metrics["reward"] == pytest.approx(sum(e.reward for e in scored) / 7)
    assert any(weight.any() for name, weight in adapter_of(run).items() if "lora_B" in name)
    assert run.summary()["held_out"]["constant"] == 0.25


@pytest.mark.parametrize("form", ["text", "json"])
def test_one_task_file_trains_with_nothing_held_out_and_the_grammar_leaves_no_invalid_step(
    tmp_path, serve, tiny_vision, form
):
    check = {"check": "command", "run": "read pressed", "expect": "Save"}
    folder = folder_of(tmp_path, a={"setup": [{"launch": "layout easy 0"}], "evaluate": [check], "max_steps": 2})
    task = kit.tasks.desktop(folder=folder, env_url=serve().url, form=form, prompt="{goal} {history}")
    options = {"steps": 1, "group_size": 2, "prompts_per_step": 1, "check": False}
    run = kit.train(task, tiny_vision, output_dir=tmp_path / ".run", config={"max_completion_length": 800}, **options)
    (metrics,) = run.metrics
    assert (metrics["lost"], metrics["cut_off"], metrics["rewards/invalid"]) == (0, 0, 0)
    assert kit.Run.open(run.path).task.train == task.train
