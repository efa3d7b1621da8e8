"""InternLM2 and 2.5, which are Llama under other names with one matrix for q, k and v; and InternLM3."""

from __future__ import annotations

from tmcy.models.families.decoder_config import DecoderConfig
from tmcy.models.families.family import family
from tmcy.models.names import ModuleNames
from tmcy.models.spec import LayerSpec, ModelSpec


@family("InternLM2ForCausalLM", "internlm2")
def internlm2(config: DecoderConfig) -> ModelSpec:
    config.defaults(max_position_embeddings=2048, bias=True)
    modules = {"module": "attention", "qkv": ("wqkv",), "interleaved": True, "output": "wo"}
    layer = LayerSpec(
        config.attention(config.rope(), **config.biases("bias", "bias"), **modules),
        config.dense(module="feed_forward", gate_up=("w1", "w3"), down="w2"),
        config.pre_norms("attention_norm", "ffn_norm"),
    )
    return config.model([layer] * config.layers, names=ModuleNames(head="output", embedding_module="tok_embeddings"))


@family("InternLM3ForCausalLM", "internlm3")
def internlm3(config: DecoderConfig) -> ModelSpec:
    config.defaults(max_position_embeddings=32768, num_key_value_heads=32)
    attention = config.attention(config.rope(), **config.biases("qkv_bias", "bias"))
    layer = LayerSpec(attention, config.dense(bias=config.flag("bias")), config.pre_norms())
    return config.model([layer] * config.layers)
