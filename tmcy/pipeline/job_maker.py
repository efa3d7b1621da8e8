"""From a prompt and a config, which may speak of text, to a job, whose engine part speaks only of ids."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from tmcy.core.generation_config import GenerationConfig
from tmcy.pipeline.job import Job
from tmcy.pipeline.prompts import one_prompt
from tmcy.text.chat_template import ChatTemplate, check_turn_count
from tmcy.text.grammar import text_without
from tmcy.text.messages import plain
from tmcy.text.parsing import ChatFormat, ToolUse
from tmcy.text.tokenizer import Tokenizer


class JobMaker:
    """Makes jobs for one model. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, eos_ids: Sequence[int], session_len: int) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._eos_ids = list(eos_ids)
        self._session_len = session_len
        special = frozenset(tokenizer.special_ids.values())
        self._spellings_showing = lru_cache(16)(lambda shown: tokenizer.spellings_hiding(special - shown))

    def make(
        self,
        prompt: Any,
        config: GenerationConfig,
        templated: bool,
        variables: Mapping[str, Any] | None = None,
        *,
        add_special_tokens: bool | None = None,
        chat_format: ChatFormat | None = None,
        tool_use: ToolUse | None = None,
        split_reasoning: bool | None = None,
    ) -> Job:
        """Raises ValueError if the prompt or the config is unusable.

        With `chat_format`, a conversation gets a plan; see `ChatFormat.plan`. `encode` describes the other arguments.
        """
        asked, variables = config.snapshot(), variables or {}
        prompt = self._wrapped(prompt, templated)
        input_ids = self._encode(prompt, variables, add_special_tokens, chat_format, self._session_len)
        plan = None
        if chat_format is not None and _is_conversation(prompt):
            plan = chat_format.plan(input_ids, tool_use, asked.response_format, split_reasoning)
        elif tool_use is not None and tool_use.is_forced:
            raise ValueError("tool_choice can force a call only in a conversation, in the chat template")
        grammar = asked.response_format if plan is None else plan.response_format
        has_grammar = grammar is not None and grammar.get("type") != "text"
        stop_strings, stop_ids = self._sort_stops(asked)
        changes = {"stop_token_ids": stop_ids, "response_format": grammar} | self._bans(asked, has_grammar)
        lowered = asked.snapshot(n=1, stop_words=None, bad_words=None, return_ppl=False, **changes)
        if asked.return_ppl:
            if len(input_ids) < (least := 2 + max(0, asked.logprob_start_len)):
                raise ValueError(f"scoring needs a prompt of at least {least} tokens, not {len(input_ids)}")
            lowered.prompt_logprobs = asked.prompt_alternatives or 0
        phrases = lowered.stop_phrases + [(token,) for token in self._eos_ids if not asked.ignore_eos]
        starts_turn = _is_conversation(prompt) and not variables.get("continue_final_message")
        drops_first_space = self._tokenizer.prefixes_space and starts_turn and not has_grammar
        spellings = self._tokenizer.spellings
        if asked.skip_special_tokens:
            spellings = self._spellings_showing(plan.shown_ids if plan else frozenset())
        return Job(input_ids, asked, lowered, spellings, stop_strings, phrases, drops_first_space, plan)

    def encode(
        self,
        prompt: Any,
        templated: bool,
        variables: Mapping[str, Any] | None = None,
        *,
        add_special_tokens: bool | None = None,
        chat_format: ChatFormat | None = None,
        limit: int | None = None,
    ) -> list[int]:
        """A prompt's ids.

        Args:
            templated: Wrap a text in the chat template, as a user's turn.
            variables: For the chat template.
            add_special_tokens: Let the tokenizer add its BOS. By default it does so for a text, and not for a template.
            chat_format: Adapts the calls and the reasoning in a conversation to the template.
            limit: A text with far more tokens raises PromptTooLong, before most of it is tokenised.
        """
        return self._encode(self._wrapped(prompt, templated), variables or {}, add_special_tokens, chat_format, limit)

    def _wrapped(self, prompt: Any, templated: bool) -> str | list[Any]:
        prompt = one_prompt(prompt)
        return self._template.wrap(prompt) if isinstance(prompt, str) and templated else prompt

    def _encode(
        self,
        prompt: str | list[Any],
        variables: Mapping[str, Any],
        special: bool | None,
        chat_format: ChatFormat | None,
        limit: int | None,
    ) -> list[int]:
        if _is_conversation(prompt):
            check_turn_count(prompt, limit)  # before `history` copies them
            messages = prompt if chat_format is None else chat_format.history(prompt, plain(variables.get("tools")))
            return self._template.prompt_ids(messages, variables, special, limit)
        if not isinstance(prompt, str):
            return prompt
        if limit is not None:
            self._tokenizer.check_fits(prompt, limit)
        return self._tokenizer.encode(prompt, special is not False)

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

    def _bans(self, config: GenerationConfig, has_grammar: bool) -> dict[str, Any]:
        """The settings that keep `bad_words` out.

        Banning a word's usual ids is not enough: the model spells it with others. A grammar sees the text.
        """
        if not config.bad_words:
            return {}
        if has_grammar:
            raise ValueError("bad_words cannot be combined with response_format or a forced tool; use bad_token_ids")
        added = self._tokenizer.added_ids
        # A grammar does not see special tokens, so a word that has one is also banned by its ids.
        banned: list[Any] = [
            added[word] if word in added else self._tokenizer.encode(word, add_special_tokens=False)
            for word in config.bad_words
            if word in added or self._tokenizer.special_tokens_in(word)
        ]
        if config.ignore_eos:
            banned += self._eos_ids  # a grammar cannot go on after one
        return {
            "bad_token_ids": [*(config.bad_token_ids or ()), *banned],
            "response_format": text_without(config.bad_words, set(added.values()) - set(self._eos_ids)),
        }


def _is_conversation(prompt: str | list[Any]) -> bool:
    return isinstance(prompt, list) and bool(prompt) and not isinstance(prompt[0], int)
