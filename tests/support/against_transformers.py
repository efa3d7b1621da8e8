"""Comparing an engine's logits with those of transformers.

On the CPU they agree within 1e-3. On the GPU they may be 1.5 times as far from float32 as
transformers' own are in the same 16-bit type.
"""

import inspect

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, DynamicCache

from tests.support.oracle import to_numpy
from tests.support.serving import generate


def model_class(config):
    return AutoModelForImageTextToText if hasattr(config, "text_config") else AutoModelForCausalLM


def load_model(directory, dtype):
    return model_class(AutoConfig.from_pretrained(directory)).from_pretrained(directory, dtype=getattr(torch, dtype))


@torch.no_grad()
def forced_logits(directory, dtype, prompt, tokens):
    """The prompt in one pass and then token by token, as generation does it: dynamic RoPE can tell."""
    model = load_model(directory, dtype)
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"  # renamed in 5.x
    rope = getattr(model.config, "rope_parameters", None) or {}
    switch = rope["original_max_position_embeddings"] + 1 if rope.get("rope_type") == "longrope" else None
    rows = []
    for count in range(max(1, len(tokens))):
        ids = [*prompt, *tokens[:count]]
        if anew := count == 0 or len(ids) == switch:  # under LongRoPE, generate() drops its cache there
            cache = {keyword: DynamicCache(config=model.config), "use_cache": True}
        logits = model(torch.tensor([ids if anew else ids[-1:]]), **cache).logits[0].float().numpy()
        rows.append(logits[-1:] if count else logits)
    return np.concatenate(rows)


def logits_and_oracle(engine, reference, prompt, new_tokens):
    """The engine's logits, those of transformers in float32, and the tokens that were generated."""
    output = generate(engine, prompt, new_tokens, output_logits="all", ignore_eos=True)
    logits = to_numpy(output.tensors["logits"])
    exact = forced_logits(reference, "float32", prompt, output.token_ids)
    assert logits.shape == exact.shape
    assert output.token_ids == logits[len(prompt) - 1 :].argmax(axis=1).tolist()
    return logits, exact, output.token_ids


def distances(engine, reference, prompt, new_tokens):
    """Each row's distance from float32: ours, and that of transformers in the same 16-bit type."""
    logits, exact, tokens = logits_and_oracle(engine, reference, prompt, new_tokens)
    rounded = forced_logits(reference, engine.model_config.shape.dtype.name, prompt, tokens)
    ours, theirs = (np.sqrt(np.mean((rows - exact) ** 2, axis=1)) for rows in (logits, rounded))
    print(f"RMS distance from float32: ours {ours.mean():.5f}, transformers' {theirs.mean():.5f}")
    return ours, theirs


def experts_match(ours, theirs):
    usual = np.median(theirs)
    return np.median(ours) <= 1.5 * usual and np.mean(ours > 4 * usual) <= np.mean(theirs > 4 * usual) + 0.05


def assert_matches(engine, reference, prompt, new_tokens, device):
    """Where router logits nearly tie, rounding rightly picks another expert.

    In an early layer that moves all later rows too. A fault would do so for every prompt, so of three
    prompts one may be spoilt.
    """
    if device == "cpu":
        logits, exact, _ = logits_and_oracle(engine, reference, prompt, new_tokens)
        assert np.abs(logits - exact).max() < 1e-3
    elif engine.model_config.has_experts:
        prompts = prompt, prompt[::-1], prompt[1::2] + prompt[::2]
        assert sum(experts_match(*distances(engine, reference, each, new_tokens)) for each in prompts) >= 2
    else:
        ours, theirs = distances(engine, reference, prompt, new_tokens)
        assert ours.mean() <= 1.5 * theirs.mean()
        assert ours.max() <= 2 * theirs.max()  # a mean could hide one bad row
