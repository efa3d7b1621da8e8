"""`ModelOps` on the GPU."""

from __future__ import annotations

from tmcy.backend.gpu.experts import MAX_CHOSEN, MAX_GROUPS, ExpertMixer
from tmcy.backend.gpu.gemm import Gemm
from tmcy.backend.gpu.gemm_dispatch import GemmDispatch
from tmcy.backend.gpu.launcher import Launcher
from tmcy.backend.gpu.slabs import SLAB_WIDTH
from tmcy.backend.interface import Arena
from tmcy.backend.layouts import Array, StepPlan
from tmcy.backend.model_ops import (
    Addend,
    AddResidual,
    Epilogue,
    ExpertWeights,
    GemmShapes,
    Linear,
    Norm,
    Normed,
    NormedSum,
    Operand,
    Store,
)

LAUNCH_WORK = 6.4e10  # the multiply-adds that an H100 does while Python launches a layer


def max_graph_tokens(shapes: GemmShapes) -> int:
    """A graph pays for its padding as long as launching a layer would take longer than running it."""
    return next((tokens for tokens in (4096, 2048, 1024) if tokens * shapes.layer_weights <= LAUNCH_WORK), 512)


def check_shapes(shapes: GemmShapes) -> None:
    widths = [
        ("hidden_size", shapes.hidden),
        *(("intermediate_size, or a rank's heads × head_dim,", matrix.inputs) for matrix in shapes.matrices),
        *(("moe_intermediate_size", mixture.width) for mixture in shapes.mixtures),
    ]
    for name, size in widths:
        if size % SLAB_WIDTH:
            raise ValueError(f"{name} is {size}; the GPU backend needs a multiple of {SLAB_WIDTH}")
    for routing in (mixture.routing for mixture in shapes.mixtures):
        for name, size, most in (
            ("num_experts_per_tok", routing.top_k, MAX_CHOSEN),
            ("n_group", routing.groups, MAX_GROUPS),
        ):
            if size > most:
                raise ValueError(f"{name} is {size}; the GPU backend takes at most {most}")


class CudaModelOps:
    def __init__(self, launcher: Launcher, gemm: Gemm, shapes: GemmShapes, arena: Arena, max_tokens: int) -> None:
        check_shapes(shapes)
        self.max_graph_tokens = max_graph_tokens(shapes)
        self.dispatch = GemmDispatch(launcher, gemm, shapes, arena, max_tokens)
        needed = self.dispatch.variants()
        if shapes.mixtures:
            self._mixer = ExpertMixer(launcher, self.dispatch, shapes, arena, max_tokens)
            needed |= self._mixer.variants()
        launcher.load(needed)

    def embed(self, plan: StepPlan, history: Array, table: Array, *, out: Array, first_id: int = 0) -> None:
        self.dispatch.rowwise.embed(plan, history, table, out, first_id)

    def normalize(self, x: Array, norm: Norm, *, out: Array, samples: Array | None = None) -> None:
        self.dispatch.rowwise.normalize(x, norm, out, samples=samples)

    def gather(self, x: Array, samples: Array, *, out: Array) -> None:
        self.dispatch.rowwise.gather(x, samples, out)

    def scale(self, x: Array, factor: float, *, cap: float = 0.0) -> None:
        self.dispatch.rowwise.scale(x, factor, cap)

    def project(self, x: Operand, linear: Linear, epilogue: Epilogue, addend: Addend = None) -> Operand:
        return self.dispatch.project(x, linear, epilogue, addend)

    def add_residual(self, y: Array | NormedSum, epilogue: AddResidual) -> Operand:
        return self.dispatch.add_residual(y, epilogue)

    def mix_experts(
        self,
        x: Normed,
        logits: Array,
        experts: ExpertWeights,
        shared: Array | None,
        plan: StepPlan,
        epilogue: Store | AddResidual,
    ) -> Operand:
        return self._mixer(x, logits, experts, shared, plan, epilogue)
