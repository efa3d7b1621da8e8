"""Generation's mathematics, one row at a time. `SamplingOps` says what each op does."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tmcy.backend.layouts import (
    DECODE_WORK,
    PADDING,
    RULE,
    SETTINGS,
    Array,
    Outcome,
    Row,
    RuleKind,
    SlotState,
    StepPlan,
)
from tmcy.backend.reference.philox import gumbel_noise
from tmcy.backend.reference.streams import HostDriver, Queueing, queued


class _Sample(NamedTuple):
    """One row of logits and its sequence, which holds `length` tokens before the sampled one."""

    number: int
    slot: int
    length: int
    logprobs_at: int
    settings: np.void


def _rows(samples: np.ndarray, state: SlotState) -> Iterator[_Sample]:
    for number, (_, slot, length, logprobs_at) in enumerate(samples.tolist()):
        if slot != PADDING:
            yield _Sample(number, slot, length, logprobs_at, state.settings[slot].view(SETTINGS)[0])


def _rules_in_force(row: _Sample, state: SlotState, kind: RuleKind) -> np.ndarray:
    """The rules of a kind whose prefix the history ends with."""
    rules = state.rules[row.slot, : row.settings["rule_count"]].reshape(-1).view(RULE)
    rules = rules[rules["kind"] == kind]
    history, prefixes = state.history[row.slot, : row.length], state.prefixes[row.slot]
    matches = [
        length == 0 or np.array_equal(history[-length:], prefixes[start : start + length])
        for start, length in zip(rules["prefix_start"].tolist(), rules["prefix_length"].tolist(), strict=True)
    ]
    return rules[np.array(matches, bool)]


def _cutoff(logits: np.ndarray, settings: np.void) -> np.float32:
    """The lowest logit that survives top-k, top-p and min-p."""
    ranked = np.sort(logits[logits > -np.inf])[::-1]
    if 0 < settings["top_k"] < len(ranked):
        ranked = ranked[ranked >= ranked[settings["top_k"] - 1]]
    weights = np.exp((ranked.astype(np.float64) - ranked[0]) / settings["temperature"])
    keep = weights >= settings["min_p"]
    if settings["top_p"] < 1:
        mass_before = np.cumsum(weights) - weights
        keep &= mass_before <= settings["top_p"] * weights.sum()
    return ranked[keep][-1]


def _log_softmax(logits: np.ndarray, temperature: float = 1.0) -> np.ndarray:
    shifted = (logits.astype(np.float64) - logits.max()) / temperature
    return shifted - np.log(np.exp(shifted).sum())


def _report(logits: np.ndarray, values: np.ndarray, chosen: int, out: np.ndarray) -> None:
    """Fill `LOGPROB` entries: the chosen token's, then the likeliest tokens'."""
    tokens = np.array([chosen])
    if len(out) > 1:
        tokens = np.append(tokens, np.argsort(-logits, kind="stable")[: len(out) - 1])
    out[: len(tokens), 0] = tokens
    out[: len(tokens), 1] = values[tokens].astype(np.float32).view(np.int32)


class ReferenceSamplingOps(Queueing):
    def __init__(self, driver: HostDriver, vocab: int) -> None:
        super().__init__(driver)
        self._vocab = vocab

    @queued
    def derive_positions(self, rows: Array, state: SlotState, *, samples: Array, plan: StepPlan | None) -> None:
        for row in map(Row._make, rows.tolist()):
            if row.slot == PADDING:
                samples[row.sample : row.sample + row.samples] = 0, PADDING, 0, 0
                if plan:
                    plan.tokens[row.token : row.token + row.count] = PADDING, 0, 1
            elif row.count:
                settings = state.settings[row.slot].view(SETTINGS)[0]
                row = row._replace(position=state.lengths[row.slot] - 1) if row.follows else row
                for index, offset in enumerate(range(row.count - row.samples, row.count)):
                    logprobs_at = row.logprobs_at + index * (1 + settings["logprobs"])
                    samples[row.sample + index] = row.token + offset, row.slot, row.position + offset + 1, logprobs_at
                if plan:
                    positions = np.arange(row.position, row.end)
                    columns = np.broadcast_arrays(row.slot, positions, np.maximum(row.rope_length, positions + 1))
                    plan.tokens[row.tokens(row.position, row.end)] = np.stack(columns, axis=1)
                    plan.decode_work[row.first_item : row.first_item + row.items].view(DECODE_WORK)["position"] = (
                        row.position
                    )

    @queued
    def process(self, logits: Array, samples: Array, state: SlotState, masks: Array | None, *, out: Array) -> None:
        for row in _rows(samples, state):
            scores, settings = logits[row.number, : self._vocab].copy(), row.settings
            history = state.history[row.slot, : row.length]

            biases = _rules_in_force(row, state, RuleKind.BIAS)
            scores[biases["token"]] += biases["value"]
            if (penalty := settings["repetition_penalty"]) != 1:
                seen = scores[history]
                scores[history] = np.where(seen < 0, seen * penalty, seen / penalty)
            if settings["presence_penalty"] or settings["frequency_penalty"]:
                tokens, counts = np.unique(history[settings["prompt_length"] :], return_counts=True)
                scores[tokens] -= settings["presence_penalty"] + settings["frequency_penalty"] * counts

            forbidden = np.zeros(self._vocab, bool)
            forbidden[_rules_in_force(row, state, RuleKind.BAN)["token"]] = True
            if row.length < settings["min_length"]:
                forbidden[_rules_in_force(row, state, RuleKind.HOLD)["token"]] = True
            if settings["guided"] and masks is not None:
                allowed = np.unpackbits(masks[row.number].view(np.uint8), count=self._vocab, bitorder="little")
                forbidden |= allowed == 0
            scores[forbidden & np.isfinite(scores)] = -np.inf
            out[row.number, : self._vocab] = scores

    @queued
    def sample(
        self,
        logits: Array,
        samples: Array,
        state: SlotState,
        *,
        sampled: Array,
        cutoffs: Array,
        all_cutoffs: bool = True,
    ) -> None:
        for row in _rows(samples, state):
            scores, temperature = logits[row.number, : self._vocab], row.settings["temperature"]
            token, outcome = 0, Outcome.CONTINUE
            cutoff = best = scores.max()
            if best == -np.inf:
                outcome = Outcome.NOTHING_ALLOWED
            elif not np.isfinite(best):
                outcome = Outcome.NOT_FINITE
            elif temperature == 0:
                token = scores.argmax()
            else:
                cutoff = _cutoff(scores, row.settings)
                survivors = np.flatnonzero(scores >= cutoff)
                noise = gumbel_noise(survivors, row.length, int(row.settings["seed"]))
                token = survivors[np.argmax((scores[survivors].astype(np.float64) - best) / temperature + noise)]
            sampled[row.number] = token, outcome
            if all_cutoffs or row.settings["processed_logprobs"]:
                cutoffs[row.number] = cutoff

    @queued
    def commit(self, samples: Array, state: SlotState, *, sampled: Array) -> None:
        closed = set()  # slots that keep no more rows
        for row in _rows(samples, state):
            token, outcome = sampled[row.number]
            draft, state.history[row.slot, row.length] = state.history[row.slot, row.length], token
            if row.slot in closed:
                sampled[row.number, 1] = Outcome.DISCARDED
                continue
            state.lengths[row.slot] = row.length + (outcome == Outcome.CONTINUE)
            if outcome == Outcome.CONTINUE:
                if token in _rules_in_force(row, state, RuleKind.STOP)["token"]:
                    sampled[row.number, 1] = Outcome.STOP
                elif row.length + 1 >= row.settings["max_length"]:
                    sampled[row.number, 1] = Outcome.LENGTH
            if sampled[row.number, 1] != Outcome.CONTINUE or token != draft:
                closed.add(row.slot)

    @queued
    def logprobs(
        self,
        raw: Array,
        processed: Array,
        samples: Array,
        state: SlotState,
        sampled: Array,
        cutoffs: Array,
        *,
        out: Array,
    ) -> None:
        for row in _rows(samples, state):
            settings, chosen = row.settings, sampled[row.number, 0]
            if settings["logprobs"] < 0:
                continue
            scores = (processed if settings["processed_logprobs"] else raw)[row.number, : self._vocab]
            if not settings["processed_logprobs"]:
                values = _log_softmax(scores)
            elif settings["temperature"] == 0:
                values = np.where(np.arange(self._vocab) == chosen, 0, -np.inf)
            else:
                values = _log_softmax(np.where(scores >= cutoffs[row.number], scores, -np.inf), settings["temperature"])
            _report(scores, values, chosen, out[row.logprobs_at : row.logprobs_at + 1 + settings["logprobs"]])

    @queued
    def score(self, logits: Array, targets: Array, *, out: Array) -> None:
        for scores, target, entries in zip(logits[:, : self._vocab], targets, out, strict=True):
            _report(scores, _log_softmax(scores), target, entries)
