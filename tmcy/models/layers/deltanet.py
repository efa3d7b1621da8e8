"""Gated DeltaNet: linear attention, which keeps a state of one size however long the sequence is."""

from __future__ import annotations

from dataclasses import dataclass

from tmcy.backend.deltanet import DeltaNetMemory, DeltaNetParams, DeltaNetShape
from tmcy.backend.layouts import Array, StepPlan
from tmcy.backend.model_ops import Linear, Operand, Store
from tmcy.backend.rounding import round_up
from tmcy.checkpoint.formats import Unquantized
from tmcy.checkpoint.tensors import WIDTH_UNIT, Part, Share
from tmcy.models.layers.mixer import MixerBlock
from tmcy.models.step import Scratch, Step
from tmcy.models.weights.builder import WeightBuilder
from tmcy.models.weights.sharding import share


@dataclass(frozen=True)
class DeltaNet:
    """Each rank holds some key heads and their value heads. `DeltaNetShape` explains the sizes.

    Attributes:
        interleaved: the input projections are in_proj_qkvz and in_proj_ba, ordered by key head. Otherwise they are
            in_proj_qkv, in_proj_z, in_proj_b and in_proj_a.
    """

    key_heads: int
    group: int
    key_dim: int
    value_dim: int
    taps: int
    eps: float
    interleaved: bool = False
    module: str = "linear_attn"
    rope = None

    def build(self, weights: WeightBuilder, layer: str) -> DeltaNetBlock:
        parent, hidden = f"{layer}.{self.module}", weights.hidden
        own, value_heads = share(self.key_heads, weights.rank, weights.ranks), self.key_heads * self.group
        shape = DeltaNetShape(
            weights.dtype, own.size, self.group, self.key_dim, self.value_dim, self.taps, self.interleaved
        )
        heads, keys, all_keys = own.times(self.group), own.times(self.key_dim), self.key_heads * self.key_dim
        values, all_values = heads.times(self.value_dim), value_heads * self.value_dim
        channels, all_channels = [keys, keys.shifted(all_keys), values.shifted(2 * all_keys)], 2 * all_keys + all_values

        def part(name: str, total: int, rows: Share) -> Part:
            return Part(f"{parent}.in_proj_{name}", (total, hidden.size), rows, hidden)

        if self.interleaved:
            total = all_channels + all_values
            inputs = [part("qkvz", total, own.times(total // self.key_heads))]
            gates = [part("ba", 2 * value_heads, heads.times(2))]
        else:
            inputs = [*(part("qkv", all_channels, rows) for rows in channels), part("z", all_values, values)]
            gates = [part(name, value_heads, heads) for name in "ba"]
        projection, gate_projection, gates_width = _projections(weights, inputs, gates)
        fused_width = shape.projected_width + (0 if gate_projection else gates_width)

        return DeltaNetBlock(
            projection=projection,
            gate_projection=gate_projection,
            gate_columns=slice(0, gates_width) if gate_projection else slice(shape.projected_width, fused_width),
            params=DeltaNetParams(
                conv=weights.filters(f"{parent}.conv1d", all_channels, self.taps, channels),
                a_log=weights.vector(f"{parent}.A_log", value_heads, heads, float32=True),
                dt_bias=weights.vector(f"{parent}.dt_bias", value_heads, heads, float32=True),
                norm_weight=weights.vector(f"{parent}.norm.weight", self.value_dim, mean=1.0, float32=True),
                eps=self.eps,
            ),
            output=weights.linear([Part(f"{parent}.out_proj", (hidden.size, all_values), hidden, values)], summed=True),
            ops=weights.deltanet_ops(shape),
            cache=weights.cache(layer, shape),
            projected=weights.scratch("qkv", round_up(fused_width, 8)),
            gates=weights.scratch("deltanet_gates", round_up(gates_width, 8) if gate_projection else 0),
            context=weights.scratch("context", values.size),
        )


@dataclass(frozen=True)
class DeltaNetBlock(MixerBlock):
    """`ops` and `cache` are indices into a `Step`.

    Attributes:
        gate_projection: gives b and a. None if `projection` does.
        gate_columns: where they are in the result of either.
    """

    projection: Linear
    gate_projection: Linear | None
    gate_columns: slice
    params: DeltaNetParams
    output: Linear
    ops: int
    cache: int
    projected: Scratch
    gates: Scratch
    context: Scratch

    def mix(self, x: Operand, step: Step) -> None:
        context = step.buffers[self.context]
        step.ops.project(x, self.projection, Store(projected := step.buffers[self.projected]))
        gates = projected
        if self.gate_projection:
            step.ops.project(x, self.gate_projection, Store(gates := step.buffers[self.gates]))
        step.deltanet_ops[self.ops].mix(
            projected, gates[:, self.gate_columns], self.params, *self._memory_and_plan(step), out=context
        )

    def commit(self, step: Step, lengths: Array) -> None:
        """See `DeltaNetOps.commit`."""
        step.deltanet_ops[self.ops].commit(self.params, *self._memory_and_plan(step), lengths)

    def _memory_and_plan(self, step: Step) -> tuple[DeltaNetMemory, StepPlan]:
        cache = step.caches[self.cache]
        return DeltaNetMemory(cache.blocks, step.journals.get(self.cache)), step.plans[cache.group]


def _projections(weights: WeightBuilder, inputs: list[Part], gates: list[Part]) -> tuple[Linear, Linear | None, int]:
    """The input projection, that of the gates unless they can be rows of the same matrix, and the gates' width.

    The gates are a few rows. They stay in 16 bits unless the checkpoint has quantised them, and are then padded.
    """
    encoding = weights.encoding(gates[0].module)
    quantized = encoding is not None and not isinstance(encoding, Unquantized)
    if quantized:
        gates = [part._replace(rows=part.rows._replace(size=round_up(part.rows.size, WIDTH_UNIT))) for part in gates]
    width = sum(part.rows.size for part in gates)
    if not any(weights.encoding(part.module) for part in inputs + gates):
        return weights.linear(inputs + gates), None, width
    return weights.linear(inputs), weights.linear(gates, quantize=quantized), width
