"""`ModelOps` on the GPU."""

from __future__ import annotations

from tmcy.backend.gpu.experts import MAX_CHOSEN, ExpertMixer
from tmcy.backend.gpu.gemm import Mode
from tmcy.backend.gpu.launcher import Launcher
from tmcy.backend.gpu.products import Products, layer_matrices
from tmcy.backend.gpu.variants import SLAB_WIDTH
from tmcy.backend.interface import Arena, Experts, Linear, ModelShape, Norm
from tmcy.backend.layouts import Array, StepPlan

LAUNCH_WORK = 6.4e10  # the multiply-adds that an H100 does while Python launches a layer


def max_graph_tokens(shape: ModelShape) -> int:
    """A graph pays for its padding as long as launching a layer would take longer than running it."""
    weights = sum(height * depth for height, depth in layer_matrices(shape))
    weights += 3 * shape.hidden * shape.expert_intermediate * shape.experts_per_token
    return next((tokens for tokens in (4096, 2048, 1024) if tokens * weights <= LAUNCH_WORK), 512)


def check_shape(shape: ModelShape) -> None:
    widths = {
        "hidden_size": shape.hidden,
        "intermediate_size": shape.intermediate,
        "moe_intermediate_size": shape.expert_intermediate,
    }
    for name, size in widths.items():
        if size % SLAB_WIDTH:
            raise ValueError(f"{name} is {size}; the GPU backend needs a multiple of {SLAB_WIDTH}")
    if shape.experts_per_token > MAX_CHOSEN:
        raise ValueError(
            f"num_experts_per_tok is {shape.experts_per_token}; the GPU backend takes at most {MAX_CHOSEN}"
        )


class CudaModelOps:
    def __init__(self, launcher: Launcher, shape: ModelShape, arena: Arena, max_tokens: int, max_rows: int) -> None:
        check_shape(shape)
        self._dtype, self.max_graph_tokens = shape.dtype, max_graph_tokens(shape)
        self.products = Products(launcher, shape, arena, max_tokens)
        needed = self.products.variants()
        if shape.experts:
            self._mixer = ExpertMixer(launcher, self.products, shape, arena, max_tokens)
            needed |= self._mixer.variants()
        launcher.load(needed)

    def embed(self, plan: StepPlan, history: Array, table: Array, *, out: Array, first_id: int = 0) -> None:
        self.products.rowwise.embed(plan, history, table, out, first_id)

    def normalize(self, x: Array, norm: Norm, *, out: Array, samples: Array | None = None) -> None:
        self.products.rowwise.normalize(x, norm, out, samples=samples)

    def project(self, x: Array, linear: Linear, *, out: Array, norm: Norm | None = None) -> None:
        self.products(Mode.STORE if out.dtype == self._dtype else Mode.STORE_FLOAT, x, linear, out, norm=norm)

    def gated_project(self, x: Array, gate_up: Linear, *, norm: Norm, out: Array, down: Linear | None = None) -> None:
        self.products(Mode.GATE, x, gate_up, out, norm=norm, next_linear=down)

    def add_projection(self, x: Array, linear: Linear, *, into: Array, next_norm: Norm | None = None) -> None:
        self.products(Mode.ADD, x, linear, into, next_norm=next_norm)

    def add_experts(
        self,
        x: Array,
        experts: Experts,
        plan: StepPlan,
        *,
        norm: Norm,
        next_norm: Norm | None = None,
        replace: bool = False,
    ) -> None:
        self._mixer(x, experts, plan, norm, next_norm, replace)
