"""How each model family writes its reasoning and its tool calls.

A pattern is literal text with these in it:

    newline     white space that may be missing, and is written as a newline
    {}          white space that may be missing, and is not written
    {name}      the tool's name
    {id}        a call id that the model makes up
    {key}       an argument's name
    {string}    "true" if the value is raw text, and "false" if it is JSON
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache


@dataclass(frozen=True)
class Members:
    """Arguments that are no JSON object: `begin`, then `key` value `value_end` for each, and `end`.

    Attributes:
        value_end: Where there is one, strings are raw text, and the tool's schema says what is a string.
        quote: Stands on both sides of a string that is raw text.
        sorts_keys: The model was trained on arguments in alphabetical order.
    """

    key: str
    end: str
    begin: str = ""
    value_end: str = ""
    separator: str = ""
    quote: str = ""
    sorts_keys: bool = False


@dataclass(frozen=True)
class CallFormat:
    """A block of calls: `begin`, then `head` arguments `tail` for each call, and `end`.

    Attributes:
        head: None where a call is one JSON object, with "name", `arguments_key` and, if it `has_id`, "id".
        members: None where the arguments are a JSON object.
        separator: Stands between the calls of a block. None where a block has one call.
        is_whole_answer: The block counts only if nothing else is in the answer, and `begin` may be missing.
        evidence: Strings that show this format in a template that renders no calls.
    """

    begin: str
    head: str | None = None
    members: Members | None = None
    tail: str = ""
    separator: str | None = None
    end: str = ""
    arguments_key: str = "arguments"
    has_id: bool = False
    is_whole_answer: bool = False
    evidence: tuple[str, ...] = ()

    @property
    def opener(self) -> str:
        """The text that a block starts with."""
        return pieces(self.begin)[0] if self.begin else ""


@dataclass(frozen=True)
class Channels:
    """An answer made of several messages, each with a header that says whom it is for.

    Attributes:
        start: Begins each message but the first, whose `start` ends the prompt.
        body: Ends a header.
        ends: Each of these ends a message.
        recipient: A regular expression that finds the tool's name in a call's header.
        thinking: One that finds the header of reasoning.
        answer, calls: The headers that a grammar allows.
    """

    start: str
    body: str
    ends: tuple[str, ...]
    recipient: str
    thinking: str
    answer: str
    calls: tuple[str, ...]


@dataclass(frozen=True)
class ReasoningFormat:
    """Reasoning stands between `open` and `close`. `wrappers` are tags around the answer, which are dropped."""

    open: str
    close: str
    wrappers: tuple[str, ...] = ()
    channels: Channels | None = None


class Opening(Enum):
    """Where the prompt leaves the answer."""

    FRESH = auto()
    THINKING = auto()
    ANSWERING = auto()


@cache
def pieces(pattern: str) -> tuple[str, ...]:
    """A pattern's literals, placeholders and white space."""
    return tuple(filter(None, re.split(r"(\{\w*\}|\n| )", pattern)))


SPACES = ("\n", " ", "{}")

BARE_JSON = CallFormat("", is_whole_answer=True)
"""What a grammar forces on a model that has no format of its own."""

_QWEN_XML = CallFormat(
    "<tool_call>\n",
    "<function={name}>\n",
    Members("<parameter={key}>\n", "</function>", value_end="\n</parameter>\n"),
    end="\n</tool_call>",
    evidence=("<tool_call>", "<function=", "<parameter="),
)
_DEEPSEEK = CallFormat(
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>",
    tail="<｜tool▁call▁end｜>",
    separator="\n",
    end="{}<｜tool▁calls▁end｜>",
)
_DSML = CallFormat(
    "<｜DSML｜function_calls>\n",
    '<｜DSML｜invoke name="{name}">\n',
    Members(
        '<｜DSML｜parameter name="{key}" string="{string}">', "</｜DSML｜invoke>", value_end="</｜DSML｜parameter>\n"
    ),
    separator="\n",
    end="\n</｜DSML｜function_calls>",
)

CALL_FORMATS: dict[str, tuple[CallFormat, ...]] = {
    "qwen_xml": (_QWEN_XML, replace(_QWEN_XML, begin="<function=", head="{name}>\n")),  # it may forget <tool_call>
    "glm": (
        CallFormat(
            "<tool_call>",
            "{name}\n",
            Members("<arg_key>{key}</arg_key>\n<arg_value>", "</tool_call>", value_end="</arg_value>\n"),
            evidence=("<tool_call>", "<arg_key>"),
        ),
    ),
    "hermes": (CallFormat("<tool_call>\n", end="\n</tool_call>", evidence=("<tool_call>",)),),
    "llama3": (
        CallFormat(
            "<|python_tag|>", separator=";{}", arguments_key="parameters", is_whole_answer=True, evidence=("ipython",)
        ),
    ),
    "mistral": (
        CallFormat("[TOOL_CALLS]", "{name}[ARGS]"),
        CallFormat("[TOOL_CALLS]", "{name}[CALL_ID]{id}[ARGS]"),
        CallFormat("[TOOL_CALLS]{}[", separator=",{}", end="]", has_id=True, evidence=("[TOOL_CALLS]",)),
    ),
    "internlm": (
        CallFormat(
            "<|action_start|>{}<|plugin|>\n",
            end="{}<|action_end|>",
            arguments_key="parameters",
            evidence=("<|action_start|>",),
        ),
    ),
    "gemma4": (
        CallFormat(
            "<|tool_call>",
            "call:{name}",
            Members("{key}:", "}", begin="{", separator=",", quote='<|"|>', sorts_keys=True),
            end="<tool_call|>",
        ),
    ),
    "deepseek": (
        _DEEPSEEK,
        replace(
            _DEEPSEEK,
            head="<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n",
            tail="\n```<｜tool▁call▁end｜>",
            evidence=("<｜tool▁calls▁begin｜>", "```json"),
        ),
        _DSML,
        replace(_DSML, begin="<｜DSML｜tool_calls>\n", end="\n</｜DSML｜tool_calls>"),
    ),
    "harmony": (CallFormat("", "", evidence=("<|channel|>", "<|message|>")),),  # the header has the name
    "glimmer": (
        CallFormat(
            "<atem:function_calls>\n",
            '<atem:invoke name="{name}">\n',
            Members('<atem:parameter name="{key}">', "</atem:invoke>", value_end="</atem:parameter>\n"),
            separator="\n",
            end="\n</atem:function_calls>",
        ),
    ),
    "granite": (CallFormat("<|tool_call|>{}[", separator=",{}", end="]", evidence=("<|tool_call|>", "JSON list")),),
    "phi4": (
        CallFormat("<|tool_call|>{}[", separator=",{}", end="]<|/tool_call|>", evidence=("<|/tool|>",)),
        CallFormat("functools[", separator=",{}", end="]", evidence=("functools[",)),
    ),
    "olmo3": (
        CallFormat(
            "<function_calls>{}",
            "{name}",
            Members("{key}=", ")", begin="(", separator=", "),
            separator="\n",
            end="{}</function_calls>",
        ),
    ),
}
"""The variants of each family. The parser reads them all, and a grammar forces the one that the template shows."""

REASONING_FORMATS = {
    "harmony": ReasoningFormat(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        channels=Channels(
            "<|start|>assistant",
            "<|message|>",
            ("<|end|>", "<|call|>", "<|return|>"),
            recipient=r"to=(?:functions\.)?([^\s<]+)",
            thinking=r"<\|channel\|>analysis",
            answer="<|channel|>final<|message|>",
            calls=tuple(
                f"{address}{kind}<|message|>"
                for address in (
                    "<|channel|>commentary to=functions.{name}",
                    " to=functions.{name}<|channel|>commentary",
                )
                for kind in ("{}<|constrain|>json", " json", "")
            ),
        ),
    ),
    "glimmer": ReasoningFormat(
        " to=self<|message|>",
        "<|eom|>",
        channels=Channels(
            "<|start|>assistant",
            "<|message|>",
            ("<|eom|>", "<|eot|>"),
            recipient=r"to=([^\s<]+)",
            thinking=r"to=self\s*$",
            answer=" to=user<|message|>",
            calls=(" to={name}<|message|>",),
        ),
    ),
    "gemma4": ReasoningFormat("<|channel>thought", "<channel|>"),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
    "granite": ReasoningFormat("<think>", "</think>", wrappers=("<response>", "</response>")),
    "think": ReasoningFormat("<think>", "</think>"),
}
"""A format with channels or wrappers goes with the call format of the same name."""


def _with_aliases(names: dict[str, object], aliases: dict[str, str]) -> dict[str, str]:
    return {name: name for name in ("auto", *names)} | {a: name for name, text in aliases.items() for a in text.split()}


TOOL_CALL_PARSERS = _with_aliases(
    dict(CALL_FORMATS),
    {
        "hermes": "qwen qwen2d5 qwen3",
        "qwen_xml": "qwen3coder qwen3_coder qwen3_xml",
        "glm": "glm45 glm47",
        "llama3": "llama3_json",
        "internlm": "intern-s1",
        "deepseek": "deepseek_v3 deepseek_v31 deepseek_v32 deepseek_v4",
        "harmony": "gpt-oss openai",
        "phi4": "phi4_mini_json",
    },
)
"""The format that each name means. The other spellings are LMDeploy's and vLLM's."""

REASONING_PARSERS = _with_aliases(
    dict(REASONING_FORMATS),
    {
        "think": "default qwen3 qwen-qwq deepseek-r1 deepseek_r1 deepseek-v3 deepseek_v3 glm45 intern-s1 olmo3",
        "harmony": "gpt-oss openai_gptoss",
    },
)
