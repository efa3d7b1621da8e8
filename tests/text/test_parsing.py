import json
import random

import pytest

from tests.text.families import FAMILIES, TAGS, Model, calling, parse, tool
from tmcy.text.parsing import CallArguments, CallStart, Content, Reasoning, ToolUse
from tmcy.text.parsing.reader import Reader

TYPES = {"count": "integer", "flag": "boolean", "items": "array", "note": ["string", "null"], "text": "string"}
FIND = tool("find", {key: {"type": kind} for key, kind in TYPES.items()})
TOOLS = ToolUse([FIND, tool("now")])
ARGUMENTS = {
    "count": -3,
    "flag": False,
    "items": [{"a b": 1.5e-9}, "x"],
    "note": None,
    "text": ' ö\n\t"\\ 12 } ] ) <\n',
}

CALL = '{"name": "find", "arguments": {"text": "ö </tool_call> \\" }"}}'
FOUND = ("find", {"text": 'ö </tool_call> " }'})
HERMES = f"<tool_call>{CALL}</tool_call>"
LONG = "a long text " * 10
PREAMBLE = "<|channel|>commentary<|message|>Wait.<|end|>"
UNCHANGED = None


def xml(**values):
    members = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=find>\n{members}</function>\n</tool_call>"


def model(vocabulary, family, **parsers):
    return Model(vocabulary, FAMILIES[family].template, **parsers)


def parse_every_split(plan, text):
    whole = parse(plan, [text])
    for pieces in [list(text), *([text[:offset], text[offset:]] for offset in range(len(text)))]:
        assert parse(plan, pieces) == whole, pieces
    return whole


@pytest.mark.parametrize("family", FAMILIES)
def test_what_a_template_writes_is_detected_and_read_back(tagged, family):
    subject = model(tagged, family, reasoning_parser="auto")
    calls = [("find", ARGUMENTS), ("now", {})][: 1 if FAMILIES[family].has_one_call else 2]
    assert subject.format.tool_call_parser == FAMILIES[family].parser
    plan, thought = subject.plan(TOOLS), "Maybe " + subject.written(calling(("now", {}))).split("<|message|>")[-1]
    text = subject.written(calling(*calls, reasoning_content=thought))
    assert parse_every_split(plan, text) == (thought.strip(), "", calls)
    answer = {"role": "assistant", "content": "I will not.\n", "reasoning_content": thought}
    assert parse_every_split(plan, subject.written(answer)) == (thought.strip(), "I will not.\n", [])
    used = {token for token in subject.tokenizer.encode(text, False) if token > 255}
    assert used <= plan.shown_ids < set(subject.tokenizer.special_ids.values())


@pytest.mark.parametrize("family", FAMILIES)
def test_no_split_changes_the_parse_of_a_damaged_answer(tagged, family):
    subject, rng = model(tagged, family), random.Random(0)
    calls = [("find", ARGUMENTS), ("find", {"text": "x"})]
    texts = [subject.written(calling(*order, reasoning_content="Hm.")) for order in (calls, calls[::-1])]
    for _ in range(60):
        text, plan = rng.choice(texts), subject.plan(TOOLS, split_reasoning=rng.random() < 0.5)
        for _ in range(rng.randrange(4)):
            at = rng.randrange(len(text) + 1)
            text = (
                text[:at] + rng.choice([*TAGS, *" \n\"\\{'", text[at // 2 :]]) + text[at + rng.choice([0, 1, 9, 999]) :]
            )
        cuts = sorted(rng.choices(range(len(text) + 1), k=len(text) // 4))
        pieces = [text[start:stop] for start, stop in zip([0, *cuts], [*cuts, len(text)], strict=True)]
        assert parse(plan, [text]) == parse(plan, pieces) == parse(plan, text), text


@pytest.mark.parametrize(
    ("family", "text", "content", "calls"),
    [
        ("hermes", f"Well.\n{HERMES}\n{HERMES}\n", "Well.", [FOUND] * 2),
        ("hermes", f"{HERMES} Done <", " Done <", [FOUND]),
        ("hermes", '<tool_call>{"name": "now"}</tool', "", [("now", {})]),
        ("hermes", f"<tool_call>oops</tool_call>{HERMES}", "<tool_call>oops</tool_call>", [FOUND]),
        ("hermes", ' <tool_call>{"name": "find", "arguments": {"te', UNCHANGED, []),
        ("hermes", '<tool_call>{"name": "unknown"}</tool_call>', UNCHANGED, []),
        ("hermes", '<tool_call>{"name": "find", "arguments": {"count": NaN}}</tool_call>', UNCHANGED, []),
        ("hermes", "a < b <tool \n", UNCHANGED, []),
        ("hermes", '<tool_call>{"arguments": {"a": "a\nb\\d"}, "name": "find"}', "", [("find", {"a": "a\nb\\d"})]),
        ("hermes", "<tool_call>{'name': 'find', 'arguments': {'flag': True,}}", "", [("find", {"flag": True})]),
        ("hermes", '<tool_call>{"name": "find", "arguments": {"text": "' + LONG, "", [("find", '{"text": "' + LONG)]),
        ("hermes", f"<think>Maybe {HERMES}? No.</think>I will not.", UNCHANGED, []),
        ("hermes", f"So. <think>{HERMES}</think>{HERMES}", f"So. <think>{HERMES}</think>", [FOUND]),
        ("hermes", f"<think>Cut off {HERMES}", UNCHANGED, []),
        ("llama3", f"\n<|python_tag|>{CALL}; {CALL}\n", "", [FOUND] * 2),
        ("llama3", '{"name": "Ada", "age": 36}', UNCHANGED, []),
        ("llama3", f"{CALL} is an example", UNCHANGED, []),
        ("llama3", f" For example {CALL}", UNCHANGED, []),
        ("qwen3.5", xml(text="12", count="12", other="12"), "", [("find", {"text": "12", "count": 12, "other": 12})]),
        ("qwen3.5", xml(text="null", note="None"), "", [("find", {"text": "null", "note": None})]),
        ("qwen3.5", xml(flag="True", items="['a']"), "", [("find", {"flag": True, "items": ["a"]})]),
        ("qwen3.5", xml(count="many"), "", [("find", {"count": "many"})]),
        ("qwen3.5", xml(text="", note="a</parameter>b"), "", [("find", {"text": "", "note": "a</parameter>b"})]),
        ("qwen3.5", xml(text="a").removeprefix("<tool_call>\n"), "", [("find", {"text": "a"})]),
        ("qwen3.5", xml(text="a").partition("</function>")[0], UNCHANGED, []),
        ("mistral-3.2", "Sure.[TOOL_CALLS]now[ARGS]{}[TOOL_CALLS] [" + CALL + "]", "Sure.", [("now", {}), FOUND]),
        ("gpt-oss", " to=functions.now<|channel|>commentary json<|message|>{}<|call|>", "", [("now", {})]),
        ("gpt-oss", f"{PREAMBLE}<|start|>assistant to=functions.now<|message|>{{}}", "Wait.", [("now", {})]),
        ("gpt-oss", "<|channel|>commentary to=functions.unknown<|message|>{}", "{}", []),
        ("gpt-oss", "No header.", UNCHANGED, []),
    ],
)
def test_odd_answers(tagged, family, text, content, calls):
    expected = (None, text if content is UNCHANGED else content, calls)
    assert parse_every_split(model(tagged, family).plan(TOOLS), text) == expected


@pytest.mark.parametrize(
    ("prefill", "reasoning", "content"),
    [
        ("<think>\n", "so", "Yes."),
        ("<think>\nLet me see, " + "and " * 40, "so", "Yes."),
        ("<think>\n\n</think>\n\n", None, "so\n</think>\n\nYes."),
        ("I write <think> and ", None, "so\n</think>\n\nYes."),
    ],
)
def test_the_prompt_may_have_opened_the_reasoning(tagged, prefill, reasoning, content):
    plan = model(tagged, "hermes", reasoning_parser="qwen3").plan(prefill=prefill)
    assert parse_every_split(plan, "so\n</think>\n\nYes.") == (reasoning, content, [])


def test_reasoning_that_the_prompt_opened_has_no_calls_even_when_it_stays_in_content(tagged):
    plan = model(tagged, "hermes").plan(TOOLS, prefill="<think>\n")
    assert parse(plan, [f"{HERMES}?</think>\n{HERMES}"]) == (None, f"{HERMES}?</think>", [FOUND])


def test_granites_response_tags_are_dropped(tagged):
    plan = model(tagged, "granite-3", reasoning_parser="granite").plan()
    assert parse_every_split(plan, "<think>Hm.</think><response>Yes.</response>") == ("Hm.", "Yes.", [])


def test_text_is_passed_on_at_once(tagged):
    parser = model(tagged, "llama3").plan(TOOLS, split_reasoning=True).parser()
    assert parser.push("<think>Hm") == [Reasoning("Hm")]
    assert parser.push("</think>Hello") == [Content("Hello")]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("arguments", [{"note": LONG * 40}, {"items": [LONG] * 40}], ids=["string", "array"])
def test_long_arguments_stream_and_little_text_is_kept(tagged, family, arguments, monkeypatch):
    subject, deltas, sizes, feed = model(tagged, family), [], [], Reader.feed
    parser, text = subject.plan(TOOLS).parser(), subject.written(calling(("find", arguments)))
    monkeypatch.setattr(Reader, "feed", lambda reader, more: (feed(reader, more), sizes.append(len(reader._text))))
    for start in range(0, len(text), 10):
        deltas += parser.push(text[start : start + 10])
    start, *rest = deltas + parser.finish()
    assert isinstance(start, CallStart) and all(isinstance(delta, CallArguments) for delta in rest)
    assert "".join(delta.text for delta in rest) == json.dumps(arguments)
    assert len(rest) > 400 and max(sizes) < 300


def test_tool_choice_and_parallel_tool_calls_limit_what_is_a_call(tagged):
    subject, now = model(tagged, "hermes"), '<tool_call>{"name": "now"}</tool_call>'
    assert parse(subject.plan(ToolUse([FIND], "none")), [HERMES]) == (None, HERMES, [])
    assert parse(subject.plan(ToolUse([FIND], parallel=False)), [HERMES * 2]) == (None, "", [FOUND])
    only_find = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [FIND]}}
    assert parse(subject.plan(ToolUse([FIND, tool("now")], only_find)), [now + HERMES]) == (None, now, [FOUND])


@pytest.mark.parametrize(
    ("tools", "choice", "complaint"),
    [
        ([], "required", "no tools"),
        ([FIND], {"type": "function", "function": {"name": "lost"}}, "'lost', which is not among"),
        ([FIND], "any", "tool_choice must be"),
        ([{"type": "web_search"}], "auto", "a tool must be"),
    ],
)
def test_bad_tools_are_refused(tools, choice, complaint):
    with pytest.raises(ValueError, match=complaint):
        ToolUse(tools, choice)
