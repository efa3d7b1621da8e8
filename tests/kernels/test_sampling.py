import itertools

import numpy as np
import pytest

from tmcy.backend.layouts import (
    MAX_PREFIX_TOKENS,
    MAX_RULES,
    PADDING,
    RULE,
    SETTINGS,
    Outcome,
    Row,
    RuleKind,
    SlotState,
    StepPlan,
)

pytestmark = pytest.mark.gpu

NEUTRAL = {"temperature": 1, "top_p": 1, "repetition_penalty": 1, "max_length": 10**6, "logprobs": -1}
LENGTH = 700  # of every history
FILTERS = [
    {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    for temperature, top_k, top_p, min_p in itertools.product([0.7, 2], [0, 2, 40, 3000], [1, 0.9, 0.2], [0, 0.05])
] + [{"temperature": 0}, {"temperature": 1e-4}]


class Batch:
    """Rows of settings in shuffled slots, and a last row of padding."""

    def __init__(self, rng, vocab, rows):
        self.vocab, self.rows = vocab, len(rows)
        self.slots = rng.permutation(len(rows))
        self.history = rng.integers(min(vocab, 5000), size=(len(rows), LENGTH + 1), dtype=np.int32)
        self.settings = np.zeros(len(rows), SETTINGS)
        self.rules = np.zeros((len(rows), MAX_RULES), RULE)
        self.prefixes = np.zeros((len(rows), MAX_PREFIX_TOKENS), np.int32)
        self.settings["seed"] = rng.integers(2**64, size=len(rows), dtype=np.uint64)
        for slot, row in zip(self.slots, rows, strict=True):
            for name, value in (NEUTRAL | row).items():
                self.settings[name][slot] = value
        self.starts = np.cumsum([0, *(self.settings["logprobs"][self.slots] + 1)])
        self.logits = np.full((len(rows) + 1, vocab + 5), np.nan, np.float32)
        self.logits[:-1, :vocab] = 3 * rng.standard_normal((len(rows), vocab), np.float32)

    def add_rule(self, row, kind, token, value=0.0, prefix=()):
        slot = self.slots[row]
        index = self.settings["rule_count"][slot]
        self.rules[slot, index] = kind, token, value, 4 * index, len(prefix)
        self.prefixes[slot, 4 * index : 4 * index + len(prefix)] = prefix
        self.settings["rule_count"][slot] += 1

    def tail(self, row, count):
        return self.history[self.slots[row], LENGTH - count : LENGTH]

    def state(self, side, lengths=None):
        settings, rules = self.settings.view(np.int32).reshape(-1, 16), self.rules.view(np.int32)
        lengths = np.array(lengths or [0] * self.rows, np.int32)
        return side.put(SlotState(self.history, settings, rules.reshape(-1, MAX_RULES, 5), self.prefixes, lengths))

    def run(self, side, masks=None):
        """The whole of generation, with every array that it writes."""
        ops = side.device.sampling_ops(self.vocab, side.arena, max_rows=self.rows + 1)
        rows = [(0, slot, LENGTH, start) for slot, start in zip(self.slots, self.starts, strict=False)]
        samples = side.put(np.array([*rows, (0, PADDING, 0, 0)], np.int32))
        state = self.state(side)
        raw, processed = side.put_exact(self.logits), side.nans(*self.logits.shape, dtype=np.float32)
        sampled, cutoffs = (
            side.put(np.full((self.rows + 1, 2), -7, np.int32)),
            side.nans(self.rows + 1, dtype=np.float32),
        )
        entries = side.put(np.full((self.starts[-1] + 1, 2), -7, np.int32))
        ops.process(raw, samples, state, side.put(masks), out=processed)
        ops.sample(processed, samples, state, sampled=sampled, cutoffs=cutoffs)
        ops.logprobs(raw, processed, samples, state, sampled, cutoffs, out=entries)
        ops.commit(samples, state, sampled=sampled)
        logits = side.get(processed)[:-1, : self.vocab]
        return {
            "logits": logits,
            "survivors": (logits >= side.get(cutoffs)[:-1, None]).sum(1),
            "sampled": side.get(sampled),
            "entries": side.get(entries),
            "lengths": side.get(state.lengths),
            "history": side.get(state.history),
        }


def assert_same_entries(got, want):
    got_values, want_values = got[..., 1].view(np.float32), want[..., 1].view(np.float32)
    np.testing.assert_allclose(got_values, want_values, rtol=1e-5, atol=1e-5)
    possible = want_values != -np.inf
    np.testing.assert_array_equal(got[..., 0][possible], want[..., 0][possible])


@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize("vocab", [5, 128, 1003, 151936])
def test_filters_and_draws(untyped_rig, vocab, ties):
    batch = Batch(untyped_rig.rng, vocab, FILTERS)
    if ties:
        batch.logits = batch.logits.round()
    got, want = untyped_rig.both(batch.run)
    np.testing.assert_array_equal(got["sampled"], want["sampled"])
    np.testing.assert_array_equal(got["history"], want["history"])
    # Probabilities are summed to about 1e-6, and in a long flat tail that can be a token or two.
    np.testing.assert_allclose(got["survivors"], want["survivors"], rtol=1e-4)


RESHAPED = {
    "flat": lambda logits, _: logits / 30,
    "wide": lambda logits, _: logits,
    "peaked": lambda logits, _: logits + 20 * (logits > 10),
    "equal": lambda logits, _: 0 * logits,
    "sorted": lambda logits, _: np.sort(logits),
    "far from zero": lambda logits, _: logits - 3000,
    "mostly banned": lambda logits, rng: np.where(rng.random(logits.shape) < 0.003, logits, -np.inf),
}


@pytest.mark.parametrize("logits", RESHAPED)
def test_draws_without_top_k_need_no_cutoff(untyped_rig, logits):
    """A small top-p makes the GPU refuse several tokens in a row. Only every other row asks for its cutoff."""
    vocab, choices = 20002, itertools.product([0.3, 1, 50], [1, 0.95, 0.5, 0.02, 1e-9], [0, 0.01], range(4))
    rows = [{"temperature": t, "top_p": p, "min_p": m, "processed_logprobs": copy % 2} for t, p, m, copy in choices]
    batch = Batch(untyped_rig.rng, vocab, rows)
    batch.logits[:, :vocab] = RESHAPED[logits](batch.logits[:, :vocab], untyped_rig.rng)

    def run(side):
        samples = side.put(np.array([(0, slot, LENGTH, 0) for slot in batch.slots], np.int32))
        sampled, cutoffs = side.put(np.full((len(rows), 2), -7, np.int32)), side.nans(len(rows), dtype=np.float32)
        side.device.sampling_ops(vocab, side.arena, max_rows=len(rows)).sample(
            side.put_exact(batch.logits),
            samples,
            batch.state(side),
            sampled=sampled,
            cutoffs=cutoffs,
            all_cutoffs=False,
        )
        finite = np.maximum(side.get(cutoffs)[:, None], -1e30)
        return side.get(sampled), (batch.logits[:-1] >= finite).sum(1)

    (got, got_survivors), (want, want_survivors) = untyped_rig.both(run)
    np.testing.assert_array_equal(got, want)
    assert not got_survivors[::2].any() and got_survivors[1::2].all()
    np.testing.assert_allclose(got_survivors, want_survivors, atol=1, rtol=1e-4)


@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize("vocab", [1024, 50001])
def test_logprobs(untyped_rig, vocab, ties):
    rows = [
        {"logprobs": count, "processed_logprobs": processed} | filters
        for count, processed in itertools.product([-1, 0, 5, 1024], [0, 1])
        for filters in ({"temperature": 0}, {"temperature": 0.5}, {"top_k": 20, "repetition_penalty": 2})
    ]
    batch = Batch(untyped_rig.rng, vocab, rows)
    if ties:
        batch.logits = batch.logits.round()
    got, want = untyped_rig.both(batch.run)
    assert_same_entries(got["entries"], want["entries"])


def test_penalties_rules_and_masks(untyped_rig):
    rng, vocab = untyped_rig.rng, 9001
    rows = [
        {},
        {"repetition_penalty": 1.3, "prompt_length": 300},
        {"presence_penalty": 0.5, "frequency_penalty": -0.25, "prompt_length": 300},
        {"min_length": LENGTH + 1, "guided": 1},
        {"min_length": LENGTH},
    ]
    batch = Batch(rng, vocab, rows)
    for row in range(1, len(rows)):
        for token in rng.permutation(vocab)[:400]:
            batch.add_rule(row, RuleKind.BIAS, token, rng.normal())
        batch.add_rule(row, RuleKind.BAN, 0)
        batch.add_rule(row, RuleKind.BAN, 4096, prefix=batch.tail(row, 3))
        batch.add_rule(row, RuleKind.BAN, 4097, prefix=batch.tail(row, 3) + [0, 1, 0])
        batch.add_rule(row, RuleKind.HOLD, vocab - 1)
    masks = rng.integers(-(2**31), 2**31, size=(len(rows) + 1, -(-vocab // 32)), dtype=np.int32)
    got, want = untyped_rig.both(lambda side: batch.run(side, masks))
    np.testing.assert_allclose(got["logits"], want["logits"], rtol=1e-6, atol=1e-6, equal_nan=False)


def test_outcomes(untyped_rig):
    greedy = {"temperature": 0}
    rows = [greedy, greedy, greedy, greedy | {"max_length": LENGTH + 1}, {"logprobs": 3}, {}, {"logprobs": 3}]
    batch = Batch(untyped_rig.rng, 300, rows)
    batch.logits[:, 7] = 100
    batch.add_rule(0, RuleKind.STOP, 7)
    batch.add_rule(1, RuleKind.STOP, 7, prefix=batch.tail(1, 2))
    batch.add_rule(2, RuleKind.STOP, 7, prefix=batch.tail(2, 2) + 1)
    batch.add_rule(4, RuleKind.BAN, 299)
    batch.logits[4, 299], batch.logits[5, 0], batch.logits[6] = np.nan, np.inf, -np.inf
    got, want = untyped_rig.both(batch.run)
    np.testing.assert_array_equal(got["sampled"], want["sampled"])
    names = ["STOP", "STOP", "CONTINUE", "LENGTH", "NOT_FINITE", "NOT_FINITE", "NOTHING_ALLOWED"]
    assert [Outcome(code).name for code in got["sampled"][:-1, 1]] == names


def test_scores_of_rows_beyond_two_to_the_31_elements(untyped_rig):
    vocab, last = 151936, 3 * untyped_rig.rng.standard_normal((2, 151936), np.float32)

    def run(side):
        rows = 15000 if side is untyped_rig.gpu else 2
        logits, out = side.arena.zeros((rows, vocab), np.float32), side.arena.empty((rows, 4, 2), np.int32)
        side.device.copy(last, out=logits[-2:])
        ops = side.device.sampling_ops(vocab, side.arena, max_rows=1)
        ops.score(logits, side.put(np.full(rows, vocab - 1, np.int32)), out=out)
        return side.get(out[-2:])

    assert_same_entries(*untyped_rig.both(run))


def test_a_sequence_keeps_its_samples_while_its_drafts_are_right(untyped_rig):
    """Each slot has ten tokens and the drafts 1, 2, 3. Slot 3 stops at 2, and slot 4 has room for two tokens."""
    tokens = [[1, 2, 3, 4], [1, 9, 3, 4], [9, 2, 3, 4], [1, 2, 3, 4], [1, 2, 3, 4], [1, 0, 3, 4]]
    batch = Batch(untyped_rig.rng, 300, [{}] * 6)
    batch.slots = np.arange(6)
    batch.settings["max_length"][4], batch.history[:, 10:13] = 12, [1, 2, 3]
    batch.add_rule(3, RuleKind.STOP, 2, prefix=[1])
    results = np.stack([np.ravel(tokens), np.zeros(24)], axis=1).astype(np.int32)
    results[21, 1] = Outcome.NOT_FINITE

    def run(side):
        state, sampled = batch.state(side), side.put(results)
        samples = side.put(np.array([(0, slot, 10 + index, 0) for slot in range(6) for index in range(4)], np.int32))
        side.device.sampling_ops(300, side.arena, max_rows=24).commit(samples, state, sampled=sampled)
        return side.get(sampled)[:, 1].reshape(6, 4), side.get(state.lengths), side.get(state.history)

    got, want = untyped_rig.both(run)
    for pair in zip(got, want, strict=True):
        np.testing.assert_array_equal(*pair)
    assert got[1].tolist() == [14, 12, 11, 12, 12, 11]
    assert (got[0] != Outcome.DISCARDED).sum(1).tolist() == [4, 2, 1, 2, 2, 2]


def test_positions_follow_the_lengths_on_the_device(untyped_rig):
    batch = Batch(untyped_rig.rng, 300, [{"logprobs": 2}] * 4)
    rows = [
        Row(
            2,
            0,
            300,
            100,
            follows=0,
            rope_length=400,
            sample=0,
            samples=1,
            logprobs_at=0,
            table=0,
            first_item=0,
            items=0,
        ),
        Row(
            0,
            300,
            4,
            507,
            follows=1,
            rope_length=400,
            sample=1,
            samples=4,
            logprobs_at=3,
            table=0,
            first_item=1,
            items=200,
        ),
        Row(
            3,
            304,
            1,
            450,
            follows=0,
            rope_length=400,
            sample=5,
            samples=1,
            logprobs_at=15,
            table=0,
            first_item=0,
            items=1,
        ),
        Row(
            1,
            305,
            130,
            0,
            follows=0,
            rope_length=400,
            sample=6,
            samples=0,
            logprobs_at=18,
            table=0,
            first_item=0,
            items=0,
        ),
        Row(
            PADDING,
            435,
            13,
            0,
            follows=0,
            rope_length=400,
            sample=6,
            samples=2,
            logprobs_at=0,
            table=0,
            first_item=0,
            items=0,
        ),
        Row(*[0] * 12),
    ]

    def run(side):
        tokens, work, samples = (side.put(np.full(shape, -7, np.int32)) for shape in [(448, 3), (203, 6), (8, 4)])
        state, plan = batch.state(side, lengths=[505, -1, -1, -1]), StepPlan(tokens, work, None, None, samples)
        ops = side.device.sampling_ops(300, side.arena, max_rows=8)
        ops.derive_positions(side.put(np.array(rows, np.int32)), state, samples=samples, plan=plan)
        return [side.get(array) for array in (tokens, work, samples)]

    got, want = untyped_rig.both(run)
    for pair in zip(got, want, strict=True):
        np.testing.assert_array_equal(*pair)
    assert got[0][300].tolist() == [0, 504, 505] and got[2][4].tolist() == [303, 0, 508, 12]
