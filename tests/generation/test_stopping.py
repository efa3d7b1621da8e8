"""EOS ids, stop phrases, and the least and greatest length."""

import numpy as np

from tests.support.checkpoints import write_checkpoint
from tests.support.oracle import random_ids
from tests.support.serving import generate, open_engine

SCRIPT = [1, 2, 3, 1, 2, 4, 5, 0, 6, 6]


def test_each_row_stops_by_its_own_rules(draw):
    logits = 50 * np.eye(8)[SCRIPT][:, None] + np.arange(8)  # where the script is forbidden, 7 is next best
    cases = [
        ({}, SCRIPT[:7], "stop"),
        ({"ignore_eos": True}, SCRIPT, "length"),
        ({"max_new_tokens": 3}, SCRIPT[:3], "length"),
        ({"max_new_tokens": 7}, SCRIPT[:7], "stop"),
        ({"stop_token_ids": [3]}, SCRIPT[:3], "stop"),
        ({"stop_token_ids": [6], "ignore_eos": True}, SCRIPT[:9], "stop"),
        ({"stop_token_ids": [[1, 2, 4], [2, 1]]}, SCRIPT[:6], "stop"),
        ({"stop_token_ids": [[7, 1, 2]]}, SCRIPT[:2], "stop"),  # it begins in the prompt
        ({"stop_token_ids": [[6, 6, 6, 7, 1]]}, SCRIPT[:7], "stop"),  # it is longer than the history
        ({"min_new_tokens": 6}, SCRIPT[:7], "stop"),
        ({"min_new_tokens": 7}, [*SCRIPT[:6], 7, 0], "stop"),
        ({"min_new_tokens": 8}, [*SCRIPT[:6], 7, 7, 6, 6], "length"),
        ({"min_new_tokens": 4, "stop_token_ids": [[1, 2]]}, [1, 7, 3, 1, 2], "stop"),
    ]
    options = [{"do_sample": False, "max_new_tokens": len(SCRIPT)} | options for options, _, _ in cases]
    requests = draw(logits, options, prompts=[[6, 7]] * len(cases), eos_ids=[0, 5])
    for request, (options, tokens, reason) in zip(requests, cases, strict=True):
        assert (request.token_ids, request.finish_reason) == (tokens, reason), options


def test_every_eos_of_the_checkpoint_stops_and_stop_ids_add_to_them(tmp_path, device):
    model = write_checkpoint(tmp_path, tokenizer=True)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [5, 9]}')
    with open_engine(model, device) as engine:
        for token in 2, 5, 9, 77:
            output = generate(engine, [3], logit_bias={token: 100}, stop_token_ids=[77])
            assert (output.token_ids, output.finish_reason) == ([token], "stop")
        output = generate(engine, [3], 4, logit_bias={5: 100}, ignore_eos=True)
        assert (output.token_ids, output.finish_reason) == ([5] * 4, "length")


def test_the_least_length_guarantees_that_many_tokens_before_the_eos(engine):
    output = generate(engine, random_ids(5), 20, min_new_tokens=6, logit_bias={2: 100})
    assert (output.token_ids.index(2), len(output.token_ids), output.finish_reason) == (6, 7, "stop")


def test_no_token_of_the_step_in_flight_follows_a_stop_phrase(engine):
    free = generate(engine, random_ids(5), 12, ignore_eos=True).token_ids
    output = generate(engine, random_ids(5), 12, ignore_eos=True, stop_token_ids=[free[3:6]], logprobs=0)
    assert (output.token_ids, len(output.logprobs), output.finish_reason) == (free[:6], 6, "stop")
