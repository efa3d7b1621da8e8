"""The Responses API, through the official client."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.serve.support import HELLO, UNIT, events_of
from tests.text.families import calling

TOOLS = [{"type": "function", "name": "weather", "parameters": UNIT, "strict": True}]
CHAT_TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": UNIT, "strict": True}}]
WEATHER = ("weather", {"unit": "°F"})


def summary(response):
    return [
        (item.name, json.loads(item.arguments)) if item.type == "function_call" else (item.type, item.content[0].text)
        for item in response.output
    ]


def test_reasoning_text_and_calls_are_items_and_go_back_as_one_turn(scripted):
    served = scripted()
    call = '<tool_call>{"name": "weather", "arguments": {"unit": "°F"}}</tool_call>'
    served.say(f"<think>Hm.</think>Wait.{call}", after_result="It is warm.")
    fields = {"model": "tiny", "tools": TOOLS, "instructions": "Be brief."}
    first = served.client.responses.create(input="Hello", **fields)
    assert summary(first) == [("reasoning", "Hm."), ("message", "Wait."), WEATHER]
    assert (first.status, first.usage.output_tokens_details.reasoning_tokens) == ("completed", 3)

    result = {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "sunny"}
    items = [{"role": "developer", "content": "Be kind."}, {"role": "user", "content": "Hello"}, *first.output, result]
    second = served.client.responses.create(input=items, **fields)
    turns = [
        {"role": "system", "content": "Be brief.\n\nBe kind."},
        {"role": "user", "content": "Hello"},
        calling(WEATHER, reasoning_content="Hm."),
        {"role": "tool", "content": "sunny"},
    ]
    expected = len(served.pipe.chat_template.encode(turns, tools=CHAT_TOOLS))
    assert (second.output_text, second.usage.input_tokens) == ("It is warm.", expected)
    assert served.client.responses.input_tokens.count(input=items, **fields).input_tokens == expected


def test_every_event_has_the_clients_shape_and_they_add_up_to_the_response(scripted):
    served = scripted()
    served.say('<think>Hm.</think>Wait.<tool_call>{"name": "weather", "arguments": {"unit": "°F"}}</tool_call>')
    body = {"model": "tiny", "input": "Hello", "tools": TOOLS}
    events = events_of(served.http.post("/v1/responses", json=body | {"stream": True}))
    adapter = pydantic.TypeAdapter(ResponseStreamEvent)
    assert [adapter.validate_python(event).sequence_number for event in events] == list(range(len(events)))
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", "response.completed")
    deltas = ["".join(e["delta"] for e in events if "delta" in e and e["output_index"] == i) for i in range(3)]
    assert deltas == ["Hm.", "Wait.", '{"unit": "°F"}']
    with served.client.responses.stream(**body) as stream:
        streamed = stream.get_final_response()
    assert summary(streamed) == summary(Response.model_validate(served.post("/v1/responses", **body)))


def test_a_namespaced_custom_tool_streams_and_its_grammar_is_shown(scripted):
    served = scripted()
    served.say(calling(("files__patch", {"input": "+a\n"})))
    grammar = {"type": "grammar", "syntax": "regex", "definition": "[+-].*"}
    patch = {"type": "custom", "name": "patch", "description": "Edits.", "format": grammar}
    tools = [{"type": "namespace", "name": "files", "description": "On disk.", "tools": [patch]}]
    body = {"model": "tiny", "input": "Hello", "tools": tools, "stream": True}
    events = events_of(served.http.post("/v1/responses", json=body))
    *_, delta, done, _, last = map(pydantic.TypeAdapter(ResponseStreamEvent).validate_python, events)
    [call] = last.response.output
    assert (call.type, call.namespace, call.name, call.status) == ("custom_tool_call", "files", "patch", "completed")
    assert delta.delta == done.input == call.input == "+a\n"

    text = {"type": "string", "description": "Text in this regex grammar:\n[+-].*"}
    parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    function = {"name": "files__patch", "description": "On disk.\n\nEdits.", "parameters": parameters}
    prompt = served.pipe.chat_template.encode(HELLO, tools=[{"type": "function", "function": function}])
    assert last.response.usage.input_tokens == len(prompt)


def test_web_search_beside_other_tools_is_left_out_and_the_operator_is_told_once(scripted, caplog):
    served = scripted(max_queue=7)  # a server that has yet to log anything
    served.say("Hi.")
    plain, *searching = (
        served.client.responses.create(model="tiny", input="Hello", tools=TOOLS + [{"type": "web_search"}] * count)
        for count in (0, 1, 1)
    )
    for response in searching:
        assert (response.tools, response.usage.input_tokens) == (plain.tools, plain.usage.input_tokens)
    assert caplog.text.count("web_search is left out") == 1


def test_a_format_is_enforced_after_the_reasoning(scripted):
    class Reading(pydantic.BaseModel):
        warm: bool

    served = scripted()
    served.say('<think>Hm.</think>{"warm": maybe}')
    response = served.client.responses.parse(model="tiny", input="Hello", text_format=Reading, max_output_tokens=200)
    assert isinstance(response.output_parsed, Reading) and summary(response)[0] == ("reasoning", "Hm.")


def test_a_named_tool_is_forced(scripted):
    served = scripted()
    served.say("No.")
    choice = {"type": "function", "name": "weather"}
    response = served.client.responses.create(model="tiny", input="Hello", tools=TOOLS, tool_choice=choice)
    assert [item.name for item in response.output] == ["weather"]


def test_an_answer_that_is_cut_short_is_incomplete(scripted):
    served = scripted()
    served.say("One two three.")
    *_, last = served.client.responses.create(model="tiny", input="Hello", max_output_tokens=5, stream=True)
    assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    assert (last.response.output_text, last.response.output[0].status) == ("One t", "incomplete")


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id needs stored state"),
        ({"background": True}, "background needs stored state"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "not 'item_reference'"),
        ({"tools": [{"type": "web_search"}]}, "tools.0.type"),
        ({"tools": [*TOOLS, {"type": "file_search"}]}, "not 'file_search'"),
        ({"tools": [*TOOLS, {"type": "custom", "name": "weather"}]}, "two tools have one name: 'weather'"),
        ({"top_logprobs": 2}, "logprobs"),
    ],
)
def test_what_the_server_cannot_do_is_refused_by_name(served, fields, complaint):
    with pytest.raises(openai.BadRequestError, match=complaint):
        served.client.responses.create(**{"model": "tiny", "input": "Hello"} | fields)
