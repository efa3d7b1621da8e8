"""What is measured: the model shapes, and the settings that every engine gets."""

from __future__ import annotations

import argparse
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from bench.forced_acceptance import force_acceptance
from tmcy import TurboMind
from tmcy.benchmark.workloads import STANDARD_WORKLOADS
from tmcy.checkpoint import locate

HERE = Path(__file__).parent
SHAPES = {path.stem: path for path in sorted((HERE / "shapes").glob("*.json"))}
DENSE_SHAPES = ["qwen3-0.6b", "llama-3.2-1b", "llama-3.1-8b"]
FORCED_DRAFTS = {"eagle3": 4, "dflash": 15, "dspark": 7, "mtp": 3}

SETTINGS = {
    "max_batch_size": 256,
    "session_len": 32768,
    "max_prefill_token_num": 8192,
    "enable_prefix_caching": False,
}


@dataclass(frozen=True)
class Model:
    """A directory to load, and how."""

    name: str
    directory: Path
    settings: dict[str, Any]
    forced_acceptance: int | None = None

    def open(self, **changes: Any) -> TurboMind:
        engine = TurboMind.from_pretrained(self.directory, self.settings | changes)
        if self.forced_acceptance is not None:
            force_acceptance(engine, self.forced_acceptance)
        return engine


def recorded(name: str) -> dict[str, Any]:
    """ "peers" or "targets": on one H100, by shape and job. Seconds, or for `online` milliseconds by name."""
    return json.loads((HERE / f"{name}.json").read_text())


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    """The options that every benchmark takes."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--runs", type=_count, help="timed runs of each job (default: up to 5, until 4 s have passed)")
    parser.add_argument("--workloads", type=Path, default=STANDARD_WORKLOADS, help="a file of other jobs")
    parser.add_argument("--engine", type=json.loads, default={}, metavar="JSON", help="changes to the engine's config")
    parser.add_argument("--commit", help="the commit to record (default: git's HEAD)")
    parser.add_argument("--out", type=Path, default=HERE / "results", help="the folder for results")
    return parser


@contextmanager
def prepared(name: str, arguments: argparse.Namespace) -> Iterator[Model]:
    """One of `SHAPES` with random weights; any other name is a directory or a hub id.

    SHAPE+METHOD has the drafter SHAPE-METHOD, or the shape's own MTP layer, make `FORCED_DRAFTS` a step, and acceptance
    is forced to two of them.
    """
    settings = SETTINGS | {"device": arguments.device} | arguments.engine
    shape, _, method = name.rpartition("+")
    forced = 2 if method in FORCED_DRAFTS and shape in SHAPES else None
    if forced:
        name = shape
        drafter: dict[str, Any] = {
            "method": method,
            "model": "" if method == "mtp" else f"{shape}-{method}",
            "num_speculative_tokens": FORCED_DRAFTS[method],
            "adaptive": False,
        }
        settings["speculative_config"] = drafter
    unforced = not forced and (settings.get("speculative_config") or {}).get("method") in FORCED_DRAFTS
    variant = _variant(settings) + ("-unforced" if unforced else "")
    if name not in SHAPES:
        yield Model(Path(name).name + variant, locate(name), settings)
        return
    with TemporaryDirectory(prefix="tmcy-bench-") as directory:
        shutil.copy(SHAPES[name], Path(directory, "config.json"))
        if (drafter := settings.get("speculative_config") or {}).get("model") in SHAPES:
            (folder := Path(directory, "drafter")).mkdir()
            shutil.copy(SHAPES[drafter["model"]], folder / "config.json")
            settings["speculative_config"] = drafter | {"model": str(folder)}
        yield Model(name + variant, Path(directory), settings | {"load_format": "random"}, forced)


def _variant(settings: dict[str, Any]) -> str:
    """What follows the model's name in results, targets and peers' times, such as "+kv8"."""
    parts = [
        settings.get("quantization"),
        settings.get("quant_policy") and f"kv{settings['quant_policy']}",
        (settings.get("speculative_config") or {}).get("method"),
        settings.get("deterministic") and "deterministic",
        os.environ.get("TMCY_PORTABLE") == "1" and "portable",
    ]
    return "".join(f"+{part}" for part in parts if part)


def _count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)
