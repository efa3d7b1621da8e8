"""LoRA adapters as models: listing, choosing, loading and unloading them."""

import json

import pytest

from tests.pipeline.support import open_pipeline
from tests.serve.support import ENDLESS_STREAM, HELLO, error_of, serving
from tests.support.adapters import write_adapter
from tests.support.oracle import random_ids

IDS = random_ids(12)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def adapters(tiny_chat, root):
    return {name: write_adapter(root / name, tiny_chat, seed=seed) for seed, name in enumerate("ab")}


@pytest.fixture(scope="module")
def served(tiny_chat, adapters, root):
    with (
        open_pipeline(tiny_chat, adapters={"org/a": adapters["a"].path}) as pipe,
        serving(pipe, allow_training=True, weights_dir=str(root)) as server,
    ):
        yield server


def assert_answers_like(served, model, oracle):
    answer = served.post("/generate", model=model, input_ids=IDS, max_tokens=5, temperature=0, ignore_eos=True)
    oracle.assert_greedy(IDS, answer["output_ids"], "cpu")


def test_adapters_are_listed_as_models(served):
    assert [(model.id, model.parent) for model in served.client.models.list()] == [("tiny", None), ("org/a", "tiny")]
    assert served.http.get("/v1/models/org/a").json()["parent"] == "tiny"
    status, message = error_of(served.http.post("/v1/completions", json={"model": "c", "prompt": "a"}))
    assert status == 404 and "'tiny', 'org/a'" in message


def test_every_protocol_picks_by_model(served, tiny_chat, adapters):
    texts = []
    for model, oracle in ("tiny", tiny_chat), ("org/a", adapters["a"].merged):
        assert_answers_like(served, model, oracle)
        greedy = {"model": model, "temperature": 0, "ignore_eos": True}
        chat = served.post("/v1/chat/completions", messages=HELLO, max_tokens=6, return_token_ids=True, **greedy)
        oracle.assert_greedy(chat["prompt_token_ids"], chat["choices"][0]["token_ids"], "cpu")
        completion = served.post("/v1/completions", prompt=chat["prompt_token_ids"], max_tokens=6, **greedy)
        response = served.post("/v1/responses", input=HELLO, max_output_tokens=6, **greedy)
        message = served.post("/v1/messages", messages=HELLO, max_tokens=6, **greedy)
        assert {each["model"] for each in (chat, completion, response, message)} == {model}
        texts.append(chat["choices"][0]["message"]["content"])
        others = completion["choices"][0], response["output"][0]["content"][0], message["content"][0]
        assert {each["text"] for each in others} == {texts[-1]}
    assert texts[0] != texts[1]
    assert served.post("/get_ppl", input=IDS, model="org/a")["ppl"] != served.post("/get_ppl", input=IDS)["ppl"]


def test_loading_replacing_and_unloading_leave_a_running_stream_alone(served, adapters):
    assert served.post("/v1/load_lora_adapter", lora_name="new", lora_path="a")["adapters"] == ["org/a", "new"]
    body = ENDLESS_STREAM | {"model": "new", "prompt": IDS, "temperature": 0, "return_token_ids": True}
    with served.http.stream("POST", "/v1/completions", json=body) as stream:
        again = {"lora_name": "new", "lora_path": "b"}
        assert "load_inplace" in error_of(served.http.post("/v1/load_lora_adapter", json=again))[1]
        served.post("/v1/load_lora_adapter", **again, load_inplace=True)
        assert_answers_like(served, "new", adapters["b"].merged)
        assert served.post("/v1/unload_lora_adapter", lora_name="new")["adapters"] == ["org/a"]
        assert served.http.get("/v1/models/new").status_code == 404

        ids, so_far = [], served.pipe.engine.get_schedule_metrics().steps
        for line in filter(None, stream.iter_lines()):
            ids += json.loads(line.removeprefix("data: "))["choices"][0]["token_ids"]
            if len(ids) > so_far:
                break
    adapters["a"].merged.assert_greedy(IDS, ids, "cpu")


@pytest.mark.parametrize(
    ("name", "path", "status", "complaint"),
    [
        ("tiny", "a", 400, "the model's own name"),
        ("x", "..", 403, "leads outside"),
        ("x", "org/model", 404, "no such lora_path"),
        ("x", "dora", 400, "dora/adapter_config.json: use_dora"),
        ("x", "a/adapter_model.safetensors", 400, "directory"),
    ],
)
def test_a_bad_load_is_explained_without_the_servers_paths(served, tiny_chat, root, name, path, status, complaint):
    write_adapter(root / "dora", tiny_chat, use_dora=True)
    refusal = error_of(served.http.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": path}))
    assert refusal[0] == status and complaint in refusal[1] and str(root) not in refusal[1]
    assert served.pipe.engine.adapter_names == ["org/a"]


def test_loading_and_unloading_need_their_flags(served, root):
    load = {"lora_name": "x", "lora_path": str(root / "a")}
    with serving(served.pipe) as plain, serving(served.pipe, allow_training=True) as without_directory:
        assert "--enable-training" in error_of(plain.http.post("/v1/load_lora_adapter", json=load))[1]
        assert plain.http.post("/v1/unload_lora_adapter", json={"lora_name": "org/a"}).status_code == 403
        assert "--weights-dir" in error_of(without_directory.http.post("/v1/load_lora_adapter", json=load))[1]
