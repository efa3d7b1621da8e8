"""The queues between threads."""

from __future__ import annotations

import threading
from concurrent.futures import ThreadPoolExecutor

from tests.runtime.toy import Toy, expected
from tmcy.runtime.progress import Ending, Progress
from tmcy.runtime.request_queue import RequestQueue
from tmcy.runtime.signal_queue import SignalQueue


def test_tickets_come_out_oldest_first_while_slots_and_staging_last():
    queue = RequestQueue(10)
    for ticket, nbytes in (3, 10), (1, 10), (2, 50), (4, 1):
        queue.push(ticket, nbytes)
    assert queue.take(4, 59) == [1]
    assert queue.take(2, 100) == [2, 3]


def test_a_full_queue_refuses_until_a_ticket_leaves():
    queue = RequestQueue(2)
    assert [queue.push(0, 0), queue.push(1, 0, ready=False), queue.push(2, 0)] == [True, True, False]
    assert queue.remove(1) and not queue.remove(1)
    assert queue.push(2, 0) and queue.arrivals == 2


def test_a_ticket_that_is_not_ready_is_passed_and_then_takes_its_place():
    queue = RequestQueue(10)
    for ticket in range(4):
        queue.push(ticket, 0, ready=ticket > 1)
    assert queue.take(1, 0) == [2]
    queue.remove(1)
    queue.promote(0)
    queue.promote(1)
    assert queue.take(9, 0) == [0, 3]


def test_a_held_queue_gives_nothing_out():
    queue = RequestQueue(10)
    queue.hold(True)
    assert queue.push(0, 0) and queue.take(1, 0) == []
    queue.hold(False)
    assert queue.take(1, 0) == [0]


def test_signals_are_delivered_before_the_queue_reports_its_close():
    signals = SignalQueue()
    assert signals.take(0) == ([], [])
    signals.post_end(5)
    signals.close()
    assert [signals.take(), signals.take()] == [([], [5]), None]


def test_a_request_ends_once():
    progress = Progress(0)
    assert progress.end(Ending.CANCELLED) and not progress.end(Ending.FAILED)
    assert progress.ending == Ending.CANCELLED and progress.metrics.finish_time >= progress.metrics.enqueue_time > 0


def test_a_sleeping_loop_serves_threads_that_submit_withdraw_and_read():
    toy, submitting = Toy(), threading.Lock()

    def client(number: int) -> list[int]:
        withdrawn = []
        for index in range(40):
            prompt = [number, index]
            with submitting:
                progress = toy.submit(prompt, 6)
            if index % 4 == 0 and toy.queue.remove(progress.ticket):
                withdrawn.append(progress.ticket)
                continue
            while not progress.ending:
                tokens = progress.tokens()
                assert tokens == expected(prompt, len(tokens))
                toy.figures()
                threading.Event().wait(0.0002)
            assert progress.tokens() == expected(prompt, 6)
        return withdrawn

    with ThreadPoolExecutor(5) as pool:
        loop = pool.submit(toy.loop.run, toy)
        try:
            withdrawn = [ticket for tickets in pool.map(client, range(4)) for ticket in tickets]
        finally:
            toy.queue.interrupt()
        assert loop.result()
    assert sorted(toy.signals.take(0)[1] + withdrawn) == list(range(160))
