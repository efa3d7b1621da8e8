"""How much an engine takes on, and how much memory it takes for that."""

from __future__ import annotations

import re
from dataclasses import dataclass

from tmcy.backend.interface import Device
from tmcy.backend.layouts import BLOCK_TOKENS
from tmcy.core.engine_config import TurbomindEngineConfig
from tmcy.models.weights.model_weights import ModelWeights

SLOW = 10
"""Loading, sleeping, waking and updating may take this many times `rank_timeout`."""

MAX_SHARED_BLOCKS = 2**18
"""A share of free memory never gives more blocks than this: 16 million tokens, which the host must index."""

MAX_VERIFIED_TOKENS = 512
"""Drafts never bring a step beyond this many rows of logits. So large a step is bound by arithmetic."""

SHORT_STEP_WORK = 55 * 10**11
"""The multiply-adds of a short step, which an H100 does in about 20 ms."""

CPU_CACHE_BYTES = 2 << 30
"""On the CPU, a share of free memory never gives more than this, unless `cache_max_bytes` does."""

_BATCH_SIZES = {"H100": 1024, "H200": 1024, "GH200": 1024, "H800": 1024, "A100": 384, "A800": 384}


@dataclass(frozen=True)
class Limits:
    """The sizes that buffers are allocated for."""

    session_len: int
    max_batch_size: int
    prefill_tokens: int
    phases: int
    max_samples: int

    @staticmethod
    def of(config: TurbomindEngineConfig) -> Limits:
        assert config.session_len and config.max_batch_size, "the config must have been resolved"
        prefill_tokens = min(config.max_prefill_token_num, config.session_len * config.max_batch_size)
        rows, drafts = config.max_batch_size, config.speculation and config.speculation.num_speculative_tokens or 0
        samples = max(rows, min(rows * (1 + drafts), MAX_VERIFIED_TOKENS))
        return Limits(config.session_len, rows, prefill_tokens, 2 if config.async_ else 1, samples)

    @property
    def max_tokens(self) -> int:
        return self.prefill_tokens + self.max_samples


def default_batch_size(device: Device) -> int:
    if device.kind == "cpu":
        return 64
    words = re.findall(r"\w+", device.name)
    return next((size for card, size in _BATCH_SIZES.items() if card in words), 128)


def short_step_tokens(weights: ModelWeights) -> int:
    """The tokens of a step that streaming requests can bear to wait for: 768 on an 8B model."""
    layers = weights.config.layers
    tokens = SHORT_STEP_WORK // max(1, weights.decoder.declared.gemm_shapes(layers, 0).layer_weights * layers)
    return min(max(512, tokens // 256 * 256), 1 << 30)


def cache_entries(config: TurbomindEngineConfig, device: Device, block_bytes: int) -> int:
    """How many blocks of all layers fit, now that all else is allocated. A MemoryError says what to change."""
    free, entries, cap = device.free_bytes(), config.cache_max_entry_count, config.cache_max_bytes
    one_block = f"one block of the KV cache ({BLOCK_TOKENS} tokens) takes {size_text(block_bytes)}"
    if cap is not None and cap < block_bytes:
        raise MemoryError(f"cache_max_bytes is {cap}, but {one_block}; raise it")
    blocks = int(entries) if entries >= 1 else min(int(entries * free) // block_bytes, MAX_SHARED_BLOCKS)
    if cap is not None:
        blocks = min(blocks, cap // block_bytes)
    elif entries < 1 and device.kind == "cpu":
        blocks = min(blocks, max(1, CPU_CACHE_BYTES // block_bytes))
    if blocks == 0:
        raise MemoryError(
            f"{one_block}, more than {entries:g} of the {size_text(free)} left on {device.name}; raise "
            "cache_max_entry_count, or lower max_batch_size, max_prefill_token_num or session_len"
        )
    if blocks * block_bytes > free:
        raise MemoryError(
            f"{blocks} blocks of KV cache need {size_text(blocks * block_bytes)}, and {device.name} has "
            f"{size_text(free)} left; lower cache_max_entry_count to {free // block_bytes} or less, or to a fraction"
        )
    return blocks


def size_text(nbytes: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if nbytes < 1024:
            return f"{nbytes:.4g} {unit}"
        nbytes /= 1024
    return f"{nbytes:,.2f} GiB"
