"""What a model is made of, in terms that are the same for every family."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tmcy.checkpoint.fields import CheckpointError
from tmcy.models.heads import LMHead, PoolingHead
from tmcy.models.layers.attention import Attention
from tmcy.models.layers.deltanet import DeltaNet
from tmcy.models.layers.dense import Dense
from tmcy.models.layers.dense_and_experts import DenseAndExperts
from tmcy.models.layers.embedding import Embedding
from tmcy.models.layers.experts import Experts
from tmcy.models.layers.latent_attention import LatentAttention
from tmcy.models.layers.norm import RMSNorm
from tmcy.models.layers.per_layer_inputs import PerLayerEmbedding, PerLayerInput
from tmcy.models.layers.residual import Branch
from tmcy.models.names import ModuleNames
from tmcy.models.rope import RopeConfig
from tmcy.models.weights.builder import WeightBuilder

Mixer = Attention | LatentAttention | DeltaNet
FFN = Dense | Experts | DenseAndExperts


@dataclass(frozen=True)
class Norms:
    """A layer's norms: of the input of each block, and of its output before that joins the residual stream."""

    before_mixer: RMSNorm | None = None
    before_ffn: RMSNorm | None = None
    after_mixer: RMSNorm | None = None
    after_ffn: RMSNorm | None = None
    after_extra: RMSNorm | None = None


@dataclass(frozen=True)
class LayerSpec:
    """For the mixer, the FFN and any `extra` block in turn: x += `residual_scale` × after(block(before(x))).

    Attributes:
        output_scale: the layer's tensor of one number that then multiplies x, if it has one.
    """

    mixer: Mixer
    ffn: FFN
    norms: Norms
    residual_scale: float = 1.0
    extra: PerLayerInput | None = None
    output_scale: str | None = None

    def build(self, weights: WeightBuilder, layer: str) -> list[Branch]:
        def branch(before: RMSNorm | None, block: Mixer | FFN | PerLayerInput, after: RMSNorm | None) -> Branch:
            return Branch(
                pre_norm=before.build(weights, layer) if before else None,
                block=block.build(weights, layer),
                post_norm=after.build(weights, layer) if after else None,
                scale=self.residual_scale,
            )

        norms = self.norms
        branches = [
            branch(norms.before_mixer, self.mixer, norms.after_mixer),
            branch(norms.before_ffn, self.ffn, norms.after_ffn),
        ]
        if self.extra:
            branches.append(branch(None, self.extra, norms.after_extra))
        if self.output_scale:
            branches[-1] = replace(
                branches[-1], stream_scale=weights.vector(f"{layer}.{self.output_scale}", 1, mean=1.0)
            )
        return branches


@dataclass(frozen=True)
class ModelSpec:
    """A decoder.

    Attributes:
        max_positions: the context that the config names, before any RoPE scaling.
    """

    embedding: Embedding
    layers: tuple[LayerSpec, ...]
    head: LMHead | PoolingHead
    names: ModuleNames
    max_positions: int
    per_layer_embedding: PerLayerEmbedding | None = None

    @property
    def lm_head(self) -> LMHead:
        """The head, for a use that needs logits."""
        if not isinstance(self.head, LMHead):
            raise CheckpointError("a model without an LM head cannot take part in speculation")
        return self.head

    @property
    def ropes(self) -> frozenset[RopeConfig]:
        return frozenset(layer.mixer.rope for layer in self.layers if layer.mixer.rope)
