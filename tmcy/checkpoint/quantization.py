"""A config's `quantization_config`: which of the layers' matrices are quantised, and how."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tmcy.backend.quantized import Fp8, Int4
from tmcy.checkpoint.fields import Fields
from tmcy.checkpoint.formats import Awq, Encoding, Float8, Gptq, Mxfp4, PackQuantized, Unquantized
from tmcy.core import checks


@dataclass(frozen=True)
class Quantization:
    """A module is quantised if its name starts with a match of `targets` and with none of `exceptions`."""

    method: str
    encoding: Encoding
    targets: tuple[str, ...] = (".",)
    exceptions: tuple[str, ...] = ()

    @cached_property
    def _patterns(self) -> list[re.Pattern[str]]:
        return [re.compile("|".join(patterns) or "(?!)") for patterns in (self.targets, self.exceptions)]

    def covers(self, *spellings: str) -> bool:
        """Whether the module that goes by these names is quantised."""
        targets, exceptions = self._patterns
        return any(map(targets.match, spellings)) and not any(map(exceptions.match, spellings))


def read_quantization(config: Fields, at_load: str | None) -> Quantization | None:
    """The checkpoint's own quantisation, or else `at_load`: "fp8", "int4" or None."""
    checks.choice("quantization", at_load, (None, "fp8", "int4"))
    key = "compression_config" if config.get("compression_config") else "quantization_config"
    fields = Fields(config.section(key), f"{config.origin}, {key}")
    if not fields.values:
        return Quantization("hf", Unquantized(Fp8() if at_load == "fp8" else Int4())) if at_load else None
    method = _one_of(fields, "quant_method", *_READERS, default=None)
    if at_load:
        raise fields.error(f"the checkpoint is already quantised ({method}), so quantization={at_load!r} cannot apply")
    quantization = _READERS[method](fields)
    skipped = _names(fields, "modules_to_not_convert") + _names(fields, "ignored_layers")
    if skipped:
        names = "|".join(name.rstrip(".") for name in skipped)
        quantization = replace(quantization, exceptions=(*quantization.exceptions, rf"(.*\.)?({names})(\.|$)"))
    try:
        quantization.covers("")
    except re.error as error:
        raise fields.error(f"a pattern for modules is not valid: {error}") from None
    return quantization


def _awq(fields: Fields) -> Quantization:
    _one_of(fields, "bits", 4)
    _one_of(fields, "version", "gemm")
    _one_of(fields, "format", "gemm")
    _one_of(fields, "zero_point", True)
    return Quantization("awq", Awq(_group(fields, fields.get("group_size", 128))))


def _gptq(fields: Fields) -> Quantization:
    _one_of(fields, "bits", 4)
    _one_of(fields, "pack_dtype", "int32")
    for key in "lm_head", "is_marlin_format":
        _one_of(fields, key, False)
    layout = _one_of(fields, "checkpoint_format" if fields.get("checkpoint_format") else "format", "gptq", "gptq_v2")
    group = _group(fields, fields.get("group_size", 128))
    rules = fields.section("dynamic")
    if any(not rule.startswith("-:") for rule in rules):
        raise fields.error("dynamic may leave modules out, but settings of their own are not supported")
    stages = fields.get("modules_in_block_to_quantize", [])
    if not isinstance(stages, list) or not all(isinstance(stage, list) for stage in stages):
        raise fields.error("modules_in_block_to_quantize must be a list of lists")
    return Quantization(
        "gptq",
        Gptq(group, fields.flag("desc_act") and group > 0, version=2 if layout == "gptq_v2" else 1),
        targets=tuple(rf".*\.{name}$" for stage in stages for name in stage) or (".",),
        exceptions=tuple(rule[2:] for rule in rules),
    )


def _fp8(fields: Fields) -> Quantization:
    _one_of(fields, "fmt", "e4m3")
    _one_of(fields, "expert_dtype", "fp8")
    if "weight_block_size" not in fields.values:  # AutoFP8's, which is older than transformers' format
        return Quantization("fp8", Float8("tensor"))
    block = _one_of(fields, "weight_block_size", None, [128, 128])
    return Quantization("fp8", Float8("block" if block else "tensor", "weight_scale_inv"))


def _fbgemm_fp8(fields: Fields) -> Quantization:
    return Quantization("fp8", Float8("channel"))


def _mxfp4(fields: Fields) -> Quantization:
    return Quantization("mxfp4", Mxfp4(), targets=(r".*\.experts\.",))


def _compressed_tensors(fields: Fields) -> Quantization:
    _one_of(fields, "transform_config", None, {})
    _one_of(fields, "quantization_status", "compressed", "frozen")
    _one_of(Fields(fields.section("sparsity_config"), f"{fields.origin}.sparsity_config"), "format", "dense")
    table = Fields(fields.section("config_groups"), fields.origin)
    groups = [Fields(table.section(name), f"{fields.origin}, {name}") for name in table.values]
    encodings = {_compressed_encoding(Fields({"format": fields.get("format")} | _present(g), g.origin)) for g in groups}
    if len(encodings) != 1:
        raise fields.error(f"config_groups must all have one scheme for their weights, not {len(encodings)}")

    def patterns(names: list[str]) -> tuple[str, ...]:
        return tuple(n[3:] if n.startswith("re:") else "." if n == "Linear" else f"{re.escape(n)}$" for n in names)

    targets = [name for group in groups for name in _names(group, "targets")]
    return Quantization("compressed-tensors", encodings.pop(), patterns(targets), patterns(_names(fields, "ignore")))


def _compressed_encoding(group: Fields) -> Encoding:
    weights = Fields(group.section("weights"), f"{group.origin}.weights")
    if _one_of(weights, "type", "int", "float") == "float":
        _one_of(weights, "num_bits", 8)
        _one_of(weights, "symmetric", True)
        _one_of(weights, "block_structure", None, [128, 128], "128x128")
        _one_of(group, "format", "float-quantized", "naive-quantized")
        return Float8(_one_of(weights, "strategy", "tensor", "channel", "block"))
    _one_of(weights, "num_bits", 4, default=8)
    _one_of(group, "format", "pack-quantized")
    _one_of(group, "input_activations", None)
    per_channel = _one_of(weights, "strategy", "group", "channel") == "channel"
    size = 0 if per_channel else _group(weights, weights.get("group_size"))
    order = _one_of(weights, "actorder", None, False, "weight", "static", True, "group", "dynamic")
    return PackQuantized(size, size > 0 and order in (True, "group", "dynamic"), weights.flag("symmetric", True))


def _present(fields: Fields) -> dict[str, Any]:
    return {key: value for key, value in fields.values.items() if value is not None}


def _one_of(fields: Fields, key: str, *supported: Any, default: Any = ...) -> Any:
    """A field's value, in lower case. If it is absent: `default`, or else the first supported value."""
    value = fields.get(key, supported[0] if default is ... else default)
    value = value.lower() if isinstance(value, str) else value
    if value not in supported:
        choices = ", ".join(repr(choice) for choice in supported)
        raise fields.error(f"{key} {checks.show(value)} is not supported; it must be one of: {choices}")
    return value


def _group(fields: Fields, size: Any) -> int:
    if type(size) is not int or not (size in (-1, 32, 64) or size > 0 and size % 128 == 0):
        raise fields.error(f"group_size {size!r} is not supported; it must be 32, 64, a multiple of 128, or -1")
    return max(size, 0)


def _names(fields: Fields, key: str) -> list[str]:
    names = fields.get(key, [])
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise fields.error(f"{key} must be a list of module names, not {checks.show(names)}")
    return names


_READERS: dict[str, Callable[[Fields], Quantization]] = {
    "awq": _awq,
    "gptq": _gptq,
    "fp8": _fp8,
    "fbgemm_fp8": _fbgemm_fp8,
    "mxfp4": _mxfp4,
    "compressed-tensors": _compressed_tensors,
}
