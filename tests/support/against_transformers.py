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


class RouterTies(torch.overrides.TorchFunctionMode):
    """Notes the tokens for which the last expert taken and the first one left are a few float16 roundings apart."""

    tokens = frozenset()

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        if function in (torch.topk, torch.Tensor.topk) and arguments[0].ndim == 2:
            ranked, taken = arguments[0].sort(descending=True).values, result.values.shape[1]
            if taken < ranked.shape[1]:
                lowest = ranked.nan_to_num(neginf=0).min(dim=1).values
                spread = ranked[:, 0] - lowest.clamp(max=0)
                self.tokens |= set(np.flatnonzero(ranked[:, taken - 1] - ranked[:, taken] < 0.003 * spread))
        return result


@torch.no_grad()
def without_ties(directory, prompt):
    """At a near tie, rounding rightly picks either expert. In an early layer that moves all the later rows too."""
    model, prompt, rng = load_model(directory, "float32"), list(prompt), np.random.default_rng(0)
    for _ in prompt:
        with RouterTies() as ties:
            model(torch.tensor([prompt]))
        if not ties.tokens:
            return prompt
        prompt[min(ties.tokens)] = int(rng.choice(prompt))
    raise AssertionError("the routers tie whatever the prompt")


def assert_matches(engine, reference, prompt, new_tokens, device):
    if device != "cpu" and engine.model_config.has_experts:
        prompt = without_ties(reference, prompt)
    output = generate(engine, prompt, new_tokens, output_logits="all", ignore_eos=True)
    logits = to_numpy(output.tensors["logits"])
    exact = forced_logits(reference, "float32", prompt, output.token_ids)
    assert logits.shape == exact.shape
    assert output.token_ids == logits[len(prompt) - 1 :].argmax(axis=1).tolist()
    if device == "cpu":
        assert np.abs(logits - exact).max() < 1e-3
        return
    rounded = forced_logits(reference, engine.model_config.shape.dtype.name, prompt, output.token_ids)
    ours, theirs = (np.sqrt(np.mean((rows - exact) ** 2, axis=1)) for rows in (logits, rounded))
    print(f"RMS distance from float32: ours {ours.mean():.5f}, transformers' {theirs.mean():.5f}")
    if engine.model_config.has_experts:  # generated tokens may still tie, and bfloat16 blurs wider gaps
        assert np.median(ours) <= 1.5 * np.median(theirs)
        assert np.mean(ours > 4 * np.median(theirs)) <= np.mean(theirs > 4 * np.median(theirs)) + 0.05
        return
    assert ours.mean() <= 1.5 * theirs.mean()
    assert ours.max() <= 2 * theirs.max()  # a mean could hide one bad row
