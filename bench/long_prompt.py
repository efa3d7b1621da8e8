"""One very long prompt: its time, and the memory that the device lost beside what the engine said it would take.

python -m bench.long_prompt [MODEL ...] [--tokens 100000]
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from bench.lifecycle import free_bytes
from bench.results import save
from bench.suite import Model, argument_parser, prepared
from bench.timing import fresh_prompts, token_runner
from tmcy.backend.select import open_device
from tmcy.benchmark.workloads import Workload


def measure(model: Model, tokens: int) -> dict[str, Any]:
    """There is no warm-up. What is taken beyond the engine's statement is the driver's: code and graphs."""
    job, device = Workload([[tokens, 16]]), open_device(model.settings["device"])
    before = free_bytes(device)
    with model.open(session_len=job.context) as engine:
        prompts = fresh_prompts(job, engine.vocab_size)
        start = time.perf_counter()
        token_runner(engine)(job, prompts)
        return {
            "card": device.name,
            "tokens": tokens,
            "seconds": round(time.perf_counter() - start, 2),
            "stated_gib": round(sum(engine.memory_usage().values()) / 2**30, 2),
            "taken_gib": round((before - free_bytes(engine.device)) / 2**30, 2),
        }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("models", nargs="*", default=["gemma-4-26b-a4b", "qwen3.5-27b"])
    parser.add_argument("--tokens", type=int, default=100_000)
    arguments = parser.parse_args(argv)
    for name in arguments.models:
        with prepared(name, arguments) as model:
            figures = measure(model, arguments.tokens)
        print(model.name, figures, flush=True)
        save(arguments, f"long-prompt-{model.name}", figures.pop("card"), figures)


if __name__ == "__main__":
    main()
