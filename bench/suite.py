"""What is measured: the model shapes, the jobs, and the settings that every engine gets."""

from __future__ import annotations

import argparse
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from tmcy import GenerationConfig, TurboMind
from tmcy.checkpoint import locate

HERE = Path(__file__).parent
SHAPES = {path.stem: path for path in sorted((HERE / "shapes").glob("*.json"))}
DENSE_SHAPES = ["qwen3-0.6b", "llama-3.2-1b", "llama-3.1-8b"]

SETTINGS = {
    "max_batch_size": 256,
    "session_len": 32768,
    "max_prefill_token_num": 8192,
    "enable_prefix_caching": False,
}


@dataclass(frozen=True)
class Job:
    """Requests that are submitted together, as (prompt length, output length)."""

    requests: list[list[int]]
    sampling: dict[str, Any] = field(default_factory=dict)

    @property
    def output_tokens(self) -> int:
        return sum(outputs for _, outputs in self.requests)

    def warm_up(self) -> Job:
        """The start of the job: up to 64 requests, or one if they are very long, for four tokens each."""
        count = 1 if self.requests[0][0] > SETTINGS["max_prefill_token_num"] else 64
        return replace(self, requests=[[prompt, min(outputs, 4)] for prompt, outputs in self.requests[:count]])

    def prompts(self, rng: np.random.Generator, vocab: int) -> list[list[int]]:
        """Fresh random prompts, away from the special tokens at either end of a vocabulary."""
        low, high = (1000, 30000) if vocab > 30000 else (0, vocab)
        return [rng.integers(low, high, length).tolist() for length, _ in self.requests]

    def configs(self, **options: Any) -> Iterator[GenerationConfig]:
        sampling = {**self.sampling, "do_sample": True} if self.sampling else {}
        for _, outputs in self.requests:
            yield GenerationConfig(max_new_tokens=outputs, ignore_eos=True, **sampling, **options)


@dataclass(frozen=True)
class Model:
    """A directory to load, and how."""

    name: str
    directory: Path
    settings: dict[str, Any]

    def open(self, **changes: Any) -> TurboMind:
        return TurboMind.from_pretrained(self.directory, self.settings | changes)


def read_jobs(path: Path = HERE / "workloads.json") -> dict[str, Job]:
    return {name: Job(**job) for name, job in json.loads(path.read_text()).items()}


def recorded(name: str) -> dict[str, Any]:
    """ "peers" or "targets": seconds on one H100, by shape and job."""
    return json.loads((HERE / f"{name}.json").read_text())


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    """The options that every benchmark takes."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--runs", type=_count, help="timed runs of each job (default: up to 5, until 4 s have passed)")
    parser.add_argument("--workloads", type=Path, default=HERE / "workloads.json", help="a file of other jobs")
    parser.add_argument("--engine", type=json.loads, default={}, metavar="JSON", help="changes to the engine's config")
    parser.add_argument("--commit", help="the commit to record (default: git's HEAD)")
    parser.add_argument("--out", type=Path, default=HERE / "results", help="the folder for results")
    return parser


@contextmanager
def prepared(name: str, arguments: argparse.Namespace) -> Iterator[Model]:
    """One of `SHAPES` with random weights; any other name is a directory or a hub id."""
    settings = SETTINGS | {"device": arguments.device} | arguments.engine
    kv_bits, quantization = settings.get("quant_policy"), settings.get("quantization")
    variant = (f"+{quantization}" if quantization else "") + (f"+kv{kv_bits}" if kv_bits else "")
    if name not in SHAPES:
        yield Model(Path(name).name + variant, locate(name), settings)
        return
    with TemporaryDirectory(prefix="tmcy-bench-") as directory:
        shutil.copy(SHAPES[name], Path(directory, "config.json"))
        yield Model(name + variant, Path(directory), settings | {"load_format": "random"})


def _count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)
