"""Tools and reasoning in Chat Completions, from a model whose answers are scripted."""

import json

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.serve.support import HELLO, UNIT, serving
from tests.text.families import FAMILIES, calling, tool
from tmcy import Pipeline

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": UNIT}}, tool("now")]
WEATHER = ("weather", {"unit": "°F"})
CALL = '<tool_call>\n{"name": "weather", "arguments": {"unit": "°F"}}\n</tool_call>'
FORCED = {"type": "function", "function": {"name": "weather"}}


def answer(served, **fields):
    """(reasoning, content, calls, finish reason), once the client has put the same together from a stream."""

    def summary(choice):
        message = choice.message
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]
        return getattr(message, "reasoning_content", None), message.content or None, calls, choice.finish_reason

    fields = {"model": "tiny", "messages": HELLO, "tools": TOOLS, "max_tokens": 300, "seed": 1} | fields
    state = ChatCompletionStreamState()
    for chunk in served.client.chat.completions.create(**fields, stream=True):
        state.handle_chunk(chunk)
    whole = summary(served.client.chat.completions.create(**fields).choices[0])
    assert summary(state.current_completion_snapshot.choices[0]) == whole
    return whole


@pytest.mark.parametrize("family", FAMILIES)
def test_a_whole_tool_loop_in_each_familys_format(scripted, family):
    served = scripted(family, reasoning_parser="auto")
    served.say(calling(WEATHER, reasoning_content="Hm."), after_result={"content": "It is warm."})
    assert answer(served) == ("Hm.", None, [WEATHER], "tool_calls")
    message = served.chat(tools=TOOLS).choices[0].message
    for call_id in (message.tool_calls[0].id, "call_" + "x" * 24):  # Mistral's templates take only 9 characters
        message.tool_calls[0].id = call_id
        turns = [*HELLO, message, {"role": "tool", "tool_call_id": call_id, "content": "sunny"}]
        assert served.chat(messages=turns, tools=TOOLS).choices[0].message.content == "It is warm."


def test_reasoning_is_never_searched_for_calls_and_stays_in_content_unless_asked(scripted):
    thought = f"Maybe {CALL}? No."
    scripted().say(f"<think>{thought}</think>I will not.")
    assert answer(scripted()) == (None, f"<think>{thought}</think>I will not.", [], "stop")
    assert answer(scripted(reasoning_parser="auto")) == (thought, "I will not.", [], "stop")


def test_with_a_reasoning_parser_every_message_and_delta_has_the_field(scripted):
    served = scripted(reasoning_parser="auto")
    served.say("Hi.")
    assert served.chat().choices[0].message.reasoning_content is None
    assert {chunk.choices[0].delta.reasoning_content for chunk in served.chat(stream=True)} == {None}


@pytest.mark.parametrize("role", ["ipython", "environment"])
def test_llamas_and_internlms_names_for_a_tools_turn(scripted, role):
    def prompt(role):
        turns = [*HELLO, calling(WEATHER), {"role": role, "content": {"sky": "sunny"}}]
        return scripted().post("/tokenize", messages=turns)["tokens"]

    assert prompt(role) == prompt("tool")


def test_the_pipelines_parser_stays_when_the_server_names_the_other(scripted):
    scripted().say("<think>Hm.</think>Hi.")
    base = scripted().pipe
    pipe = Pipeline(base.engine, base.tokenizer, base.chat_template, reasoning_parser="auto")
    with serving(pipe, tool_call_parser="hermes") as served:
        assert answer(served) == ("Hm.", "Hi.", [], "stop")


def test_harmonys_reasoning_is_always_apart(scripted):
    scripted("gpt-oss").say({"reasoning_content": "Hm.", "content": "Hi."})
    assert answer(scripted("gpt-oss")) == ("Hm.", "Hi.", [], "stop")


def test_parallel_calls_follow_prose_unless_turned_off(scripted):
    served = scripted()
    served.say(f'Wait.\n{CALL}\n<tool_call>{{"name": "now", "arguments": {{}}}}</tool_call>')
    assert answer(served) == (None, "Wait.", [WEATHER, ("now", {})], "tool_calls")
    assert answer(served, parallel_tool_calls=False)[2] == [WEATHER]


def test_xml_arguments_are_typed_by_the_schema(scripted):
    served, arguments = scripted("qwen3.5"), {"zip": "10115", "days": [3]}
    tools = [tool("f", {"zip": {"type": "string"}, "days": {"type": "array"}})]
    served.say(calling(("f", arguments)))
    assert answer(served, tools=tools)[2] == [("f", arguments)]


def test_long_arguments_stream_as_they_come_and_keep_a_raw_newline(scripted):
    served, text = scripted(), "\n".join(map(str, range(1000, 1045)))
    tools = [tool("write", {"text": {"type": "string"}})]
    served.say(f'<tool_call>{{"name": "write", "arguments": {{"text": "{text}"}}}}</tool_call>')
    assert answer(served, tools=tools)[2] == [("write", {"text": text})]
    cut = served.chat(tools=tools, max_tokens=200).choices[0]
    assert cut.finish_reason == "length" and cut.message.tool_calls[0].function.arguments.startswith('{"text": "1000')
    turns = [*HELLO, cut.message, {"role": "tool", "tool_call_id": cut.message.tool_calls[0].id, "content": "bad"}]
    assert served.chat(messages=turns, tools=tools).choices[0].finish_reason == "stop"  # a cut-off call is no 400


def test_with_a_response_format_the_model_may_call_or_answer(scripted):
    served, schema = scripted(), {"type": "json_schema", "json_schema": {"name": "unit", "schema": UNIT}}
    served.say(CALL)
    assert answer(served, response_format=schema)[2] == [WEATHER]
    served.say('{"unit": "C"}')
    assert answer(served, response_format=schema) == (None, '{"unit": "C"}', [], "stop")


@pytest.mark.parametrize(
    "choice", ["required", FORCED, {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [FORCED]}}]
)
def test_a_forced_call_comes_after_the_reasoning(scripted, choice):
    served = scripted(reasoning_parser="auto")
    served.say("<think>Let me see.</think>No tool is needed.")
    reasoning, content, calls, reason = answer(served, tools=TOOLS[:1], tool_choice=choice, parallel_tool_calls=False)
    assert (reasoning, content, reason) == ("Let me see.", None, "tool_calls")
    assert calls in ([WEATHER], [("weather", {"unit": "C"})])


def test_allowed_tools_leaves_the_others_in_the_prompt_and_uncalled(scripted):
    served, only_now = scripted(), {"mode": "auto", "tools": [{"type": "function", "function": {"name": "now"}}]}
    served.say(CALL)
    fields = {"tools": TOOLS, "tool_choice": {"type": "allowed_tools", "allowed_tools": only_now}, "max_tokens": 80}
    reply = served.chat(**fields)
    assert all(call.function.name == "now" for call in reply.choices[0].message.tool_calls or ())
    assert reply.usage.prompt_tokens == served.chat(tools=TOOLS).usage.prompt_tokens


def test_a_strict_tool_is_enforced_under_auto(scripted):
    served = scripted()
    served.say(CALL.replace("°F", "K"))
    assert answer(served)[2] == [("weather", {"unit": "K"})]
    strict = [{"type": "function", "function": {"name": "weather", "parameters": UNIT, "strict": True}}]
    assert answer(served, tools=strict)[2] in ([WEATHER], [("weather", {"unit": "C"})])


def test_with_none_the_tools_are_rendered_and_not_parsed(scripted):
    served = scripted()
    served.say(CALL)
    reply = served.chat(tools=TOOLS, tool_choice="none", extra_body={"skip_special_tokens": False})
    assert (reply.choices[0].message.content, reply.choices[0].message.tool_calls) == (CALL, None)
    assert reply.usage.prompt_tokens == len(served.pipe.chat_template.encode(HELLO, tools=TOOLS))


@pytest.mark.parametrize(
    ("keyword", "schema"),
    [
        ("uniqueItems", {"type": "array", "items": {"type": "string"}, "uniqueItems": True}),
        ("propertyNames", {"type": "object", "propertyNames": {"minLength": 2}}),
        ("pattern", {"type": "string", "pattern": "^(?=a).*$"}),
        ("format", {"type": "string", "format": "uuid4"}),
    ],
)
def test_what_cannot_be_enforced_is_relaxed_unless_the_tool_is_strict(scripted, keyword, schema):
    served, value = scripted(), {"array": ["a"], "object": {"ab": 1}, "string": "a"}[schema["type"]]
    served.say(calling(("odd", {"x": value})))
    assert answer(served, tools=[tool("odd", {"x": schema})], tool_choice="required")[2] == [("odd", {"x": value})]
    with pytest.raises(openai.BadRequestError, match=f"odd.*{keyword}"):
        served.chat(tools=[tool("odd", {"x": schema}, strict=True)], tool_choice="required")


def test_a_model_with_no_format_can_be_forced_to_call_or_be_given_a_parser(served):
    _, _, [(name, arguments)], reason = answer(served, tool_choice=FORCED)
    assert (name, reason) == ("weather", "tool_calls") and arguments in ({"unit": "C"}, {"unit": "°F"})
    with pytest.raises(openai.BadRequestError, match="--tool-call-parser"):
        served.chat(tools=TOOLS)
    with serving(served.pipe, tool_call_parser="qwen") as named:
        fields = {"response_format": {"type": "choice", "choice": [CALL]}, "parallel_tool_calls": False}
        assert answer(named, tools=TOOLS[:1], **fields)[3] == "tool_calls"
