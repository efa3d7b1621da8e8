"""What turns the residual stream into the model's result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from tmcy.backend.collectives import Collectives
from tmcy.backend.layouts import Array
from tmcy.backend.model_ops import Linear, ModelOps, Norm, Store
from tmcy.backend.pooling import PoolingOps
from tmcy.checkpoint.tensors import Part, Share
from tmcy.models.layers.embedding import EmbeddingBlock
from tmcy.models.layers.norm import RMSNorm
from tmcy.models.names import ModuleNames
from tmcy.models.weights.builder import WeightBuilder


@dataclass(frozen=True)
class LMHead:
    """The final norm and the logits. Each rank computes those of the ids whose embeddings it holds.

    Attributes:
        tied: the matrix is the embedding's table.
        scale: multiplies the logits.
        cap: if not 0, the scaled logits x become cap × tanh(x / cap).
        borrowed: a drafter's head may be the norm alone, before its target's matrix.
        vocab: a drafter's head may have fewer ids than its embedding.
        target_ids, target_vocab: where a drafter's ids are not its target's, the id that each stands for, of that many.
    """

    norm: RMSNorm
    tied: bool
    scale: float = 1.0
    cap: float = 0.0
    borrowed: bool = False
    vocab: int | None = None
    target_ids: tuple[int, ...] = ()
    target_vocab: int = 0

    def build(self, weights: WeightBuilder, names: ModuleNames, embedding: EmbeddingBlock) -> LMHeadBlock:
        norm, vocab, hidden = (
            self.norm.build(weights, names.decoder),
            self.vocab or embedding.spec.vocab,
            weights.hidden,
        )
        part = Part(names.head, (vocab, hidden.size), weights.share(vocab), hidden)
        if self.borrowed:
            return LMHeadBlock(self, norm, Linear(None), part.rows.size)
        if self.tied:
            weights.aliases[f"{names.head}.weight"] = f"{names.embedding}.weight"
        sources = np.full(self.target_vocab, -1)
        sources[list(self.target_ids)] = np.arange(len(self.target_ids))
        linear = weights.head(part, embedding.table if self.tied else None)
        mapping = weights.constant(sources.tolist()) if self.target_ids else None
        return LMHeadBlock(self, norm, linear, part.rows.size, mapping)


@dataclass(frozen=True)
class LMHeadBlock:
    """This rank computes `own_ids` logits. `sources` has, for each of the target's ids, a drafter's own id or -1."""

    spec: LMHead
    norm: Norm
    linear: Linear
    own_ids: int
    sources: Array | None = None

    def forward(
        self, ops: ModelOps, collectives: Collectives | None, hidden: Array, *, own: Array | None, out: Array
    ) -> None:
        """`hidden` has had the final norm. With several ranks, `own` takes this rank's logits on their way."""
        if collectives is None:
            ops.project(hidden, self.linear, Store(out))
        else:
            collectives.all_gather(ops.project(hidden, self.linear, Store(own)), out=out)
        if self.spec.scale != 1 or self.spec.cap:
            ops.scale(out, self.spec.scale, cap=self.spec.cap)


class ScoreLayer(NamedTuple):
    module: str
    outputs: int
    bias: bool = False
    relu: bool = False


@dataclass(frozen=True)
class PoolingHead:
    """The final norm of a model that cannot generate, and its score head if it has one. Every rank holds all of it.

    Attributes:
        labels: a name for each output of the last of `layers`.
        multi_label: each label has its own probability, and they need not add up to 1.
        pad_token_id: the head scores the last token that is not this one.
    """

    norm: RMSNorm
    layers: tuple[ScoreLayer, ...] = ()
    labels: tuple[str, ...] = ()
    multi_label: bool = False
    pad_token_id: int | None = None
    tied: ClassVar[bool] = False

    def build(self, weights: WeightBuilder, names: ModuleNames, embedding: EmbeddingBlock) -> PoolingHeadBlock:
        layers, inputs = [], weights.hidden
        for module, outputs, biased, relu in self.layers:
            matrix = weights.table(Part(module, (outputs, inputs.size), Share.whole(outputs), inputs), std=0.02)
            layers.append((Linear(matrix, weights.vector(f"{module}.bias", outputs) if biased else None), relu))
            inputs = Share.whole(outputs)
        return PoolingHeadBlock(self.norm.build(weights, names.decoder), layers)


@dataclass(frozen=True)
class PoolingHeadBlock:
    norm: Norm
    layers: list[tuple[Linear, bool]]

    def forward(self, ops: PoolingOps, vectors: Sequence[Array]) -> None:
        """From the first of `vectors`, a pooled state, compute the others: each layer's output."""
        for (linear, relu), x, out in zip(self.layers, vectors, vectors[1:], strict=False):
            ops.score(x, linear, relu=relu, out=out)
