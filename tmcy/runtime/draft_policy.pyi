from collections.abc import Sequence

class DraftPolicy:
    def __init__(
        self,
        max_drafts: int = 0,
        *,
        lookahead: int = 0,
        adaptive: bool = True,
        verify_seconds: Sequence[float] = (0,),
        draft_seconds: Sequence[Sequence[float]] = (),
        context_seconds: float = 0,
    ) -> None: ...
    @property
    def max_drafts(self) -> int: ...
    @property
    def lookahead(self) -> int: ...
