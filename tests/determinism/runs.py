"""The same requests, run in every way that may change their rounding."""

import numpy as np

from tests.engine.rig import metrics, together
from tests.support.oracle import to_numpy
from tests.support.serving import finished, generate, submit
from tmcy import TurboMind

ALONE = {"async_": 0, "enable_prefix_caching": False, "max_prefill_token_num": 4096}
SAMPLING = [{}, {"do_sample": True, "top_k": 0, "top_p": 0.9}, {"do_sample": True, "top_k": 40}]


def differing_runs(path, settings, prompts, new_tokens, *, drafter=None):
    """The ways of running the prompts in which some token, logprob or logit is not what the prompt gives alone.

    The prompts share their first block.
    """
    blocks = -(-(max(map(len, prompts)) + new_tokens) // 64) + 1
    settings = {"max_batch_size": 32, "cache_max_entry_count": 8 * blocks * len(prompts)} | settings
    requests = [
        (prompt, {"ignore_eos": True, "logprobs": 3, "random_seed": seed, **SAMPLING[seed % len(SAMPLING)]})
        for seed, prompt in enumerate(prompts)
    ]

    def in_one_batch(engine):
        with together(engine):
            outputs = [submit(engine, prompt, new_tokens, **options) for prompt, options in requests]
        return [(finished(output).token_ids, output.logprobs) for output in outputs]

    with TurboMind.from_pretrained(path, settings | ALONE) as engine:
        alone = [generate(engine, ids, new_tokens, output_logits="generation", **options) for ids, options in requests]
        expected = [(output.token_ids, output.logprobs) for output in alone]
        same = {"batched": in_one_batch(engine) == expected}
        with together(engine):
            scored = [
                submit(engine, prompt + output.token_ids, 1, prompt_logprobs=3, output_logits="all")
                for prompt, output in zip(prompts, alone, strict=True)
            ]
        pairs = list(zip(map(finished, scored), alone, strict=True))
        same["rescored"] = all(again.prompt_logprobs[-new_tokens:] == first.logprobs for again, first in pairs)
        same["prefilled"] = all(
            np.array_equal(to_numpy(again.tensors["logits"])[-new_tokens - 1 : -1], to_numpy(first.tensors["logits"]))
            for again, first in pairs
        )

    with TurboMind.from_pretrained(path, settings | {"max_prefill_token_num": 50}) as engine:
        same["chunked"] = in_one_batch(engine) == expected
        same["cached"] = in_one_batch(engine) == expected
        assert metrics(engine).partial_prefills and metrics(engine).prefix_hit_tokens

    if drafter:
        speculation = {"method": "draft_model", "model": drafter, "num_speculative_tokens": 4, "adaptive": False}
        with TurboMind.from_pretrained(path, settings | {"speculative_config": speculation}) as engine:
            same["drafted"] = in_one_batch(engine) == expected
            assert metrics(engine).accepted_tokens
        with TurboMind.from_pretrained(path, settings | {"cache_max_entry_count": blocks}) as engine:
            same["preempted"] = in_one_batch(engine) == expected
            assert metrics(engine).preemptions
    return {name for name, equal in same.items() if not equal}


EVERY_RUN = {"batched", "rescored", "prefilled", "chunked", "cached", "drafted", "preempted"}
