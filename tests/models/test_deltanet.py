"""What is particular to Qwen3.5 and Qwen3-Next. test_families.py has what they share with the other families."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from tests.support import families
from tests.support.against_transformers import assert_matches, load_model
from tests.support.checkpoints import save_tensors
from tests.support.families import CONFIGS, Saved, quantize, write_family
from tests.support.oracle import random_ids
from tests.support.quantized import awq, block_fp8, compressed
from tests.support.serving import generate, open_engine
from tmcy.checkpoint import CheckpointError
from tmcy.models.config import read_config
from tmcy.models.decoder import Decoder


@pytest.fixture
def write(tmp_path, monkeypatch):
    def write(name, **changes):
        monkeypatch.setitem(families.CONFIGS, name, CONFIGS[name] | changes)
        return write_family(tmp_path, name)

    return write


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("name", ["qwen3.5, text", "qwen3-next"])
def test_the_cpu_takes_any_sizes(write, name, tp):
    sizes = {"linear_key_head_dim": 24, "linear_value_head_dim": 40, "linear_conv_kernel_dim": 2}
    model = write(name, **sizes, linear_num_key_heads=3, linear_num_value_heads=9)
    with open_engine(model, "cpu", tp=tp, max_prefill_token_num=30) as engine:
        assert_matches(engine, model.path, random_ids(70), 2, "cpu")


def test_a_model_without_attention(write):
    model = write("qwen3.5, text", layer_types=["linear_attention"] * 3)
    with open_engine(model, "cpu") as engine:
        output = generate(engine, prompt := random_ids(70), 3, output_logits="all")
    expected = load_model(model.path, "float32")(torch.tensor([prompt + output.token_ids[:-1]]), use_cache=False)
    np.testing.assert_allclose(output.tensors["logits"], expected.logits[0].detach(), atol=1e-3)


@pytest.mark.parametrize(
    ("name", "scheme"),
    [("qwen3.5, text", awq(64)), ("qwen3.5, text", block_fp8()), ("qwen3-next", compressed(group_size=64))],
)
def test_the_gates_may_be_quantised_too(write, tmp_path, device, name, scheme):
    model, plain = quantize(write(name, linear_num_value_heads=8), scheme, tmp_path, ("_proj_a", "_proj_b", "_proj_ba"))
    with open_engine(model, device) as engine:
        assert_matches(engine, plain, random_ids(70), 2, device)


def test_quantising_at_load_leaves_the_gates_in_16_bits(write):
    declared = Decoder.build(read_config(write("qwen3.5, text").path, quantization="fp8")).declared
    packed = {rows.part.module.rpartition(".")[2] for matrix in declared.packed for rows in matrix.rows}
    assert {"in_proj_qkv", "in_proj_z", "out_proj"} <= packed and not {"in_proj_a", "in_proj_b"} & packed


def test_the_draft_layer_is_skipped_and_some_vectors_may_be_float32(write, tmp_path_factory, caplog):
    model, directory = write("qwen3.5-moe"), tmp_path_factory.mktemp("published")
    tensors = load_file(model.path / "model.safetensors")
    tensors |= {
        name: tensors[name].astype(np.float32) for name in tensors if name.endswith(("A_log", "attn.norm.weight"))
    }
    drafts = {f"mtp.{name}.weight": np.ones((4, 4), np.float16) for name in ("fc", "norm", "layers.0.mlp.gate")}
    save_tensors(directory, tensors | drafts)
    shutil.copy(model.path / "config.json", directory)
    with open_engine(Saved(directory, model.config), "cpu") as engine:
        assert_matches(engine, model.path, random_ids(20), 2, "cpu")
    assert "does not use" not in caplog.text


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"attn_output_gate": False}, "attn_output_gate"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type 'sigmoid'"),
        ({"hidden_act": "gelu_pytorch_tanh"}, "hidden_act 'gelu_pytorch_tanh'"),
        ({"linear_num_value_heads": 3}, "linear_num_value_heads 3"),
        ({"layer_types": ["sliding_attention"] * 3}, "layer_types holds 'sliding_attention'"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, changes, named):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["qwen3.5, text"] | changes))
    with pytest.raises(CheckpointError, match=f"config.json.*{named}"):
        read_config(tmp_path)
