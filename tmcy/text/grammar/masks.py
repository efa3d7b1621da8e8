"""Computes the masks of a step so that a slow grammar delays only the requests that use it.

llguidance fills a batch of masks in parallel and without the GIL, but returns only when all are done.
Matchers of one grammar also share its lexer, under a lock. So the unit of isolation is the grammar:
trusted grammars share one batch, and each of the others has a batch and a thread to itself.
"""

from __future__ import annotations

import itertools
import math
import os
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tmcy.backend.rounding import ceil_div
from tmcy.core.matcher_input import MatcherInput
from tmcy.text.grammar.threads import DaemonPool
from tmcy.text.grammar.trial import failure

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher, LLTokenizer


class Grammar:
    """A compiled grammar, and what is known of its speed.

    Attributes:
        steps_alone: How many more steps it must take quickly, in a batch of its own, to be trusted.
        is_slow: Its last batch alone was slow, so a step does not wait for the next.
    """

    def __init__(self, start: LLMatcher, may_be_ambiguous: bool) -> None:
        self.start = start
        self.steps_alone = math.inf if may_be_ambiguous else 0
        self.is_slow = False
        self._probation = 2

    def distrust(self) -> None:
        """It was in a late batch. Each time, trust takes twice as long to return."""
        self._probation *= 2
        self.steps_alone = max(self.steps_alone, self._probation)

    def record_step_alone(self, was_slow: bool) -> None:
        self.is_slow = was_slow
        self.steps_alone = max(self.steps_alone, self._probation) if was_slow else self.steps_alone - 1


class Matcher:
    """One request's place in a grammar. It also has the methods of llguidance's LLMatcher.

    Attributes:
        pending: The batch that has its next mask, and its row there, until that mask is handed out.
    """

    def __init__(self, grammar: Grammar) -> None:
        self.grammar = grammar
        self.state = grammar.start.deep_copy()
        self.pending: tuple[Future[MaskBatch], int] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "state"), name)


@dataclass(frozen=True)
class MaskBatch:
    """The masks of some matchers, and the reason for each row that has failed.

    Attributes:
        after_drafts: for each row with drafts, the masks after them, up to the first that its grammar forbids.
    """

    masks: np.ndarray
    failures: dict[int, str]
    after_drafts: dict[int, list[np.ndarray]]

    def write_after_drafts(self, row: int, out: np.ndarray) -> None:
        """`out` has a row for each draft that is asked about. Those after a forbidden one allow nothing."""
        out[:] = 0
        for target, mask in zip(out, self.after_drafts.get(row, ()), strict=False):
            target[:] = mask[: len(target)]


class MaskFiller:
    """See `GrammarCompiler.advance_and_fill` and `GrammarCompiler.fill_masks`."""

    def __init__(self, tokenizer: LLTokenizer) -> None:
        from llguidance import LLExecutor

        self._tokenizer = tokenizer
        self._words = ceil_div(tokenizer.vocab_size, 32)  # more than the model's, if it lacks some of the ids
        self._shared_executor = LLExecutor(min(8, max(2, len(os.sched_getaffinity(0)))))
        self._threads = DaemonPool("tmcy-masks")
        self._of_thread = threading.local()

    def fill_now(
        self, matchers: Sequence[Matcher], inputs: Sequence[MatcherInput], rows: Sequence[int], masks: np.ndarray
    ) -> dict[int, str]:
        batch = self._compute(self._shared_executor, matchers, inputs)
        masks[list(rows)] = batch.masks[:, : masks.shape[1]]
        for index in batch.after_drafts:
            batch.write_after_drafts(index, masks[rows[index] + 1 :][: len(inputs[index].drafts)])
        return batch.failures

    def fill_within(
        self,
        matchers: Sequence[Matcher],
        inputs: Sequence[MatcherInput],
        rows: Sequence[int],
        masks: np.ndarray,
        timeout: float,
        has_other_rows: bool,
    ) -> tuple[dict[int, str], set[int]]:
        deadline = time.monotonic() + timeout
        wait(self._start(matchers, inputs, timeout), timeout)
        members: dict[Future[MaskBatch], list[tuple[int, int]]] = defaultdict(list)
        for index, matcher in enumerate(matchers):
            assert matcher.pending is not None
            members[matcher.pending[0]].append((index, matcher.pending[1]))
        if not has_other_rows and not any(future.done() for future in members):
            wait(members, max(0, deadline - time.monotonic()), FIRST_COMPLETED)

        failures: dict[int, str] = {}
        late: set[int] = set()
        for future, places in members.items():
            if not future.done():
                late.update(index for index, _ in places)
                continue
            batch = future.result()
            wanted = [place for _, place in places]
            ready = batch.masks if wanted == list(range(len(batch.masks))) else batch.masks[wanted]
            masks[[rows[index] for index, _ in places]] = ready[:, : masks.shape[1]]
            for index, place in places:
                matchers[index].pending = None
                if drafts := inputs[index].drafts:
                    batch.write_after_drafts(place, masks[rows[index] + 1 :][: len(drafts)])
                if place in batch.failures:
                    failures[index] = batch.failures[place]
        return failures, late

    def close(self) -> None:
        self._threads.close()

    def _start(
        self, matchers: Sequence[Matcher], inputs: Sequence[MatcherInput], timeout: float
    ) -> list[Future[MaskBatch]]:
        """Starts on each mask that is not under way. Returns the batches that are worth waiting for."""
        groups: dict[Grammar | None, list[int]] = defaultdict(list)
        for index, (matcher, given) in enumerate(zip(matchers, inputs, strict=True)):
            if matcher.pending is None:
                groups[matcher.grammar if matcher.grammar.steps_alone > 0 else None].append(index)
            elif given.tokens or given.drafts:
                raise ValueError(f"matcher {index} is given a token before it has given its mask")
        quick = []
        for grammar, indices in groups.items():
            group = [matchers[index] for index in indices]
            is_quick = grammar is None or not grammar.is_slow
            compute = self._compute_shared if grammar is None else self._compute_alone
            future = self._threads.submit(partial(compute, group, [inputs[index] for index in indices], timeout))
            for place, matcher in enumerate(group):
                matcher.pending = future, place
            if is_quick:
                quick.append(future)
        return quick

    def _compute_shared(self, matchers: list[Matcher], inputs: list[MatcherInput], timeout: float) -> MaskBatch:
        started = time.monotonic()
        batch = self._compute(self._shared_executor, matchers, inputs)
        if time.monotonic() - started > timeout:
            for grammar in {matcher.grammar for matcher in matchers}:
                grammar.distrust()
        return batch

    def _compute_alone(self, matchers: list[Matcher], inputs: list[MatcherInput], timeout: float) -> MaskBatch:
        from llguidance import LLExecutor

        if not hasattr(self._of_thread, "executor"):
            self._of_thread.executor = LLExecutor(1)
        started = time.monotonic()
        batch = self._compute(self._of_thread.executor, matchers, inputs)
        matchers[0].grammar.record_step_alone(was_slow=time.monotonic() - started > timeout / 2)
        return batch

    def _compute(self, executor: LLExecutor, matchers: Sequence[Matcher], inputs: Sequence[MatcherInput]) -> MaskBatch:
        states = [matcher.state for matcher in matchers]
        for tokens in itertools.zip_longest(*(each.tokens for each in inputs)):
            self._consume(executor, [pair for pair in zip(states, tokens, strict=True) if pair[1] is not None])
        masks = self._masks(executor, states)
        failures = {row: failure(state) for row, state in enumerate(states) if state.is_error()}
        return MaskBatch(masks, failures, self._follow_drafts(executor, states, inputs, masks))

    def _follow_drafts(
        self, executor: LLExecutor, states: Sequence[LLMatcher], inputs: Sequence[MatcherInput], masks: np.ndarray
    ) -> dict[int, list[np.ndarray]]:
        """Copies of the matchers take the drafts side by side, each for as long as its masks allow them."""
        latest = {row: masks[row] for row, each in enumerate(inputs) if each.drafts}
        found: dict[int, list[np.ndarray]] = {row: [] for row in latest}
        copies: dict[int, LLMatcher] = {}
        for depth in itertools.count():
            drafts = {row: inputs[row].drafts[depth] for row in latest if depth < len(inputs[row].drafts)}
            if not (drafts := {row: draft for row, draft in drafts.items() if _allows(latest[row], draft)}):
                break
            copies = {row: copies[row] if depth else states[row].deep_copy() for row in drafts}
            self._consume(executor, [(copies[row], draft) for row, draft in drafts.items()])
            later = zip(drafts, self._masks(executor, list(copies.values())), strict=True)
            latest = {row: mask for row, mask in later if not copies[row].is_error()}
            for row, mask in latest.items():
                found[row].append(mask)
        return found

    def _consume(self, executor: LLExecutor, pairs: list[tuple[LLMatcher, int]]) -> None:
        if len(pairs) == 1:  # llguidance keeps the GIL for a batch of one, even to wait for the lexer's lock
            pairs.append((self._filler(), 0))
        executor.consume_token_par(pairs)

    def _masks(self, executor: LLExecutor, states: Sequence[LLMatcher]) -> np.ndarray:
        masks = np.empty((len(states), self._words), np.int32)
        targets = [(state, row) for row, state in enumerate(states)]
        executor.unsafe_compute_mask_ptr(targets, masks.ctypes.data, self._words * 4, len(masks))
        return masks

    def _filler(self) -> LLMatcher:
        """A matcher that has failed already, and so takes no time."""
        from llguidance import LLMatcher

        if not hasattr(self._of_thread, "filler"):
            self._of_thread.filler = LLMatcher(self._tokenizer, "", log_level=0)
        return self._of_thread.filler


def _allows(mask: np.ndarray, token: int) -> bool:
    return token // 32 < len(mask) and bool(int(mask[token // 32]) >> token % 32 & 1)
