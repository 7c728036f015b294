"""A task made of any server: rows are seeds, the grammar is its schema, and the model reads its JSON."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jsonschema

from kit.core.actions import parse_json, visible_text
from kit.core.episodes import Observation, Row, Step
from kit.core.errors import EnvUnavailable, KitError, say
from kit.data import STAGE
from kit.envs.remote import schemas, survey
from kit.envs.remote.base import Options, RemoteTask
from kit.envs.remote.http import Http
from kit.envs.remote.sessions import Server, Session
from kit.envs.remote.wires import Answer, Link, Refused, Routes, Socket
from kit.envs.task import GrammarSpec, checked_grammar

CONNECTIONS, MAX_TURNS = 32, 16
# Many servers hold their scores just under 1.
FULL_MARKS = 0.99
# A small bonus beside a reward of 0 or 1.
SHAPING = 0.1
SUCCESS_FIELDS = ("success", "is_success")
CHARACTERS_A_TOKEN = 2.5


@dataclass(frozen=True)
class Rules:
    """How to speak to the server, and how to judge what it says."""

    instructions: str
    schema: schemas.Schema
    tools: bool
    seeded: bool
    options: Options


class ServerEnv:
    """For fixed policies, `observation` is the server's latest, and `actions` are those that it has taken."""

    def __init__(self, server: Server, rules: Rules) -> None:
        self.session, self.rules = Session(server), rules
        self.actions: list[dict[str, Any]] = []
        self.observation: Any = None
        self._total = 0.0

    def reset(self, row: Row) -> Observation:
        unsent = {STAGE: self.rules.options.curriculum, "seed": not self.rules.seeded}
        try:
            answer = self.session.reset({name: value for name, value in row.items() if not unsent.get(name)})
        except Refused as refusal:
            raise KitError(f"The server refuses to reset with {row} ({refusal}). Mend reset=.") from None
        self.actions, self.observation, self._total = [], answer.shown, 0.0
        return [{"role": "system", "content": self.rules.instructions}, {"role": "user", "content": _text(answer)}]

    def step(self, reply: str) -> Step:
        options = self.rules.options
        try:
            sent = _on_the_wire(action := self._action(reply), self.rules.tools)
            answer = self.session.step(sent)
        except Refused as refusal:
            reward = options.invalid_reward
            return Step(f"That is no valid action: {refusal}", reward, False, False, {"invalid": reward})
        except EnvUnavailable as error:
            if not self.session.broke_the_server(sent, error):
                raise
            reward = options.invalid_reward
            return Step(None, reward, True, False, {"invalid": reward}, failure=str(error))
        self.actions.append(action)
        self.observation = answer.shown
        reward = answer.reward - (self._total if options.reward == "last" else 0.0)
        self._total += reward
        return Step(_text(answer), reward, answer.done, answer.done and self._succeeded(answer), {"server": reward})

    def close(self) -> None:
        self.session.close()

    def _action(self, reply: str) -> dict[str, Any]:
        text = reply if reply.startswith("{") else visible_text(reply)
        try:
            action = parse_json(text[text.index("{") : text.rindex("}") + 1])
        except ValueError:
            raise Refused("reply with one JSON object.") from None
        # A home-made server may crash on a malformed action, and the model should be told why instead.
        if error := jsonschema.exceptions.best_match(
            jsonschema.Draft202012Validator(self.rules.schema).iter_errors(action)
        ):
            raise Refused(error.message[:300])
        return action

    def _succeeded(self, answer: Answer) -> bool | None:
        judge = self.rules.options.success
        if isinstance(judge, str):
            if judge not in answer.facts:
                raise KitError(f'success="{judge}" names no field of the last answer: {", ".join(answer.facts)}.')
            return bool(answer.facts[judge])
        told = [answer.facts[name] for name in SUCCESS_FIELDS if isinstance(answer.facts.get(name), bool)]
        if judge is not None:
            return answer.reward >= judge
        if told:
            return told[0]
        # Any reward but a win's or a loss's is a grade, which says nothing of success.
        return True if FULL_MARKS <= answer.reward <= 1 + SHAPING else False if answer.reward <= SHAPING else None


def foreign_task(http: Http, options: Options, known_task: str | None) -> RemoteTask:
    """`known_task` names the task whose own options these are, and whose actions the server must take."""
    url, resets = http.address.url, options.reset
    tried = [{"seed": number, **resets[0]} for number in range(survey.ROWS_TRIED)]
    sockets = survey.count_sockets(http, options.connections or CONNECTIONS)
    published = survey.read_published(http, bool(sockets))
    server = Server(http, partial(_link, bool(sockets), published.wrapped, False), sockets or 1, replays=False)
    seeded = survey.takes_seed(server, tried[0])
    tried = tried if seeded else [survey.without_seed(row) for row in tried]

    tools = survey.list_tools(server, tried[0], published.action)
    schema = schemas.tools_schema(tools) if tools else published.action
    grammar, schema, example = _grammar(options.of_the_task.get("grammar"), schema, url)
    action = _on_the_wire(example, bool(tools))
    play_trials = partial(survey.Trials.of, server, tried, action)
    trials = play_trials()
    if known_task and not trials.stepped:
        raise KitError(
            f"{url} does not take the actions of {known_task}, such as {json.dumps(example)}. Check the address; "
            "or to train on whatever it offers, connect without a task (on the command line, TASK is `remote`)."
        )
    max_turns = options.of_the_task.get("max_turns", MAX_TURNS)
    if not sockets:
        follows = survey.state_follows(server, tried[0], action)
        # A server that fails at random may seem to remember once, but hardly twice.
        if not (options.stateful or follows or (trials.show_memory and play_trials().show_memory)):
            _allow_forgetful(url, max_turns, trials, proven=follows is False)
        server.open_link = partial(_link, False, published.wrapped, bool(follows))
    server.replays = (trials.first == trials.again and trials.stepped) if options.replay is None else options.replay
    _report(server, bool(sockets), trials, len(resets))

    instructions = options.instructions or _instructions(published.description, schema, tools)
    seen = round(max(len(str(answer.shown)) for trial in trials.first for answer in trial) / CHARACTERS_A_TOKEN) + 16
    reply = max(map(len, grammar)) + 1 if isinstance(grammar, list) else 256
    reply = options.of_the_task.get("max_new_tokens", reply)
    estimates = {
        "name": published.name or "remote",
        "max_new_tokens": reply,
        "prompt_tokens": round(len(instructions) / CHARACTERS_A_TOKEN) + seen,
    }
    if isinstance(max_turns, int) and isinstance(reply, int):
        estimates["episode_tokens"] = max(reply, min(4096, max_turns * reply + (max_turns - 1) * seen))
    task = RemoteTask(
        _rows(options),
        server,
        partial(ServerEnv, server, Rules(instructions, schema, bool(tools), seeded, options)),
        [instructions, options.success, options.reward, options.invalid_reward],
        **estimates | options.of_the_task | {"grammar": grammar, "max_turns": max_turns},
    )
    task.infers_success = True
    return task


def _rows(options: Options) -> list[Row]:
    resets, seeds = options.reset, range(options.rows)
    if not options.curriculum:
        return [{"seed": seed, **resets[seed % len(resets)]} for seed in seeds]
    return [{"seed": seed, STAGE: (stage := seed * len(resets) // len(seeds)), **resets[stage]} for seed in seeds]


def _link(sockets: bool, wrapped: bool, has_state: bool, server: Server) -> Link:
    if sockets:
        return Socket(server.http)
    return Routes(server.http, wrapped, "replay" if server.replays else "state" if has_state else None)


def _grammar(given: Any, schema: schemas.Schema | None, url: str) -> tuple[GrammarSpec, schemas.Schema, dict[str, Any]]:
    """What sampling is held to, what an action is checked against, and one action."""
    given = checked_grammar(given)
    if isinstance(given, Mapping):
        return given, dict(given), schemas.example(schemas.plain_schema(dict(given)))
    if given is not None:
        try:
            actions = [parse_json(reply) for reply in given] if isinstance(given, list) else []
        except ValueError:
            actions = []
        if not actions or not all(isinstance(action, dict) for action in actions):
            raise KitError("A server's grammar is a JSON schema, or a list of replies that are each a JSON object.")
        return given, schema or {"enum": actions}, actions[0]
    if schema is None:
        raise KitError(f"{url} publishes no schema of its actions. Give one: grammar={{...}}, or a list of replies.")
    few = schemas.choices(schema)
    if few:
        return [json.dumps(action, ensure_ascii=False) for action in few], schema, few[0]
    return schema, schema, schemas.example(schema)


def _allow_forgetful(url: str, max_turns: int, trials: survey.Trials, proven: bool) -> None:
    if max_turns == 1 and (not proven or all(trial[0] == trials.first[0][0] for trial in trials.first + trials.again)):
        return
    evidence = "/state counts no step after one" if proven else "no answer to a trial step depended on an earlier call"
    raise KitError(
        f"{url} has no WebSocket at /ws, and its /reset and /step forget the episode ({evidence}), so each action "
        "would be judged by a new environment. Open its /ws, which a proxy may be blocking."
        + " For work of one turn pass max_turns=1; if it does keep an episode, stateful=True."
        * (not proven)
    )


def _report(server: Server, sockets: bool, trials: survey.Trials, resets: int) -> None:
    url = server.http.address.url
    wire = f"a WebSocket with room for {server.capacity}" if sockets else "/reset and /step, with room for one"
    more = "more episodes take turns, by reset and replay" if server.replays else "no more episodes are open at once"
    say(f"Connected to {url}: {wire}; {more}.")
    if any(one[0] != other[0] for one, other in zip(trials.first, trials.again, strict=True)):
        say(
            f"Warning: {url} ignores seeds. A group's episodes face different problems, so luck blurs their "
            "advantages; the test problems change between evaluations, and may be ones that were trained on."
        )
    elif all(trial == trials.first[0] for trial in trials.first + trials.again):
        say(
            f"Warning: every seed starts {url} alike, so it has {resets} problem{'s' * (resets > 1)}, and the test "
            "rows are no different from the training rows. If its reset takes arguments, give them as reset=."
        )


def _instructions(description: str, schema: schemas.Schema, tools: list[dict[str, Any]]) -> str:
    lines = [f"Each turn, reply with one JSON object that fits this schema: {json.dumps(schema)}"]
    if tools:
        lines = ['Each turn, call one tool. Reply with JSON alone: {"tool_name": "...", "arguments": {...}}']
        for tool in tools:
            arguments = json.dumps(schemas.arguments_of(tool).get("properties", {}))
            lines.append(f"- {tool['name']}: {' '.join(tool['description'].split())} Arguments: {arguments}")
    return "\n".join(filter(None, [description, *lines]))


def _on_the_wire(action: dict[str, Any], tools: bool) -> dict[str, Any]:
    return action | {"type": "call_tool"} if tools else action


def _text(answer: Answer) -> str:
    shown = answer.shown
    if isinstance(shown, dict) and "tool_name" in shown:
        # A tool's result comes three times over, and its text is the one for a model.
        result = shown.get("result")
        parts = result.get("content") if isinstance(result, dict) else None
        if isinstance(parts, list) and parts and all(isinstance(part, dict) and "text" in part for part in parts):
            shown = shown | {"result": "\n".join(part["text"] for part in parts)}
    return shown if isinstance(shown, str) else json.dumps(shown, ensure_ascii=False)
