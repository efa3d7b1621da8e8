"""Gives each sequence of a step its adapter."""

from __future__ import annotations

from typing import cast

import numpy as np

from tmcy.backend.interface import Device
from tmcy.backend.model_ops import ModelOps
from tmcy.core.batch_op import BatchOp
from tmcy.core.keys import COPY, NEW_REQUESTS, ROWS
from tmcy.core.tensor_map import Key, TensorMap
from tmcy.models.lora.adapted_ops import AdaptedOps
from tmcy.models.lora.store import AdapterStore

HAS_ADAPTERS = Key[bool]("has_adapters")
"""PREPARE: whether some row of the step has an adapter."""

MODEL_OPS = Key[ModelOps]("model_ops")
"""PREPARE, from AdapterSelector: the ops that the step's layers run on."""


class AdapterSelector:
    """A step with no adapter in it gets the model's own ops, and so launches nothing for LoRA."""

    def __init__(self, store: AdapterStore, ops: ModelOps, device: Device) -> None:
        self._store, self._ops, self._device = store, ops, device
        self._adapted_slots: set[int] = set()  # whose entries on the device are not 0

    def run(self, op: BatchOp, phase: int, env: TensorMap) -> None:
        lora = self._store.ops
        if op is BatchOp.ADD and lora:
            for slot, spec, _ in env[NEW_REQUESTS]:
                if (adapter := spec.salt.adapter) or slot in self._adapted_slots:
                    entry = np.array([adapter and self._store.address(adapter)], np.int64)
                    env[COPY].stage(self._device.address(lora.slot_adapters) + entry.nbytes * slot, entry)
                    (self._adapted_slots.add if adapter else self._adapted_slots.remove)(slot)
        elif op is BatchOp.PREPARE:
            env[MODEL_OPS] = self._ops
            if lora and env[HAS_ADAPTERS]:
                lora.group_tokens(env[ROWS])
                env[MODEL_OPS] = cast(ModelOps, AdaptedOps(self._ops, lora))
