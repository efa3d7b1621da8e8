"""Writes a checkpoint of a benchmark shape, with random weights and a made-up tokenizer of full size.

python -m bench.checkpoints llama-3.2-1b /tmp/llama-3.2-1b
"""

from __future__ import annotations

import argparse
import json
import shutil
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

from safetensors.numpy import save_file

from bench.suite import SHAPES
from bench.tokenizer import write_tokenizer
from tmcy.backend.select import open_device
from tmcy.checkpoint import read_config
from tmcy.checkpoint.tensors import TensorSpec, tensor_specs

_TENSORS_PER_FILE = 8


def write_weights(directory: Path, device_kind: Literal["auto", "cuda", "cpu"]) -> None:
    """Add to a config.json the weights that load_format="random" would draw on that device."""
    config, device = read_config(directory), open_device(device_kind)
    files: dict[str, dict[int, TensorSpec]] = defaultdict(dict)
    for seed, spec in enumerate(tensor_specs(config)):
        files[f"model-{seed // _TENSORS_PER_FILE:05}.safetensors"][seed] = spec

    def write(file: str) -> None:
        tensors = {}
        with device.activate():
            for seed, spec in files[file].items():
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
