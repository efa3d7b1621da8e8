"""Latent attention in float32, as it is defined: the cached latents are expanded to every head's keys and values."""

from __future__ import annotations

import numpy as np

from tmcy.backend.latent_attention import LatentParams, LatentShape
from tmcy.backend.layouts import BLOCK_TOKENS, Array, StepPlan
from tmcy.backend.quantized import Quantized
from tmcy.backend.reference.attention import ReferencePagedOps, rotate
from tmcy.backend.reference.lora import LoraAddend
from tmcy.backend.reference.streams import HostDriver, queued


def block_bytes(shape: LatentShape) -> int:
    return BLOCK_TOKENS * shape.cell_dim * 4


class ReferenceLatentOps(ReferencePagedOps):
    def __init__(self, driver: HostDriver, shape: LatentShape, max_query_tokens: int) -> None:
        super().__init__(driver, max_query_tokens)
        self._shape = shape

    @queued
    def attend(
        self,
        queries: Array,
        latents: Array,
        params: LatentParams,
        rotary: Array,
        cache: Array,
        plan: StepPlan,
        *,
        scratch: Array,
        out: Array,
        addend: LoraAddend | None = None,
    ) -> None:
        shape = self._shape
        plain, turning = np.split(queries.reshape(len(queries), shape.heads, -1), [shape.key_dim], axis=-1)
        turned = self._rotate(turning, rotary)
        latent, key = np.split(latents, [shape.latent_dim], axis=-1)
        latent = params.norm_weight * latent / np.sqrt(np.mean(latent**2, axis=-1, keepdims=True) + params.eps)
        new_cells = np.concatenate([latent, self._rotate(key[:, None], rotary)[:, 0]], axis=-1)
        cells = cache.view(np.float32).reshape(len(cache), BLOCK_TOKENS, shape.cell_dim)
        up = params.up.arrays[0] if isinstance(params.up, Quantized) else params.up
        scratch[...] = np.nan

        for run in self._write_and_list(plan, cells, new_cells):
            context = np.arange(run.positions[-1] + 1)
            cached, rotated_keys = np.split(run.read(cells, context), [shape.latent_dim], axis=-1)
            expanded = cached @ up.T
            if addend:
                addend(cached, expanded, like=run.rows)
            expanded = expanded.reshape(len(context), shape.heads, -1).swapaxes(0, 1)
            keys, values = np.split(expanded, [shape.key_dim], axis=-1)  # each [heads, context, width]
            scores = plain[run.rows].swapaxes(0, 1) @ keys.swapaxes(1, 2)
            scores += turned[run.rows].swapaxes(0, 1) @ rotated_keys.T
            scores = np.where(context > run.positions[:, None], -np.inf, scores * np.float32(params.scale))
            weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
            mixed = weights @ values / weights.sum(axis=-1, keepdims=True)
            out[run.rows] = mixed.swapaxes(0, 1).reshape(len(run.positions), -1)

    def _rotate(self, heads: np.ndarray, rotary: np.ndarray) -> np.ndarray:
        if self._shape.adjacent_pairs:
            heads = np.concatenate([heads[..., 0::2], heads[..., 1::2]], axis=-1)
        return rotate(heads, rotary)
