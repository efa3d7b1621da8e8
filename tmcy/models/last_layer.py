"""The last layer, for a step in which only the logits of the samples are read."""

from __future__ import annotations

from dataclasses import replace

from tmcy.backend.interface import Arena
from tmcy.backend.layouts import Array
from tmcy.backend.model_ops import Operand
from tmcy.models.decoder import Decoder
from tmcy.models.layers.mixer import MixerBlock
from tmcy.models.step import Step


class LastLayer:
    """Once the last mixer has written its cache, no token reads another. So the rest runs on the samples' rows alone.

    Args:
        residual: the model's stream.
        max_samples: the most samples in a step.
    """

    def __init__(self, decoder: Decoder, residual: Array, arena: Arena, max_samples: int) -> None:
        self._first, *self._rest = decoder.layers[-1]
        assert isinstance(self._first.block, MixerBlock)
        self._mixer, per_layer = self._first.block, decoder.per_layer_embedding
        self._live = [self._mixer.context, *([per_layer.inputs] if per_layer else [])]  # what the rest reads
        self._memory = {each.name: arena.empty((max_samples * each.width,), residual.dtype) for each in self._live}
        self._residual = arena.empty((max_samples, residual.shape[1]), residual.dtype)

    def forward(self, x: Operand, step: Step) -> Array:
        """The stream after the layer, with a row for each of the step's samples."""
        self._mixer.mix(x, step)
        if not len(step.plans[0].samples):
            return self._residual[:0]
        step, norms = self._gather(step), iter([*(branch.pre_norm for branch in self._rest), None])
        x = self._mixer.project(step, self._first.epilogue(step, next(norms)))
        for branch in self._rest:
            x = branch.forward(x, step, next(norms))
        return step.residual

    def _gather(self, step: Step) -> Step:
        """Padding comes last among tokens and samples alike, so the first tokens can tell the experts what to skip."""
        rows = len(samples := step.plans[0].samples)
        few = replace(
            step,
            residual=self._residual[:rows],
            buffers=step.buffers.resized(rows, self._memory),
            plans=[replace(step.plans[0], tokens=step.plans[0].tokens[:rows])],
        )
        step.ops.gather(step.residual, samples, out=few.residual)
        for scratch in self._live:
            step.ops.gather(step.buffers[scratch], samples, out=few.buffers[scratch])
        return few
