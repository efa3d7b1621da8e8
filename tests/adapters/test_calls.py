"""Adapters through the pipeline and the commands."""

import asyncio
import json
import shutil

import pytest
from huggingface_hub.utils import filter_repo_objects

from tests.support.adapters import write_adapter
from tests.support.commands import tmcy  # noqa: F401  (a fixture)
from tests.support.oracle import random_ids
from tests.support.serving import SMALL
from tmcy import GenerationConfig, pipeline
from tmcy.engine.frontend.adapters import AdapterRegistry

FLAGS = ["--device", "cpu", "--session-len", 256, "--cache-max-entry-count", 16, "--max-new-tokens", 6]
SHORT = GenerationConfig(max_new_tokens=6, ignore_eos=True)
IDS = random_ids(20)


@pytest.fixture(scope="module")
def adapters(tiny_chat, tmp_path_factory):
    return {name: write_adapter(tmp_path_factory.mktemp(name), tiny_chat, seed=seed) for seed, name in enumerate("ab")}


def test_every_call_takes_an_adapter_or_one_for_each_prompt(tiny_chat, adapters):
    a, b = adapters["a"].merged, adapters["b"].merged
    with pipeline(
        tiny_chat.path, SMALL | {"device": "cpu", "adapters": {n: x.path for n, x in adapters.items()}}
    ) as pipe:
        *served, unknown = pipe([IDS] * 4, SHORT, adapter_name=["b", None, "a", "c"])
        for oracle, response in zip((b, tiny_chat, a), served, strict=True):
            oracle.assert_greedy(IDS, response.token_ids, "cpu")
        assert unknown.error_code == "invalid_request" and "no adapter 'c'" in unknown.error_message
        streamed = [token for piece in pipe.stream_infer(IDS, SHORT, adapter_name="b") for token in piece.token_ids]
        assert streamed == asyncio.run(pipe.async_infer(IDS, SHORT, adapter_name="b")).token_ids == served[0].token_ids
        turn = pipe.chat("Hello", gen_config=SHORT, adapter_name="a").response
        a.assert_greedy(pipe.job_maker.encode("Hello", True), turn.token_ids, "cpu")
        assert pipe.get_ppl(IDS, adapter_name="a") != pipe.get_ppl(IDS)


def test_an_adapters_directory_is_a_model(adapters):
    with pipeline(adapters["b"].path, SMALL | {"device": "cpu"}) as pipe:
        response = pipe("Hello", SHORT)
        adapters["b"].merged.assert_greedy(pipe.job_maker.encode("Hello", True), response.token_ids, "cpu")


def test_a_hub_id_brings_the_adapter_and_not_its_earlier_checkpoints(tiny_chat, adapters, tmp_path, monkeypatch):
    def snapshot_download(repo, *, allow_patterns, **_):
        files = ["adapter_config.json", "adapter_model.safetensors", "checkpoint-5/adapter_model.safetensors"]
        for name in filter_repo_objects(files, allow_patterns=allow_patterns):
            shutil.copy(adapters["a"].path / name, tmp_path)
        return str(tmp_path)

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    with pipeline("someone/adapter", SMALL | {"device": "cpu"}) as pipe:
        pipe.engine.load_adapter("again", "someone/adapter")
        for response in pipe([IDS] * 2, SHORT, adapter_name=[None, "again"]):
            adapters["a"].merged.assert_greedy(IDS, response.token_ids, "cpu")


def test_a_benchmarks_requests_take_the_adapters_in_turn(tmcy, tiny_chat, adapters, monkeypatch):  # noqa: F811
    used, acquire = [], AdapterRegistry.acquire
    monkeypatch.setattr(AdapterRegistry, "acquire", lambda self, name: used.append(name) or acquire(self, name))
    named = [f"{name}={adapter.path}" for name, adapter in adapters.items()]
    job = ["--num-prompts", 4, "--input-len", 3, "--output-len", 2]
    assert tmcy("bench", tiny_chat.path, *FLAGS[:-2], *job, "--adapters", *named).status == 0
    assert used[-4:] == ["a", "b", "a", "b"]


def test_a_files_prompts_take_the_first_adapter_or_their_own(tmcy, tiny_chat, adapters, tmp_path):  # noqa: F811
    source, results = tmp_path / "prompts.jsonl", tmp_path / "results.jsonl"
    source.write_text(json.dumps({"prompt": "Hello"}) + "\n" + json.dumps({"prompt": "Hello", "adapter_name": "b"}))
    named = [f"{name}={adapter.path}" for name, adapter in adapters.items()]
    command = ["generate", tiny_chat.path, *FLAGS, "-i", source, "-o", results, "--adapters"]
    assert tmcy(*command, *named).status == 0
    first, second = (json.loads(line)["text"] + "\n" for line in results.read_text().splitlines())
    assert first == tmcy("generate", tiny_chat.path, "Hello", *FLAGS, "--adapters", adapters["a"].path).out != second
    assert second == tmcy("generate", adapters["b"].path, "Hello", *FLAGS).out
    assert "2 were there already" in tmcy(*command, *named).err
    assert "adapters" in tmcy(*command, *reversed(named)).err
    assert "takes NAME=PATH" in tmcy(*command, "a=x", "a=y").err
