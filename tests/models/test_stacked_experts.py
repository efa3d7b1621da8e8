"""Quantised experts whose codes or scales are stacked. Each layout must equal its dequantised model."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from ml_dtypes import float8_e4m3fn
from safetensors.numpy import load_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from tests.support.against_transformers import assert_matches
from tests.support.checkpoints import save_tensors
from tests.support.families import CONFIGS, Saved, write_family
from tests.support.oracle import random_ids
from tests.support.quantized import block_fp8, encode, modelopt
from tests.support.serving import array_module, logits_of, open_engine
from tmcy.checkpoint import CheckpointError

QWEN = "qwen3-vl, experts"


def by_transformers(name, stack, scheme):
    """The stack's tensors by name, and the values that they stand for."""
    config = FineGrainedFP8Config(weight_block_size=scheme["weight_block_size"])
    tensors = Fp8Quantize(SimpleNamespace(quantization_config=config)).convert({name: torch.tensor(stack)})
    (_, codes), (scale_name, scales) = tensors.items()
    values = Fp8Dequantize(None).convert({"weight": codes, "weight_scale_inv": scales})["weight"]
    return {name: codes.view(torch.uint8).numpy().view(float8_e4m3fn), scale_name: scales.numpy()}, values.numpy()


def transposed(name, stack, scheme):
    """As in Qwen's FP8 release of Qwen3-VL."""
    tensors, values = by_transformers(name, stack, scheme)
    return {key: tensor.swapaxes(1, 2) for key, tensor in tensors.items()}, values


def only_scales_stacked(name, stack, scheme):
    """As transformers saves the families whose files have a weight for each expert."""
    tensors, values = by_transformers(name, stack, scheme)
    parent, _, kind = name.rpartition(".")
    projections = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
    for expert, codes in enumerate(tensors.pop(name)):
        for projection, rows in zip(projections, np.split(codes, len(projections)), strict=True):
            tensors[f"{parent}.{expert}.{projection}.weight"] = rows
    return tensors, values


def like_modelopt(name, stack, scheme):
    """gpt-oss's stacks are quantised whole, along their inputs, and then get their inputs first again."""

    def restacked(rows):
        return rows.reshape(len(stack), -1, rows.shape[1]).swapaxes(1, 2) if rows.ndim == 2 else rows

    tensors, values = encode(stack.swapaxes(1, 2).reshape(-1, stack.shape[1]), scheme)
    named = {name if suffix == "weight" else f"{name}_{suffix}": tensor for suffix, tensor in tensors.items()}
    return {key: restacked(tensor) for key, tensor in named.items()}, restacked(values)


CASES = {
    "fp8 block": (QWEN, block_fp8(), by_transformers),
    "fp8 block, transposed": (QWEN, block_fp8(), transposed),
    "fp8 block, only scales": (QWEN, block_fp8(), only_scales_stacked),
    "fp8, a scale for each expert": (QWEN, block_fp8(weight_block_size=None), by_transformers),
    "modelopt nvfp4": ("gpt-oss", modelopt("NVFP4"), like_modelopt),
    "modelopt fp8": ("gpt-oss", modelopt("FP8"), like_modelopt),
}


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Gives the quantised model, its tensors, and the directory of its dequantised equal."""

    def write(family, scheme, quantize, **sizes):
        config, plain, path = CONFIGS[family], tmp_path / "plain", tmp_path / "quantized"
        if family == QWEN:
            sizes = {"hidden_size": 384, "moe_intermediate_size": 256} | sizes
        resized = config | ({"text_config": config["text_config"] | sizes} if family == QWEN else sizes)
        monkeypatch.setitem(CONFIGS, family, resized)
        plain.mkdir()
        config = write_family(plain, family).config | {"quantization_config": scheme}
        values = load_file(plain / "model.safetensors")
        stored = dict(values)
        for name in [name for name in values if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
            tensors, values[name] = quantize(name, stored.pop(name), scheme)
            stored |= tensors
        save_tensors(plain, values)
        save_tensors(shutil.copytree(plain, path), stored)
        (path / "config.json").write_text(json.dumps(config))
        return Saved(path, config), stored, plain

    return write


@pytest.mark.parametrize("case", CASES)
def test_stacks_load_from_files_and_from_an_update(write, device, case):
    (model, tensors, plain), xp = write(*CASES[case]), array_module(device)
    bucket = {name: xp.asarray(t.view(np.uint8) if t.dtype == float8_e4m3fn else t) for name, t in tensors.items()}
    with open_engine(model, device) as loaded, open_engine(model, device, empty_init=True) as updated:
        assert_matches(loaded, plain, random_ids(40), 2, device)
        updated.update_weights(bucket)
        np.testing.assert_array_equal(logits_of(loaded, random_ids(30, 1)), logits_of(updated, random_ids(30, 1)))


@pytest.mark.parametrize("case", ["fp8 block, transposed", "modelopt nvfp4"])
def test_ranks_take_their_columns_of_a_stack(write, case):
    model, _, plain = write(*CASES[case])
    with open_engine(model, "cpu", tp=2) as engine:
        assert_matches(engine, plain, random_ids(40), 2, "cpu")


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("gpt-oss", {"hidden_size": 256, "intermediate_size": 256}),  # a block holds gates and ups in turn
        (QWEN, {"moe_intermediate_size": 192}),  # one holds the last gates and the first ups
        (QWEN, {"hidden_size": 192}),  # down_proj's scales are square, transposed or not
    ],
)
def test_stacked_scales_of_blocks_that_could_be_misread_are_refused(write, family, sizes):
    def quantize(name, stack, scheme):
        scales = np.ones((len(stack), *(-(-size // 128) for size in stack.shape[1:])), np.float32)
        return {name: stack.astype(float8_e4m3fn), f"{name}_scale_inv": scales}, stack

    model, _, _ = write(family, block_fp8(), quantize, **sizes)
    with pytest.raises(CheckpointError, match="_proj_scale_inv stacks the scales of 128×128 blocks"):
        open_engine(model, "cpu").close()


def test_too_few_scales_for_the_experts_are_refused(write):
    def quantize(name, stack, scheme):
        tensors, values = by_transformers(name, stack, scheme)
        return tensors | {f"{name}_scale_inv": tensors[f"{name}_scale_inv"][:3]}, values

    model, _, _ = write(QWEN, block_fp8(weight_block_size=None), quantize)
    with pytest.raises(CheckpointError, match=r"must hold one number, or 6, not shape \(3, 1, 1\)"):
        open_engine(model, "cpu").close()
