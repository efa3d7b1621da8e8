"""The model and generation, put together."""

from __future__ import annotations

import numpy as np

from tmcy.backend.interface import Arena, Device
from tmcy.comm.host_comm import HostComm
from tmcy.core.batch_op import BatchOp
from tmcy.core.cache_spec import LayerCache
from tmcy.core.keys import HIDDEN_STATES, LOGITS, PLAN, SAMPLES
from tmcy.core.tensor_map import TensorMap
from tmcy.generation import Generation
from tmcy.generation.keys import Grammars
from tmcy.models.input_processor import InputProcessor
from tmcy.models.output_processor import OutputProcessor
from tmcy.models.transformer import Transformer
from tmcy.models.weights.model_weights import ModelWeights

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
        rows = max(max_batch_size, min(_SCORING_ROWS, max_tokens))
        self.transformer = model = Transformer(
            weights,
            device,
            arena,
            max_tokens=max_tokens,
            max_batch_size=max_batch_size,
            max_logits=rows,
            data_group=data_group,
        )
        self.collectives = model.collectives
        self.split_policy, self.max_graph_tokens = model.split_policy, model.max_graph_tokens
        sampling_ops = device.sampling_ops(model.vocab, arena, max_rows=rows)
        self.generation = Generation(
            *("float32", max_batch_size, session_len, model.vocab, model.padded_vocab, tp_group, phases),
            device=device,
            grammars=grammars,
            arena=arena,
            ops=sampling_ops,
        )
        history, leads = self.generation.state.history, tp_group.rank == 0
        self._inputs = InputProcessor(model, history, leads=leads)
        self._outputs = OutputProcessor(model, sampling_ops, history, device, arena, rows=rows, leads=leads)
        self.block_bytes = sum(spec.block_bytes for spec in model.cache_specs)

    def allocate_cache(self, arena: Arena, blocks: int) -> None:
        """This comes last, because the cache takes its share of what everything else has left."""
        specs = self.transformer.cache_specs
        memory = arena.empty((len(specs), blocks, specs[0].block_bytes), np.uint8)
        self.transformer.bind_caches([LayerCache(0, layer) for layer in memory])

    def run(self, op: BatchOp, phase: int, env: TensorMap) -> None:
        self._inputs.run(op, phase, env)
        if op is BatchOp.FORWARD:
            self.transformer.forward(env[HIDDEN_STATES], [env[PLAN]])
        self._outputs.run(op, phase, env)
        if op is not BatchOp.FORWARD:
            self.generation.run(op, phase, env)

    def generate(self, phase: int, env: TensorMap) -> None:
        samples = env[SAMPLES] = env[PLAN].samples
        env[LOGITS] = self._outputs.logits[: len(samples)]
        self.generation.run(BatchOp.FORWARD, phase, env)
