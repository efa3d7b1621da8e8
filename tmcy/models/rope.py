"""Rotary embeddings: from a config's several spellings to one table of frequencies."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tmcy.checkpoint.fields import Fields
from tmcy.core.checks import show

_UNSUPPORTED = ("mrope_section", "short_mscale", "long_mscale", "llama_4_scaling_beta")
"""A family that honours one of these takes it out first."""


@dataclass(frozen=True)
class RopeConfig:
    """`Rope`'s fields on the host, and the number of positions that they are good for."""

    frequencies: tuple[float, ...]
    reach: int
    amplitude: float = 1.0
    dynamic_factor: float = 0.0
    original_length: int = 0
    long_frequencies: tuple[float, ...] = ()

    def variant(self, prompt_length: int) -> int:
        """Equal for prompts whose keys at one position are turned alike."""
        if prompt_length <= self.original_length:
            return 0
        return prompt_length if self.dynamic_factor else int(bool(self.long_frequencies))


def rope_parameters(config: Fields, layer_type: str | None = None) -> dict[str, Any]:
    """What a config says about RoPE, in any spelling, as transformers 5 would spell it.

    Where each `layer_type` has its own RoPE, the older spelling describes that of full attention.
    """
    parameters, sections = {}, [config.section("rope_parameters")]
    if layer_type and any(isinstance(value, dict) for value in sections[0].values()):
        sections = [Fields(sections[0], f"{config.origin}, rope_parameters").section(layer_type)]
    elif layer_type == "sliding_attention":
        sections = []
    if layer_type != "sliding_attention":
        keys = "rope_theta", "partial_rotary_factor"
        parameters = {key: config.get(key) for key in keys if config.get(key) is not None}
        if "rope_scaling" in config.values and not config.get("rope_scaling"):
            parameters["rope_type"] = "default"
        sections.append(config.section("rope_scaling"))
    for section in sections:
        if "type" in section:
            section.setdefault("rope_type", section.pop("type"))
        parameters |= section
    if (original := config.get("original_max_position_embeddings")) is not None:
        parameters["original_max_position_embeddings"] = original
    return parameters


def read_rope(fields: Fields, head_dim: int, max_positions: int, *, partial: bool = False) -> RopeConfig:
    """Work out the frequencies from `rope_parameters`. Only some families can turn a `partial` head."""
    kind = fields.get("rope_type", "default")
    if not isinstance(kind, str) or kind not in _KINDS:
        raise fields.error(f"rope_type {show(kind)} is not supported; these are: {', '.join(_KINDS)}")
    if fields.get("rope_type") is None and fields.get("factor") is not None:
        raise fields.error("a factor needs a rope_type")
    for key, value in fields.values.items():
        if key in _UNSUPPORTED and value or isinstance(value, dict):
            raise fields.error(f"{key} is not supported")
    fraction = 1.0 if kind == "proportional" else fields.positive("partial_rotary_factor", 1.0)
    turned = int(head_dim * fraction)
    if fraction != 1 and not partial:
        raise fields.error("partial_rotary_factor is not supported for this architecture")
    if turned % 2 or not 0 < turned <= head_dim:
        raise fields.error(f"partial_rotary_factor {fraction} must leave an even number of the {head_dim} dimensions")
    theta = fields.positive("rope_theta", 10000.0)
    if theta <= 1:
        raise fields.error(f"rope_theta must exceed 1, not {theta}")
    return _KINDS[kind](fields, theta ** -(np.arange(0, turned, 2) / turned), max_positions)


def _default(fields: Fields, frequencies: np.ndarray, max_positions: int) -> RopeConfig:
    return RopeConfig(tuple(frequencies), max_positions)


def _linear(fields: Fields, frequencies: np.ndarray, max_positions: int) -> RopeConfig:
    factor = fields.positive("factor")
    return RopeConfig(tuple(frequencies / factor), int(max_positions * max(factor, 1)))


def _dynamic(fields: Fields, frequencies: np.ndarray, max_positions: int) -> RopeConfig:
    factor = fields.positive("factor")
    reach = int(max_positions * max(factor, 1))
    return RopeConfig(tuple(frequencies), reach, dynamic_factor=factor, original_length=max_positions)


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


def _longrope(fields: Fields, frequencies: np.ndarray, max_positions: int) -> RopeConfig:
    """Each frequency has one divisor within the original context, and another beyond it."""

    def divided(key: str) -> tuple[float, ...]:
        divisors = fields.get(key)
        if not isinstance(divisors, list) or len(divisors) != len(frequencies):
            raise fields.error(f"{key} must list {len(frequencies)} numbers for rope_type 'longrope'")
        return tuple(frequencies / [Fields({key: divisor}, fields.origin).positive(key) for divisor in divisors])

    original = fields.count("original_max_position_embeddings", max_positions, minimum=2)
    factor = fields.positive("factor", max_positions / original)
    amplitude = fields.positive("attention_factor", math.sqrt(1 + math.log(max(factor, 1), original)))
    short, long = divided("short_factor"), divided("long_factor")
    return RopeConfig(short, max_positions, amplitude, original_length=original, long_frequencies=long)


def _proportional(fields: Fields, frequencies: np.ndarray, max_positions: int) -> RopeConfig:
    """The pairs span the whole head, and only the fastest `partial_rotary_factor` of them turn."""
    turning = np.arange(len(frequencies)) < int(fields.positive("partial_rotary_factor", 1.0) * len(frequencies))
    return RopeConfig(tuple(frequencies * turning / fields.positive("factor", 1.0)), max_positions)


def _ramp(x: np.ndarray, low: float, high: float) -> np.ndarray:
    """0 up to `low`, 1 from `high`, and a straight line between."""
    return np.clip((x - low) / ((high - low) or 1e-3), 0, 1)


_KINDS: dict[str, Callable[[Fields, np.ndarray, int], RopeConfig]] = {
    "default": _default,
    "linear": _linear,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
}
