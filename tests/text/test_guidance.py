import json
import random

import jsonschema
import pytest

from tests.text.families import FAMILIES, TAGS, Model, calling, parse, tool
from tmcy.text.parsing import ToolUse

PROPERTIES = {
    "count": {"type": "integer", "minimum": 1, "maximum": 9},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "sizes": {"type": "array", "items": {"$ref": "#/$defs/size"}, "maxItems": 2},
    "text": {"type": "string"},
    "unit": {"$ref": "#/$defs/unit"},
    "zip": {"type": "string", "pattern": "^[0-9]{2}$"},
}
DEFINITIONS = {"$defs": {"unit": {"enum": ["cm", "c m", "尺"]}, "size": {"enum": [1, 20]}}}
CLOSED = {"strict": True, "additionalProperties": False}
TOOLS = [tool("find", PROPERTIES, ["count", "unit"], **CLOSED, **DEFINITIONS), tool("find_all", **CLOSED)]
GOOD = {"count": 3, "note": None, "sizes": [20], "text": 'a "b"\n<c>', "unit": "c m"}
ANSWER_SCHEMA = {"type": "object", "properties": {"name": {"enum": ["Ada"]}}, "required": ["name"], **CLOSED}
ANSWER = {"type": "json_schema", "json_schema": {"schema": ANSWER_SCHEMA}}
NAMED = {"type": "function", "function": {"name": "find"}}
SPELT_OUT = ["hermes", "qwen3.5", "llama3", "gemma4", "deepseek-v3.2", "glimmer"]
CASES = [("tagged", name) for name in FAMILIES] + [("untagged", name) for name in SPELT_OUT]


@pytest.fixture(params=CASES, ids="-".join)
def case(request):
    vocabulary, family = request.getfixturevalue(request.param[0]), FAMILIES[request.param[1]]
    return Model(vocabulary, family.template, reasoning_parser="auto"), family


def test_grammars_begin_after_the_reasoning_and_allow_what_tool_choice_does(case):
    model, family = case
    turns = {
        "call": calling(("find", GOOD)),
        "other": calling(("find_all", {})),
        "bad call": calling(("find", GOOD | {"count": 10})),
        "text": {"role": "assistant", "content": "Hello <b>.\n"},
        "json": {"role": "assistant", "content": '{"name": "Ada"}'},
    }
    if not family.has_one_call:
        turns["both"] = calling(("find", GOOD), ("find_all", {}))
    calls, any_text = (
        {"call", "other", "both"} & turns.keys(),
        {"text"} if family.parser == "llama3" else {"text", "json"},
    )
    for arguments, expected in [
        ([ToolUse(TOOLS, "required")], calls),
        ([ToolUse(TOOLS, NAMED), ANSWER], {"call"}),
        ([ToolUse(TOOLS)], calls | any_text),
        ([ToolUse(TOOLS, parallel=False), ANSWER], {"call", "other", "json"}),
        ([ToolUse(TOOLS, "none"), ANSWER], {"json"}),
    ]:
        plan = model.plan(*arguments)
        for more in ({}, {"reasoning_content": "Hm, {a} <b>."}):
            assert {name for name, turn in turns.items() if model.accepts(plan, model.written(turn | more))} == expected


def test_whatever_a_grammar_allows_parses_to_valid_calls(case):
    model, family = case
    plan, rng = model.plan(ToolUse(TOOLS, "required")), random.Random(0)
    hints = [*'"}]),', "</parameter>", "</atem:parameter>", "</｜DSML｜parameter>", "<eos>", "12", "<eos>"]
    hints += [tag for tag in TAGS if tag in family.template]
    schemas = {entry["function"]["name"]: entry["function"]["parameters"] for entry in TOOLS}
    for _ in range(3):
        text = model.wander(plan, rng, hints)
        _, content, calls = parse(plan, [text])
        assert calls and not content, text
        for name, arguments in calls:
            jsonschema.validate(arguments, schemas[name])


def test_reasoning_that_the_prompt_opened_must_be_closed_first(tagged):
    model = Model(tagged, FAMILIES["hermes"].template)
    call = model.written(calling(("find", GOOD)))
    thinking, done = (model.plan(ToolUse(TOOLS, "required"), prefill=text) for text in ("<think>\n", "<think></think>"))
    assert model.accepts(thinking, f"Maybe {call}?\n</think>\n\n{call}") and not model.accepts(thinking, call)
    assert model.accepts(done, call) and not model.accepts(done, f"<think>Hm.</think>{call}")


def test_no_grammar_is_added_where_none_is_needed(tagged):
    model = Model(tagged, FAMILIES["hermes"].template)
    assert model.plan(ToolUse([tool("find")])).response_format is None
    assert model.plan(None, ANSWER, prefill="<think>").response_format is ANSWER  # the content has to be the JSON


def test_a_model_without_a_format_is_forced_to_write_one_bare_call(untagged):
    model = Model(untagged, "{{ messages[0].content }}:")
    plan, text = model.plan(ToolUse(TOOLS, "required")), json.dumps({"name": "find", "arguments": GOOD})
    assert model.accepts(plan, text) and not model.accepts(plan, f"{text}; {text}")
    assert parse(plan, [text]) == (None, "", [("find", GOOD)])


@pytest.mark.parametrize("name", ["hermes", "qwen3.5", "gpt-oss"])
@pytest.mark.parametrize(
    ("schema", "value", "keyword"),
    [
        ({"type": "object", "propertyNames": {"maxLength": 3}}, {"a": 1}, "propertyNames"),
        ({"type": "array", "uniqueItems": True}, [1], "uniqueItems"),
        ({"type": "string", "pattern": "^(?!x).*$"}, "a", "pattern"),
        ({"type": "string", "format": "path"}, "a", "format"),
        ({"type": "array", "items": {"type": "string", "format": "uuid4"}}, ["a"], "format"),
    ],
)
def test_what_cannot_be_enforced_is_relaxed_unless_the_tool_is_strict(tagged, name, schema, value, keyword):
    model, properties = Model(tagged, FAMILIES[name].template), {"odd": schema, "pattern": PROPERTIES["count"]}
    plan = model.plan(ToolUse([tool("find", properties, properties)], NAMED))
    for count in (3, 10):
        assert model.accepts(plan, model.written(calling(("find", {"odd": value, "pattern": count})))) == (count == 3)
    strict = model.plan(ToolUse([tool("find", properties, properties, strict=True)]))
    with pytest.raises(ValueError, match=f"tool 'find'.*{keyword}"):
        model.compiler.matcher(strict.response_format)


def test_a_schema_that_cannot_be_compiled_at_all_is_still_forced(tagged):
    model = Model(tagged, FAMILIES["hermes"].template)
    plan = model.plan(ToolUse([tool("find", {"a": {"$ref": "#/$defs/gone"}})], NAMED))
    assert model.accepts(plan, model.written(calling(("find", {"a": 1})))) and not model.accepts(plan, "No.")


def test_a_strict_rule_across_tagged_arguments_is_refused(tagged):
    with pytest.raises(ValueError, match="tool 'find'.*'minProperties'"):
        Model(tagged, FAMILIES["glm-4.7"].template).plan(ToolUse([tool("find", strict=True, minProperties=1)]))


@pytest.mark.parametrize("name", ["hermes", "qwen3.5"])
def test_hundreds_of_tools_can_be_forced(tagged, name):
    model = Model(tagged, FAMILIES[name].template)
    tools = [
        tool(f"tool_{n}", {f"a{n}": {"type": "integer", "maximum": n}, "b": {"type": "string"}}) for n in range(300)
    ]
    plan = model.plan(ToolUse(tools, "required"))
    assert model.accepts(plan, model.written(calling(("tool_299", {"a299": 299, "b": "c"}))))


def junk(rng, depth=4):
    keys = ["type", "properties", "required", "enum", "const", "anyOf", "oneOf", "$ref", "$defs", "pattern", "a", ""]
    if depth and rng.random() < 0.7:
        values = [junk(rng, depth - 1) for _ in range(rng.randrange(4))]
        return values if rng.random() < 0.3 else {rng.choice(keys): value for value in values}
    return rng.choice([None, True, False, 1, "", "a", "string", "null", "#", "#/properties/a", "(", "<tool_call>"])


@pytest.mark.parametrize("name", ["hermes", "qwen3.5", "gemma4"])
def test_any_schema_is_forced_if_it_is_not_strict_and_otherwise_at_worst_refused(tagged, name):
    model, rng = Model(tagged, FAMILIES[name].template), random.Random(0)
    for _ in range(30):
        properties, more = {"a": junk(rng), "b": junk(rng)}, {"anyOf": junk(rng)} if rng.random() < 0.2 else {}
        loose, strict = (ToolUse([tool("find", properties, "a", flag, **more)], NAMED) for flag in (False, True))
        assert model.compiler.matcher(model.plan(loose).response_format)
        try:
            model.compiler.matcher(model.plan(strict).response_format)
        except ValueError as error:
            assert "'find'" in str(error)
