"""A dense FFN and a mixture of experts side by side, each with norms of its own."""

from __future__ import annotations

from dataclasses import dataclass

from tmcy.backend.model_ops import AddResidual, Epilogue, Norm, Normed, NormedSum, Operand, Store
from tmcy.models.layers.dense import Dense, DenseBlock
from tmcy.models.layers.experts import Experts, ExpertsBlock
from tmcy.models.layers.norm import RMSNorm
from tmcy.models.step import Scratch, Step
from tmcy.models.weights.builder import WeightBuilder


@dataclass(frozen=True)
class DenseAndExperts:
    """after_dense(dense(x)) + after_experts(experts(before_experts(the residual stream)))."""

    dense: Dense
    experts: Experts
    after_dense: RMSNorm
    before_experts: RMSNorm
    after_experts: RMSNorm

    def build(self, weights: WeightBuilder, layer: str) -> DenseAndExpertsBlock:
        return DenseAndExpertsBlock(
            dense=self.dense.build(weights, layer),
            experts=self.experts.build(weights, layer),
            after_dense=self.after_dense.build(weights, layer),
            before_experts=self.before_experts.build(weights, layer),
            after_experts=self.after_experts.build(weights, layer),
            dense_output=weights.scratch("dense_output", weights.hidden.size),
            experts_output=weights.scratch("experts_output", weights.hidden.size),
        )


@dataclass(frozen=True)
class DenseAndExpertsBlock:
    dense: DenseBlock
    experts: ExpertsBlock
    after_dense: Norm
    before_experts: Norm
    after_experts: Norm
    dense_output: Scratch
    experts_output: Scratch

    def forward(self, x: Operand, step: Step, epilogue: Epilogue) -> Operand:
        assert isinstance(epilogue, AddResidual)
        experts_input = Normed(step.residual, self.before_experts)
        logits = self.experts.route(experts_input, step)
        dense = self.dense.forward(x, step, Store(step.buffers[self.dense_output]))
        experts = self.experts.mix(experts_input, logits, step, Store(step.buffers[self.experts_output]))
        total = NormedSum(Normed(dense, self.after_dense), Normed(experts, self.after_experts))
        return step.ops.add_residual(total, epilogue)
