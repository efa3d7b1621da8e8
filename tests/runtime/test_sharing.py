"""Rows that share a prefix read it once, and samples of one prompt compute it once. The toy checks every cell."""

import random

import pytest

from tests.runtime.toy import FULL, RECURRENT, Toy, expected


def tokens(count, seed):
    return random.Random(seed).choices(range(97), k=count)


def serve(toy, prompts, count=4, **options):
    progresses = [toy.submit(prompt, count, **options) for prompt in prompts]
    toy.run()
    assert [list(progress.tokens()) for progress in progresses] == [expected(prompt, count) for prompt in prompts]
    return progresses


def computed_tokens(toy):
    return sum(row.count for step in toy.steps for row in step)


def test_each_level_of_a_tree_of_prompts_is_one_run():
    toy, system = Toy(blocks=128, budget=4096), tokens(200, 0)
    tasks = [system + tokens(190, seed) for seed in (1, 2)]
    serve(toy, [*(task + tokens(9, seed) for seed in range(3) for task in tasks), system + [5], tokens(300, 3)])
    assert sorted(toy.shared_work[-1]) == [(3, 3, 6), (3, 3, 6), (7, 0, 3)]


def test_a_long_run_is_cut_into_tiles_and_shares_that_fill_whole_waves():
    toy = Toy(blocks=128, slots=12, budget=4096)
    serve(toy, [tokens(48 * 64, 0) + [number] for number in range(12)], count=2)
    assert sorted(toy.shared_work[-1]) == sorted(2 * [(6, 0, 16), (6, 16, 32), (6, 32, 48)])


@pytest.mark.parametrize("groups", [(FULL,), (100,)])
def test_nothing_is_shared_across_salts_or_in_a_window(groups):
    toy = Toy(budget=4096, groups=groups)
    for number in range(4):
        toy.submit(tokens(400, 0) + [number], 3, id=number if FULL in groups else 0)
    toy.run()
    assert not any(toy.shared_work)


@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.parametrize("groups", [(FULL,), (70, FULL, FULL)])
def test_prompts_that_part_one_after_another_stay_within_the_bounds(groups, drafts):
    toy, stem = Toy(blocks=200, slots=12, budget=2048, groups=groups, drafts=drafts), tokens(1600, 0)
    toy.is_right = lambda position: position % 3
    serve(toy, [stem[: 128 * number + 60] + [number] for number in range(1, 13)], count=9)
    assert max(map(len, toy.shared_work)) > 3


@pytest.mark.parametrize("phases", [1, 2])
@pytest.mark.parametrize("groups", [(FULL,), (FULL, 70)])
@pytest.mark.parametrize("length", [40, 128, 150])
def test_samples_of_one_prompt_compute_only_its_last_token(length, groups, phases):
    toy = Toy(budget=512, groups=groups, phases=phases)
    progresses = serve(toy, 3 * [tokens(length, 0)] + 3 * [tokens(length, 1)])
    assert [progress.metrics.cached_tokens for progress in progresses] == 2 * [0, length - 1, length - 1]
    assert computed_tokens(toy) == 2 * (length + 2) + 6 * 3
    assert len(toy.steps) == 5


@pytest.mark.parametrize(
    ("groups", "count", "options"),
    [((FULL, RECURRENT), 4, {}), ((FULL,), 1, {}), ((FULL,), 4, {"outputs": (140, 150)})],
)
def test_twins_copy_no_state_wait_for_no_brief_request_and_skip_no_output(groups, count, options):
    toy = Toy(budget=512, groups=groups)
    progresses = serve(toy, 3 * [tokens(150, 0)], count, **options)
    assert max(progress.metrics.cached_tokens for progress in progresses) <= 128
    assert len(toy.steps[0]) == 3


def test_twins_of_a_request_that_stops_at_once_wait_only_once():
    toy, prompt = Toy(budget=512, phases=1), tokens(150, 0)
    for _ in range(6):
        toy.submit(prompt, 9, stop=expected(prompt, 1)[0])
    toy.run()
    assert [len(step) for step in toy.steps] == [1, 5]
