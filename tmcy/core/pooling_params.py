"""What one request asks of pooling."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from tmcy.core import checks

POOLING_METHODS = ("last", "mean")


@dataclass(frozen=True)
class PoolingParams:
    """How a prompt's last hidden states become one float32 vector. A malformed value raises ValueError here.

    Attributes:
        method: "last" takes the last token's state, and "mean" averages them.
        start: The mean leaves out this many tokens at the start of the input.
        dimensions: Keep only that many of the first numbers.
        normalize: Then scale the vector to length 1.
        score: Give the vector to the model's score head, and return that head's logits.
    """

    method: Literal["last", "mean"] = "last"
    start: int = 0
    dimensions: int | None = None
    normalize: bool = False
    score: bool = False

    def __post_init__(self) -> None:
        checks.choice("the pooling method", self.method, POOLING_METHODS)
        vars(self).update(
            start=checks.integer("start", self.start, 0),
            dimensions=None if self.dimensions is None else checks.integer("dimensions", self.dimensions, 1),
            normalize=checks.flag("normalize", self.normalize),
            score=checks.flag("score", self.score),
        )
        if self.score and (self.normalize or self.dimensions):
            raise ValueError("normalize and dimensions are for embeddings, and cannot be combined with score")
