"""Launches cuda/experts.cu around two grouped GEMMs."""

from __future__ import annotations

from dataclasses import replace as with_fields
from typing import Any

import numpy as np

from tmcy.backend.gpu import variants
from tmcy.backend.gpu.compiler import Variant
from tmcy.backend.gpu.encoding import Encoding
from tmcy.backend.gpu.gemm import Mode, Queues
from tmcy.backend.gpu.launcher import Launcher
from tmcy.backend.gpu.products import Products
from tmcy.backend.gpu.quantized import format_of
from tmcy.backend.gpu.rowwise import threads_for
from tmcy.backend.gpu.tiling import Product, covering
from tmcy.backend.interface import Arena, Experts, ModelShape, Norm
from tmcy.backend.layouts import Array, StepPlan
from tmcy.backend.rounding import ceil_div

MAX_CHOSEN = 32
MAX_TILE_TOKENS = 128  # a larger tile wastes more on each queue's end than it gains


class ExpertMixer:
    def __init__(
        self, launcher: Launcher, products: Products, shape: ModelShape, arena: Arena, max_tokens: int
    ) -> None:
        self._launcher, self._products, self._shape, self._max_tokens = launcher, products, shape, max_tokens
        self._variant = variants.experts(shape)
        rows = max_tokens * shape.experts_per_token
        self._logits = arena.empty((max_tokens, shape.experts // 8 * 8 + 8), np.float32)
        self._choices = arena.empty((rows, 3), np.int32)
        self._counts = arena.zeros((shape.experts,), np.int32)
        self._tiles = arena.empty((shape.experts + rows // 8, 3), np.int32)
        self._queues = arena.empty((rows, shape.hidden), shape.dtype)  # the experts' inputs, then their outputs
        self._gated = arena.empty((rows, shape.expert_intermediate), shape.dtype)
        if shape.intermediate:
            self._shared_gated = arena.empty((max_tokens * shape.intermediate,), shape.dtype)
            self._shared = arena.empty((max_tokens, shape.hidden), shape.dtype)

    def variants(self) -> set[Variant]:
        shape, found = self._shape, {self._variant}
        matrices = [(2 * shape.expert_intermediate, shape.hidden), (shape.hidden, shape.expert_intermediate)]
        for encoding in {Encoding.of(format) for format in shape.formats or (None,)}:
            for tile, busy in {self._expect(tokens, encoding) for tokens in range(1, self._max_tokens + 1)}:
                found |= {self._products.gemm.variant(Product(tile, *matrix, encoding, busy)) for matrix in matrices}
        return found

    def _expect(self, tokens: int, encoding: Encoding) -> tuple[int, int]:
        """Tokens to a tile, so that most queues fit one; and tiles with tokens, to a power of two."""
        rows, experts = tokens * self._shape.experts_per_token, self._shape.experts
        longest = min(2 * rows // experts + 4, tokens, MAX_TILE_TOKENS)
        tile = covering(self._products.gemm.token_tiles(encoding), longest)
        return tile, 1 << (max(min(rows, experts), rows // tile) - 1).bit_length()

    def __call__(
        self, x: Array, experts: Experts, plan: StepPlan, norm: Norm, next_norm: Norm | None, replace: bool
    ) -> None:
        shape, products, tokens = self._shape, self._products, len(x)
        routing = {
            "logits": self._logits,
            "choices": self._choices,
            "counts": self._counts,
            "logit_stride": self._logits.shape[1],
            "token_count": tokens,
        }
        products(Mode.STORE_FLOAT, x, experts.router, self._logits[:tokens], norm=norm)
        choose = self._launcher.kernel(self._variant, "choose")
        choose((ceil_div(tokens, 4),), 128, tokens=plan.tokens, renormalize=experts.renormalize, **routing)
        self._run_chosen(x, experts, norm, routing)
        if experts.shared:
            gate_up, down = experts.shared
            gated = self._shared_gated[: tokens * down.weight.shape[1]].reshape(tokens, -1)
            products(Mode.GATE, x, gate_up, gated, norm=norm, next_linear=down)
            products(Mode.STORE, gated, down, self._shared[:tokens])

        if not products.takes_norms_early(tokens):
            next_norm = None
        self._launcher.kernel(self._variant, "combine")(
            (tokens,),
            min(threads_for(x), 256),
            outputs=self._queues,
            shared=self._shared if experts.shared else None,
            next_gamma=next_norm and next_norm.weight,
            x=x,
            normed=products.normed,
            width=shape.hidden,
            replace=replace,
            eps=next_norm.eps if next_norm else 0.0,
            **routing,
        )
        products.note_normed(x, next_norm)

    def _run_chosen(self, x: Array, experts: Experts, norm: Norm, routing: dict[str, Any]) -> None:
        """Leaves each expert's outputs in its queue."""
        shape, gemm, threads = self._shape, self._products.gemm, min(threads_for(x), 256)
        rows = len(x) * shape.experts_per_token
        tile, busy = self._expect(len(x), Encoding.of(format_of(experts.gate_up.weight)))
        tiles = self._tiles[: min(rows, shape.experts + rows // tile)]
        self._launcher.kernel(self._variant, "dispatch")(
            (len(x) + shape.experts // (threads // 32) + 1,),
            threads,
            x=x,
            gamma=norm.weight,
            queues=self._queues,
            tiles=tiles,
            tile_count=len(tiles),
            tile_tokens=tile,
            width=shape.hidden,
            eps=norm.eps,
            **routing,
        )
        queues = Queues(tiles, tile, shape.experts, busy, fresh=True)
        gemm(Mode.GATE, self._queues[:rows], experts.gate_up, self._gated[:rows], queues=queues)
        gemm(Mode.STORE, self._gated[:rows], experts.down, self._queues[:rows], queues=with_fields(queues, fresh=False))
