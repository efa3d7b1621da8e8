"""From what a caller names as an adapter to factors that fit the model."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tmcy.backend.interface import Device
from tmcy.checkpoint import CheckpointError, filling, locate
from tmcy.core import checks
from tmcy.core.engine_config import TurbomindEngineConfig
from tmcy.models.lora.peft import Factors, LoraConfig, base_model, is_adapter, pair_factors, read_directory
from tmcy.models.weights.model_weights import ModelWeights

logger = logging.getLogger(__name__)

DEFAULT_ADAPTER = "default"
"""The name of an adapter that was opened in place of a model."""


def locate_model(
    model: str | os.PathLike[str], config: TurbomindEngineConfig, *, code: bool = False
) -> tuple[Path, Path | None]:
    """A model's directory and None; or for an adapter, the directory of its base model and its own."""
    weights = config.load_format != "random" and not config.empty_init
    directory = locate(model, config.revision, config.download_dir, weights=weights, code=code)
    if not weights and is_adapter(directory):
        directory = locate(model, config.revision, config.download_dir, code=code)
    if not is_adapter(directory):
        return directory, None
    name, revision = base_model(directory)
    try:
        return locate(name, revision, config.download_dir, weights=weights, code=code), directory
    except CheckpointError as error:
        raise CheckpointError(
            f"{directory} is an adapter whose base model cannot be found: {error}. "
            "Open the base model, with this one among its adapters"
        ) from error


def read_adapter(source: Any, config: Any, weights: ModelWeights, device: Device, download_dir: str | None) -> Factors:
    """See `TurboMind.load_adapter`. Nothing is copied."""
    settings: LoraConfig | None
    if isinstance(source, (str, os.PathLike)):
        if config is not None:
            raise ValueError("config is for an adapter that comes as arrays; a directory has its own")
        settings, tensors = read_directory(locate(source, None, download_dir))
    elif isinstance(source, Mapping):
        settings = _settings(config)
        tensors = {str(name): _adopt(device, name, tensor) for name, tensor in source.items()}
    else:
        raise TypeError(f"an adapter is a directory, a hub id or a dict of arrays, not {checks.show(source)}")
    factors = pair_factors(tensors, settings, weights.config.spec.names)
    weights.adapters.check(factors)
    return factors


def on_host(factors: Factors, device: Device) -> Factors:
    return {name: (filling.on_host(device, a), filling.on_host(device, b), s) for name, (a, b, s) in factors.items()}


def _settings(config: Any) -> LoraConfig | None:
    if config is None:
        logger.warning("The adapter came without a config, so lora_alpha is taken to equal its rank")
        return None
    values = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(values, Mapping):
        raise TypeError(f"config must be PEFT's LoraConfig or a dict of its fields, not {checks.show(config)}")
    return LoraConfig.read(values, "the adapter's config")


def _adopt(device: Device, name: object, tensor: object) -> Any:
    try:
        return device.adopt(tensor)
    except TypeError as error:
        raise TypeError(f"{name}: {error}") from None
