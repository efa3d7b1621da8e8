"""The step loop, the scheduler, the planner and the block pool together, on a toy model."""

from __future__ import annotations

import itertools
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.runtime.toy import FULL, POISON, RECURRENT, Toy, expected
from tmcy.backend.layouts import Outcome
from tmcy.runtime.progress import Ending


def text(length: int, kind: int = 0) -> list[int]:
    return [100 + (kind * 31 + index * (kind + 1)) % 800 for index in range(length)]


def cached(toy: Toy, prompt: list[int], **options: object) -> int:
    progress = toy.submit(prompt, 1, **options)
    toy.run()
    assert progress.tokens() == expected(prompt, 1)
    return progress.metrics.cached_tokens


lengths = st.one_of(st.integers(1, 200), st.sampled_from([63, 64, 65, 127, 128, 129, 192]))
requests = st.fixed_dictionaries(
    {
        "prompt": st.builds(
            lambda a, kind, b: text(a, kind) + text(b, 7), lengths, st.integers(0, 1), st.integers(0, 40)
        ),
        "count": st.sampled_from([0, 1, 2, 30, 70]),
        "stop": st.one_of(st.none(), st.integers(0, 96)),
        "id": st.integers(0, 1),
        "priority": st.sampled_from([0, 0, 0, -1]),
        "guided": st.sampled_from([False, False, True]),
        "arrives": st.integers(0, 20),
        "cancelled": st.one_of(st.none(), st.integers(0, 60)),
    }
)


@settings(max_examples=250)
@given(
    st.lists(requests, min_size=1, max_size=8),
    st.integers(5, 12),
    st.integers(1, 6),
    st.sampled_from([7, 64, 100, 700]),
    st.integers(1, 2),
    st.sampled_from([1, 30]),
    st.sampled_from([(FULL,), (FULL,), (70,), (5, FULL), (64, 128), (RECURRENT, FULL), (RECURRENT, 100)]),
    st.sampled_from([0, 1, 3, 7]),
)
def test_any_load_on_any_engine_samples_the_right_tokens_and_gives_everything_back(
    load, blocks, slots, budget, phases, hash_bits, groups, drafts
):
    sizes = {"blocks": blocks * len(groups), "slots": slots, "budget": budget, "phases": phases}
    toy = Toy(**sizes, hash_bits=hash_bits, groups=groups, drafts=drafts, adaptive=slots % 2)
    toy.is_right, toy.is_late = lambda position: position % 11 < 8, itertools.cycle([0, 0, 1, 1, 0, 0, 0]).__next__
    waiting, started, clock = sorted(load, key=lambda request: request["arrives"]), [], itertools.count()

    def tick() -> None:
        now = next(clock)
        while waiting and waiting[0]["arrives"] <= now:
            request = waiting.pop(0)
            options = {name: request[name] for name in ("id", "priority", "guided")}
            started.append((request, toy.submit(*map(request.get, ("prompt", "count", "stop")), **options)))
        for request, progress in started:
            if request["cancelled"] == now:
                progress.interrupt(Ending.CANCELLED)

    toy.on_wait = tick
    while waiting:
        tick()
        figures = toy.run()

    for request, progress in started:
        whole = expected(request["prompt"], request["count"], request["stop"])
        if progress.ending == Ending.CANCELLED:
            assert progress.tokens() == whole[: progress.generated]
        else:
            assert progress.tokens() == whole
            assert progress.ending == (Ending.STOP if request["stop"] in whole else Ending.LENGTH)
    assert (figures["active_blocks"], figures["active_seqs"], figures["free_slots"]) == (0, 0, slots)
    assert sorted(toy.signals.take(0)[1]) == list(range(len(load)))
    toy.cache.reset()
    assert (toy.cache.pool.cached, toy.cache.pool.tree.size) == (0, 0)


def test_the_youngest_is_preempted_and_resumes_from_what_the_cache_kept():
    toy = Toy(blocks=6, budget=512)
    old, young = toy.submit(text(120), 60), toy.submit(text(250, 1), 60)
    figures = toy.run()
    assert (old.metrics.preemptions, young.metrics.preemptions, figures["preemptions"]) == (0, 1, 1)
    assert (old.tokens(), young.tokens()) == (expected(text(120), 60), expected(text(250, 1), 60))
    assert max(shape[0] for shape in toy.shapes[1:]) <= 128  # not the 250 and more of a fresh start


def test_decoding_goes_on_beside_a_long_prefill():
    toy = Toy(budget=50)
    short, long = toy.submit(text(5), 10), toy.submit(text(900, 1), 1)
    figures = toy.run()
    assert figures["steps"] == 19 and figures["partial_prefills"] == 18
    assert short.metrics.finish_time <= long.metrics.first_token_time


def test_no_step_is_spent_past_the_length_limit():
    toy = Toy()
    toy.submit(text(10), 20)
    figures = toy.run()
    assert (figures["steps"], figures["overlapped_steps"]) == (20, 19)


def test_samples_of_one_prompt_share_it_within_one_step():
    toy = Toy(budget=400)
    samples = [toy.submit(text(200), 1) for _ in range(8)]
    assert toy.run()["steps"] == 1
    assert [sample.metrics.cached_tokens for sample in samples] == [0] + [192] * 7


def test_a_hit_leaves_the_last_token_and_any_wanted_position_to_compute():
    toy = Toy()
    assert [cached(toy, text(n)) for n in (192, 192, 193, 100)] == [0, 128, 192, 64]
    assert cached(toy, text(193), outputs=(70, 193)) == 64


def test_generated_blocks_are_cached_too():
    toy = Toy()
    first = toy.submit(text(10), 130)
    toy.run()
    assert cached(toy, text(10) + first.tokens()) == 128


def test_equal_tokens_after_another_prefix_or_under_another_salt_are_no_hit():
    toy = Toy()
    cached(toy, text(64, 1) + text(65))
    assert cached(toy, text(64, 2) + text(65)) == cached(toy, text(65)) == 0
    assert cached(toy, text(65), id=1) == cached(toy, text(65), variant=65) == 0
    assert cached(toy, text(65)) == 64


def test_eviction_takes_the_least_recently_used_and_tails_first():
    toy = Toy(blocks=7)
    for kind in (0, 1, 0):
        cached(toy, text(193, kind))
    cached(toy, text(129, 2))  # needs two blocks more than are free
    assert cached(toy, text(193, 0)) == 192
    assert cached(toy, text(193, 1)) == 64


def test_a_transient_salt_leaves_nothing_even_if_cancelled_while_preempted():
    toy = Toy(blocks=6, budget=512)
    toy.submit(text(120), 60, id=1, transient=True)
    young = toy.submit(text(250, 1), 60, id=2, transient=True)
    toy.on_wait = lambda: young.metrics.preemptions and young.interrupt(Ending.CANCELLED)
    assert toy.run()["free_blocks"] == 6 and young.ending == Ending.CANCELLED


def test_the_blocks_of_a_sequence_that_was_not_finite_are_not_kept():
    toy = Toy()
    failed = toy.submit([POISON, *text(200)], 5)
    assert toy.run()["cached_blocks"] == 0
    assert (failed.ending, failed.tokens()) == (Ending.NOT_FINITE, [])


@pytest.mark.parametrize(("rows", "bucket"), [(1, 1), (3, 4), (9, 16), (25, 32), (33, 48), (129, 160), (257, 300)])
def test_decode_steps_are_padded_to_a_bucket_within_the_limit(rows, bucket):
    toy = Toy(blocks=300, slots=300, phases=1)
    for index in range(rows):
        toy.submit([index], 3)
    assert toy.run()["graph_captures"] == 1
    assert [(shape[0], shape[2], shape[3]) for shape in toy.shapes] == [(bucket, 0, bucket)] * 3


def test_a_large_prefill_is_launched_at_its_exact_size():
    toy = Toy(budget=1000)
    toy.submit(text(600), 1)
    assert toy.run()["graph_replays"] == 0
    assert toy.shapes == [(600, 0, 5, 1)]


@pytest.mark.parametrize(
    ("length", "padded", "replays"), [(513, 640, 1), (1024, 1024, 1), (1025, 1280, 1), (2048, 2048, 1), (2049, 2049, 0)]
)
def test_a_prefill_is_a_graph_up_to_the_backends_limit(length, padded, replays):
    toy = Toy(budget=3000, graph_tokens=2048)
    toy.submit(text(length), 1)
    assert toy.run()["graph_replays"] == replays
    assert [shape[0] for shape in toy.shapes] == [padded]


def test_large_mixed_steps_share_their_graphs():
    toy = Toy(slots=16, budget=1024, phases=1, graph_tokens=1024)
    for prompts in (1, 3, 7, 16):
        for index in range(prompts):
            toy.submit([prompts, index, *text(1000 // prompts - 2)], 1)
        captures = toy.run()["graph_captures"]
    assert (captures, len(toy.shapes)) == (1, 4)


def test_only_the_most_recently_used_graphs_are_kept():
    toy, captures = Toy(phases=1, max_graphs=2), []
    for rows in (1, 2, 1, 4, 1, 2):
        for _ in range(rows):
            toy.submit([5], 2)
        captures.append(toy.run()["graph_captures"])
    assert captures == [1, 2, 2, 3, 3, 4] and sum(graph is not None for graph in toy.graphs) == 2


def slow_steps_then_smaller_batches(max_graphs):
    """The graphs that were captured during 20 steps of 20 rows, and those captured after that."""
    toy = Toy(slots=20, max_graphs=max_graphs)
    toy.on_wait = lambda: time.sleep(0.05)  # far longer than a capture, even on a busy machine
    for index in range(20):
        toy.submit([index], 20)
    ahead, toy.on_wait = toy.run()["graph_captures"], lambda: None
    requests = [toy.submit([index], 3 + 2 * index) for index in range(20)]
    later = toy.run()["graph_captures"] - ahead
    assert [len(request.tokens()) for request in requests] == list(range(3, 43, 2))
    return ahead, later


def test_smaller_batches_graphs_are_captured_while_the_host_would_wait():
    assert slow_steps_then_smaller_batches(max_graphs=96) == (12, 0)  # of 20, 16, 8, 4, 2 and 1 rows, for two phases


def test_graphs_captured_ahead_take_at_most_half_of_the_room():
    assert slow_steps_then_smaller_batches(max_graphs=12) == (6, 6)


def test_no_graph_is_captured_ahead_if_the_device_would_wait_for_it():
    toy = Toy(slots=20, max_graphs=96)
    toy.capture = lambda descriptor: time.sleep(0.2) or Toy.capture(toy, descriptor)
    for index in range(20):
        toy.submit([index], 10)
    assert toy.run()["graph_captures"] == 2


def test_a_higher_priority_starts_first_and_displaces_a_lower_one():
    toy = Toy(blocks=4, slots=2)
    low, later = toy.submit(text(200), 50), []
    toy.on_wait = lambda: later or later.extend(toy.submit(text(200, kind), 5, priority=-kind) for kind in (1, 2))
    toy.run()
    assert later[1].metrics.finish_time <= later[0].metrics.first_token_time <= low.metrics.finish_time
    assert low.metrics.preemptions == 1 and low.tokens() == expected(text(200), 50)


@pytest.mark.parametrize(("right", "steps", "accepted"), [(True, 11, 30), (False, 41, 0)])
@pytest.mark.parametrize("phases", [1, 2])
def test_the_host_learns_at_update_how_many_drafts_the_device_kept(right, steps, accepted, phases):
    toy = Toy(drafts=3, phases=phases)
    toy.is_right = lambda position: right
    progress = toy.submit(text(50), 41)
    figures = toy.run()
    assert progress.tokens() == expected(text(50), 41)
    assert (figures["steps"], figures["accepted_tokens"], progress.metrics.accepted_tokens) == (steps, *[accepted] * 2)
    assert all(prefill_items == 0 for _, _, prefill_items, _ in toy.shapes[1:])


@pytest.mark.parametrize(("rows", "right", "low", "high"), [(1, True, 6, 7), (1, False, 0, 0.3), (60, False, 0, 0.3)])
def test_the_number_of_drafts_follows_their_acceptance(rows, right, low, high):
    toy = Toy(drafts=7, adaptive=True, slots=rows, blocks=400)
    toy.is_right = lambda position: right
    for _ in range(rows):
        toy.submit([5], 400 if rows == 1 else 60)
    figures = toy.run()
    assert low <= figures["draft_tokens"] / figures["steps"] / rows <= high


def test_a_late_mask_delays_only_its_own_request():
    toy = Toy()
    toy.is_late = itertools.chain([True] * 30, itertools.repeat(False)).__next__
    guided, plain = toy.submit(text(10), 5, guided=True), toy.submit(text(10, 1), 20)
    assert toy.run()["steps"] == 35
    assert plain.metrics.finish_time <= guided.metrics.first_token_time and guided.tokens() == expected(text(10), 5)


def test_the_endings_begin_with_the_outcomes_that_kernels_write():
    assert [outcome.name for outcome in Outcome][1:] == [Ending(outcome).name for outcome in Outcome][1:]


@pytest.mark.parametrize(("graph_tokens", "replays"), [(64, 4), (32, 0)])
def test_a_large_step_that_keeps_its_size_becomes_a_graph_without_padding(graph_tokens, replays):
    toy = Toy(budget=200, graph_tokens=graph_tokens)
    assert cached(toy, text(1200)) == 0
    assert toy.figures()["graph_replays"] == replays
    assert [shape[0] for shape in toy.shapes] == [200] * 6
