"""Prompts that arrive while others stream: short steps, short prompts first, and no starvation."""

from tests.runtime.test_sharing import tokens
from tests.runtime.toy import Toy, expected


def serve(arrivals, **options):
    """One request streams throughout. `arrivals` has prompts by step. Returns the toy and each one's last step."""
    toy, prompts, ends = Toy(blocks=200, budget=1024, short_step=128, **options), [], {}
    stream = toy.submit([1, 2, 3], 120)

    def arrive():
        prompts.extend((prompt, toy.submit(prompt, 1)) for prompt in arrivals.pop(len(toy.steps), ()))
        for number, (_, progress) in enumerate(prompts):
            if progress.tokens():
                ends.setdefault(number, len(toy.steps))

    toy.on_wait = arrive
    toy.run()
    assert list(stream.tokens()) == expected([1, 2, 3], 120)
    assert [list(progress.tokens()) for _, progress in prompts] == [expected(prompt, 1) for prompt, _ in prompts]
    return toy, [ends[number] for number in range(len(prompts))]


def step_sizes(toy):
    return [sum(row.count for row in step) for step in toy.steps]


def test_a_prompt_that_interrupts_a_stream_takes_short_steps():
    toy, _ = serve({20: [tokens(1000, 0)]})
    assert [size for size in step_sizes(toy) if size > 3] == 7 * [128] + [1000 - 7 * 127 + 1]


def test_prompts_that_arrive_together_keep_their_order_and_the_whole_budget():
    toy, ends = serve({2: [tokens(3000, 0), tokens(2000, 1), tokens(10, 2)]})
    assert max(step_sizes(toy)) == 1025 and ends == sorted(ends)


def test_a_short_prompt_passes_a_long_one():
    _, (long, short) = serve({20: [tokens(1500, 0)], 22: [tokens(100, 1)]})
    assert short == 25 and long >= 32  # one step was in flight when it arrived, and one more when it was read


def test_a_long_prompt_that_is_mostly_cached_counts_as_short():
    history = tokens(2000, 1)
    _, (_, long, resumed) = serve({2: [history], 20: [tokens(1000, 0)], 21: [history + tokens(30, 2)]})
    assert resumed == 24 < long


def test_a_prompt_does_not_pass_one_that_is_computing_its_prefix():
    prefix = tokens(1280, 0)
    toy, _ = serve({20: [prefix + tokens(200, 1)], 24: [prefix + [7]]})
    assert toy.figures()["prefix_hit_tokens"] == 1280


def test_short_prompts_without_end_delay_a_long_one_by_twice_its_length():
    shorts = {step: [tokens(127, step)] for step in range(21, 100)}
    _, (long, *_) = serve({20: [tokens(1270, 0)], **shorts})
    assert 35 < long <= 21 + 3 * 10 + 2
