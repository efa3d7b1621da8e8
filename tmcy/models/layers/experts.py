"""A mixture of experts."""

from __future__ import annotations

from dataclasses import dataclass

from tmcy.backend.model_ops import Epilogue, ExpertWeights, Linear, Norm, Normed, Operand, Routing, Store
from tmcy.backend.rounding import round_up
from tmcy.checkpoint.tensors import Part, Share
from tmcy.models.layers.dense import Dense, DenseBlock
from tmcy.models.layers.norm import RMSNorm
from tmcy.models.step import Scratch, Step
from tmcy.models.weights.builder import WeightBuilder
from tmcy.models.weights.stacks import stacks_of


@dataclass(frozen=True)
class Experts:
    """Each token takes a weighted sum of a few gated FFNs. Every rank holds a run of the columns of every expert.

    Module names are within `module`, or within the layer if that is empty.

    Attributes:
        expert: the shape and the names of one expert. Expert i is the module `expert.module`.i. Files and updates
            may instead stack all experts in the tensors gate_up_proj and down_proj of `expert.module`.
        interleaved: stacked gates and ups alternate, and stacks are [experts, inputs, outputs], but for MXFP4's.
        router_norm: the router reads this norm of the residual stream, and not the experts' input.
        selection_bias: the tensor that is added to the router's scores when it chooses, if there is one.
        expert_scales: the tensor that multiplies each expert's weight, if there is one.
        shared: an FFN that every token takes as well.
        shared_gate: the module whose sigmoid weighs the shared expert, if there is one.
    """

    routing: Routing
    expert: Dense
    module: str = "mlp"
    interleaved: bool = False
    router: str = "gate"
    router_bias: bool = False
    router_norm: RMSNorm | None = None
    selection_bias: str | None = None
    expert_scales: str | None = None
    shared: Dense | None = None
    shared_gate: str | None = None

    def build(self, weights: WeightBuilder, layer: str) -> ExpertsBlock:
        parent = f"{layer}.{self.module}" if self.module else layer
        expert, count, hidden = self.expert, self.routing.experts, weights.hidden
        shared = self.shared.build(weights, parent) if self.shared else None
        rows = {self.router: count} | ({self.shared_gate: 1} if self.shared_gate else {})
        router = weights.linear(
            [Part(f"{parent}.{name}", (n, hidden.size), Share.whole(n), hidden) for name, n in rows.items()],
            bias=self.router_bias,
            quantize=False,
            adaptable=False,
        )
        bias, scales = (
            weights.vector(f"{parent}.{name}", count, mean=mean, float32=True) if name else None
            for name, mean in [(self.selection_bias, 0.0), (self.expert_scales, 1.0)]
        )
        modules = [f"{parent}.{expert.module}.{i}" for i in range(count)]
        self._declare_stacks(weights, f"{parent}.{expert.module}", modules)
        linears = weights.experts(*expert.parts(weights, modules), self.routing, expert.activation, bias=expert.bias)
        return ExpertsBlock(
            router_norm=self.router_norm.build(weights, parent) if self.router_norm else None,
            router=router,
            experts=ExpertWeights(self.routing, *linears, expert.activation, bias, scales, bool(self.shared_gate)),
            shared=shared,
            logits=weights.scratch("router_logits", round_up(count + 1, 8), float32=True),
            shared_output=weights.scratch("shared_expert", hidden.size if shared else 0),
        )

    def _declare_stacks(self, weights: WeightBuilder, parent: str, modules: list[str]) -> None:
        expert, hidden = self.expert, weights.hidden.size
        for name, projections, matrix in (
            ("gate_up_proj", expert.gate_up, (expert.width, hidden)),
            ("down_proj", (expert.down,), (hidden, expert.width)),
        ):
            experts = [[f"{module}.{projection}" for projection in projections] for module in modules]
            encoding = weights.encoding(experts[0][0])
            stacks = stacks_of(experts, matrix, encoding, bias=expert.bias, interleaved=self.interleaved)
            weights.stacks |= {f"{parent}.{name}{suffix}": stack for suffix, stack in stacks.items()}


@dataclass(frozen=True)
class ExpertsBlock:
    router_norm: Norm | None
    router: Linear
    experts: ExpertWeights
    shared: DenseBlock | None
    logits: Scratch
    shared_output: Scratch

    def forward(self, x: Operand, step: Step, epilogue: Epilogue) -> Operand:
        return self.mix(x, self.route(x, step), step, epilogue)

    def route(self, x: Operand, step: Step) -> Operand:
        """The router's logits. They are best computed before a dense FFN, whose weights load meanwhile."""
        routed = Normed(step.residual, self.router_norm) if self.router_norm else x
        return step.ops.project(routed, self.router, Store(step.buffers[self.logits]))

    def mix(self, x: Operand, logits: Operand, step: Step, epilogue: Epilogue) -> Operand:
        ops, shared = step.ops, None
        if self.shared:
            shared = ops.project(self.shared.gated(x, step), self.shared.down, Store(step.buffers[self.shared_output]))
        return step.summed(ops.mix_experts, x, logits, self.experts, shared, step.plans[0], epilogue=epilogue)
