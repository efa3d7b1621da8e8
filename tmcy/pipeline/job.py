"""From a prompt and a config, which may speak of text, to a job, whose engine part speaks only of ids."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tmcy.core import checks
from tmcy.core.generation_config import GenerationConfig
from tmcy.pipeline.session import Session
from tmcy.text.chat_template import ChatTemplate
from tmcy.text.grammar import text_without
from tmcy.text.tokenizer import Tokenizer


@dataclass
class Job:
    """One answer to be generated.

    Attributes:
        asked: The caller's config.
        config: What the engine is given.
        stop_strings: Matched on the text, by the pipeline.
        stop_phrases: The ids on which the engine will stop, EOS included.
        drops_first_space: The tokenizer's space before a text is no part of this answer. It is part of
            one that continues the prompt's text, or that a grammar has spelt out.
        keeps_stop_ids: Report the stop token among the ids, though not in the text.
    """

    input_ids: list[int]
    asked: GenerationConfig
    config: GenerationConfig
    stop_strings: list[str]
    stop_phrases: list[tuple[int, ...]]
    drops_first_space: bool
    keeps_stop_ids: bool = False
    index: int = 0
    choice: int = 0
    session: Session | None = None

    def choices(self) -> Iterator[Job]:
        """This job, once for each of its `n` answers."""
        yield self
        for choice in range(1, self.asked.n):
            yield replace(self, config=config_of_choice(self.config, choice), choice=choice)


def config_of_choice(config: GenerationConfig, choice: int) -> GenerationConfig:
    """The config of one answer out of `n`. Choice i draws with `random_seed + i`."""
    seed = config.random_seed
    return config.snapshot(n=1, random_seed=None if seed is None else (seed + choice) % 2**64)


def is_one_prompt(prompts: object) -> bool:
    """Whether this is a text, a conversation or a list of ids, rather than several prompts."""
    if isinstance(prompts, (str, bytes, Mapping)):
        return True
    if isinstance(prompts, np.ndarray):
        return prompts.ndim == 1 and prompts.dtype.kind in "iu"
    if isinstance(prompts, (list, tuple)) and prompts:
        return isinstance(prompts[0], (Mapping, numbers.Integral))
    return False


class JobMaker:
    """Makes jobs for one model. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, eos_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._eos_ids = list(eos_ids)

    def make(
        self, prompt: Any, config: GenerationConfig, templated: bool, variables: Mapping[str, Any] | None = None
    ) -> Job:
        """Raises ValueError if either is unusable. `templated` wraps a text in the chat template."""
        asked = config.snapshot()
        input_ids, is_turn = self._encode(prompt, templated, variables or {})
        stop_strings, stop_ids = self._sort_stops(asked)
        lowered = asked.snapshot(
            n=1, stop_words=None, bad_words=None, return_ppl=False, stop_token_ids=stop_ids, **self._bans(asked)
        )
        if asked.return_ppl:
            if len(input_ids) < 2:
                raise ValueError(f"scoring needs a prompt of at least 2 tokens, not {len(input_ids)}")
            lowered.prompt_logprobs = asked.prompt_logprobs or 0
        phrases = lowered.stop_phrases + [(token,) for token in self._eos_ids if not asked.ignore_eos]
        drops_first_space = self._tokenizer.prefixes_space and is_turn and not _has_grammar(asked)
        return Job(input_ids, asked, lowered, stop_strings, phrases, drops_first_space)

    def _encode(self, prompt: Any, templated: bool, variables: Mapping[str, Any]) -> tuple[list[int], bool]:
        """The prompt's ids, and whether they end at the start of the assistant's turn."""
        if isinstance(prompt, str):
            if not (templated and self._template.wraps_text):
                return self._tokenizer.encode(prompt), False
            prompt = {"role": "user", "content": prompt}
        if isinstance(prompt, Mapping):
            prompt = [prompt]
        if isinstance(prompt, np.ndarray):
            prompt = prompt.tolist()
        if isinstance(prompt, (list, tuple)):
            if all(type(token) is int or isinstance(token, np.integer) for token in prompt):
                return list(map(int, prompt)), False
            if isinstance(prompt[0], Mapping):
                return self._template.encode(prompt, **variables), True
        raise ValueError(f"a prompt is a string, a list of messages or a list of token ids, not {checks.show(prompt)}")

    def _sort_stops(self, config: GenerationConfig) -> tuple[list[str], list[Any] | None]:
        """Stop strings and stop ids. A special token may not show in the text, so it is stopped by its id."""
        strings, ids = [], list(config.stop_token_ids or ())
        for word in config.stop_words or self._template.config.stop_words or ():
            token = self._tokenizer.added_ids.get(word)
            if token is None or self._tokenizer.plain_spellings[token]:
                strings.append(word)
            else:
                ids.append(token)
        return strings, ids or None

    def _bans(self, config: GenerationConfig) -> dict[str, Any]:
        """The settings that keep `bad_words` out.

        Banning a word's usual ids is not enough: the model spells it with others. A grammar sees the text.
        """
        if not config.bad_words:
            return {}
        if _has_grammar(config):
            raise ValueError("bad_words and response_format cannot be combined; use bad_token_ids")
        added = self._tokenizer.added_ids
        banned = [added[word] for word in config.bad_words if word in added]
        if config.ignore_eos:
            banned += self._eos_ids  # a grammar cannot go on after one
        return {
            "bad_token_ids": [*(config.bad_token_ids or ()), *banned],
            "response_format": text_without(config.bad_words, set(added.values()) - set(self._eos_ids)),
        }


def _has_grammar(config: GenerationConfig) -> bool:
    return config.response_format is not None and config.response_format.get("type") != "text"
