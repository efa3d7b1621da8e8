"""Grammar masks."""

from __future__ import annotations

from tmcy.backend.interface import Arena, Device
from tmcy.core.batch_op import BatchOp
from tmcy.core.keys import COPY, SAMPLES, SLOTS
from tmcy.core.mirror import Mirror
from tmcy.core.tensor_map import TensorMap
from tmcy.generation.keys import FEATURES, GUIDED_ROWS, MASKS, NEWCOMERS, Grammars, Guide


class GuidedDecoding:
    """At SETUP, feeds each guided row's last draw to its matcher and uploads the tokens that may follow.

    Only rows that draw are touched, so a partial prefill or a preemption never advances a grammar.
    """

    def __init__(
        self, device: Device, arena: Arena, grammars: Grammars | None, *, rows: int, vocab: int, phases: int
    ) -> None:
        self._grammars = grammars
        self._masks = [Mirror(device, arena, (rows, -(-vocab // 32))) for _ in range(phases if grammars else 0)]
        self._guides: dict[int, Guide] = {}

    def run(self, op: BatchOp, phase: int, env: TensorMap) -> None:
        if op is BatchOp.ADD:
            self._guides.update((new.slot, new.guide) for new in env[NEWCOMERS] if new.guide)
        elif op is BatchOp.SETUP and env[GUIDED_ROWS]:
            self._fill_masks(self._masks[phase], env)
        elif op is BatchOp.FORWARD:
            env[MASKS] = self._masks[phase].device[: len(env[SAMPLES])] if env[FEATURES].guided else None
        elif op is BatchOp.DEL:
            for slot in env[SLOTS]:
                self._guides.pop(slot, None)

    def _fill_masks(self, masks: Mirror, env: TensorMap) -> None:
        assert self._grammars is not None
        rows = [row for row, _ in env[GUIDED_ROWS]]
        guides = [self._guides[slot] for _, slot in env[GUIDED_ROWS]]
        tokens = [_next_draw(guide) for guide in guides]
        failures = self._grammars.advance_and_fill([guide.matcher for guide in guides], tokens, rows, masks.host)
        for index, reason in failures.items():
            guides[index].fail(f"the grammar of response_format failed: {reason}")
        copy, width = env[COPY], masks.host.strides[0]
        for row in rows:
            copy.add(masks.device_address + row * width, masks.host_address + row * width, width)


def _next_draw(guide: Guide) -> int:
    """The draw that the matcher has not seen, or -1 before the first. Every draw has a mask, so there is just one."""
    unseen = guide.drawn(guide.consumed)
    guide.consumed += len(unseen)
    return unseen[0] if unseen else -1
