"""Layers of different kinds over one pool, on real models."""

from __future__ import annotations

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.engine.rig import assert_idle, metrics, spied, together
from tests.support.oracle import LOGIT_TOLERANCE, random_ids
from tests.support.serving import finished, generate, open_engine, submit
from tmcy.backend.reference.device import ReferenceDevice
from tmcy.core.cache_spec import PagedCacheSpec, RecurrentCacheSpec
from tmcy.engine.worker.cache_layout import CacheLayout

WINDOW = 192
KIB = 1024


def test_a_sequence_ten_windows_long_holds_about_one_and_still_gets_prefix_hits(make_checkpoint, device):
    mistral, prompt, held = make_checkpoint("mistral", sliding_window=WINDOW), random_ids(10 * WINDOW), []
    with spied(mistral, device, cache_max_entry_count=8, max_prefill_token_num=64) as (engine, spy):
        spy.on_wait = lambda: held.append(engine.get_schedule_metrics(0).active_blocks)
        first = generate(engine, prompt, 70)
        second = generate(engine, [*prompt, *first.token_ids, 5], 4)
        assert_idle(engine)
    mistral.assert_greedy(prompt, first.token_ids, device)
    mistral.assert_greedy([*prompt, *first.token_ids, 5], second.token_ids, device)
    assert max(held) <= WINDOW // 64 + 2 and second.metrics.cached_tokens == 10 * WINDOW + 64


def test_full_and_windowed_layers_share_the_pool_under_preemption_and_hits(make_checkpoint, device):
    kinds = ["sliding_attention", "full_attention", "sliding_attention"]
    model = make_checkpoint("qwen2", num_hidden_layers=3, layer_types=kinds, use_sliding_window=True, sliding_window=50)
    reference = AutoModelForCausalLM.from_pretrained(model.path, dtype=torch.float32)
    prompts = [random_ids(200) + random_ids(50 + seed, seed) for seed in range(1, 7)]
    with open_engine(model, device, cache_max_entry_count=6, max_prefill_token_num=100) as engine:
        with together(engine):
            outputs = [submit(engine, prompt, 70) for prompt in prompts]
        for prompt, output in zip(prompts, outputs, strict=True):
            logits = reference(torch.tensor([prompt + finished(output).token_ids])).logits[0, len(prompt) - 1 : -1]
            shortfall = logits.max(1).values - logits[range(70), output.token_ids]
            assert shortfall.max() <= LOGIT_TOLERANCE[device]
        snapshot = metrics(engine)
        assert snapshot.preemptions and snapshot.prefix_hit_tokens and engine.session_len > 6 * 64


@pytest.mark.parametrize(
    ("specs", "groups", "block_kib"),
    [
        ([PagedCacheSpec(256 * KIB)] * 32, 1, 32 * 256),
        ([PagedCacheSpec(128 * KIB, 128), PagedCacheSpec(128 * KIB)] * 12, 2, 12 * 128),
        (([PagedCacheSpec(512 * KIB, 1024)] * 5 + [PagedCacheSpec(256 * KIB)]) * 5, 10, 1536),
        (([RecurrentCacheSpec(2096 * KIB)] * 3 + [PagedCacheSpec(256 * KIB)]) * 8, 25, 2096),
    ],
)
def test_no_two_layers_of_a_group_share_a_byte_and_little_is_wasted(specs, groups, block_kib):
    layout = CacheLayout(specs)
    _, caches = layout.allocate(ReferenceDevice(strict=False).arena(), 2)
    assert [cache.blocks.shape for cache in caches] == [(2, spec.block_bytes) for spec in specs]
    for number, cache in enumerate(caches):
        assert not any(
            np.shares_memory(cache.blocks, other.blocks) for other in caches[:number] if other.group == cache.group
        )
        assert not any(np.shares_memory(cache.blocks[0], other.blocks[1]) for other in caches)
    assert len(layout.groups) == groups and layout.block_bytes == block_kib * KIB
    assert len(layout.groups) * layout.block_bytes <= 1.2 * sum(spec.block_bytes for spec in specs)
