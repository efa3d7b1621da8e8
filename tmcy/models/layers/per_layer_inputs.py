"""Per-layer inputs: a second embedding, of which every layer takes its own slice through a gate."""

from __future__ import annotations

from dataclasses import dataclass

from tmcy.backend.collectives import Collectives
from tmcy.backend.layouts import Array, StepPlan
from tmcy.backend.model_ops import Activation, AddResidual, Epilogue, Gated, Linear, ModelOps, Norm, Operand, Store
from tmcy.checkpoint.tensors import Part, Share
from tmcy.models.step import Buffers, Scratch, Step
from tmcy.models.weights.builder import WeightBuilder

MODULES = _TABLE, _PROJECTION, _NORM = (
    "embed_tokens_per_layer",
    "per_layer_model_projection",
    "per_layer_projection_norm",
)
"""The embedding's modules, within the decoder."""


@dataclass(frozen=True)
class PerLayerEmbedding:
    """For each layer, `width` numbers: (norm(projection(x) / √hidden) + √width × table[id]) / √2.

    x is the residual stream as it enters the first layer. The ranks share out the table, and each holds the rest.
    """

    vocab: int
    layers: int
    width: int
    eps: float

    @property
    def scratch(self) -> Scratch:
        return Scratch("per_layer_inputs", self.layers * self.width)

    def build(self, weights: WeightBuilder, decoder: str) -> PerLayerEmbeddingBlock:
        total, hidden, ids = Share.whole(self.layers * self.width), weights.hidden, weights.share(self.vocab)
        gamma = weights.vector(f"{decoder}.{_NORM}.weight", self.width, mean=1.0)
        return PerLayerEmbeddingBlock(
            width=self.width,
            table=weights.table(Part(f"{decoder}.{_TABLE}", (self.vocab, total.size), ids, total), std=0.02),
            first_id=weights.rank * ids.size,
            projection=weights.linear([Part(f"{decoder}.{_PROJECTION}", (total.size, hidden.size), total, hidden)]),
            norm=Norm(gamma, self.eps * hidden.size),  # which is the norm of its input divided by √hidden
            looked_up=weights.scratch("per_layer_rows", total.size),
            inputs=weights.scratch(self.scratch.name, total.size),
        )


@dataclass(frozen=True)
class PerLayerEmbeddingBlock:
    width: int
    table: Array
    first_id: int
    projection: Linear
    norm: Norm
    looked_up: Scratch
    inputs: Scratch

    def forward(
        self, ops: ModelOps, collectives: Collectives | None, plan: StepPlan, history: Array, x: Array, buffers: Buffers
    ) -> None:
        rows, inputs, width = buffers[self.looked_up], buffers[self.inputs], self.width
        ops.embed(plan, history, self.table, out=rows, first_id=self.first_id)
        if collectives:
            collectives.all_reduce(rows)
        ops.project(x, self.projection, Store(inputs))
        ops.normalize(slices := inputs.reshape(-1, width), self.norm, out=slices)
        ops.add_residual(rows, AddResidual(inputs, scale=width**0.5))
        ops.scale(inputs, 2**-0.5)


@dataclass(frozen=True)
class PerLayerInput:
    """projection(activation(gate(x)) ⊙ slice `index` of the embedding). Every rank computes all of it."""

    embedding: PerLayerEmbedding
    index: int
    activation: Activation

    def build(self, weights: WeightBuilder, layer: str) -> PerLayerInputBlock:
        own, hidden = Share.whole(self.embedding.width), weights.hidden
        return PerLayerInputBlock(
            spec=self,
            gate=weights.linear([Part(f"{layer}.per_layer_input_gate", (own.size, hidden.size), own, hidden)]),
            projection=weights.linear([Part(f"{layer}.per_layer_projection", (hidden.size, own.size), hidden, own)]),
            gates=weights.scratch("per_layer_gates", own.size),
            inputs=self.embedding.scratch,
        )


@dataclass(frozen=True)
class PerLayerInputBlock:
    spec: PerLayerInput
    gate: Linear
    projection: Linear
    gates: Scratch
    inputs: Scratch

    def forward(self, x: Operand, step: Step, epilogue: Epilogue) -> Operand:
        gates = step.ops.project(x, self.gate, Store(step.buffers[self.gates]))
        gated = Gated(gates, self.spec.activation, step.buffers[self.inputs], self.spec.index * self.gates.width)
        return step.ops.project(gated, self.projection, epilogue)
