"""The model and generation, put together as the stages of a step."""

from __future__ import annotations

from collections.abc import Sequence

from tmcy.backend.interface import Arena, Device
from tmcy.comm.host_comm import HostComm
from tmcy.core.batch_op import BatchOp
from tmcy.core.cache_spec import CacheSpec, LayerCache
from tmcy.core.keys import DRAFTS, HAS_OUTPUTS, HIDDEN_STATES, HOST_ROWS, LOGITS, PLANS, SAMPLED_STATES, SAMPLES
from tmcy.core.speculative_config import SpeculativeConfig
from tmcy.core.tensor_map import TensorMap
from tmcy.generation import Generation
from tmcy.generation.guided_decoding import Grammars
from tmcy.models.drafters import Drafter, Target, make_drafter
from tmcy.models.drafters.cost import draft_policy
from tmcy.models.input_processor import InputProcessor
from tmcy.models.lora.selector import HAS_ADAPTERS, MODEL_OPS, AdapterSelector
from tmcy.models.output_processor import OutputProcessor
from tmcy.models.transformer import Transformer
from tmcy.models.weights.model_weights import ModelWeights
from tmcy.runtime.draft_policy import DraftPolicy
from tmcy.runtime.step_loop import Stage

_SCORING_ROWS = 256
"""Rows of logits to have even in a small batch: with fewer, scoring would wait on reading the head."""


class LanguageModel:
    """Passes each op to its modules in order. They take their buffers from `arena`, and allocate nothing later.

    Args:
        tp_group: the ranks that share the model. Each ends a step with all the logits, and samples alike.
        data_group: the same ranks, for the device's collectives alone.
        speculation, draft_weights: the drafter's config, and its weights if it has any.

    Attributes:
        transformers: the target, and then the drafter's model if there is one.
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
        max_samples: int,
        speculation: SpeculativeConfig | None,
        draft_weights: ModelWeights | None,
    ) -> None:
        max_drafts = speculation and speculation.num_speculative_tokens or 0
        rows = max(max_samples, min(_SCORING_ROWS, max_tokens))
        self.transformer = model = Transformer(
            weights,
            device,
            arena,
            max_tokens=max_tokens,
            max_batch_size=max_batch_size,
            max_logits=rows,
            max_query_tokens=1 + max_drafts,
            data_group=data_group,
        )
        ops = device.sampling_ops(model.vocab, arena, max_rows=rows)
        self.generation = Generation(
            *("float32", max_batch_size, session_len, model.vocab, model.padded_vocab, tp_group, phases),
            device=device,
            grammars=grammars,
            arena=arena,
            ops=ops,
            max_samples=max_samples,
        )
        history = self.generation.state.history
        self._adapters = AdapterSelector(weights.adapters, model.ops, device)
        self._inputs = InputProcessor(model, history)
        self._outputs = OutputProcessor(model, ops, history, device, arena, rows=rows)
        for phase in self.generation.batch.phases:
            self._outputs.declare_transfers(phase)

        self.transformers, self.draft_policy = [model], DraftPolicy()
        self._drafter: Drafter | None = None
        if speculation:
            state, next_ids, draft_ops = (
                self.generation.state,
                self.generation.next_ids,
                device.draft_ops(weights.config.shape.dtype),
            )
            target = Target(weights, model, state, next_ids, ops, draft_ops, device, arena, max_drafts, max_samples)
            self._drafter = make_drafter(speculation, draft_weights, target)
            self.transformers += filter(None, [self._drafter.model])
            self.draft_policy = draft_policy(speculation, target, draft_weights)

    @property
    def cache_specs(self) -> list[CacheSpec]:
        return [spec for model in self.transformers for spec in model.cache_specs]

    def bind_caches(self, caches: Sequence[LayerCache]) -> None:
        """Give the layers their memory: one entry for each of `cache_specs`."""
        for model in self.transformers:
            model.bind_caches(caches[: len(model.cache_specs)])
            caches = caches[len(model.cache_specs) :]

    def run(self, op: BatchOp, phase: int, env: TensorMap) -> None:
        """Any op but FORWARD, which `run_stages` divides."""
        for module in (self.generation, self._adapters, self._inputs, self._outputs):
            module.run(op, phase, env)

    def run_stages(self, stages: int, phase: int, env: TensorMap) -> None:
        """Queue the kernels of a set of `Stage`s."""
        env[LOGITS] = self._outputs.logits[: len(env[SAMPLES])]
        if stages & Stage.TARGET:
            self.run(BatchOp.PREPARE, phase, env)
            self._forward(env)
        if stages & Stage.HEAD:
            self._outputs.run(BatchOp.FORWARD, phase, env)
        if stages & Stage.VERIFY:
            self.generation.run(BatchOp.FORWARD, phase, env)
            self.transformer.commit(env[PLANS], self.generation.state.lengths)
        if stages & Stage.DRAFT and self._drafter:
            self._drafter.draft(env[DRAFTS], env)

    def _forward(self, env: TensorMap) -> None:
        """Where most tokens sample nothing, they skip the end of the last layer. LoRA groups all of a step's tokens."""
        model, stream, plans = self.transformer, env[HIDDEN_STATES], env[PLANS]
        hooks = [self._outputs.layer_hooks(env[HOST_ROWS]), self._drafter.layer_hooks if self._drafter else {}]
        few_samples = len(plans[0].prefill_work) and 2 * len(env[SAMPLES]) <= len(stream)
        if few_samples and not (env[HAS_OUTPUTS] or env[HAS_ADAPTERS] or any(model.layers in each for each in hooks)):
            env[SAMPLED_STATES] = model.forward_samples(stream, plans, hooks)
        else:
            model.forward(stream, plans, ops=env[MODEL_OPS], layer_hooks=hooks)
