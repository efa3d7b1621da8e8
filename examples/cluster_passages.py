"""Embeds passages, clusters them with CuPy, and has the model write about each cluster from a soft prompt.

python examples/cluster_passages.py [--model MODEL] [--passages FILE] [--pooling mean|last] [--clusters 3]

Hidden states and soft prompts never leave the device. Without a GPU, NumPy stands in for CuPy.
"""

from __future__ import annotations

import argparse
import importlib
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from tmcy import GenerationConfig, RequestOutput, Status, TurboMind
from tmcy.core.files import read_text

SAMPLE = [
    "Fry the onions in butter, then add the garlic and the rice.",
    "The telescope found a planet in orbit around a distant star.",
    "The striker scored twice, and the team won the final.",
    "Bake the bread until its crust is golden, and serve it with soup.",
    "A black hole lies at the centre of our galaxy.",
    "The goalkeeper saved a penalty in the last minute of the match.",
    "Simmer the tomato sauce with basil, salt and olive oil.",
    "The moons of Jupiter circle the largest planet of the solar system.",
    "The coach praised his players after they won the league.",
]

AT_ONCE = 512
"""Passages whose hidden states exist at one time."""

MAX_TOKENS = 512
SOFT_TOKENS = 6


def finish(output: RequestOutput) -> RequestOutput:
    if output.wait() != Status.FINISH:
        raise RuntimeError(output.error)
    return output


def embed(engine: TurboMind, xp: Any, passages: list[list[int]], pooling: str) -> Any:
    """A float32 vector for each passage: the last layer's output after the final norm, pooled."""
    # "generation" starts at the prompt's last position, so with no new tokens it is that one row.
    config = GenerationConfig(max_new_tokens=0, output_last_hidden_state="all" if pooling == "mean" else "generation")
    vectors = xp.empty((len(passages), engine.model_config.shape.hidden), xp.float32)
    for start in range(0, len(passages), AT_ONCE):
        outputs = [engine.create_request().forward(ids, config) for ids in passages[start : start + AT_ONCE]]
        for row, output in enumerate(outputs, start):
            vectors[row] = finish(output).tensors["last_hidden_state"].astype(xp.float32).mean(axis=0)
    return vectors


def cluster(xp: Any, vectors: Any, count: int) -> tuple[Any, Any]:
    """k-means on the directions from the mean. Returns unit centres, and each vector's label."""

    def unit(rows: Any) -> Any:
        return rows / xp.maximum(xp.sqrt((rows * rows).sum(axis=1, keepdims=True)), 1e-12)

    points = unit(vectors - vectors.mean(axis=0))
    centres = points[:1]
    while len(centres) < count:  # each new centre is the point least like those so far
        centres = xp.concatenate([centres, points[(points @ centres.T).max(axis=1).argmin()][None]])
    for _ in range(20):
        labels = (points @ centres.T).argmax(axis=1)
        centres = unit((labels == xp.arange(count)[:, None]).astype(xp.float32) @ points)
    return centres, labels


def soft_prompts(engine: TurboMind, xp: Any, centres: Any) -> Any:
    """For each centre, rows that blend the embeddings of the tokens which it makes likelier."""
    weights, names = engine.get_weights(0), engine.model_config.architecture.modules
    head, table = (weights[f"{name}.weight"].astype(xp.float32) for name in (names.head, names.embedding))
    favoured = xp.argsort(-(centres @ head.T), axis=1)[:, : 2 * SOFT_TOKENS]
    return table[favoured].reshape(len(centres), SOFT_TOKENS, 2, -1).mean(axis=2)


def write_about(engine: TurboMind, tokenizer: Tokenizer, soft: Any) -> RequestOutput:
    before = tokenizer.encode("Keywords:").ids
    after = tokenizer.encode("\nThese keywords are all about the topic of", add_special_tokens=False).ids
    return engine.create_request().forward(
        before + [0] * len(soft) + after,  # the soft rows replace these zeros
        GenerationConfig(max_new_tokens=12),
        input_embeddings=soft,
        input_embedding_ranges=[(len(before), len(before) + len(soft))],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--passages", type=Path, help=f"a passage on each line; its first {MAX_TOKENS} tokens count")
    parser.add_argument("--pooling", choices=["mean", "last"], default="mean")
    parser.add_argument("--clusters", type=int, default=3)
    parser.add_argument("--device", choices=["auto", "cuda", "cpu"], default="auto")
    parser.add_argument("--dtype", choices=["auto", "float16", "bfloat16"], default="auto")
    parser.add_argument("--cache-bytes", type=int, default=1 << 30, help="the KV cache's budget")
    parser.add_argument("--save", type=Path, help="a .npy file for the vectors")
    arguments = parser.parse_args()
    lines = read_text(arguments.passages).split("\n") if arguments.passages else SAMPLE
    texts = [line for line in lines if line.strip()]
    if not 1 <= arguments.clusters <= len(texts):
        parser.error(f"cannot make {arguments.clusters} clusters of {len(texts)} passages")

    config = {"device": arguments.device, "dtype": arguments.dtype, "cache_max_bytes": arguments.cache_bytes}
    with TurboMind.from_pretrained(arguments.model, config | {"session_len": 2 * MAX_TOKENS}) as engine:
        xp = importlib.import_module("cupy" if engine.device.kind == "cuda" else "numpy")
        tokenizer = Tokenizer.from_file(str(engine.model_dir / "tokenizer.json"))
        passages = [encoding.ids[:MAX_TOKENS] for encoding in tokenizer.encode_batch(texts)]
        vectors = embed(engine, xp, passages, arguments.pooling)
        centres, labels = cluster(xp, vectors, arguments.clusters)
        answers = [write_about(engine, tokenizer, soft) for soft in soft_prompts(engine, xp, centres)]
        for label, answer in enumerate(answers):
            members = xp.flatnonzero(labels == label).tolist()
            print(f"Cluster {label}, {len(members)} passages, about {tokenizer.decode(finish(answer).token_ids)!r}")
            for member in members[:3]:
                print(f"    {texts[member][:100]}")
    if arguments.save:
        xp.save(arguments.save, vectors)


if __name__ == "__main__":
    main()
