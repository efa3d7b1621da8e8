"""Features are the target's residual stream at some of its layers. EAGLE-3 and DFlash draft from them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from tmcy.backend.layouts import Array
from tmcy.backend.model_ops import Linear, Norm
from tmcy.checkpoint.tensors import Part, Share
from tmcy.models.drafters.drafter import Target
from tmcy.models.layers.embedding import Embedding, EmbeddingBlock
from tmcy.models.transformer import LayerHooks
from tmcy.models.weights.builder import WeightBuilder


@dataclass(frozen=True)
class FeatureInput(Embedding):
    """What stands in front of such a drafter's layers, in place of an embedding alone.

    Attributes:
        feature_layers: the target's layers whose inputs are the features, each `feature_width` wide.
        has_table: otherwise the target's embedding serves.
        raw_table: it serves without the scale or the norm that the target gives its rows.
    """

    feature_layers: tuple[int, ...] = ()
    feature_width: int = 0
    eps: float = 1e-6
    has_table: bool = False
    raw_table: bool = True

    def build_table(self, weights: WeightBuilder, module: str, std: float) -> tuple[Array, int]:
        """Its own table and that table's first id, if it has one."""
        own = Embedding.build(self, weights, module, std=std) if self.has_table else EmbeddingBlock(self, None, 0)
        return own.table, own.first_id

    def build_fc(self, weights: WeightBuilder) -> Linear:
        """From the features side by side to the drafter's width. Every rank holds all of it."""
        width = len(self.feature_layers) * self.feature_width
        return weights.linear([Part("model.fc", (self.hidden, width), weights.hidden, Share.whole(width))])

    def build_norm(self, weights: WeightBuilder, module: str, width: int | None = None) -> Norm:
        return Norm(weights.vector(f"model.{module}.weight", width or self.hidden, mean=1.0), self.eps)

    def embedding(self, own: EmbeddingBlock, target: Target) -> EmbeddingBlock:
        """The block that embeds the drafter's tokens."""
        theirs = target.weights.decoder.embedding
        return own if self.has_table else replace(theirs, spec=self) if self.raw_table else theirs


class Features:
    """Copies a step's features side by side, as the target computes them, each under its entry of `norms`.

    Attributes:
        rows: [tokens, features × width]. A step fills the first ones.
    """

    def __init__(self, spec: FeatureInput, target: Target, norms: Sequence[Norm | None] = ()) -> None:
        stream, self._ops = target.model.residual, target.draft_ops
        self.rows = target.arena.empty((len(stream), len(spec.feature_layers) * spec.feature_width), stream.dtype)
        self.layer_hooks: LayerHooks = {
            layer: partial(self._keep, part, norms[part] if norms else None)
            for part, layer in enumerate(spec.feature_layers)
        }

    def _keep(self, part: int, norm: Norm | None, residual: Array) -> None:
        self._ops.place(residual, out=self.rows[: len(residual)], part=part, norm=norm)
