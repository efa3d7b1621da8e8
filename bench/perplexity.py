"""A model's perplexity on a text, in each weight format and each KV format.

python -m bench.perplexity TEXT [--model MODEL] [--tokens 65536] [--only FORMAT ...]

The text's first tokens are cut into windows of 2,048, and each window is scored on its own.
"""

from __future__ import annotations

import argparse
import hashlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from bench.results import save
from bench.suite import Model, argument_parser, prepared
from tmcy import GenerationConfig, Status
from tmcy.core.files import read_text

WINDOW = 2048

FORMATS: dict[str, dict[str, Any]] = {
    "plain": {},
    "fp8": {"quantization": "fp8"},
    "fp8-short-steps": {"quantization": "fp8", "max_prefill_token_num": 64},  # activations stay 16-bit, as in decode
    "int4": {"quantization": "int4"},
    "kv8": {"quant_policy": 8},
    "kv4": {"quant_policy": 4},
    "fp8+kv8": {"quantization": "fp8", "quant_policy": 8},
}


def perplexity(model: Model, settings: dict[str, Any], ids: list[int]) -> tuple[float, str]:
    """Also returns the card's name."""
    scoring = GenerationConfig(max_new_tokens=0, prompt_logprobs=0)
    with model.open(session_len=2 * WINDOW, **settings) as engine:
        outputs = [engine.create_request().forward(ids[i : i + WINDOW], scoring) for i in range(0, len(ids), WINDOW)]
        logprobs: list[float] = []
        for output in outputs:
            if output.wait() != Status.FINISH:
                raise RuntimeError(output.error)
            logprobs += [value for entry in output.prompt_logprobs or () for value in entry.values()]
        return math.exp(-sum(logprobs) / len(logprobs)), engine.device.name


def _token_count(text: str) -> int:
    if int(text) < 2:
        raise argparse.ArgumentTypeError("must be at least 2")
    return int(text)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a directory or a hub id")
    parser.add_argument("--tokens", type=_token_count, default=65536)
    parser.add_argument("--only", nargs="+", choices=FORMATS, default=list(FORMATS))
    arguments = parser.parse_args(argv)
    text = read_text(arguments.text)
    with prepared(arguments.model, arguments) as model:
        ids = Tokenizer.from_file(str(model.directory / "tokenizer.json")).encode(text).ids[: arguments.tokens]
        if len(ids) < 2:
            parser.error(f"{arguments.text} has fewer than two tokens")
        digest = hashlib.sha256(arguments.text.read_bytes()).hexdigest()
        figures: dict[str, Any] = {"text": {"name": arguments.text.name, "sha256": digest, "tokens": len(ids)}}
        for name in dict.fromkeys(["plain", *arguments.only]):
            value, card = perplexity(model, FORMATS[name], ids)
            change = value / figures["plain"]["perplexity"] - 1 if name != "plain" else 0.0
            figures[name] = {"perplexity": round(value, 4), "change": round(change, 4)}
            print(f"{name:<16} {value:9.3f} {change:+8.2%}", flush=True)
        save(arguments, f"perplexity-{model.name}", card, figures)


if __name__ == "__main__":
    main()
