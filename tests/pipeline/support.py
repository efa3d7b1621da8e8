"""Ways to make a tiny random model say something definite, and to see that its engine has come to rest."""

import time

from tests.support.serving import SMALL
from tmcy import GenerationConfig, pipeline

ENDLESS = {"max_new_tokens": 2000, "ignore_eos": True}


def open_pipeline(checkpoint, device="cpu", **settings):
    return pipeline(checkpoint.path, SMALL | {"device": device} | settings)


def exactly(text):
    """The `response_format` that allows only this text, and then EOS."""
    return {"type": "choice", "choice": [text]}


def saying(text, **settings):
    return GenerationConfig(response_format=exactly(text), **settings)


def eventually(condition):
    """Waits for another thread or process. The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)


def tokens_until_idle(engine):
    """Waits until no request is left, and returns how many tokens the engine has ever generated."""
    eventually(lambda: engine.get_schedule_metrics().total_seqs == 0)
    metrics = engine.get_schedule_metrics()
    assert metrics.active_blocks == 0
    return metrics.generated_tokens
