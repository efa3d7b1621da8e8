"""Tiny random checkpoints that both backends can run, written without PyTorch."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np
from ml_dtypes import bfloat16
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.support.oracle import Checkpoint
from tests.support.quantized import encode

FAMILIES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "internlm2": "InternLM2ForCausalLM",
    "internlm3": "InternLM3ForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen2_moe": "Qwen2MoeForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}

_QWEN_MIXTURE = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 128}
MIXTURES = {
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2_moe": _QWEN_MIXTURE | {"shared_expert_intermediate_size": 256},
    "qwen3_moe": _QWEN_MIXTURE | {"norm_topk_prob": True},
}

TINY = {
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 512,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
    "torch_dtype": "float16",  # eight times finer than bfloat16, so tests on the GPU can be that much stricter
}

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
"""Ids 0, 1 and 2 of the tiny tokenizer. The last is its EOS."""

CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_CORPUS = """The user asks and the assistant answers, as the system says. Hello there, world!
The quick brown fox jumps over the lazy dog, and then the other animals follow it into the river.
{"name": "Ada", "age": 36, "active": true, "tags": ["red", "green"], "note": null, "done": false}
Question: what is 12 + 345? Answer: 357. Yes or no? Größe, naïve, 你好, 世界."""


def tiny_config(family: str = "llama", **changes: Any) -> dict[str, Any]:
    """The content of a config.json."""
    return {"architectures": [FAMILIES[family]], "model_type": family, **TINY, **MIXTURES.get(family, {}), **changes}


def write_checkpoint(
    directory: Path, family: str = "llama", *, seed: int = 0, shards: int = 1, tokenizer: bool = False, **changes: Any
) -> Checkpoint:
    """Write a checkpoint whose config.json is `TINY` with `changes`. It has an EOS only with a tokenizer.

    With a `quantization_config` (see tests.support.quantized) the layers' matrices are stored that way,
    and the result's `tensors` are their dequantised values.
    """
    config = tiny_config(family, **changes)
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config, indent=2))
    dtype = bfloat16 if config["torch_dtype"] == "bfloat16" else config["torch_dtype"]
    tensors = {name: tensor.astype(dtype) for name, tensor in _llama_tensors(config, seed).items()}
    stored = _as_internlm2(tensors, config) if family == "internlm2" else dict(tensors)
    if scheme := config.get("quantization_config"):
        spared = ("gate.weight", *scheme.get("modules_to_not_convert", ()))  # routers too
        for name in [name for name in stored if ".layers." in name and stored[name].ndim == 2]:
            if not any(part in name for part in spared):
                encoded, tensors[name] = encode(stored.pop(name), scheme)
                stored = {name.removesuffix("weight") + suffix: tensor for suffix, tensor in encoded.items()} | stored
    save_tensors(directory, stored, shards)
    if tokenizer:
        write_tokenizer(directory)
    return Checkpoint(directory, config, {name: tensor.astype(np.float32) for name, tensor in tensors.items()})


def save_tensors(directory: Path, tensors: dict[str, np.ndarray], shards: int = 1) -> None:
    files = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
    weight_map = {name: files[i % shards] if shards > 1 else "model.safetensors" for i, name in enumerate(tensors)}
    for file in set(weight_map.values()):
        shard = {name: np.asarray(tensors[name], order="C") for name in tensors if weight_map[name] == file}
        save_file(shard, directory / file, {"format": "pt"})
    if shards > 1:
        (directory / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def write_tokenizer(directory: Path) -> None:
    """A byte-level BPE of 400 tokens, fewer than the model has, with a ChatML template."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=SPECIAL_TOKENS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([_CORPUS], trainer)
    tokenizer.save(str(directory / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": SPECIAL_TOKENS[2],
        "chat_template": CHAT_TEMPLATE,
    }
    (directory / "tokenizer_config.json").write_text(json.dumps(settings))


def _llama_tensors(config: dict[str, Any], seed: int) -> dict[str, np.ndarray]:
    """Scaled so that attention, norms and biases all matter, and logits have a deviation near 2."""
    rng, family = np.random.default_rng(seed), config["model_type"]
    hidden, width, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    head_dim = config["head_dim"] or hidden // heads
    queries, keys = heads * head_dim, config["num_key_value_heads"] * head_dim
    output_bias = config.get("attention_bias") or config.get("bias", family == "internlm2")
    qkv_bias = config.get("qkv_bias") if family == "internlm3" else output_bias or family.startswith("qwen2")
    ffn_bias = config.get("bias" if family == "internlm3" else "mlp_bias")
    tensors = {}

    def norm(name: str, size: int) -> None:
        tensors[f"{name}.weight"] = rng.uniform(0.6, 1.4, size)

    def linear(name: str, outputs: int, inputs: int, bias: object = False, gain: float = 1.0) -> None:
        tensors[f"{name}.weight"] = rng.normal(0, gain * inputs**-0.5, (outputs, inputs))
        if bias:
            tensors[f"{name}.bias"] = rng.normal(0, 0.3, outputs)

    def ffn(name: str, size: int) -> None:
        gate, up, down = ("w1", "w3", "w2") if family == "mixtral" else ("gate_proj", "up_proj", "down_proj")
        linear(f"{name}.{gate}", size, hidden, ffn_bias)
        linear(f"{name}.{up}", size, hidden, ffn_bias)
        linear(f"{name}.{down}", hidden, size, ffn_bias)

    def mixture(name: str) -> None:
        count = config.get("num_experts") or config["num_local_experts"]
        linear(f"{name}.gate", count, hidden)
        for expert in range(count):
            ffn(f"{name}.experts.{expert}", config.get("moe_intermediate_size", width))
        if family == "qwen2_moe":
            ffn(f"{name}.shared_expert", config["shared_expert_intermediate_size"])
            linear(f"{name}.shared_expert_gate", 1, hidden)

    tied = config["tie_word_embeddings"]
    linear("model.embed_tokens", config["vocab_size"], hidden, gain=2 if tied else 0.5 * hidden**0.5)
    for i in range(config["num_hidden_layers"]):
        layer = f"model.layers.{i}"
        norm(f"{layer}.input_layernorm", hidden)
        norm(f"{layer}.post_attention_layernorm", hidden)
        for name, outputs, gain in (("q", queries, 1.5), ("k", keys, 1.5), ("v", keys, 1)):
            linear(f"{layer}.self_attn.{name}_proj", outputs, hidden, qkv_bias, gain)
        if family.startswith("qwen3"):
            norm(f"{layer}.self_attn.q_norm", head_dim)
            norm(f"{layer}.self_attn.k_norm", head_dim)
        linear(f"{layer}.self_attn.o_proj", hidden, queries, output_bias)
        if family in MIXTURES and i not in config.get("mlp_only_layers", ()):
            mixture(f"{layer}.block_sparse_moe" if family == "mixtral" else f"{layer}.mlp")
        else:
            ffn(f"{layer}.mlp", width)
    norm("model.norm", hidden)
    if not tied:
        linear("lm_head", config["vocab_size"], hidden, gain=2)
    return tensors


def _as_internlm2(tensors: dict[str, np.ndarray], config: dict[str, Any]) -> dict[str, np.ndarray]:
    """The same model under InternLM2's names, with each KV head's queries, key and value side by side."""
    renames = {
        "embed_tokens": "tok_embeddings",
        "lm_head": "output",
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm",
        "self_attn.q_proj": "attention.wqkv",
        "self_attn.o_proj": "attention.wo",
        "mlp.gate_proj": "feed_forward.w1",
        "mlp.down_proj": "feed_forward.w2",
        "mlp.up_proj": "feed_forward.w3",
    }
    converted = {}
    for name, tensor in tensors.items():
        if "k_proj" in name or "v_proj" in name:
            continue
        if "q_proj" in name:
            parts = [
                np.split(tensors[name.replace("q_proj", f"{p}_proj")], config["num_key_value_heads"]) for p in "qkv"
            ]
            tensor = np.concatenate([part for group in zip(*parts, strict=True) for part in group])
        for old, new in renames.items():
            name = name.replace(old, new)
        converted[name] = tensor
    return converted
