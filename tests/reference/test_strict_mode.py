"""The strict reference device must expose the mistakes that a GPU would expose only now and then."""

import numpy as np
import pytest

from tmcy.backend.reference.device import ReferenceDevice
from tmcy.backend.reference.philox import philox


@pytest.fixture
def cpu():
    return ReferenceDevice(strict=True, capacity=1 << 20)


def finish(cpu, stream):
    event = cpu.event()
    cpu.driver.record(event.ptr, stream.ptr)
    cpu.driver.synchronize(event.ptr)


def test_work_runs_only_as_far_as_the_awaited_event(cpu):
    stream, event, array = cpu.stream(), cpu.event(), cpu.empty((2,), np.float32)
    with cpu.activate(stream):
        cpu.copy(np.ones(2), out=array)
        cpu.driver.record(event.ptr, stream.ptr)
        cpu.copy(np.zeros(2), out=array)
    assert np.isnan(array).all()
    cpu.driver.synchronize(event.ptr)
    assert array.tolist() == [1, 1]


@pytest.mark.parametrize("waits", [True, False])
def test_a_stream_sees_the_work_of_another_only_through_an_event(cpu, waits):
    producer, consumer, event, array = cpu.stream(), cpu.stream(), cpu.event(), cpu.empty((1,), np.float32)
    with cpu.activate(producer):
        cpu.copy(np.ones(1), out=array)
    cpu.driver.record(event.ptr, producer.ptr)
    if waits:
        cpu.driver.wait(consumer.ptr, event.ptr)
    with cpu.activate(consumer):
        np.testing.assert_equal(cpu.to_host(array), [1 if waits else np.nan])


def test_a_wait_holds_for_what_the_event_meant_at_the_time(cpu):
    producer, consumer, event, array = cpu.stream(), cpu.stream(), cpu.event(), cpu.empty((1,), np.float32)
    with cpu.activate(producer):
        cpu.copy(np.ones(1), out=array)
        cpu.driver.record(event.ptr, producer.ptr)
        cpu.driver.wait(consumer.ptr, event.ptr)
        cpu.copy(np.zeros(1), out=array)
        cpu.driver.record(event.ptr, producer.ptr)
    finish(cpu, consumer)
    assert array.tolist() == [1]


def test_staging_that_is_reused_too_early_sends_the_wrong_bytes(cpu):
    stream, staging, array = cpu.stream(), cpu.pinned((1,), np.int32), cpu.empty((1,), np.int32)
    staging[0] = 1
    cpu.driver.copy(cpu.address(array), cpu.address(staging), 4, stream.ptr)
    staging[0] = 2
    finish(cpu, stream)
    assert array.tolist() == [2]


def test_a_host_source_of_copy_has_been_read_on_return(cpu):
    source, array = np.ones(1), cpu.empty((1,), np.float32)
    with cpu.activate(cpu.stream()):
        cpu.copy(source, out=array)
        source[0] = 2
        assert cpu.to_host(array).tolist() == [1]


def test_a_graph_replays_the_arguments_that_it_captured(cpu):
    array, length = cpu.arena().zeros((4,), np.float32), 2
    graph = cpu.capture(lambda: cpu.fill_normal(array[:length], mean=length, std=0, seed=0))
    assert not array.any()
    length = 4
    cpu.driver.replay(graph.ptr, cpu.current_stream().ptr)
    assert array.tolist() == [2, 2, 0, 0]


def test_a_copy_cannot_be_captured(cpu):
    with pytest.raises(RuntimeError, match="copy cannot be part of a graph"):
        cpu.capture(lambda: cpu.copy(np.ones(1), out=cpu.empty((1,), np.float32)))


@pytest.mark.parametrize("keep", [True, False])
def test_released_memory_is_poisoned_and_only_what_was_kept_comes_back(cpu, keep):
    arena = cpu.arena()
    plain, zeroed = arena.empty((2,), np.float32), arena.zeros((2,), np.int32)
    plain[:], zeroed[:] = 1, 1
    for _ in range(2):
        arena.release(keep=keep)
    assert np.isnan(plain).all()
    assert cpu.free_bytes() == 1 << 20
    arena.restore()
    np.testing.assert_equal((plain[0], zeroed[0]), (1, 1) if keep else (np.nan, 0))


def test_an_arena_that_no_longer_fits_stays_released(cpu):
    arena, rival = cpu.arena(), cpu.arena()
    array = arena.zeros((600_000,), np.uint8)
    array[:] = 7
    arena.release(keep=True)
    rival.empty((600_000,), np.uint8)
    with pytest.raises(MemoryError, match="600,000 bytes"):
        arena.restore()
    rival.close()
    arena.restore()
    assert (array == 7).all()


@pytest.mark.parametrize(
    ("counter", "key", "words"),
    [
        ((0, 0, 0, 0), (0, 0), [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ((0xFFFFFFFF,) * 4, (0xFFFFFFFF,) * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
            (0xA4093822, 0x299F31D0),
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_philox_gives_the_known_answers_of_random123(counter, key, words):
    assert philox(counter, key).tolist() == words
