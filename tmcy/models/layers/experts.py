"""A mixture of experts."""

from __future__ import annotations

from dataclasses import dataclass

from tmcy.backend.model_ops import Epilogue, ExpertWeights, Linear, Operand, Routing, Store
from tmcy.backend.rounding import round_up
from tmcy.checkpoint.tensors import Part, Share
from tmcy.models.layers.dense import Dense, DenseBlock
from tmcy.models.step import Scratch, Step
from tmcy.models.weights.builder import WeightBuilder


@dataclass(frozen=True)
class Experts:
    """Each token takes a weighted sum of a few gated FFNs. Every rank holds a run of the columns of every expert.

    Module names are within `module`.

    Attributes:
        expert: the shape and the names of one expert. Expert i is the module `expert.module`.i.
        selection_bias: the tensor that is added to the router's scores when it chooses, if there is one.
        shared: an FFN that every token takes as well.
        shared_gate: the module whose sigmoid weighs the shared expert, if there is one.
    """

    routing: Routing
    expert: Dense
    module: str = "mlp"
    router: str = "gate"
    selection_bias: str | None = None
    shared: Dense | None = None
    shared_gate: str | None = None

    def build(self, weights: WeightBuilder, layer: str) -> ExpertsBlock:
        parent, expert, count, hidden = f"{layer}.{self.module}", self.expert, self.routing.experts, weights.hidden
        shared = self.shared.build(weights, parent) if self.shared else None
        rows = {self.router: count} | ({self.shared_gate: 1} if self.shared_gate else {})
        router = weights.linear(
            [Part(f"{parent}.{name}", (n, hidden.size), Share.whole(n), hidden) for name, n in rows.items()],
            quantize=False,
        )
        bias = weights.vector(f"{parent}.{self.selection_bias}", count, float32=True) if self.selection_bias else None

        stack = f"{parent}.{expert.module}"
        modules = [f"{stack}.{i}" for i in range(count)]
        weights.stacks[f"{stack}.gate_up_proj"] = [
            [f"{ffn}.{name}.weight" for name in expert.gate_up] for ffn in modules
        ]
        weights.stacks[f"{stack}.down_proj"] = [[f"{ffn}.{expert.down}.weight"] for ffn in modules]
        gate_up, down = weights.experts(*expert.parts(weights, modules), self.routing, expert.activation)
        return ExpertsBlock(
            router=router,
            experts=ExpertWeights(self.routing, gate_up, down, expert.activation, bias, bool(self.shared_gate)),
            shared=shared,
            logits=weights.scratch("router_logits", round_up(count + 1, 8), float32=True),
            shared_output=weights.scratch("shared_expert", hidden.size if shared else 0),
        )


@dataclass(frozen=True)
class ExpertsBlock:
    router: Linear
    experts: ExpertWeights
    shared: DenseBlock | None
    logits: Scratch
    shared_output: Scratch

    def forward(self, x: Operand, step: Step, epilogue: Epilogue) -> Operand:
        ops, shared = step.ops, None
        if self.shared:
            shared = ops.project(self.shared.gated(x, step), self.shared.down, Store(step[self.shared_output]))
        logits = ops.project(x, self.router, Store(step[self.logits]))
        return step.summed(ops.mix_experts, x, logits, self.experts, shared, step.plans[0], epilogue=epilogue)
