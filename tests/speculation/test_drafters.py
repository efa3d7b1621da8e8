"""A wrong drafter still gives the right text, so these look at the drafts themselves."""

import itertools
import json
import shutil

import numpy as np
import pytest

from tests.engine.rig import executor, metrics, spied
from tests.speculation.eagle3 import FORMS
from tests.speculation.test_same_output import drafting
from tests.support.oracle import LOGIT_TOLERANCE, random_ids, to_numpy
from tests.support.serving import generate, open_engine, submit
from tmcy import GenerationConfig, SpeculativeConfig, TurbomindEngineConfig, pipeline
from tmcy.checkpoint import CheckpointError
from tmcy.cli.main import main

DRAFTS = 3


def watch_drafts(target, device, method, path, prompt, count, **options):
    """One request's output and, for each step that sampled, the length after it and the drafts' logits."""
    settings = {"async_": 0, "max_prefill_token_num": 50, **drafting(method, path, DRAFTS)}
    with spied(target, device, **settings) as (engine, spy):
        model, calls, steps = executor(engine).model, itertools.count(), []
        drafter, lengths = model.transformers[1], model.generation.state.lengths
        with engine.device.activate():
            kept = engine.device.empty((DRAFTS, drafter.padded_vocab), np.float32)
            columns = engine.device.empty((drafter.padded_vocab,), np.float32)
            engine.device.copy(np.arange(len(columns), dtype=np.float32), out=columns)
            engine.device.to_host(columns)
        lm_head, ops = drafter.lm_head, engine.device.draft_ops(engine.model_config.shape.dtype)

        def keeping(hidden, *, out):
            lm_head(hidden, out=out)
            ops.map_logits(out[:1], columns, out=kept[next(calls) % DRAFTS :][:1])

        def look():
            if not looking:
                looking.append(True)
                steps.append((int(engine.device.to_host(lengths)[0]), to_numpy(engine.device.to_host(kept))))
                looking.clear()

        drafter.lm_head, spy.on_wait, looking = keeping, look, []
        output = generate(engine, prompt, count, ignore_eos=True, **options)
    sampled = steps[(len(prompt) - 1) // 50 :]
    return output, [(length, logits) for length, logits in sampled if length + DRAFTS < len(prompt) + count]


@pytest.mark.parametrize("form", FORMS)
def test_eagle3_logits_after_accepted_and_rejected_drafts(deep, eagle3, device, form):
    head, prompt = eagle3(form), random_ids(58)
    bias = dict.fromkeys(head.target_ids[[50, 60]].tolist(), 20.0)
    output, steps = watch_drafts(deep, device, "eagle3", head.path, prompt, 20, logit_bias=bias)
    assert 0 < output.metrics.accepted_tokens < output.metrics.draft_tokens
    for length, logits in steps[:5]:
        ours = logits[:, : len(head.target_ids)]
        drafts = head.target_ids[(ours + 20.0 * np.isin(head.target_ids, list(bias))).argmax(axis=1)].tolist()
        expected = head.logits(deep.path, (prompt + output.token_ids)[:length], drafts[:-1])
        np.testing.assert_allclose(ours, expected, atol=LOGIT_TOLERANCE[device])


def test_a_draft_models_logits(tiny, make_checkpoint, device):
    small, prompt = make_checkpoint(seed=3, num_hidden_layers=1, num_key_value_heads=1), random_ids(58)
    output, steps = watch_drafts(tiny, device, "draft_model", small.path, prompt, 14)
    assert len(steps) >= 5
    for length, logits in steps:
        ids = (prompt + output.token_ids)[:length] + logits.argmax(axis=1)[:-1].tolist()
        np.testing.assert_allclose(logits, small.logits(ids)[-DRAFTS:], atol=LOGIT_TOLERANCE[device])


def test_a_lookup_copies_what_the_prompt_already_holds(tiny, device):
    """Bans force a cycle of five tokens, which the prompt shows once, after a shorter match that misleads."""
    cycle = [10, 11, 12, 13, 14]
    bans = [[a, b] for a, after in zip(cycle, cycle[1:] + cycle[:1], strict=True) for b in cycle if b != after]
    options = {"bad_token_ids": bans, "logit_bias": dict.fromkeys(cycle, 50.0)}
    with open_engine(tiny, device, **drafting("ngram", count=7)) as engine:
        output = generate(engine, [*cycle, *cycle[:3], 99, 12, 77, 14, 10, 11], 41, **options)
        assert output.token_ids == (cycle * 9)[2:43]
        assert metrics(engine).steps <= 8 and output.metrics.accepted_tokens >= 33


def test_a_useless_drafter_and_a_large_batch_draft_little(tiny, make_checkpoint, device):
    config = {"method": "draft_model", "model": make_checkpoint(seed=3).path}
    with open_engine(tiny, device, max_batch_size=300, cache_max_entry_count=400, speculative_config=config) as engine:
        assert generate(engine, [5], 100).metrics.draft_tokens < 20
    with open_engine(tiny, device, max_batch_size=300, cache_max_entry_count=400, **drafting("ngram")) as engine:
        engine._node.gateway.queues[0].hold(True)
        outputs = [submit(engine, [5], 3) for _ in range(300)]
        engine._node.gateway.queues[0].hold(False)
        assert [output.wait(60).name for output in outputs] == ["FINISH"] * 300 and not metrics(engine).draft_tokens


@pytest.mark.parametrize(
    ("form", "changes", "message"),
    [
        ("original", {"hidden_size": 256}, "for a model of width 256, and the target's is 128"),
        ("original", {"vocab_size": 1024}, "vocabulary of 1024 ids, and the target has 512"),
        ("original", {"draft_vocab_size": 64}, "no d2t of that size"),
        ("original", {"draft_vocab_size": None}, "no EAGLE-3 checkpoint"),
        ("original", {"model_type": "gpt2"}, "of the type 'gpt2'"),
        ("speculators", {"eagle_aux_hidden_state_layer_ids": [2, 18, 33]}, "the target has 8 layers"),
        ("speculators", {"speculators_model_type": "dflash"}, "no EAGLE-3 checkpoint"),
        ("speculators", {"norm_before_fc": False, "fc_norm": True}, "lacks model.fc_norm.0.weight"),
    ],
)
def test_an_unfit_eagle3_head_is_refused_with_the_reason(deep, eagle3, tmp_path, form, changes, message):
    directory = shutil.copytree(eagle3(form).path, tmp_path / "head")
    (directory / "config.json").write_text(json.dumps(FORMS[form][0] | changes))
    with pytest.raises(CheckpointError, match=message):
        open_engine(deep, "cpu", **drafting("eagle3", directory))


def test_an_unfit_draft_model_is_refused_with_the_reason(tiny_chat, make_checkpoint, tmp_path):
    with pytest.raises(CheckpointError, match="vocabulary of 4096 ids, and the target one of 512"):
        open_engine(tiny_chat, "cpu", **drafting("draft_model", make_checkpoint(vocab_size=4096).path))
    directory = shutil.copytree(tiny_chat.path, tmp_path / "other")
    (directory / "tokenizer.json").write_text(json.dumps({"model": {"vocab": {"a": 0}}}))
    with pytest.raises(CheckpointError, match="other tokens than the target's tokenizer"):
        open_engine(tiny_chat, "cpu", **drafting("draft_model", directory))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"method": "dflash", "model": "x"}, "'dflash' is not implemented"),
        ({"method": "medusa"}, "speculative method"),
        ({"method": "eagle3"}, "needs a model"),
        ({"method": "ngram", "model": "x"}, "takes no model"),
        ({"method": "ngram", "num_speculative_tokens": 16}, "num_speculative_tokens"),
        ({"method": "ngram", "num_speculative_token": 2}, "num_speculative_tokens"),
        ("ngram", "a dict with a method"),
    ],
)
def test_a_bad_config_is_named(config, message):
    with pytest.raises(ValueError, match=message):
        TurbomindEngineConfig(speculative_config=config)


def test_the_pipeline_and_the_command_take_lmdeploys_spellings(tiny_chat, capsys):
    config = SpeculativeConfig("draft_model", tiny_chat.path, 2, adaptive=False)
    with pipeline(tiny_chat.path, {"device": "cpu"}, speculative_config=config) as pipe:
        text = pipe("Hello", GenerationConfig(max_new_tokens=9)).text
        assert metrics(pipe.engine).accepted_tokens > 0
    flags = ["--speculative-algorithm", "ngram", "--speculative-num-draft-tokens", "2"]
    main(["generate", str(tiny_chat.path), "Hello", "--device", "cpu", "--max-new-tokens", "9", *flags])
    assert capsys.readouterr().out.strip() == text.strip()
