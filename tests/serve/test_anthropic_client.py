"""The Messages API, through the official client."""

import anthropic
import pytest
from anthropic.types import Message

from tests.serve.support import HELLO, UNIT, serving
from tests.text.families import calling
from tmcy import ChatTemplateConfig, Pipeline
from tmcy.text.chat_template import ChatTemplate

TOOLS = [{"name": "weather", "input_schema": UNIT}]
CALL = '<tool_call>{"name": "weather", "arguments": {"unit": "°F"}}</tool_call>'


def messages_of(served, key="key"):
    return anthropic.Anthropic(base_url=served.url, api_key=key, max_retries=0).messages


def answer(served, **fields):
    """The message, once the client has put the same one together from a stream."""
    fields = {"model": "tiny", "messages": HELLO, "max_tokens": 300, "extra_body": {"seed": 1}} | fields
    with messages_of(served).stream(**fields) as stream:
        streamed = stream.get_final_message()
    whole = Message.model_validate(messages_of(served).with_raw_response.create(**fields).json())
    assert summary(streamed) == summary(whole) and streamed.usage.output_tokens == whole.usage.output_tokens
    return whole


def summary(message):
    keys = {"text": "text", "thinking": "thinking", "tool_use": "input"}
    return [(block.type, getattr(block, keys[block.type])) for block in message.content], message.stop_reason


def test_thinking_text_and_calls_are_blocks_and_go_back_as_one_turn(scripted):
    served = scripted()
    served.say(f"<think>Hm.</think>Wait.{CALL}", after_result="It is warm.")
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    fields = {"system": system, "tools": TOOLS, "thinking": {"type": "enabled", "budget_tokens": 1024}}
    first = answer(served, **fields)
    assert summary(first) == ([("thinking", "Hm."), ("text", "Wait."), ("tool_use", {"unit": "°F"})], "tool_use")

    result = {"type": "tool_result", "tool_use_id": first.content[2].id, "content": [{"type": "text", "text": "sunny"}]}
    history = [*HELLO, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = answer(served, messages=history, **fields)
    assert summary(second) == ([("text", "It is warm.")], "end_turn")
    turns = [
        {"role": "system", "content": "Be brief."},
        *HELLO,
        calling(("weather", {"unit": "°F"}), reasoning_content="Hm."),
        {"role": "tool", "content": "sunny"},
    ]
    tools = [{"type": "function", "function": {"name": "weather", "parameters": UNIT}}]
    expected = len(served.pipe.chat_template.encode(turns, tools=tools))
    assert second.usage.cache_read_input_tokens >= 64
    assert second.usage.input_tokens + second.usage.cache_read_input_tokens == expected
    assert messages_of(served).count_tokens(model="tiny", messages=history, **fields).input_tokens == expected


def test_each_way_to_stop_has_its_reason(scripted):
    served = scripted()
    served.say("One two three.")
    assert summary(answer(served, max_tokens=5)) == ([("text", "One t")], "max_tokens")
    stopped = answer(served, stop_sequences=["four", " thr"])
    assert (summary(stopped), stopped.stop_sequence) == (([("text", "One two")], "stop_sequence"), " thr")


def test_a_call_that_broke_off_is_not_handed_out_to_be_run(scripted):
    served, numbers = scripted(), " ".join(map(str, range(100, 130)))
    served.say(f'<tool_call>{{"name": "weather", "arguments": {{"unit": "{numbers}')
    message = messages_of(served).create(model="tiny", messages=HELLO, tools=TOOLS, max_tokens=300)
    assert summary(message) == ([("tool_use", {})], "end_turn")


def test_a_last_message_of_the_assistants_is_continued(scripted):
    served = scripted()
    served.say("One two three.")
    reply = answer(served, messages=[*HELLO, {"role": "assistant", "content": "One tw"}])
    assert summary(reply) == ([("text", "o three.")], "end_turn")


@pytest.mark.parametrize(
    "choice", [{"type": "any", "disable_parallel_tool_use": True}, {"type": "tool", "name": "weather"}]
)
def test_a_call_can_be_forced(scripted, choice):
    served = scripted()
    served.say("No.")
    [(kind, arguments)], reason = summary(answer(served, tools=TOOLS, tool_choice=choice))
    assert kind == reason == "tool_use" and arguments["unit"] in ("C", "°F")


def test_an_output_format_is_enforced(scripted):
    served = scripted()
    served.say('{"unit": "K"}')
    reply = answer(served, output_config={"format": {"type": "json_schema", "schema": UNIT}})
    assert "".join(reply.content[0].text.split()) in ('{"unit":"C"}', '{"unit":"°F"}')


def test_keys_and_limits_apply_and_errors_have_anthropics_shape(pipe):
    def refusal(key="key", **fields):
        with pytest.raises(anthropic.APIStatusError) as raised:
            messages_of(served, key).create(**{"model": "tiny", "messages": HELLO, "max_tokens": 1} | fields)
        assert raised.value.body["type"] == "error"
        return raised.value.status_code, *raised.value.body["error"].values()

    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    with serving(pipe, api_keys=["key"], max_body_bytes=10_000) as served:
        assert refusal(key="other")[:2] == (401, "authentication_error")
        assert refusal(model="gpt")[:2] == (404, "not_found_error")
        assert refusal(system="#" * 10_000)[:2] == (413, "request_too_large")
        assert refusal(system="#" * 3000, stream=True)[:2] == (400, "invalid_request_error")
        assert "messages.0.content.0: " in refusal(messages=[{"role": "user", "content": [image]}])[2]
        assert messages_of(served).count_tokens(model="tiny", messages=HELLO, system="#" * 3000).input_tokens > 3000


def test_claude_codes_billing_line_is_left_out_and_its_tool_search_is_read(scripted):
    def count(system, found):
        call = {"type": "tool_use", "id": "a", "name": "weather", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "a", "content": found}
        history = [*HELLO, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        return messages_of(scripted()).count_tokens(model="tiny", system=system, messages=history).input_tokens

    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cc_version=2;", "Be brief.")]
    found = [{"type": "tool_reference", "tool_name": "weather"}]
    assert count(system, found) == count("Be brief.", "The tool weather can be called.")


def test_an_effort_that_the_template_refuses_becomes_its_nearest(pipe):
    jinja = "{{ {'low': 'a', 'xhigh': 'a b c d'}[reasoning_effort] + '' }}{{ messages[0].content }}"
    template = ChatTemplate(pipe.tokenizer, ChatTemplateConfig(jinja=jinja))
    with serving(Pipeline(pipe.engine, pipe.tokenizer, template)) as served:
        counted = messages_of(served).count_tokens(model="tiny", messages=HELLO, output_config={"effort": "high"})
    assert counted.input_tokens == len(template.encode(HELLO, reasoning_effort="xhigh"))
