"""One model's way of reasoning and calling tools, and what follows from it for a request."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from functools import cached_property
from typing import Any

from tmcy.core import checks
from tmcy.text.chat_template import ChatTemplate
from tmcy.text.grammar.response_format import check
from tmcy.text.messages import turns_of
from tmcy.text.parsing.detection import EFFORTS, Habits, detect
from tmcy.text.parsing.formats import (
    BARE_JSON,
    REASONING_FORMATS,
    REASONING_PARSERS,
    TOOL_CALL_PARSERS,
    CallFormat,
    Opening,
    ReasoningFormat,
)
from tmcy.text.parsing.guidance import AnswerGrammar, Lark
from tmcy.text.parsing.history import adapt, is_plain
from tmcy.text.parsing.parser import AnswerParser, Syntax
from tmcy.text.parsing.tools import ToolUse
from tmcy.text.tokenizer import Tokenizer

_TAIL_TOKENS = 64
_NO_TOOLS = ToolUse(None)


@dataclass(frozen=True)
class AnswerPlan:
    """How to generate and read the answers to one request.

    Attributes:
        response_format: What to give the engine in place of the request's own.
        shown_ids: The special tokens that the parser has to see, whatever `skip_special_tokens` says.
    """

    response_format: Mapping[str, Any] | None
    shown_ids: frozenset[int]
    syntax: Syntax
    new_call_id: Callable[[], str]

    def parser(self) -> AnswerParser:
        """A parser for one answer."""
        return AnswerParser(self.syntax, self.new_call_id)


class ChatFormat:
    """Any thread may use it. The template is first examined when something depends on it.

    Args:
        tool_call_parser: A name from TOOL_CALL_PARSERS. By default the template shows the format.
        reasoning_parser: A name from REASONING_PARSERS, or "auto". It asks for reasoning apart from content.
    """

    def __init__(
        self,
        template: ChatTemplate,
        tokenizer: Tokenizer,
        eos_ids: Sequence[int],
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
    ) -> None:
        checks.choice("tool_call_parser", tool_call_parser, (None, *TOOL_CALL_PARSERS))
        checks.choice("reasoning_parser", reasoning_parser, (None, *REASONING_PARSERS))
        self._template, self._tokenizer, self._eos_ids = template, tokenizer, frozenset(eos_ids)
        self._given = tool_call_parser, reasoning_parser
        self._asks_to_split = reasoning_parser is not None
        self._named_calls = _named(TOOL_CALL_PARSERS, tool_call_parser)
        self._named_reasoning = _named(REASONING_PARSERS, reasoning_parser)
        if self._named_reasoning and REASONING_FORMATS[self._named_reasoning].channels:
            self._named_calls = self._named_calls or self._named_reasoning

    def with_parsers(self, tool_call_parser: str | None, reasoning_parser: str | None) -> ChatFormat:
        """The same model's format, with each parser that is not None in place of this one's."""
        names = tool_call_parser or self._given[0], reasoning_parser or self._given[1]
        return self if names == self._given else ChatFormat(self._template, self._tokenizer, [*self._eos_ids], *names)

    @property
    def tool_call_parser(self) -> str | None:
        """The name of the call format in use."""
        return self._habits.calls

    @property
    def reasoning_parser(self) -> str | None:
        """The name of the reasoning format in use, whether or not reasoning is split from content."""
        detected = self._habits.reasoning
        return detected if detected and REASONING_FORMATS[detected].channels else self._named_reasoning or detected

    @property
    def splits_reasoning(self) -> bool:
        """Whether reasoning is given apart from content when a request does not say."""
        return self._asks_to_split or self._tags.channels is not None

    def new_call_id(self) -> str:
        return uuid.uuid4().hex[:9] if self._habits.needs_short_ids else f"call_{uuid.uuid4().hex[:24]}"

    def history(self, messages: Sequence[Any], tools: Sequence[Any] | None = None) -> Sequence[Any]:
        """The conversation in a form of which the template refuses and drops nothing. See docs/tools.md."""
        if not tools and is_plain(messages):
            return messages
        listed = tools if isinstance(tools, (list, tuple)) else [tools] * bool(tools)
        if not all(isinstance(tool, dict) for tool in listed):
            return messages  # the template's checks say what is wrong
        return adapt(turns_of(messages), listed, self._habits)

    def nearest_effort(self, effort: str) -> str:
        """The closest `reasoning_effort` that the template takes, and of two the higher. Templates have few each."""
        if effort not in EFFORTS:
            return effort
        rank = EFFORTS.index
        return min(reversed(self._habits.efforts), key=lambda taken: abs(rank(taken) - rank(effort)), default=effort)

    def plan(
        self,
        input_ids: Sequence[int],
        tool_use: ToolUse | None = None,
        response_format: Mapping[str, Any] | None = None,
        split_reasoning: bool | None = None,
    ) -> AnswerPlan:
        """The plan for the answers to a rendered conversation. What cannot be done raises ValueError."""
        use, tags = tool_use or _NO_TOOLS, self._tags
        splits = tags.channels is not None or (self.splits_reasoning if split_reasoning is None else split_reasoning)
        if not (use.allowed or splits):  # the answer is all content, so it must all follow `response_format`
            return AnswerPlan(response_format, frozenset(), Syntax(tags, Opening.FRESH, False), self.new_call_id)
        if use.allowed and not use.is_forced and self.tool_call_parser is None:
            raise ValueError(
                "this model's chat template teaches no known form of tool call; "
                'set tool_choice to "required" or to a tool, or name a tool call parser (--tool-call-parser)'
            )
        answer = response_format if response_format and check(response_format) != "text" else None
        must_guide = use.is_forced or use.is_restricted or any(tool.is_strict for tool in use.allowed.values())
        is_guided = bool(use.allowed) and (must_guide or answer is not None)
        variants = (self._habits.variants or (BARE_JSON,)) if use.allowed else ()
        syntax = Syntax(tags, self._opening(input_ids), splits, variants, use.allowed, use.parallel, is_guided)
        shown = self._shown_ids(self._markup(variants))
        if is_guided or (answer and (self.reasoning_parser or syntax.opening is Opening.THINKING)):
            parallel = use.parallel and not self._habits.renders_one_call
            lark = Lark(self._markup_tokens, (self._visible_grammar_ids | shown) - self._eos_ids)
            grammar = AnswerGrammar(lark, syntax, bool(self.reasoning_parser), use.is_forced, parallel, answer)
            try:
                response_format = grammar.response_format()
            except RecursionError:
                raise ValueError("a tool's schema or response_format is nested too deeply") from None
        return AnswerPlan(response_format, shown, syntax, self.new_call_id)

    @cached_property
    def _habits(self) -> Habits:
        source = "".join(self._template.sources.values())
        return detect(self._template.render, source, self._tokenizer.added_ids, self._named_calls)

    @property
    def _tags(self) -> ReasoningFormat:
        """Any model may have been tuned to write <think>, and a call in there must not be taken for one."""
        return REASONING_FORMATS[self.reasoning_parser or "think"]

    @cached_property
    def _grammar_tokens(self) -> dict[str, int]:
        """The tokens that llguidance matches only by id: the special ones, and any added one in angle brackets."""
        added = self._tokenizer.added_ids
        return {text: added[text] for text in added if text[:1] + text[-1:] == "<>"} | self._tokenizer.special_ids

    @cached_property
    def _visible_grammar_ids(self) -> frozenset[int]:
        return frozenset(self._grammar_tokens.values()) - frozenset(self._tokenizer.special_ids.values())

    @cached_property
    def _markup_tokens(self) -> dict[str, int]:
        markup = self._markup(self._habits.variants)
        return {text: token for text, token in self._grammar_tokens.items() if text and text in markup}

    def _markup(self, calls: Sequence[CallFormat]) -> str:
        """Every string of the reasoning format and of these call formats."""
        return "\n".join(_strings((self._tags, *calls)))

    def _shown_ids(self, markup: str) -> frozenset[int]:
        special = self._tokenizer.special_ids
        return frozenset(token for text, token in self._markup_tokens.items() if text in special and text in markup)

    def _opening(self, input_ids: Sequence[int]) -> Opening:
        tags = self._tags
        header = tags.channels.start if tags.channels else self._habits.header
        tail = self._text(input_ids[-_TAIL_TOKENS:]).rstrip()
        if header and tail.endswith(header):
            return Opening.FRESH
        if tail.endswith(tags.open):
            return Opening.THINKING
        if tail.endswith(tags.close) and not tags.channels:
            return Opening.ANSWERING
        _, found, turn = self._text(input_ids).rpartition(header) if header else ("", "", "")  # an unfinished turn
        if turn.lstrip().startswith(tags.open.lstrip()) and tags.close not in turn:
            return Opening.THINKING
        in_message = tags.channels and tags.channels.body in turn and not any(map(turn.count, tags.channels.ends))
        return Opening.ANSWERING if found and in_message else Opening.FRESH

    def _text(self, ids: Sequence[int]) -> str:
        return self._tokenizer.spell(ids).decode(errors="replace")


def _named(names: Mapping[str, str], name: str | None) -> str | None:
    return None if name in (None, "auto") else names[str(name)]


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, tuple) or is_dataclass(value):
        for item in value if isinstance(value, tuple) else vars(value).values():
            yield from _strings(item)
