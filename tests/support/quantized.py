"""Writes a matrix in each checkpoint format, with none of tmcy's code, and says what it then stands for."""

from __future__ import annotations

from typing import Any

import numpy as np
from ml_dtypes import float4_e2m1fn, float8_e4m3fn

Encoded = tuple[dict[str, np.ndarray], np.ndarray]
"""The tensors by suffix, and the dequantised matrix."""


def awq(group: int = 128, **more: Any) -> dict[str, Any]:
    return {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm", "zero_point": True, **more}


def gptq(group: int = 128, **more: Any) -> dict[str, Any]:
    return {"quant_method": "gptq", "bits": 4, "group_size": group, "sym": False, "desc_act": False, **more}


def block_fp8(**more: Any) -> dict[str, Any]:
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128], **more}


def compressed(ignore: tuple[str, ...] = (), **weights: Any) -> dict[str, Any]:
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "symmetric": True} | weights
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized" if weights["type"] == "int" else "float-quantized",
        "quantization_status": "compressed",
        "ignore": ["lm_head", *ignore],
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": None}},
    }


def compressed_fp4(kind: str) -> dict[str, Any]:
    group = {"strategy": "tensor_group", "group_size": 16} if kind == "nvfp4" else {"group_size": 32}
    return compressed(type="float", **group) | {"format": f"{kind}-pack-quantized"}


def modelopt(algorithm: str, **more: Any) -> dict[str, Any]:
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"], **more}


def encode(matrix: np.ndarray, config: dict[str, Any]) -> Encoded:
    """`matrix` has the dtype that scales are to have."""
    method = config["quant_method"]
    if method == "awq":
        codes, zeros, scales, _, values = round_to_int4(matrix, config["group_size"])
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        return {"qweight": _words(codes.T, order), "qzeros": _words(zeros.T, order), "scales": scales.T}, values
    if method == "gptq":
        codes, zeros, scales, groups, values = round_to_int4(
            matrix, config["group_size"], config["sym"], config["desc_act"]
        )
        less = 0 if config.get("checkpoint_format") == "gptq_v2" else 0x11111111  # from whole words, as GPTQModel does
        bias = np.zeros(len(matrix), matrix.dtype)  # AutoGPTQ always writes one
        tensors = {"qweight": _words(codes).T, "qzeros": _words(zeros.T) - np.int32(less), "scales": scales.T}
        return tensors | {"g_idx": groups, "bias": bias}, values
    if config.get("quant_algo") == "NVFP4":
        codes, scales, factor, values = round_to_nvfp4(matrix)
        return {"weight": codes, "weight_scale": scales, "weight_scale_2": factor, "input_scale": factor}, values
    if config.get("format") == "nvfp4-pack-quantized":
        codes, scales, factor, values = round_to_nvfp4(matrix)
        tensors = {"weight_packed": codes, "weight_scale": scales}
        return tensors | dict.fromkeys(["weight_global_scale", "input_global_scale"], 1 / factor.reshape(1)), values
    if config.get("format") == "mxfp4-pack-quantized":
        exponents = np.floor(np.log2(np.abs(matrix.astype(np.float32)).reshape(len(matrix), -1, 32).max(axis=2))) - 2
        codes, values = _round_to_e2m1(matrix, 2**exponents)
        return {"weight_packed": codes, "weight_scale": (exponents + 127).astype(np.uint8)}, values
    if method == "compressed-tensors":
        return _encode_compressed(matrix, config["config_groups"]["group_0"]["weights"])
    if config.get("weight_block_size"):
        codes, scales, values = round_to_fp8(matrix, (128, 128))
        return {"weight": codes, "weight_scale_inv": scales}, values
    codes, scales, values = round_to_fp8(matrix, matrix.shape)
    if "weight_block_size" in config:  # transformers' own format, with one scale
        return {"weight": codes, "weight_scale_inv": scales.reshape(()), "activation_scale": scales.reshape(())}, values
    return {"weight": codes, "weight_scale": scales.reshape(()), "input_scale": np.ones((), np.float32)}, values


def round_to_int4(
    matrix: np.ndarray, size: int, symmetric: bool = False, shuffled: bool = False
) -> tuple[np.ndarray, ...]:
    """Codes, zeros, scales, each input's group, and the values. Matrices of one width are shuffled alike."""
    inputs, weights = matrix.shape[1], matrix.astype(np.float32)
    groups = np.arange(inputs, dtype=np.int32) // (size if size > 0 else inputs)
    if shuffled:
        groups = np.random.default_rng(inputs).permutation(groups)
    members = [weights[:, groups == group] for group in range(groups.max() + 1)]
    low = np.stack([columns.min(axis=1, initial=0) for columns in members], axis=1)
    high = np.stack([columns.max(axis=1, initial=0) for columns in members], axis=1)
    scales = (np.maximum(high, -low) / 7.5 if symmetric else (high - low) / 15).astype(matrix.dtype)
    steps = scales.astype(np.float32)
    zeros = np.full_like(steps, 8) if symmetric else np.rint(-low / steps).clip(0, 15)
    codes = (np.rint(weights / steps[:, groups]) + zeros[:, groups]).clip(0, 15)
    return codes.astype(int), zeros.astype(int), scales, groups, (codes - zeros[:, groups]) * steps[:, groups]


def round_to_fp8(matrix: np.ndarray, block: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Codes, scales and the values."""
    weights = matrix.astype(np.float32)
    starts = [np.arange(0, size, step) for size, step in zip(matrix.shape, block, strict=True)]
    scales = np.maximum.reduceat(np.maximum.reduceat(np.abs(weights), starts[0], 0), starts[1], 1) / np.float32(448)
    spread = scales.repeat(block[0], 0).repeat(block[1], 1)[: len(matrix), : matrix.shape[1]]
    codes = (weights / spread).clip(-448, 448).astype(float8_e4m3fn)
    return codes, scales, codes.astype(np.float32) * spread


def round_to_nvfp4(matrix: np.ndarray) -> tuple[np.ndarray, ...]:
    """Codes, e4m3 scales, the factor that multiplies those, and the values."""
    largest = np.abs(matrix.astype(np.float32)).reshape(len(matrix), -1, 16).max(axis=2)
    factor = np.array(largest.max() / (6 * 448), np.float32)
    scales = (largest / 6 / factor).clip(max=448).astype(float8_e4m3fn)
    codes, values = _round_to_e2m1(matrix, scales.astype(np.float32) * factor)
    return codes, scales, factor, values


def _round_to_e2m1(matrix: np.ndarray, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    spread = scales.repeat(matrix.shape[1] // scales.shape[1], axis=1)
    codes = (matrix.astype(np.float32) / spread).clip(-6, 6).astype(float4_e2m1fn)
    return codes.view(np.uint8)[:, ::2] | codes.view(np.uint8)[:, 1::2] << 4, codes.astype(np.float32) * spread


def _encode_compressed(matrix: np.ndarray, scheme: dict[str, Any]) -> Encoded:
    if scheme["type"] == "float":
        block = {"block": (128, 128), "channel": (1, matrix.shape[1]), "tensor": matrix.shape}[scheme["strategy"]]
        codes, scales, values = round_to_fp8(matrix, block)
        return {
            "weight": codes,
            "weight_scale": scales.reshape(1) if scheme["strategy"] == "tensor" else scales,
        }, values
    shuffled = scheme.get("actorder") == "group"
    codes, zeros, scales, groups, values = round_to_int4(
        matrix, scheme.get("group_size", -1), scheme["symmetric"], shuffled
    )
    tensors = {"weight_packed": _words(codes), "weight_scale": scales, "weight_shape": np.array(matrix.shape)}
    if not scheme["symmetric"]:
        tensors["weight_zero_point"] = _words(zeros.T).T
    if shuffled:
        tensors["weight_g_idx"] = groups
    return tensors, values


def _words(nibbles: np.ndarray, order: tuple[int, ...] = tuple(range(8))) -> np.ndarray:
    """Pack along the last axis: from its low end, a word has the elements of its eight in `order`."""
    eights = nibbles.reshape(len(nibbles), -1, 8)[..., order]
    return np.ascontiguousarray(eights[..., ::2] + 16 * eights[..., 1::2], np.uint8).view(np.int32)[..., 0]
