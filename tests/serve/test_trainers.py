"""Token ids in and out, scores, aborts and weight updates."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file, save

from examples import rl_over_http
from tests.pipeline.support import eventually, open_pipeline
from tests.serve.support import HELLO, error_of, events_of, serving
from tests.support.checkpoints import write_checkpoint
from tests.support.oracle import log_softmax, random_ids

BINARY = {"content-type": "application/octet-stream"}
IDS = random_ids(12, seed=1)
GREEDY = {"input_ids": IDS, "max_tokens": 4, "temperature": 0, "ignore_eos": True}


def greedy(checkpoint, ids, count):
    ids = list(ids)
    for _ in range(count):
        ids.append(int(checkpoint.logits(ids)[-1].argmax()))
    return ids[-count:]


def test_completions_give_ids_and_logprobs_by_id_as_trl_reads_them(served, tiny_chat):
    settings = {"n": 2, "top_k": 0, "min_p": 0.0, "max_tokens": 3, "min_tokens": 3, "logprobs": 0}
    by_id = {"return_token_ids": True, "return_tokens_as_token_ids": True}
    choices = served.post("/v1/completions", model="tiny", prompt=[IDS, IDS[:5]], **settings, **by_id)["choices"]
    assert [choice["prompt_token_ids"] for choice in choices] == [IDS, IDS, IDS[:5], IDS[:5]]
    for choice in choices:
        ids, scores = choice["token_ids"], choice["logprobs"]
        expected = log_softmax(tiny_chat.logits(choice["prompt_token_ids"] + ids))[-4:-1]
        assert scores["tokens"] == [f"token_id:{token}" for token in ids] and choice["weight_version"] == 0
        assert scores["token_logprobs"] == pytest.approx(expected[range(3), ids], abs=1e-3)


def test_a_chat_gives_the_same_ids_whole_and_streamed(served):
    body = {"model": "tiny", "messages": HELLO, "seed": 3, "max_tokens": 6, "return_token_ids": True}
    whole = served.post("/v1/chat/completions", **body)
    chunks = events_of(served.http.post("/v1/chat/completions", json=body | {"stream": True}))
    prompts = [chunk["prompt_token_ids"] for chunk in chunks if "prompt_token_ids" in chunk]
    assert prompts == [whole["prompt_token_ids"]] == [served.pipe.chat_template.encode(HELLO)]
    ids = [token for chunk in chunks for token in chunk["choices"][0].get("token_ids", ())]
    assert ids == whole["choices"][0]["token_ids"] and len(ids) == whole["usage"]["completion_tokens"]


def test_prompt_logprobs_are_ranked_by_id(served, tiny_chat):
    [choice] = served.post("/v1/completions", model="tiny", prompt=IDS, max_tokens=1, prompt_logprobs=2)["choices"]
    first, *others = choice["prompt_logprobs"]
    assert first is None
    for entries, token, expected in zip(others, IDS[1:], log_softmax(tiny_chat.logits(IDS))[:-1], strict=True):
        assert entries[str(token)]["logprob"] == pytest.approx(expected[token], abs=1e-3)
        assert [entries[str(best)]["rank"] for best in np.argsort(-expected)[:2]] == [1, 2]
    reply = served.post("/v1/chat/completions", model="tiny", messages=HELLO, max_tokens=1, prompt_logprobs=0)
    assert len(reply["prompt_logprobs"]) == reply["usage"]["prompt_tokens"]


def test_vllms_fields_take_effect(served):
    def complete(prompt="a", **fields):
        return served.complete(prompt, extra_body=fields)

    assert complete(structured_outputs={"choice": ["yes"]}).choices[0].text == "yes"
    assert complete(structured_outputs={"regex": "[0-9]{3}"}).choices[0].text.isdigit()
    assert complete(structured_outputs={"json": {"const": 42}}).choices[0].text == "42"
    assert complete(min_tokens=5, logit_bias={"2": 100}, priority=-1).usage.completion_tokens == 6
    salts = ["a", "a", "b", None]
    usages = [complete(random_ids(70, seed=9), cache_salt=salt, max_tokens=1).usage for salt in salts]
    assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [0, 64, 0, 0]


def test_generate_continues_ids_and_scores_both_sides(served, tiny_chat):
    body = GREEDY | {"return_logprob": True, "top_logprobs_num": 2, "logprob_start_len": 8, "session_id": None}
    whole = served.post("/generate", **body)
    ids, meta = whole["output_ids"], whole["meta_info"]
    assert ids == greedy(tiny_chat, IDS, 4) and served.pipe.tokenizer.decode(ids).startswith(whole["text"] or "?")
    assert (meta["prompt_tokens"], meta["completion_tokens"], meta["finish_reason"]) == (12, 4, {"type": "length"})
    expected = log_softmax(tiny_chat.logits(IDS + ids))[8:-1]
    scores, tokens = zip(*meta["input_token_logprobs"], *meta["output_token_logprobs"], strict=True)
    assert list(tokens) == IDS[9:] + ids and scores == pytest.approx(expected[range(7), tokens], abs=1e-3)
    best = [[token for _, token in top] for top in meta["input_top_logprobs"] + meta["output_top_logprobs"]]
    assert best == np.argsort(-expected)[:, :2].tolist()
    pieces = events_of(served.http.post("/generate", json=GREEDY | {"stream": True}))
    assert [token for piece in pieces for token in piece["output_ids"]] == ids
    assert error_of(served.http.post("/generate", json=GREEDY | {"prompt": "a"}))[0] == 400


def test_get_ppl_is_the_mean_cross_entropy(served, tiny_chat):
    expected = -log_softmax(tiny_chat.logits(IDS))[range(11), IDS[1:]].mean()
    assert served.post("/get_ppl", input=IDS)["ppl"] == pytest.approx(expected, abs=1e-3)
    assert served.post("/get_ppl", input="the lazy dog")["ppl"] > 0
    assert "at least 2 tokens" in error_of(served.http.post("/get_ppl", json={"input": [3]}))[1]


def test_tokenising_gives_transformers_ids_and_detokenising_the_text(served):
    oracle, text = served.pipe.tokenizer.pretrained, "<|im_start|>Größe 🦜"
    ids, chat = oracle.encode(text), oracle.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
    assert served.post("/tokenize", prompt=text) == {
        "tokens": ids,
        "count": len(ids),
        "max_model_len": 2048,
        "token_strs": None,
    }
    assert served.post("/detokenize", tokens=ids) == {"prompt": text}
    assert served.post("/tokenize", model="tiny", messages=HELLO)["tokens"] == chat
    assert served.post("/tokenize", prompt="#" * 5000)["count"] == 5000  # more than the context
    assert served.post("/v1/encode", input=text) == {"input_ids": ids, "length": len(ids)}
    assert served.post("/v1/encode", input=["Hello"], do_preprocess=True) == {
        "input_ids": [chat],
        "length": [len(chat)],
    }


def test_an_abort_ends_running_and_waiting_requests_with_what_they_have(pipe):
    endless = {"prompt": "a", "max_tokens": 2000, "ignore_eos": True}
    with serving(pipe, allow_abort_all=True, max_concurrent_requests=2) as served, ThreadPoolExecutor(3) as pool:
        replies = []
        for number in range(3):
            replies.append(pool.submit(served.post, "/generate", **endless, session_id=number))
            eventually(lambda: served.metrics()["tmcy_queued_answers",] == len(replies))
        eventually(lambda: pipe.engine.get_schedule_metrics().active_seqs == 2)
        assert served.post("/abort_request", session_id=7) == {"aborted": 0}
        assert served.post("/abort_request", session_id=0) == {"aborted": 1}
        assert replies[0].result()["meta_info"]["finish_reason"] == {"type": "abort"} and not replies[1].done()
        assert served.post("/abort_request", abort_all=True) == {"aborted": 2}
        assert {reply.result()["meta_info"]["finish_reason"]["type"] for reply in replies} == {"abort"}


def test_what_changes_the_engine_for_everybody_needs_a_flag(pipe):
    with serving(pipe, allow_sleep=True) as served:
        for path, body in [
            ("/abort_request", {"abort_all": True}),
            ("/reset_prefix_cache", {}),
            ("/update_weights", {}),
            ("/update_weights_from_disk", {"model_path": "."}),
        ]:
            status, message = error_of(served.http.post(path, json=body))
            assert status == 403 and "--enable-" in message
        assert "--enable-training" in error_of(served.http.post("/sleep?level=2"))[1]


@pytest.fixture
def training(tiny_chat, tmp_path):
    (tmp_path / "run").mkdir()
    with open_pipeline(tiny_chat) as pipe, serving(pipe, allow_training=True, weights_dir=tmp_path / "run") as served:
        yield served


def test_uploaded_weights_are_served_under_a_new_version(training, tmp_path):
    new = write_checkpoint(tmp_path / "new", seed=5)
    tensors = load_file(new.path / "model.safetensors")
    head, rest = save({"lm_head.weight": tensors.pop("lm_head.weight")}), save(tensors)
    training.post("/sleep?level=2")
    assert error_of(training.http.post("/update_weights", content=head, headers=BINARY))[0] == 409
    training.post("/wake_up?tags=weights")
    first = training.http.post("/update_weights?finished=false", content=head, headers=BINARY).json()
    last = training.http.post("/update_weights", content=iter([rest[:99], rest[99:]]), headers=BINARY).json()
    assert (first["weight_version"], last) == (0, {"tensors": len(tensors), "missing": [], "weight_version": 1})
    training.post("/wakeup")
    reply = training.post("/generate", **GREEDY)
    assert (reply["output_ids"], reply["meta_info"]["weight_version"]) == (greedy(new, IDS, 4), 1)
    assert training.chat(max_tokens=1).choices[0].weight_version == training.metrics()["tmcy_weight_version",] == 1


def test_an_unfit_upload_is_refused_and_changes_nothing(training, tiny_chat):
    good = save({"model.norm.weight": np.zeros(128, np.float16)})
    for content, headers, status, complaint in [
        (b'{"serialized_named_tensors": "gASV"}', {"content-type": "application/json"}, 415, "safetensors"),
        (b"\x80\x04\x95 a pickle, say", BINARY, 400, "the upload"),
        (b"", BINARY, 400, "the upload"),
        (good[:-1], BINARY, 400, "the upload"),
        (save({"model.norm.weight": np.zeros(3, np.float16)}), BINARY, 400, "model.norm.weight"),
        (save({"model.norm.weight": np.zeros(128, np.uint16)}), BINARY, 400, "model.norm.weight"),
        (save({"model.nrom.weight": np.zeros(128, np.float16)}), BINARY, 400, "model.nrom.weight"),
    ]:
        got, message = error_of(training.http.post("/update_weights", content=content, headers=headers))
        assert got == status and complaint in message
    reply = training.post("/generate", **GREEDY)
    assert (reply["output_ids"], reply["meta_info"]["weight_version"]) == (greedy(tiny_chat, IDS, 4), 0)


def test_weights_are_read_from_disk_only_under_the_named_directory(training, tmp_path):
    new, outside = write_checkpoint(tmp_path / "run/step-1", seed=5, shards=2), write_checkpoint(tmp_path / "outside")
    (tmp_path / "run/link").symlink_to(outside.path)
    (tmp_path / "run/linked-file").mkdir()
    (tmp_path / "run/linked-file/model.safetensors").symlink_to(outside.path / "model.safetensors")
    escapes = dict.fromkeys(["../outside", str(outside.path), "link", "linked-file", "../nothing"], 403)
    for name, status in (escapes | {"step-2": 404, "x" * 5000: 404, "\0": 400}).items():
        assert error_of(training.http.post("/update_weights_from_disk", json={"model_path": name}))[0] == status
    assert training.post("/update_weights_from_disk", model_path="step-1")["weight_version"] == 1
    assert training.post("/generate", **GREEDY)["output_ids"] == greedy(new, IDS, 4)


def test_resetting_the_prefix_cache_forgets_a_prompt(training):
    def cached():
        return training.post("/generate", input_ids=random_ids(70, seed=2), max_tokens=1)["meta_info"]["cached_tokens"]

    assert (cached(), cached()) == (0, 64)
    assert training.post("/reset_prefix_cache") == {"success": True}
    assert cached() == 0


def test_the_example_runs_an_rl_loop(training, tiny_chat, capsys):
    rl_over_http.main([str(tiny_chat.path), "--url", training.url, "--rounds", "2"])
    lines = capsys.readouterr().out.splitlines()
    assert lines[1].startswith("round 2: version 2, reward ") and lines[2] == "the server has version 3"
    served = training.pipe.engine.get_weights(0)["lm_head.weight"]
    assert not np.array_equal(served, tiny_chat.tensors["lm_head.weight"])
