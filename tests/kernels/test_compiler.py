"""These need NVRTC, and no GPU."""

import logging
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import ml_dtypes
import numpy as np
import pytest

from tmcy.backend.attention import AttentionShape, QkvLayout
from tmcy.backend.gpu import attention_tiling, compiler, deltanet, variants
from tmcy.backend.gpu.arguments import ArgumentLayout, kernel_structs
from tmcy.backend.gpu.compiler import SOURCES, CompileError, Target, Variant, compile_variant
from tmcy.backend.gpu.invariant import tiling as invariant
from tmcy.backend.gpu.invariant.attention_tiling import invariant_tiling
from tmcy.backend.gpu.kernel_format import KernelFormat
from tmcy.backend.gpu.latent_tiling import latent_tiling
from tmcy.backend.gpu.persistent_tiling import PersistentTiling
from tmcy.backend.gpu.portable_tiling import PORTABLE_BLOCK_MS, Card, portable_tiling
from tmcy.backend.gpu.tiling import HOPPER_BLOCK_MS, GemmProblem, hopper_tiling
from tmcy.backend.latent_attention import LatentShape
from tmcy.backend.model_ops import Activation, Routing

BF16, FP16 = np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16)
A100 = Card(108, 164 << 10)
SMALL = variants.rowwise(BF16)
NEVER_OVERLAP = {  # these are launched with overlap=False, so they need not wait
    *("convert", "extremes", "flag_non_finite", "fill_normal", "pack_int4", "pack_fp4", "pack_fp8"),
    *("derive_positions", "plan_pass", "plan_block", "group_tokens"),
}


def attention_variants(target):
    found = []
    for shape, tokens in [
        (AttentionShape(BF16, 1, 1, 128, 128), 1),
        (AttentionShape(FP16, 1, 1, 96, 0, 8, QkvLayout.Q), 1),
        (AttentionShape(BF16, 1, 1, 256, 64, 4, QkvLayout.GATED_QKV, bidirectional=True), 8),
    ]:
        decode = attention_tiling.decode_tiling(shape, tokens, bytes_per_block=99 << 10, bytes_per_sm=100 << 10)
        found += [decode.variant, attention_tiling.prefill_tiling(shape, target, bytes_per_sm=164 << 10).variant]
    found += decode.after_sharing, attention_tiling.shared_tiling(shape, bytes_per_block=99 << 10).variant
    found += latent_tiling(LatentShape(BF16, 20, 512, 64, 192, 256), target).variants
    return [*found, attention_tiling.prepare(shape), attention_tiling.projection_norms(shape), attention_tiling.ROTARY]


def invariant_variants(target):
    attention = invariant_tiling(AttentionShape(BF16, 4, 1, 128, 128), target)
    problem = GemmProblem(1024, 4096, 14336, KernelFormat(16))
    tiling = invariant.best_tiling(problem, 3, 132) if target.hopper else invariant.portable_tiling(problem, 132)
    return [attention.prefill.variant, attention.decode, variants.gemm(target, BF16, tiling)]


def every_variant(target):
    """Each file with each of its formats and tile sizes, though not with every combination of them."""
    formats = cycle([KernelFormat(16), KernelFormat(4, 32), KernelFormat(8), KernelFormat(4)])
    dtypes = cycle([BF16, FP16, BF16])
    found = [
        variants.ARRAYS,
        variants.POSITIONS,
        variants.drafts(BF16),
        variants.RULES,
        variants.SAMPLE,
        variants.LOGPROBS,
        variants.lora(BF16),
        variants.pooling(FP16),
        *attention_variants(target),
        *invariant_variants(target),
        *deltanet.Kernels.of(BF16, target),
    ]
    for tokens in HOPPER_BLOCK_MS if target.hopper else PORTABLE_BLOCK_MS:
        problem = GemmProblem(tokens, 28672, 4096, next(formats))
        tiling = hopper_tiling(problem, 132) if target.hopper else portable_tiling(problem, A100)
        plain = variants.gemm(target, next(dtypes), tiling)
        found += dict.fromkeys([plain, variants.with_addend(plain)])
    for m, dtype, activation in (8, BF16, Activation.CLAMPED_SWIGLU), (32, FP16, Activation.GELU_TANH):
        problem = GemmProblem(m, 5760, 2880, KernelFormat(4, 32 if m == 8 else 16, floats=True))
        tiling = hopper_tiling(problem, 132) if target.hopper else portable_tiling(problem, A100)
        found.append(variants.gemm(target, dtype, tiling, activation))
    if target.hopper:
        persistent = [(BF16, PersistentTiling(256, Activation.SILU, 66)), (FP16, PersistentTiling(160, None, 66))]
        persistent.append((BF16, PersistentTiling(256, Activation.SILU, 66, invariant=True)))
        found += [variants.persistent_gemm(*each) for each in persistent]
    found += [variants.experts(BF16, Routing(60, 4, True, *sigmoid)) for sigmoid in [(), (True, 1.0, 4, 2)]]
    return [*found, variants.rowwise(FP16), variants.packing(BF16, KernelFormat(4, 32))]


def waiting_kernels(cubin):
    """Those that wait for the kernel before them somewhere. Line information brings the PTX into a cubin."""
    _, *pieces = re.split(rb"\.entry (\w+)", cubin.read_bytes())
    return {name.decode() for name, ptx in zip(pieces[::2], pieces[1::2], strict=True) if b"griddepcontrol.wait" in ptx}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TMCY_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compilations(monkeypatch):
    calls, run = [], compiler._run_nvrtc
    monkeypatch.setattr(compiler, "_run_nvrtc", lambda *arguments: calls.append(arguments) or run(*arguments))
    return calls


@pytest.mark.parametrize("capability", [80, 89, 90, 120])
def test_every_kernel_compiles_and_has_the_argument_layout_that_python_packs(capability, tmp_path):
    target, sources = Target(capability), shutil.copytree(SOURCES, tmp_path / "cuda")
    for source in {variant.source for variant in every_variant(target)}:
        with (sources / source).open("a") as file:
            for kernel, struct in kernel_structs(source).items():
                file.write(f"static_assert(sizeof({struct}) == {ArgumentLayout(source, kernel, BF16).size});\n")

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        paths = pool.map(lambda variant: compile_variant(variant, target, sources), every_variant(target))
        for variant, path in zip(every_variant(target), paths, strict=True):
            assert kernel_structs(variant.source)
            assert all(f".text.{kernel}\0".encode() in path.read_bytes() for kernel in kernel_structs(variant.source))
            must_wait = kernel_structs(variant.source).keys() if capability >= 90 else set()
            assert waiting_kernels(path) - NEVER_OVERLAP == must_wait - NEVER_OVERLAP, variant


@pytest.mark.parametrize(
    ("target", "hopper", "dependent_launch"),
    [
        (Target(89), False, False),
        (Target(89, portable=True, keeps_dependent_launch=True), False, False),
        (Target(90), True, True),
        (Target(90, portable=True), False, False),
        (Target(90, portable=True, keeps_dependent_launch=True), False, True),
        (Target(100), False, True),
        (Target(120), False, True),
    ],
)
def test_dependent_launch_does_not_need_hoppers_kernels(target, hopper, dependent_launch):
    assert (target.hopper, target.dependent_launch) == (hopper, dependent_launch)


def test_no_source_file_is_left_out():
    compiled = {variant.source for capability in (80, 90) for variant in every_variant(Target(capability))}
    assert compiled == {path.relative_to(SOURCES).as_posix() for path in SOURCES.rglob("*.cu")}


def test_a_cached_kernel_is_not_compiled_again(compilations):
    assert compile_variant(SMALL, Target(80)) == compile_variant(SMALL, Target(80))
    assert len(compilations) == 1


def test_editing_a_header_compiles_again(tmp_path, compilations):
    edited = shutil.copytree(SOURCES, tmp_path / "cuda")
    with (edited / "common/numeric.cuh").open("a") as file:
        file.write("// edited\n")
    assert compile_variant(SMALL, Target(80)) != compile_variant(SMALL, Target(80), edited)
    assert len(compilations) == 2


def test_a_damaged_cubin_is_replaced():
    path = compile_variant(SMALL, Target(80))
    size = path.stat().st_size
    path.write_bytes(path.read_bytes()[:1000])
    assert compile_variant(SMALL, Target(80)).stat().st_size == size


def test_an_unwritable_cache_warns_and_still_works(cache, caplog):
    cache.write_text("a file, where a directory should be")
    with caplog.at_level(logging.WARNING):
        assert compile_variant(SMALL, Target(80)).read_bytes().startswith(b"\x7fELF")
    assert "TMCY_CACHE_DIR" in caplog.text


def test_a_compile_error_carries_the_log():
    with pytest.raises(CompileError, match="KV_BITS"):
        compile_variant(Variant.of("attention/prepare.cu"), Target(80))


def test_a_gpu_that_nvrtc_does_not_know_is_named_with_the_remedy():
    with pytest.raises(CompileError, match=r"NVRTC \d+\.\d+ cannot compile for this GPU \(sm_990\); install a newer"):
        compile_variant(SMALL, Target(990))
