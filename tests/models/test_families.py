"""Families with structure of their own, from checkpoints that transformers saved, against transformers."""

import copy
import json
import logging
import shutil
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file
from transformers import AutoConfig

from tests.support.against_transformers import assert_matches, load_model
from tests.support.checkpoints import save_tensors
from tests.support.families import CONFIGS, Saved, quantize, write_family
from tests.support.oracle import random_ids
from tests.support.quantized import awq, block_fp8, compressed, gptq
from tests.support.serving import generate, logits_of, open_engine
from tmcy.checkpoint import CheckpointError
from tmcy.models.config import read_config
from tmcy.models.decoder import Decoder

ONE_OF_EACH = [name for name in CONFIGS if "," not in name and name not in ("phi-3.5", "mistral3")]
SCHEMES = {
    "phi-3": gptq(64),
    "phi-4-mini": block_fp8(),
    "granite": awq(64),
    "olmo3": compressed(type="float", num_bits=8, strategy="channel"),
    "smollm3": compressed(group_size=64, symmetric=False),
    "ministral3": block_fp8(weight_block_size=None, modules_to_not_convert=["model.vision_tower", "lm_head"]),
    "qwen3-vl": block_fp8(ignored_layers=["model.visual", "lm_head"]),
    "muse-glimmer": awq(64),
    "glm-4.5": gptq(64, sym=True),
    "glm-4.7-flash": awq(64),
    "deepseek-v3": block_fp8(),
    "qwen3.5": awq(64, modules_to_not_convert=["visual", "linear_attn.in_proj_b", "linear_attn.in_proj_a", "mtp"]),
    "qwen3.5-moe": gptq(64, sym=True, dynamic={"-:.*in_proj_[ab]$": {}, "-:.*mtp.*": {}, "-:.*visual.*": {}}),
    "qwen3-next": block_fp8(modules_to_not_convert=[f"model.layers.{i}.linear_attn.in_proj_ba" for i in (0, 2)]),
    "gemma3": awq(64),
    "gemma4-e2b": block_fp8(
        modules_to_not_convert=["per_layer_model_projection", "per_layer_input_gate", "per_layer_projection"]
    ),
    "gpt-oss": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]},
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda name, **options: write_family(tmp_path_factory.mktemp("family"), name, **options))


def test_a_skipped_module_is_found_under_any_spelling_of_the_decoder(saved, tmp_path):
    model, plain = quantize(saved("qwen3.5"), gptq(64, sym=True), tmp_path)
    tensors = load_file(model.path / "model.safetensors")
    save_tensors(
        model.path, {name.replace("language_model.", "language_model." * 3): tensors[name] for name in tensors}
    )
    with open_engine(model, "cpu") as engine:
        assert_matches(engine, plain, random_ids(40), 2, "cpu")


@pytest.mark.parametrize(
    ("name", "scheme"),
    [("qwen3.5", gptq(64, sym=True)), ("gemma4-e2b", awq(64)), ("gemma4-moe", block_fp8()), ("gpt-oss", awq(64))],
)
def test_what_a_quantiser_skipped_without_saying_so_stays_plain(saved, tmp_path, device, name, scheme):
    """These are DeltaNet's gates, the per-layer inputs' projections, and stacks of experts."""
    model, plain = quantize(saved(name), scheme, tmp_path)
    with open_engine(model, device) as engine:
        assert_matches(engine, plain, random_ids(40), 2, device)


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_match_through_chunked_prefill_and_decode(saved, device, name, caplog):
    model = saved(name, dtype="bfloat16" if name in ONE_OF_EACH[::2] else "float16")
    with caplog.at_level(logging.WARNING, "tmcy"), open_engine(model, device, max_prefill_token_num=150) as engine:
        assert not [record for record in caplog.records if record.name.startswith("tmcy.models")]
        assert_matches(engine, model.path, random_ids(200), 8, device)


@pytest.mark.parametrize("name", SCHEMES)
def test_a_quantised_release_equals_its_dequantised_model(saved, tmp_path, device, name):
    model, plain = quantize(saved(name), SCHEMES[name], tmp_path)
    with open_engine(model, device, max_prefill_token_num=90) as engine:  # longer FP8 steps round activations too
        assert_matches(engine, plain, random_ids(100), 3, device)


@pytest.mark.parametrize("tp", [2, 4])
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_ranks_give_the_logits_of_the_whole_model(saved, name, tp):
    with open_engine(saved(name), "cpu", tp=tp) as engine:
        assert_matches(engine, saved(name).path, random_ids(80), 2, "cpu")


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_quantising_at_load_changes_the_logits_a_little_on_one_rank_and_on_two(saved, name):
    prompt, rows = random_ids(40), []
    for options in {}, {"quantization": "fp8"}, {"quantization": "fp8", "tp": 2}:
        with open_engine(saved(name), "cpu", **options) as engine:
            rows.append(logits_of(engine, prompt))
    exact, *rounded = rows
    for logits in rounded:
        assert 0 < np.median(np.linalg.norm(logits - exact, axis=1) / np.linalg.norm(exact, axis=1)) < 0.25


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_trainers_state_dict_refills_an_engine_that_slept(saved, device, name):
    newer, prompt = saved(name, seed=1), random_ids(30)
    with open_engine(newer, device) as fresh, open_engine(saved(name), device, empty_init=True) as engine:
        engine.update_weights(load_file(saved(name).path / "model.safetensors"))
        engine.sleep(0, 2)
        engine.wake_up(0)
        engine.update_weights(load_model(newer.path, "float32").state_dict())
        np.testing.assert_array_equal(logits_of(engine, prompt), logits_of(fresh, prompt))


@pytest.mark.parametrize("tp", [1, 2])
def test_mxfp4_experts_are_sharded_and_take_their_own_values_back(saved, tmp_path, tp):
    model, plain = quantize(saved("gpt-oss"), SCHEMES["gpt-oss"], tmp_path)
    with open_engine(model, "cpu", tp=tp) as engine:
        assert_matches(engine, plain, random_ids(30), 2, "cpu")
        before = logits_of(engine, random_ids(30))
        for directory in plain, model.path:
            engine.update_weights(load_file(directory / "model.safetensors"))
            np.testing.assert_array_equal(logits_of(engine, random_ids(30)), before)


@pytest.mark.parametrize("name", ["granite", "muse-glimmer", "gemma3"])
@pytest.mark.parametrize("tp", [1, 2])
def test_input_embeddings_stand_where_inputs_embeds_do(saved, name, tp):
    prompt, rows = random_ids(12), np.random.default_rng(0).normal(0, 0.2, (4, 256 if name == "granite" else 128))
    model = load_model(saved(name).path, "float32")
    with torch.no_grad():
        embedded = model.get_input_embeddings()(torch.tensor([prompt]))
        embedded[0, 3:7] = torch.tensor(rows)
        expected = model(inputs_embeds=embedded).logits[0].numpy()
    with open_engine(saved(name), "cpu", tp=tp) as engine:
        given = {"input_embeddings": [rows.astype(np.float32)], "input_embedding_ranges": [(3, 7)]}
        np.testing.assert_allclose(logits_of(engine, prompt, **given), expected, atol=1e-3)


def test_longrope_shares_no_prefix_between_a_short_and_a_long_prompt(saved):
    model, prompt = saved("phi-3.5"), random_ids(200)
    with open_engine(model, "cpu") as fresh, open_engine(model, "cpu", enable_prefix_caching=True) as engine:
        generate(engine, prompt[:100], 1)
        rows = [generate(each, prompt, 1, output_logits="generation").tensors["logits"] for each in (engine, fresh)]
    np.testing.assert_allclose(*rows, atol=1e-4)


@pytest.mark.parametrize("async_", [0, 1])
def test_a_sequence_that_outgrows_longropes_short_factors_is_computed_anew(saved, async_):
    model, prompt = saved("phi-3.5"), random_ids(125)
    with open_engine(model, "cpu", async_=async_) as engine:
        output = generate(engine, prompt, 8, output_logits="generation", ignore_eos=True)
    reference = load_model(model.path, "float32")
    for count, logits in enumerate(output.tensors["logits"]):
        expected = reference(torch.tensor([prompt + output.token_ids[:count]])).logits[0, -1]
        np.testing.assert_allclose(logits, expected.detach(), atol=1e-3)
    assert output.metrics.preemptions == 0


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_that_transformers_has_saved_reads_the_same(tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name]))
    published = read_config(tmp_path).spec
    AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert read_config(tmp_path).spec == published


def test_the_draft_layer_of_glm_is_skipped_and_experts_may_be_stacked(saved, tmp_path, caplog):
    model, prompt = saved("glm-4.5"), random_ids(20)
    tensors = {name: tensor.numpy() for name, tensor in load_model(model.path, "float32").state_dict().items()}
    assert "model.layers.1.mlp.experts.gate_up_proj" in tensors
    save_tensors(tmp_path, tensors | {"model.layers.2.eh_proj.weight": np.ones((4, 4), np.float16)})
    shutil.copy(model.path / "config.json", tmp_path)
    with open_engine(model, "cpu") as separate, open_engine(Saved(tmp_path, model.config), "cpu") as stacked:
        np.testing.assert_array_equal(logits_of(stacked, prompt), logits_of(separate, prompt))
    assert "eh_proj" not in caplog.text


def test_latent_attention_refuses_a_quantised_cache(saved):
    with (
        pytest.raises(CheckpointError, match="quant_policy=8"),
        open_engine(saved("deepseek-v3"), "cpu", quant_policy=8),
    ):
        pass


def test_stacked_experts_may_be_transposed_as_in_the_files_of_qwen3_vl(saved, tmp_path, device):
    model, prompt = saved("qwen3-vl, experts"), random_ids(20)
    tensors = {name: tensor.numpy() for name, tensor in load_model(model.path, "float16").state_dict().items()}
    save_tensors(tmp_path, {name: t.swapaxes(1, 2) if ".experts." in name else t for name, t in tensors.items()})
    shutil.copy(model.path / "config.json", tmp_path)
    with open_engine(Saved(tmp_path, model.config), device) as engine:
        loaded = logits_of(engine, prompt)
        engine.update_weights(tensors)
        np.testing.assert_array_equal(logits_of(engine, prompt), loaded)


def test_overrides_reach_the_text_config_in_either_spelling(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["qwen3-vl"]))
    for overrides in {"num_hidden_layers": 1}, {"text_config": {"num_hidden_layers": 1}}:
        assert read_config(tmp_path, hf_overrides=overrides).layers == 1


@pytest.mark.parametrize("spelling", ["language_model.model", "model.language_model", "model"])
def test_a_module_is_left_unquantised_under_any_of_its_names(tmp_path, spelling):
    scheme = block_fp8(modules_to_not_convert=[f"{spelling}.layers.0"])
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["mistral3"] | {"quantization_config": scheme}))
    config = read_config(tmp_path)
    modules = [config.spec.names.spellings(f"language_model.model.layers.{i}.mlp.up_proj") for i in range(2)]
    assert [bool(config.quantization.encoding_of(*names)) for names in modules] == [False, True]


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("phi-3.5", {"rope_scaling": {"type": "longrope", "short_factor": [1.0]}}, "short_factor must list 48"),
        ("phi-3", {"rope_scaling": {"type": "default", "long_mscale": 1.2}}, "long_mscale"),
        ("phi-3", {"partial_rotary_factor": 0.01}, "partial_rotary_factor"),
        ("granite", {"sliding_window": 16}, "sliding_window is 16"),
        ("granite", {"num_local_experts": 4}, "num_local_experts"),
        ("olmo3", {"final_logit_softcapping": 30}, "final_logit_softcapping"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers must list 4"),
        ("mistral3", {"model_type": "mistral4"}, "model_type 'mistral4'"),
        ("mistral3", {"rope_parameters": {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ("muse-glimmer", {"layer_rope_theta": [1e4, 5e5, 0]}, "layer_rope_theta"),
        ("muse-glimmer", {"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ("muse-glimmer", {"hidden_activation": "relu"}, "hidden_activation 'relu'"),
        ("deepseek-v3", {"scoring_func": "softmax"}, "scoring_func 'softmax'"),
        ("deepseek-v3", {"moe_layer_freq": 2}, "moe_layer_freq 2"),
        ("glm-4.7-flash", {"num_key_value_heads": 2}, "num_key_value_heads"),
        ("glm-4.7-flash", {"mlp_layer_types": ["dense", "hashed"]}, "mlp_layer_types holds 'hashed'"),
        ("gemma3", {"final_logit_softcapping": 30}, "final_logit_softcapping"),
        ("gemma3, text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        ("gemma4", {"per_layer_config": {"2": {"intermediate_size": 64}}}, "'intermediate_size' cannot differ"),
        ("gpt-oss", {"swiglu_limit": 5}, "swiglu_limit 5"),
        ("glm-4.5", {"n_group": 3}, "n_group"),
        ("glm-4.5", {"n_group": 4, "topk_group": 1}, "topk_group"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, name, changes, named):
    config = CONFIGS[name]
    changes = {"text_config": config["text_config"] | changes} if "text_config" in config else changes
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    with pytest.raises(CheckpointError, match=f"config.json.*{named}"):
        read_config(tmp_path)


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 9) | st.floats() | st.sampled_from([10**12, "", "full_attention"]),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(["1", "full_attention"]), inner),
    max_leaves=4,
)


@settings(max_examples=600)
@given(name=st.sampled_from(list(CONFIGS)), value=JSON_VALUES, data=st.data())
def test_any_value_of_any_field_gives_a_model_or_a_checkpoint_error(tmp_path_factory, name, value, data):
    directory, config = tmp_path_factory.getbasetemp() / "any", copy.deepcopy(CONFIGS[name])
    directory.mkdir(exist_ok=True)
    text = config.get("text_config", config)
    fields = data.draw(st.sampled_from([config, text, text.get("rope_scaling") or text.get("rope_parameters") or text]))
    fields[data.draw(st.sampled_from([*fields, "layer_types", "per_layer_config", "rope_parameters"]))] = value
    (directory / "config.json").write_text(json.dumps(config))
    try:
        declared = Decoder.build(read_config(directory)).declared
    except CheckpointError as error:
        assert "config.json" in str(error)
    else:
        assert all(np.isfinite(values).all() for _, values in declared.constants)
