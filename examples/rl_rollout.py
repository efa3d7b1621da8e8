"""Rollouts for reinforcement learning, on the same device as the trainer.

    python examples/rl_rollout.py [MODEL] [--rounds 50] [--prompts 64] [--samples 8]

Each round the engine samples, goes to sleep while the trainer has the device, and wakes to new
weights. The trainer here is a stand-in that perturbs its weights; a real one would pass
`model.named_parameters()` to `update_weights`.
"""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tmcy import GenerationConfig, RequestOutput, Status, TurboMind

TEMPERATURE = 0.8
BUCKET = 32
"""Tensors in one call of `update_weights`."""


class Trainer:
    """Keeps its own copy of the weights, by Hugging Face name."""

    def __init__(self, engine: TurboMind) -> None:
        self.weights = {name: array.copy() for name, array in engine.get_weights(0).items()}
        self._rng = np.random.default_rng(0)

    def learn(self, rewards: np.ndarray) -> None:
        for name, array in self.weights.items():
            if "norm" in name:
                factor = float(1 + 0.02 * (0.5 + rewards.mean()) * self._rng.standard_normal())
                array[...] = (array.astype(np.float32) * factor).astype(array.dtype)

    def publish(self, engine: TurboMind) -> None:
        """No request starts between the buckets, so none sees a mixture."""
        pairs = iter(self.weights.items())
        while bucket := dict(itertools.islice(pairs, BUCKET)):
            engine.update_weights(bucket, finished=False)
        engine.update_weights({})
        assert not engine.missing_weights()


def roll_out(engine: TurboMind, prompts: list[list[int]], samples: int, tokens: int, seed: int) -> list[RequestOutput]:
    """`samples` answers to each prompt. The slowest tenth are cut short, and keep the tokens that they have."""
    request, seeds = engine.create_request(), itertools.count(seed << 32)
    outputs = []
    for prompt in prompts:
        for _ in range(samples):  # they compute their prompt once, through the prefix cache
            config = GenerationConfig(
                max_new_tokens=tokens,
                do_sample=True,
                temperature=TEMPERATURE,
                top_k=0,
                random_seed=next(seeds),
                logprobs=0,
                logprobs_mode="raw",  # "processed" gives those of the tempered distribution
            )
            outputs.append(request.forward(prompt, config))
    for output in outputs[: -(-9 * len(outputs) // 10)]:
        output.wait()
    engine.cancel_all()
    for output in outputs:
        if output.wait() not in (Status.FINISH, Status.CANCEL):
            raise RuntimeError(output.error)
    return outputs


def rescoring_gap(engine: TurboMind, prompt: list[int], output: RequestOutput) -> float:
    """How far the logprobs of a rollout are from those of its text, scored afresh."""
    config = GenerationConfig(max_new_tokens=0, prompt_logprobs=0)
    scored = engine.create_request().forward(prompt + output.token_ids, config)
    scored.wait()
    assert output.logprobs and scored.prompt_logprobs, scored.error
    rows = zip(output.token_ids, output.logprobs, scored.prompt_logprobs[len(prompt) - 1 :], strict=True)
    return max(abs(drawn[token] - again[token]) for token, drawn, again in rows)


def probe(engine: TurboMind) -> Any:
    output = engine.create_request().forward(list(range(3, 20)), GenerationConfig(max_new_tokens=8, logprobs=5))
    output.wait()
    assert output.logprobs, output.error
    return output.logprobs


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--cache-gib", type=float, default=4.0)
    arguments = parser.parse_args(argv)
    config = {"device": arguments.device, "session_len": 1024, "cache_max_bytes": int(arguments.cache_gib * 2**30)}

    with TurboMind.from_pretrained(arguments.model, config) as engine:
        trainer = Trainer(engine)
    rng = np.random.default_rng(0)
    with TurboMind.from_pretrained(arguments.model, config | {"empty_init": True}) as engine:
        trainer.publish(engine)
        for number in range(1, arguments.rounds + 1):
            prompts = rng.integers(3, engine.vocab_size, (arguments.prompts, 70)).tolist()
            outputs = roll_out(engine, prompts, arguments.samples, arguments.tokens, seed=number)
            assert {output.weight_version for output in outputs if output.token_ids} == {engine.weight_version}
            rewards = np.array([np.mean(np.array(output.token_ids or [1]) % 2 == 0) for output in outputs])
            print(
                f"round {number}: version {engine.weight_version}, reward {rewards.mean():.3f}, "
                f"{sum(output.status == Status.CANCEL for output in outputs)} cut short, "
                f"{sum(output.metrics.cached_tokens for output in outputs)} prompt tokens cached, "
                f"rescoring gap {rescoring_gap(engine, prompts[0], outputs[0]):.4f}, "
                f"{sum(engine.memory_usage().values()) / 2**20:.0f} MiB"
            )

            engine.sleep(0, level=1 + number % 2)  # 2 drops the weights too; 1 keeps them, for a partial update
            trainer.learn(rewards)
            engine.wake_up(0, ["weights"])
            trainer.publish(engine)  # a trainer would now free its memory, before the cache takes it
            engine.wake_up(0, ["kv_cache"])
        last = probe(engine)

    with TurboMind.from_pretrained(arguments.model, config) as fresh:
        first = probe(fresh)
        trainer.publish(fresh)
        assert first != last == probe(fresh)
    print("the engine gives exactly what a fresh one does with the last weights")


if __name__ == "__main__":
    main()
