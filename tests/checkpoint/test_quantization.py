"""Which quantised checkpoints are taken, and how the others are refused. tests/models runs the former."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.support.checkpoints import save_tensors, tiny_config
from tests.support.quantized import awq, block_fp8, compressed, compressed_fp4, gptq, modelopt
from tmcy.backend.reference.device import ReferenceDevice
from tmcy.checkpoint import CheckpointError
from tmcy.models.config import read_config
from tmcy.models.weights.model_weights import ModelWeights

KEYS = "model.layers.1.self_attn.k_proj"


def allocate(directory, config, **options):
    (directory / "config.json").write_text(json.dumps(config))
    cpu = ReferenceDevice()
    return ModelWeights(read_config(directory, **options), cpu, cpu.arena())


def load(directory, config, tensors):
    save_tensors(directory, tensors)
    weights = allocate(directory, config)
    weights.load(directory)
    weights.process()
    return weights


@pytest.mark.parametrize(
    ("scheme", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes'"),
        ({"bits": 4}, "quant_method None"),
        (awq(bits=3), "bits 3"),
        (awq(version="GEMV"), "version 'gemv'"),
        (awq(zero_point=False), "zero_point False"),
        (awq(48), "group_size 48"),
        (awq(modules_to_not_convert="lm_head"), "modules_to_not_convert must be a list"),
        (awq(modules_to_not_convert=["k_proj"]), "covers model.layers.0.self_attn.q_proj and not .*k_proj"),
        (gptq(bits=8), "bits 8"),
        (gptq(checkpoint_format="marlin"), "checkpoint_format 'marlin'"),
        (gptq(lm_head=True), "lm_head True"),
        (gptq(dynamic={".*mlp.*": {"bits": 8}}), "dynamic"),
        (block_fp8(weight_block_size=[64, 64]), r"weight_block_size \[64, 64\]"),
        (block_fp8(fmt="e5m2"), "fmt 'e5m2'"),
        (modelopt("NVFP4_AWQ"), "quant_algo 'nvfp4_awq'"),
        (modelopt("NVFP4", group_size=32), "group_size 32"),
        (
            modelopt(
                "MIXED_PRECISION", quantized_layers={KEYS: {"quant_algo": "FP8"}, "model": {"quant_algo": "NVFP4"}}
            ),
            "different formats",
        ),
        (compressed_fp4("mxfp4") | {"format": "nvfp4-pack-quantized"}, "group_size 32"),
        (compressed(num_bits=8), "num_bits 8"),
        (compressed(type="float", strategy="tensor_group"), "num_bits 4"),
        (compressed(strategy="tensor"), "strategy 'tensor'"),
        (compressed(("re:(",), group_size=128), "pattern for modules is not valid"),
        (compressed(group_size=128) | {"format": "marlin-24"}, "format 'marlin-24'"),
        (compressed(group_size=128) | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (compressed(group_size=128) | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
    ],
)
def test_an_unsupported_variant_is_refused_by_its_field(tmp_path, scheme, named):
    with pytest.raises(CheckpointError, match=f"quantization_config.*{named}"):
        allocate(tmp_path, tiny_config(quantization_config=scheme))


@pytest.mark.parametrize(
    ("config", "options", "named"),
    [
        (tiny_config("mixtral", quantization_config=gptq(desc_act=True)), {}, "desc_act.* mixture of experts"),
        (tiny_config("mixtral", num_experts_per_tok=5), {}, "num_experts_per_tok 5 exceeds num_local_experts 4"),
        (tiny_config(quantization_config=awq()), {"quantization": "fp8"}, r"already quantised \(awq\)"),
        (tiny_config(quantization_config=awq()), {"model_format": "gptq"}, "model_format is 'gptq'.* 'awq'"),
        (tiny_config(intermediate_size=200), {"quantization": "int4"}, "gate_proj .* multiples of 64"),
    ],
)
def test_what_does_not_go_together_is_refused(tmp_path, config, options, named):
    with pytest.raises(CheckpointError, match=named):
        allocate(tmp_path, config, **options)


@pytest.mark.parametrize(
    "scheme",
    [
        awq(modules_to_not_convert=["down_proj", "mlp.gate"]),
        block_fp8(ignored_layers=["lm_head", "model.layers.0.mlp.down_proj", "model.layers.1.mlp.down_proj"]),
        gptq(dynamic={r"-:.*\.down_proj": {}}),
        gptq(modules_in_block_to_quantize=[["self_attn.[qkv]_proj", "self_attn.o_proj"], ["gate_proj", "up_proj"]]),
        compressed(("re:.*down_proj$",), group_size=128),
    ],
)
def test_each_format_can_leave_modules_in_16_bits(tmp_path, scheme):
    named = allocate(tmp_path, tiny_config(quantization_config=scheme)).named
    assert [name for name in named if "_proj" in name] == [f"model.layers.{i}.mlp.down_proj.weight" for i in range(2)]


@pytest.mark.parametrize(
    ("desc_act", "groups", "named"),
    [
        (False, np.arange(128)[::-1] // 32, "g_idx reorders the inputs, but the config has no desc_act"),
        (True, np.arange(128) // 32, "q_proj and .*k_proj are one matrix here, so their g_idx must be equal"),
        (True, np.arange(128) // 40, "g_idx does not give each group 32 inputs"),
    ],
)
def test_group_indices_that_cannot_be_honoured_are_refused(make_checkpoint, tmp_path, desc_act, groups, named):
    model = make_checkpoint(quantization_config=gptq(32, desc_act=desc_act))
    tensors = load_file(model.path / "model.safetensors")
    changed = tensors | {f"{KEYS}.g_idx": groups.astype(np.int32)}
    with pytest.raises(CheckpointError, match=named):
        load(tmp_path, model.config, changed)
    with pytest.raises(CheckpointError, match=named):
        load(tmp_path, model.config, tensors).update({name: changed[name] for name in changed if KEYS in name})


@pytest.mark.parametrize(
    ("scheme", "word", "zeros"),
    [
        (gptq(), 0xEEEEEEEF, [0] * 8),
        (gptq(), 0x77777777, [8] * 8),
        (gptq(), 0x0E3FDF6F, [0, 8, 0, 15, 0, 5, 15, 1]),
        (gptq(checkpoint_format="gptq_v2"), 0x1F50F080, [0, 8, 0, 15, 0, 5, 15, 1]),
        (gptq(checkpoint_format="gptq_v2"), 0xFFFFFFFF, [15] * 8),
    ],
)
def test_the_version_of_gptq_decides_what_a_stored_zero_point_means(make_checkpoint, tmp_path, scheme, word, zeros):
    model = make_checkpoint(quantization_config=scheme)
    tensors = load_file(model.path / "model.safetensors")
    for suffix, value in ("qzeros", np.uint32(word).view(np.int32)), ("qweight", 0x33333333), ("scales", 0.5):
        tensors[f"{KEYS}.{suffix}"] = np.full_like(tensors[f"{KEYS}.{suffix}"], value)
    values = load(tmp_path, model.config, tensors).decoder.branches[2].block.qkv.weight.arrays[0]
    np.testing.assert_array_equal(values[256:384].T, np.tile((3 - np.array(zeros)) * 0.5, (128, 16)))


def test_tensors_that_belie_the_config_are_named(make_checkpoint, tmp_path, tiny):
    tensors = load_file(make_checkpoint(quantization_config=awq(64)).path / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"q_proj.scales .* shape \(2, 256\); the config says \(4, 256\)"):
        load(tmp_path, tiny_config(quantization_config=awq(32)), tensors)
    with pytest.raises(CheckpointError, match="lacks model.layers.0.self_attn.q_proj.qweight"):
        load(tmp_path, tiny_config(quantization_config=awq(64)), tiny.tensors)
