"""Reinforcement learning with the engine behind a server, and the trainer in another process.

    tmcy serve MODEL --enable-training
    python examples/rl_over_http.py MODEL [--url http://127.0.0.1:23333] [--rounds 3]

Each round samples answers as token ids, puts the server to sleep while the trainer has the device,
and sends the new weights. The trainer here is a stand-in that needs no PyTorch: it scales the output
embeddings of each answer's tokens by its advantage. The reward is the share of digits.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from typing import Any
from urllib.request import Request, urlopen

import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
import numpy as np
from safetensors.numpy import load_file, save

from tmcy.checkpoint import locate

QUESTIONS = ["How many legs has a spider?", "When did the war end?", "What is 12 times 3?", "Tell me about owls."]
BUCKET = 32
"""Tensors in one upload."""


class Server:
    def __init__(self, url: str) -> None:
        self._url = url
        with urlopen(f"{url}/v1/models") as response:
            self.model = json.load(response)["data"][0]["id"]

    def post(self, path: str, body: dict[str, Any] | bytes = b"") -> Any:
        kind = "application/octet-stream" if isinstance(body, bytes) else "application/json"
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        with urlopen(Request(self._url + path, content, {"Content-Type": kind})) as response:
            return json.load(response)

    def roll_out(self, prompts: list[list[int]], samples: int, tokens: int, seed: int) -> list[dict[str, Any]]:
        settings = {"n": samples, "max_tokens": tokens, "seed": seed, "logprobs": 0, "return_token_ids": True}
        return self.post("/v1/completions", {"model": self.model, "prompt": prompts, **settings})["choices"]

    def update(self, weights: dict[str, np.ndarray]) -> int:
        """Returns their version. No request starts between the buckets, so none sees a mixture."""
        names = list(weights)
        for start in range(0, len(names), BUCKET):
            bucket = save({name: weights[name] for name in names[start : start + BUCKET]})
            result = self.post(f"/update_weights?finished={start + BUCKET >= len(names)}", bucket)
        assert not result["missing"]
        return result["weight_version"]


def learn(weights: dict[str, np.ndarray], answers: list[dict[str, Any]], rewards: np.ndarray) -> None:
    head = weights.get("lm_head.weight", weights["model.embed_tokens.weight"])
    for answer, advantage in zip(answers, rewards - rewards.mean(), strict=True):
        rows = answer["token_ids"]
        head[rows] = (head[rows].astype(np.float32) * (1 + 0.1 * advantage)).astype(head.dtype)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the server's")
    parser.add_argument("--url", default="http://127.0.0.1:23333")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--samples", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=16)
    arguments = parser.parse_args(argv)

    files = sorted(locate(arguments.model).glob("*.safetensors"))
    weights = {name: tensor for path in files for name, tensor in load_file(path).items()}
    server = Server(arguments.url)
    chats = [{"messages": [{"role": "user", "content": question}]} for question in QUESTIONS]
    prompts = [server.post("/tokenize", chat)["tokens"] for chat in chats]
    version = server.update(weights)
    for number in range(1, arguments.rounds + 1):
        answers = server.roll_out(prompts, arguments.samples, arguments.tokens, seed=1000 * number)
        assert {answer["weight_version"] for answer in answers} == {version}
        rewards = np.array([np.mean([letter.isdigit() for letter in answer["text"] or " "]) for answer in answers])
        logprob = np.mean([value for answer in answers for value in answer["logprobs"]["token_logprobs"]])
        print(f"round {number}: version {version}, reward {rewards.mean():.3f}, mean logprob {logprob:.3f}")

        server.post("/sleep?level=2")
        learn(weights, answers, rewards)
        server.post("/wakeup?tags=weights")
        version = server.update(weights)  # a trainer would now free its memory, before the cache takes it
        server.post("/wakeup?tags=kv_cache")
    print(f"the server has version {version}")


if __name__ == "__main__":
    main()
