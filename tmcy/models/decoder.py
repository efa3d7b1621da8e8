"""Builds a whole model from its spec."""

from __future__ import annotations

from dataclasses import dataclass

from tmcy.backend.interface import Arena, Device
from tmcy.checkpoint.fields import CheckpointError
from tmcy.models.config import ModelConfig
from tmcy.models.heads import LMHeadBlock, PoolingHeadBlock
from tmcy.models.layers.embedding import EmbeddingBlock
from tmcy.models.layers.per_layer_inputs import PerLayerEmbeddingBlock
from tmcy.models.layers.residual import Branch
from tmcy.models.step import term_scratch
from tmcy.models.weights.builder import WeightBuilder


@dataclass(frozen=True)
class Decoder:
    """One rank's blocks, and all that they declared."""

    embedding: EmbeddingBlock
    per_layer_embedding: PerLayerEmbeddingBlock | None
    layers: list[list[Branch]]
    head: LMHeadBlock | PoolingHeadBlock
    declared: WeightBuilder

    @property
    def lm_head(self) -> LMHeadBlock:
        """See `ModelSpec.lm_head`."""
        if not isinstance(self.head, LMHeadBlock):
            raise CheckpointError("a model without an LM head cannot take part in speculation")
        return self.head

    @property
    def branches(self) -> list[Branch]:
        return [branch for layer in self.layers for branch in layer]

    @staticmethod
    def build(
        config: ModelConfig, rank: int = 0, ranks: int = 1, memory: tuple[Device, Arena] | None = None
    ) -> Decoder:
        """Without `memory`, nothing is allocated and only `declared` is of use."""
        if config.reordered and ranks > 1:
            raise CheckpointError(f"desc_act, or actorder by group, is not supported with tp={ranks}")
        spec, names, shape = config.spec, config.spec.names, config.shape
        weights = WeightBuilder(
            names, shape.hidden, shape.dtype, shape.kv_bits, config.quantization, rank, ranks, memory
        )
        embedding = spec.embedding.build(weights, names.embedding, std=0.02 if spec.head.tied else 1.0)
        layers = [layer.build(weights, f"{names.layer}.{i}") for i, layer in enumerate(spec.layers)]
        if ranks > 1:
            weights.scratches.add(term_scratch(shape.hidden))
        per_layer = spec.per_layer_embedding.build(weights, names.decoder) if spec.per_layer_embedding else None
        return Decoder(embedding, per_layer, layers, spec.head.build(weights, names, embedding), weights)
