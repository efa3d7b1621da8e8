"""The stack of layers."""

from __future__ import annotations

import math

from tmcy.backend.interface import Arena, Device, ModelOps, ModelShape
from tmcy.backend.layouts import Array
from tmcy.checkpoint import ModelWeights
from tmcy.core.batch_op import BatchOp
from tmcy.core.keys import HIDDEN_STATES, PLAN
from tmcy.core.tensor_map import TensorMap
from tmcy.models.attention_layer import UnifiedAttentionLayer
from tmcy.models.ffn import FFN
from tmcy.models.parallel import Whole


class UnifiedDecoder:
    """Runs every layer over the residual stream, in place. It owns the KV cache."""

    def __init__(
        self,
        ops: ModelOps,
        part: Whole,
        weights: ModelWeights,
        shape: ModelShape,
        device: Device,
        arena: Arena,
        *,
        max_tokens: int,
    ) -> None:
        dtype = weights.embedding.dtype
        self._attention = UnifiedAttentionLayer(
            ops, part, shape, weights.rope, arena, dtype=dtype, max_tokens=max_tokens
        )
        self._ffn = FFN(ops, part, shape, arena, dtype=dtype, max_tokens=max_tokens)
        self._layers = weights.layers
        self._next_norms = [*(layer.attention_norm for layer in weights.layers[1:]), None]
        self._dtype = dtype
        self._block_shape = (shape.kv_heads, 2, device.page_size(shape))
        self._caches: list[Array] = []
        self.block_bytes = len(self._layers) * math.prod(self._block_shape) * dtype.itemsize

    def allocate_cache(self, arena: Arena, blocks: int) -> None:
        """This comes last, because the cache takes its share of what everything else has left."""
        self._caches = list(arena.empty((len(self._layers), blocks, *self._block_shape), self._dtype))

    def run(self, op: BatchOp, phase: int, env: TensorMap) -> None:
        self._attention.run(op, phase, env)
        if op is BatchOp.FORWARD:
            x, plan = env[HIDDEN_STATES], env[PLAN]
            for layer, cache, next_norm in zip(self._layers, self._caches, self._next_norms, strict=True):
                self._attention.forward(x, layer, cache, plan)
                self._ffn.forward(x, layer, plan, next_norm)
