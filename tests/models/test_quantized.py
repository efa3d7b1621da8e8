"""Quantised weights and a quantised cache. Each format must equal dequantising it and running the plain model."""

import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.support.against_transformers import assert_matches
from tests.support.checkpoints import save_tensors, tiny_config
from tests.support.families import quantize, write_family
from tests.support.oracle import LOGIT_TOLERANCE, random_ids, to_numpy
from tests.support.quantized import (
    awq,
    block_fp8,
    compressed,
    compressed_fp4,
    encode,
    gptq,
    modelopt,
    round_to_fp8,
    round_to_int4,
)
from tests.support.serving import SMALL, array_module, generate, generate_all, logits_of, open_engine, submit
from tmcy import Status, TurboMind
from tmcy.backend.attention import AttentionShape
from tmcy.backend.select import open_device
from tmcy.models.config import read_config
from tmcy.models.weights.model_weights import ModelWeights

WIDE = {"hidden_size": 256, "intermediate_size": 384}
BF16 = {"torch_dtype": "bfloat16"}
FLOAT8 = {"type": "float", "num_bits": 8}
DOWN = "model.layers.1.mlp.down_proj"

CASES = {
    "awq 32": ("llama", awq(32), {}),
    "awq 64, biases": ("qwen2", awq(64), BF16),
    "awq 128, a short group": ("llama", awq(128), {}),
    "awq channel": ("llama", awq(-1), WIDE),
    "awq 256, a layer left out": ("llama", awq(256, modules_to_not_convert=["layers.0."]), WIDE),
    "gptq v1": ("llama", gptq(128), WIDE),
    "gptq v1, symmetric, channel": ("llama", gptq(-1, sym=True, desc_act=True), {}),
    "gptq v1, desc_act": ("qwen2", gptq(32, desc_act=True), {}),
    "gptq v2, desc_act": ("llama", gptq(128, desc_act=True, checkpoint_format="gptq_v2"), WIDE | BF16),
    "compressed int4": ("qwen3", compressed(group_size=128), WIDE | BF16),
    "compressed int4, zeros, actorder": ("llama", compressed(group_size=64, symmetric=False, actorder="group"), {}),
    "compressed int4, channel": ("llama", compressed(strategy="channel", symmetric=False), {}),
    "fp8 block": ("qwen3", block_fp8(), WIDE | BF16),
    "fp8 block, partial blocks": ("llama", block_fp8(), {"num_key_value_heads": 1}),
    "fp8 tensor": ("llama", {"quant_method": "fp8", "activation_scheme": "static"}, WIDE),
    "compressed fp8 channel": ("llama", compressed(**FLOAT8, strategy="channel"), BF16),
    "compressed fp8 tensor": ("llama", compressed(**FLOAT8, strategy="tensor"), {}),
    "compressed fp8 block": ("llama", compressed(**FLOAT8, strategy="block", block_structure=[128, 128]), WIDE),
    "compressed nvfp4": ("qwen3", compressed_fp4("nvfp4"), BF16),
    "compressed mxfp4": ("llama", compressed_fp4("mxfp4"), {}),
    "modelopt nvfp4 experts": ("qwen3_moe", modelopt("NVFP4"), {}),
    "modelopt fp8": ("llama", modelopt("FP8"), WIDE),
    "awq experts": ("mixtral", awq(64, modules_to_not_convert=[]), {}),
    "gptq experts, shared": ("qwen2_moe", gptq(128, sym=True), {}),
    "fp8 experts": ("qwen3_moe", block_fp8(modules_to_not_convert=["lm_head", "mlp.gate"]), {}),
}


def plain_copy(model, directory):
    config = {key: value for key, value in model.config.items() if key != "quantization_config"}
    (directory / "config.json").write_text(json.dumps(config))
    save_tensors(directory, model.tensors)
    return directory


def rounded(model, quantization, block=(128, 128)):
    """The oracle for a model that is quantised at load."""

    def values(matrix):
        matrix = matrix.astype(np.float16)
        return round_to_int4(matrix, 128)[-1] if quantization == "int4" else round_to_fp8(matrix, block)[-1]

    return replace(model, tensors={n: values(t) if "_proj.weight" in n else t for n, t in model.tensors.items()})


def assert_runs(engine, oracle, device):
    np.testing.assert_allclose(
        logits_of(engine, random_ids(70)), oracle.logits(random_ids(70)), atol=LOGIT_TOLERANCE[device]
    )


def distance(logits, exact):
    return np.sqrt(np.mean((logits - exact) ** 2))


@pytest.mark.parametrize("case", CASES)
def test_a_format_equals_its_dequantised_model(make_checkpoint, tmp_path, device, case):
    family, scheme, changes = CASES[case]
    model = make_checkpoint(family, quantization_config=scheme, **changes)
    with open_engine(model, device, max_prefill_token_num=90) as engine:  # longer FP8 steps round activations too
        assert_matches(engine, plain_copy(model, tmp_path), random_ids(200), 6, device)


@pytest.mark.parametrize("library", ["modelopt", "compressed-tensors"])
def test_a_checkpoint_may_mix_nvfp4_fp8_and_plain_modules(tiny, tmp_path, device, library):
    """The FFNs are NVFP4, and the second layer's attention is FP8. ModelOpt's record lies beside config.json."""
    config, fp8 = dict(tiny.config), compressed(**FLOAT8, strategy="tensor")
    if library == "modelopt":
        schemes = modelopt("NVFP4"), modelopt("FP8")
        layers = {f"model.layers.{i}.mlp": {"quant_algo": "NVFP4", "group_size": 16} for i in range(2)}
        layers |= {f"model.layers.{i}.self_attn.{name}_proj": {"quant_algo": "FP8"} for name in "qkvo" for i in (0, 1)}
        record = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers, "exclude_modules": ["*.0.self_attn*"]}
        (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": record}))
    else:
        schemes = compressed_fp4("nvfp4"), fp8
        groups = [scheme["config_groups"]["group_0"] | {"format": scheme["format"]} for scheme in schemes]
        groups = {"all": groups[0], "attention": groups[1] | {"targets": ["re:.*self_attn"]}}
        mixed = {"format": "mixed-precision", "config_groups": groups, "ignore": [r"re:.*\.0\.self_attn"]}
        config["quantization_config"] = fp8 | mixed
    stored, values = {}, dict(tiny.tensors)
    for name, tensor in tiny.tensors.items():
        parts = {"weight": tensor}
        if ".mlp." in name or ".1.self_attn." in name:
            parts, values[name] = encode(tensor, schemes["self_attn" in name])
        stored |= {name.removesuffix("weight") + suffix: part for suffix, part in parts.items()}
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_tensors(tmp_path, stored)
    with open_engine(replace(tiny, path=tmp_path), device) as engine:
        assert_runs(engine, replace(tiny, tensors=values), device)


@pytest.mark.parametrize(
    ("scheme", "tp"),
    [
        (modelopt("NVFP4"), 1),
        (compressed_fp4("nvfp4"), 2),
        (compressed(**FLOAT8, strategy="channel"), 1),
        (compressed(group_size=64, symmetric=False, actorder="group"), 1),
        (block_fp8(), 2),
        (awq(64), 2),
    ],
)
def test_a_quantised_head_is_expanded_as_it_loads(make_checkpoint, tmp_path, device, scheme, tp):
    """The vocabulary ends inside a block of scales, and so does the first rank's share of it."""
    plain, scheme = make_checkpoint("llama", vocab_size=600, head_dim=128, **WIDE), scheme | {"ignore": []}
    stored, values = {}, dict(plain.tensors)
    for name, tensor in plain.tensors.items():
        parts = {"weight": tensor}
        if name.endswith(("_proj.weight", "lm_head.weight")):
            parts, values[name] = encode(tensor, scheme)
        stored |= {name.removesuffix("weight") + suffix: part for suffix, part in parts.items()}
    (tmp_path / "config.json").write_text(json.dumps(plain.config | {"quantization_config": scheme}))
    save_tensors(tmp_path, stored)
    with open_engine(replace(plain, path=tmp_path), device, tp=tp if device == "cpu" else 1) as engine:
        assert_runs(engine, replace(plain, tensors=values), device)


def test_a_quantised_router_is_expanded_as_it_loads(tmp_path, device):
    (source := tmp_path / "source").mkdir()
    scheme, also = modelopt("NVFP4", ignore=["*in_proj_a", "*in_proj_b"]), ("mlp.gate", "shared_expert_gate")
    model, plain = quantize(write_family(source, "qwen3.5-moe, text"), scheme, tmp_path, also)
    with open_engine(model, device) as engine:
        assert_matches(engine, plain, random_ids(40), 2, device)


@pytest.mark.parametrize(("quantization", "changes"), [("int4", {}), ("fp8", WIDE)])
def test_quantising_at_load_rounds_to_nearest_a_few_matrices_at_a_time(
    make_checkpoint, device, monkeypatch, quantization, changes
):
    model = make_checkpoint(**changes)
    monkeypatch.setattr("tmcy.checkpoint.packing.STAGING_BYTES", 1)
    with open_engine(model, device, quantization=quantization) as engine:
        assert_runs(engine, rounded(model, quantization), device)
        requests = [(random_ids(3 + i, i), {"max_new_tokens": 10 + i}) for i in range(5)]
        for (prompt, _), output in zip(requests, generate_all(engine, requests), strict=True):
            rounded(model, quantization).assert_greedy(prompt, output.token_ids, device)
        assert engine.get_schedule_metrics(0).graph_replays > 0


def test_fp8_matrices_that_start_inside_a_block_get_a_scale_for_each_row(make_checkpoint, device):
    model = make_checkpoint(hidden_size=192, num_key_value_heads=1)
    by_rows, by_blocks = rounded(model, "fp8", (1, 128)).tensors, rounded(model, "fp8").tensors
    alone = ("o_proj", "down_proj")  # the others are stacked
    tensors = {name: (by_blocks if any(part in name for part in alone) else by_rows)[name] for name in model.tensors}
    with open_engine(model, device, quantization="fp8") as engine:
        assert_runs(engine, replace(model, tensors=tensors), device)


def test_a_long_fp8_prefill_loses_no_more_on_activations_than_on_weights(make_checkpoint, device):
    model, prompt = make_checkpoint(**WIDE), random_ids(700)
    expected = rounded(model, "fp8").logits(prompt)
    with open_engine(model, device, quantization="fp8", max_prefill_token_num=1024) as engine:
        assert distance(logits_of(engine, prompt), expected) < 1.25 * distance(expected, model.logits(prompt))


@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.parametrize("case", ["gptq v1, desc_act", "fp8 experts"])
def test_quantised_weights_and_cache_come_back_from_sleep(make_checkpoint, device, case, level):
    family, scheme, changes = CASES[case]
    with open_engine(make_checkpoint(family, quantization_config=scheme, **changes), device, quant_policy=8) as engine:
        before = generate(engine, random_ids(40), logprobs=2).logprobs
        engine.sleep(0, level)
        engine.wake_up(0)
        assert generate(engine, random_ids(40), logprobs=2).logprobs == before


def test_an_update_is_quantised_like_the_checkpoint(tiny, make_checkpoint, device):
    newer, xp = make_checkpoint(seed=1), array_module(device)
    with open_engine(tiny, device, quantization="int4") as engine:
        engine.update_weights({name: xp.asarray(tensor.T.copy()).T for name, tensor in newer.tensors.items()})
        assert_runs(engine, rounded(newer, "int4"), device)


@pytest.mark.parametrize("scheme", [awq(64), gptq(32, desc_act=True)], ids=["awq", "desc_act"])
def test_an_empty_engine_is_filled_with_quantised_tensors_module_by_module(make_checkpoint, device, scheme):
    model, xp = make_checkpoint(quantization_config=scheme), array_module(device)
    tensors = {name: xp.asarray(tensor) for name, tensor in load_file(model.path / "model.safetensors").items()}
    last = {name: tensors.pop(name) for name in list(tensors) if name.startswith(DOWN)}
    with open_engine(model, device, empty_init=True) as engine:
        engine.update_weights(tensors)
        with pytest.raises(ValueError, match=f"must also hold {DOWN}.scales"):
            engine.update_weights({name: tensor for name, tensor in last.items() if "scales" not in name})
        refused = submit(engine, [5])
        assert refused.wait(60) == Status.INACTIVE
        assert f"{DOWN}.qweight" in refused.error
        engine.update_weights(last)
        assert_runs(engine, model, device)


def test_weights_can_be_edited_before_they_are_quantised_and_the_files_stay(tiny, device):
    files = (tiny.path / "model.safetensors").read_bytes()
    with TurboMind(tiny.path, SMALL | {"device": device, "quantization": "int4"}) as engine:
        engine.create_weights(0)
        engine.get_weights(0)[f"{DOWN}.weight"][...] *= -2
        engine.process_weights(0)
        engine.create_engine(0)
        edited = replace(tiny, tensors=tiny.tensors | {f"{DOWN}.weight": -2 * tiny.tensors[f"{DOWN}.weight"]})
        assert_runs(engine, rounded(edited, "int4"), device)
        assert f"{DOWN}.weight" not in engine.get_weights(0)
    assert (tiny.path / "model.safetensors").read_bytes() == files


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe"])
def test_experts_take_the_state_dict_of_transformers(make_checkpoint, device, family):
    from transformers import AutoModelForCausalLM

    newer = make_checkpoint(family, seed=1)
    with open_engine(newer, device) as fresh, open_engine(make_checkpoint(family), device, empty_init=True) as engine:
        engine.update_weights(AutoModelForCausalLM.from_pretrained(newer.path).state_dict())
        np.testing.assert_array_equal(logits_of(engine, random_ids(30)), logits_of(fresh, random_ids(30)))


@pytest.mark.parametrize("case", ["awq experts", "fp8 block"])
def test_random_weights_need_only_the_config(make_checkpoint, tmp_path, device, case):
    family, scheme, changes = CASES[case]
    model = replace(make_checkpoint(family, quantization_config=scheme, **changes), path=tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(model.config))
    with open_engine(model, device, load_format="random") as engine:
        logits = logits_of(engine, random_ids(30))
    assert logits.std() == pytest.approx(0.02 * model.config["hidden_size"] ** 0.5, rel=0.1)


@pytest.mark.parametrize("outliers", [False, True], ids=["even keys", "outlier keys"])
@pytest.mark.parametrize("bits", [8, 4])
def test_a_quantised_cache_loses_what_rounding_each_head_loses(tiny, device, bits, outliers):
    gain = np.where((np.arange(256) % 32 == 7) & outliers, 8, 1).astype(np.float32)[:, None]
    tensors = dict(tiny.tensors)
    for layer in range(2):  # one rotating pair of each key grows, and that of the query shrinks to match
        name = f"model.layers.{layer}.self_attn.%s_proj.weight"
        tensors |= {name % "k": tensors[name % "k"] * gain[:128], name % "q": tensors[name % "q"] / gain}
    prompt = random_ids(150)
    with open_engine(tiny, device, quant_policy=bits, max_prefill_token_num=100) as engine:
        engine.update_weights(tensors)
        output = generate(engine, prompt, 100, output_logits="all")
    ids, logits = prompt + output.token_ids[:-1], to_numpy(output.tensors["logits"])
    exact, expected = tiny.logits(ids), replace(tiny, tensors=tensors, kv_bits=bits).logits(ids)
    for rows in slice(150), slice(150, None):  # prefill, and decode
        assert distance(logits[rows], exact[rows]) == pytest.approx(distance(expected[rows], exact[rows]), rel=0.2)


@pytest.mark.gpu
@pytest.mark.parametrize(("quantization", "bits"), [("fp8", 8), ("int4", 4)])
def test_quantising_shrinks_the_weights_and_the_cache(tmp_path, quantization, bits):
    (tmp_path / "config.json").write_text(json.dumps(tiny_config(hidden_size=2048, intermediate_size=8192)))
    device = open_device("cuda")

    def sizes(**options):
        config = read_config(tmp_path, **options)
        heads = AttentionShape(config.shape.dtype, 1, 1, 64, 64, config.shape.kv_bits)
        return np.array([ModelWeights.bytes_needed(config, device), device.kv_block_bytes(heads)])

    np.testing.assert_allclose(sizes(quantization=quantization, kv_bits=bits) / sizes(), bits / 16 + 0.03, atol=0.03)
