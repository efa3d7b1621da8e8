"""The program that translates a `response_format` for llguidance and compiles it once, on trial.

llguidance recurses as deeply as a grammar's references go, and a small grammar can take any time and
memory. So a new grammar is first compiled here, in a process of its own, under limits that kill it.

It reads lines of JSON: first the tokenizer's special tokens, and then one `response_format` a line,
each answered by {"grammar": ...} or {"error": ...}. It imports nothing of tmcy, to start quickly.
"""

from __future__ import annotations

import json
import re
import resource
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

STACK_BYTES = 4 * 2**20
MEMORY_BYTES = 2**30
CPU_SECONDS = 5

# One mask can take memory that is quadratic in a run of optional items, which a trial may never reach.
REGEX_OPERATORS = 5_000
"""How many of `?*{(` a regular expression may have, or all the patterns of a schema. An optional item needs one."""
LARK_NODES = 40_000
"""The size of a Lark grammar's terminals once they are expanded, as llguidance counts it."""

JSON_WHITESPACE = r"[ \t\n\r]{1,24}"
"""What may stand between two JSON tokens. Unbounded, it lets a model pad until the length limit."""

_ESCAPE = re.compile(r"\\(?:([wWdDsS]|[pP]\{\w+\})|.)")
_VALUE_KEYWORDS = ("const", "enum", "default", "examples")
_NAMING_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")


def compile_grammar(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    """A matcher at the start of a grammar in llguidance's own form. Raises ValueError with the reason."""
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(  # the default fuel, or more for a long list of choices
        initial_lexer_fuel=max(1_000_000, 4 * len(grammar)),
        step_lexer_fuel=max(200_000, 2 * len(grammar)),
        max_items_in_row=20_000,
        verbose_errors=False,
    )
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()  # some faults show only now; the copies also inherit what this builds
    if matcher.is_error():
        raise ValueError(failure(matcher))
    return matcher


def failure(matcher: LLMatcher) -> str:
    """Why a matcher has failed, in one line."""
    return " ".join(matcher.get_error().replace("<non-verbose/>", "").split())[:500]


class Translator:
    """Turns a `response_format` into llguidance's list of grammars, and checks that it compiles."""

    def __init__(self, special_tokens: dict[str, int], vocab_size: int, eos_ids: list[int]) -> None:
        from llguidance import LLTokenizer

        # The model's tokenizer is slow to load. One of single bytes and the same special tokens serves here.
        taken = {*special_tokens.values(), *eos_ids}
        free = [token for token in range(len(taken) + 256) if token not in taken]
        self._tokenizer = LLTokenizer.from_tiktoken(  # type: ignore[attr-defined]
            encoder={bytes([byte]): free[byte] for byte in range(256)},
            special_tokens=special_tokens,
            pattern="(?s:.)",
            eos_token=eos_ids,
            n_vocab=max(vocab_size, free[255] + 1),
        )
        self._first_bytes = free[:256]

    def translate(self, response_format: Mapping[str, Any]) -> str:
        if response_format["type"] != "composite":
            return json.dumps({"grammars": self._checked(response_format, "response_format")}, ensure_ascii=False)
        composite = response_format["composite"]
        grammars = [{"lark_grammar": composite["lark"]}]
        for name, part in composite["parts"].items():
            first, *others = self._relaxed(part) if "fallback" in part else self._part(part)
            grammars += [first | {"name": name}, *others]
        self._check_lark_size(composite["lark"], list(composite["parts"]), "the grammar of the tools")
        self._compile(grammars, "the grammar of the tools")
        return json.dumps({"grammars": grammars}, ensure_ascii=False)

    def _part(self, part: Mapping[str, Any]) -> list[dict[str, Any]]:
        return self._checked(part["response_format"], part["owner"])

    def _relaxed(self, part: Mapping[str, Any]) -> list[dict[str, Any]]:
        schema = self._without_bad_patterns(part["response_format"]["json_schema"]["schema"])
        try:
            return self._compile([_json_grammar(schema, lenient=True)], part["owner"])
        except ValueError:
            return [_json_grammar(part["fallback"])]

    def _without_bad_patterns(self, schema: Any) -> Any:
        """The schema, less each `pattern` that llguidance has no means for, such as a look-ahead."""
        if isinstance(schema, list):
            return [self._without_bad_patterns(item) for item in schema]
        if not isinstance(schema, dict):
            return schema
        kept = {}
        for key, value in schema.items():
            if key in _NAMING_KEYWORDS and isinstance(value, dict):
                kept[key] = {name: self._without_bad_patterns(inner) for name, inner in value.items()}
            elif key != "pattern" or self._supports(value):
                kept[key] = value if key in _VALUE_KEYWORDS else self._without_bad_patterns(value)
        return kept

    def _supports(self, pattern: Any) -> bool:
        from llguidance import LLMatcher

        return not LLMatcher.validate_grammar(
            LLMatcher.grammar_from_json_schema({"type": "string", "pattern": pattern})
        )

    def _checked(self, response_format: Mapping[str, Any], owner: str) -> list[dict[str, Any]]:
        try:
            grammars = _grammars(response_format)
        except ValueError as error:
            raise ValueError(f"{owner} is not valid: {str(error)[:500]}") from None
        if response_format["type"] == "grammar":
            self._check_lark_size(grammars[0]["lark_grammar"], [], owner)
        return self._compile(grammars, owner)

    def _check_lark_size(self, lark: str, part_names: list[str], owner: str) -> None:
        """Unicode classes are large and harmless, so each is counted as one letter."""
        from llguidance import LLMatcher, LLParserLimits

        grammars = [{"lark_grammar": _ESCAPE.sub(lambda escape: escape[0][1] if escape[1] else escape[0], lark)}]
        grammars += [{"name": name, "lark_grammar": 'start: "a"'} for name in part_names]
        limits = LLParserLimits(initial_lexer_fuel=LARK_NODES, verbose_errors=False)
        if "initial lexer" in LLMatcher.validate_grammar(
            json.dumps({"grammars": grammars}), self._tokenizer, limits=limits
        ):
            raise ValueError(f"{owner} is too large: its terminals expand to more than {LARK_NODES:,} nodes")

    def _compile(self, grammars: list[dict[str, Any]], owner: str) -> list[dict[str, Any]]:
        try:
            matcher = compile_grammar(self._tokenizer, json.dumps({"grammars": grammars}))
        except ValueError as error:
            keyword = "in a 'pattern': " if "json_schema" in grammars[0] and "regex parse" in str(error) else ""
            raise ValueError(f"{owner} does not compile: {keyword}{error}") from None
        # A first rule with too many alternatives fails only at the first token.
        first = next((token for token in self._first_bytes if matcher.validate_tokens([token])), None)
        if first is not None:
            matcher.consume_token(first)
        if matcher.is_error():
            raise ValueError(f"{owner} is too complex: {failure(matcher)}")
        return grammars


def _grammars(response_format: Mapping[str, Any]) -> list[dict[str, Any]]:
    from llguidance import grammar_from

    kind = response_format["type"]
    value: Any = response_format.get(kind)
    if kind == "json_object":
        return [_json_grammar({"type": "object"})]
    if kind == "json_schema":
        return [_json_grammar(json.loads(value["schema"]) if isinstance(value["schema"], str) else value["schema"])]
    if kind == "choice":  # as one terminal, the choices are a trie and not a row of parser items each
        return [{"lark_grammar": "start: CHOICE\nCHOICE: " + "|".join(json.dumps(item) for item in value)}]
    if kind == "grammar":
        return [{"lark_grammar": grammar_from("grammar", value)}]
    _check_regexes({value})
    return json.loads(grammar_from("regex", value))["grammars"]


def _json_grammar(schema: Any, lenient: bool = False) -> dict[str, Any]:
    if not isinstance(schema, dict):
        raise ValueError("a schema must be a JSON object")
    _check_regexes(set(_regexes(schema)))
    own = schema.get("x-guidance")
    options = {"whitespace_pattern": JSON_WHITESPACE, "lenient": lenient} | (own if isinstance(own, dict) else {})
    return {"json_schema": schema | {"x-guidance": options}}


def _regexes(schema: Any) -> Iterator[str]:
    """The regular expressions anywhere in a schema."""
    for key, value in schema.items() if isinstance(schema, dict) else enumerate(schema):
        if key == "pattern" and isinstance(value, str):
            yield value
        elif isinstance(value, dict) and key in ("patternProperties", "x-guidance"):
            yield from value if key == "patternProperties" else map(str, value.values())
        if isinstance(value, (dict, list)):
            yield from _regexes(value)


def _check_regexes(regexes: set[str]) -> None:
    count = sum(regex.count(operator) for regex in regexes for operator in "?*{(")
    if count > REGEX_OPERATORS:
        raise ValueError(
            f"its regular expressions have {count:,} of ? * {{ and (, and the limit is {REGEX_OPERATORS:,}"
        )


def _answer_requests() -> None:
    translator = Translator(**json.loads(sys.stdin.buffer.readline()))
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # its signal ends the process
        try:
            answer = {"grammar": translator.translate(json.loads(line))}
        except RecursionError:
            answer = {"error": "response_format is nested too deeply"}
        except MemoryError:
            answer = {"error": f"response_format needs more than {MEMORY_BYTES >> 20} MiB to compile"}
        except ValueError as error:
            answer = {"error": str(error)}
        print(json.dumps(answer), flush=True)


def _main() -> None:
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    inherited = resource.getrlimit(resource.RLIMIT_DATA)[0]
    if inherited == resource.RLIM_INFINITY or inherited > MEMORY_BYTES:
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=_answer_requests).start()


if __name__ == "__main__":
    _main()
