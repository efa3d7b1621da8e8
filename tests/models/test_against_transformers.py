"""Every family and kind of RoPE, and a real model, against transformers."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.against_transformers import assert_matches, forced_logits
from tests.support.oracle import random_ids, to_numpy
from tests.support.serving import SMALL, generate, open_engine
from tmcy import GenerationConfig, TurboMind, pipeline

BF16 = {"torch_dtype": "bfloat16"}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 128}
YARN = {"factor": 4.0, "original_max_position_embeddings": 128}
DYNAMIC = {"rope_scaling": {"type": "dynamic", "factor": 4.0}}

CASES = {
    "llama": ("llama", {}),
    "llama, multi-head, sharded, float32": ("llama", {"num_key_value_heads": 4, "shards": 3, "torch_dtype": "float32"}),
    "llama, biases": ("llama", {"attention_bias": True, "mlp_bias": True, **BF16}),
    "llama, tied, derived head_dim": (
        "llama",
        {"tie_word_embeddings": True, "hidden_size": 256, "head_dim": None, "vocab_size": 1003, **BF16},
    ),
    "linear rope": ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    "dynamic rope, long prompt": ("llama", {**DYNAMIC, "max_position_embeddings": 128}),
    "dynamic rope, outgrown in decode": ("llama", {**DYNAMIC, "max_position_embeddings": 201}),
    "llama3 rope": ("llama", {"rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", **LLAMA3}, **BF16}),
    "yarn": ("qwen2", {"rope_scaling": {"type": "yarn", **YARN}, "max_position_embeddings": 512}),
    "mistral, window": ("mistral", {"sliding_window": 64, **BF16}),
    "qwen2": ("qwen2", BF16),
    "qwen2, upper window": ("qwen2", {"use_sliding_window": True, "sliding_window": 50, "max_window_layers": 1}),
    "qwen3, explicit head_dim": ("qwen3", {"hidden_size": 1024, "num_attention_heads": 16, "head_dim": 128, **BF16}),
    "internlm2": ("internlm2", {"bias": False, **BF16}),
    "internlm2, biases": ("internlm2", {"bias": True}),
    "internlm3": ("internlm3", {**DYNAMIC, "max_position_embeddings": 128, **BF16}),
    "internlm3, biases": ("internlm3", {"qkv_bias": True, "bias": True}),
    "mixtral": ("mixtral", {}),
    "mixtral, window, bfloat16": ("mixtral", {"sliding_window": 64, **BF16}),
    "qwen2_moe": ("qwen2_moe", {}),
    "qwen2_moe, a dense layer, a window": (
        "qwen2_moe",
        {"mlp_only_layers": [0], "use_sliding_window": True, "sliding_window": 50, "norm_topk_prob": True},
    ),
    # Among so many experts some nearly tie. Only in the last layer does the other choice change just one row.
    "qwen3_moe": (
        "qwen3_moe",
        {"num_experts": 40, "num_experts_per_tok": 8, "moe_intermediate_size": 64, "mlp_only_layers": [0]},
    ),
}

# transformers has no InternLM. These Llamas get the same weights, since they come from the same seed.
EQUIVALENT_LLAMAS = {
    "internlm2": BF16,
    "internlm2, biases": {"attention_bias": True},
    "internlm3": CASES["internlm3"][1],
    "internlm3, biases": {"attention_bias": True, "mlp_bias": True},
}


@pytest.mark.parametrize("case", CASES)
def test_logits_match_through_chunked_prefill_and_decode(make_checkpoint, device, case):
    family, changes = CASES[case]
    model = make_checkpoint(family, **changes)
    reference = make_checkpoint(**EQUIVALENT_LLAMAS[case]) if case in EQUIVALENT_LLAMAS else model
    with open_engine(model, device, max_prefill_token_num=150) as engine:
        assert_matches(engine, reference.path, random_ids(200), 8, device)


def test_yarn_matches_at_position_5000_in_every_spelling(make_checkpoint, device):
    yarn, prompt = {"factor": 4.0, "original_max_position_embeddings": 2048}, random_ids(5001)
    spellings = [
        {"rope_theta": 1e6, "rope_scaling": {"type": "yarn", **yarn}},
        {"rope_theta": 1e6, "rope_scaling": {"rope_type": "yarn", **yarn}},
        {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, **yarn}},
    ]
    rows = []
    for spelling in spellings:
        model = make_checkpoint("mistral", sliding_window=256, max_position_embeddings=8192, **spelling)
        with open_engine(model, device) as engine:
            rows.append(to_numpy(generate(engine, prompt, 1, output_logits="generation").tensors["logits"])[0])
    np.testing.assert_array_equal(rows, [rows[0]] * 3)
    exact = forced_logits(model.path, "float32", prompt, [])[-1]
    np.testing.assert_allclose(rows[0], exact, atol=1e-3 if device == "cpu" else 0.06)


def chat_ids(directory, question):
    messages = [{"role": "user", "content": question}]
    return AutoTokenizer.from_pretrained(directory).apply_chat_template(messages, add_generation_prompt=True)[
        "input_ids"
    ]


def test_smollm2_gives_the_greedy_text_of_transformers(smollm2):
    question = "Why is the sky blue?"
    with pipeline(smollm2, SMALL | {"device": "cpu", "cache_max_entry_count": 4}) as pipe:
        text = pipe(question, GenerationConfig(max_new_tokens=24)).text
    prompt, model = chat_ids(smollm2, question), AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32)
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=24, do_sample=False)[0, len(prompt) :]
    assert text == AutoTokenizer.from_pretrained(smollm2).decode(expected, skip_special_tokens=True)


@pytest.mark.gpu
def test_smollm2_on_the_gpu_is_coherent_and_as_close_to_float32_as_transformers(smollm2):
    with TurboMind.from_pretrained(smollm2, SMALL | {"device": "cuda"}) as engine:
        answer = generate(engine, chat_ids(smollm2, "What is the capital of France?"), 16).token_ids
        assert "Paris" in AutoTokenizer.from_pretrained(smollm2).decode(answer)
        question = "Explain how a bicycle's gears work, why a low gear helps on hills, and when to change gear. " * 6
        assert_matches(engine, smollm2, chat_ids(smollm2, question), 32, "cuda")
