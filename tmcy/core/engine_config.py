"""What an engine is built with."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

from tmcy.backend.invariance import Uncovered
from tmcy.backend.layouts import BLOCK_TOKENS
from tmcy.core import checks
from tmcy.core.speculative_config import SpeculativeConfig, parse_speculative_config


@dataclass
class TurbomindEngineConfig:
    """The engine's settings, with LMDeploy's field names and defaults, except that prefix caching is on.

    A malformed value raises ValueError here. So does any value but the default for a field of
    LMDeploy's that this engine does not implement (see `NOT_IMPLEMENTED`).

    Attributes:
        dtype: "auto" keeps a bfloat16 checkpoint and runs others in float16.
        model_format: The checkpoint's weight format. It is detected; one given here must agree.
        quantization: Converts a 16-bit checkpoint to "fp8" or "int4" as it loads.
        quant_policy: The KV cache's bits: 8, 4, or 0 for 16.
        tp: The ranks that share one copy of the model.
        dp: The copies. Each has `tp` ranks and runs up to `max_batch_size` sequences.
        nnodes: The processes of an MPI job that share the `tp * dp` ranks.
        node_rank: This node's number. It is its MPI rank; one given here must agree.
        rank_timeout: The seconds that a rank may keep the others waiting before all fail.
        session_len: The most tokens in one sequence. None is the model's limit.
        max_batch_size: The most sequences that run at once. None chooses by device.
        cache_max_entry_count: Below 1, the KV cache's share of the memory that is free once the
            model is loaded. From 1 up, its number of blocks.
        cache_max_bytes: An upper limit on the KV cache's size.
        max_prefill_token_num: The most prompt tokens in one step.
        async_: 1 submits each step before reading the previous one; 0 does not. The tokens are the same.
        devices: A GPU for each rank of this node. None is 0, 1, ..., or for one rank the caller's current GPU.
        empty_init: Allocate the weights without filling them.
        hf_overrides: Values that replace those of the checkpoint's config.json.
        rope_scaling_factor: Stretches the context by dynamic NTK scaling. 0 leaves RoPE as the checkpoint has it.
        download_dir: Where models from the hub are kept.
        revision: The branch, tag or commit of a model from the hub.
        device: "auto" is the GPU if one is usable, else the NumPy backend.
        load_format: "random" draws the weights, and needs only config.json.
        speculative_config: A `SpeculativeConfig`, or its fields as a dict.
        adapters: LoRA adapters to load at the start: each one's name, with its directory or its id on the hub.
        deterministic: A request's logits have the same bits however it is batched, chunked, cached, preempted or
            drafted for, and in prefill as in decoding. It is slower, and refuses what it does not cover.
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
    node_rank: int | None = None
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
    quantization: Literal["fp8", "int4"] | None = None
    rank_timeout: float = 60.0
    speculative_config: SpeculativeConfig | dict[str, Any] | None = None
    adapters: dict[str, Any] | None = None
    deterministic: bool = False

    def __post_init__(self) -> None:
        self._refuse_unimplemented()
        self._check_model()
        self._check_adapters()
        self._check_ranks()
        self._check_resources()
        self._check_determinism()
        self.speculative_config = self.speculation

    @property
    def speculation(self) -> SpeculativeConfig | None:
        """`speculative_config`, checked."""
        return None if self.speculative_config is None else parse_speculative_config(self.speculative_config)

    @property
    def local_ranks(self) -> int:
        """The ranks on each node."""
        return self.tp * self.dp // self.nnodes

    @property
    def local_leaders(self) -> range:
        """One rank of this node for each copy of the model that it has a part in."""
        return range(0, self.local_ranks, self.tp)

    def _refuse_unimplemented(self) -> None:
        for name, reason in NOT_IMPLEMENTED.items():
            if (value := getattr(self, name)) != _DEFAULTS[name]:
                raise ValueError(f"{name}={checks.show(value)} is not implemented: {reason}")

    def _check_ranks(self) -> None:
        self.tp = checks.integer("tp", self.tp, 1)
        self.dp = checks.integer("dp", self.dp, 1)
        self.nnodes = checks.integer("nnodes", self.nnodes, 1)
        self.rank_timeout = checks.number("rank_timeout", self.rank_timeout, 0.001, 1e9)
        if self.node_rank is not None:
            self.node_rank = checks.integer("node_rank", self.node_rank, 0, self.nnodes - 1)
        ranks, local = self.tp * self.dp, self.local_ranks
        if ranks % self.nnodes:
            raise ValueError(f"tp * dp gives {ranks} rank(s), which nnodes={self.nnodes} cannot share equally")
        if local % self.tp and self.tp % local:
            raise ValueError(
                f"nnodes={self.nnodes} leaves {local} ranks a node; tp={self.tp} must divide that or be a multiple"
            )
        if self.devices is not None:
            if not isinstance(self.devices, (list, tuple)) or len(self.devices) != local:
                raise ValueError(
                    f"devices must list one GPU for each of {local} rank(s), not {checks.show(self.devices)}"
                )
            self.devices = [checks.integer("an index in devices", index, 0) for index in self.devices]
            if len(set(self.devices)) != local:
                raise ValueError(f"devices names a GPU twice: {self.devices}")
        implied = {"device_num": ranks, "attn_tp_size": self.tp, "mlp_tp_size": self.tp, "outer_dp_size": self.dp}
        for name, size in (implied | dict.fromkeys(("attn_cp_size", "attn_dp_size", "mlp_dp_size"), 1)).items():
            if (value := getattr(self, name)) not in (None, size):
                raise ValueError(f"{name}={checks.show(value)} is not implemented: tp and dp make it {size}")

    def _check_model(self) -> None:
        checks.choice("dtype", self.dtype, ("auto", "float16", "bfloat16"))
        checks.choice("load_format", self.load_format, ("auto", "random"))
        checks.choice(
            "model_format",
            self.model_format,
            (None, "hf", "awq", "gptq", "compressed-tensors", "fp8", "mxfp4", "modelopt"),
        )
        checks.choice("quantization", self.quantization, (None, "fp8", "int4"))
        self.quant_policy = checks.integer("quant_policy", self.quant_policy, 0)
        if self.quant_policy not in (0, 4, 8):
            raise ValueError(f"quant_policy must be 0, 4 or 8, not {self.quant_policy}")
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

    def _check_adapters(self) -> None:
        if self.adapters is None:
            return
        if not isinstance(self.adapters, Mapping):
            raise ValueError(f"adapters must be a dict from names to directories, not {checks.show(self.adapters)}")
        for name, source in self.adapters.items():
            checks.name("an adapter's name", name)
            if not isinstance(source, (str, os.PathLike)):
                raise ValueError(f"adapters[{name!r}] must be a directory or a hub id, not {checks.show(source)}")
        self.adapters = {name: os.fspath(source) for name, source in self.adapters.items()}

    def _check_determinism(self) -> None:
        self.deterministic = checks.flag("deterministic", self.deterministic)
        for feature, asked in (
            (Uncovered.TENSOR_PARALLELISM, self.tp > 1),
            (Uncovered.QUANTISED_CACHE, self.quant_policy),
            (Uncovered.ADAPTERS, self.adapters),
        ):
            if self.deterministic and asked:
                feature.refuse()

    def _check_resources(self) -> None:
        checks.choice("device", self.device, ("auto", "cuda", "cpu"))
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

NOT_IMPLEMENTED = {
    **dict.fromkeys(("cp", "ep"), "a model is shared by tp and copied by dp"),
    "dist_init_addr": "nodes find each other through MPI",
    "communicator": "GPUs communicate through NCCL",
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
