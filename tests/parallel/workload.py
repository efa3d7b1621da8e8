"""One mixed load, and what it gives, for comparing ways of splitting a model."""

from __future__ import annotations

from typing import Any

import numpy as np

from tests.engine.rig import together
from tests.support.oracle import LOGIT_TOLERANCE, random_ids, to_numpy
from tests.support.serving import array_module, finished, submit
from tmcy import TurboMind

SETTINGS = {"max_batch_size": 8, "max_prefill_token_num": 64, "cache_max_entry_count": 6, "session_len": 256}
"""Small enough for chunking and preemption."""

SAMPLED = {"do_sample": True, "temperature": 1.0, "top_k": 0, "ignore_eos": True, "logprobs": 2}


def run(engine: TurboMind) -> dict[str, Any]:
    """Plain data: each request's tokens, and the numbers that came with them."""
    xp = array_module(engine.device.kind)
    rows = xp.asarray(np.random.default_rng(0).standard_normal((20, engine.model_config.shape.hidden), np.float32))
    with together(engine):
        outputs = {
            "greedy": submit(engine, random_ids(60, 1), 10, ignore_eos=True, logprobs=2),
            "seeded": submit(engine, random_ids(126, 2), 10, random_seed=7, repetition_penalty=1.3, **SAMPLED),
            "guided": submit(
                engine, random_ids(62, 3), 10, response_format={"type": "regex", "regex": "[0-9]{6}"}, logprobs=0
            ),
            "patched": submit(
                engine,
                xp.asarray(random_ids(90, 4)),
                3,
                input_embeddings=rows,
                input_embedding_ranges=[(0, 5), (55, 70)],
                output_logits="all",
                output_last_hidden_state="generation",
                prompt_logprobs=0,
                ignore_eos=True,
            ),
        }
    results: dict[str, Any] = {}
    for name, output in outputs.items():
        scores = [*(finished(output).logprobs or ()), *(output.prompt_logprobs or ())]
        tensors = [to_numpy(tensor).ravel() for tensor in output.tensors.values()]
        numbers = np.concatenate([[next(iter(row.values())) for row in scores], *tensors])
        results[name] = {"tokens": output.token_ids, "numbers": numbers.tolist()}
    return results


def assert_same(results: dict[str, Any], expected: dict[str, Any], device: str) -> None:
    """In 16 bits a split model rounds differently, so there one request may meet a near tie and go its own way."""
    alike = [name for name in expected if results[name]["tokens"] == expected[name]["tokens"]]
    assert len(alike) >= len(expected) - (device == "cuda"), f"only {alike} have the same tokens"
    for name in alike:
        numbers = results[name]["numbers"], expected[name]["numbers"]
        np.testing.assert_allclose(*numbers, atol=LOGIT_TOLERANCE[device], err_msg=name)
