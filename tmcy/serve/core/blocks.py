"""An answer as a list of blocks (reasoning, text and tool calls), the form of the Responses and Messages APIs."""

from __future__ import annotations

import json
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Literal

from tmcy.pipeline import Response
from tmcy.pipeline.job import Job
from tmcy.serve.core.exchange import GenerationExchange
from tmcy.serve.core.wire import Json
from tmcy.text.parsing import CallArguments, CallStart, Content, Reasoning

Kind = Literal["reasoning", "text", "call"]

_KINDS: dict[type, Kind] = {Reasoning: "reasoning", Content: "text", CallStart: "call", CallArguments: "call"}


@dataclass
class Block:
    """`index` is its place in the answer. A call has a `call_id` and a `name`, and its text is its arguments."""

    kind: Kind
    index: int
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def arguments(self) -> Json | None:
        """A call's arguments, or None if they were cut off."""
        try:
            return json.loads(self.text)
        except (ValueError, RecursionError):
            return None


class BlockExchange(GenerationExchange):
    """An exchange of one answer. A protocol says which events start a stream, and open, extend and close a block.

    Attributes:
        blocks: Those of the answer so far.
    """

    blocks: list[Block]

    @abstractmethod
    def job(self) -> Job: ...

    @abstractmethod
    def started(self, first: Response) -> str: ...

    @abstractmethod
    def opened(self, block: Block) -> str: ...

    @abstractmethod
    def extended(self, block: Block, text: str) -> str: ...

    @abstractmethod
    def closed(self, block: Block, cut_short: bool) -> str: ...

    def jobs(self) -> list[Job]:
        job = self.job()
        assert job.plan is not None
        self._parser, self._has_started, self.blocks = job.plan.parser(), False, []
        return [job]

    def events(self, piece: Response) -> str:
        events = "" if self._has_started else self.started(piece)
        self._has_started, blocks = True, self.blocks
        for delta in self._parser.push(piece.text) + (self._parser.finish() if piece.finish_reason else []):
            kind, call = _KINDS[type(delta)], (delta.id, delta.name) if isinstance(delta, CallStart) else None
            if call or not blocks or blocks[-1].kind != kind:
                events += self.closed(blocks[-1], cut_short=False) if blocks else ""
                blocks.append(Block(kind, len(blocks), *call or ("", "")))
                events += self.opened(blocks[-1])
            if not isinstance(delta, CallStart):
                blocks[-1].pieces.append(delta.text)
                events += self.extended(blocks[-1], delta.text)
        if piece.finish_reason and blocks:
            events += self.closed(blocks[-1], cut_short=piece.finish_reason != "stop")
        return events
