"""What attention and DeltaNet have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod

from tmcy.backend.model_ops import Epilogue, Linear, Operand
from tmcy.models.step import Scratch, Step


class MixerBlock(ABC):
    """The only kind of block in which a token reads others. It ends by projecting the heads' outputs, `context`."""

    context: Scratch
    output: Linear

    @abstractmethod
    def mix(self, x: Operand, step: Step) -> None:
        """Write the cache and `context`."""

    def project(self, step: Step, epilogue: Epilogue) -> Operand:
        return step.summed(step.ops.project, step.buffers[self.context], self.output, epilogue=epilogue)

    def forward(self, x: Operand, step: Step, epilogue: Epilogue) -> Operand:
        self.mix(x, step)
        return self.project(step, epilogue)
