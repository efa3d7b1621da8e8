"""How an engine drafts tokens."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from tmcy.backend.layouts import MAX_DRAFTS
from tmcy.core import checks

METHODS = {"ngram": 7, "draft_model": 4, "eagle3": 4, "mtp": 3, "dflash": MAX_DRAFTS, "dspark": MAX_DRAFTS}
"""Each method, with its default for `num_speculative_tokens`. A drafter that was trained for fewer makes those."""

BLOCK_METHODS = ("dflash", "dspark")
"""One pass of these gives all of a step's drafts."""

_NOT_IMPLEMENTED = ("eagle", "deepseek_mtp", "hy3_mtp")
_MTP_NAMES = ("qwen3_5_mtp", "qwen3_next_mtp")


@dataclass
class SpeculativeConfig:
    """Speculative decoding, with LMDeploy's field names. The output is the same with any drafter, or none.

    Attributes:
        method: "ngram" looks drafts up in the request's own tokens. "draft_model" takes a smaller model with
            the same tokenizer, and "eagle3", "dflash" and "dspark" such a drafter that was trained for the target.
            "mtp", or "qwen3_5_mtp", is the layer for this that Qwen3.5 and Qwen3-Next come with.
        model: The drafter's directory, or its id on the hub. For "mtp", the default is the target's.
        num_speculative_tokens: The most drafts that a step verifies for one request. None leaves it to the drafter.
        dflash_block_size: For "dflash" and "dspark": the drafts and one more. It replaces `num_speculative_tokens`.
        adaptive: Draft fewer, down to none, where more would not pay.
    """

    method: str
    model: str = ""
    num_speculative_tokens: int | None = None
    dflash_block_size: int | None = None
    adaptive: bool = True

    def __post_init__(self) -> None:
        if self.method in _NOT_IMPLEMENTED:
            raise ValueError(
                f"the speculative method {self.method!r} is not implemented; these are: {', '.join(METHODS)}"
            )
        self.method = "mtp" if self.method in _MTP_NAMES else self.method
        checks.choice("the speculative method", self.method, METHODS)
        self.model = os.fspath(self.model) if isinstance(self.model, os.PathLike) else self.model or ""
        if not isinstance(self.model, str):
            raise ValueError(f"the speculative model must be a directory or a hub id, not {checks.show(self.model)}")
        if self.method != "mtp" and bool(self.model) == (self.method == "ngram"):
            raise ValueError(f"the speculative method {self.method!r} {'takes no' if self.model else 'needs a'} model")
        if self.dflash_block_size is not None:
            if self.method not in BLOCK_METHODS:
                raise ValueError(f"the speculative method {self.method!r} takes no dflash_block_size")
            self.dflash_block_size = checks.integer("dflash_block_size", self.dflash_block_size, 2, MAX_DRAFTS + 1)
            self.num_speculative_tokens = self.dflash_block_size - 1
        if (count := self.num_speculative_tokens) is not None:
            self.num_speculative_tokens = checks.integer("num_speculative_tokens", count, 1, MAX_DRAFTS)
        self.adaptive = checks.flag("adaptive", self.adaptive)


def parse_speculative_config(config: SpeculativeConfig | Mapping[str, Any]) -> SpeculativeConfig:
    """A checked config of the caller's own."""
    values = vars(config) if isinstance(config, SpeculativeConfig) else config
    if not isinstance(values, Mapping) or "method" not in values:
        raise ValueError(
            f"speculative_config must be a SpeculativeConfig or a dict with a method, not {checks.show(config)}"
        )
    checks.known_keys("speculative setting", values, [field.name for field in fields(SpeculativeConfig)])
    return SpeculativeConfig(**values)
