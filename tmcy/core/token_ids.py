"""Checks token ids that are in host memory."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tmcy.backend.dlpack import host_array
from tmcy.backend.layouts import Array
from tmcy.core import checks
from tmcy.runtime.token_ids import read_ids


def host_ids(source: object, vocab: int) -> np.ndarray:
    """A private int32 copy of a sequence or host array of ids. Raises ValueError, naming the first bad one."""
    if isinstance(source, Sequence) and not isinstance(source, (str, bytes)):
        listed = source if type(source) is list else list(source)
        ids = np.empty(len(listed), np.int32)
        check_layout(ids)
        for index in range(read_ids(listed, ids, vocab), len(ids)):
            ids[index] = checks.integer(f"input_ids[{index}]", listed[index], 0, vocab - 1)
        return ids
    try:
        array = host_array(source)
    except TypeError:
        raise ValueError(f"input_ids must be a list or an array of token ids, not {checks.show(source)}") from None
    check_layout(array)
    check_range(int(array.min()), int(array.max()), vocab)
    return array.astype(np.int32)


def check_layout(ids: Array) -> None:
    if ids.ndim != 1:
        raise ValueError(f"input_ids must have one dimension, not shape {ids.shape}")
    if len(ids) == 0:
        raise ValueError("input_ids is empty")
    if ids.dtype.kind not in "iu":
        raise ValueError(f"input_ids must be integers, not {ids.dtype}")


def check_range(lowest: int, highest: int, vocab: int) -> None:
    if lowest < 0 or highest >= vocab:
        raise ValueError(f"input_ids holds id {lowest if lowest < 0 else highest}, but ids run from 0 to {vocab - 1}")
