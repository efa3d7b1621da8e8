"""Synthetic jobs: requests of given lengths, with random prompts."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from tmcy.core.generation_config import GenerationConfig

STANDARD_WORKLOADS = Path(__file__).with_name("workloads.json")

_LONG_PROMPT = 8192


@dataclass(frozen=True)
class Workload:
    """The requests of one job. They ignore EOS, so each gives exactly its output length.

    Attributes:
        requests: (prompt length, output length) of each.
        sampling: Fields of GenerationConfig. With none it is greedy; top-k is off unless given.
        prefix: The tokens that come before each prompt. Each `group` requests in a row have the same ones.
        rate: Arrivals a second. None submits all the requests together.
    """

    requests: list[list[int]]
    sampling: dict[str, Any] = field(default_factory=dict)
    prefix: int = 0
    group: int = 1
    rate: float | None = None

    @property
    def output_tokens(self) -> int:
        return sum(outputs for _, outputs in self.requests)

    @property
    def context(self) -> int:
        """The length of its longest sequence."""
        return self.prefix + max(map(sum, self.requests))

    def warm_up(self) -> Workload:
        """The start of the job: up to 64 requests, or one if they are very long, for four tokens each."""
        count = 1 if self.requests[0][0] > _LONG_PROMPT else 64
        return replace(self, requests=[[prompt, min(outputs, 4)] for prompt, outputs in self.requests[:count]])

    def prompts(self, rng: np.random.Generator, vocab: int) -> list[list[int]]:
        """Fresh random prompts, away from the special tokens at either end of a vocabulary."""
        low, high = (1000, 30000) if vocab > 30000 else (0, vocab)
        prefixes = [rng.integers(low, high, self.prefix).tolist() for _ in self.requests[:: self.group]]
        return [
            prefixes[number // self.group] + rng.integers(low, high, length).tolist()
            for number, (length, _) in enumerate(self.requests)
        ]

    def configs(self, **options: Any) -> Iterator[GenerationConfig]:
        sampling = {"do_sample": True, "top_k": 0, **self.sampling} if self.sampling else {}
        for _, outputs in self.requests:
            yield GenerationConfig(max_new_tokens=outputs, ignore_eos=True, **sampling, **options)


def read_workloads(path: Path = STANDARD_WORKLOADS) -> dict[str, Workload]:
    return {name: Workload(**fields) for name, fields in json.loads(path.read_text()).items()}
