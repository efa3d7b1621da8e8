"""A config's `quantization_config`: which of the layers' matrices are quantised, and how."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from tmcy.backend.quantized import Fp8, Int4
from tmcy.checkpoint.fields import CheckpointError, Fields, read_json
from tmcy.checkpoint.files import FLOAT_DTYPES, stored_tensors
from tmcy.checkpoint.formats import Awq, Encoding, Float8, Gptq, Mxfp4, Nvfp4, PackQuantized, Unquantized
from tmcy.core import checks

_ALL = "."
_PLAIN_SUFFIXES = ("weight", "bias", "gate_up_proj", "down_proj")  # the last two are stacks of experts
_MODELOPT_NVFP4 = Nvfp4("weight", "weight_scale_2", divides=False)
_MODELOPT: dict[str, Encoding] = {
    "nvfp4": _MODELOPT_NVFP4,
    "w4a16_nvfp4": _MODELOPT_NVFP4,
    "fp8": Float8("tensor"),
    "fp8_per_channel_per_token": Float8("channel"),
}


class Scheme(NamedTuple):
    """An encoding for the modules whose names start with a match of one of `targets`."""

    encoding: Encoding
    targets: tuple[str, ...] = (_ALL,)


@dataclass(frozen=True)
class Quantization:
    """A module has the first of `schemes` that targets it, unless its name starts with a match of `exceptions`.

    Attributes:
        plain: the modules that the files hold in floating point, by their names there. They stay so whatever the
            config says, since quantisers skip many without saying so.
    """

    method: str
    schemes: tuple[Scheme, ...]
    exceptions: tuple[str, ...] = ()
    plain: frozenset[str] = frozenset()

    @property
    def encodings(self) -> list[Encoding]:
        return [scheme.encoding for scheme in self.schemes]

    def encoding_of(self, *spellings: str) -> Encoding | None:
        """How the config says that the module that goes by these names is quantised, if it is."""
        exceptions, *targets = self._patterns
        if not any(map(exceptions.match, spellings)):
            for scheme, pattern in zip(self.schemes, targets, strict=True):
                if any(map(pattern.match, spellings)):
                    return scheme.encoding
        return None

    @cached_property
    def _patterns(self) -> list[re.Pattern[str]]:
        lists = self.exceptions, *(scheme.targets for scheme in self.schemes)
        return [re.compile("|".join(patterns) or "(?!)") for patterns in lists]


def read_quantization(directory: Path, config: Fields, at_load: str | None) -> Quantization | None:
    """The checkpoint's own quantisation, or else `at_load`: "fp8", "int4" or None."""
    checks.choice("quantization", at_load, (None, "fp8", "int4"))
    key = "compression_config" if config.get("compression_config") else "quantization_config"
    fields, beside = Fields(config.section(key), f"{config.origin}, {key}"), directory / "hf_quant_config.json"
    if fields.get("quant_method", "modelopt") == "modelopt" and beside.exists():  # ModelOpt's own, and fuller, record
        settings = Fields(read_json(beside), str(beside)).section("quantization")
        fields = Fields({**fields.values, **settings, "quant_method": "modelopt"}, str(beside))
    if not fields.values:
        return _uniform("hf", Unquantized(Fp8() if at_load == "fp8" else Int4())) if at_load else None
    method = _one_of(fields, "quant_method", *_READERS, default=None)
    if at_load:
        raise fields.error(f"the checkpoint is already quantised ({method}), so quantization={at_load!r} cannot apply")
    quantization = _READERS[method](fields)
    skipped = _names(fields, "modules_to_not_convert") + _names(fields, "ignored_layers")
    if skipped:
        names = "|".join(name.rstrip(".") for name in skipped)
        quantization = replace(quantization, exceptions=(*quantization.exceptions, rf"(.*\.)?({names})(\.|$)"))
    try:
        quantization.encoding_of("")
    except re.error as error:
        raise fields.error(f"a pattern for modules is not valid: {error}") from None
    return replace(quantization, plain=_plain_modules(directory))


def _plain_modules(directory: Path) -> frozenset[str]:
    """Empty if the files hold no codes at all. They are then not the config's, which loading reports."""
    try:
        stored = stored_tensors(directory)
    except CheckpointError:  # loading reports that too, if the weights are to come from files at all
        return frozenset()
    modules, encoded = set[str](), set[str]()
    for name, tensor in stored.items():
        module, _, suffix = name.rpartition(".")
        is_plain = suffix.removesuffix("_bias") in _PLAIN_SUFFIXES and tensor.format in FLOAT_DTYPES
        (modules if is_plain else encoded).add(module)
    has_codes = any(tensor.format not in FLOAT_DTYPES for tensor in stored.values())
    return frozenset(modules - encoded if has_codes else ())


def _uniform(
    method: str, encoding: Encoding, targets: tuple[str, ...] = (_ALL,), exceptions: tuple[str, ...] = ()
) -> Quantization:
    return Quantization(method, (Scheme(encoding, targets),), exceptions)


def _awq(fields: Fields) -> Quantization:
    _one_of(fields, "bits", 4)
    _one_of(fields, "version", "gemm")
    _one_of(fields, "format", "gemm")
    _one_of(fields, "zero_point", True)
    return _uniform("awq", Awq(_group(fields, fields.get("group_size", 128))))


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
    return _uniform(
        "gptq",
        Gptq(group, fields.flag("desc_act") and group > 0, version=2 if layout == "gptq_v2" else 1),
        targets=tuple(rf".*\.{name}$" for stage in stages for name in stage) or (_ALL,),
        exceptions=tuple(rule[2:] for rule in rules),
    )


def _fp8(fields: Fields) -> Quantization:
    _one_of(fields, "fmt", "e4m3")
    _one_of(fields, "expert_dtype", "fp8")
    if "weight_block_size" not in fields.values:  # AutoFP8's, which is older than transformers' format
        return _uniform("fp8", Float8("tensor"))
    block = _one_of(fields, "weight_block_size", None, [128, 128])
    return _uniform("fp8", Float8("block" if block else "tensor", "weight_scale_inv"))


def _fbgemm_fp8(fields: Fields) -> Quantization:
    return _uniform("fp8", Float8("channel"))


def _mxfp4(fields: Fields) -> Quantization:
    return _uniform("mxfp4", Mxfp4("blocks", "scales"), targets=(r".*\.experts\.",))


def _modelopt(fields: Fields) -> Quantization:
    """Names may hold *, and may be those of a module's parents."""

    def pattern(name: str) -> str:
        return re.escape(name).replace(r"\*", ".*") + r"(\.|$)"

    def encoding(settings: Fields, *others: str) -> Encoding | None:
        found = _MODELOPT.get(_one_of(settings, "quant_algo", *_MODELOPT, *others, default=None))
        if found is _MODELOPT_NVFP4:
            _one_of(settings, "group_size", 16)
        return found

    exceptions = tuple(map(pattern, _names(fields, "ignore") + _names(fields, "exclude_modules")))
    if uniform := encoding(fields, "mixed_precision"):
        return _uniform("modelopt", uniform, exceptions=exceptions)
    table = Fields(fields.section("quantized_layers"), fields.origin)
    targets: dict[Any, set[str]] = {}
    for name in table.values:  # a layer's experts are one matrix here, so one pattern stands for them all
        module = Fields(table.section(name), f"{fields.origin}, {name}")
        targets.setdefault(encoding(module), set()).add(pattern(re.sub(r"\.experts\.\d+", ".experts.*", name)))
    if not targets:
        raise fields.error("quantized_layers is missing")
    return Quantization("modelopt", tuple(Scheme(key, tuple(sorted(targets[key]))) for key in targets), exceptions)


def _compressed_tensors(fields: Fields) -> Quantization:
    _one_of(fields, "transform_config", None, {})
    _one_of(fields, "quantization_status", "compressed", "frozen")
    _one_of(Fields(fields.section("sparsity_config"), f"{fields.origin}.sparsity_config"), "format", "dense")
    table = Fields(fields.section("config_groups"), fields.origin)
    groups = [Fields(table.section(name), f"{fields.origin}, {name}") for name in table.values]

    def patterns(names: list[str]) -> tuple[str, ...]:
        return tuple(n[3:] if n.startswith("re:") else _ALL if n == "Linear" else f"{re.escape(n)}$" for n in names)

    schemes = [
        Scheme(
            _compressed_encoding(Fields({"format": fields.get("format")} | _present(group), group.origin)),
            patterns(_names(group, "targets")),
        )
        for group in groups
    ]
    orders = {isinstance(encoding, PackQuantized) and encoding.reordered for encoding, _ in schemes}
    if len(orders) != 1:
        raise fields.error("config_groups must hold a group, and all or none may have actorder by group")
    schemes.sort(key=lambda scheme: _ALL in scheme.targets)  # a name goes before a class
    return Quantization("compressed-tensors", tuple(schemes), patterns(_names(fields, "ignore")))


def _compressed_encoding(group: Fields) -> Encoding:
    weights = Fields(group.section("weights"), f"{group.origin}.weights")
    if group.get("format") in ("nvfp4-pack-quantized", "mxfp4-pack-quantized"):
        nvfp4 = group.get("format").startswith("nv")
        for key, value in ("type", "float"), ("num_bits", 4), ("symmetric", True), ("group_size", 16 if nvfp4 else 32):
            _one_of(weights, key, value)
        _one_of(weights, "actorder", None, False, "weight", "static")
        return (
            Nvfp4("weight_packed", "weight_global_scale", divides=True)
            if nvfp4
            else Mxfp4("weight_packed", "weight_scale")
        )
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
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
}
