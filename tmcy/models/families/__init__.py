"""The model families, a file each. A new one is a function from its config to a `ModelSpec`, listed in `FAMILIES`."""

from __future__ import annotations

import re

from tmcy.checkpoint.fields import Fields
from tmcy.models.families import (
    deepseek_v3,
    gemma3,
    gemma4,
    glm4_moe,
    gpt_oss,
    granite,
    internlm,
    llama,
    mistral,
    mistral3,
    muse_glimmer,
    olmo3,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    smollm3,
)
from tmcy.models.families.family import Family
from tmcy.models.families.poolers import architecture_of, is_pooler_of

FAMILIES = (
    llama.llama,
    mistral.mistral,
    mistral.mixtral,
    mistral3.ministral3,
    mistral3.mistral3,
    qwen2.qwen2,
    qwen2.qwen2_moe,
    qwen3.qwen3,
    qwen3.qwen3_moe,
    qwen3.qwen3_vl,
    qwen3.qwen3_vl_moe,
    qwen3_5.qwen3_5,
    qwen3_5.qwen3_5_text,
    qwen3_5.qwen3_5_moe,
    qwen3_5.qwen3_5_moe_text,
    qwen3_5.qwen3_next,
    internlm.internlm2,
    internlm.internlm3,
    phi3.phi3,
    granite.granite,
    olmo3.olmo3,
    smollm3.smollm3,
    muse_glimmer.muse_glimmer,
    glm4_moe.glm4_moe,
    deepseek_v3.deepseek_v3,
    deepseek_v3.glm4_moe_lite,
    gemma3.gemma3_text,
    gemma3.gemma3,
    gemma4.gemma4_text,
    gemma4.gemma4,
    gemma4.gemma4_unified,
    gpt_oss.gpt_oss,
)


def find_family(config: Fields) -> Family:
    """The family that `architectures` names. `model_type` decides if that is absent, or names a trainer's wrapper."""
    name, model_type = architecture_of(config), config.get("model_type")
    if not name and not model_type:
        raise config.error("architectures and model_type are both missing")
    for family in FAMILIES:
        if name.lower() == family.architecture.lower():
            return family
    for family in FAMILIES:
        if model_type == family.model_type and (not name or _wraps(name, family, config)):
            return family
        if model_type in (family.model_type, None) and is_pooler_of(family, name, config):
            return family
    supported = ", ".join(family.architecture for family in FAMILIES)
    raise config.error(f"the architecture {str(name or model_type)[:100]} is not supported; these are: {supported}")


def _wraps(name: str, family: Family, config: Fields) -> bool:
    """Whether a class can be taken for a wrapper of the family's, as FSDPLlamaForCausalLM and OptimizedModule can.

    Another family's class cannot, nor the family's with another head, nor one that comes with its own code.
    """
    if name in str(config.get("auto_map")):
        return False
    if name.endswith(family.architecture) or re.fullmatch(r"(Peft|Auto)\w*ForCausalLM\w*", name):
        return True
    return not re.search(rf"For[A-Z]|{family.architecture.partition('For')[0]}\w*Model$", name)
