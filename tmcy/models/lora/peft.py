"""Adapters as PEFT saves them. Whatever would change the model's output is honoured or refused."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tmcy.backend.layouts import Array
from tmcy.checkpoint.fields import CheckpointError, Fields, listing, read_json
from tmcy.checkpoint.files import FLOAT_DTYPES, StoredTensor, stored_tensors
from tmcy.core.checks import show
from tmcy.models.names import ModuleNames

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
MAX_RANK = 256

Factors = dict[str, tuple[Array, Array, float]]
"""For each module's published name: A [rank, inputs], B [outputs, rank] and s. Its output gains s B A x."""

_FEATURES = {
    "use_dora": "DoRA",
    "lora_bias": "a bias in the adapter",
    "modules_to_save": "whole modules in place of the model's",
    "trainable_token_indices": "trained token embeddings",
    "target_parameters": "LoRA on the experts of a mixture",
    "layer_replication": "replicated layers",
    "alora_invocation_tokens": "activated LoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
    "fan_in_fan_out": "transposed base weights",
}
_HARMLESS_INITIALISATIONS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
"""The others, such as PiSSA, OLoRA, CorDA and LoftQ, train against base weights that they have altered."""

_FACTOR = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<factor>[AB])(?:\.[^.]+)?\.weight")


@dataclass(frozen=True)
class LoraConfig:
    """What decides each module's rank and scale. A pattern's keys match the end of a name, from a dot."""

    rank: int
    alpha: float
    rank_stabilized: bool
    rank_pattern: dict[re.Pattern[str], float]
    alpha_pattern: dict[re.Pattern[str], float]

    @staticmethod
    def read(values: Mapping[str, Any], origin: str) -> LoraConfig:
        """From the fields of adapter_config.json."""
        fields = Fields(values, origin)
        if (kind := fields.get("peft_type", "LORA")) != "LORA":
            raise fields.error(f"peft_type is {show(kind)}, and tmcy supports only 'LORA'")
        for key, feature in _FEATURES.items():
            if fields.get(key):
                raise fields.error(f"{key} asks for {feature}, which tmcy does not support; merge the adapter instead")
        if (bias := fields.get("bias", "none")) != "none":
            raise fields.error(f"bias is {show(bias)}: tmcy does not support adapters that train the model's biases")
        if (start := fields.get("init_lora_weights")) not in _HARMLESS_INITIALISATIONS:
            raise fields.error(
                f"init_lora_weights is {show(start)}, which assumes altered base weights; have PEFT save it as a "
                "plain LoRA, with path_initial_model_for_weight_conversion"
            )
        return LoraConfig(
            fields.count("r", 8),
            _number(fields, "lora_alpha", fields.get("lora_alpha", 8)),
            fields.flag("use_rslora"),
            _pattern(fields, "rank_pattern"),
            _pattern(fields, "alpha_pattern"),
        )

    def scale(self, module: str, rank: int) -> float:
        """Raises CheckpointError if the module should have another rank."""
        expected = _first_match(self.rank_pattern, module, self.rank)
        if rank != expected:
            raise CheckpointError(
                f"the adapter's tensors for {module} have rank {rank}, but its config says {expected:g}"
            )
        return _first_match(self.alpha_pattern, module, self.alpha) / (
            math.sqrt(rank) if self.rank_stabilized else rank
        )


def is_adapter(directory: Path) -> bool:
    """Whether a directory holds an adapter in place of a model. Some trainers save config.json beside it."""
    if not (directory / CONFIG_FILE).exists():
        return False
    has_weights = any(path.name != WEIGHTS_FILE for path in directory.glob("*.safetensors"))
    return not (has_weights and (directory / "config.json").exists())


def base_model(directory: Path) -> tuple[str, str | None]:
    """The name and the revision of the model that an adapter was trained on."""
    fields = Fields(read_json(directory / CONFIG_FILE), str(directory / CONFIG_FILE))
    name, revision = fields.get("base_model_name_or_path"), fields.get("revision")
    if not name or not isinstance(name, str):
        raise fields.error("base_model_name_or_path is missing; open the base model, with this one among its adapters")
    return name, revision if isinstance(revision, str) else None


def read_directory(directory: Path) -> tuple[LoraConfig, dict[str, StoredTensor]]:
    config = LoraConfig.read(read_json(directory / CONFIG_FILE), str(directory / CONFIG_FILE))
    path = directory / WEIGHTS_FILE
    if not path.is_file():
        advice = "; save it with safe_serialization=True" * (directory / "adapter_model.bin").exists()
        raise CheckpointError(f"{directory} has no {WEIGHTS_FILE}{advice}")
    stored = stored_tensors(path)
    for name, tensor in stored.items():
        if tensor.format not in FLOAT_DTYPES:
            raise CheckpointError(f"{name} in {path} is {tensor.format}, not {listing(FLOAT_DTYPES)}")
    return config, stored


def pair_factors(tensors: Mapping[str, Array], config: LoraConfig | None, names: ModuleNames) -> Factors:
    """Pair each A with its B. Without a config every scale is 1. Those of a vision tower are left out.

    Names are as in PEFT's files, or as in its models, where they include the adapter's own name.
    """
    pairs: dict[str, dict[str, Array]] = {}
    trained_as: dict[str, str] = {}
    for name, tensor in tensors.items():
        if not (match := _FACTOR.fullmatch(name)):
            raise CheckpointError(
                f"the adapter holds {name[:200]}, but tmcy supports only the lora_A and lora_B weights of projections"
            )
        if published := names.published(f"{match['module']}.weight"):
            module = published.removesuffix(".weight")
            if tensor.ndim != 2 or tensor.dtype not in FLOAT_DTYPES.values():
                raise CheckpointError(f"{name} must be a matrix of floats, not {tensor.dtype} of shape {tensor.shape}")
            if match["factor"] in pairs.setdefault(module, {}):
                raise CheckpointError(f"the adapter holds two lora_{match['factor']} for {module}")
            pairs[module][match["factor"]], trained_as[module] = tensor, match["module"]
    if not pairs:
        raise CheckpointError("the adapter holds no lora_A and lora_B weights for the decoder")

    factors = {}
    for module, pair in pairs.items():
        if missing := {"A", "B"} - pair.keys():
            raise CheckpointError(f"the adapter lacks the lora_{missing.pop()} of {module}")
        a, b = pair["A"], pair["B"]
        if len(a) != b.shape[1]:
            raise CheckpointError(f"the adapter's lora_A {a.shape} and lora_B {b.shape} of {module} differ in rank")
        if not 1 <= len(a) <= MAX_RANK:
            raise CheckpointError(f"the adapter's rank for {module} is {len(a)}, and tmcy supports 1 to {MAX_RANK}")
        factors[module] = a, b, config.scale(trained_as[module], len(a)) if config else 1.0
    return factors


def _number(fields: Fields, name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not abs(value) <= 1e15:
        raise fields.error(f"{name} must be a number, not {show(value)}")
    return float(value)


def _pattern(fields: Fields, name: str) -> dict[re.Pattern[str], float]:
    try:
        return {
            re.compile(rf"(.*\.)?({key})$"): _number(fields, f"{name}[{show(key)}]", value)
            for key, value in fields.section(name).items()
        }
    except re.error as error:
        raise fields.error(f"a key of {name} is not a regular expression: {error}") from None


def _first_match(pattern: Mapping[re.Pattern[str], float], module: str, default: float) -> float:
    return next((value for key, value in pattern.items() if key.match(module)), default)
