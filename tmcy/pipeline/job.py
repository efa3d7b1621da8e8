"""One answer that is to be generated, with all that the engine and the text side need for it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from tmcy.core.generation_config import GenerationConfig
from tmcy.pipeline.session import Session
from tmcy.text.parsing import AnswerPlan


@dataclass
class Job:
    """`JobMaker` makes these, and an `Answer` runs one.

    Attributes:
        asked: The caller's config.
        config: What the engine is given.
        spellings: The bytes that each id adds to the answer's text.
        stop_strings: Matched on the text, by the pipeline.
        stop_phrases: The ids on which the engine will stop, EOS included.
        drops_first_space: The tokenizer's space before a text is no part of this answer. It is part of
            one that continues the prompt's text, or that a grammar has spelt out.
        plan: How to find the reasoning and the tool calls in the answer to a conversation.
        parses: Put what the plan finds into the responses.
        keeps_stop_ids: Report the stop token among the ids, though not in the text.
    """

    input_ids: list[int]
    asked: GenerationConfig
    config: GenerationConfig
    spellings: Mapping[int, bytes]
    stop_strings: list[str]
    stop_phrases: list[tuple[int, ...]]
    drops_first_space: bool
    plan: AnswerPlan | None = None
    parses: bool = False
    keeps_stop_ids: bool = False
    index: int = 0
    choice: int = 0
    session: Session | None = None
    adapter_name: str | None = None

    def choices(self) -> Iterator[Job]:
        """This job, once for each of its `n` answers."""
        yield self
        for choice in range(1, self.asked.n):
            yield replace(self, config=config_of_choice(self.config, choice), choice=choice)


def config_of_choice(config: GenerationConfig, choice: int) -> GenerationConfig:
    """The config of one answer out of `n`. Choice i draws with `random_seed + i`."""
    seed = config.random_seed
    return config.snapshot(n=1, random_seed=None if seed is None else (seed + choice) % 2**64)
