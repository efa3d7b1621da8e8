"""The benchmarks run, on the CPU and on a tiny shape, and their arithmetic is right. Nothing here is timed."""

import json
import math
import shutil

import numpy as np
import pytest
from tokenizers import Tokenizer

from bench import adapters, chart, drafting, features, host, long_prompt, perplexity, run, suite, tilings
from bench.checkpoints import write_weights
from bench.roofline import roofline
from bench.tokenizer import write_tokenizer
from tests.support.checkpoints import tiny_config
from tests.support.families import CONFIGS
from tests.support.oracle import log_softmax
from tests.support.quantized import awq, block_fp8
from tests.support.serving import generate
from tmcy.backend.select import open_device
from tmcy.benchmark.workloads import Workload, read_workloads
from tmcy.models.config import read_config
from tmcy.models.weights.model_weights import ModelWeights

JOBS = {
    "single": {"requests": [[8, 6]]},
    "batch32": {"requests": [[8, 12]] * 3},
    "prefill": {"requests": [[192, 1]]},
    "long": {"requests": [[4000, 1]]},
    "mixed": {"sampling": {"temperature": 0.7, "top_k": 40, "top_p": 0.9}, "requests": [[9, 12], [20, 10]]},
    "rollout": {"prefix": 128, "group": 2, "requests": [[0, 3]] * 4},
    "online": {"rate": 20, "prefix": 128, "group": 3, "requests": [[1, 9]] * 3},
}


@pytest.fixture
def options(tmp_path, monkeypatch):
    """Adds the shape "tiny", and gives the arguments for running the small jobs."""
    (tmp_path / "tiny.json").write_text(json.dumps(tiny_config(vocab_size=4096, eos_token_id=2)))
    (tmp_path / "jobs.json").write_text(json.dumps(JOBS))
    monkeypatch.setitem(suite.SHAPES, "tiny", tmp_path / "tiny.json")
    engine = json.dumps({"session_len": 512, "max_batch_size": 4, "cache_max_entry_count": 32})
    values = {"device": "cpu", "runs": 2, "commit": "abc", "out": tmp_path, "workloads": tmp_path / "jobs.json"}
    return [f"--{name}={value}" for name, value in (values | {"engine": engine}).items()]


def figures(path):
    result = json.loads(path.read_text())
    assert (result["commit"], result["card"]) == ("abc", "CPU (NumPy)")
    return result["figures"]


def test_jobs_are_timed_beside_transformers_and_results_add_up(options, tmp_path, capsys):
    out = tmp_path / "results"
    run.main([*options, f"--out={out}", "tiny", "--jobs", "single", "long"])
    run.main([*options, f"--out={out}", "tiny", "--jobs", "mixed", "--transformers"])
    cells = figures(out / "tiny.json")
    assert list(cells) == ["single", "mixed"]
    assert len(cells["single"]["runs"]) == 2
    assert cells["mixed"]["transformers"] > 0
    assert "needs a context of 4001" in capsys.readouterr().out


def test_the_serving_jobs_have_the_prefix_cache_and_online_gives_latencies(options, tmp_path, capsys):
    run.main([*options, "tiny", "--jobs", "online", "rollout", "single"])
    cells = figures(tmp_path / "tiny.json")
    assert cells.keys() == {"single", "rollout", "online"} and len(cells["rollout"]["runs"]) == 2
    assert cells["online"]["cached_percent"] > 0 and cells["online"]["first_p99"] > 0
    assert "per_token_p50" in capsys.readouterr().out


def test_every_target_and_peer_time_names_a_shape_and_a_job():
    for model, cells in [*suite.recorded("targets").items(), *suite.recorded("peers").items()]:
        assert model.partition("+")[0] in suite.SHAPES and cells.keys() <= read_workloads().keys()


def test_a_model_of_your_own_is_timed(options, tmp_path, tiny):
    run.main([*options, str(tiny.path), "--jobs", "single"])
    assert figures(tmp_path / f"{tiny.path.name}.json")["single"]["seconds"] > 0


def test_the_features_are_measured(options, tmp_path):
    features.main([*options, "tiny"])
    measured = figures(tmp_path / "features-tiny.json")
    assert measured["schema"].keys() == {"free", *features.SCHEMAS}
    assert measured["cache"]["cached_tokens"] >= 128


def test_adapters_and_embeddings_are_measured(options, tmp_path):
    adapters.main([*options, "--runs=1", "--model=tiny", "--passages=3"])
    measured = figures(tmp_path / "adapters-tiny.json")
    assert measured["lora"].keys() == {"first_load", "load", "single", "batch32"}
    assert measured["embed"]["tokens_per_second"] > 0


def test_a_long_prompt_is_measured(options, tmp_path):
    long_prompt.main([*options, "tiny", "--tokens=900"])
    measured = figures(tmp_path / "long-prompt-tiny.json")
    assert measured["tokens"] == 900 and measured["stated_gib"] > 0


def test_the_host_is_measured(options, tmp_path):
    host.main([*options, "--runs=1", "--model=tiny", "--only", "step", "stream", "spin", "start"])
    measured = figures(tmp_path / "host-tiny.json")
    assert measured.keys() == {"step", "stream", "spin", "start"}
    assert measured["step"]["steps"] > 0


def test_a_quantised_variant_gets_results_of_its_own(options, tmp_path):
    run.main([*options, '--engine={"quant_policy": 8, "cache_max_entry_count": 32}', "tiny", "--jobs", "single"])
    assert figures(tmp_path / "tiny+kv8.json").keys() == {"single"}


def test_perplexity_is_the_oracles_and_is_given_for_each_format(options, tmp_path, tiny_chat):
    text = "The quick brown fox asks, and the lazy dog answers. " * 4
    (tmp_path / "text.txt").write_text(text)
    perplexity.main([*options, f"--model={tiny_chat.path}", str(tmp_path / "text.txt"), "--only", "int4", "kv4"])
    measured = figures(tmp_path / f"perplexity-{tiny_chat.path.name}.json")
    ids = Tokenizer.from_file(str(tiny_chat.path / "tokenizer.json")).encode(text).ids
    expected = math.exp(-log_softmax(tiny_chat.logits(ids))[np.arange(len(ids) - 1), ids[1:]].mean())
    assert measured["plain"]["perplexity"] == pytest.approx(expected, rel=1e-4)
    assert 0 not in (measured["int4"]["change"], measured["kv4"]["change"])


@pytest.mark.parametrize("scheme", [awq(), block_fp8()], ids=["awq", "fp8"])
def test_a_written_quantised_checkpoint_loads_as_weights_of_the_usual_size(tmp_path, scheme):
    (tmp_path / "config.json").write_text(json.dumps(tiny_config(quantization_config=scheme)))
    write_weights(tmp_path, "cpu")
    cpu = open_device("cpu")
    weights = ModelWeights(read_config(tmp_path), cpu, cpu.arena())
    weights.load(tmp_path)
    weights.process()
    assert weights.decoder.branches[3].block.gate_up.weight.arrays[0].std() == pytest.approx(0.02, rel=0.05)


def test_idle_time_is_what_no_kernel_covers():
    assert host.uncovered_share([(0, 4), (1, 2), (3, 5), (7, 10)]) == pytest.approx(0.2)


@pytest.mark.parametrize("shape", [*suite.DENSE_SHAPES, "llama-3.1-8b-awq", "llama-3.1-8b-fp8"])
def test_the_roofline_agrees_with_the_recorded_one(shape, tmp_path):
    shutil.copy(suite.SHAPES[shape], tmp_path / "config.json")
    for name, job in read_workloads().items():
        expected = suite.recorded("peers")[shape].get(name, {}).get("roofline")
        assert roofline(read_config(tmp_path), job) == (expected and pytest.approx(expected, rel=0.005)), name


def test_the_roofline_of_a_mixture_agrees_with_the_recorded_one_and_grows_with_the_experts_met(tmp_path):
    shutil.copy(suite.SHAPES["qwen3-30b-a3b-12l"], tmp_path / "config.json")
    config, jobs, recorded = read_config(tmp_path), read_workloads(), suite.recorded("peers")["qwen3-30b-a3b-12l"]
    for name in "single", "prefill":
        assert roofline(config, jobs[name]) == pytest.approx(recorded[name]["roofline"], rel=0.005)
    one, two = (roofline(config, Workload([[0, 2]] * count)) for count in (1, 2))
    assert (two - one) * 3.2e12 == pytest.approx(12 * 7.5 * 3 * 768 * 2048 * 2, rel=0.001)  # 15.5 experts, not 8


def test_the_made_up_tokenizer_fills_the_vocabulary_and_round_trips(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(tiny_config(vocab_size=4096, eos_token_id=2)))
    write_tokenizer(tmp_path)
    tokenizer, text = Tokenizer.from_file(str(tmp_path / "tokenizer.json")), 'the {"答": 12} end'
    assert tokenizer.get_vocab_size() == 4096
    assert read_config(tmp_path).eos_token_ids == (2,)
    assert tokenizer.decode(tokenizer.encode(text).ids) == text


def test_the_chart_shows_speed_relative_to_the_faster_peer(tmp_path):
    result = {"card": "a card", "figures": {"single": {"seconds": 0.5, "turbomind": 2.0, "vllm": 1.5}}}
    (tmp_path / "llama-3.2-1b.json").write_text(json.dumps(result))
    chart.main([f"--results={tmp_path}", f"--out={tmp_path / 'speed.svg'}"])
    assert "3.00×" in (tmp_path / "speed.svg").read_text()


@pytest.mark.parametrize("method", suite.FORCED_DRAFTS)
def test_forced_acceptance_gives_three_tokens_a_step(options, tmp_path, monkeypatch, method):
    head = tiny_config(vocab_size=4096, num_hidden_layers=1, draft_vocab_size=64, target_layer_ids=[0, 1])
    head |= {"architectures": [method], "block_size": 16, "mask_token_id": 0, "markov_rank": 8 * (method == "dspark")}
    (tmp_path / "head.json").write_text(json.dumps(head))
    monkeypatch.setitem(suite.SHAPES, f"tiny-{method}", tmp_path / "head.json")
    if method == "mtp":
        suite.SHAPES["tiny"].write_text(json.dumps(CONFIGS["qwen3.5"]))
    with (
        suite.prepared(f"tiny+{method}", suite.argument_parser("").parse_args(options)) as model,
        model.open() as engine,
    ):
        output = generate(engine, [1, 2, 3], 61, ignore_eos=True)
    assert model.name == f"tiny+{method}" and output.metrics.accepted_tokens in (39, 40)  # the limit may cut one draft


def test_drafting_is_measured(tiny_chat, options, tmp_path):
    models = ["--model", str(tiny_chat.path), "--draft-model", str(tiny_chat.path)]
    drafting.main([*options, *models, "--tokens", "6", "--runs", "1"])
    figures = json.loads(next(tmp_path.rglob("drafting-*.json")).read_text())["figures"]
    assert figures["plain"]["editing"]["tokens_per_step"] == 1 < figures["draft_model"]["editing"]["tokens_per_step"]


@pytest.mark.gpu
@pytest.mark.parametrize("portable", ["0", "1"])
def test_tilings_are_measured_and_fitted(tmp_path, monkeypatch, capsys, portable):
    monkeypatch.setenv("TMCY_PORTABLE", portable)
    tilings.main(["measure", "smollm2-135m", "--tokens", "8", "--out", str(tmp_path / "times.json")])
    trials = json.loads((tmp_path / "times.json").read_text())["trials"]
    assert [problem[1:3] for problem, _ in trials] == [[960, 576], [576, 576], [3072, 576], [576, 1536]]
    tilings.main(["fit", str(tmp_path / "times.json"), "--rounds", "1"])
    assert "Costs(" in capsys.readouterr().out
