"""Which tiling a product gets depends on its sizes, so every one that can be chosen must be right."""

import numpy as np
import pytest

from tests.kernels.conftest import make_rig
from tmcy.backend.gpu import variants
from tmcy.backend.gpu.kernel_format import KernelFormat
from tmcy.backend.gpu.tiling import HOPPER_BLOCK_MS, SHARED_BYTES, GemmProblem, candidates, hopper_tiling, room
from tmcy.backend.model_ops import Linear, Store
from tmcy.backend.quantized import Fp8, Int4

FORMATS = {"plain": None, "int4": Int4(), "fp8": Fp8(1)}


@pytest.fixture
def hopper():
    for rig in make_rig(False, np.float16):
        if not rig.gpu.device.launcher.target.hopper:
            pytest.skip("only Hopper has tilings to choose from")
        yield rig


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", HOPPER_BLOCK_MS)
@pytest.mark.parametrize("name", FORMATS)
def test_every_candidate_gives_the_product(hopper, name, tokens, monkeypatch):
    rig, format, height, depth = hopper, FORMATS[name], 320, 8256
    x, values = rig.normal(tokens - 3, depth), rig.normal(height, depth, std=depth**-0.5)

    def prepare(side):
        weight, inputs, out = side.put(values), side.put(x), side.nans(len(x), height)
        if format:
            plain, weight = weight, side.device.quantized(format, values.shape, side.model_dtype, side.arena)
            side.device.pack(plain, out=weight)
        ops, blank = side.model_ops(), side.nans(*out.shape)

        def run():
            side.device.copy(blank, out=out)
            ops.project(inputs, Linear(weight), Store(out))
            return side.get(out)

        return run

    on_gpu, on_reference = rig.both(prepare)
    want, launcher = on_reference(), rig.gpu.device.launcher
    tilings = list(dict.fromkeys(candidates(GemmProblem(tokens, height, depth, KernelFormat.of(format)))))
    launcher.load(variants.gemm(launcher.target, rig.dtype, tiling) for tiling in tilings)
    for tiling in tilings:
        print(tiling)  # the last line names the culprit
        monkeypatch.setattr("tmcy.backend.gpu.gemm.Gemm.tiling", lambda self, problem, tiling=tiling: tiling)
        rig.assert_close(on_gpu(), want, slack=4)


@pytest.mark.parametrize("name", FORMATS)
def test_every_size_has_candidates_and_all_of_them_fit(name):
    for tokens in (*HOPPER_BLOCK_MS, 512):
        for depth in (64, 576, 14336):
            tilings = list(candidates(GemmProblem(tokens, 4096, depth, KernelFormat.of(FORMATS[name]))))
            assert tilings
            assert all(tiling.shared_bytes() <= SHARED_BYTES and tiling.stages >= 1 for tiling in tilings)


def test_clusters_strand_multiprocessors_as_on_an_h100():
    """The figures are those of cuOccupancyMaxActiveClusters."""
    assert [room(132, cluster, 1) for cluster in (1, 2, 3, 4, 6, 8)] == [132, 132, 117, 120, 102, 120]


@pytest.mark.parametrize("multiprocessors", [8, 78, 114, 132])
def test_a_tiling_is_chosen_for_any_card(multiprocessors):
    problem = GemmProblem(128, 5120, 17408, KernelFormat.of(None))
    assert hopper_tiling(problem, multiprocessors) in candidates(problem)
