"""Tool calls and reasoning in the pipeline's responses. The formats themselves are tested in tests/text."""

import json

import pytest

from tests.pipeline.support import saying
from tests.support.serving import SMALL
from tmcy import ChatTemplateConfig, GenerationConfig, Response, pipeline

TEMPLATE = """{% for tool in tools or () %}{{ tool.function.name }}{% endfor %}
{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}{% for call in message.tool_calls or () %}<tool_call>
{{ {"name": call.function.name, "arguments": call.function.arguments} | tojson }}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{{ "<think>" if think else "<think></think>" }}{% endif %}"""
SCHEMA = {"properties": {"city": {"const": "Köln"}}, "required": ["city"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
FORCED = {"tools": TOOLS, "tool_choice": TOOLS[0]}


@pytest.fixture(scope="module")
def hermes(tiny_chat):
    template = ChatTemplateConfig(jinja=TEMPLATE)
    with pipeline(tiny_chat.path, SMALL | {"device": "cpu"}, template, reasoning_parser="auto") as opened:
        yield opened


def joined(pieces):
    whole = Response("", 0, 0)
    for piece in pieces:
        assert piece.finish_reason or not piece.tool_calls
        whole.extend(piece)
    return whole


def test_a_call_is_parsed_whole_or_streamed_and_enters_the_conversation(hermes):
    session = hermes.chat("Weather?", **FORCED)
    for response in (session.response, joined(hermes.stream_infer("Weather?", **FORCED))):
        (call,) = response.tool_calls
        assert (call.name, json.loads(call.arguments), response.content) == ("weather", {"city": "Köln"}, "")
        assert "<tool_call>" in response.text and response.finish_reason == "stop"
    result = {"role": "tool", "tool_call_id": session.response.tool_calls[0].id, "content": "Rain"}
    hermes.chat([result], session, saying("Wet"))
    assert session.messages[-1] == {"role": "assistant", "content": "Wet"}
    assert hermes.chat_template.render(session.messages).count('"arguments": {"city": "Köln"}') == 1


def test_reasoning_that_the_prompt_opens_is_split_off(hermes):
    [mark] = hermes.tokenizer.encode("#")
    config = GenerationConfig(logit_bias={mark: 100}, max_new_tokens=3)
    for response in (hermes("Hi", config, think=True), joined(hermes.stream_infer("Hi", config, think=True))):
        assert (response.text, response.reasoning_content, response.content) == ("###", "###", "")
    assert hermes("Hi", config).content == "###"


def test_a_model_with_no_known_format_still_takes_tools_and_can_be_forced(pipe):
    plain = pipe("Hi", saying("ok"), tools=TOOLS)
    assert (plain.text, plain.content, plain.tool_calls) == ("ok", None, [])
    assert [call.name for call in pipe("Hi", **FORCED).tool_calls] == ["weather"]
    assert "no known form" in pipe("Hi", tools=TOOLS, tool_choice="auto").error_message
    assert "only in a conversation" in pipe([5, 6], **FORCED).error_message


def test_an_unknown_parser_is_refused_before_the_model_loads():
    with pytest.raises(ValueError, match="tool_call_parser must be one of"):
        pipeline("no such directory/at all", tool_call_parser="hermez")
