"""Tiny Qwen3.5 and Qwen3-Next checkpoints with an MTP layer, and its drafts by transformers' own modules."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file

from tests.support.against_transformers import load_model
from tests.support.checkpoints import TINY, save_tensors
from tests.support.families import write_family

HIDDEN = TINY["hidden_size"]
ATTENTION_LAYER = 1


def _decoder(model: torch.nn.Module) -> torch.nn.Module:
    return getattr(model.model, "language_model", model.model)


@dataclass
class Mtp:
    """The target, with its drafter. The MTP layer is the attention layer of the model in `donor`."""

    path: Path
    config: dict
    donor: Path
    tensors: dict[str, torch.Tensor]
    target_ids = np.arange(TINY["vocab_size"])

    @torch.no_grad()
    def logits(self, target_path: Path, tokens: list[int], drafts: list[int]) -> np.ndarray:
        """The logits of the draft after `tokens`, and of one more after each of `drafts`. It keeps no cache."""
        target = load_model(target_path, "float32")
        decoder, layer = _decoder(target), _decoder(load_model(self.donor, "float32")).layers[ATTENTION_LAYER]
        states, first = decoder(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state[0], len(tokens) - 1
        for count in range(len(drafts) + 1):
            embedded = decoder.embed_tokens.weight[tokens[1:] + drafts[:count]]
            pair = [self._norm(embedded, "pre_fc_norm_embedding"), self._norm(states, "pre_fc_norm_hidden")]
            x = (torch.cat(pair, dim=1) @ self.tensors["fc"].T)[None]
            angles = decoder.rotary_emb(x, torch.arange(len(states))[None])
            states = torch.cat([states, self._norm(layer(x, position_embeddings=angles)[0, -1:], "norm")])
        return target.lm_head(states[first:]).numpy()

    def _norm(self, x: torch.Tensor, name: str) -> torch.Tensor:
        return torch.nn.functional.rms_norm(x, (HIDDEN,), 1 + self.tensors[name], TINY["rms_norm_eps"])


def write_mtp(directory: Path, donor: Path, family: str) -> Mtp:
    model, rng = write_family(directory, family), np.random.default_rng(2)
    write_family(donor, family, seed=1)
    own = {name: rng.normal(0, 0.2, HIDDEN) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    own["fc"] = rng.normal(0, (2 * HIDDEN) ** -0.5, (HIDDEN, 2 * HIDDEN))
    own = {name: tensor.astype(np.float16) for name, tensor in own.items()}
    tensors = load_file(directory / "model.safetensors") | {f"mtp.{name}.weight": own[name] for name in own}
    for name, tensor in load_file(donor / "model.safetensors").items():
        if rest := name.partition(f".layers.{ATTENTION_LAYER}.")[2]:
            tensors[f"mtp.layers.0.{rest}"] = tensor
    save_tensors(directory, tensors)
    return Mtp(directory, model.config, donor, {name: torch.tensor(tensor).float() for name, tensor in own.items()})
