"""What a tiny checkpoint should answer, worked out with none of tmcy's code."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

LOGIT_TOLERANCE = {"cpu": 1e-3, "cuda": 0.06}
"""How far a tiny model's logit may be from the oracle's: float32 rounding, and that of float16.

The second is three times what transformers' own float16 loses on 500 tokens.
"""


def to_numpy(array: Any) -> np.ndarray:
    """A NumPy or CuPy array of floats, as float32 on the host."""
    return np.asarray(array.get() if hasattr(array, "get") else array).astype(np.float32)


def random_ids(count: int, seed: int = 0, vocab: int = 512) -> list[int]:
    """A prompt with no special tokens."""
    return np.random.default_rng(seed).integers(3, vocab, count).tolist()


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


@dataclass(frozen=True)
class Checkpoint:
    """A directory, and a cacheless forward pass for it if it is a Llama or Mistral with no biases and plain RoPE.

    Attributes:
        tensors: the weights in float32, under Llama's names. `dataclasses.replace` them to get the
            oracle of an updated model.
        kv_bits: if not 16, keys and values are rounded to that many bits between their extremes.
    """

    path: Path
    config: dict[str, Any]
    tensors: dict[str, np.ndarray]
    kv_bits: int = 16

    def hidden(self, ids: Sequence[int], embeddings: Mapping[int, np.ndarray] | None = None) -> np.ndarray:
        """The last hidden state of each position. `embeddings` replace rows, from each key onward."""
        assert self.config["model_type"] in ("llama", "mistral") and not any("rope" in key for key in self.config)
        x = self.tensors["model.embed_tokens.weight"][list(ids)]
        for start, rows in (embeddings or {}).items():
            x[start : start + len(rows)] = rows
        for i in range(self.config["num_hidden_layers"]):
            layer = f"model.layers.{i}"
            x = x + self._attention(self._norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn")
            y = self._norm(x, f"{layer}.post_attention_layernorm")
            gate, up = self._linear(y, f"{layer}.mlp.gate_proj"), self._linear(y, f"{layer}.mlp.up_proj")
            x = x + self._linear(gate * (1 + np.tanh(gate / 2)) / 2 * up, f"{layer}.mlp.down_proj")
        return self._norm(x, "model.norm")

    def logits(self, ids: Sequence[int], embeddings: Mapping[int, np.ndarray] | None = None) -> np.ndarray:
        head = "model.embed_tokens" if self.config["tie_word_embeddings"] else "lm_head"
        return self._linear(self.hidden(ids, embeddings), head)

    def assert_greedy(
        self,
        prompt: Sequence[int],
        tokens: Sequence[int],
        device: str,
        embeddings: Mapping[int, np.ndarray] | None = None,
    ) -> None:
        """Each token must be the likeliest after those before it, or tie with it within rounding."""
        assert len(tokens) > 0, "nothing was generated"
        logits = self.logits([*prompt, *tokens[:-1]], embeddings)[len(prompt) - 1 :]
        shortfall = logits.max(axis=1) - logits[np.arange(len(tokens)), list(tokens)]
        worst = int(shortfall.argmax())
        assert shortfall[worst] <= LOGIT_TOLERANCE[device], (
            f"token {worst} is {tokens[worst]}, but {logits[worst].argmax()} is likelier by {shortfall[worst]:.4f}"
        )

    def _linear(self, x: np.ndarray, name: str) -> np.ndarray:
        assert f"{name}.bias" not in self.tensors
        return x @ self.tensors[f"{name}.weight"].T

    def _norm(self, x: np.ndarray, name: str) -> np.ndarray:
        return (
            self.tensors[f"{name}.weight"] * x / np.sqrt((x**2).mean(-1, keepdims=True) + self.config["rms_norm_eps"])
        )

    def _cached(self, heads: np.ndarray) -> np.ndarray:
        if self.kv_bits == 16:
            return heads
        low, step = heads.min(-1, keepdims=True), np.ptp(heads, -1, keepdims=True) / (2**self.kv_bits - 1)
        return low + step * np.rint((heads - low) / step)

    def _attention(self, x: np.ndarray, name: str) -> np.ndarray:
        length, size = len(x), self.config["head_dim"]
        q, k, v = (self._linear(x, f"{name}.{part}_proj").reshape(length, -1, size).swapaxes(0, 1) for part in "qkv")
        turns = np.exp(1j * np.outer(np.arange(length), 10000.0 ** -(np.arange(0, size, 2) / size)))
        q, k = (((h[..., : size // 2] + 1j * h[..., size // 2 :]) * turns).astype("c8", "C") for h in (q, k))
        k, v = (self._cached(h.view(np.float32)).repeat(len(q) // len(h), axis=0) for h in (k, v))
        scores = q.view(np.float32) @ k.swapaxes(1, 2) / size**0.5
        visible = np.tri(length) > np.tri(length, k=-(self.config.get("sliding_window") or length))
        weights = np.exp(log_softmax(np.where(visible, scores, -np.inf)))
        return self._linear((weights @ v).swapaxes(0, 1).reshape(length, -1), f"{name}.o_proj")
