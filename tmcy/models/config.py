"""config.json as a `ModelConfig`. Whatever would change the model's output is honoured or refused."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ml_dtypes import bfloat16

from tmcy.checkpoint.eos import eos_token_ids
from tmcy.checkpoint.fields import CheckpointError, Fields, read_json
from tmcy.checkpoint.files import FLOAT_DTYPES, stored_tensors
from tmcy.checkpoint.filling import same_values
from tmcy.checkpoint.formats import Grouped
from tmcy.checkpoint.quantization import Quantization, read_quantization
from tmcy.core.checks import known_keys
from tmcy.models.families import find_family
from tmcy.models.families.decoder_config import DecoderConfig
from tmcy.models.families.poolers import architecture_of, is_pooler_of, with_pooler
from tmcy.models.heads import LMHead, ScoreLayer
from tmcy.models.layers.deltanet import DeltaNet
from tmcy.models.layers.dense import Dense
from tmcy.models.names import ModuleNames
from tmcy.models.rope import RopeConfig
from tmcy.models.spec import ModelSpec

logger = logging.getLogger(__name__)

_MAX_CONTEXT = 2**31 - 1


class Architecture(NamedTuple):
    """The family's class in transformers, and its names for the modules."""

    name: str
    modules: ModuleNames


@dataclass(frozen=True)
class ModelShape:
    """The sizes that callers need. The heads are the first attention layer's, or 0; `ModelSpec` has every layer's."""

    dtype: np.dtype
    hidden: int
    vocab: int
    heads: int
    kv_heads: int
    head_dim: int
    kv_bits: int


@dataclass(frozen=True)
class ModelConfig:
    """A checkpoint's model, as the engine's settings change it."""

    architecture: Architecture
    spec: ModelSpec
    shape: ModelShape
    eos_token_ids: tuple[int, ...]
    quantization: Quantization | None

    @property
    def layers(self) -> int:
        return len(self.spec.layers)

    @property
    def has_lm_head(self) -> bool:
        """Without one, the model gives no logits and no tokens."""
        return isinstance(self.spec.head, LMHead)

    @property
    def score_layers(self) -> tuple[ScoreLayer, ...]:
        return () if isinstance(self.spec.head, LMHead) else self.spec.head.layers

    @property
    def has_experts(self) -> bool:
        return not all(isinstance(layer.ffn, Dense) for layer in self.spec.layers)

    @property
    def context_length(self) -> int:
        """The longest sequence that the model is meant for."""
        return min(max((rope.reach for rope in self._ropes), default=self.spec.max_positions), _MAX_CONTEXT)

    def cache_variant(self, prompt_length: int) -> int:
        """Two prompts may share cached blocks only if this is equal. It is 0 unless RoPE depends on the length."""
        return sum(rope.variant(prompt_length) for rope in self._ropes)

    def recomputation(self, prompt_length: int) -> tuple[int, int] | None:
        """The length past which a sequence must be computed anew, and its cache variant from then on.

        LongRoPE turns every position by other frequencies once a sequence is long.
        """
        lengths = [rope.original_length for rope in self._ropes if rope.long_frequencies]
        if not lengths or prompt_length > min(lengths):
            return None
        return min(lengths), self.cache_variant(min(lengths) + 1)

    @property
    def reordered(self) -> bool:
        """Whether quantised matrices group their inputs in an order of their own (desc_act)."""
        encodings = self.quantization.encodings if self.quantization else []
        return any(isinstance(encoding, Grouped) and encoding.reordered for encoding in encodings)

    @cached_property
    def _ropes(self) -> frozenset[RopeConfig]:
        return self.spec.ropes


def read_config(
    directory: str | Path,
    *,
    dtype: str = "auto",
    hf_overrides: Mapping[str, Any] | None = None,
    rope_scaling_factor: float = 0.0,
    quantization: str | None = None,
    model_format: str | None = None,
    kv_bits: int = 16,
) -> ModelConfig:
    """Read a checkpoint's config.

    Args:
        dtype: "float16", "bfloat16", or "auto": bfloat16 if the checkpoint is, otherwise float16.
        hf_overrides: fields that replace those of config.json, or of its `text_config`.
        rope_scaling_factor: if not 0, stretch the context that many times by dynamic NTK scaling.
        quantization: "fp8" or "int4", to quantise a 16-bit checkpoint as it is loaded.
        model_format: the quant_method, or "hf" for none, that the checkpoint is expected to have.
    """
    path = Path(directory) / "config.json"
    stored, overrides = Fields(read_json(path), str(path)), Fields(hf_overrides or {}, "hf_overrides")
    origin = f"{path} with hf_overrides" if hf_overrides else str(path)
    family = find_family(whole := Fields({**stored.values, **overrides.values}, origin))
    fields = DecoderConfig(stored, overrides, origin, rope_scaling_factor, multimodal=family.multimodal)
    spec = family.read(fields)
    fields.refuse_unread_features()
    name = architecture_of(whole)
    if is_pooler_of(family, name, whole) or not spec.head.tied and _is_headless_embedder(path.parent, spec.names):
        spec = with_pooler(spec, name, fields)
    elif isinstance(spec.head, LMHead) and spec.head.tied and _stores_another_head(path.parent, spec.names):
        logger.warning("%s ties the head to the embedding, but the weights hold a different head, which is used", path)
        spec = replace(spec, head=replace(spec.head, tied=False))

    attentions = (layer.mixer for layer in spec.layers if not isinstance(layer.mixer, DeltaNet))
    heads, vocab = next(((a.heads, a.kv_heads, a.head_dim) for a in attentions), (0, 0, 0)), spec.embedding.vocab
    config = ModelConfig(
        architecture=Architecture(family.architecture, spec.names),
        spec=spec,
        shape=ModelShape(_dtype(fields, dtype), spec.embedding.hidden, vocab, *heads, kv_bits),
        eos_token_ids=tuple(sorted({t for part in fields.levels for t in eos_token_ids(path.parent, part, vocab)})),
        quantization=read_quantization(path.parent, fields, quantization),
    )
    found_format = config.quantization.method if config.quantization else "hf"
    if model_format not in (None, found_format):
        raise fields.error(f"model_format is {model_format!r}, but the checkpoint's is {found_format!r}")
    if config.reordered and config.has_experts:
        raise fields.error("desc_act, or actorder by group, is not supported for a mixture of experts")
    known_keys("field in hf_overrides", fields.overridden, sorted(fields.known))
    return config


def _dtype(fields: Fields, dtype: str) -> np.dtype:
    if dtype not in ("auto", "float16", "bfloat16"):
        raise ValueError(f"dtype must be 'auto', 'float16' or 'bfloat16', not {dtype!r}")
    stored = str(fields.get("dtype", fields.get("torch_dtype"))).removeprefix("torch.")
    return np.dtype(bfloat16 if (stored if dtype == "auto" else dtype) == "bfloat16" else np.float16)


def _is_headless_embedder(directory: Path, names: ModuleNames) -> bool:
    """Whether a sentence-transformers model has left out the LM head that its config names, as Qwen3-Embedding has."""
    if not (directory / "modules.json").exists():
        return False
    try:
        return f"{names.head}.weight" not in map(names.published, stored_tensors(directory))
    except CheckpointError:
        return False


def _stores_another_head(directory: Path, names: ModuleNames) -> bool:
    """Whether the files hold both a head and an embedding, and they differ, as after training the head alone."""
    try:
        stored = {names.published(name): tensor for name, tensor in stored_tensors(directory).items()}
    except CheckpointError:  # loading reports it, if the weights are to come from files at all
        return False
    head, table = (stored.get(f"{module}.weight") for module in (names.head, names.embedding))
    if head is None or table is None or not {head.format, table.format} <= FLOAT_DTYPES.keys():
        return False
    return not same_values(head.mapped(), table.mapped())
