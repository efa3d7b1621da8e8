"""The records that the host writes and kernels read.

`cuda/common/layouts.cuh` mirrors each of them, and `tmcy/runtime/records.pxd` some. A test compares every field.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

Array = Any
"""A CuPy array on the GPU backend and a NumPy array on the reference backend.

Code above the backend may slice, reshape and view one, and read its shape and dtype. It never
reads or writes elements, because work on the array may still be queued.
"""

BLOCK_TOKENS = 64
"""Tokens in one block of the KV cache."""

PREFILL_TILE = 128
"""The most query tokens in one item of `StepPlan.prefill_work`."""

MAX_DRAFTS = 15
"""The most draft tokens that a step verifies for one sequence."""

SHARED_WAVES, SHARED_RUNS_PER_SLOT = 3, 4
"""What bounds the work on shared prefixes: see `SharingPolicy.records`."""

MAX_LOGPROBS = 1024
"""The most alternatives reported for one token."""

MAX_RULES = 2048
"""The most biases, bans and stops that one request may have, all together."""

MAX_PREFIX_TOKENS = 4096
"""The most tokens in the prefixes of one request's rules, all together."""

PADDING = -1
"""The slot of a token or sample that only fills a bucket."""


def _int_record(*names: str) -> np.dtype:
    return np.dtype([(name, np.int32) for name in names])


class Row(NamedTuple):
    """One sequence's part in a step, as the host schedules it.

    Attributes:
        token, count: its tokens are that many of the step's, from that index on.
        position: of its first token.
        follows: the row starts at the slot's newest token, of which `position` is only an upper bound.
        rope_length: the least `rope_length` of its tokens: the prompt's length, or that of its last recomputation.
        sample, samples: its last `samples` tokens get rows of logits, from that index on.
        logprobs_at: where its entries start in the step's logprob buffer.
        table: where its block table starts in `StepPlan.blocks`.
        first_item, items: its part of `StepPlan.decode_work`.
    """

    slot: int
    token: int
    count: int  # type: ignore[assignment]
    position: int
    follows: int
    rope_length: int
    sample: int
    samples: int
    logprobs_at: int
    table: int
    first_item: int
    items: int

    @property
    def end(self) -> int:
        return self.position + self.count

    def tokens(self, start: int, end: int) -> slice:
        """Where positions [start, end) are among the step's tokens."""
        return slice(self.token + start - self.position, self.token + end - self.position)


ROW = _int_record(*Row._fields)
TOKEN = _int_record("slot", "position", "rope_length")
DECODE_WORK = _int_record("token", "position", "table", "split", "splits", "count")
PREFILL_WORK = _int_record("token", "position", "table", "count")
SHARED_WORK = _int_record("first_member", "members", "table", "first_block", "end_block", "share")
SHARED_PREFIX = _int_record("blocks", "first_record", "shares")
RECURRENT_WORK = _int_record("token", "position", "table", "count", "first_chunk", "sample")
SAMPLE = _int_record("token", "slot", "length", "logprobs_at")


@dataclass(frozen=True)
class SharedPrefixes:
    """The first blocks that decoding sequences have in common, so that attention can read them once for all.

    A sequence's shared blocks are cut into *shares*. Attention over one share leaves a *record* for each of
    the sequence's tokens, and attention over its own blocks merges those. A layer may ignore all this, as
    one with a window does.

    Attributes:
        work: (first_member, members, table, first_block, end_block, share). That many entries of `members`
            attend to those blocks of the table, as their share of that number. The longest items come first.
            Unused ones come last and have `members` 0.
        members: the index of a sequence's first item in `StepPlan.decode_work`. One-dimensional.
        prefixes: (blocks, first_record, shares) for each item of `decode_work`. The sequence's first `blocks`
            are shared, and lie before its tokens. Share s leaves token t's record at first_record + s × count + t.
    """

    work: Array
    members: Array
    prefixes: Array


@dataclass(frozen=True)
class StepPlan:
    """What one step computes: contiguous int32 device arrays, one record per row.

    Shapes and addresses are fixed in a captured graph; contents change with every step. A sequence is
    *decoding* if its tokens are in `decode_work`, which takes a few at most, and otherwise
    *prefilling*. A work list with no rows launches nothing.

    Attributes:
        tokens: (slot, position, rope_length) for each token. Its id is `history[slot, position]`.
            `rope_length` is max(`Row.rope_length`, position + 1), on which dynamic RoPE depends.
        decode_work: (token, position, table, split, splits, count). A decoding sequence gives `count`
            consecutive tokens, starting at `token` and `position`. It has `splits` adjacent items,
            numbered from 0, that share the context it sees evenly; a share may be empty. Sequences
            with the longest shares come first. Unused items have `splits` 0.
        prefill_work: (token, position, table, count). An item is `count` consecutive tokens of one
            sequence, at most `PREFILL_TILE`, starting at `token` and `position`. Items are sorted
            by falling `position + count`. Unused items come last and have `count` 0.
        blocks: the block tables of all sequences, back to back. A sequence's positions
            64 i .. 64 i + 63 are in block `blocks[table + i]`. One-dimensional.
        samples: (token, slot, length, logprobs_at) for each row of logits. `token` is the index
            of the token whose hidden state gives the row, `length` is the position of the token to
            be sampled, and `logprobs_at` is where its entries start in the step's logprob buffer.
            A sequence's rows are adjacent, by rising length. A padding row has slot `PADDING` and token 0.
        max_query_tokens: no `count` of `decode_work` is larger. A host integer, fixed in a graph.
        recurrent_work: (token, position, table, count, first_chunk, sample) for each sequence, if the model has a
            recurrent cache group. Prefilling sequences come first, with `sample` -1, and unused items, with `count` 0,
            last. A decoding sequence has `Row.sample`, and its `position` is an upper bound of that in `tokens`.
            `table` indexes a recurrent group's `blocks`, which hold only the entries that the step can use; so it
            may be negative. A *chunk* is a prefilling sequence's tokens within one block. `first_chunk` counts
            the chunks of the earlier sequences.
        shared: None if too little is shared to be worth a kernel.
    """

    tokens: Array
    decode_work: Array
    prefill_work: Array
    blocks: Array
    samples: Array
    max_query_tokens: int = 1
    recurrent_work: Array = None
    shared: SharedPrefixes | None = None


class SharingPolicy(NamedTuple):
    """How the planner should cut up shared prefixes. The default is to look for none.

    Attributes:
        tile_tokens: the most tokens in a work item, counting `max_query_tokens` for each member.
        wave: the items that the device runs at once.
        min_saved_blocks: sharing must spare the device at least this many reads of a block.
    """

    tile_tokens: int = 0
    wave: int = 0
    min_saved_blocks: int = 0

    def records(self, slots: int) -> int:
        """The most that a step leaves. Where it would take more, the planner shares less."""
        return SHARED_RUNS_PER_SLOT * slots + SHARED_WAVES * self.wave * self.tile_tokens


@dataclass(frozen=True)
class SplitPolicy:
    """How far the planner should split decoding sequences to fill the device.

    With `total` unshared blocks over all decoding sequences, one that holds `n` gets
    `max(1, min(n * items // total, ceil(n / min_blocks)))` splits. A bucket of `rows` sequences
    therefore needs at most `rows + items` entries in `StepPlan.decode_work`.
    """

    items: int
    min_blocks: int
    sharing: SharingPolicy = SharingPolicy()

    @staticmethod
    def common(policies: Sequence[SplitPolicy]) -> SplitPolicy:
        """One that suits all the layers that use a plan."""
        fewest = min(policies, key=lambda policy: policy.items, default=SplitPolicy(1, 1))
        return replace(fewest, sharing=SharingPolicy(*map(min, zip(*(p.sharing for p in policies), strict=True))))


SETTINGS = np.dtype(
    [
        ("seed", np.uint64),
        ("temperature", np.float32),  # 0 is greedy; otherwise a normal float32
        ("top_k", np.int32),  # 0 is off; logits equal to the k-th stay
        ("top_p", np.float32),  # 1 is off; the shortest prefix with more mass, and its ties, stay
        ("min_p", np.float32),  # 0 is off
        ("repetition_penalty", np.float32),  # 1 is off; counts the prompt and the output
        ("presence_penalty", np.float32),  # counts the output
        ("frequency_penalty", np.float32),  # counts the output
        ("prompt_length", np.int32),  # where the output starts in the history
        ("min_length", np.int32),  # HOLD rules apply to samples at positions below this
        ("max_length", np.int32),  # the sequence ends on holding this many tokens
        ("logprobs", np.int32),  # alternatives to report, or -1 for no logprobs
        ("processed_logprobs", np.int32),  # 1: of the sampled distribution; 0: of the raw logits
        ("guided", np.int32),  # 1: the row's grammar mask applies
        ("rule_count", np.int32),
    ]
)
"""One request's generation settings: 64 bytes."""


class RuleKind(IntEnum):
    """What a rule does to its token when the history ends with the rule's prefix."""

    BIAS = 0  # add `value` to the logit; at most one such rule per token
    BAN = 1  # forbid the token
    HOLD = 2  # forbid the token until `min_length`
    STOP = 3  # end the sequence when the token is sampled


RULE = np.dtype(
    [
        ("kind", np.int32),
        ("token", np.int32),
        ("value", np.float32),
        ("prefix_start", np.int32),  # into the slot's row of `SlotState.prefixes`
        ("prefix_length", np.int32),  # 0: the rule always applies
    ]
)

SAMPLED_TOKEN = _int_record("token", "outcome")

LOGPROB = np.dtype([("token", np.int32), ("value", np.float32)])
"""On the device, an int32 array whose last dimension is 2."""


@dataclass(frozen=True)
class SlotState:
    """Generation's state on the device, indexed by slot. Every array is int32.

    Attributes:
        history: [slots, positions], the prompt, the generated tokens, and then any drafts.
        settings: [slots, 16], each row the bytes of a `SETTINGS` record.
        rules: [slots, MAX_RULES, 5], the bytes of `RULE` records.
        prefixes: [slots, MAX_PREFIX_TOKENS].
        lengths: [slots], the tokens in `history` without the drafts. Set from a slot's first sample on.
    """

    history: Array
    settings: Array
    rules: Array
    prefixes: Array
    lengths: Array


class Outcome(IntEnum):
    """How a sequence stands after a sampled token."""

    CONTINUE = 0
    STOP = 1
    LENGTH = 2
    NOT_FINITE = 3  # a logit was NaN or +inf
    NOTHING_ALLOWED = 4  # every logit was -inf
    DISCARDED = 5  # a draft before it was wrong, or the sequence ended before it
