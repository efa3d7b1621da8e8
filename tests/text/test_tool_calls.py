import jsonschema
import pytest

from tmcy.text.tool_calls import BareCalls, TaggedCalls, ToolCall, call_schema, detect_parser

CALL = '{"name": "find", "arguments": {"text": "ö </tool_call> \\" }"}}'
FOUND = ToolCall("find", '{"text": "ö </tool_call> \\" }"}')
UNCHANGED = None


def parse(parser, pieces):
    parts = [part for piece in pieces for part in parser.push(piece)] + parser.finish()
    prose = "".join(part for part in parts if isinstance(part, str))
    return prose, [part for part in parts if isinstance(part, ToolCall)]


@pytest.mark.parametrize(
    ("kind", "text", "prose", "calls"),
    [
        (TaggedCalls, f"<tool_call>\n{CALL}\n</tool_call>", "", [FOUND]),
        (TaggedCalls, f"Well.\n<tool_call>{CALL}</tool_call>\n<tool_call>{CALL}</tool_call>\n", "Well.", [FOUND] * 2),
        (TaggedCalls, f"<tool_call>{CALL}</tool_call> Done <", " Done <", [FOUND]),
        (TaggedCalls, '<tool_call>{"name": "now"}', "", [ToolCall("now", "{}")]),
        (
            TaggedCalls,
            f"<tool_call>oops</tool_call><tool_call>{CALL}</tool_call>",
            "<tool_call>oops</tool_call>",
            [FOUND],
        ),
        (TaggedCalls, ' <tool_call>{"name": "find", "argu', UNCHANGED, []),
        (TaggedCalls, '<tool_call>{"name": "unknown"}</tool_call>', UNCHANGED, []),
        (TaggedCalls, "a < b <tool \n", UNCHANGED, []),
        (BareCalls, CALL.replace("arguments", "parameters"), "", [FOUND]),
        (BareCalls, f"\n<|python_tag|>{CALL}; {CALL}\n", "", [FOUND] * 2),
        (BareCalls, '{"name": "Ada", "age": 36}', UNCHANGED, []),
        (BareCalls, f"{CALL} is an example", UNCHANGED, []),
        (BareCalls, f" For example {CALL}", UNCHANGED, []),
    ],
)
def test_a_split_at_any_offset_gives_the_unstreamed_result(kind, text, prose, calls):
    splits = [[text[:offset], text[offset:]] for offset in range(len(text) + 1)]
    for pieces in [[text], list(text), *splits]:
        assert parse(kind({"find", "now"}), pieces) == (text if prose is UNCHANGED else prose, calls)


@pytest.mark.parametrize("kind", [TaggedCalls, BareCalls])
def test_prose_is_passed_on_at_once(kind):
    assert kind({"find"}).push("Hello") == ["Hello"]


def test_the_form_is_read_from_the_template():
    templates = ["in <tool_call> tags", "Environment: ipython", "{{ messages }}"]
    assert [detect_parser([template]) for template in templates] == ["hermes", "llama3", None]


def test_a_tools_references_to_its_own_definitions_survive_in_the_schema_of_a_call():
    parameters = {"properties": {"unit": {"$ref": "#/$defs/unit"}}, "$defs": {"unit": {"enum": ["C", "F"]}}}
    validator = jsonschema.Draft202012Validator(call_schema({"now": None, "weather": parameters}))
    assert validator.is_valid({"name": "weather", "arguments": {"unit": "C"}})
    assert validator.is_valid({"name": "now", "arguments": {}})
    assert not validator.is_valid({"name": "weather", "arguments": {"unit": "K"}})
    assert not validator.is_valid({"name": "now", "arguments": {"unit": "C"}})
