"""Random LoRA adapters for tiny Llamas, written without PyTorch, each with the oracle of the merged model."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors.numpy import save_file

from tests.support.oracle import Checkpoint


class Adapter(NamedTuple):
    path: Path
    config: dict[str, Any]
    tensors: dict[str, np.ndarray]
    merged: Checkpoint


def write_adapter(
    directory: Path, base: Checkpoint, *, seed: int = 0, rank: int = 8, targets: str = "_proj", **settings: Any
) -> Adapter:
    """It changes the modules with `targets` in their names, enough to change the likeliest tokens."""
    rng, tensors, merged = np.random.default_rng(seed), {}, dict(base.tensors)
    for name, weight in base.tensors.items():
        if targets in name and weight.ndim == 2:
            a = rng.normal(0, weight.shape[1] ** -0.5, (rank, weight.shape[1])).astype(np.float16)
            b = rng.normal(0, 0.2 * rank**-0.5, (len(weight), rank)).astype(np.float16)
            module = f"base_model.model.{name.removesuffix('.weight')}"
            tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
            merged[name] = weight + 2 * b.astype(np.float32) @ a.astype(np.float32)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "base_model_name_or_path": str(base.path)}
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "adapter_config.json").write_text(json.dumps(config | settings))
    save_file(tensors, directory / "adapter_model.safetensors")
    return Adapter(directory, config | settings, tensors, replace(base, tensors=merged))
