import ml_dtypes
import numpy as np
import pytest

from tmcy.backend.model_ops import Activation, AddResidual, Gate, Linear, Norm, Normed, Store
from tmcy.backend.quantized import Fp4, Fp4Source, Fp8, Fp8Source, Int4, Int4Source, Nibbles

pytestmark = pytest.mark.gpu

TOKENS = [1, 9, 32, 33, 65, 96, 128, 129, 256, 259, 515]
AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)


def words(rng, *shape):
    return rng.integers(-(2**31), 2**31, shape, dtype=np.int32)


def int4_source(rig, rows, depth, group, style, order):
    """Returns a function of a side, since the strides of the views matter."""
    groups = -(-depth // group)
    scales = np.abs(rig.normal(groups, rows, mean=0.2 * depth**-0.5, std=0.02 * depth**-0.5))
    codes = words(rig.rng, depth, rows // 8) if style == "awq" else words(rig.rng, depth // 8, rows)
    zeros = words(rig.rng, groups, rows // 8)

    def source(side):
        if style == "awq":
            parts = Nibbles(side.put(codes).T, 0, AWQ_PLACES), Nibbles(side.put(zeros).T, 0, AWQ_PLACES)
        else:
            parts = (
                Nibbles(side.put(codes).T, 1),
                Nibbles(side.put(zeros).T, 0, offset=0x11111111) if style == "gptq" else None,
            )
        return Int4Source(parts[0], side.put_exact(scales).T, parts[1], group, side.put(order))

    return source


def fp8_source(rig, rows, depth, block):
    block = tuple(size or whole for size, whole in zip(block, (rows, depth), strict=True))
    values = rig.rng.normal(0, 100, (rows, depth)) * rig.rng.choice([1, 1e-4], (rows, depth), p=[0.9, 0.1])
    codes = values.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    scales = rig.rng.uniform(0.005, 0.015, (-(-rows // block[0]), -(-depth // block[1]))) * depth**-0.5
    return lambda side: Fp8Source(side.put(codes), side.put_exact(scales.astype(np.float32)), block)


def fp4_source(rig, rows, depth):
    codes = rig.rng.integers(256, size=(2 * rows, depth // 2), dtype=np.uint8)
    exponents = rig.rng.integers(118, 122, (rows, depth // 32), dtype=np.uint8)
    return lambda side: Fp4Source(side.put(codes)[::2], side.put(exponents))


def nvfp4_source(rig, rows, depth, divides):
    """The tensor's scale is a power of two, so that the GPU's 16-bit scales are exact."""
    codes = rig.rng.integers(256, size=(rows, depth // 2), dtype=np.uint8)
    scales = rig.rng.uniform(10, 448, (rows, depth // 16)).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    factor = np.float32([[2.0**14 if divides else 2.0**-14]])
    return lambda side: Fp4Source(side.put(codes), side.put(scales), side.put_exact(factor), divides)


def plain_source(rig, rows, depth):
    values = rig.normal(rows, depth, std=depth**-0.5)
    values[3, :128] = 0
    return lambda side: side.put(values)


def shuffled(depth):
    return np.random.default_rng(1).permutation(depth).astype(np.int32)


CASES = {
    "awq": (Int4(128), 1152, lambda *size: int4_source(*size, 128, "awq", None)),
    "gptq-32": (Int4(32), 576, lambda *size: int4_source(*size, 32, "gptq", None)),
    "symmetric-channel": (Int4(128), 576, lambda *size: int4_source(*size, 576, "symmetric", None)),
    "reordered-64": (Int4(64, reordered=True), 384, lambda *size: int4_source(*size, 64, "gptq", shuffled(384))),
    "rounded-int4": (Int4(64), 192, plain_source),
    "mxfp4": (Fp4(32), 576, fp4_source),
    "rounded-fp4": (Fp4(32), 192, plain_source),
    "nvfp4": (Fp4(16), 576, lambda *size: nvfp4_source(*size, divides=False)),
    "nvfp4-dividing": (Fp4(16), 128, lambda *size: nvfp4_source(*size, divides=True)),
    "rounded-nvfp4": (Fp4(16), 192, plain_source),
    "fp8-block": (Fp8(128), 1152, lambda *size: fp8_source(*size, (128, 128))),
    "fp8-channel": (Fp8(1), 384, lambda *size: fp8_source(*size, (1, None))),
    "fp8-tensor": (Fp8(128), 576, lambda *size: fp8_source(*size, (None, None))),
    "rounded-fp8": (Fp8(128), 192, plain_source),
    "rounded-fp8-rows": (Fp8(1), 256, plain_source),
}


@pytest.mark.parametrize("case", CASES)
def test_every_product_equals_that_of_the_dequantised_matrix(rig, case):
    format, depth, make_source = CASES[case]
    first, second = make_source(rig, 256, depth), make_source(rig, 128, depth)
    x, residual, bias = rig.normal(max(TOKENS), depth), rig.normal(max(TOKENS), 384), rig.normal(384)
    norm = Norm(rig.normal(depth, mean=1, std=0.1), 1e-5)

    def run(side):
        ops = side.model_ops((384, depth, format), (192, 192), hidden=384, max_tokens=len(x))
        weight = side.device.quantized(format, (384, depth), side.model_dtype, side.arena)
        side.device.pack(second(side), out=weight, first_row=256)
        side.device.pack(first(side), out=weight)
        inputs, gamma, biased, results = side.put(x), side.put(norm), Linear(weight, side.put(bias)), []
        copy = side.identity(192)
        for tokens in TOKENS:
            outs = side.nans(tokens, 384), side.put(residual[:tokens]), side.nans(tokens, 192)
            ops.project(inputs[:tokens], biased, Store(outs[0]))
            ops.project(inputs[:tokens], Linear(weight), AddResidual(outs[1]))
            gate = Gate(Activation.SILU, side.nans(tokens, 384))
            ops.project(ops.project(Normed(inputs[:tokens], gamma), Linear(weight), gate), copy, Store(outs[2]))
            results.append([side.get(out) for out in outs])
        return results

    for tokens, got, want in zip(TOKENS, *rig.both(run), strict=True):
        # On FP8 tensor cores the inputs are rounded as well, to three bits.
        coded = isinstance(format, Fp8) and tokens > 96 and depth % 128 == 0 and rig.gpu.device.launcher.target.hopper
        for got_one, want_one, slack in zip(got, want, (4, 4, 32), strict=True):
            rig.assert_close(got_one, want_one, slack=slack * (2.0**-4 / rig.eps if coded else 1))
            assert np.linalg.norm(got_one - want_one) < (0.06 if coded else 2 * rig.eps) * np.linalg.norm(want_one)


@pytest.mark.parametrize(("intermediate", "down_format"), [(384, Fp8(128)), (192, Fp8(128)), (384, None)])
def test_a_gated_value_feeds_the_down_product_in_any_format(rig, intermediate, down_format):
    hidden, counts = 256, (5, 96, 97, 128, 259)
    x, norm = rig.normal(max(counts), hidden), Norm(rig.normal(hidden, mean=1, std=0.1), 1e-5)
    matrices = [(Fp8(128), 2 * intermediate, hidden), (down_format, hidden, intermediate)]
    matrices = [(format, plain_source(rig, rows, depth)) for format, rows, depth in matrices]

    def linear(side, format, source):
        weight = values = source(side)
        if format:
            weight = side.device.quantized(format, values.shape, side.model_dtype, side.arena)
            side.device.pack(values, out=weight)
        return Linear(weight)

    def run(side):
        shapes = (2 * intermediate, hidden, Fp8(128)), (hidden, intermediate, down_format)
        ops = side.model_ops(*shapes, hidden=hidden, max_tokens=len(x))
        (gate_up, down), gamma, results = [linear(side, *matrix) for matrix in matrices], side.put(norm), []
        for tokens in counts:
            for inputs in x[:tokens], -x[:tokens]:  # the second must not reuse the first's
                gate = Gate(Activation.SILU, side.nans(tokens, 2 * intermediate))
                gated = ops.project(Normed(side.put(inputs), gamma), gate_up, gate)
                results.append(side.get(ops.project(gated, down, Store(side.nans(tokens, hidden)))))
        return results

    for got, want in zip(*rig.both(run), strict=True):
        coded = len(got) > 96 and rig.gpu.device.launcher.target.hopper
        errors = np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)
        assert errors.max() < (0.1 if coded else 4 * rig.eps)


def test_a_source_of_the_wrong_kind_or_place_is_refused(untyped_rig):
    side = untyped_rig.gpu
    weight = side.device.quantized(Int4(), (128, 128), side.model_dtype, side.arena)
    with pytest.raises(TypeError, match="Fp8Source"):
        side.device.pack(fp8_source(untyped_rig, 128, 128, (128, 128))(side), out=weight)
    with pytest.raises(ValueError, match="at row 64"):
        side.device.pack(side.nans(128, 128), out=weight, first_row=64)
