"""The four modules of generation behind one `run`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np
from numpy.typing import DTypeLike

from tmcy.backend.interface import Arena, Device, SamplingOps
from tmcy.backend.rounding import round_up
from tmcy.backend.select import open_device
from tmcy.comm.host_comm import HostComm
from tmcy.core import checks
from tmcy.core.batch_op import BatchOp
from tmcy.core.tensor_map import TensorMap
from tmcy.generation.guided_decoding import Grammars, GuidedDecoding
from tmcy.generation.logits_processor import LogitsProcessor
from tmcy.generation.sampling import Sampling
from tmcy.generation.slot_store import SlotStore
from tmcy.generation.standalone import Standalone
from tmcy.generation.stop_criteria import StopCriteria
from tmcy.runtime.batch import PersistentBatch
from tmcy.runtime.batch_copy import BatchCopy
from tmcy.runtime.phase import Phase

_MASK_TIMEOUT = 0.04
"""The seconds that an engine's step waits for grammar masks. A row whose mask is later samples in a later step."""


class Generation:
    """Turns logits into tokens, inside an engine or alone on a caller's logits.

    Alone, each step is these four calls of `run(op, phase, env)`, where `env` is a dict or a TensorMap:

        SETUP    reads env["requests"]: a `GenerationRequest` for each row of logits. One that is new
                 gets a slot; one that has finished is skipped, and its row of the results is undefined.
        FORWARD  reads env["logits"]: [rows, vocab_size or vocab_size_padded] of any float type and
                 strides, which it leaves as they are. It writes env["output_ids"] and env["outcomes"]
                 (`Outcome` codes, 0 to go on): new int32 device arrays [rows].
        FETCH    queues the download of the results.
        UPDATE   waits for that download, and fills in the requests. A finished one loses its slot.

    Only UPDATE waits. With two phases, a step's first three calls may come before the previous step's
    UPDATE, unless a request has a grammar. ADD gives env["requests"] their slots early, and DEL drops
    them unfinished. Work is queued on the caller's current stream.

    Args:
        data_type: the type of the model's logits. They are processed in float32 whatever it is.
        tp_group: the ranks that share the model, or None. Given the same calls and logits, they sample the
            same tokens: seeds and grammar masks are the first rank's.
        device: a `Device`, or "auto", "cuda" or "cpu".
        eos_ids: these end a request unless its config has `ignore_eos`.
        grammars: compiles `response_format`; see `tmcy.text.grammar.GrammarCompiler`.
        arena, ops: an engine's own. `env` then holds the keys of `tmcy.core.keys` and `tmcy.generation.keys`,
            and the step loop calls `batch` for FETCH and UPDATE, so that they need no GIL.
        max_samples: in an engine that verifies drafts, the most rows of logits in a step.

    Attributes:
        batch: the slots, and the phases with the transfers that the modules have declared.
    """

    def __init__(
        self,
        data_type: DTypeLike,
        max_batch_size: int,
        session_len: int,
        vocab_size: int,
        vocab_size_padded: int,
        tp_group: HostComm | None,
        phases: int,
        *,
        device: Any = "auto",
        eos_ids: Sequence[int] = (),
        grammars: Grammars | None = None,
        arena: Arena | None = None,
        ops: SamplingOps | None = None,
        max_samples: int | None = None,
    ) -> None:
        if "float" not in np.dtype(data_type).name:
            raise ValueError(f"data_type must be a floating-point type, not {np.dtype(data_type)}")
        group = tp_group or HostComm()
        slots = checks.integer("max_batch_size", max_batch_size, 1)
        rows = max_samples or slots
        session_len = checks.integer("session_len", session_len, 2)
        vocab = checks.integer("vocab_size", vocab_size, 1)
        padded = checks.integer("vocab_size_padded", vocab_size_padded, vocab)
        phases = checks.integer("phases", phases, 1)
        eos_ids = [checks.integer("an id in eos_ids", token, 0, vocab - 1) for token in eos_ids]
        width = round_up(padded, 8)

        self.device: Device = open_device(device) if isinstance(device, str) else device  # type: ignore[arg-type]
        with self.device.activate():
            self._arena = memory = arena or self.device.arena()
            ops = ops or self.device.sampling_ops(vocab, memory, max_rows=rows)
            store = SlotStore(ops, self.device, memory, slots, session_len)
            self.state, self.next_ids = store.state, store.next_ids
            self.sampling = Sampling(ops, self.state, self.device, memory, rows=rows, vocab=vocab, phases=phases)
            timeout = _MASK_TIMEOUT if arena else None
            self._modules = _InOrder(
                store,
                GuidedDecoding(
                    self.device,
                    memory,
                    grammars,
                    group,
                    self.state.history,
                    rows=rows,
                    vocab=vocab,
                    phases=phases,
                    timeout=timeout,
                ),
                LogitsProcessor(ops, self.state, memory, rows=rows, width=width),
                self.sampling,
                StopCriteria(ops, self.state),
            )
            self.batch = PersistentBatch(slots, [self._make_phase(index) for index in range(phases)])
            self._standalone, self._closed = None, False
            if arena is None:
                self._standalone = Standalone(
                    self._modules.run,
                    self.batch,
                    self.device,
                    memory,
                    logits_shape=(slots, width),
                    session_len=session_len,
                    vocab=vocab,
                    padded_vocab=padded,
                    eos_ids=eos_ids,
                    grammars=grammars,
                    group=group,
                )

    def run(self, op: BatchOp, phase: int, env: dict[str, Any]) -> None:
        if self._closed:
            raise RuntimeError("this Generation is closed")
        if self._standalone:
            typed = TensorMap(env)
            with self.device.activate():
                self._standalone.run(BatchOp(op), phase, typed)
            env.update(typed)
        else:
            assert isinstance(env, TensorMap)
            self._modules.run(op, phase, env)

    def close(self) -> None:
        """Wait for queued work, and give back the device memory."""
        standalone, self._standalone, self._closed = self._standalone, None, True
        if standalone:
            with self.device.activate():
                standalone.drain()
                self._arena.close()

    def _make_phase(self, index: int) -> Phase:
        driver, events = self.device.driver, [self.device.event() for _ in range(3)]
        sampled, logprobs = self.sampling.sampled[index], self.sampling.logprobs[index]
        phase = Phase(index, driver, BatchCopy(driver), events=events, sampled=sampled, logprobs=logprobs)
        self.sampling.declare_transfers(phase)
        return phase


class _InOrder:
    def __init__(self, *modules: SlotStore | GuidedDecoding | LogitsProcessor | Sampling | StopCriteria) -> None:
        self._modules = modules

    def run(self, op: BatchOp, phase: int, env: TensorMap) -> None:
        for module in self._modules:
            module.run(op, phase, env)
