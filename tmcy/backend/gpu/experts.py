"""Launches cuda/experts.cu around two grouped GEMMs."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from tmcy.backend.gpu import variants
from tmcy.backend.gpu.compiler import Variant
from tmcy.backend.gpu.gemm import Mode, Queues
from tmcy.backend.gpu.gemm_dispatch import GemmDispatch
from tmcy.backend.gpu.kernel_format import KernelFormat
from tmcy.backend.gpu.launcher import Launcher
from tmcy.backend.gpu.quantized import format_of
from tmcy.backend.gpu.rowwise import norm_fields, norm_threads
from tmcy.backend.gpu.tiling import GemmProblem, covering
from tmcy.backend.interface import Arena
from tmcy.backend.layouts import Array, StepPlan
from tmcy.backend.model_ops import Activation, AddResidual, ExpertWeights, GemmShapes, Normed, Operand, Routing, Store
from tmcy.backend.rounding import ceil_div

MAX_CHOSEN = MAX_GROUPS = 32  # a lane to each
FEW_TOKENS = 4
MAX_BLOCK_M = 192  # a larger tile wastes more on each queue's end than it gains


class ExpertMixer:
    def __init__(
        self, launcher: Launcher, dispatch: GemmDispatch, shapes: GemmShapes, arena: Arena, max_tokens: int
    ) -> None:
        self._launcher, self._dispatch, self._shapes, self._max_tokens = launcher, dispatch, shapes, max_tokens
        self._kernels = {shape.routing: variants.experts(shapes.dtype, shape.routing) for shape in shapes.mixtures}
        rows = max_tokens * max(routing.top_k for routing in self._kernels)
        experts = max(routing.experts for routing in self._kernels)
        self._choices = arena.empty((rows, 3), np.int32)
        self._counts = arena.zeros((experts,), np.int32)
        self._tiles = arena.empty((experts + rows // 8, 3), np.int32)
        self._queues = arena.empty((rows, shapes.hidden), shapes.dtype)  # the experts' inputs, then their outputs
        self._gated = {width: arena.empty((rows, width), shapes.dtype) for width in {m.width for m in shapes.mixtures}}

    def variants(self) -> set[Variant]:
        found, hidden, dtype = set(self._kernels.values()), self._shapes.hidden, self._shapes.dtype
        for routing, width, *weight_formats, activation in self._shapes.mixtures:
            gate_up, down = formats = [KernelFormat.of(format) for format in weight_formats]
            found |= {variants.packing(dtype, format) for format in formats if format.bits < 16}
            for m, busy in {self._expect(tokens, routing, formats) for tokens in range(1, self._max_tokens + 1)}:
                problems = GemmProblem(m, 2 * width, hidden, gate_up, busy), GemmProblem(m, hidden, width, down, busy)
                plans = map(self._dispatch.gemm.plan, problems, (activation, Activation.SILU))
                found |= {plan.variant for plan in plans}
        return found

    def _expect(self, tokens: int, routing: Routing, formats: Iterable[KernelFormat]) -> tuple[int, int]:
        """Tokens to a tile, so that most queues fit one; and tiles with tokens, to a power of two.

        Both products run on the same tiles, so the size must be one that each of their `formats` has.
        """
        rows, experts = tokens * routing.top_k, routing.experts
        longest = min(2 * rows // experts + 4, tokens, MAX_BLOCK_M)
        block_m = min(covering(self._dispatch.gemm.block_ms(format), longest) for format in formats)
        return block_m, 1 << (max(min(rows, experts), rows // block_m) - 1).bit_length()

    def __call__(
        self,
        x: Normed,
        logits: Array,
        experts: ExpertWeights,
        shared: Array | None,
        plan: StepPlan,
        epilogue: Store | AddResidual,
    ) -> Operand:
        dispatch, routing, tokens = self._dispatch, experts.routing, len(logits)
        if isinstance(epilogue, AddResidual) and (
            epilogue.post_norm or epilogue.scale != 1 or epilogue.stream_scale is not None
        ):
            y = self(x, logits, experts, shared, plan, Store(dispatch.normed[:tokens]))
            return dispatch.add_residual(y, epilogue)
        variant = self._kernels[routing]
        routed = {
            "logits": logits,
            "choices": self._choices,
            "counts": self._counts,
            "logit_stride": logits.shape[1],
            "token_count": tokens,
        }
        router = {
            "tokens": plan.tokens,
            "selection_bias": experts.selection_bias,
            "renormalize": routing.renormalize,
            "expert_scales": experts.scales,
            "scale": routing.scale,
            "logit_scale": routing.logit_scale,
        }
        if tokens > FEW_TOKENS:
            self._launcher.kernel(variant, "choose")((ceil_div(tokens, 4),), 128, **router, **routed)
        self._run_chosen(x, experts, variant, router | routed)

        out, norm = epilogue[0], epilogue.norm if isinstance(epilogue, AddResidual) else None
        normed = dispatch.normed[:tokens] if norm and tokens <= dispatch.own_gemm_limit else None
        self._launcher.kernel(variant, "combine")(
            (tokens,),
            norm_threads(out),
            outputs=self._queues,
            shared=shared,
            out=out,
            normed=normed,
            width=out.shape[1],
            gates_shared=experts.gates_shared,
            adds=isinstance(epilogue, AddResidual),
            **norm_fields(norm),
            **routed,
        )
        return Normed(out, norm, normed) if norm else out

    def _run_chosen(self, x: Normed, experts: ExpertWeights, variant: Variant, routed: dict[str, Any]) -> None:
        """Leaves each expert's outputs in its queue."""
        routing, gemm, threads = experts.routing, self._dispatch.gemm, norm_threads(x.array)
        tokens, width = x.array.shape
        rows = tokens * routing.top_k
        formats = [KernelFormat.of(format_of(linear.weight)) for linear in (experts.gate_up, experts.down)]
        block_m, busy = self._expect(tokens, routing, formats)
        tiles = self._tiles[: min(rows, routing.experts + rows // block_m)]
        self._launcher.kernel(variant, "dispatch" if tokens > FEW_TOKENS else "choose_and_dispatch")(
            (tokens + routing.experts // (threads // 32) + 1,),
            threads,
            x=x.array,
            queues=self._queues,
            tiles=tiles,
            tile_count=len(tiles),
            tile_tokens=block_m,
            width=width,
            **norm_fields(x.norm),
            **routed,
        )
        queues, gated = self._queues[:rows], self._gated[experts.down.weight.shape[1]][:rows]
        listed = Queues(tiles, block_m, routing.experts, busy, fresh=True)
        gemm(Mode.GATE, queues, experts.gate_up, gated, activation=experts.activation, queues=listed)
        gemm(Mode.STORE, gated, experts.down, queues, queues=replace(listed, fresh=False))
