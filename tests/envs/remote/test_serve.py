"""A served task is the task."""

import inspect
import json
import random
import signal
import subprocess
import sys
import uuid
from typing import Literal

import httpx
import pytest
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.generic_client import GenericEnvClient
from PIL import Image
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect as open_socket

import kit
from kit.app.cli import main
from kit.core.images import image_key, images_in, open_image
from kit.envs.remote.app import build_app
from kit.envs.remote.served import CARRIED
from kit.envs.rollouts import play_fixed
from kit.tasks.ads.env import ACTIONS, write_action
from tests.envs.test_failures import ROWS, as_env, raising
from tests.envs.test_tools import Counter
from tests.scripted import family_chat, play_scripts
from tests.tiny import letter_task


def sloppy(seed):
    """Mostly the expert, or no episode would get far."""
    rng = random.Random(seed)
    wrong = [*(write_action(action, True) for action in ACTIONS), "[]", ""]
    return lambda env, row: env.expert() if rng.random() < 0.7 else rng.choice(wrong)


def test_ad_review_gives_the_same_rewards_embedded_and_remote(serve):
    embedded = kit.tasks.ad_review()
    url = serve(build_app, kit.tasks.ad_review(), 1).url
    remote = kit.connect(url, embedded)
    outcomes = set()
    for here, there in [(embedded, remote), (embedded.small(), remote.small())]:
        assert (there.name, there.grammar, there.train, there.test) == (here.name, here.grammar, here.train, here.test)
        for seed, row in enumerate(here.train[:12] + here.test[:12]):
            record = play_fixed(here, row, sloppy(seed)).record()
            assert play_fixed(there, row, sloppy(seed)).record() == record
            outcomes.add(record["success"])
        for name, policy in here.baselines.items():
            row = here.test[0]
            assert play_fixed(there, row, there.baselines[name]).record() == play_fixed(here, row, policy).record()
    assert outcomes == {True, False}

    bare = kit.connect(url).small()
    assert (bare.name, bare.settings, bare.shuffle) == ("ad-review (easy)", embedded.small().settings, "case")
    played = play_fixed(bare, bare.test[3], sloppy(0)).record()
    assert played["turns"] == play_fixed(embedded.small(), embedded.small().test[3], sloppy(0)).record()["turns"]


def test_every_argument_of_a_task_is_carried_or_accounted_for():
    elsewhere = {"rows", "test", "dev", "rewards", "env", "success", "grammar", "concurrency", "baselines", "small"}
    elsewhere |= {"tools", "environment_factory", "demonstrations", "split_by", "timeout"}
    assert set(inspect.signature(kit.Task).parameters) == {*CARRIED, *elsewhere, "remote"}


class Everything:
    def reset(self, row):
        self.turn = 0
        picture = {"type": "image", "image": Image.new("RGB", (4, 3), (row["red"], 0, 0))}
        return [{"role": "user", "content": [picture, {"type": "text", "text": "Look."}]}]

    def step(self, reply):
        self.turn += 1
        if reply == "away":
            raise kit.EnvUnavailable("the judge is away")
        reward = {"crash": lambda: 1 / 0, "nan": lambda: float("nan")}.get(reply, lambda: 0.25)()
        return kit.Step("More.", reward, False, self.turn == 2, {"part": reward}, -self.turn, {"id": uuid.uuid4().hex})


def by_turn(env):
    return ["a</call>"] if env.turn == 0 else {"type": "integer"}


def everything(**options):
    rows = [{"red": red} for red in range(20)]
    return kit.Task(rows, env=Everything, grammar=by_turn, stop="</call>", max_turns=2, images=1, **options)


def test_pictures_grammars_by_turn_stops_turn_rewards_and_info_cross_the_wire(serve):
    server = serve(build_app, everything(), 4)
    task, grammars = kit.connect(server.url, everything()), []

    def reply(env, row):
        grammars.append(task.grammar_for(env))
        server.restart()
        return "a</call>"

    episode = play_fixed(task, {"red": 7}, reply)
    (picture,) = images_in(episode.turns[0].observation)
    assert image_key(open_image(picture)) == image_key(Image.new("RGB", (4, 3), (7, 0, 0)))
    assert grammars == [["a</call>"], {"type": "integer"}]
    assert [(turn.turn_reward, turn.paused, len(turn.info["id"])) for turn in episode.turns] == [
        (-1, 1, 32),
        (-2, 1, 32),
    ]
    assert (episode.parts, episode.success, task.images) == ({"part": 0.5}, True, 1)
    assert not hasattr(task.env(), "expert")


def test_an_outage_on_the_server_loses_the_episode_and_a_crash_stops_the_run(serve):
    task = kit.connect(serve(build_app, everything(concurrency=2), 2).url)
    assert task.open_at_once() == 2
    assert "the judge is away" in play_fixed(task, task.test[0], lambda env, row: "away").lost
    for reply, message in [("crash", "Everything.step raised ZeroDivisionError"), ("nan", "a reward of nan")]:
        with pytest.raises(kit.KitError, match=message):
            play_fixed(task, task.test[0], lambda env, row, reply=reply: reply)


@pytest.mark.parametrize("error", [ValueError(), TimeoutError()])
def test_a_reply_that_breaks_a_served_task_is_the_models_failure(serve, error):
    task = kit.connect(serve(build_app, kit.Task(ROWS, **as_env(raising(error))), 4).url)
    assert [episode.reward for episode in play_scripts(task, ["good", "illegal", "poor"])] == [1, 0.25, 0.25]


def test_tools_are_served_in_any_models_dialect(serve):
    task = kit.connect(serve(build_app, kit.Task([{"target": 2}], environment_factory=Counter), 1).url)
    script = ['{"name": "bump", "parameters": {"by": 2}}', "Done."]
    (episode,) = play_scripts(task, [script], chat=family_chat("llama3_1"))
    assert (episode.parts, episode.success, task.is_remote) == ({"Counter": 1}, True, True)


def test_an_outage_while_the_expert_is_asked_loses_the_episode(serve):
    server = serve(build_app, letter_task(), 1)
    task = kit.connect(server.url, patience=0.1)
    assert play_fixed(task, task.test[0], lambda env, row: env.expert()).success
    assert play_fixed(task, task.test[0], lambda env, row: server.stop() or env.expert()).lost


def test_another_task_than_the_servers_is_refused(serve):
    tasks = [letter_task(), letter_task(count=100)]
    server = serve(lambda: build_app(tasks[0], 1))
    with pytest.raises(kit.KitError, match="differs from this task in: rows"):
        kit.connect(server.url, tasks[1])
    with pytest.raises(kit.KitError, match="decides max_turns itself"):
        kit.connect(server.url, max_turns=3)
    task = kit.connect(server.url, tasks[0])
    with pytest.raises(kit.KitError, match="on a server already"):
        kit.connect(server.url, task)
    with pytest.raises(kit.KitError, match="its own rows"):
        task.env().reset({"prompt": "mine"})
    tasks.reverse()
    server.restart()
    with pytest.raises(kit.KitError, match="now has another task"):
        task.env().reset(task.test[0])


def test_web_pages_and_the_forgetful_routes_are_turned_away(serve):
    url = serve(build_app, letter_task(), 1).url
    with pytest.raises(InvalidStatus), open_socket(f"ws{url[4:]}/ws", origin="https://page.example", proxy=None):
        pass
    assert httpx.post(f"{url}/step", json={"action": {"reply": "yes"}}, trust_env=False).is_error


def play_with_openenvs_client(url, task):
    with GenericEnvClient(base_url=url).sync() as client:
        result, env = client.reset(split="test", index=5), task.env()
        assert result.observation["prompt"] == env.reset(task.test[5])
        while not result.done:
            result, step = client.step({"reply": (reply := env.expert())}), env.step(reply)
            assert (result.reward, result.done) == (step.reward, step.done)
        assert result.observation["success"] is True
        assert client.reset(seed=3).observation["prompt"] == env.reset(task.train[3])


def test_openenvs_own_client_plays_a_served_task(serve):
    task = kit.tasks.ad_review("medium")
    play_with_openenvs_client(serve(build_app, task, 1).url, task)


@pytest.mark.slow
def test_the_command_serves_on_loopback_until_interrupted():
    command = [sys.executable, "-m", "kit", "serve", "ad-review", "--level", "medium", "--port", "0"]
    # Under a shell's `&`, a child would inherit an ignored SIGINT; a handled one is reset to the default.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            task = kit.connect(url, kit.tasks.ad_review("medium"))
            assert play_fixed(task, task.test[0], lambda env, row: env.expert()).success
            play_with_openenvs_client(url, kit.tasks.ad_review("medium"))
            server.send_signal(signal.SIGINT)
            assert server.wait(30) == 130
        finally:
            server.kill()


def test_the_command_refuses_a_port_in_use(serve, capsys):
    taken = serve(build_app, letter_task(), 1).port
    assert main(["serve", "ad-review", "--level", "easy", "--port", str(taken)]) == 1
    assert "Choose another --port" in capsys.readouterr().err


def ad_sandbox_app():
    """The wire of meta-ad-policy-sandbox: no seeds, a reasoning that is required, and a tool that fails once."""

    class Review(Action):
        action_type: Literal[ACTIONS]
        reasoning: str

    class Advert(Observation):
        ad_id: str
        status_message: str
        last_error: str | None = None
        correct_decision: bool | None = None

    class Sandbox(Environment):
        state = State()

        def reset(self, task_id=None):
            self.ad, self.violation, self.steps = uuid.uuid4().hex, task_id is not None, 0
            return Advert(ad_id=self.ad, status_message=f"Loaded {task_id}")

        def step(self, action):
            self.steps += 1
            if action.action_type in ("approve", "reject"):
                right = (action.action_type == "reject") == self.violation
                return Advert(ad_id=self.ad, status_message="ok", correct_decision=right, reward=0.5, done=True)
            error = "service_unavailable" if self.steps == 1 else None
            return Advert(ad_id=self.ad, status_message="ok", last_error=error, reward=-0.05)

    return create_fastapi_app(Sandbox, Review, Advert)


def test_ad_review_plays_on_its_original_server(serve):
    remote = kit.connect(serve(ad_sandbox_app).url, kit.tasks.ad_review())
    for task in (remote, remote.small()):
        for row in task.train[:8]:
            episode = play_fixed(task, row, task.baselines["regulations, audit, always reject"])
            taken = [json.loads(turn.text)["action_type"] for turn in episode.turns]
            assert taken == ["query_regulations", "query_regulations", "submit_audit", "reject"]
            assert episode.success == ("task_id" in row)
    assert isinstance(remote.grammar, dict) and len(remote.small().grammar) == len(ACTIONS)
