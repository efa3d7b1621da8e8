"""The grammar engine of one model: compiles in the background, caches, and fills masks."""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tmcy.backend.rounding import ceil_div
from tmcy.core.matcher_input import MatcherInput
from tmcy.text.grammar.masks import Grammar, MaskFiller, Matcher
from tmcy.text.grammar.response_format import MAX_CHARACTERS, serialize
from tmcy.text.grammar.sandbox import Sandbox
from tmcy.text.grammar.threads import DaemonPool
from tmcy.text.grammar.trial import compile_grammar

if TYPE_CHECKING:
    from llguidance import LLTokenizer

CACHED_GRAMMARS = 128
CACHED_CHARACTERS = 4 * MAX_CHARACTERS

LARGE_CHARACTERS = 2**16
"""Grammars beyond this size are compiled one at a time, beside the small ones."""


@dataclass(frozen=True)
class _Loaded:
    """What is made when the first grammar arrives."""

    tokenizer: LLTokenizer
    sandbox: Sandbox
    filler: MaskFiller


class GrammarCompiler:
    """Compiles grammars for one model. It reads nothing until the first grammar arrives.

    `submit` and `matcher` may be called from any thread. A matcher belongs to one request, and is
    advanced by one thread at a time.
    """

    def __init__(self, model_dir: str | os.PathLike[str], vocab_size: int, eos_ids: Sequence[int]) -> None:
        self._tokenizer_file = Path(model_dir) / "tokenizer.json"
        self._vocab_size = vocab_size
        self._eos_ids = [int(token) for token in eos_ids]
        self._cache: OrderedDict[str, Future[Grammar]] = OrderedDict()
        self._cache_lock = threading.Lock()
        self._small, self._large = DaemonPool("tmcy-grammars", 4), DaemonPool("tmcy-large-grammars", 1)
        self._load_lock = threading.Lock()
        self._loaded: _Loaded | None = None
        self._closed = False

    def submit(self, response_format: Mapping[str, Any]) -> Future[Matcher | None]:
        """Starts to compile, unless the grammar is cached. The future gives what `matcher` returns or raises."""
        future: Future[Matcher | None] = Future()
        try:
            source = serialize(response_format)
        except ValueError as error:
            future.set_exception(error)
            return future
        if source is None:
            future.set_result(None)
        else:
            self._grammar(source, response_format["type"]).add_done_callback(partial(_give_matcher, future))
        return future

    def matcher(self, response_format: Mapping[str, Any]) -> Matcher | None:
        """A matcher at the grammar's start, or None for free text. A bad grammar raises ValueError."""
        return self.submit(response_format).result()

    def advance_and_fill(
        self, matchers: Sequence[Matcher], tokens: Sequence[int | MatcherInput], rows: Sequence[int], masks: np.ndarray
    ) -> dict[int, str]:
        """Feeds `tokens[i]` to `matchers[i]`, unless it is negative, then writes its next mask to `masks[rows[i]]`.

        `masks` is a contiguous int32 array with one bit for each id of the vocabulary, set where the
        token is allowed. The work is spread over threads, without the GIL. A matcher whose grammar
        is complete, or that has failed, allows only the EOS ids. The masks after a `MatcherInput`'s
        drafts go to the rows that follow `rows[i]`.

        Returns:
            A message for each index `i` whose matcher has failed.
        """
        self._check(masks)
        return (
            self._load().filler.fill_now(matchers, list(map(MatcherInput.of, tokens)), rows, masks) if matchers else {}
        )

    def fill_masks(
        self,
        matchers: Sequence[Matcher],
        tokens: Sequence[int | MatcherInput],
        rows: Sequence[int],
        masks: np.ndarray,
        timeout: float,
        has_other_rows: bool = False,
    ) -> tuple[dict[int, str], set[int]]:
        """Like `advance_and_fill`, but returns within about `timeout` seconds.

        A late matcher's row is left as it was, and its work goes on in the background. Pass it again,
        with the token -1, until its mask comes. The call waits neither for such a matcher nor for a
        grammar that is known to be slow, unless the step would do nothing: no mask is ready, and it does
        not also run rows without a grammar (`has_other_rows`).

        Returns:
            A message for each index whose matcher has failed, and the indices whose masks are late.
        """
        self._check(masks)
        if not matchers:
            return {}, set()
        inputs = list(map(MatcherInput.of, tokens))
        return self._load().filler.fill_within(matchers, inputs, rows, masks, timeout, has_other_rows)

    def close(self) -> None:
        """Ends the threads and processes. Grammars that are not yet compiled fail."""
        with self._load_lock:
            self._closed = True
        if self._loaded is not None:
            self._loaded.sandbox.close()  # first, so that the grammars that wait fail at once
            self._loaded.filler.close()
        self._small.close()
        self._large.close()

    def _check(self, masks: np.ndarray) -> None:
        words = ceil_div(self._vocab_size, 32)
        if masks.dtype != np.int32 or masks.shape[1:] != (words,) or not masks.flags.c_contiguous:
            raise ValueError(f"masks must be a contiguous int32 array with {words} columns")

    def _grammar(self, source: str, kind: str) -> Future[Grammar]:
        with self._cache_lock:
            if source in self._cache:
                self._cache.move_to_end(source)
                return self._cache[source]
            pool = self._large if len(source) > LARGE_CHARACTERS else self._small
            compiled = self._cache[source] = pool.submit(partial(self._compile, source, kind))
            while len(self._cache) > CACHED_GRAMMARS or sum(map(len, self._cache)) > CACHED_CHARACTERS:
                self._cache.popitem(last=False)
            return compiled

    def _compile(self, source: str, kind: str) -> Grammar:
        try:
            loaded = self._load()
            grammar = loaded.sandbox.translate(source)
            try:
                start = compile_grammar(loaded.tokenizer, grammar)
            except ValueError as error:
                raise ValueError(f"response_format does not compile: {error}") from None
        except BaseException:  # the cause may pass, as a lack of memory does
            with self._cache_lock:
                self._cache.pop(source, None)
            raise
        return Grammar(start, may_be_ambiguous=kind in ("grammar", "composite"))

    def _load(self) -> _Loaded:
        with self._load_lock:
            if self._loaded is None:
                if self._closed:
                    raise ValueError("the grammar compiler is closed")
                tokenizer = self._read_tokenizer()
                sandbox = Sandbox(_special_tokens(tokenizer), tokenizer.vocab_size, self._eos_ids)
                self._loaded = _Loaded(tokenizer, sandbox, MaskFiller(tokenizer))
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


def _special_tokens(tokenizer: LLTokenizer) -> dict[str, int]:
    tokens = filter(tokenizer.is_special_token, range(tokenizer.vocab_size))
    return {tokenizer.decode_str([token]): token for token in tokens}


def _give_matcher(future: Future[Matcher | None], compiled: Future[Grammar]) -> None:
    if not future.set_running_or_notify_cancel():
        return
    error = compiled.exception()
    if error is None:
        future.set_result(Matcher(compiled.result()))
    else:
        known = isinstance(error, ValueError)
        future.set_exception(ValueError(str(error) if known else f"response_format could not be compiled: {error!r}"))
