"""A `Device` on a CUDA GPU whose ops are batch-invariant."""

from __future__ import annotations

from tmcy.backend.attention import AttentionShape
from tmcy.backend.gpu.device import CudaDevice
from tmcy.backend.gpu.gemm import Gemm, TokenLimits
from tmcy.backend.gpu.invariant.attention import InvariantAttentionOps
from tmcy.backend.gpu.invariant.tiling import hopper_tiling, portable_tiling
from tmcy.backend.gpu.kernel_format import KernelFormat
from tmcy.backend.gpu.model_ops import CudaModelOps
from tmcy.backend.gpu.persistent_tiling import PersistentTiling
from tmcy.backend.gpu.tiling import HOPPER_BLOCK_MS, GemmProblem, Tiling, covering
from tmcy.backend.interface import Arena
from tmcy.backend.invariance import InvariantDevice, covered
from tmcy.backend.latent_attention import LatentShape
from tmcy.backend.model_ops import GemmShapes, MatrixShape

TOKEN_COUNTS = (*HOPPER_BLOCK_MS, 384, 512, 768, 1024, 1536, 2048, 4096, 8192)  # that tilings are chosen for


class InvariantGemm(Gemm):
    """It takes every product, since cuBLASLt promises no order of its sums."""

    def limits(self, max_tokens: int) -> TokenLimits:
        most = max(max_tokens, *super().limits(max_tokens))
        return TokenLimits(most, most, most, most, narrow=0)

    def tiling(self, problem: GemmProblem) -> Tiling:
        problem = problem._replace(m=covering(TOKEN_COUNTS, problem.m))
        return (hopper_tiling if self._hopper else portable_tiling)(problem, self._launcher.multiprocessors)

    def persistent_tiling(self, tokens: int, matrix: MatrixShape) -> PersistentTiling | None:
        """That kernel sums in one segment."""
        tiling = super().persistent_tiling(tokens, matrix)
        problem = GemmProblem(tokens, matrix.outputs, matrix.inputs, KernelFormat.of(matrix.format))
        return tiling._replace(invariant=True) if tiling and self.tiling(problem).segments == 1 else None

    def square_width(self, tiling: Tiling) -> int:
        return 64 if self._hopper else 32


class InvariantCudaDevice(InvariantDevice, CudaDevice):
    def model_ops(self, shapes: GemmShapes, arena: Arena, *, max_tokens: int) -> CudaModelOps:
        gemm = InvariantGemm(self.launcher, shapes.dtype, arena)
        return CudaModelOps(self.launcher, gemm, shapes, arena, max_tokens)

    def attention_ops(
        self, shape: AttentionShape | LatentShape, arena: Arena, *, max_rows: int, max_query_tokens: int = 1
    ) -> InvariantAttentionOps:
        return InvariantAttentionOps(self.launcher, covered(shape), arena, max_rows, max_query_tokens)
