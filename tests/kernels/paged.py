"""Steps and caches for the tests of every kind of paged attention."""

import numpy as np

from tmcy.backend.layouts import BLOCK_TOKENS, PREFILL_TILE, StepPlan

# A sequence is the tokens that it gives to each step. Lengths sit on both sides of the edges of
# warps' shares (16), blocks (64) and tiles (128).
EDGES = [(2, 1, 1), (15, 1, 1), (63, 1, 1), (127, 1, 130), (129, 2, 1), (1, 70, 1), (256, 1, 200), (700, 1, 1)]
# The same for up to eight tokens a row, which start, end and straddle at those edges.
DRAFTS = [(8, 8, 1), (1, 3, 7), (13, 5, 2), (60, 8, 65), (62, 2, 4), (127, 2, 8), (250, 7, 33), (505, 8, 1)]


def _plan_step(runs, tables, window, *, splits, query_tokens, freed_block):
    """`runs` is (first position, count) for each sequence. Work lists end with an unused item."""
    decode, prefill, blocks, token = [], [], [], 0
    for (position, count), table in zip(runs, tables, strict=True):
        start, freed = len(blocks), max(0, position + 1 - window) // BLOCK_TOKENS if window else 0
        blocks += [freed_block] * freed + list(table[freed:])
        if count <= query_tokens:
            decode += [(token, position, start, split, splits, count) for split in range(splits)]
        else:
            prefill += [
                (token + i, position + i, start, min(PREFILL_TILE, count - i)) for i in range(0, count, PREFILL_TILE)
            ]
        token += count
    prefill.sort(key=lambda item: -item[1] - item[3])
    most = max((item[-1] for item in decode), default=1)
    return StepPlan(None, np.int32([*decode, (0,) * 6]), np.int32([*prefill, (0,) * 4]), np.int32(blocks), None, most)


def plan_steps(rig, sequences, window=0, **options):
    """A plan for each step, and the blocks that they need. Those behind the window give way to one that stays NaN."""
    sizes = [-(-sum(counts) // BLOCK_TOKENS) for counts in sequences]
    freed_block, *others = rig.rng.permutation(sum(sizes) + 1)
    tables, plans = np.split(others, np.cumsum(sizes[:-1])), []
    for step in range(len(sequences[0])):
        runs = [(sum(sequence[:step]), sequence[step]) for sequence in sequences]
        plans.append(_plan_step(runs, tables, window, freed_block=freed_block, **options))
    return plans, sum(sizes) + 1


class NanCache:
    """Blocks with gaps between them, full of a byte that makes NaN in every float type, after `skipped` others."""

    def __init__(self, side, shape, count, skipped=0):
        self._side, self._columns = side, np.s_[16 : 16 + side.device.kv_block_bytes(shape)]
        pool = side.arena.empty((skipped + count, self._columns.stop + 32), np.uint8)
        self.blocks, self._used = pool[:, self._columns], pool[skipped:]
        side.device.copy(np.full(self._used.shape, 255, np.uint8), out=self._used)

    def assert_gaps_untouched(self):
        assert (np.delete(self._side.get(self._used), self._columns, axis=1) == 255).all()
