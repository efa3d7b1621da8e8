"""The model and generation, put together."""

from __future__ import annotations

from tmcy.backend.interface import Arena, Device
from tmcy.backend.rounding import round_up
from tmcy.checkpoint import ModelWeights
from tmcy.comm.host_comm import HostComm
from tmcy.core.batch_op import BatchOp
from tmcy.core.keys import LOGITS, PLAN, SAMPLES
from tmcy.core.tensor_map import TensorMap
from tmcy.generation import Generation
from tmcy.generation.keys import Grammars
from tmcy.models.decoder import UnifiedDecoder
from tmcy.models.input_processor import InputProcessor
from tmcy.models.output_processor import OutputProcessor
from tmcy.models.parallel import Shard, Whole

_SCORING_ROWS = 256
"""Rows of logits to have even in a small batch: with fewer, scoring would wait on reading the head."""


class LanguageModel:
    """Passes each op to its modules in order. They take their buffers from `arena`, and allocate nothing later.

    FORWARD ends with the logits, and `generate` draws from them. Grammar masks can come in between.

    Args:
        tp_group: the ranks that share the model. Each ends a step with all the logits, and draws alike.
        data_group: the same ranks, for the device's collectives alone.
    """

    def __init__(
        self,
        weights: ModelWeights,
        device: Device,
        arena: Arena,
        grammars: Grammars,
        *,
        max_tokens: int,
        max_batch_size: int,
        session_len: int,
        phases: int,
        tp_group: HostComm,
        data_group: HostComm,
    ) -> None:
        ranks, own_ids = tp_group.n_ranks, len(weights.embedding)
        shape = weights.shape
        padded_vocab = round_up(own_ids, 64) * ranks
        rows = max(max_batch_size, min(_SCORING_ROWS, max_tokens))
        self.collectives = (
            device.collectives(data_group, arena, gather_shape=(rows, padded_vocab)) if ranks > 1 else None
        )
        ops = device.model_ops(shape, arena, max_tokens=max_tokens, max_rows=max_batch_size)
        sampling_ops = device.sampling_ops(shape.vocab, arena, max_rows=rows)
        part = Whole(ops)
        if self.collectives:
            part = Shard(ops, self.collectives, arena, rank=tp_group.rank, logits_shape=(rows, own_ids))
        self.split_policy, self.max_graph_tokens = ops.split_policy, ops.max_graph_tokens
        self.generation = Generation(
            *("float32", max_batch_size, session_len, shape.vocab, padded_vocab, tp_group, phases),
            device=device,
            grammars=grammars,
            arena=arena,
            ops=sampling_ops,
        )
        history = self.generation.state.history
        self.decoder = UnifiedDecoder(ops, part, weights, shape, device, arena, max_tokens=max_tokens)
        self._outputs = OutputProcessor(
            ops, part, sampling_ops, weights, history, device, arena, rows=rows, padded_vocab=padded_vocab
        )
        inputs = InputProcessor(part, weights.embedding, history, device, arena, max_tokens=max_tokens)
        self._model = (inputs, self.decoder, self._outputs)

    def run(self, op: BatchOp, phase: int, env: TensorMap) -> None:
        for module in self._model:
            module.run(op, phase, env)
        if op is not BatchOp.FORWARD:
            self.generation.run(op, phase, env)

    def generate(self, phase: int, env: TensorMap) -> None:
        samples = env[SAMPLES] = env[PLAN].samples
        env[LOGITS] = self._outputs.logits[: len(samples)]
        self.generation.run(BatchOp.FORWARD, phase, env)
