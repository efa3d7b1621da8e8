"""Small engines, and requests that are expected to succeed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tests.support.oracle import Checkpoint, to_numpy
from tmcy import GenerationConfig, Status, TurboMind

SMALL = {"max_batch_size": 32, "max_prefill_token_num": 256, "cache_max_entry_count": 96}


def open_engine(checkpoint: Checkpoint, device: str, **settings: Any) -> TurboMind:
    return TurboMind.from_pretrained(checkpoint.path, SMALL | {"device": device} | settings)


def submit(engine: TurboMind, prompt: Any, max_new_tokens: int | None = 8, **options: Any) -> Any:
    """`options` are fields of GenerationConfig, or keyword arguments of `forward`."""
    keywords = "input_embeddings", "input_embedding_ranges", "adapter_name", "pooling"
    arguments = {key: options.pop(key) for key in keywords if key in options}
    config = GenerationConfig(max_new_tokens=max_new_tokens, **options)
    return engine.create_request().forward(prompt, config, **arguments)


def finished(output: Any) -> Any:
    assert output.wait(120) == Status.FINISH, (output.status, output.error)
    return output


def generate(engine: TurboMind, prompt: Any, max_new_tokens: int | None = 8, **options: Any) -> Any:
    return finished(submit(engine, prompt, max_new_tokens, **options))


def logits_of(engine, prompt, **options):
    return to_numpy(generate(engine, prompt, 1, output_logits="all", **options).tensors["logits"])


def generate_all(engine: TurboMind, requests: Sequence[tuple[list[int], dict[str, Any]]]) -> list[Any]:
    """Submit every (prompt, options), and only then wait."""
    return [finished(output) for output in [submit(engine, prompt, **options) for prompt, options in requests]]


def array_module(device: str) -> Any:
    """What a caller on that device makes its arrays with."""
    if device == "cpu":
        return np
    import cupy

    return cupy
