"""The same jobs through transformers' `generate`. It needs PyTorch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from bench.suite import Model
from bench.timing import Runner
from tmcy.benchmark.workloads import Workload


@contextmanager
def transformers_runner(model: Model, dtype: str) -> Iterator[Runner]:
    """A job is one left-padded batch that runs until its longest answer ends, as `generate` works."""
    device, loader = model.settings["device"], transformers.AutoModelForCausalLM
    precision = getattr(torch, dtype) if device == "cuda" else torch.float32
    network: Any
    if model.settings.get("load_format") == "random":
        with torch.device(device):
            network = loader.from_config(transformers.AutoConfig.from_pretrained(model.directory), dtype=precision)
    else:
        network = loader.from_pretrained(model.directory, dtype=precision)
    network.to(device).eval()
    network.generation_config = transformers.GenerationConfig(pad_token_id=0)  # no EOS, none of the model's settings

    def run(job: Workload, prompts: list[list[int]]) -> int:
        width, longest = max(map(len, prompts)), max(outputs for _, outputs in job.requests)
        ids = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
        options = {"max_new_tokens": longest, "do_sample": bool(job.sampling), "top_k": 0, **job.sampling}
        try:
            sequences = network.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long(), **options).cpu()
        except torch.OutOfMemoryError:
            raise MemoryError("out of GPU memory") from None
        return sum(min(outputs, sequences.shape[1] - width) for _, outputs in job.requests)

    try:
        yield run
    finally:
        network.to("meta")
        torch.cuda.empty_cache()
