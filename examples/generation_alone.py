"""Uses Generation without an engine, on the logits of your own model: here a table of letter pairs.

python examples/generation_alone.py [--device cuda|cpu]

Each step's tokens feed the next on the device, and the host reads a step only after it has queued
the next. Without a GPU, NumPy stands in for CuPy.
"""

from __future__ import annotations

import argparse
import importlib
from contextlib import closing

import numpy as np

from tmcy import BatchOp, Generation, GenerationConfig, GenerationRequest, HostComm, TensorMap

TEXT = "the rain in the north is not the rain in the south. it is thinner there. then the sun shines on the stones."
ALPHABET = sorted(set(TEXT))
PHASES = 2


def encode(text: str) -> list[int]:
    return [ALPHABET.index(letter) for letter in text]


def letter_pair_logits() -> np.ndarray:
    """Row i holds the logits of the letter that follows letter i."""
    counts = np.full((len(ALPHABET), len(ALPHABET)), 1e-3, np.float32)
    np.add.at(counts, (encode(TEXT[:-1]), encode(TEXT[1:])), 1)
    return np.log(counts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["auto", "cuda", "cpu"], default="auto")
    configs = {
        "greedy": GenerationConfig(max_new_tokens=15),
        "penalised": GenerationConfig(max_new_tokens=30, frequency_penalty=1.0),
        "sampled": GenerationConfig(max_new_tokens=40, do_sample=True, top_p=0.9, random_seed=1),
        "never 'th'": GenerationConfig(max_new_tokens=30, bad_token_ids=[encode("th")]),
        "until 'e '": GenerationConfig(max_new_tokens=30, stop_token_ids=[encode("e ")]),
    }
    requests = [GenerationRequest(encode("t"), config) for config in configs.values()]
    rows, vocab, device = len(requests), len(ALPHABET), parser.parse_args().device

    with closing(Generation("float32", rows, 64, vocab, vocab, HostComm(), PHASES, device=device)) as generation:
        xp = importlib.import_module("cupy" if generation.device.kind == "cuda" else "numpy")
        table, tokens = xp.asarray(letter_pair_logits()), xp.asarray(encode("t") * rows)
        step = 0
        while not all(request.finish_reason for request in requests):
            env = TensorMap(requests=requests, logits=table[tokens])
            for op in BatchOp.SETUP, BatchOp.FORWARD, BatchOp.FETCH:
                generation.run(op, step % PHASES, env)
            tokens = env["output_ids"].clip(0, vocab - 1)  # a finished row's id is undefined
            if step > 0:
                generation.run(BatchOp.UPDATE, (step - 1) % PHASES, env)
            step += 1

    for name, request in zip(configs, requests, strict=True):
        print(
            f"{name:>10}: {'t' + ''.join(ALPHABET[token] for token in request.token_ids)!r} ({request.finish_reason})"
        )


if __name__ == "__main__":
    main()
