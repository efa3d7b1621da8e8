"""Compiles a request's `response_format` with llguidance, and turns it into masks of allowed tokens.

{"type": "text"}
{"type": "json_object"}
{"type": "json_schema", "json_schema": {"name": "...", "schema": {...}}}
{"type": "regex_schema", "regex_schema": "[0-9]+"}      also spelt {"type": "regex", "regex": ...}
{"type": "choice", "choice": ["yes", "no"]}
{"type": "grammar", "grammar": "start: ..."}            Lark or GBNF
"""

from __future__ import annotations

import json
import os
import threading
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tmcy.backend.rounding import ceil_div
from tmcy.core import checks

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher, LLTokenizer

CACHED_GRAMMARS = 128

JSON_WHITESPACE = r"[ \t\n\r]{1,24}"
"""What may stand between two JSON tokens. Unbounded, it lets a model pad until the length limit."""

_KINDS = ("text", "json_object", "json_schema", "regex_schema", "regex", "choice", "grammar")


class GrammarCompiler:
    """Compiles grammars for one model. It reads nothing until the first grammar arrives.

    `matcher` may be called from any thread. A matcher belongs to one request, and
    `advance_and_fill` to one thread at a time.
    """

    def __init__(self, model_dir: str | os.PathLike[str], vocab_size: int, eos_ids: Sequence[int]) -> None:
        self._tokenizer_file = Path(model_dir) / "tokenizer.json"
        self._vocab_size = vocab_size
        self._eos_ids = list(eos_ids)
        self._cache: OrderedDict[str, Future[LLMatcher]] = OrderedDict()
        self._cache_lock = threading.Lock()
        self._load_lock = threading.Lock()
        self._loaded: tuple[LLTokenizer, LLExecutor] | None = None

    def matcher(self, response_format: Mapping[str, Any]) -> LLMatcher | None:
        """A matcher at the grammar's start, or None for free text. A bad grammar raises ValueError."""
        grammar = translate(response_format)
        if grammar is None:
            return None
        with self._cache_lock:
            is_new = grammar not in self._cache
            compiled = self._cache.setdefault(grammar, Future())
            self._cache.move_to_end(grammar)
            if len(self._cache) > CACHED_GRAMMARS:
                self._cache.popitem(last=False)
        if is_new:  # others who want the same grammar wait for this result
            try:
                compiled.set_result(self._compile(grammar))
            except BaseException as error:
                with self._cache_lock:
                    self._cache.pop(grammar, None)
                compiled.set_exception(error)
        return compiled.result().deep_copy()

    def advance_and_fill(
        self, matchers: Sequence[LLMatcher], tokens: Sequence[int], rows: Sequence[int], masks: np.ndarray
    ) -> dict[int, str]:
        """Feeds `tokens[i]` to `matchers[i]`, unless it is negative, then writes its next mask to `masks[rows[i]]`.

        `masks` is a contiguous int32 array with one bit for each id of the vocabulary, set where the
        token is allowed. The work is spread over threads, without the GIL. A matcher whose grammar
        is complete, or that has failed, allows only the EOS ids.

        Returns:
            A message for each index `i` whose matcher has failed.
        """
        words = _mask_words(self._vocab_size)
        if masks.dtype != np.int32 or masks.shape[1:] != (words,) or not masks.flags.c_contiguous:
            raise ValueError(f"masks must be a contiguous int32 array with {words} columns")
        if not matchers:
            return {}
        tokenizer, executor = self._load()
        if drawn := [(matcher, int(token)) for matcher, token in zip(matchers, tokens, strict=True) if token >= 0]:
            executor.consume_token_par(drawn)
        if (wide := _mask_words(tokenizer.vocab_size)) == words:
            _fill(executor, matchers, rows, masks)
        else:  # the tokenizer has ids that the model lacks
            whole = np.empty((len(matchers), wide), np.int32)
            _fill(executor, matchers, range(len(matchers)), whole)
            masks[list(rows)] = whole[:, :words]
        return {index: _reason(matcher) for index, matcher in enumerate(matchers) if matcher.is_error()}

    def _compile(self, grammar: str) -> LLMatcher:
        from llguidance import LLMatcher, LLParserLimits

        matcher = LLMatcher(self._load()[0], grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()  # some faults show only now; the copies also inherit what this builds
        if matcher.is_error():
            raise ValueError(f"response_format does not compile: {_reason(matcher)}")
        return matcher

    def _load(self) -> tuple[LLTokenizer, LLExecutor]:
        from llguidance import LLExecutor

        with self._load_lock:
            if self._loaded is None:
                self._loaded = self._read_tokenizer(), LLExecutor(min(8, len(os.sched_getaffinity(0))))
            return self._loaded

    def _read_tokenizer(self) -> LLTokenizer:
        from llguidance import LLTokenizer

        if not self._tokenizer_file.is_file():
            raise ValueError(f"response_format needs the model's tokenizer, and {self._tokenizer_file} does not exist")
        if not self._eos_ids:
            raise ValueError("response_format needs an EOS id to end on, and the model's configs give none")
        text = self._tokenizer_file.read_text(encoding="utf-8-sig")
        try:
            return LLTokenizer(text, n_vocab=self._vocab_size, eos_token=self._eos_ids)
        except ValueError as error:
            if "vocab size too small" not in str(error):
                raise ValueError(f"response_format cannot use {self._tokenizer_file}: {error}") from None
            return LLTokenizer(text, eos_token=self._eos_ids)


def translate(response_format: Mapping[str, Any]) -> str | None:
    """llguidance's source for a `response_format`, or None for free text. It is not compiled yet."""
    kind = checks.choice("the type of response_format", response_format.get("type"), _KINDS)
    checks.known_keys("key in response_format", response_format, ("type", *_KINDS[2:]))
    for key in _KINDS[2:]:
        if key != kind and response_format.get(key) is not None:
            raise ValueError(f"response_format has type {kind!r}, so its {key!r} would have no effect")
    if kind == "text":
        return None

    from llguidance import LLMatcher, grammar_from

    value = response_format.get(str(kind))
    if kind in ("json_object", "json_schema"):
        schema = '{"type": "object"}' if kind == "json_object" else _schema_text(value)
        try:
            return LLMatcher.grammar_from_json_schema(schema, defaults={"whitespace_pattern": JSON_WHITESPACE})
        except ValueError as error:
            raise ValueError(f"the schema in response_format is not valid: {error}") from None
    if kind == "choice":
        if not isinstance(value, (list, tuple)) or not value or not all(isinstance(item, str) for item in value):
            raise ValueError(f"response_format['choice'] must be a list of strings, not {checks.show(value)}")
        return LLMatcher.grammar_from_lark("start: " + " | ".join(json.dumps(item) for item in value))
    if not isinstance(value, str):
        raise ValueError(f"response_format[{kind!r}] must be a string, not {checks.show(value)}")
    return grammar_from("grammar" if kind == "grammar" else "regex", value)


def text_without(words: Iterable[str], added_ids: Iterable[int]) -> dict[str, str]:
    """The `response_format` of any text that contains none of `words`.

    Text in a grammar never matches the tokenizer's added tokens, so those to allow are given by id.
    """
    escaped = "|".join("".join(f"\\x{{{ord(letter):x}}}" for letter in word) for word in words)
    ids = ",".join(map(str, sorted(added_ids)))
    start = f"TEXT? (<[{ids}]> TEXT?)*" if ids else "TEXT?"
    return {"type": "grammar", "grammar": f"start: {start}\nTEXT: /(?s:.+)/ & ~/(?s:.*)({escaped})(?s:.*)/"}


def _schema_text(wrapper: Any) -> str:
    schema = wrapper.get("schema") if isinstance(wrapper, Mapping) else None
    if isinstance(schema, str):
        return schema
    if not isinstance(schema, Mapping):
        raise ValueError("response_format['json_schema'] must be a dict that holds the schema under 'schema'")
    try:
        return json.dumps(schema, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"the schema in response_format is not JSON: {error}") from None


def _mask_words(vocab_size: int) -> int:
    return ceil_div(vocab_size, 32)


def _fill(executor: LLExecutor, matchers: Sequence[LLMatcher], rows: Sequence[int], masks: np.ndarray) -> None:
    targets = [(matcher, int(row)) for matcher, row in zip(matchers, rows, strict=True)]
    executor.unsafe_compute_mask_ptr(targets, masks.ctypes.data, masks.shape[1] * 4, len(masks))


def _reason(matcher: LLMatcher) -> str:
    return " ".join(matcher.get_error().replace("<non-verbose/>", "").split())[:500]
