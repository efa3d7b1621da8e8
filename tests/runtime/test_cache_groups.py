"""Windows and recurrent states in the step loop, on a toy model."""

from __future__ import annotations

from tests.runtime.test_scheduling import cached, text
from tests.runtime.toy import FULL, RECURRENT, Toy, expected


def most_active(toy: Toy, prompt: list[int], count: int) -> int:
    levels = []
    toy.on_wait = lambda: levels.append(toy.figures()["active_blocks"])
    progress = toy.submit(prompt, count)
    toy.run()
    assert progress.tokens() == expected(prompt, count)
    return max(levels)


def test_a_window_frees_the_blocks_behind_it():
    assert most_active(Toy(groups=[256], budget=64), text(1280), 1280) <= 256 // 64 + 2


def test_chunks_shrink_so_that_a_prompt_longer_than_the_pool_passes():
    assert most_active(Toy(groups=[128], blocks=5, budget=2000), text(2000), 3) <= 5


def test_a_window_gets_hits_after_its_early_blocks_are_gone():
    toy = Toy(groups=[128], blocks=8, budget=64)
    assert [cached(toy, text(n)) for n in (1280, 1300, 200)] == [0, 1280, 0]


def test_a_hit_is_the_longest_length_that_every_group_can_resume_from():
    toy = Toy(groups=[FULL, RECURRENT], budget=1000)
    assert cached(toy, text(300)) == 0  # it leaves four blocks, and a snapshot after the fourth
    assert cached(toy, text(200) + text(100, 1)) == 0
    assert cached(toy, text(300) + text(100, 1)) == 256


def test_the_second_prompt_with_a_common_start_leaves_a_snapshot_for_the_third():
    toy = Toy(groups=[FULL, RECURRENT], budget=1000)
    assert [cached(toy, text(200) + text(200, seed)) for seed in (1, 2, 3, 4)] == [0, 0, 192, 192]


def test_decoding_keeps_only_its_latest_snapshot():
    toy = Toy(groups=[RECURRENT])
    first = toy.submit(text(100), 400)
    assert toy.run()["cached_blocks"] == 2
    assert (cached(toy, text(100)), cached(toy, text(100) + first.tokens())) == (64, 448)


def test_a_reset_forgets_the_blocks_of_running_sequences_too():
    toy = Toy()
    first = toy.submit(text(200), 20)
    toy.on_wait = lambda: first.generated == 10 and toy.cache.reset()
    toy.run()
    assert first.tokens() == expected(text(200), 20) and cached(toy, text(200)) == 0
