"""What the engine holds of a request."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tmcy.engine.frontend.ledger import Ledger, Mailbox, State
from tmcy.engine.frontend.prompt import Prompt
from tmcy.generation.keys import Guide
from tmcy.generation.recipe import Recipe


class Space(NamedTuple):
    """Whose blocks a request may reuse. See `BatchTable.add`."""

    id: int
    transient: bool = False
    resumed: bool = False


@dataclass
class Work:
    """What a request asks the model to do."""

    prompt: Prompt
    recipe: Recipe
    space: Space
    guide: Guide | None = None

    @property
    def staged_bytes(self) -> int:
        return self.prompt.ids.nbytes + self.recipe.nbytes


@dataclass(eq=False)
class Request:
    """The Gateway keeps this until the request has ended, and with it every array that the device may still read.

    Attributes:
        owner: keeps the engine from being collected in the meantime.
        work: None for a request that was refused.
        announced: the state at the last call of `callback`.
    """

    ledger: Ledger
    mailbox: Mailbox
    owner: object
    callback: Callable[[], object] | None = None
    streaming: bool = False
    replica: int = 0
    session_id: int | None = None
    work: Work | None = None
    announced: State | None = None

    @property
    def ticket(self) -> int:
        return self.ledger.progress.ticket
