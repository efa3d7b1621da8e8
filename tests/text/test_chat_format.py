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


def said(*texts):
    """Turns whose texts start with their roles' initials."""
    roles = {"s": "system", "u": "user", "a": "assistant"}
    return [{"role": roles[text[0]], "content": text} for text in texts]


def refusing(condition):
    return "{% for m in messages if " + condition + " %}{{ raise_exception('no') }}{% endfor %}" + PLAIN


ONE_SYSTEM = "[system]s1\n\ns2[user]u1[assistant]a1[user]s3[user]u2[assistant]"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (PLAIN, "[system]s1[system]s2[user]u1[assistant]a1[system]s3[user]u2[assistant]"),
        (refusing("m.role == 'system' and m is not sameas messages[0]"), ONE_SYSTEM),
        (PLAIN.replace("in messages", "in messages if m.role != 'system' or m is sameas messages[0]"), ONE_SYSTEM),
        (
            "{% for m in messages %}{% if not loop.first and m.role in ('system', loop.previtem.role) %}"
            "{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}" + PLAIN,
            "[system]s1\n\ns2[user]u1[assistant]a1[user]s3\n\nu2[assistant]",
        ),
    ],
    ids=["shows", "refuses", "drops", "alternates"],
)
def test_every_system_text_reaches_the_model_and_a_later_one_keeps_the_prefix(untagged, template, expected):
    model, turns = Model(untagged, template), said("s1", "s2", "u1", "a1", "s3", "u2")
    earlier, whole = (model.template.render(model.format.history(each)) for each in (turns[:3], turns))
    assert whole == expected and whole.startswith(earlier)
    assert turns == said("s1", "s2", "u1", "a1", "s3", "u2")


def test_the_system_text_stays_in_a_tool_loop_where_the_template_writes_it_into_the_last_turn(tagged):
    template = FAMILIES["hermes"].template.replace("m in messages", "m in messages if m.role != 'system'")
    rule = "{% if loop.last and m.role == 'user' and messages[0].role == 'system' %}{{ messages[0].content }}"
    model = Model(tagged, template.replace("[{{ m.role }}]", "[{{ m.role }}]" + rule + "{{ '\\n\\n' }}{% endif %}"))
    asked = rendered(model, [*said("s1"), *Model.QUESTION])
    assert "[user]s1\n\nWhy?" in asked and rendered(model, [*said("s1"), *LOOP]).startswith(asked)


def test_text_before_a_call_joins_the_reasoning_where_the_template_refuses_both(tagged):
    refusal = refusing("m.tool_calls and m.content and m.thinking").removesuffix(PLAIN)
    model = Model(tagged, refusal + FAMILIES["gpt-oss"].template)
    turn = calling(("find", {}), reasoning_content="Hm.", content="Wait.")
    assert "analysis<|message|>Hm.\n\nWait.<|end|>" in rendered(model, [*Model.QUESTION, turn])


@pytest.mark.parametrize("shown", ["'' + m.content", "m.content if m.content is string else ''"])
def test_a_result_that_is_an_object_becomes_text_where_the_template_refuses_or_drops_it(tagged, shown):
    model = Model(tagged, FAMILIES["hermes"].template.replace("{{ m.content }}", "{{ " + shown + " }}"))
    assert '[tool]{"sky": "晴"}' in rendered(model, [*LOOP, RESULTS[0] | {"content": {"sky": "晴"}}])


def test_a_template_that_takes_arguments_only_as_text_is_detected_and_given_text(tagged):
    template = FAMILIES["deepseek-v3.1"].template
    as_text = Model(tagged, template.replace("{{ a|tojson }}", "{{ '' + a }}"))
    assert as_text.format.tool_call_parser == "deepseek"
    assert rendered(as_text, LOOP) == rendered(Model(tagged, template), LOOP)


@pytest.mark.parametrize(
    ("taken", "expected"),
    [
        (["low", "medium", "xhigh"], ["low", "low", "xhigh", "xhigh", "odd"]),
        (["none", "high"], ["none", "high", "high", "high", "odd"]),
    ],
)
def test_an_effort_that_the_template_refuses_has_a_nearest_one(untagged, taken, expected):
    model = Model(untagged, refusing(f"reasoning_effort is defined and reasoning_effort not in {taken}"))
    assert [model.format.nearest_effort(effort) for effort in ("none", "low", "high", "max", "odd")] == expected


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
