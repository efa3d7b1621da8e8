"""What an engine is built with."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

from tmcy.backend.layouts import BLOCK_TOKENS
from tmcy.core import checks


@dataclass
class TurbomindEngineConfig:
    """The engine's settings, with LMDeploy's field names and defaults, except that prefix caching is on.

    A malformed value raises ValueError here. So does any value but the default for a field of
    LMDeploy's that this engine does not implement (see `NOT_IMPLEMENTED`).

    Attributes:
        dtype: "auto" keeps a bfloat16 checkpoint and runs others in float16.
        model_format: "hf" for 16-bit weights; None reads the format from the checkpoint.
        session_len: The most tokens in one sequence. None is the model's limit.
        max_batch_size: The most sequences that run at once. None chooses by device.
        cache_max_entry_count: Below 1, the KV cache's share of the memory that is free once the
            model is loaded. From 1 up, its number of blocks.
        cache_max_bytes: An upper limit on the KV cache's size.
        max_prefill_token_num: The most prompt tokens in one step.
        async_: 1 submits each step before reading the previous one; 0 does not. The tokens are the same.
        devices: The index of the GPU to use, as a list of one. None is the caller's current GPU.
        empty_init: Allocate the weights without filling them.
        hf_overrides: Values that replace those of the checkpoint's config.json.
        rope_scaling_factor: Stretches the context by dynamic NTK scaling. 0 leaves RoPE as the checkpoint has it.
        download_dir: Where models from the hub are kept.
        revision: The branch, tag or commit of a model from the hub.
        device: "auto" is the GPU if one is usable, else the NumPy backend.
        load_format: "random" draws the weights, and needs only config.json.
    """

    dtype: Literal["auto", "float16", "bfloat16"] = "auto"
    model_format: str | None = None
    tp: int = 1
    dp: int = 1
    cp: int = 1
    ep: int = 1
    device_num: int | None = None
    attn_tp_size: int | None = None
    attn_cp_size: int | None = None
    attn_dp_size: int | None = None
    mlp_tp_size: int | None = None
    mlp_dp_size: int | None = None
    outer_dp_size: int | None = None
    nnodes: int = 1
    node_rank: int = 0
    dist_init_addr: str | None = None
    communicator: str = "nccl"
    devices: list[int] | None = None
    session_len: int | None = None
    max_batch_size: int | None = None
    cache_max_entry_count: float = 0.8
    cache_chunk_size: int = -1
    cache_block_seq_len: int = BLOCK_TOKENS
    enable_prefix_caching: bool = True
    cache_prompt: str = "auto"
    cache_generation: str = "auto"
    cache_prompt_boundary_skip: int = 1
    cache_checkpoint_interval: int = 4096
    quant_policy: int = 0
    rope_scaling_factor: float = 0.0
    use_logn_attn: bool = False
    download_dir: str | None = None
    revision: str | None = None
    max_prefill_token_num: int = 8192
    num_tokens_per_iter: int = 0
    max_prefill_iters: int = 1
    async_: int = 1
    empty_init: bool = False
    language_model_only: bool = False
    hf_overrides: dict[str, Any] | None = None
    enable_metrics: bool = True
    device: Literal["auto", "cuda", "cpu"] = "auto"
    cache_max_bytes: int | None = None
    load_format: Literal["auto", "random"] = "auto"

    def __post_init__(self) -> None:
        self._refuse_unimplemented()
        self._check_model()
        self._check_resources()

    def _refuse_unimplemented(self) -> None:
        for name, reason in NOT_IMPLEMENTED.items():
            value, default = getattr(self, name), _DEFAULTS[name]
            one_rank = name in _RANK_COUNTS and value == 1
            if value != default and not one_rank:
                raise ValueError(f"{name}={checks.show(value)} is not implemented: {reason}")
        if self.model_format not in (None, "hf"):
            raise ValueError(f"model_format={checks.show(self.model_format)} is not implemented: weights are 16-bit")

    def _check_model(self) -> None:
        checks.choice("dtype", self.dtype, ("auto", "float16", "bfloat16"))
        checks.choice("load_format", self.load_format, ("auto", "random"))
        self.rope_scaling_factor = checks.number("rope_scaling_factor", self.rope_scaling_factor, 0, 1e6)
        if 0 < self.rope_scaling_factor < 1:
            raise ValueError(f"rope_scaling_factor must be 0 or at least 1, not {self.rope_scaling_factor:g}")
        self.empty_init = checks.flag("empty_init", self.empty_init)
        self.language_model_only = checks.flag("language_model_only", self.language_model_only)  # all models are
        if isinstance(self.download_dir, os.PathLike):
            self.download_dir = os.fspath(self.download_dir)
        for name in ("download_dir", "revision"):
            if not isinstance(value := getattr(self, name), (str, type(None))):
                raise ValueError(f"{name} must be a string, not {checks.show(value)}")
        if self.hf_overrides is not None and not isinstance(self.hf_overrides, Mapping):
            raise ValueError(f"hf_overrides must be a dict, not {checks.show(self.hf_overrides)}")

    def _check_resources(self) -> None:
        checks.choice("device", self.device, ("auto", "cuda", "cpu"))
        if self.devices is not None:
            if not isinstance(self.devices, (list, tuple)) or len(self.devices) != 1:
                raise ValueError(f"devices must be a list of one GPU index, not {checks.show(self.devices)}")
            self.devices = [checks.integer("the index in devices", self.devices[0], 0)]
        if self.session_len is not None:
            self.session_len = checks.integer("session_len", self.session_len, 2)
        if self.max_batch_size is not None:
            self.max_batch_size = checks.integer("max_batch_size", self.max_batch_size, 1)
        if self.cache_max_bytes is not None:
            self.cache_max_bytes = checks.integer("cache_max_bytes", self.cache_max_bytes, 1, 2**63 - 1)
        self.max_prefill_token_num = checks.integer("max_prefill_token_num", self.max_prefill_token_num, 1)
        entries = checks.number("cache_max_entry_count", self.cache_max_entry_count, 0, checks.INT32_MAX)
        if entries == 0 or (entries > 1 and not entries.is_integer()):
            raise ValueError(
                f"cache_max_entry_count must be a fraction between 0 and 1 or a whole number of blocks, not {entries:g}"
            )
        self.cache_max_entry_count = entries
        self.async_ = int(checks.flag("async_", self.async_))
        self.enable_prefix_caching = checks.flag("enable_prefix_caching", self.enable_prefix_caching)
        self.enable_metrics = checks.flag("enable_metrics", self.enable_metrics)


_DEFAULTS = {field.name: field.default for field in fields(TurbomindEngineConfig)}

_RANK_COUNTS = (
    *("tp", "dp", "cp", "ep", "nnodes", "device_num", "outer_dp_size"),
    *("attn_tp_size", "attn_cp_size", "attn_dp_size", "mlp_tp_size", "mlp_dp_size"),
)

NOT_IMPLEMENTED = {
    **dict.fromkeys((*_RANK_COUNTS, "node_rank", "dist_init_addr", "communicator"), "the engine runs on one device"),
    "quant_policy": "the KV cache is 16-bit",
    "cache_chunk_size": "the KV cache is allocated whole",
    "cache_block_seq_len": f"a block holds {BLOCK_TOKENS} tokens",
    **dict.fromkeys(
        ("cache_prompt", "cache_generation", "cache_prompt_boundary_skip", "cache_checkpoint_interval"),
        "the prefix cache keeps every full block, and enable_prefix_caching is its only setting",
    ),
    "use_logn_attn": "no supported model scales attention by log n",
    **dict.fromkeys(("num_tokens_per_iter", "max_prefill_iters"), "max_prefill_token_num bounds a step"),
}
"""The fields that must keep their defaults, each with the reason."""


def parse_engine_config(config: str | Mapping[str, Any] | TurbomindEngineConfig | None) -> TurbomindEngineConfig:
    """A checked config of the caller's own, from JSON text, a dict or a config. Empty text gives the defaults."""
    values: Any = config
    if config is None:
        values = {}
    elif isinstance(config, TurbomindEngineConfig):
        values = vars(config)
    elif isinstance(config, str):
        text = config.removeprefix("\ufeff")
        try:
            values = json.loads(text) if text.strip() else {}
        except json.JSONDecodeError as error:
            raise ValueError(
                f"the engine config is not JSON: line {error.lineno}, column {error.colno}: {error.msg}"
            ) from None
    if not isinstance(values, Mapping):
        raise ValueError(
            f"the engine config must be a JSON object, a dict or a TurbomindEngineConfig, not {checks.show(values)}"
        )
    checks.known_keys("engine setting", values, _DEFAULTS)
    return TurbomindEngineConfig(**values)
