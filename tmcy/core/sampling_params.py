"""Turns a GenerationConfig into the records that the sampling kernels read."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tmcy.backend.layouts import MAX_PREFIX_TOKENS, MAX_RULES, RULE, SETTINGS, RuleKind
from tmcy.core.generation_config import GenerationConfig

MAX_PACKED_BYTES = SETTINGS.itemsize + MAX_RULES * RULE.itemsize + 4 * MAX_PREFIX_TOKENS

_TEXT_LEVEL_FIELDS = ("stop_words", "bad_words", "return_ppl")
_seeds = random.SystemRandom()  # the caller's own generators stay untouched


class PackedSamplingParams(NamedTuple):
    """One request's rows of `SlotState`, as bytes, and what the host must know of them.

    Attributes:
        max_length: the length at which the sequence ends.
        logprob_entries: how many each sampled token has.
        processed: whether anything changes the logits before temperature.
    """

    settings: bytes
    rules: bytes
    prefixes: bytes
    max_length: int
    logprob_entries: int
    processed: bool
    guided: bool

    @property
    def nbytes(self) -> int:
        return len(self.settings) + len(self.rules) + len(self.prefixes)


def pack_sampling_params(
    config: GenerationConfig, *, prompt_length: int, session_len: int, vocab: int, eos_ids: Sequence[int]
) -> PackedSamplingParams:
    """Raises ValueError for a config that cannot be honoured with token ids and this vocabulary."""
    _check(config, vocab)
    rules, prefixes = _pack_rules(config, eos_ids)
    room = session_len - prompt_length
    max_length = prompt_length + (room if config.max_new_tokens is None else min(room, config.max_new_tokens))
    alternatives = -1 if config.logprobs is None else min(config.logprobs, vocab)
    guided = config.response_format is not None and not _is_free_text(config.response_format)
    penalties = (config.repetition_penalty, config.presence_penalty, config.frequency_penalty)
    if config.greedy:
        filters = (0, 0.0, 0, 1.0, 0.0)
    else:
        seed = _seeds.getrandbits(64) if config.random_seed is None else config.random_seed
        filters = (
            seed,
            config.temperature,
            config.top_k if 0 < config.top_k < vocab else 0,
            config.top_p,
            config.min_p,
        )
    lengths = (prompt_length, min(prompt_length + (config.min_new_tokens or 0), max_length), max_length)
    settings = (*filters, *penalties, *lengths, alternatives, config.logprobs_mode == "processed", guided, len(rules))
    return PackedSamplingParams(
        settings=np.array(settings, SETTINGS).tobytes(),
        rules=np.array(rules, RULE).tobytes(),
        prefixes=np.array(prefixes, np.int32).tobytes(),
        max_length=max_length,
        logprob_entries=1 + alternatives,
        processed=guided or penalties != (1, 0, 0) or any(rule[0] != RuleKind.STOP for rule in rules),
        guided=guided,
    )


def _is_free_text(response_format: Mapping[str, object]) -> bool:
    return {key: value for key, value in response_format.items() if value is not None} == {"type": "text"}


def _check(config: GenerationConfig, vocab: int) -> None:
    for name in _TEXT_LEVEL_FIELDS:
        if getattr(config, name):
            raise ValueError(f"{name} needs the pipeline: a request works on token ids alone")
    if config.n != 1:
        raise ValueError(f"n={config.n} needs the pipeline: submit one request for each sample")
    for name, phrases in (
        ("stop_token_ids", config.stop_phrases),
        ("bad_token_ids", config.bad_phrases),
        ("logit_bias", [tuple(config.logit_bias)] if config.logit_bias else []),
    ):
        if phrases and (largest := max(map(max, phrases))) >= vocab:
            raise ValueError(f"{name} holds id {largest}, but the vocabulary has {vocab} ids")


def _list_rules(config: GenerationConfig, eos_ids: Sequence[int]) -> Iterator[tuple[RuleKind, tuple[int, ...], float]]:
    eos = [(token,) for token in eos_ids]
    stops = config.stop_phrases
    for token, bias in (config.logit_bias or {}).items():
        yield RuleKind.BIAS, (token,), bias
    for phrase in config.bad_phrases:
        yield RuleKind.BAN, phrase, 0.0
    for phrase in eos + stops if config.min_new_tokens else ():
        yield RuleKind.HOLD, phrase, 0.0
    for phrase in stops if config.ignore_eos else eos + stops:
        yield RuleKind.STOP, phrase, 0.0


def _pack_rules(config: GenerationConfig, eos_ids: Sequence[int]) -> tuple[list[tuple], list[int]]:
    """`RULE` records, and the leading tokens of their phrases, each prefix stored once."""
    rules = []
    prefixes: list[int] = []
    starts: dict[tuple[int, ...], int] = {}
    for kind, phrase, value in dict.fromkeys(_list_rules(config, eos_ids)):
        prefix = phrase[:-1]
        if prefix not in starts:
            starts[prefix] = len(prefixes)
            prefixes += prefix
        rules.append((kind, phrase[-1], value, starts[prefix], len(prefix)))
    if len(rules) > MAX_RULES:
        raise ValueError(
            f"the EOS ids, stop_token_ids, bad_token_ids and logit_bias make {len(rules)} rules "
            f"(with min_new_tokens a stop counts twice); the limit is {MAX_RULES}"
        )
    return rules, prefixes
