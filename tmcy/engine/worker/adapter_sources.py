"""From what a caller names as an adapter to factors that fit the model."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tmcy.backend.interface import Arena, Device, Extent
from tmcy.backend.layouts import Array
from tmcy.checkpoint import CheckpointError, filling, locate
from tmcy.checkpoint.files import StoredTensor
from tmcy.checkpoint.progress import unseen
from tmcy.core import checks
from tmcy.core.engine_config import TurbomindEngineConfig
from tmcy.models.lora.peft import Factors, LoraConfig, base_model, is_adapter, pair_factors, read_directory
from tmcy.models.weights.model_weights import ModelWeights

logger = logging.getLogger(__name__)

DEFAULT_ADAPTER = "default"
"""The name of an adapter that was opened in place of a model."""

_PIECE_BYTES = 1 << 20  # each reading thread pins this much, which takes longer than reading it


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


def read_adapter(
    source: Any,
    config: Any,
    weights: ModelWeights,
    device: Device,
    download_dir: str | None,
    staging: Arena | None = None,
) -> Factors:
    """See `TurboMind.load_adapter`. The factors are views of the source, or of `staging` if a file was read to it."""
    settings: LoraConfig | None
    if isinstance(source, (str, os.PathLike)):
        if config is not None:
            raise ValueError("config is for an adapter that comes as arrays; a directory has its own")
        settings, stored = read_directory(locate(source, None, download_dir))
        tensors = _arrays(stored, device, staging)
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


def _arrays(stored: dict[str, StoredTensor], device: Device, staging: Arena | None) -> dict[str, Array]:
    """PEFT saves float32, which the device converts far faster than the host. That takes room for the whole file."""
    first, size = min((each.offset for each in stored.values()), default=0), sum(map(_nbytes, stored.values()))
    aligned = not any((each.offset - first) % each.dtype.itemsize for each in stored.values())
    if staging is None or not aligned or not 0 < size <= device.free_bytes() // 4:
        return {name: tensor.mapped() for name, tensor in stored.items()}
    path, data = next(iter(stored.values())).path, staging.empty((size,), np.uint8)
    pieces = [Extent(path, first + at, data[at : at + _PIECE_BYTES]) for at in range(0, size, _PIECE_BYTES)]
    device.read_files(pieces, unseen)
    return {
        name: data[each.offset - first :][: _nbytes(each)].view(each.dtype).reshape(each.shape)
        for name, each in stored.items()
    }


def _nbytes(tensor: StoredTensor) -> int:
    return math.prod(tensor.shape) * tensor.dtype.itemsize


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
