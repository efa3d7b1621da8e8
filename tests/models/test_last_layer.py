"""A step whose outputs nobody reads finishes its last layer for the samples alone."""

import numpy as np
import pytest

from tests.engine.rig import together
from tests.models.test_families import ONE_OF_EACH
from tests.support.against_transformers import forced_logits, without_ties
from tests.support.families import write_family
from tests.support.oracle import log_softmax, random_ids
from tests.support.serving import finished, generate, open_engine, submit
from tmcy.models.last_layer import LastLayer

LENGTHS = [100, *range(9, 100, 6)]  # the first takes more than a step


@pytest.fixture
def finished_rows(monkeypatch):
    """How many rows each launch or capture of the shortened layer has given."""
    counts, forward = [], LastLayer.forward
    monkeypatch.setattr(LastLayer, "forward", lambda *given: counts.append(len(x := forward(*given))) or x)
    return counts


def check_family(directory, name, device, finished_rows, **settings):
    model, prompt = write_family(directory, name, dtype="float16"), random_ids(max(LENGTHS))
    with open_engine(model, device, max_prefill_token_num=90, enable_prefix_caching=False, **settings) as engine:
        if device != "cpu" and engine.model_config.has_experts:
            prompt = without_ties(model.path, prompt)
        with together(engine):
            outputs = [submit(engine, prompt[:length], 2, logprobs=512, ignore_eos=True) for length in LENGTHS]
        ours = np.array([[value for _, value in sorted(finished(each).logprobs[0].items())] for each in outputs])
    assert max(finished_rows) > 1

    def theirs(dtype):
        return log_softmax(forced_logits(model.path, dtype, prompt, []))[np.array(LENGTHS) - 1]

    exact = theirs("float32")
    if device == "cpu":
        assert np.abs(ours - exact).max() < 1e-3
    else:
        errors, bounds = (np.std(rows - exact, axis=1) for rows in (ours, theirs("float16")))
        assert errors.mean() <= 1.5 * bounds.mean() and errors.max() <= 2 * bounds.max()


@pytest.mark.parametrize("name", [name for name in ONE_OF_EACH if name != "phi-4-mini"])  # its RoPE follows the length
def test_the_first_tokens_logprobs_are_those_of_transformers(tmp_path, device, finished_rows, name):
    check_family(tmp_path, name, device, finished_rows)


@pytest.mark.parametrize("name", ["gemma4-e2b", "qwen3.5-moe"])
def test_two_ranks_agree(tmp_path, finished_rows, name):
    check_family(tmp_path, name, "cpu", finished_rows, tp=2)


def test_only_a_step_without_outputs_is_shortened(tiny, device, finished_rows):
    with open_engine(tiny, device, max_prefill_token_num=64, enable_prefix_caching=False) as engine:
        whole = generate(engine, random_ids(128), 3, output_logits="all")
        assert not finished_rows
        assert generate(engine, random_ids(128), 3).token_ids == whole.token_ids
    assert len(finished_rows) == 2 and finished_rows[0] == 0 < finished_rows[1]
