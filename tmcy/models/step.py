"""What the blocks of one forward pass share."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tmcy.backend.attention import AttentionOps
from tmcy.backend.collectives import Collectives
from tmcy.backend.deltanet import DeltaNetOps
from tmcy.backend.layouts import Array, StepPlan
from tmcy.backend.model_ops import Epilogue, ModelOps, Operand, Store
from tmcy.core.cache_spec import LayerCache


class Scratch(NamedTuple):
    """A buffer of `width` numbers for each token. All layers share the memory of one name."""

    name: str
    width: int
    float32: bool = False


class Buffers(dict[Scratch, Array]):
    """Each `Scratch` as a contiguous [tokens, width], cut from the flat array of its name when it is first used."""

    def __init__(self, memory: Mapping[str, Array], tokens: int) -> None:
        self._memory, self._tokens = memory, tokens

    def __missing__(self, scratch: Scratch) -> Array:
        view = self[scratch] = self._memory[scratch.name][: self._tokens * scratch.width].reshape(-1, scratch.width)
        return view

    def resized(self, tokens: int, memory: Mapping[str, Array]) -> Buffers:
        """For fewer tokens, and with other memory for some names."""
        return Buffers({**self._memory, **memory}, tokens)


@dataclass
class Step:
    """One forward pass. Blocks hold indices into its sequences, which `WeightBuilder` gave them.

    Attributes:
        residual: the step's rows of the residual stream.
        plans: one for each cache group.
        rotary: the step's cosines and sines, for each RoPE.
        journals: by index into `caches`, each recurrent layer's `DeltaNetMemory.journal`, if steps can have drafts.
    """

    ops: ModelOps
    attention_ops: Sequence[AttentionOps]
    collectives: Collectives | None
    caches: Sequence[LayerCache]
    buffers: Buffers
    residual: Array
    plans: Sequence[StepPlan]
    rotary: Sequence[Array]
    deltanet_ops: Sequence[DeltaNetOps]
    journals: Mapping[int, Array]

    def summed(self, op: Callable[..., Operand], *arguments: Any, epilogue: Epilogue) -> Operand:
        """Run a block's last op, of whose result each rank has one term. The epilogue gets the sum."""
        if self.collectives is None:
            return op(*arguments, epilogue)
        stores = isinstance(epilogue, Store)
        term = op(*arguments, epilogue if stores else Store(self.buffers[term_scratch(self.residual.shape[1])]))
        self.collectives.all_reduce(term)
        return term if stores else self.ops.add_residual(term, epilogue)  # type: ignore[arg-type]


def term_scratch(hidden: int) -> Scratch:
    """Where `Step.summed` adds up the ranks' terms."""
    return Scratch("term", hidden)
