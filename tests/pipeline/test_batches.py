"""Many prompts: order, laziness, errors, cancellation, threads and event loops."""

import asyncio
import itertools
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.pipeline.support import ENDLESS, eventually, open_pipeline, saying, tokens_until_idle
from tmcy import GenerationConfig, Session, pipeline

WORDS = [f"word {number}" * (5 - number % 5) for number in range(20)]


def test_answers_come_back_in_order_with_a_config_each(pipe, capsys):
    responses = pipe(["Hello"] * 20, [saying(word) for word in WORDS], use_tqdm=True)
    assert [(each.index, each.text) for each in responses] == list(enumerate(WORDS))
    assert "20/20" in capsys.readouterr().err
    assert pipe([]) == []


def test_an_endless_input_is_read_only_as_there_is_room(pipe):
    drawn = itertools.count()
    stream = pipe.stream_infer(
        (f"prompt {i}" for i in drawn), GenerationConfig(max_new_tokens=2), stream_response=False
    )
    assert len({response.index for response in itertools.islice(stream, 30)}) == 30
    stream.close()
    assert next(drawn) <= 30 + 2 * pipe.engine.config.max_batch_size


def test_each_bad_prompt_gets_its_own_error(pipe):
    prompts = ["fine", [], "🦜" * 600, [512], None, [{"role": "user"}], "a\ud800", "bad grammar", "fine"]
    configs = [saying("ok")] * len(prompts)
    configs[7] = GenerationConfig(response_format={"type": "regex", "regex": "(ab"})
    responses = pipe(prompts, configs)
    codes = [None, "invalid_request", "context_length_exceeded", *["invalid_request"] * 5, None]
    assert [each.error_code for each in responses] == codes
    assert all(each.finish_reason == "error" and each.error_message for each in responses[1:-1])
    assert responses[0].text == responses[-1].text == "ok"


def test_when_the_input_raises_what_was_started_still_arrives(pipe):
    def prompts():
        yield from ("a", "b")
        raise OSError("the disk is gone")

    received = []
    with pytest.raises(OSError, match="disk"):
        received.extend(each.text for each in pipe.stream_infer(prompts(), saying("ok"), stream_response=False))
    assert received == ["ok", "ok"]


@pytest.mark.parametrize(
    ("arguments", "error", "complaint"),
    [
        ({"gen_config": [GenerationConfig()]}, ValueError, "2 prompts and 1 configs"),
        ({"gen_config": {"top_k": 1}}, TypeError, "must be a GenerationConfig"),
        ({"temperature": 0.5}, TypeError, "belongs in a GenerationConfig"),
        ({"adapter_name": ["lora"]}, ValueError, "2 prompts and 1 adapter names"),
    ],
)
def test_a_mistake_in_the_call_raises(pipe, arguments, error, complaint):
    with pytest.raises(error, match=complaint):
        pipe(["a", "b"], **arguments)


def test_dropping_a_stream_cancels_its_requests(pipe):
    before = tokens_until_idle(pipe.engine)
    stream = pipe.stream_infer(["a", "b"], gen_config=GenerationConfig(**ENDLESS))
    next(stream)
    del stream
    assert tokens_until_idle(pipe.engine) - before < ENDLESS["max_new_tokens"]


def test_a_session_aborts_its_own_answer_and_keeps_the_text(pipe):
    sessions, last = [Session(), Session()], {}
    for piece in pipe.stream_infer(["a", "b"], sessions, [GenerationConfig(**ENDLESS), saying("ok")]):
        if piece.index == 0:
            sessions[0].abort()
        last[piece.index] = piece
    assert (last[0].finish_reason, last[1].finish_reason) == ("abort", "stop")
    assert last[0].generate_token_len > 0


def test_ctrl_c_ends_a_long_call_and_leaves_the_pipeline_usable(pipe):
    before = tokens_until_idle(pipe.engine)

    def interrupt():
        eventually(lambda: pipe.engine.get_schedule_metrics().generated_tokens > before)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        pipe(["Hello"] * 500, GenerationConfig(**ENDLESS))
    assert [each.text for each in pipe(["Hello"], saying("ok"))] == ["ok"]
    assert tokens_until_idle(pipe.engine) - before < 4 * ENDLESS["max_new_tokens"]


def test_threads_event_loops_and_blocking_calls_in_a_loop_share_one_pipeline(pipe):
    async def ask(word):
        pieces = [piece.text async for piece in pipe.async_stream_infer("Hello", saying(word))]
        both = await asyncio.gather(*(pipe.async_infer(["Hello"], saying(word)) for _ in range(2)))
        return {"".join(pieces), pipe("Hello", saying(word)).text, *(batch[0].text for batch in both)}

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda word: asyncio.run(ask(word)), WORDS[:8])) == [{word} for word in WORDS[:8]]


def test_cancelling_a_task_cancels_its_requests(pipe):
    before = tokens_until_idle(pipe.engine)

    async def main():
        task = asyncio.create_task(pipe.async_infer(["a"] * 20, GenerationConfig(**ENDLESS)))
        await asyncio.to_thread(eventually, lambda: pipe.engine.get_schedule_metrics().total_seqs)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    assert tokens_until_idle(pipe.engine) - before < 4 * ENDLESS["max_new_tokens"]


def test_a_sleeping_engine_answers_with_an_error(tiny_chat):
    with open_pipeline(tiny_chat) as pipe:
        pipe.engine.sleep(0, 1)
        assert pipe("Hello").error_code == "engine_unavailable"
        pipe.engine.wake_up(0, ["default"])
        assert pipe("Hello", saying("ok")).text == "ok"


def test_a_model_without_a_tokenizer_is_refused_and_leaves_no_thread(tiny):
    before = set(threading.enumerate())
    with pytest.raises(ValueError, match="no tokenizer.json"):
        pipeline(tiny.path, {"device": "cpu", "cache_max_entry_count": 8})
    eventually(lambda: set(threading.enumerate()) <= before)
