"""Which tiling a product gets depends on its sizes and the card's, so every one that can be chosen must be right."""

from itertools import product

import pytest

from tmcy.backend.gpu import portable_tiling, variants
from tmcy.backend.gpu.kernel_format import KernelFormat
from tmcy.backend.gpu.portable_tiling import Card
from tmcy.backend.gpu.tiling import HOPPER_BLOCK_MS, SHARED_BYTES, GemmProblem, candidates, hopper_tiling, room
from tmcy.backend.model_ops import Linear, Store
from tmcy.backend.quantized import Fp8, Int4

FORMATS = {"plain": None, "int4": Int4(), "fp8": Fp8(1)}


CARDS = {"A100": Card(108, 164 << 10), "RTX 3090": Card(82, 100 << 10), "RTX 5090": Card(170, 100 << 10)}


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", HOPPER_BLOCK_MS)
@pytest.mark.parametrize("name", FORMATS)
def test_every_candidate_gives_the_product(fine_rig, name, tokens, monkeypatch):
    from tmcy.backend.gpu.gemm import Gemm, TokenLimits

    rig, format, height, depth = fine_rig, FORMATS[name], 320, 8256
    x, values = rig.normal(tokens - 3, depth), rig.normal(height, depth, std=depth**-0.5)

    monkeypatch.setattr(Gemm, "limits", lambda self, max_tokens: TokenLimits(256, 256, 256))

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
    problem = GemmProblem(tokens, height, depth, KernelFormat.of(format))
    elsewhere = [tiling for card in CARDS.values() for tiling in portable_tiling.candidates(problem, card)]
    tilings = list(dict.fromkeys(candidates(problem) if launcher.target.hopper else elsewhere))
    launcher.load(variants.gemm(launcher.target, rig.dtype, tiling) for tiling in tilings)
    for tiling in tilings:
        print(tiling)  # the last line names the culprit
        monkeypatch.setattr(Gemm, "tiling", lambda self, problem, tiling=tiling: tiling)
        rig.assert_close(on_gpu(), want, slack=4)


@pytest.mark.parametrize("name", FORMATS)
def test_every_size_has_candidates_and_all_of_them_fit(name):
    for tokens in (*HOPPER_BLOCK_MS, 512):
        for depth in (64, 576, 14336):
            tilings = list(candidates(GemmProblem(tokens, 4096, depth, KernelFormat.of(FORMATS[name]))))
            assert tilings
            assert all(tiling.shared_bytes() <= SHARED_BYTES and tiling.stages >= 1 for tiling in tilings)


@pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
def test_portable_candidates_fit_the_card_and_the_memory_for_their_splits(card):
    formats = [*map(KernelFormat.of, FORMATS.values()), KernelFormat(4, 32), KernelFormat(4, 16, floats=True)]
    for format, tokens, height, depth in product(formats, (8, 16, 32, 64, 256), (64, 4096, 28672), (64, 14336)):
        problem = GemmProblem(tokens, height, depth, format)
        assert portable_tiling.portable_tiling(problem, card) in (
            tilings := list(portable_tiling.candidates(problem, card))
        )
        for tiling in tilings:
            blocks = -(-tokens // tiling.block_m) * -(-height // tiling.block_n) * tiling.splits
            assert tiling.stages >= 2 and tiling.shared_bytes() + 4 * tiling.block_m <= 99 << 10
            assert tiling.tile_sums <= portable_tiling.MAX_TILE_SUMS
            assert tiling.splits == 1 or blocks <= portable_tiling.SPLIT_BLOCKS * card.multiprocessors


def test_clusters_strand_multiprocessors_as_on_an_h100():
    """The figures are those of cuOccupancyMaxActiveClusters."""
    assert [room(132, cluster, 1) for cluster in (1, 2, 3, 4, 6, 8)] == [132, 132, 117, 120, 102, 120]


@pytest.mark.parametrize("multiprocessors", [8, 78, 114, 132])
def test_a_tiling_is_chosen_for_any_card(multiprocessors):
    problem = GemmProblem(128, 5120, 17408, KernelFormat.of(None))
    assert hopper_tiling(problem, multiprocessors) in candidates(problem)
