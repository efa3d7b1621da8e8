"""Writes a checkpoint of a benchmark shape, with random weights and a made-up tokenizer of full size.

python -m bench.checkpoints llama-3.2-1b /tmp/llama-3.2-1b
"""

from __future__ import annotations

import argparse
import json
import math
import shutil
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Literal

import numpy as np
from ml_dtypes import float8_e4m3fn
from safetensors.numpy import save_file

from bench.suite import SHAPES
from bench.tokenizer import write_tokenizer
from tmcy.backend.select import open_device
from tmcy.checkpoint.tensors import TensorSpec
from tmcy.models.config import read_config
from tmcy.models.decoder import Decoder

_FILE_ELEMENTS = 1 << 28
_POOL = 1 << 22
_CONSTANTS = {
    "scales": np.float16(0.008),
    "qzeros": np.uint32(0x88888888).view(np.int32),
    "weight_scale_inv": np.float32(2e-4),
}
"""With these, the codes of `_codes` stand for weights with a deviation of 0.02."""


@cache
def _codes(dtype: np.dtype) -> np.ndarray:
    """A pool of words of eight nibbles around 8, or of FP8 codes."""
    normal = np.random.default_rng(0).standard_normal(8 * _POOL, np.float32)
    if dtype == np.uint8:
        return (100 * normal).clip(-448, 448).astype(float8_e4m3fn)
    nibbles = np.rint(8 + 2.5 * normal).clip(0, 15).astype(np.uint8)
    return (nibbles[::2] | nibbles[1::2] << 4).view(np.int32)


def _quantized_tensor(spec: TensorSpec, seed: int) -> np.ndarray | None:
    """A tensor of an AWQ or block-FP8 module; None for a plain one."""
    if (constant := _CONSTANTS.get(spec.name.rpartition(".")[2])) is not None:
        return np.full(spec.shape, constant)
    if spec.dtype is None:
        return None
    return np.resize(_codes(spec.dtype)[seed * 1009 % (_POOL // 2) :], spec.shape)


def write_weights(directory: Path, device_kind: Literal["auto", "cuda", "cpu"]) -> None:
    """Add to a config.json weights from the distributions that load_format="random" uses."""
    config, device = read_config(directory), open_device(device_kind)
    files: dict[str, dict[int, TensorSpec]] = defaultdict(dict)
    elements = 0
    for seed, spec in enumerate(Decoder.build(config).declared.specs().values()):
        files[f"model-{elements // _FILE_ELEMENTS:05}.safetensors"][seed] = spec
        elements += math.prod(spec.shape)

    def write(file: str) -> None:
        tensors = {}
        with device.activate():
            for seed, spec in files[file].items():
                if (quantized := _quantized_tensor(spec, seed)) is not None:
                    tensors[spec.name] = quantized
                    continue
                array = device.empty(spec.shape, config.shape.dtype)
                device.fill_normal(array, mean=spec.mean, std=spec.std, seed=seed)
                tensors[spec.name] = device.to_host(array)
        save_file(tensors, directory / file, {"format": "pt"})

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, files))
    weight_map = {spec.name: file for file, specs in files.items() for spec in specs.values()}
    (directory / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--device", choices=["auto", "cuda", "cpu"], default="auto", help="what draws the numbers")
    arguments = parser.parse_args()
    if arguments.directory.exists() and any(arguments.directory.iterdir()):
        parser.error(f"{arguments.directory} is not empty")
    arguments.directory.mkdir(parents=True, exist_ok=True)
    shutil.copy(SHAPES[arguments.shape], arguments.directory / "config.json")
    write_tokenizer(arguments.directory)
    write_weights(arguments.directory, arguments.device)


if __name__ == "__main__":
    main()
