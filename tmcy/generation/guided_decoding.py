"""Grammar masks."""

from __future__ import annotations

from collections.abc import Sequence

from tmcy.backend.interface import Arena, Device
from tmcy.backend.rounding import ceil_div
from tmcy.comm.host_comm import HostComm
from tmcy.core.batch_op import BatchOp
from tmcy.core.keys import COPY, SAMPLES, SLOTS
from tmcy.core.mirror import Mirror
from tmcy.core.tensor_map import TensorMap
from tmcy.generation.keys import FAILED_SLOTS, FEATURES, GUIDED_ROWS, MASKS, NEWCOMERS, Grammars, Guide
from tmcy.runtime.batch_copy import BatchCopy


class GuidedDecoding:
    """At SETUP, feeds each guided row's last draw to its matcher and uploads the tokens that may follow.

    Only rows that draw are touched, so a partial prefill or a preemption never advances a grammar.
    Of several ranks, the first makes the masks and sends them to the others.
    """

    def __init__(
        self,
        device: Device,
        arena: Arena,
        grammars: Grammars | None,
        group: HostComm,
        *,
        rows: int,
        vocab: int,
        phases: int,
    ) -> None:
        self._grammars, self._group = grammars, group
        self._masks = [Mirror(device, arena, (rows, ceil_div(vocab, 32))) for _ in range(phases if grammars else 0)]
        self._guides: dict[int, Guide] = {}

    def run(self, op: BatchOp, phase: int, env: TensorMap) -> None:
        if op is BatchOp.ADD:
            self._guides.update((new.slot, new.guide) for new in env[NEWCOMERS] if new.guide)
        elif op is BatchOp.SETUP:
            env[FAILED_SLOTS] = (
                self._set_up(self._masks[phase], env[GUIDED_ROWS], env[COPY]) if env[GUIDED_ROWS] else []
            )
        elif op is BatchOp.FORWARD:
            env[MASKS] = self._masks[phase].device[: len(env[SAMPLES])] if env[FEATURES].guided else None
        elif op is BatchOp.DEL:
            for slot in env[SLOTS]:
                self._guides.pop(slot, None)

    def _set_up(self, masks: Mirror, guided: Sequence[tuple[int, int]], copy: BatchCopy) -> list[int]:
        assert self._grammars is not None
        rows, guides = [row for row, _ in guided], [self._guides[slot] for _, slot in guided]
        failures: dict[int, str] = {}
        if self._group.rank == 0:
            matchers, tokens = [guide.matcher for guide in guides], [_next_draw(guide) for guide in guides]
            failures = self._grammars.advance_and_fill(matchers, tokens, rows, masks.host)
        if self._group.n_ranks > 1:
            masks.host[rows], failures = self._group.broadcast((masks.host[rows], failures))
        width = masks.host.strides[0]
        for row in rows:
            copy.add(masks.device_address + row * width, masks.host_address + row * width, width)
        for index, reason in failures.items():
            guides[index].fail(f"the grammar of response_format failed: {reason}")
        return [guided[index][1] for index in failures]


def _next_draw(guide: Guide) -> int:
    """The draw that the matcher has not seen, or -1 before the first. Every draw has a mask, so there is just one."""
    unseen = guide.drawn(guide.consumed)
    guide.consumed += len(unseen)
    return unseen[0] if unseen else -1
