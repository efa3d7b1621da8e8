"""Tiny EAGLE-3 checkpoints in each published form, and their drafts by transformers' own modules."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import save_file
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaMLP, LlamaRotaryEmbedding

from tests.support.checkpoints import TINY

HIDDEN, VOCAB, DRAFT_VOCAB = TINY["hidden_size"], TINY["vocab_size"], 192
LAYER = TINY | {"model_type": "llama", "num_hidden_layers": 1, "rope_theta": 5000.0}
SLIDING = LAYER | {"sliding_window": 20, "layer_types": ["sliding_attention"]}
TARGET_LAYERS = 8

# The config, the layer's name, and the target's layers whose inputs that config means.
FORMS = {
    "original": (
        LAYER | {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": DRAFT_VOCAB},
        "midlayer",
        (2, 4, 5),
    ),
    "SpecForge": (
        LAYER
        | {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": DRAFT_VOCAB}
        | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 5]}},
        "midlayer",
        (1, 3, 6),
    ),
    "speculators": (
        {"speculators_model_type": "eagle3", "transformer_layer_config": SLIDING, "draft_vocab_size": DRAFT_VOCAB}
        | {"eagle_aux_hidden_state_layer_ids": [1, 2, 7], "norm_before_residual": True, "norm_before_fc": True},
        "layers.0",
        (1, 2, 7),
    ),
    "3.1": (
        {"speculators_model_type": "eagle3", "transformer_layer_config": LAYER, "draft_vocab_size": VOCAB}
        | {"fc_norm": True, "norm_output": True},
        "layers.0",
        (2, 4, 5),
    ),
    "DeepSpec": (
        LAYER | {"architectures": ["Qwen3Eagle3Model"], "target_layer_ids": [0, 1, 3, 4, 6]},
        "layers.0",
        (1, 2, 4, 5, 7),
    ),
}


def random_tensors(shapes: dict[str, tuple[int, ...]], own_vocab: int) -> dict[str, np.ndarray]:
    """With the maps between the vocabularies, if the drafter's is smaller."""
    rng = np.random.default_rng(5)
    tensors = {
        name: rng.normal(*((0, shape[1] ** -0.5) if len(shape) == 2 else (1, 0.2)), shape).astype(np.float16)
        for name, shape in shapes.items()
    }
    if own_vocab < VOCAB:
        ids = np.sort(rng.permutation(VOCAB)[:own_vocab])
        tensors |= {"d2t": ids - np.arange(own_vocab), "t2d": np.isin(np.arange(VOCAB), ids)}
    return tensors


def target_ids(tensors: dict[str, torch.Tensor]) -> np.ndarray:
    offsets = tensors["d2t"].numpy().astype(int) if "d2t" in tensors else np.zeros(VOCAB, int)
    return np.arange(len(offsets)) + offsets


@dataclass
class Eagle3:
    path: Path
    config: dict
    tensors: dict[str, torch.Tensor]
    layers: tuple[int, ...]

    @property
    def target_ids(self) -> np.ndarray:
        return target_ids(self.tensors)

    @torch.no_grad()
    def logits(self, target_path: Path, tokens: list[int], drafts: list[int]) -> np.ndarray:
        """The logits of the draft after `tokens`, and of one more after each of `drafts`. It keeps no cache."""
        target = AutoModelForCausalLM.from_pretrained(target_path, dtype=torch.float32)
        streams = target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        features = [streams[layer][0] for layer in self.layers]
        if self.config.get("fc_norm"):
            features = [self._norm(feature, f"fc_norm.{index}") for index, feature in enumerate(features)]
        joined = torch.cat(features, dim=1)
        states = (self._norm(joined, "input_norm") if self.config.get("norm_before_fc") else joined) @ self.tensors[
            "fc.weight"
        ].T
        table = self.tensors.get("embed_tokens.weight", target.get_input_embeddings().weight)
        rows = []
        for count in range(len(drafts) + 1):
            output = self._layer(table[tokens[1:] + drafts[:count]], states)[-1:]
            rows.append(self._norm(output, "norm") @ self.tensors["lm_head.weight"].T)
            states = torch.cat([states, self._norm(output, "norm") if self.config.get("norm_output") else output])
        return torch.cat(rows).numpy()

    def _norm(self, x: torch.Tensor, name: str) -> torch.Tensor:
        return torch.nn.functional.rms_norm(x, x.shape[-1:], self.tensors[f"{name}.weight"], LAYER["rms_norm_eps"])

    def _layer(self, embedded: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
        config = LlamaConfig(**LAYER, attn_implementation="sdpa")
        attention, mlp = LlamaAttention(config, 0), LlamaMLP(config)
        for prefix, module in (("self_attn", attention), ("mlp", mlp)):
            for name, weight in module.named_parameters():
                weight.data = self.tensors[f"layer.{prefix}.{name}"]
        normed = self._norm(states, "layer.hidden_norm")
        pair = torch.cat([self._norm(embedded, "layer.input_layernorm"), normed], dim=1)[None]
        angles = LlamaRotaryEmbedding(config)(pair, torch.arange(len(states))[None])
        window = self.config.get("transformer_layer_config", {}).get("sliding_window", len(states))
        seen = torch.ones(len(states), len(states), dtype=torch.bool).tril().triu(1 - window)
        mixed = attention(pair, position_embeddings=angles, attention_mask=seen[None, None])[0][0]
        x = (normed if self.config.get("norm_before_residual") else states) + mixed
        return x + mlp(self._norm(x, "layer.post_attention_layernorm"))


def write_eagle3(directory: Path, form: str) -> Eagle3:
    config, layer, layers = FORMS[form]
    own_vocab, width = config.get("draft_vocab_size", VOCAB), LAYER["intermediate_size"]
    queries, keys = (LAYER[name] * LAYER["head_dim"] for name in ("num_attention_heads", "num_key_value_heads"))
    shapes = {
        "fc": (HIDDEN, len(layers) * HIDDEN),
        **{
            f"layer.self_attn.{part}_proj": (rows, 2 * HIDDEN)
            for part, rows in zip("qkv", (queries, keys, keys), strict=True)
        },
        "layer.self_attn.o_proj": (HIDDEN, queries),
        **{f"layer.mlp.{part}_proj": (width, HIDDEN) for part in ("gate", "up")},
        "layer.mlp.down_proj": (HIDDEN, width),
        **dict.fromkeys(
            ("layer.input_layernorm", "layer.hidden_norm", "layer.post_attention_layernorm", "norm"), (HIDDEN,)
        ),
        "lm_head": (own_vocab, HIDDEN),
    }
    if config.get("norm_before_fc"):
        shapes |= {"input_norm": (len(layers) * HIDDEN,), "embed_tokens": (VOCAB, HIDDEN)}
    if config.get("fc_norm"):
        shapes |= {f"fc_norm.{index}": (HIDDEN,) for index in range(len(layers))}
    tensors = random_tensors({f"{name}.weight": shape for name, shape in shapes.items()}, own_vocab)
    (directory / "config.json").write_text(json.dumps(config))
    stored = {f"{layer}{name[5:]}" if name.startswith("layer.") else name: tensor for name, tensor in tensors.items()}
    save_file(stored, directory / "model.safetensors")
    return Eagle3(directory, config, {name: torch.tensor(tensor).float() for name, tensor in tensors.items()}, layers)
