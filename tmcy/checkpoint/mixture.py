"""What a config says about its mixture of experts."""

from __future__ import annotations

from dataclasses import dataclass

from tmcy.checkpoint.architectures import Architecture
from tmcy.checkpoint.fields import Fields


@dataclass(frozen=True)
class Mixture:
    """See `Experts`. `layers` are those that have one; the others have a dense FFN."""

    layers: frozenset[int]
    experts: int
    per_token: int
    width: int
    shared_width: int
    renormalize: bool


def read_mixture(fields: Fields, architecture: Architecture) -> Mixture | None:
    key = "num_local_experts" if fields.get("num_local_experts") else "num_experts"
    if architecture.expert_width is None:
        if fields.get(key):
            raise fields.error(f"{key} asks for a mixture of experts, which {architecture.name} does not have")
        return None
    step, dense = fields.count("decoder_sparse_step", 1), fields.get("mlp_only_layers", [])
    if not isinstance(dense, list):
        raise fields.error(f"mlp_only_layers must be a list of layer numbers, not {dense!r}")
    shared_key = "shared_expert_intermediate_size"
    mixture = Mixture(
        layers=frozenset(i for i in range(step - 1, fields.count("num_hidden_layers"), step) if i not in dense),
        experts=fields.count(key),
        per_token=fields.count("num_experts_per_tok"),
        width=fields.count(architecture.expert_width),
        shared_width=fields.count(shared_key) if shared_key in architecture.defaults else 0,
        renormalize=fields.flag("norm_topk_prob"),
    )
    if mixture.per_token > mixture.experts:
        raise fields.error(f"num_experts_per_tok {mixture.per_token} exceeds {key} {mixture.experts}")
    return mixture if mixture.layers else None
