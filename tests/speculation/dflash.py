"""Tiny DFlash and DSpark checkpoints in each published form, and their drafts by transformers' own modules."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.numpy import save_file
from transformers import AutoModelForCausalLM, Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer, Qwen3RotaryEmbedding

from tests.speculation.eagle3 import DRAFT_VOCAB, HIDDEN, TARGET_LAYERS, VOCAB, random_tensors, target_ids
from tests.support.checkpoints import TINY

MASK, WINDOW, RANK = 301, 20, 24
LAYERS = TINY | {"model_type": "qwen3", "rope_theta": 5000.0}
SLIDING = LAYERS | {"model_type": "llama", "sliding_window": WINDOW}
SLIDING |= {"layer_types": ["sliding_attention", "full_attention"]}
SPECULATORS = {"aux_hidden_state_layer_ids": [1, 2, 7], "block_size": 8, "mask_token_id": MASK}


class Form(NamedTuple):
    """A config, and what it means.

    Attributes:
        features: the target's layers whose inputs it reads.
        own: which of the embedding and the head it holds.
        masks: each layer's window, and whether it is causal.
    """

    method: str
    config: dict
    features: tuple[int, ...]
    own: tuple[str, ...] = ()
    from_anchor: bool = False
    masks: tuple[tuple[int, bool], ...] = ((0, False), (0, False))


FORMS = {
    "z-lab": Form(
        "dflash",
        LAYERS
        | {"architectures": ["DFlashDraftModel"], "block_size": 16, "num_target_layers": TARGET_LAYERS}
        | {"dflash_config": {"mask_token_id": MASK, "target_layer_ids": [0, 2, 3, 5]}},
        (1, 3, 4, 6),
    ),
    "speculators DFlash": Form(
        "dflash",
        SPECULATORS
        | {"speculators_model_type": "dflash", "transformer_layer_config": SLIDING, "draft_vocab_size": DRAFT_VOCAB},
        (1, 2, 7),
        own=("lm_head",),
        masks=((WINDOW, True), (0, False)),
    ),
    "DeepSpec": Form(
        "dspark",
        LAYERS
        | {"architectures": ["Qwen3DSparkModel"], "block_size": 7, "markov_rank": RANK, "attention_bias": True}
        | {"mask_token_id": MASK, "target_layer_ids": [1, 4]},
        (2, 5),
        own=("embed_tokens", "lm_head"),
        from_anchor=True,
    ),
    "speculators DSpark": Form(
        "dspark",
        SPECULATORS
        | {"speculators_model_type": "dspark", "transformer_layer_config": SLIDING, "draft_vocab_size": DRAFT_VOCAB}
        | {"markov_rank": RANK, "sample_from_anchor": False, "sliding_window_non_causal": True},
        (1, 2, 7),
        own=("lm_head",),
        masks=((WINDOW, False), (0, False)),
    ),
}


def _layer(form: Form) -> Qwen3DecoderLayer:
    bias = form.config.get("attention_bias", False)
    return Qwen3DecoderLayer(Qwen3Config(**LAYERS, attention_bias=bias, attn_implementation="sdpa"), 0)


@dataclass
class DFlash:
    path: Path
    form: Form
    tensors: dict[str, torch.Tensor]

    @property
    def target_ids(self) -> np.ndarray:
        return target_ids(self.tensors)

    @torch.no_grad()
    def logits(self, target_path: Path, tokens: list[int], drafts: list[int]) -> np.ndarray:
        """The logits of the draft after `tokens`, and of one more after each of `drafts`. It keeps no cache.

        Attention runs over the context and the block together, and only the block's rows are kept.
        """
        target, count = AutoModelForCausalLM.from_pretrained(target_path, dtype=torch.float32), len(drafts) + 1
        weights = {"embed_tokens.weight": target.model.embed_tokens.weight, "lm_head.weight": target.lm_head.weight}
        weights |= self.tensors
        streams = target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        features = torch.cat([streams[layer][0] for layer in self.form.features], dim=1)
        context = self._norm(features @ weights["fc.weight"].T, "hidden_norm")

        x = weights["embed_tokens.weight"][tokens[-1:] + [MASK] * (count - self.form.from_anchor)]
        positions = torch.arange(len(context) + len(x))
        angles, back = Qwen3RotaryEmbedding(Qwen3Config(**LAYERS))(x, positions[None]), positions[:, None] - positions
        for index, (window, causal) in enumerate(self.form.masks):
            layer = _layer(self.form)
            layer.load_state_dict({name: weights[f"layers.{index}.{name}"] for name in layer.state_dict()})
            seen = (back < (window or len(back))) & ((back >= 0) | (not causal))
            both = torch.cat([context, layer.input_layernorm(x)])[None]
            x = x + layer.self_attn(both, angles, seen[None, None])[0][0, len(context) :]
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        logits = self._norm(x[-count:], "norm") @ weights["lm_head.weight"].T
        if self.form.method == "dspark":
            previous = weights["markov_head.markov_w1.weight"][tokens[-1:] + drafts]
            logits += previous @ weights["markov_head.markov_w2.weight"].T
        return logits.numpy()

    def _norm(self, x: torch.Tensor, name: str) -> torch.Tensor:
        return torch.nn.functional.rms_norm(x, x.shape[-1:], self.tensors[f"{name}.weight"], LAYERS["rms_norm_eps"])


def write_dflash(directory: Path, name: str) -> DFlash:
    form = FORMS[name]
    own_vocab = form.config.get("draft_vocab_size", VOCAB)
    shapes = {"fc": (HIDDEN, len(form.features) * HIDDEN), "hidden_norm": (HIDDEN,), "norm": (HIDDEN,)}
    shapes |= {module: (own_vocab if module == "lm_head" else VOCAB, HIDDEN) for module in form.own}
    if form.method == "dspark":
        shapes |= {"markov_head.markov_w1": (VOCAB, RANK), "markov_head.markov_w2": (own_vocab, RANK)}
        shapes["confidence_head.proj"] = (1, HIDDEN + RANK)
    shapes = {f"{module}.weight": shape for module, shape in shapes.items()}
    for index in range(len(form.masks)):
        shapes |= {f"layers.{index}.{key}": tuple(tensor.shape) for key, tensor in _layer(form).state_dict().items()}
    tensors = random_tensors(shapes, own_vocab)
    (directory / "config.json").write_text(json.dumps(form.config))
    save_file(tensors, directory / "model.safetensors")
    return DFlash(directory, form, {key: torch.tensor(tensor).float() for key, tensor in tensors.items()})
