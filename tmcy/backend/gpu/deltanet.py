"""`DeltaNetOps` on the GPU: launches cuda/deltanet/."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tmcy.backend.deltanet import DeltaNetMemory, DeltaNetParams, DeltaNetPlaces, DeltaNetShape
from tmcy.backend.gpu.compiler import Target, Variant
from tmcy.backend.interface import Arena
from tmcy.backend.layouts import BLOCK_TOKENS, Array, StepPlan
from tmcy.backend.rounding import ceil_div, round_up

if TYPE_CHECKING:
    from tmcy.backend.gpu.launcher import Launcher

DIM, TAPS = 128, 4
DEFERRED_BYTES = 3 * 2 * DIM * 4 + 128
HEAD_STATE_BYTES = DIM * DIM * 4 + 3 * (TAPS - 1) * DIM * 2 + DEFERRED_BYTES
DECODE_BLOCKS_PER_SM = 2
PREPARE_BYTES = (51 << 10) + 256
STAGE_BYTES = 49 << 10


class Kernels(NamedTuple):
    decode: Variant
    prepare: Variant
    scan: Variant

    @staticmethod
    def of(dtype: np.dtype, target: Target) -> Kernels:
        common = {"BFLOAT16": int(dtype != np.float16), "STATE_BYTES": HEAD_STATE_BYTES}
        stages = 3 if target.hopper else 2
        return Kernels(
            Variant.of("deltanet/decode.cu", **common),
            Variant.of("deltanet/prepare.cu", SHARED_BYTES=PREPARE_BYTES, **common),
            Variant.of("deltanet/scan.cu", STAGES=stages, SHARED_BYTES=stages * STAGE_BYTES + 1024, **common),
        )


def check_shape(shape: DeltaNetShape) -> None:
    for name, size, supported in (
        ("linear_key_head_dim", shape.key_dim, DIM),
        ("linear_value_head_dim", shape.value_dim, DIM),
        ("linear_conv_kernel_dim", shape.taps, TAPS),
    ):
        if size != supported:
            raise ValueError(f"{name} is {size}; the GPU backend needs {supported}")


class CudaDeltaNetOps:
    def __init__(self, launcher: Launcher, shape: DeltaNetShape, arena: Arena, max_tokens: int) -> None:
        check_shape(shape)
        self._launcher, self._shape, self._kernels = launcher, shape, Kernels.of(shape.dtype, launcher.target)
        launcher.load(self._kernels)
        self.state_bytes = shape.value_heads * HEAD_STATE_BYTES
        self.journal_bytes = round_up(2 * shape.channels + 8 * shape.value_heads, 16)
        self._lead = ceil_div(DECODE_BLOCKS_PER_SM * launcher.multiprocessors, shape.value_heads)
        self._scratch = {
            "convolved": arena.empty((max_tokens, shape.channels), shape.dtype),
            "triangles": arena.empty((max_tokens, shape.value_heads, BLOCK_TOKENS), shape.dtype),
            "factors": arena.empty((max_tokens, shape.value_heads, 4), np.float32),
        }

    def mix(
        self,
        projected: Array,
        gates: Array,
        params: DeltaNetParams,
        memory: DeltaNetMemory,
        plan: StepPlan,
        *,
        out: Array,
    ) -> None:
        if gates.dtype != self._shape.dtype or gates.strides[1] != 2:
            raise TypeError(f"the gates must be contiguous rows of {self._shape.dtype}")
        layer = self._layer(params, memory.states, plan) | {
            "projected": projected,
            "out": out,
            "gates": gates.data.ptr,
            "width": projected.shape[1],
            "gate_stride": gates.strides[0] // 2,
            **self._shape.places(gates.shape[1])._asdict(),
        }
        if prefilling := min(len(plan.recurrent_work), len(plan.prefill_work)):  # at most: each has an item in both
            self._prefill(layer | self._scratch, prefilling, len(projected))
        if len(plan.decode_work):
            self._decode("deltanet_verify" if plan.max_query_tokens > 1 else "deltanet_decode", layer, memory, plan)

    def commit(self, params: DeltaNetParams, memory: DeltaNetMemory, plan: StepPlan, lengths: Array) -> None:
        unused = dict.fromkeys(("gates", "width", "gate_stride", *DeltaNetPlaces._fields), 0)
        layer = self._layer(params, memory.states, plan) | {"projected": None, "out": None} | unused
        self._decode("deltanet_commit", layer, memory, plan, lengths)

    def _layer(self, params: DeltaNetParams, states: Array, plan: StepPlan) -> dict[str, Any]:
        """The fields of a `Layer`, but for those of the step's inputs and outputs."""
        block_stride, byte_stride = states.strides
        if states.shape[1] != self.state_bytes or byte_stride != 1 or (states.data.ptr | block_stride) % 16:
            raise TypeError(f"the states must be rows of {self.state_bytes} contiguous bytes, aligned to 16")
        return {
            "states": states.data.ptr,
            "block_stride": block_stride,
            "blocks": plan.blocks,
            "work": plan.recurrent_work,
            "conv": params.conv,
            "a_log": params.a_log,
            "dt_bias": params.dt_bias,
            "gamma": params.norm_weight,
            "eps": params.eps,
            "key_heads": self._shape.key_heads,
            "group": self._shape.group,
        }

    def _decode(
        self, name: str, layer: dict[str, Any], memory: DeltaNetMemory, plan: StepPlan, lengths: Array = None
    ) -> None:
        fields = {"tokens": plan.tokens, "lengths": lengths, "journal": memory.journal, "lead": self._lead}
        grid = self._shape.value_heads, len(plan.recurrent_work)
        self._launcher.kernel(self._kernels.decode, name)(
            grid, 256, **layer, **fields, journal_stride=self.journal_bytes
        )

    def _prefill(self, fields: dict[str, Any], sequences: int, tokens: int) -> None:
        kernel, shape, (_, prepare, scan) = self._launcher.kernel, self._shape, self._kernels
        chunks, fields["sequences"] = min(tokens // BLOCK_TOKENS + 2 * sequences, tokens), sequences
        kernel(prepare, "deltanet_prepare")((shape.key_heads, chunks), 128, shared_bytes=PREPARE_BYTES, **fields)
        shared_bytes = dict(scan.macros)["SHARED_BYTES"]
        kernel(scan, "deltanet_scan")((2, shape.value_heads, sequences), 128, shared_bytes=shared_bytes, **fields)
        kernel(scan, "deltanet_finish")((shape.value_heads, chunks), 256, **fields)
