"""Logprob entries as the caller sees them."""

from __future__ import annotations

import math

import numpy as np


def as_dicts(entries: np.ndarray) -> list[dict[int, float]]:
    """A dict from id to logprob for each row of int32 [rows, 1 + n, 2], whose pairs are `LOGPROB` records.

    The first key is the sampled or scored token. Alternatives that cannot be sampled are left out.
    """
    tokens, values = entries[..., 0].tolist(), entries.view(np.float32)[..., 1].tolist()
    return [
        {token: value for token, value in zip(row, scores, strict=True) if value != -math.inf or token == row[0]}
        for row, scores in zip(tokens, values, strict=True)
    ]
