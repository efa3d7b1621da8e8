"""Compiles a request's `response_format` with llguidance, and turns it into masks of allowed tokens.

{"type": "text"}
{"type": "json_object"}
{"type": "json_schema", "json_schema": {"name": "...", "schema": {...}}}
{"type": "regex_schema", "regex_schema": "[0-9]+"}      also spelt {"type": "regex", "regex": ...}
{"type": "choice", "choice": ["yes", "no"]}
{"type": "grammar", "grammar": "start: ..."}            Lark or GBNF

`composite` builds one more kind, a Lark grammar that contains others.
"""

from tmcy.text.grammar.compiler import GrammarCompiler
from tmcy.text.grammar.masks import Matcher
from tmcy.text.grammar.response_format import composite, text_without

__all__ = ["GrammarCompiler", "Matcher", "composite", "text_without"]
