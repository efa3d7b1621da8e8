"""Reuse of blocks between requests, on a real model. The order of eviction is tested with the runtime."""

from __future__ import annotations

import numpy as np
import pytest

from tests.engine.rig import assert_idle, metrics, together
from tests.support.oracle import LOGIT_TOLERANCE, random_ids, to_numpy
from tests.support.serving import finished, generate, open_engine, submit

SHARED = random_ids(200)


def test_a_shared_prefix_is_reported_and_changes_no_answer(engine, tiny, device):
    prompts = [SHARED, SHARED, SHARED[:150] + random_ids(30, 1), SHARED[:128], [1, *SHARED[1:]]]
    outputs = [generate(engine, prompt) for prompt in prompts]
    for prompt, output in zip(prompts, outputs, strict=True):
        tiny.assert_greedy(prompt, output.token_ids, device)
    assert [output.metrics.cached_tokens for output in outputs] == [0, 192, 128, 64, 0]
    assert metrics(engine).prefix_cache_hit_rate == 384 / sum(map(len, prompts))


def test_samples_submitted_together_compute_their_prompt_once_in_a_pool_too_small_for_copies(tiny, device):
    with open_engine(tiny, device, cache_max_entry_count=11, max_prefill_token_num=512) as engine:
        with together(engine):
            outputs = [submit(engine, SHARED, 5) for _ in range(8)]
        for output in outputs:
            tiny.assert_greedy(SHARED, finished(output).token_ids, device)
        assert (metrics(engine).steps, metrics(engine).prefix_hit_tokens) == (5, 7 * 192)


def test_a_cache_that_is_full_refuses_nothing(tiny, device):
    with open_engine(tiny, device, cache_max_entry_count=4) as engine:
        for prompt in (SHARED, random_ids(250, 1), SHARED[:100] + random_ids(150, 2), SHARED):
            tiny.assert_greedy(prompt, generate(engine, prompt, 6).token_ids, device)
        assert_idle(engine)


def test_switched_off_it_shares_and_keeps_nothing(tiny, device):
    with open_engine(tiny, device, enable_prefix_caching=False) as engine:
        assert [generate(engine, SHARED).metrics.cached_tokens for _ in range(2)] == [0, 0]
        assert metrics(engine).free_blocks == metrics(engine).total_blocks


def test_under_dynamic_rope_a_stretched_prompt_shares_only_with_one_of_its_length(make_checkpoint, device):
    checkpoint = make_checkpoint(max_position_embeddings=128, rope_scaling={"rope_type": "dynamic", "factor": 4.0})
    prompts = [SHARED[:100], SHARED[:120], SHARED[:180], SHARED, SHARED]

    def answers(prefix_caching):
        with open_engine(checkpoint, device, session_len=512, enable_prefix_caching=prefix_caching) as engine:
            return [generate(engine, prompt, 1, output_logits="generation") for prompt in prompts]

    warm, cold = answers(True), answers(False)
    assert [output.metrics.cached_tokens for output in warm] == [0, 64, 0, 0, 192]
    for pair in zip(warm, cold, strict=True):
        logits = [to_numpy(output.tensors["logits"]) for output in pair]
        np.testing.assert_allclose(*logits, atol=LOGIT_TOLERANCE[device])


def test_prefixes_are_shared_only_under_one_cache_salt(engine):
    salts = [None, "tenant a", "tenant b", "", "tenant a", None]
    assert [generate(engine, SHARED, 1, cache_salt=salt).metrics.cached_tokens for salt in salts] == [0] * 4 + [192] * 2


def test_a_reset_forgets_every_prefix_and_stops_no_request(engine, tiny, device):
    generate(engine, SHARED, 1)
    running = submit(engine, SHARED[:40], 20)
    engine.reset_prefix_cache()
    assert generate(engine, SHARED, 1).metrics.cached_tokens == 0
    tiny.assert_greedy(SHARED[:40], finished(running).token_ids, device)


def test_samples_of_one_prompt_start_from_a_copy_of_its_last_block(engine, tiny, device):
    with together(engine):
        outputs = [submit(engine, SHARED[:190], 5) for _ in range(3)]
    for output in outputs:
        tiny.assert_greedy(SHARED[:190], finished(output).token_ids, device)
    assert [output.metrics.cached_tokens for output in outputs] == [0, 189, 189]


@pytest.mark.gpu
@pytest.mark.parametrize("speculation", [None, {"method": "ngram", "num_speculative_tokens": 3, "adaptive": False}])
def test_rows_that_read_their_prefixes_together_give_the_same_answers(tiny, monkeypatch, speculation):
    from tmcy.backend.gpu import attention

    launches, attend = [], attention.CudaAttentionOps._attend_shared
    monkeypatch.setattr(attention, "MIN_SAVED_BYTES", 0)
    monkeypatch.setattr(attention.CudaAttentionOps, "_attend_shared", lambda *a: launches.append(attend(*a)))
    prompts = [SHARED[:130] + random_ids(130, seed % 2) + random_ids(seed * 9, seed) for seed in range(1, 7)]
    with open_engine(tiny, "cuda", session_len=512, speculative_config=speculation) as engine:
        outputs = [submit(engine, prompt, 12) for prompt in prompts]
        for prompt, output in zip(prompts, outputs, strict=True):
            tiny.assert_greedy(prompt, finished(output).token_ids, "cuda")
    assert launches
