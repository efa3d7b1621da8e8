"""Adapters in a running engine. The oracle is the model with each adapter merged in."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from tests.engine.rig import until
from tests.speculation.dflash import write_dflash
from tests.speculation.eagle3 import TARGET_LAYERS, write_eagle3
from tests.support.adapters import write_adapter
from tests.support.oracle import LOGIT_TOLERANCE, random_ids, to_numpy
from tests.support.quantized import awq, block_fp8, gptq
from tests.support.serving import SMALL, array_module, finished, generate, generate_all, open_engine, submit
from tmcy import GenerationConfig, SessionParam, Status, TurboMind, TurbomindEngineConfig
from tmcy.checkpoint import CheckpointError

PROMPT = random_ids(140)


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    options = {"a": {}, "b": {"rank": 40}, "v": {"rank": 1, "targets": "v_proj"}, "wide": {"rank": 256}}
    return {
        name: write_adapter(tmp_path_factory.mktemp(name), tiny, seed=seed, **settings)
        for seed, (name, settings) in enumerate(options.items())
    }


def paths(adapters):
    return {name: adapter.path for name, adapter in adapters.items()}


@pytest.fixture(scope="module")
def engine(tiny, adapters, device):
    with open_engine(tiny, device, adapters=paths(adapters)) as engine:
        yield engine


def assert_logits(output, oracle, prompt, device):
    expected = oracle.logits(prompt + output.token_ids[:-1])
    np.testing.assert_allclose(to_numpy(output.tensors["logits"]), expected, atol=LOGIT_TOLERANCE[device])


def assert_mixed_batch(engine, oracles, device, rounds=2, longest=150):
    names = list(oracles) * rounds
    prompts = [random_ids(1 + 37 * seed % longest, seed) for seed in range(len(names))]
    requests = [(ids, {"adapter_name": name, "output_logits": "all"}) for ids, name in zip(prompts, names, strict=True)]
    for name, prompt, output in zip(names, prompts, generate_all(engine, requests), strict=True):
        assert_logits(output, oracles[name], prompt, device)


def oracles_of(base, adapters):
    return {None: base} | {name: adapter.merged for name, adapter in adapters.items()}


def test_each_row_of_a_batch_has_its_own_adapter(engine, tiny, adapters, device):
    assert np.abs(adapters["v"].merged.logits(PROMPT) - tiny.logits(PROMPT)).max() > 1
    assert engine.adapter_names == ["a", "b", "v", "wide"]
    assert_mixed_batch(engine, oracles_of(tiny, adapters), device, rounds=4)


def test_a_long_prompt_and_preemption(tiny, adapters, device):
    settings = {"max_prefill_token_num": 1024, "cache_max_entry_count": 12, "adapters": paths(adapters)}
    prompts = {"a": random_ids(630), "b": random_ids(120, 1)}
    with open_engine(tiny, device, **settings) as engine:
        outputs = [submit(engine, ids, 20, adapter_name=name) for name, ids in prompts.items()]
        for (name, ids), output in zip(prompts.items(), outputs, strict=True):
            adapters[name].merged.assert_greedy(ids, finished(output).token_ids, device)
        assert outputs[1].metrics.preemptions


@pytest.mark.parametrize("scheme", [awq(64), gptq(64, desc_act=True), block_fp8()], ids=["awq", "desc_act", "fp8"])
def test_over_quantised_weights(make_checkpoint, tmp_path, device, scheme):
    base = make_checkpoint(quantization_config=scheme, intermediate_size=256)
    adapters = {"a": write_adapter(tmp_path, base)}
    with open_engine(base, device, adapters=paths(adapters), max_prefill_token_num=64) as engine:
        assert_mixed_batch(engine, oracles_of(base, adapters), device)


@pytest.mark.parametrize("method", ["ngram", "draft_model", "eagle3", "dflash"])
def test_drafts_are_verified_with_each_rows_adapter(make_checkpoint, tmp_path, device, method):
    base, folder = make_checkpoint(num_hidden_layers=TARGET_LAYERS, tokenizer=True), tmp_path / "drafter"
    adapters = {name: write_adapter(tmp_path / name, base, seed=seed) for seed, name in enumerate("ab")}
    folder.mkdir()
    if method in ("eagle3", "dflash"):
        write_eagle3(folder, "3.1") if method == "eagle3" else write_dflash(folder, "z-lab")
    model = {"ngram": "", "draft_model": base.path}.get(method, folder)
    speculation = {"method": method, "model": model, "num_speculative_tokens": 3, "adaptive": False}
    oracles, options = oracles_of(base, adapters), {"max_new_tokens": 16, "ignore_eos": True}
    prompt = [*range(512), *PROMPT[:9]]  # a lookup finds any token
    with open_engine(base, device, adapters=paths(adapters), speculative_config=speculation) as engine:
        outputs = generate_all(engine, [(prompt, options | {"adapter_name": name}) for name in oracles])
    for oracle, output in zip(oracles.values(), outputs, strict=True):
        assert output.metrics.draft_tokens
        oracle.assert_greedy(prompt, output.token_ids, device)


@pytest.mark.parametrize("ranks", [{"tp": 2}, {"tp": 3}, {"tp": 4}, {"dp": 2}], ids=str)
def test_on_several_ranks(tiny, adapters, ranks):
    with open_engine(tiny, "cpu", adapters={"a": adapters["a"].path}, **ranks) as engine:
        before = engine.memory_usage(1)
        engine.load_adapter("b", adapters["b"].tensors, adapters["b"].config)
        assert_mixed_batch(engine, {None: tiny, "a": adapters["a"].merged, "b": adapters["b"].merged}, "cpu", rounds=1)
        engine.unload_adapter("b")
        until(lambda: engine.memory_usage(1) == before)


def test_cached_prefixes_stay_with_one_version_of_one_adapter(engine, adapters):
    def cached(name):
        return generate(engine, random_ids(140, 77), 1, adapter_name=name).metrics.cached_tokens

    assert [cached(name) for name in (None, "a", "b", None, "a", "b")] == [0, 0, 0, 128, 128, 128]
    engine.load_adapter("a", adapters["a"].path)
    assert [cached("a"), cached("a"), cached("b")] == [0, 128, 128]


def test_a_session_may_change_its_adapter(tiny, adapters, device):
    with open_engine(tiny, device, adapters=paths(adapters), enable_prefix_caching=False) as engine:
        request, config = engine.create_request(), GenerationConfig(max_new_tokens=4)
        first = finished(request.forward(PROMPT, config, session=SessionParam(1, 0, True, False), adapter_name="a"))
        second = finished(request.forward([7], config, session=SessionParam(1, -1, False, True), adapter_name="b"))
        adapters["b"].merged.assert_greedy([*PROMPT, *first.token_ids, 7], second.token_ids, device)


def test_a_running_request_keeps_its_version_and_then_frees_it(tiny, adapters, device):
    with open_engine(tiny, device, adapters={"a": adapters["a"].path}) as engine:
        one = engine.memory_usage()["weights"]
        running = submit(engine, [5, 6], 2000, adapter_name="a")
        until(lambda: running.token_ids)
        engine.load_adapter("a", adapters["b"].path)
        replacing = submit(engine, [5, 6], 8, adapter_name="a")
        engine.unload_adapter("a")
        refused = submit(engine, [5, 6], 8, adapter_name="a")
        assert (refused.wait(), refused.error) == (Status.INVALID, "there is no adapter 'a'; none is loaded")
        adapters["b"].merged.assert_greedy([5, 6], finished(replacing).token_ids, device)
        until(lambda: engine.memory_usage()["weights"] == one or running.done)
        running.cancel()
        running.wait()
        adapters["a"].merged.assert_greedy([5, 6], running.token_ids, device)
        until(lambda: engine.memory_usage()["weights"] < one)


def test_from_arrays_on_the_device(engine, adapters, device):
    adapter, module = adapters["b"], array_module(device)
    arrays = {  # float32, transposed in memory, and named as in a PEFT model
        name.replace(".weight", ".default.weight"): module.asarray(tensor.T.astype(np.float32, order="C")).T
        for name, tensor in adapter.tensors.items()
    }
    engine.load_adapter("pushed", arrays, adapter.config)
    for array in arrays.values():
        array[...] = 0
    assert_logits(generate(engine, PROMPT, adapter_name="pushed", output_logits="all"), adapter.merged, PROMPT, device)
    engine.unload_adapter("pushed")


def test_arrays_without_a_config_have_scale_one_and_a_warning(engine, adapters, device, caplog):
    adapter = adapters["a"]
    engine.load_adapter("bare", {name: tensor * (1 + ("_B" in name)) for name, tensor in adapter.tensors.items()})
    assert "lora_alpha" in caplog.text
    assert_logits(generate(engine, PROMPT, adapter_name="bare", output_logits="all"), adapter.merged, PROMPT, device)
    engine.unload_adapter("bare")


def test_a_step_without_adapters_replays_the_graphs_that_it_had(tiny, adapters, device):
    with open_engine(tiny, device, async_=0) as engine:
        first, captures = generate(engine, [5, 6, 7], output_logits="all"), engine.get_schedule_metrics().graph_captures
        for name in "ab":
            engine.load_adapter(name, adapters[name].path)
        again = generate(engine, [5, 6, 7], output_logits="all")
        assert engine.get_schedule_metrics().graph_captures == captures
        for name in "ab":  # and all adapters share theirs
            generate(engine, [5, 6, 7], adapter_name=name)
            assert engine.get_schedule_metrics().graph_captures == 2 * captures
        assert np.array_equal(to_numpy(first.tensors["logits"]), to_numpy(again.tensors["logits"]))


@pytest.mark.parametrize("level", [1, 2])
def test_adapters_survive_sleep(engine, tiny, adapters, device, level):
    awake = engine.memory_usage()
    engine.sleep(level=level)
    assert not any(engine.memory_usage().values())
    with pytest.raises(RuntimeError, match="needs the weights awake"):
        engine.load_adapter("a", adapters["a"].path)
    engine.wake_up()
    assert engine.memory_usage() == awake
    assert_mixed_batch(engine, oracles_of(tiny, adapters), device, rounds=1)


def test_adapters_count_before_the_cache_is_sized_and_one_too_many_is_refused(tiny, adapters, monkeypatch):
    monkeypatch.setattr("tmcy.backend.reference.device.available_bytes", lambda: 80 << 20)
    settings = {"cache_max_entry_count": 0.99, "max_batch_size": 4, "max_prefill_token_num": 32}
    with open_engine(tiny, "cpu", **settings) as engine:
        plain = engine.memory_usage()
    with open_engine(tiny, "cpu", adapters={"wide": adapters["wide"].path}, **settings) as engine:
        usage = engine.memory_usage()
        assert usage["weights"] > plain["weights"] and usage["kv_cache"] < plain["kv_cache"]
        with pytest.raises(MemoryError, match="too little for the adapter"):
            engine.load_adapter("wide", adapters["wide"].path)
        assert engine.memory_usage() == usage
        adapters["wide"].merged.assert_greedy([5], generate(engine, [5], adapter_name="wide").token_ids, "cpu")


def test_an_adapter_of_nans_fails_only_its_own_requests(engine, adapters, device):
    adapter = adapters["a"]
    engine.load_adapter("nan", {name: tensor * np.nan for name, tensor in adapter.tensors.items()}, adapter.config)
    good, bad = (submit(engine, [5, 6, 7], adapter_name=name) for name in ("a", "nan"))
    assert bad.wait() == Status.FAIL and "NaN" in bad.error
    adapter.merged.assert_greedy([5, 6, 7], finished(good).token_ids, device)
    engine.unload_adapter("nan")


def test_an_adapters_directory_brings_its_base_model(tiny, adapters, tmp_path):
    with TurboMind.from_pretrained(adapters["a"].path, SMALL | {"device": "cpu"}) as engine:
        assert engine.adapter_names == [engine.default_adapter]
        adapters["a"].merged.assert_greedy(PROMPT, generate(engine, PROMPT).token_ids, "cpu")
    orphan = write_adapter(tmp_path, replace(tiny, path=tmp_path / "gone"))
    shutil.copy(tiny.path / "config.json", tmp_path)  # as some trainers do
    with pytest.raises(CheckpointError, match="is an adapter whose base model cannot be found.*gone"):
        TurboMind(orphan.path)
    shutil.copy(tiny.path / "model.safetensors", tmp_path)  # a merged model, beside the adapter that it came from
    with TurboMind.from_pretrained(tmp_path, SMALL | {"device": "cpu"}) as engine:
        assert not engine.adapter_names


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "use_dora asks for DoRA"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "target_parameters"),
        ({"bias": "all"}, "bias is 'all'"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4.*altered base weights"),
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"r": 4}, "have rank 8, but its config says 4"),
        ({"lora_alpha": "16"}, "lora_alpha must be a number"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern is not a regular expression"),
        ({"rank": 257, "targets": "0.mlp.up"}, "is 257, and tmcy supports 1 to 256"),
        ({"targets": "lm_head"}, "changes lm_head, which is none of"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(engine, tiny, tmp_path, settings, message):
    with pytest.raises(CheckpointError, match=message):
        engine.load_adapter("refused", write_adapter(tmp_path, tiny, **settings).path)
    assert "refused" not in engine.adapter_names


def test_bad_tensors_and_files_leave_the_loaded_version(engine, tiny, adapters, tmp_path, device):
    adapter = adapters["a"]
    name, tensor = next(iter(adapter.tensors.items()))
    for change, error, message in [
        ({name: tensor[:, :64]}, CheckpointError, "trained on another model"),
        ({name: tensor[:4]}, CheckpointError, "differ in rank"),
        ({name: tensor.astype(np.int32)}, CheckpointError, "matrix of floats"),
        ({name: tensor.tolist()}, TypeError, "lora_A.weight: expected a NumPy or DLPack array"),
        ({name.replace("layers.0", "layers.9"): tensor}, CheckpointError, "lacks the lora_B of model.layers.9"),
        ({"base_model.model.model.embed_tokens.lora_embedding_A": tensor}, CheckpointError, "lora_embedding_A"),
    ]:
        with pytest.raises(error, match=message):
            engine.load_adapter("a", adapter.tensors | change, adapter.config)
    (tmp_path / "adapter_config.json").write_text(json.dumps(adapter.config))
    (tmp_path / "adapter_model.bin").touch()
    for source, message in [(tmp_path, "safe_serialization"), (tiny.path, "adapter_config.json"), ({}, "holds no")]:
        with pytest.raises(CheckpointError, match=message):
            engine.load_adapter("a", source)
    with pytest.raises(ValueError, match="no adapter 'c'; the loaded ones are a, b"):
        engine.unload_adapter("c")
    with pytest.raises(ValueError, match="adapters must be a dict"):
        TurbomindEngineConfig(adapters=[adapter.path])
    adapter.merged.assert_greedy(PROMPT, generate(engine, PROMPT, adapter_name="a").token_ids, device)
