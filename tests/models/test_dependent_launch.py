"""The kernels of cards after Hopper: the portable ones, each starting before the one ahead of it has ended."""

import numpy as np
import pytest

from tests.support.families import write_family
from tests.support.oracle import random_ids, to_numpy
from tests.support.quantized import awq, block_fp8
from tests.support.serving import generate, open_engine

pytestmark = pytest.mark.gpu

OPTIONS = {"output_logits": "all", "do_sample": True, "random_seed": 1, "ignore_eos": True}
MODELS = {
    "dense": {},
    "int4": {"quantization_config": awq(64)},
    "fp8": {"quantization_config": block_fp8()},
    "experts": {"family": "qwen3_moe"},
}


@pytest.mark.parametrize("name", [*MODELS, "glm-4.7-flash", "qwen3.5"])
def test_overlapping_the_portable_kernels_changes_no_bit(make_checkpoint, tmp_path, monkeypatch, name):
    """A tiny model leaves room for many kernels at once, so one that does not wait reads stale values."""
    monkeypatch.setenv("TMCY_PORTABLE", "1")
    model, runs = make_checkpoint(**MODELS[name]) if name in MODELS else write_family(tmp_path, name), []
    for overlap in "0", "1":
        monkeypatch.setenv("TMCY_DEPENDENT_LAUNCH", overlap)
        with open_engine(model, "cuda") as engine:
            outputs = [generate(engine, random_ids(length), 40, **OPTIONS) for length in (5, 50, 300)]
            runs.append(np.concatenate([to_numpy(output.tensors["logits"]) for output in outputs]))
    np.testing.assert_array_equal(*runs)
