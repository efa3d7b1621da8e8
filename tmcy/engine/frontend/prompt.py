"""A sequence's input, as it would have to be computed again."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tmcy.core.span import Span

_serials = itertools.count()


class Prompt(NamedTuple):
    """Fixed once its request is queued. Spans are in order and disjoint, and their arrays are the engine's own copies.

    Attributes:
        ids: int32. Where `device_ids` hold the token it is 0, unless other ranks need it.
        keys: what the prefix cache compares: the id, or where the host does not know the input, a
            negative number that no other input has.
        embeddings: rows that replace the looked-up ones.
    """

    ids: np.ndarray
    keys: np.ndarray
    device_ids: tuple[Span, ...] = ()
    embeddings: tuple[Span, ...] = ()

    @property
    def length(self) -> int:
        return len(self.ids)

    @staticmethod
    def of(ids: np.ndarray, device_ids: Sequence[Span] = (), embeddings: Sequence[Span] = ()) -> Prompt:
        keys = ids
        if device_ids or embeddings:
            keys, unique = ids.copy(), -1 - next(_serials) % 2**31
            for span in (*device_ids, *embeddings):
                keys[span.start : span.end] = unique
        return Prompt(ids, keys, tuple(device_ids), tuple(embeddings))

    def followed_by(self, other: Prompt) -> Prompt:
        def moved(spans: Sequence[Span]) -> tuple[Span, ...]:
            return tuple(Span(self.length + span.start, span.array) for span in spans)

        return Prompt(
            np.concatenate([self.ids, other.ids]),
            np.concatenate([self.keys, other.keys]),
            self.device_ids + moved(other.device_ids),
            self.embeddings + moved(other.embeddings),
        )

    def first(self, count: int) -> Prompt:
        def cut(spans: Sequence[Span]) -> tuple[Span, ...]:
            return tuple(Span(span.start, span.rows(span.start, count)) for span in spans if span.start < count)

        return Prompt(self.ids[:count], self.keys[:count], cut(self.device_ids), cut(self.embeddings))
