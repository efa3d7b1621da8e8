import json

import pytest

from tests.text.families import FAMILIES, OBJECT, Family, Model, calling, parse, tool
from tmcy.text.parsing import ToolUse

TOOLS = [tool("find", {"text": {"type": "string"}})]
PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ m.tools or '' }}{% endfor %}[assistant]"
RESULTS = [{"role": "tool", "tool_call_id": f"call0000{index}", "content": f"result {index}"} for index in (1, 0)]
LOOP = [*Model.QUESTION, calling(("find", '{"text": "a"}'), ("find", {"text": "b"})), *RESULTS]


def rendered(model, messages):
    return model.template.render(model.format.history(messages, TOOLS), tools=TOOLS)


@pytest.mark.parametrize(
    "call",
    [f"<calls><tool_call>{OBJECT}</tool_call></calls>", "<tool_call>{{ f.name }}({{ a|tojson }})</tool_call>"],
)
def test_a_template_whose_calls_no_format_reads_gets_none(tagged, call):
    model = Model(tagged, Family("", call).template)
    assert model.format.tool_call_parser is None
    with pytest.raises(ValueError, match="no known form of tool call"):
        model.plan(ToolUse(TOOLS))


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("Call in <tool_call> tags.", "hermes"),
        ("Write <tool_call><function=f><parameter=p>", "qwen_xml"),
        ("Environment: ipython", "llama3"),
        ("Give <|tool_call|> and a JSON list.", "granite"),
        ("<|tool|><|/tool|>", "phi4"),
        ("", None),
    ],
)
def test_a_template_that_renders_no_calls_is_judged_by_its_instructions(untagged, instruction, expected):
    assert Model(untagged, instruction + PLAIN).format.tool_call_parser == expected


def test_parsers_can_be_named(untagged):
    model = Model(untagged, PLAIN, tool_call_parser="qwen2d5", reasoning_parser="deepseek-r1")
    text = '<think>Hm.</think><tool_call>{"name": "find"}</tool_call>'
    assert parse(model.plan(ToolUse(TOOLS)), [text]) == ("Hm.", "", [("find", {})])
    with pytest.raises(ValueError, match="tool_call_parser must be one of"):
        Model(untagged, PLAIN, tool_call_parser="other")


def test_only_formats_with_channels_split_reasoning_unasked(tagged):
    unasked = {name for name, family in FAMILIES.items() if Model(tagged, family.template).format.splits_reasoning}
    assert unasked == {"gpt-oss", "glimmer"}


def test_call_ids_fit_a_template_that_wants_nine_characters(tagged):
    mistral, hermes = (Model(tagged, FAMILIES[name].template) for name in ("mistral-3.2", "hermes"))
    assert (len(mistral.format.new_call_id()), len(hermes.format.new_call_id())) == (9, 29)
    loop = json.loads(json.dumps(LOOP).replace("call0000", "toolu_0123456789"))
    _, turn, *results = mistral.format.history(loop)
    assert [call["id"] for call in turn["tool_calls"]] == [result["tool_call_id"] for result in results[::-1]]
    assert turn["tool_calls"][0]["id"] in rendered(mistral, loop)
    assert hermes.format.history(loop) == loop


def test_each_call_gets_its_own_turn_where_a_template_takes_only_one(tagged):
    call = '[assistant]\n{"name": "find", "parameters": {"text": "%s"}}<eos>'
    expected = f"{call % 'a'}[tool]result 0{call % 'b'}[tool]result 1[assistant]\n"
    assert rendered(Model(tagged, FAMILIES["llama3"].template), LOOP).endswith(expected)


def test_earlier_reasoning_goes_where_the_template_looks(tagged):
    model = Model(tagged, FAMILIES["gpt-oss"].template.replace("reasoning_content", "thinking"))
    assert "analysis<|message|>Hm." in rendered(
        model, [*Model.QUESTION, calling(("find", {}), reasoning_content="Hm.")]
    )


def test_internlm_is_shown_its_tools_calls_and_results_although_its_template_knows_none(tagged):
    listed = json.dumps([TOOLS[0]["function"]])
    call = '<|action_start|><|plugin|>\n{"name": "find", "parameters": {"text": "%s"}}<|action_end|>'
    assert rendered(Model(tagged, PLAIN), LOOP) == (
        f"[system name=<|plugin|>]{listed}[user]Why?[assistant]{call % 'a'}\n{call % 'b'}"
        "[environment name=<|plugin|>]result 1[environment name=<|plugin|>]result 0[assistant]"
    )


def test_phi4_gets_its_tools_in_the_system_message(untagged):
    text = rendered(Model(untagged, "{# <|/tool|> #}" + PLAIN), [{"role": "system", "content": "Be brief."}, *LOOP])
    assert text.startswith("[system]Be brief." + json.dumps([TOOLS[0]["function"]]))
    assert '[assistant]<|tool_call|>[{"name": "find", "arguments": {"text": "a"}},{"name"' in text


def test_deepseek_is_told_of_its_tools_where_the_template_does_not(tagged):
    model = Model(tagged, FAMILIES["deepseek-v3.1"].template.replace("{{ tools|tojson }}", ""))
    system = rendered(model, [{"role": "system", "content": "Be brief."}, *LOOP]).partition("[user]")[0]
    assert system.startswith("[system]Be brief.") and '"name": "find"' in system
    assert parse(model.plan(ToolUse([tool("NAME")])), [system])[2] == [("NAME", {"KEY": "VALUE"})]
