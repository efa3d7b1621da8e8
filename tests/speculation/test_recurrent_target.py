"""Drafts for a model with recurrent layers, whose states must take in the kept drafts and no others."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from tests.engine.rig import assert_idle, metrics
from tests.speculation.test_drafters import assert_logits, watch_drafts
from tests.speculation.test_same_output import drafting
from tests.support.against_transformers import load_model
from tests.support.checkpoints import save_tensors
from tests.support.families import Saved, quantize
from tests.support.oracle import LOGIT_TOLERANCE, random_ids
from tests.support.quantized import awq, block_fp8
from tests.support.serving import generate, generate_all, open_engine
from tmcy.checkpoint import CheckpointError

GATES = ["in_proj_a", "in_proj_b"]
AWQ, FP8 = awq(64, modules_to_not_convert=GATES), block_fp8(modules_to_not_convert=GATES)
TWO_IDS = {"logit_bias": {7: 20.0, 8: 20.0}, "ignore_eos": True, "logprobs": 0}
"""Any drafter is then right about half of the time. The logprobs are the model's own, and show a wrong state."""


@pytest.fixture(scope="module")
def reference(mtp):
    return load_model(mtp("qwen3.5").path, "float32").requires_grad_(False)


@pytest.fixture
def assert_plain(reference, device):
    def check(prompt, output):
        ids = output.token_ids
        expected = reference(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1].log_softmax(1)
        ours = [row[token] for row, token in zip(output.logprobs, ids, strict=True)]
        np.testing.assert_allclose(ours, expected[range(len(ids)), ids], atol=LOGIT_TOLERANCE[device])

    return check


@pytest.mark.parametrize(("method", "count", "tp"), [("ngram", 15, 1), ("qwen3_5_mtp", 3, 1), ("mtp", 2, 2)])
def test_chunks_preemption_and_block_ends(mtp, device, assert_plain, method, count, tp):
    options = TWO_IDS | {"max_new_tokens": 24, "do_sample": True}
    requests = [(random_ids(n, n), options | {"random_seed": n}) for n in (1, 50, 63, 118, 125)]
    settings = {"max_prefill_token_num": 61, "cache_max_entry_count": 6, **drafting(method, count=count)}
    with open_engine(mtp("qwen3.5"), "cpu" if tp > 1 else device, tp=tp, **settings) as engine:
        outputs = generate_all(engine, requests)
        assert_idle(engine)
        snapshot = metrics(engine)
    for (prompt, _), output in zip(requests, outputs, strict=True):
        assert_plain(prompt, output)
    assert snapshot.preemptions and snapshot.partial_prefills and 10 < snapshot.accepted_tokens < snapshot.draft_tokens


@pytest.mark.parametrize("length", [58, 60, 61, 62])
def test_a_snapshot_from_the_middle_of_the_drafts_serves_a_later_prompt(mtp, device, assert_plain, length):
    prompt, certain = random_ids(length), TWO_IDS | {"logit_bias": {7: 30.0}}
    with open_engine(mtp("qwen3.5"), device, **drafting("mtp", count=7)) as engine:
        first = generate(engine, prompt, 12, **certain)
        assert first.metrics.accepted_tokens >= 9
        assert_plain(ids := prompt + first.token_ids + [9], later := generate(engine, ids, 3, **certain))
        assert later.metrics.cached_tokens == 64


@pytest.mark.parametrize("family", ["qwen3.5", "qwen3.5-moe", "qwen3-next"])
def test_mtp_logits_after_accepted_and_rejected_drafts(mtp, device, family):
    """On the GPU, rounding can tip a router."""
    assert_logits(mtp(family), mtp(family), "mtp", device if family == "qwen3.5" else "cpu")


@pytest.mark.parametrize(("scheme", "also"), [(FP8, ()), (AWQ, ("mtp.fc",))], ids=["fp8", "awq"])
def test_a_quantised_mtp_layer_drafts_as_its_dequantised_equal(mtp, tmp_path, scheme, also):
    model, plain = quantize(mtp("qwen3.5"), scheme, tmp_path, also)
    (_, ours), (_, theirs) = (watch_drafts(model, "cpu", "mtp", path, random_ids(9), 6) for path in ("", plain))
    np.testing.assert_allclose(ours[0][1], theirs[0][1], atol=LOGIT_TOLERANCE["cpu"])


def test_a_quantiser_may_leave_the_mtp_layer_as_it_is_without_saying_so(mtp, tmp_path):
    model, _ = quantize(mtp("qwen3.5"), AWQ, tmp_path)
    stored, original = (load_file(each.path / "model.safetensors") for each in (model, mtp("qwen3.5")))
    own = {name: tensor for name, tensor in original.items() if name.startswith("mtp.")}
    save_tensors(model.path, {name: tensor for name, tensor in stored.items() if not name.startswith("mtp.")} | own)
    with open_engine(model, "cpu", **drafting("mtp")) as engine:
        assert generate(engine, [5], 12, **TWO_IDS).metrics.accepted_tokens


def test_misfits_are_refused_with_the_reason(mtp, tiny, tmp_path):
    model = mtp("qwen3.5")
    bare = Saved(shutil.copytree(model.donor, tmp_path / "bare"), model.config)
    for target, drafter, message in [
        (tiny, drafting("mtp"), "Qwen3.5 and Qwen3-Next, and the target is a LlamaForCausalLM"),
        (bare, drafting("mtp"), "holds no mtp tensors"),
        (model, drafting("mtp", mtp("qwen3.5-moe").path), "lacks mtp.layers.0.mlp.gate_proj"),
        (model, drafting("draft_model", bare.path), "has recurrent layers"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            open_engine(target, "cpu", **drafter)
