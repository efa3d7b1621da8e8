"""Philox4x32-10 (Salmon et al., 2011), and the Gumbel noise that sampling draws from it."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

_WORD = 0xFFFFFFFF
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def philox(counter: tuple[ArrayLike, ArrayLike, ArrayLike, ArrayLike], key: tuple[int, int]) -> np.ndarray:
    """The four output words [4, ...] for counters whose words broadcast together."""
    a, b, c, d = np.broadcast_arrays(*(np.asarray(word, np.uint64) for word in counter))
    key_low, key_high = key
    for _ in range(10):
        left, right = a * np.uint64(_MULTIPLIERS[0]), c * np.uint64(_MULTIPLIERS[1])
        a, b, c, d = (right >> 32) ^ b ^ key_low, right & _WORD, (left >> 32) ^ d ^ key_high, left & _WORD
        key_low, key_high = (key_low + _KEY_STEPS[0]) & _WORD, (key_high + _KEY_STEPS[1]) & _WORD
    return np.stack([a, b, c, d]).astype(np.uint32)


def gumbel_noise(tokens: np.ndarray, length: int, seed: int) -> np.ndarray:
    """Each token's noise for the draw at position `length`."""
    words = philox((tokens // 4, length, 0, 0), (seed & _WORD, seed >> 32))[tokens % 4, np.arange(len(tokens))]
    return -np.log(-np.log(((words >> 9) + 0.5) / 2**23))
