"""How much memory an engine takes, and that it gives all of it back."""

from __future__ import annotations

import gc
from types import SimpleNamespace

import pytest

from tests.engine.rig import metrics, open_on
from tests.support.oracle import random_ids
from tests.support.serving import finished, generate, open_engine, submit
from tmcy.backend.reference.device import ReferenceDevice
from tmcy.backend.select import open_device
from tmcy.engine.worker.limits import default_batch_size

MIB = 1 << 20
BLOCK = {"cpu": 128 << 10, "cuda": 64 << 10}


def test_a_share_is_taken_of_what_the_weights_and_workspace_leave(tiny):
    device = ReferenceDevice(capacity=64 * MIB)
    with open_on(device, tiny, cache_max_entry_count=0.5) as engine:
        usage = engine.memory_usage()
        assert device.free_bytes() == 64 * MIB - sum(usage.values())
        assert 0 <= (64 * MIB - usage["weights"] - usage["workspace"]) / 2 - usage["kv_cache"] < BLOCK["cpu"]
        with open_on(device, tiny, cache_max_entry_count=0.5) as second:
            assert 0 < second.memory_usage()["kv_cache"] < usage["kv_cache"] / 2
    assert device.free_bytes() == 64 * MIB


@pytest.mark.parametrize(("entries", "cap", "blocks"), [(7, None, 7), (7, 100, 7), (70, 5.5, 5), (0.8, 33, 33)])
def test_the_block_count_and_the_byte_cap_both_hold(tiny, device, entries, cap, blocks):
    cap = cap and int(cap * BLOCK[device])
    with open_engine(tiny, device, cache_max_entry_count=entries, cache_max_bytes=cap) as engine:
        assert (metrics(engine).total_blocks, engine.session_len) == (blocks, min(2048, 64 * blocks))


@pytest.mark.parametrize(
    ("capacity", "settings", "message"),
    [
        (1, {}, r"weights need 1\.8\d* MiB, and CPU .* has 1 MiB free; use a smaller model"),
        (3, {}, r"workspace needs more than .* lower max_batch_size \(32\)"),
        (12, {}, r"96 blocks of KV cache need 12 MiB.* lower cache_max_entry_count to \d+ or less"),
        (12, {"cache_max_entry_count": 0.001}, r"one block .* takes 128 KiB.* raise cache_max_entry_count"),
        (12, {"cache_max_bytes": 1000}, r"cache_max_bytes is 1000, but one block"),
    ],
)
def test_what_does_not_fit_says_what_to_change_and_keeps_nothing(tiny, capacity, settings, message):
    device = ReferenceDevice(capacity=capacity * MIB)
    with pytest.raises(MemoryError, match=message):
        open_on(device, tiny, **settings)
    assert device.free_bytes() == capacity * MIB


def test_two_engines_serve_side_by_side_and_one_outlives_the_other(tiny, make_checkpoint, device):
    other, prompt = make_checkpoint(seed=1), random_ids(70)
    with open_engine(tiny, device) as first, open_engine(other, device) as second:
        outputs = [submit(engine, prompt, 30) for engine in (first, second)]
        tiny.assert_greedy(prompt, finished(outputs[0]).token_ids, device)
        first.close()
        other.assert_greedy(prompt, finished(outputs[1]).token_ids, device)
        other.assert_greedy(prompt, generate(second, prompt).token_ids, device)


def test_device_memory_returns_on_sleep_and_is_flat_over_ten_engines(tiny, device):
    shared = open_device(device)

    def free() -> int:
        with shared.activate():
            return shared.free_bytes()

    levels = []
    for cycle in range(11):
        engine = open_on(shared, tiny, cache_max_entry_count=2048 if device == "cuda" else 96)
        generate(engine, random_ids(70), 3)
        awake, held = free(), sum(engine.memory_usage().values())
        engine.sleep(0, 1)
        assert free() - awake >= 0.97 * held
        engine.wake_up(0)
        if cycle % 2:
            engine.close()
        del engine
        gc.collect()
        levels.append(free())
    assert max(levels[1:]) - min(levels[1:]) <= (8 * MIB if device == "cuda" else 0)  # the first loads kernels


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("NVIDIA H100 80GB HBM3", 1024),
        ("NVIDIA GH200 480GB", 1024),
        ("NVIDIA A100-SXM4-80GB", 384),
        ("NVIDIA RTX A1000", 128),
    ],
)
def test_the_default_batch_size_goes_by_the_cards_whole_name(name, size):
    assert default_batch_size(SimpleNamespace(kind="cuda", name=name)) == size
