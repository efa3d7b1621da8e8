"""Callers on many threads, and inside an event loop."""

from __future__ import annotations

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.engine.rig import DEADLINE, assert_idle, metrics
from tests.support.oracle import random_ids
from tests.support.serving import generate, open_engine, submit
from tmcy import Status


def test_blocking_calls_work_inside_a_running_event_loop(engine, tiny, device):
    async def main():
        return generate(engine, [3, 4]).token_ids, list(submit(engine, [5, 6]))

    waited, iterated = asyncio.run(main())
    tiny.assert_greedy([3, 4], waited, device)
    tiny.assert_greedy([5, 6], iterated, device)


def test_eight_threads_get_their_own_answers_while_another_reads_metrics(tiny, device):
    over = threading.Event()

    def client(number: int) -> None:
        for index in range(4):
            prompt = random_ids(40 + 7 * number, 10 * number + index)
            output = submit(engine, prompt, 12, logprobs=1)
            tokens = list(output) if index % 2 else output.wait(DEADLINE) and output.token_ids
            assert [next(iter(row)) for row in output.logprobs] == tokens and len(tokens) == 12
            tiny.assert_greedy(prompt, tokens, device)

    def monitor() -> int:
        generated = 0
        while not over.wait(0.001):
            generated, earlier = metrics(engine).generated_tokens, generated
            assert generated >= earlier
        return generated

    with open_engine(tiny, device, max_batch_size=6, cache_max_entry_count=8) as engine, ThreadPoolExecutor(9) as pool:
        watcher = pool.submit(monitor)
        try:
            list(pool.map(client, range(8)))
        finally:
            over.set()
        assert watcher.result() <= metrics(engine).generated_tokens == 8 * 4 * 12
        assert_idle(engine)


def test_requests_that_race_sleep_wake_and_close_all_end(engine):
    def client(number: int) -> set[Status]:
        request, statuses = engine.create_request(), set()
        started.wait(DEADLINE)
        while True:
            output = request.forward([number, 1])
            if number % 2:
                request.cancel()
            statuses.add(output.wait(DEADLINE))
            if output.error == "the engine is closed":
                return statuses
            pause.wait(0.001)

    started, pause = threading.Barrier(5), threading.Event()
    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(client, number) for number in range(4)]
        started.wait(DEADLINE)
        try:
            for _ in range(10):
                generate(engine, [1], 2)
                engine.sleep(0, 1)
                engine.wake_up(0)
        finally:
            engine.close()
        assert set().union(*(each.result() for each in clients)) - {Status.FINISH} == {Status.CANCEL, Status.INACTIVE}
    assert engine.failure is None
