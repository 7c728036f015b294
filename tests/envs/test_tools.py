"""Tools as TRL's users write them."""

import asyncio
import enum
import functools
import io
import random
import re
import signal
import sqlite3
import threading

import pytest

import kit
from kit.engine.learners import sequences_of
from kit.envs import read_calls, tool_call
from kit.envs.calls import as_message
from kit.envs.rollouts import play_fixed, roll_out
from kit.envs.schemas import schema_of, schemas_in
from kit.training.preflight.checks import check_task
from kit.training.resolve import request_of, resolve
from tests.scripted import family_chat, family_tokenizer, play_scripts
from tests.tiny import tiny_model

ROWS = [{"prompt": [{"role": "user", "content": "Add 2 and 3."}], "answer": "5"}]
ADD = tool_call("add", a=2, b=3)


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: One.
        b: The other.
    """
    return a + b


def tool_task(*tools, rewards=kit.rewards.exact_match, rows=ROWS, **options):
    return kit.Task(rows, rewards, tools=tools, test=0, dev=0, **options)


@pytest.fixture(scope="module")
def tiny_caller(tmp_path_factory):
    """A random model whose only words are two calls and the end of its turn."""
    import torch
    from transformers import AutoModelForCausalLM

    folder, tokenizer = tiny_model(tmp_path_factory.mktemp("caller")), family_tokenizer("qwen3")
    tokenizer.add_tokens(calls := [ADD, tool_call("bump", by=1)])
    model = AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0], model.model.norm.weight[0], model.lm_head.weight[:, 0] = 100, 1, 0
        model.lm_head.weight[[*tokenizer.convert_tokens_to_ids(calls), tokenizer.eos_token_id], 0] = 2
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def results(episode):
    return [message["content"] for turn in episode.turns[1:] for message in turn.observation]


def test_a_reward_gets_the_conversation_as_trl_passes_it():
    seen = []
    task = tool_task(add, rewards=[kit.rewards.exact_match, lambda completions: seen.extend(completions) or [0]])
    (episode,) = play_scripts(task, [[f"<think>Hm. {ADD}</think>I will add. {ADD} Wait.", "5"]])
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 2, "b": 3}}}
    first = {"content": "I will add.  Wait.", "reasoning_content": f"Hm. {ADD}", "tool_calls": [call]}
    assert seen == [
        [
            {"role": "assistant"} | first,
            {"role": "tool", "name": "add", "content": "5"},
            {"role": "assistant", "content": "5"},
        ]
    ]
    assert episode.success


@pytest.mark.parametrize(
    ("call", "error"),
    [
        ('<tool_call>{"name": "add", "arguments": {"a": 2', "malformed"),
        ('<tool_call>{"arguments": {}}</tool_call>', 'no "name"'),
        ('<tool_call>{"name": "add", "arguments": {"a": "\\ud800"}}</tool_call>', "malformed"),
        ("<tool_call>" + "[" * 5000, "malformed"),
        (tool_call("subtract"), "Tool subtract not found"),
        (tool_call("add", a=1), "missing 1 required"),
        (tool_call("add", a=1, b="x"), "unsupported operand"),
    ],
    ids=range(7),
)
def test_a_malformed_call_or_a_tools_error_goes_back_to_the_model(call, error):
    (episode,) = play_scripts(tool_task(add), [[call, ADD, "5"]])
    refused, answered = results(episode)
    assert refused.startswith("{'error': ") and error in refused
    assert (answered, episode.success) == ("5", True)


def test_a_conversation_that_is_cut_short_ends_with_the_assistant_as_in_trl():
    task = tool_task(add, rewards=lambda completions: [completions[0][-1]["role"] == "assistant"], max_turns=2)
    assert play_scripts(task, [[ADD, ADD]])[0].reward == 1


def test_max_completion_length_bounds_the_whole_conversation_as_in_trl(tiny_caller):
    task = kit.Task([{"target": n} for n in range(20)], environment_factory=Counter, test=4, dev=0, max_turns=500)
    config = resolve(request_of(task, tiny_caller, {"max_completion_length": 150}, {}))
    policy = config.recipe().load()
    episodes = roll_out(policy, config.task, task.train, policy.decoding(150, None), "")
    lengths = [len(e.turns[-1].context + e.turns[-1].tokens) - len(e.turns[0].context) for e in episodes]
    assert 100 < max(lengths) <= 150 == config.task.episode_tokens


@pytest.mark.parametrize("shape", ["tools", "environment_factory"])
def test_a_program_written_for_trl_trains(shape, tiny_caller, tmp_path):
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig

    def sums(completions, target, **kwargs):
        return [sum(message["content"] == "5" for message in completion) for completion in completions]

    def counts(environments, **kwargs):
        return [env.count for env in environments]

    dataset = Dataset.from_dict({"prompt": [ROWS[0]["prompt"]] * 20, "target": [9] * 20})
    given = {"tools": [add], "rewards": sums} if shape == "tools" else {shape: Counter, "rewards": counts}
    args = GRPOConfig(str(tmp_path / "run"), max_steps=1, max_completion_length=100, use_cpu=True, bf16=False)
    run = kit.train(kit.Task(dataset, **given), tiny_caller, config=args, peft_config=LoraConfig())
    assert run.metrics[0]["reward"] > 0 and run.metrics[0]["grad_norm"] > 0
    assert run.evaluate()["held_out"]["tokens"] == run.summary()["held_out"]["tokens"]


def test_an_argument_may_hold_tags_and_line_breaks():
    (call,) = read_calls('<tool_call>{"name": "run", "arguments": {"code": "a\n</tool_call><think>"}}')
    assert call.arguments == {"code": "a\n</tool_call><think>"}


def test_sync_and_async_tools_of_all_episodes_run_side_by_side():
    together = threading.Barrier(4, timeout=10)

    def blocking() -> str:
        """Wait."""
        together.wait()
        return "sync"

    async def waiting() -> str:
        """Wait."""
        await asyncio.to_thread(together.wait)
        return "async"

    episodes = play_scripts(tool_task(blocking, waiting), [[tool_call("blocking") + tool_call("waiting"), "5"]] * 2)
    assert list(map(results, episodes)) == [["sync", "async"]] * 2


def test_tools_that_need_the_main_thread_get_it_and_a_list_stays_one_for_the_reward():
    database = sqlite3.connect(":memory:")

    def query(sql: str) -> list:
        """Ask the database.

        Args:
            sql: The query.
        """
        try:
            return database.execute(sql).fetchall()
        except sqlite3.Error as error:
            return f"Error: {error}"

    def alarmed() -> str:
        """Use a signal for a time-out."""
        signal.signal(signal.SIGUSR1, signal.getsignal(signal.SIGUSR1))
        return "set"

    task = tool_task(query, alarmed, rewards=lambda completions: [c[1]["content"] == [(5,)] for c in completions])
    (episode,) = play_scripts(task, [[tool_call("query", sql="SELECT 2 + 3"), tool_call("alarmed"), "5"]])
    assert (results(episode), episode.reward) == (["[(5,)]", "set"], 1)
    database.close()


class Counter:
    def reset(self, target, **columns):
        self.count, self.target, self.closed = 0, target, False
        return f"Count to {target}."

    def bump(self, by: int) -> int:
        """Raise the count.

        Args:
            by: How much.
        """
        self.count += by
        return self.count

    def get_reward(self):
        return self.count == self.target and not self.closed

    def expert(self):
        return "Done." if self.count == self.target else "One more.\n" + tool_call("bump", by=1)

    def close(self):
        self.closed = True


def test_an_environment_factory_has_trls_meaning():
    seen = []
    rows = [{"prompt": "Play. ", "target": 3}]
    task = tool_task(
        add, rows=rows, environment_factory=Counter, rewards=lambda environments: seen.extend(environments) or [0, 0]
    )
    bumps = tool_call("bump", by=1) + tool_call("bump", by=2)
    won, lost = play_scripts(task, [[bumps, "Done."], [bumps] * 16])
    (opening,) = won.turns[0].observation
    assert opening["content"] == "Play. Count to 3."
    assert [tool["function"]["name"] for tool in opening["tools"]] == ["add", "bump"]
    assert (results(won), won.parts, lost.parts["Counter"]) == (["1", "3"], {"reward": 0, "Counter": 1}, 0)
    assert [(env.count, env.closed) for env in seen] == [(3, True), (48, True)]


def test_a_person_is_shown_how_to_call_the_tools(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("?\n?\n"))
    kit.play(kit.Task([{"target": 1}], environment_factory=Counter))
    said = capsys.readouterr().out
    assert 'Raise the count. <tool_call>{"name": "bump"' in said and "Success" in said


def test_rows_choose_their_environment_and_need_no_prompt():
    class Idle:
        def reset(self):
            return "Rest."

        def get_reward(self):
            return 0.5

    rows = [{"environment": "count", "target": 0}, {"environment": "idle"}]
    task = kit.Task(rows, environment_factory={"count": Counter, "idle": Idle}, test=0, dev=0)
    assert [episode.parts for episode in play_scripts(task, ["", ""], rows)] == [{"Counter": 1}, {"Idle": 0.5}]


@pytest.mark.parametrize("listed", [["add"], [add], (add,), [schema_of(add)]], ids=range(4))
def test_a_tools_column_gives_each_row_its_own(listed):
    task = tool_task(add, rows=[ROWS[0] | {"tools": listed}, ROWS[0] | {"tools": []}])
    has, lacks = play_scripts(task, [[ADD, "5"]] * 2, task.train)
    assert results(has) == ["5"] and "not found" in results(lacks)[0]


@pytest.mark.parametrize("cell", ["add", " add, ", '["add"]', "['add']", ("add",)])
def test_a_spreadsheets_cell_offers_the_tools_that_it_names_and_no_others(cell):
    task = tool_task(add, Counter().bump, rows=[ROWS[0] | {"tools": cell}])
    assert task.toolbox.schemas(task.train[0]) == [schema_of(add)]


def test_a_schema_is_shown_without_the_nulls_that_arrow_adds():
    from datasets import Dataset

    schemas = [schema_of(add), schema_of(Counter().bump)]
    task = kit.Task(Dataset.from_list([ROWS[0] | {"tools": schemas}]), kit.rewards.exact_match)
    assert schemas_in(task.train[0]) == schemas


@pytest.mark.parametrize(
    "reward",
    [
        lambda completions: [len(chat) == 3 for chat in completions],
        lambda completion: any("tool_calls" in message for message in completion),
        lambda replies: [reply == "5" for reply in replies],
    ],
    ids=range(3),
)
def test_a_prompt_of_text_hides_no_conversation_from_a_reward(reward):
    task = tool_task(add, rewards=reward, rows=[{"prompt": "Add 2 and 3."}])
    assert play_scripts(task, [[ADD, "5"]])[0].reward == 1


def test_a_result_is_shown_as_it_was_when_its_call_returned():
    class Cart:
        def reset(self, **row):
            self.items = []

        def put(self) -> list:
            """Add a file."""
            self.items.append(len(self.items))
            return self.items

        def name(self) -> str:
            """Give a name that is not UTF-8."""
            return "a\udc80"

        async def expert(self):
            return "5"

    task = kit.Task(ROWS, kit.rewards.exact_match, environment_factory=Cart)
    (episode,) = play_scripts(task, [[2 * tool_call("put") + tool_call("name"), "5"]])
    assert results(episode) == ["[0]", "[0, 1]", "a\\udc80"]
    assert play_fixed(task, ROWS[0], lambda env, row: env.expert()).success


def broken(a, b):
    raise NotImplementedError


@pytest.mark.parametrize(
    ("tool", "warning", "advice"),
    [
        (broken, "of add failed, as with {'error': 'NotImplementedError'}", "100% of tool calls fail"),
        (lambda a, b: "5 " * 3000, "100% of episodes end because", "100% of episodes end because"),
    ],
    ids=["it raises", "its result is too long"],
)
def test_a_tool_that_spoils_every_episode_is_named(tool, warning, advice, tiny_caller, tmp_path, capsys):
    rows = [{"prompt": f"Add {n} and 3.", "answer": n + 3} for n in range(30)]
    options = {"tools": [functools.wraps(add)(lambda a, b: tool(a, b))], "max_turns": 2, "max_new_tokens": 80}
    draw = random.Random(0).random
    task = kit.Task(rows, [kit.rewards.exact_match, (lambda reply: draw(), 0.1)], grammar=[ADD], dev=0, **options)
    run = kit.train(task, tiny_caller, steps=1, group_size=2, output_dir=tmp_path / "run")
    assert warning in capsys.readouterr().err
    assert (advice in str(run), run.metrics[0]["tools/call_frequency"] >= 1) == (True, True)


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        (lambda n: threading.Event().wait(1), "the tool push timed out"),
        (lambda n: threading.Event().wait(n % 2), "the tool push timed out"),
        (lambda n: [][n], "calls of push failed, as with {'error': 'list index"),
    ],
)
def test_a_tool_that_fails_the_expert_is_named_before_a_model_is_loaded(fault, told):
    class Button:
        def reset(self, n):
            self.n = n
            return "Push it."

        def push(self) -> str:
            """Push it."""
            return fault(self.n)

        def get_reward(self):
            return False

        def expert(self):
            return tool_call("push")

    task = kit.Task([{"n": n} for n in range(30)], environment_factory=Button, timeout=0.2, max_turns=2, dev=8)
    assert told in str(check_task(task))


def test_a_tool_that_hangs_is_named_in_the_preflight(tiny_caller):
    hanging = functools.wraps(add)(lambda a, b: threading.Event().wait(1))
    rows = [{"prompt": f"Add {n} and 3.", "answer": n + 3} for n in range(30)]
    task = tool_task(hanging, rows=rows, timeout=0.3, max_turns=2, max_new_tokens=3)
    findings = {own.topic: own.message for own in kit.check(task, tiny_caller).findings}
    assert "the tool add timed out" in findings["failures"] and "timeout=" in findings["failures"]
    assert "the tool add timed out" in findings["spread"] and "mend the reward" not in findings["spread"]


@pytest.mark.parametrize(
    ("tools", "told"), [([add], r'"ad", which has no function.*The cell holds .ad.'), ([], "is shown none")]
)
def test_a_tools_column_that_names_no_function_is_found_before_training(tools, told):
    rows = [{"prompt": f"Add {n} and 3.", "answer": n + 3, "tools": "ad" if n == 21 else "add"} for n in range(30)]
    assert re.search(told, str(check_task(tool_task(*tools, rows=rows))))


def test_new_rows_may_hold_functions_as_training_rows_do(tiny_caller, tmp_path):
    rows = [{"prompt": f"Add {n} and 3.", "answer": n + 3, "tools": [add]} for n in range(30)]
    task = tool_task(rows=rows, grammar=[ADD], max_turns=2, max_new_tokens=80)
    run = kit.train(task, tiny_caller, steps=1, group_size=2, check=False, output_dir=tmp_path / "run")
    (row,) = run.predict([{"prompt": "Add 40 and 3.", "tools": [add]}])
    assert (row["tools"], read_calls(row["completion"])[0].name) == (["add"], "add")
    with pytest.raises(kit.KitError, match="not one that the task was given"):
        run.predict([{"prompt": "Add 40 and 3.", "tools": [functools.wraps(add)(lambda a, b: 0)]}])
    assert task.toolbox.functions == {"add": add}


def test_schemas_without_functions_are_shown_and_the_call_is_graded():
    chat, rows = family_chat("llama3_1"), [ROWS[0] | {"tools": [schema_of(add)["function"]]}]
    task = kit.Task(rows, lambda completion: completion[0]["tool_calls"][0]["function"]["arguments"]["a"])
    (episode,) = play_scripts(task, ['{"name": "add", "parameters": {"a": 7}}'], chat=chat)
    assert "Add two numbers." in chat.decode(episode.turns[0].context) and episode.reward == 7


def unresolved(thing: "Missing") -> str:  # noqa: F821
    """Take it.

    Args:
        thing: What.
    """


def paint(colours: list[enum.Enum("Colour", "red blue")]) -> str:
    """Paint.

    Args:
        colours: With what.
    """


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [paint]}, 'takes "colours" as an Enum'),
        ({"tools": [functools.partial(add, b=1)]}, "must be a function"),
        ({"environment_factory": lambda url: Counter()}, "is called with no arguments"),
        ({"tools": [Counter().bump], "environment_factory": Counter}, "both in tools= and a method"),
        ({"tools": [lambda a: a]}, "docstring"),
        ({"tools": ["add"]}, "A tool is a function"),
        ({"environment_factory": Counter()}, "not an instance"),
        ({"environment_factory": dict}, "no method reset"),
        ({"tools": [add], "env": Counter}, "takes no tools"),
        ({"env": Counter}, "pass it as environment_factory="),
        ({"tools": [unresolved]}, "type hint of the tool unresolved.*Missing"),
        ({"environment_factory": type("Helped", (Counter,), {"helper": lambda self: 0})}, "begins with an underscore"),
        ({"environment_factory": type("Whole", (Counter,), {"reset": lambda self, row: 0})}, r"\*\*columns"),
    ],
)
def test_what_cannot_be_a_tool_is_refused(options, message):
    with pytest.raises(kit.KitError, match=message):
        play_scripts(kit.Task(ROWS, kit.rewards.exact_match, **options), ["5"])


def test_an_episode_that_would_show_the_model_nothing_is_refused():
    quiet = type("Quiet", (), {"reset": lambda self, **row: None})
    with pytest.raises(kit.KitError, match=r"shown nothing.*'question'"):
        play_scripts(kit.Task([{"question": "Why?"}], kit.rewards.exact_match, environment_factory=quiet), ["5"])


FAMILIES = ["qwen3", "smollm3", "llama3_1", "qwen3_5_think", "gemma"]


@pytest.mark.parametrize("family", FAMILIES)
def test_an_experts_episode_and_a_demonstration_get_the_ids_of_a_rollout(family):
    task = kit.Task([{"target": 2}], environment_factory=Counter)
    chat = family_chat(family, thinking=False)
    guided = chat.tokenized(play_fixed(task, task.train[0], lambda env, row: env.expert()))
    (sampled,) = play_scripts(task, [[chat.text(turn.tokens) for turn in guided.turns]], chat=chat)
    messages = [message for turn in guided.turns for message in (*turn.observation, as_message(turn.text))]
    shown = chat.turns(messages, messages[0]["tools"])
    assert guided.success and sampled.success
    for turns in (guided.turns, shown):
        assert [(t.context, t.tokens) for t in turns] == [(t.context, t.tokens) for t in sampled.turns]
    assert "Raise the count." in chat.decode(shown[0].context)


@pytest.mark.parametrize(
    ("family", "broken"), [("llama3_1", '{"name": "add", "parameters": {"a"'), ("qwen3_5_nothink", "<tool_call>\n<f")]
)
def test_a_malformed_call_in_another_dialect_is_no_final_answer(family, broken):
    (episode,) = play_scripts(tool_task(add), [[broken, "5"]], chat=family_chat(family))
    assert "malformed" in results(episode)[0]


@pytest.mark.parametrize("family", ["qwen3", "llama3_1", "smollm3"])
def test_the_ids_and_the_loss_mask_are_trls(family, tmp_path, monkeypatch):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer, chat_template_utils

    call = '{"name": "add", "parameters": {"a": 2, "b": 3}}' if family == "llama3_1" else ADD
    script, chat, tokenizer = [call, call, "It is 5."], family_chat(family, thinking=False), family_tokenizer(family)
    (episode,) = play_scripts(tool_task(add), [script], chat=chat)
    (sequence,) = sequences_of(episode, [True] * episode.length, 0)

    if family == "smollm3":
        # TRL turns this template down, as it shows no past calls, and knows no parser for it. Its loop needs neither.
        monkeypatch.setattr("trl.trainer.grpo_trainer.supports_tool_calling", lambda tokenizer: True)
        tokenizer.response_template = chat_template_utils.qwen3_template
    config = GRPOConfig(str(tmp_path), use_cpu=True, bf16=False, chat_template_kwargs={"enable_thinking": False})
    trainer = GRPOTrainer(
        tiny_model(tmp_path), lambda **_: [0], config, Dataset.from_list(ROWS), None, tokenizer, tools=[add]
    )
    replies = iter([*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id] for text in script)
    trainer._generate_single_turn = lambda *_, **__: ([next(replies)], None)
    trainer._sync_tool_dicts, trainer._async_tool_dicts = [{"add": add}], [{}]
    (prompt,), (completion,), (mask,), *_ = trainer._generate([ROWS[0]["prompt"]])

    assert sequence.ids == prompt + completion
    assert [target.position for target in sequence.targets] == [len(prompt) + at for at, on in enumerate(mask) if on]
