"""Finds the reasoning and the tool calls in an answer as it streams, and makes the grammars that force calls.

`formats` describes each model family's syntax as data. The parser, the grammars and the detection all
read those descriptions.
"""

from tmcy.text.parsing.chat_format import AnswerPlan, ChatFormat
from tmcy.text.parsing.deltas import CallArguments, CallStart, Content, Delta, Message, Reasoning, ToolCall
from tmcy.text.parsing.formats import REASONING_PARSERS, TOOL_CALL_PARSERS
from tmcy.text.parsing.parser import AnswerParser
from tmcy.text.parsing.tools import ToolUse

__all__ = [
    "REASONING_PARSERS",
    "TOOL_CALL_PARSERS",
    "AnswerParser",
    "AnswerPlan",
    "CallArguments",
    "CallStart",
    "ChatFormat",
    "Content",
    "Delta",
    "Message",
    "Reasoning",
    "ToolCall",
    "ToolUse",
]
