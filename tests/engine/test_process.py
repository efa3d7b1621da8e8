"""The engine as a guest in a process: imports, exit and Ctrl-C."""

from __future__ import annotations

import json
import time

from tests.engine.rig import run_script


def test_leaving_mid_stream_without_closing_is_quiet_and_prompt(tiny, device):
    body = """
        import sys, time
        engine = load()
        request, config = engine.create_request(), GenerationConfig(max_new_tokens=2000)
        outputs = [request.forward([1, 2], config, stream_output=True, callback=int) for _ in range(2000)]
        outputs.append(request.forward([1, 2], config, callback=int))
        stream = iter(outputs[0])
        next(stream)
        assert not {"torch", "transformers"} & set(sys.modules)
        print(time.time())
    """
    result = run_script(body, tiny, device)
    assert (result.returncode, result.stderr) == (0, "")
    assert time.time() - float(result.stdout) < 5


def test_ctrl_c_interrupts_a_wait_and_the_next_request_gets_its_one_answer(tiny, device):
    body = """
        import os, signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
        with load() as engine:
            config = GenerationConfig(max_new_tokens=2000)
            outputs = [engine.create_request().forward([1, index], config) for index in range(500)]
            try:
                threading.Timer(0.02, os.kill, [os.getpid(), signal.SIGINT]).start()
                outputs[-1].wait()
            except KeyboardInterrupt:
                assert outputs[-1].status == Status.OK
                engine.cancel_all()
            print(list(engine.create_request().forward([7, 8, 9], GenerationConfig(max_new_tokens=5))))
            assert outputs[-1].status == Status.CANCEL
    """
    result = run_script(body, tiny, device)
    assert (result.returncode, result.stderr) == (0, "")
    assert len(tokens := json.loads(result.stdout)) == 5
    tiny.assert_greedy([7, 8, 9], tokens, device)


def test_a_forked_child_that_exits_leaves_its_parents_engine_alone(tiny):
    body = """
        import os, sys, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        engine = load()
        if not (child := os.fork()):
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
        print(engine.create_request().forward([1], GenerationConfig(max_new_tokens=2)).wait().name)
    """
    result = run_script(body, tiny, "cpu")
    assert (result.stdout, result.stderr) == ("FINISH\n", "")


def test_a_forked_child_is_told_at_once_that_it_cannot_use_the_engine(tiny):
    script = """
        import os
        engine = load()
        request = engine.create_request()
        if os.fork() == 0:
            for call in (lambda: request.forward([1]), engine.create_request, engine.sleep, engine.cancel_all):
                try:
                    call()
                except RuntimeError as error:
                    print("forked child" in str(error), flush=True)
            engine.close()
            os._exit(0)
        os.wait()
        print(request.forward([1], GenerationConfig(max_new_tokens=2)).wait())
    """
    assert run_script(script, tiny, "cpu").stdout.split() == ["True"] * 4 + ["FINISH"]
