"""What LoRA adapters cost, and how fast passages are embedded.

python -m bench.adapters [--only lora embed] [--model MODEL]

lora   `single` with one adapter and `batch32` over eight, against the base model; and the time to load one
embed  tokens a second through `Pipeline.embed`, on passages of 256 random ids

`lora` runs llama-3.1-8b and `embed` qwen3-0.6b, unless --model says otherwise.
"""

from __future__ import annotations

import argparse
import json
import time
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from bench.results import save
from bench.suite import SHAPES, Model, argument_parser, prepared
from bench.timing import Timing, fresh_prompts, time_job, token_runner
from bench.tokenizer import write_tokenizer
from tmcy import pipeline
from tmcy.benchmark.workloads import Workload, read_workloads

ADAPTERS, RANK, PASSAGE_TOKENS = 8, 16, 256

Result = tuple[str, dict[str, Any]]
"""The card's name, and the figures."""


def write_adapter(model: Path, directory: Path) -> None:
    """A random adapter on all seven projections of a model that is laid out like Llama, in float32 as PEFT saves it."""
    config = json.loads((model / "config.json").read_text())
    hidden, width, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    head_dim = config.get("head_dim") or hidden // heads
    queries, keys = heads * head_dim, config.get("num_key_value_heads", heads) * head_dim
    matrices = {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (width, hidden),
        "mlp.up_proj": (width, hidden),
        "mlp.down_proj": (hidden, width),
    }
    rng = np.random.default_rng(0)
    layer = {
        f"{module}.lora_{factor}.weight": 0.01 * rng.standard_normal(shape, np.float32)
        for module, (outputs, inputs) in matrices.items()
        for factor, shape in (("A", (RANK, inputs)), ("B", (outputs, RANK)))
    }
    layers = range(config["num_hidden_layers"])
    tensors = {f"base_model.model.model.layers.{i}.{name}": tensor for i in layers for name, tensor in layer.items()}
    save_file(tensors, directory / "adapter_model.safetensors")
    (directory / "adapter_config.json").write_text(json.dumps({"r": RANK, "lora_alpha": 2 * RANK}))


def lora(model: Model, arguments: argparse.Namespace) -> Result:
    """The base is timed with the adapters loaded. Each has its own copy on the device, from one file."""
    names, jobs, loads = [f"adapter{i}" for i in range(ADAPTERS)], read_workloads(arguments.workloads), []
    with model.open() as engine, TemporaryDirectory() as directory:
        write_adapter(model.directory, Path(directory))
        for name in names:
            start = time.perf_counter()
            engine.load_adapter(name, directory)
            loads.append(time.perf_counter() - start)
        first, later = Timing(loads[:1]), Timing(loads[1:])
        print(f"load: {later.seconds:.3f} s, and {first.seconds:.3f} s for the first, which loads the kernels")
        figures = {"first_load": first.record(), "load": later.record()}
        for name in ("single", "batch32"):
            base, adapted = (
                time_job(token_runner(engine, adapters), jobs[name], engine.model_config.shape.vocab, arguments.runs)
                for adapters in ([None], names)
            )
            slowdown = adapted.seconds / base.seconds - 1
            figures[name] = {"base": base.record(), "adapted": adapted.record(), "slowdown": round(slowdown, 4)}
            print(f"{name}: {base.seconds:.3f} s without adapters, {adapted.seconds:.3f} s with: {slowdown:+.1%}")
        return engine.device.name, figures


def embed(model: Model, arguments: argparse.Namespace) -> Result:
    if model.settings.get("load_format") == "random":
        write_tokenizer(model.directory)
    job, times = Workload([[PASSAGE_TOKENS, 0]] * arguments.passages), []
    with pipeline(model.directory, model.settings) as pipe:
        vocab = pipe.engine.model_config.shape.vocab
        pipe.embed(fresh_prompts(job.warm_up(), vocab))
        for _ in range(arguments.runs or 1):
            passages = fresh_prompts(job, vocab)
            start = time.perf_counter()
            pipe.embed(passages)
            times.append(time.perf_counter() - start)
        timing = Timing(times)
        rate = round(arguments.passages * PASSAGE_TOKENS / timing.seconds)
        print(f"embed: {arguments.passages} passages in {timing.seconds:.3f} s, {rate:,} tokens a second")
        return pipe.engine.device.name, timing.record() | {"passages": arguments.passages, "tokens_per_second": rate}


def main(argv: Sequence[str] | None = None) -> None:
    measures = {"lora": (lora, "llama-3.1-8b"), "embed": (embed, "qwen3-0.6b")}
    parser = argument_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=measures, default=list(measures))
    parser.add_argument("--model", help=f"a directory, a hub id, or one of the shapes: {', '.join(SHAPES)}")
    parser.add_argument("--passages", type=int, default=10_000)
    arguments = parser.parse_args(argv)
    for name in arguments.only:
        measure, default = measures[name]
        with prepared(arguments.model or default, arguments) as model:
            card, figures = measure(model, arguments)
            save(arguments, f"adapters-{model.name}", card, {name: figures})


if __name__ == "__main__":
    main()
