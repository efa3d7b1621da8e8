"""A wrong drafter still gives the right text, so these look at the drafts themselves."""

import argparse
import itertools
import json
import shutil

import numpy as np
import pytest

from tests.engine.rig import executor, metrics, spied
from tests.speculation.dflash import FORMS as BLOCK_FORMS
from tests.speculation.eagle3 import FORMS
from tests.speculation.test_same_output import drafting
from tests.support.oracle import LOGIT_TOLERANCE, random_ids, to_numpy
from tests.support.serving import generate, generate_all, open_engine, submit
from tmcy import GenerationConfig, SpeculativeConfig, TurbomindEngineConfig, pipeline
from tmcy.checkpoint import CheckpointError
from tmcy.cli.main import main
from tmcy.cli.options import add_model_arguments, engine_config

DRAFTS = 3


def watch_drafts(target, device, method, path, prompt, count, drafts=DRAFTS, **options):
    """One request's output and, for each step that sampled, the length after it and the drafts' logits."""
    settings = {"async_": 0, "max_batch_size": 1, "max_prefill_token_num": 50, **drafting(method, path, drafts)}
    with spied(target, device, **settings) as (engine, spy):
        model, rows, steps = executor(engine).model, itertools.count(), []
        passes, lengths = model._drafter._passes, model.generation.state.lengths
        with engine.device.activate():
            kept = engine.device.empty((drafts, passes.model.padded_vocab), np.float32)
            columns = engine.device.empty((passes.model.padded_vocab,), np.float32)
            engine.device.copy(np.arange(len(columns), dtype=np.float32), out=columns)
            engine.device.to_host(columns)
        sample, ops = passes.sample, engine.device.draft_ops(engine.model_config.shape.dtype)

        def keeping(logits, samples, env):
            for row in range(len(logits)):
                ops.map_logits(logits[row:][:1], columns, out=kept[next(rows) % drafts :][:1])
            sample(logits, samples, env)

        def look():
            if not looking:
                looking.append(True)
                steps.append((int(engine.device.to_host(lengths)[0]), to_numpy(engine.device.to_host(kept))))
                looking.clear()

        passes.sample, spy.on_wait, looking = keeping, look, []
        output = generate(engine, prompt, count, ignore_eos=True, **options)
    sampled = steps[(len(prompt) - 1) // 50 :]
    return output, [(length, logits) for length, logits in sampled if length + drafts < len(prompt) + count]


def assert_logits(target, drafter, method, device, *, drafts=DRAFTS, bias=20.0):
    """The bias leaves a choice of two ids, so that about half of the drafts are right. Steps cross a block's end."""
    prompt, favoured = random_ids(58), drafter.target_ids[[50, 60]].tolist()
    options = {"logit_bias": dict.fromkeys(favoured, bias)} if bias else {}
    output, steps = watch_drafts(target, device, method, drafter.path, prompt, 20 + drafts, drafts, **options)
    assert len(steps) >= 5 and output.metrics.accepted_tokens < output.metrics.draft_tokens
    assert not bias or steps[-1][0] - steps[0][0] >= len(steps), "no draft was accepted"
    for length, logits in [*steps[:3], steps[len(steps) // 2], steps[-1]]:
        ours = logits[:, : len(drafter.target_ids)]
        chosen = drafter.target_ids[(ours + bias * np.isin(drafter.target_ids, favoured)).argmax(axis=1)].tolist()
        expected = drafter.logits(target.path, (prompt + output.token_ids)[:length], chosen[:-1])
        np.testing.assert_allclose(ours, expected, atol=LOGIT_TOLERANCE[device])


@pytest.mark.parametrize("form", FORMS)
def test_eagle3_logits_after_accepted_and_rejected_drafts(deep, eagle3, device, form):
    assert_logits(deep, eagle3(form), "eagle3", device)


@pytest.mark.parametrize("form", BLOCK_FORMS)
def test_block_logits_after_accepted_and_rejected_drafts(deep, dflash, device, form):
    assert_logits(deep, dflash(form), BLOCK_FORMS[form].method, device)


@pytest.mark.parametrize(("form", "drafts"), [("z-lab", 15), ("z-lab", 1), ("DeepSpec", 7), ("DeepSpec", 1)])
def test_the_longest_and_shortest_blocks(deep, dflash, device, form, drafts):
    assert_logits(deep, dflash(form), BLOCK_FORMS[form].method, device, drafts=drafts, bias=0.0)


@pytest.mark.parametrize("form", BLOCK_FORMS)
def test_block_drafts_are_the_same_in_a_batch_over_two_ranks_and_after_a_prefix_hit(deep, dflash, form):
    drafter, prefix = dflash(form), random_ids(70)
    settings = {"async_": 0, **drafting(drafter.form.method, drafter.path)}
    options = {"max_new_tokens": 24, "logit_bias": dict.fromkeys(drafter.target_ids[[50, 60]].tolist(), 20.0)}
    requests = [
        (prefix[:length] + [9], options | {"do_sample": True, "random_seed": length}) for length in (3, 60, 66, 70)
    ]
    with open_engine(deep, "cpu", enable_prefix_caching=False, **settings) as engine:
        alone = [generate(engine, prompt, **options) for prompt, options in requests]
    with open_engine(deep, "cpu", tp=2, max_prefill_token_num=40, **settings) as engine:
        batch = generate_all(engine, requests)
    counts = [[(each.metrics.draft_tokens, each.metrics.accepted_tokens) for each in run] for run in (alone, batch)]
    assert counts[0] == counts[1] and len(set(counts[0])) > 1 and batch[-1].metrics.cached_tokens == 64


@pytest.mark.parametrize(
    ("form", "settings", "drafts"),
    [
        ("z-lab", {}, 15),
        ("z-lab", {"dflash_block_size": 4, "num_speculative_tokens": 1}, 3),
        ("DeepSpec", {}, 7),
        ("speculators DSpark", {}, 7),
    ],
)
def test_a_block_is_as_long_as_in_training_unless_set(deep, dflash, form, settings, drafts):
    config = SpeculativeConfig(BLOCK_FORMS[form].method, dflash(form).path, **settings)
    with open_engine(deep, "cpu", speculative_config=config) as engine:
        assert engine.config.speculation.num_speculative_tokens == drafts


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


@pytest.mark.parametrize(
    ("form", "changes", "message"),
    [
        ("z-lab", {"hidden_size": 256}, "for a model of width 256, and the target's is 128"),
        ("z-lab", {"vocab_size": 1024}, "vocabulary of 1024 ids, and the target has 512"),
        ("z-lab", {"num_target_layers": 36}, "for a model of 36 layers, and the target has 8"),
        ("z-lab", {"block_size": 3}, "cannot make 3 drafts a step: the block_size of .* gives at most 2"),
        ("z-lab", {"block_size": None}, "block_size is missing"),
        ("z-lab", {"dflash_config": {"mask_token_id": 3}}, "target_layer_ids is missing"),
        ("z-lab", {"architectures": ["DFlash2DraftModel"]}, "DFlash2 checkpoint, which is not supported"),
        ("z-lab", {"architectures": ["Qwen3ForCausalLM"]}, "no DFlash checkpoint"),
        ("z-lab", {"markov_rank": 64}, "use the method 'dspark'"),
        ("z-lab", {"num_hidden_layers": 3}, "lacks model.layers.2"),
        ("DeepSpec", {"mask_token_id": 512}, "mask_token_id must be an integer from 0 to 511"),
        ("DeepSpec", {"target_layer_ids": [1, 9]}, "the target has 8 layers"),
        ("DeepSpec", {"markov_rank": 32}, "markov_w1.weight .* has shape"),
        ("speculators DSpark", {"markov_head_type": "rnn"}, "markov_head_type 'rnn' is not supported"),
        ("speculators DSpark", {"speculators_model_type": "dflash", "markov_rank": 0}, "use the method 'dflash'"),
    ],
)
def test_an_unfit_block_drafter_is_refused_with_the_reason(deep, dflash, tmp_path, form, changes, message):
    directory = shutil.copytree(dflash(form).path, tmp_path / "drafter")
    (directory / "config.json").write_text(json.dumps(BLOCK_FORMS[form].config | changes))
    with pytest.raises(CheckpointError, match=message):
        open_engine(deep, "cpu", **drafting(BLOCK_FORMS[form].method, directory))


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
        ({"method": "eagle", "model": "x"}, "'eagle' is not implemented"),
        ({"method": "ngram", "dflash_block_size": 8}, "takes no dflash_block_size"),
        ({"method": "dflash", "model": "x", "dflash_block_size": 17}, "dflash_block_size must be"),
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


def test_flags_override_the_json():
    def drafts(*flags):
        config = json.dumps({"method": "dflash", "model": "x", "dflash_block_size": 9})
        parser = argparse.ArgumentParser()
        add_model_arguments(parser)
        arguments = parser.parse_args(["model", "--speculative-config", config, *flags])
        return engine_config(arguments).speculation.num_speculative_tokens

    assert [drafts(), drafts("--speculative-dflash-block-size=4"), drafts("--speculative-num-draft-tokens=2")] == [
        8,
        3,
        2,
    ]
