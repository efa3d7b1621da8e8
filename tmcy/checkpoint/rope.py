"""Rotary embeddings: from a config's several spellings to one table of frequencies."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tmcy.checkpoint.fields import Fields


@dataclass(frozen=True)
class RopeConfig:
    """`Rope`'s fields on the host, and the number of positions that they are good for."""

    frequencies: tuple[float, ...]
    reach: int
    amplitude: float = 1.0
    dynamic_factor: float = 0.0
    dynamic_length: int = 0


def rope_parameters(config: Fields) -> dict[str, Any]:
    """What a config says about RoPE, in any spelling, as transformers 5 would spell it."""
    parameters = {
        key: config.get(key) for key in ("rope_theta", "partial_rotary_factor") if config.get(key) is not None
    }
    if "rope_scaling" in config.values and not config.get("rope_scaling"):
        parameters["rope_type"] = "default"
    for key in ("rope_parameters", "rope_scaling"):
        section = config.section(key)
        if "type" in section:
            section.setdefault("rope_type", section.pop("type"))
        parameters |= section
    if (original := config.get("original_max_position_embeddings")) is not None:
        parameters["original_max_position_embeddings"] = original
    return parameters


def read_rope(fields: Fields, head_dim: int, max_positions: int) -> RopeConfig:
    """Work out the frequencies from `rope_parameters`."""
    kind = fields.get("rope_type", "default")
    if not isinstance(kind, str) or kind not in _KINDS:
        raise fields.error(f"rope_type {kind!r} is not supported; these are: {', '.join(_KINDS)}")
    if fields.get("partial_rotary_factor", 1) != 1:
        raise fields.error("partial_rotary_factor is not supported")
    if fields.get("rope_type") is None and fields.get("factor") is not None:
        raise fields.error("a factor needs a rope_type")
    for key, value in fields.values.items():
        if key == "mrope_section" or isinstance(value, dict):
            raise fields.error(f"{key} is not supported")
    theta = fields.positive("rope_theta", 10000.0)
    if theta <= 1:
        raise fields.error(f"rope_theta must exceed 1, not {theta}")
    return _KINDS[kind](fields, theta ** -(np.arange(0, head_dim, 2) / head_dim), max_positions)


def _default(fields: Fields, frequencies: np.ndarray, max_positions: int) -> RopeConfig:
    return RopeConfig(tuple(frequencies), max_positions)


def _linear(fields: Fields, frequencies: np.ndarray, max_positions: int) -> RopeConfig:
    factor = fields.positive("factor")
    return RopeConfig(tuple(frequencies / factor), int(max_positions * max(factor, 1)))


def _dynamic(fields: Fields, frequencies: np.ndarray, max_positions: int) -> RopeConfig:
    factor = fields.positive("factor")
    reach = int(max_positions * max(factor, 1))
    return RopeConfig(tuple(frequencies), reach, dynamic_factor=factor, dynamic_length=max_positions)


def _llama3(fields: Fields, frequencies: np.ndarray, max_positions: int) -> RopeConfig:
    """Slow down the dimensions that turn only a few times in the original context."""
    turns = frequencies * fields.count("original_max_position_embeddings", max_positions) / (2 * math.pi)
    kept = _ramp(turns, fields.positive("low_freq_factor"), fields.positive("high_freq_factor"))
    return RopeConfig(tuple(frequencies * (kept + (1 - kept) / fields.positive("factor"))), max_positions)


def _yarn(fields: Fields, frequencies: np.ndarray, max_positions: int) -> RopeConfig:
    """Like `_llama3`, but the ramp is linear in the dimension, and attention is sharpened to match."""
    original = fields.count("original_max_position_embeddings", max_positions)
    factor = fields.positive("factor", max_positions / original)
    pairs = len(frequencies)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(original / (2 * math.pi * times), fields.positive("rope_theta", 10000.0))

    def gain(key: str | None) -> float:
        return 1 + 0.1 * (fields.positive(key) if key else 1) * math.log(max(factor, 1))

    low, high = pair_that_turns(fields.positive("beta_fast", 32)), pair_that_turns(fields.positive("beta_slow", 1))
    if fields.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    slowed = _ramp(np.arange(pairs), max(low, 0), min(high, 2 * pairs - 1))
    has_ratio = fields.get("mscale") and fields.get("mscale_all_dim")
    amplitude = fields.positive(
        "attention_factor", gain("mscale") / gain("mscale_all_dim") if has_ratio else gain(None)
    )
    reach = max(max_positions, int(original * factor))
    return RopeConfig(tuple(frequencies * (1 - slowed + slowed / factor)), reach, amplitude)


def _ramp(x: np.ndarray, low: float, high: float) -> np.ndarray:
    """0 up to `low`, 1 from `high`, and a straight line between."""
    return np.clip((x - low) / ((high - low) or 1e-3), 0, 1)


_KINDS: dict[str, Callable[[Fields, np.ndarray, int], RopeConfig]] = {
    "default": _default,
    "linear": _linear,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
}
