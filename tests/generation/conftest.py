from contextlib import closing

import numpy as np
import pytest

from tests.support.serving import array_module, open_engine
from tmcy import BatchOp, Generation, GenerationConfig, GenerationRequest


@pytest.fixture
def draw(device):
    """Runs Generation alone until every request ends, and returns the requests.

    `logits` is [rows or 1, width] for all steps, or [steps, rows, width]. Each of `options` makes a
    row's GenerationConfig; unless it says otherwise, the row samples one token from the plain softmax.
    """

    def draw(logits, options, *, prompts=None, vocab=None, eos_ids=()):
        plain = {"do_sample": True, "temperature": 1.0, "top_k": 0, "max_new_tokens": 1, "random_seed": 0}
        requests = [
            GenerationRequest(prompt, GenerationConfig(**plain | row))
            for prompt, row in zip(prompts or [[0]] * len(options), options, strict=True)
        ]
        xp, steps = array_module(device), max(request.config.max_new_tokens for request in requests)
        width = np.shape(logits)[-1]
        logits = xp.broadcast_to(xp.asarray(np.asarray(logits, np.float32)), (steps, len(requests), width))
        sizes = len(requests), 256, vocab or width, width
        with closing(Generation("float32", *sizes, None, 1, device=device, eos_ids=eos_ids)) as generation:
            for step in range(steps):
                env = {"requests": requests, "logits": logits[step]}
                for op in BatchOp.SETUP, BatchOp.FORWARD, BatchOp.FETCH, BatchOp.UPDATE:
                    generation.run(op, 0, env)
        return requests

    return draw


@pytest.fixture(scope="module")
def engine(tiny_chat, device):
    with open_engine(tiny_chat, device) as engine:
        yield engine
