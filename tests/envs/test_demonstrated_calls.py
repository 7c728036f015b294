"""Tool conversations as people save them teach what the plain one does."""

import json

import pytest
from datasets import Dataset

import kit
from tests.envs.test_tools import add, tool_task
from tests.scripted import family_chat


def weather(city: str | None, days: int = 1) -> str:
    """Tell the weather.

    Args:
        city: Where, or null for here.
        days: How far ahead.
    """
    return "cold"


def user(text):
    return {"role": "user", "content": text}


def reply(text, *calls, **others):
    return {"role": "assistant", "content": text} | ({"tool_calls": list(calls)} if calls else {}) | others


def call(name="weather", id="a", **arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(content, id="a", **others):
    return {"role": "tool", "tool_call_id": id, "content": content} | others


QUESTION, CALLING = user("Oslo?"), reply("", call(city="Oslo"))
REST = [result("cold", name="weather"), reply("Cold.")]
WRITTEN, WRAPPED = kit.envs.tool_call("weather", city="Oslo"), "<tool_response>\ncold\n</tool_response>"
CHAT = [QUESTION, CALLING, *REST]


def taught(demonstrations, family="qwen3"):
    """The context and the text of each reply of the first."""
    shown, chat = tool_task(add, weather, demonstrations=demonstrations).demonstrations[0], family_chat(family)
    return [(chat.decode(turn.context), turn.text) for turn in chat.turns(shown["messages"], shown["tools"])]


def calling(calls):
    return [[QUESTION, reply("", tool_calls=calls), *REST]]


SAVED = {
    "a prompt beside the chat": lambda: [{"prompt": "Oslo?", "messages": CHAT}],
    "a chat prompt beside the chat": lambda: [{"prompt": [QUESTION], "messages": CHAT}],
    "a prompt that holds the call": lambda: [{"prompt": CHAT[:3], "messages": CHAT}],
    "a completion with no content": lambda: [
        {"prompt": [QUESTION], "completion": [{"role": "assistant", "tool_calls": CALLING["tool_calls"]}, *REST]}
    ],
    "arguments as text": lambda: calling([{"function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}]),
    "calls as text": lambda: calling(json.dumps(CALLING["tool_calls"])),
    "LangChain's": lambda: calling([{"name": "weather", "args": {"city": "Oslo"}, "id": "a", "type": "tool_call"}]),
    "Llama's": lambda: calling([{"name": "weather", "parameters": {"city": "Oslo"}}]),
    "Arrow's nulls": lambda: Dataset.from_list(
        [{"messages": CHAT}, {"messages": [user("Sum?"), reply("", call("add", a=1, b=2), call(city="a", days=2))]}]
    ),
    "calls in the content": lambda: [[QUESTION, reply(WRITTEN), *REST]],
    "the call in both places": lambda: [[QUESTION, CALLING | {"content": WRITTEN}, *REST]],
    "a result as the user's": lambda: [[QUESTION, reply(WRITTEN), user(WRAPPED), REST[1]]],
    "a result in tags": lambda: [[QUESTION, CALLING, result(WRAPPED), REST[1]]],
    "a result with no name": lambda: [[QUESTION, CALLING, result("cold"), REST[1]]],
}


@pytest.mark.parametrize("family", ["qwen3", "gptoss"])
@pytest.mark.parametrize("layout", SAVED)
def test_every_layout_teaches_the_call_and_the_answer(layout, family):
    plain = taught([CHAT], family)
    assert ('{"city": "Oslo"}' in plain[0][1], "Cold." in plain[1][1]) == (True, True)
    assert taught(SAVED[layout](), family) == plain


def test_a_prompt_that_is_the_last_question_keeps_the_earlier_ones():
    chat = [user("Hi"), reply("Hello."), *CHAT]
    assert taught([{"prompt": "Oslo?", "messages": chat}]) == taught([chat])


def test_a_chat_that_ends_in_a_call_keeps_it_through_load_rows():
    chats = [[QUESTION, reply("Checking.", call(city="Oslo"))], [user("Hi"), reply("Hello.")]]
    ((_, text),) = taught(kit.load_rows(chats))
    assert text == "Checking.\n" + kit.envs.tool_call("weather", city="Oslo")


def test_results_take_the_order_of_their_calls():
    both = reply("", call(id="a", city="Rome"), call(id="b", city="Oslo"))
    context, _ = taught([[QUESTION, both, result("icy", "b"), result("warm", "a"), REST[1]]])[-1]
    assert context.index("warm") < context.index("icy")


@pytest.mark.parametrize("data", [["Oslo", "Rome"], {"value": "cold", "degrees": 3}, [{"text": "cold", "day": 1}]])
def test_data_in_a_result_reads_as_a_live_tools_does(data):
    context, _ = taught([[QUESTION, CALLING, result(data), REST[1]]])[-1]
    assert str(data) in context


@pytest.mark.parametrize("mark", [{"weight": 0}, {"loss": False}])
def test_a_reply_without_weight_is_context_alone(mark):
    (context, text), _ = taught([[QUESTION, reply("", call("forecast"), **mark), result("No such tool."), *CHAT[1:]]])
    assert ("forecast" in context, "weather" in text) == (True, True)


def test_a_reply_that_follows_another_is_kept():
    assert [text for _, text in taught([[QUESTION, reply("Hm."), reply("Cold.")]])] == ["Hm.", "Cold."]


def test_a_required_null_stays():
    assert '{"city": null}' in taught(calling([call(city=None)]))[0][1]


@pytest.mark.parametrize(
    ("written", "message"),
    [
        (call("forecast"), 'Demonstration 1 calls "forecast", and its tools are "add" and "weather"'),
        (call(town="Oslo"), r"calls weather with \['town'\], but it takes \['city'"),
        (call("add", a=1), r"needs \['a', 'b'\]"),
        ({"name": "weather", "kwargs": {"city": "Oslo"}}, "is no tool call"),
        ({"name": "weather", "arguments": "city=Oslo"}, "is no tool call"),
        ("weather", "is no tool call"),
    ],
)
def test_a_call_that_could_not_run_is_refused(written, message):
    with pytest.raises(kit.KitError, match=message):
        taught(calling([written]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (kit.envs.tool_call("forecast"), 'calls "forecast"'),
        ('<tool_call>{"name": "weather", </tool_call>', "malformed"),
    ],
)
def test_a_call_in_the_content_is_checked_too(text, message):
    with pytest.raises(kit.KitError, match=message):
        taught([[QUESTION, reply(text), *REST]])
    assert len(taught([[QUESTION, reply(text, weight=0), result("Error."), *CHAT[1:]]])) == 2


@pytest.mark.parametrize("family", ["gptoss", "llama3_1"])
def test_a_second_call_that_the_template_cannot_show_is_refused(family):
    both = reply("", call(id="a", city="Rome"), call(id="b", city="Oslo"))
    with pytest.raises(kit.KitError, match="takes one tool call a reply"):
        taught([[QUESTION, both, result("warm", "a"), result("icy", "b"), REST[1]]], family)


@pytest.mark.parametrize(
    "results",
    [
        [{"role": "tool", "name": "add", "content": "three"}, {"role": "tool", "name": "weather", "content": "warm"}],
        [
            user(f'<tool_response>{{"name": "{name}", "content": "{text}"}}</tool_response>')
            for name, text in (("add", "three"), ("weather", "warm"))
        ],
    ],
)
def test_results_without_ids_find_their_calls_by_name(results):
    context, _ = taught([[QUESTION, reply(WRITTEN + kit.envs.tool_call("add", a=1, b=2)), *results, REST[1]]])[-1]
    assert context.index("\nwarm\n") < context.index("\nthree\n")


def test_a_thinking_tag_in_an_argument_is_text():
    written, listed = reply(kit.envs.tool_call("weather", city="</think>")), reply("", call(city="</think>"))
    assert taught([[QUESTION, written, *REST]], "smollm3") == taught([[QUESTION, listed, *REST]], "smollm3")


def test_a_chat_that_ends_in_a_call_has_its_answer(capsys):
    assert "Oslo" in taught([[QUESTION, CALLING]])[0][1]
    assert "no answer" not in "".join(capsys.readouterr())


def test_written_calls_keep_their_ids_and_a_draft_in_an_opened_thought_is_none():
    calls = [json.dumps({"id": city, "name": "weather", "arguments": {"city": city}}) for city in ("Rome", "Oslo")]
    text = f"{kit.envs.tool_call('draft')} No.</think>" + "".join(f"<tool_call>{own}</tool_call>" for own in calls)
    context, _ = taught([[QUESTION, reply(text), result("icy", "Oslo"), result("warm", "Rome"), REST[1]]])[-1]
    assert context.index("warm") < context.index("icy")


@pytest.mark.parametrize(
    ("turns", "message"),
    [
        ([reply(f"{WRITTEN}{WRAPPED}Cold.")], "each result a message of its own"),
        ([reply(WRITTEN.replace("}}", '}}{"name": "add"}')), *REST], "tags of its own"),
        ([reply(f"{WRAPPED}Cold.", call(city="Oslo"))], "each result a message of its own"),
        ([reply(WRITTEN.replace("</tool_call>", '{"name": "add", "arguments": {}}'))], "tags of its own"),
        ([reply("", call(id="a", city="A"), call(id="b", city="B")), REST[0], *REST], 'Mend each "tool_call_id"'),
        ([reply(WRITTEN, call(city="Rome")), *REST], "differ from"),
        ([CALLING, REST[1]], "0 tool results after a reply with 1 calls"),
        ([CALLING, user("cold"), REST[1]], 'with the role "tool"'),
        ([reply('{"name": "weather", "arguments": {"city": "Oslo"}}'), *REST], "1 tool results after a reply with 0"),
        ([CALLING, REST[0], *REST], "2 tool results"),
        ([reply(None, function_call=call()["function"]), *REST], 'Write it as "tool_calls"'),
    ],
)
def test_calls_and_results_that_do_not_pair_up_are_refused(turns, message):
    with pytest.raises(kit.KitError, match=message):
        taught([[QUESTION, *turns]])
