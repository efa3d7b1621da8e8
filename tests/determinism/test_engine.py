"""With `deterministic=True` nothing that the engine does changes a bit of an answer. Without it, all of it does."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer

from tests.determinism.runs import EVERY_RUN, differing_runs
from tests.support.oracle import LOGIT_TOLERANCE, random_ids, to_numpy
from tests.support.serving import generate, open_engine
from tmcy import TurboMind, TurbomindEngineConfig

ROOT = Path(__file__).parents[2]


def prompts_for(device):
    """The short ones grow into another block. On the GPU, the longest crosses into a second segment of the cache."""
    lengths = (50, 51, 55, 3, 120, 200, 300, 440) if device == "cuda" else (50, 51, 55, 70)
    return [random_ids(66) + random_ids(length, seed=length) for length in lengths]


@pytest.mark.parametrize("deterministic", [True, False])
def test_only_this_mode_keeps_every_bit(make_checkpoint, device, deterministic):
    model = make_checkpoint(hidden_size=256, intermediate_size=1536, torch_dtype="bfloat16")
    settings = {"device": device, "deterministic": deterministic}
    differing = differing_runs(model.path, settings, prompts_for(device), 16, drafter=model.path)
    assert differing == (set() if deterministic else EVERY_RUN)


@pytest.mark.parametrize(
    ("family", "quantization"),
    [("qwen3", "int4"), ("qwen3", "fp8"), ("qwen2_moe", None), ("qwen3_moe", "int4"), ("qwen3_moe", "fp8")],
)
def test_experts_and_quantised_weights(make_checkpoint, device, family, quantization):
    settings = {"device": device, "deterministic": True, "quantization": quantization}
    assert not differing_runs(make_checkpoint(family).path, settings, prompts_for(device), 8)


def test_the_logits_are_the_models(tiny, device):
    prompt = random_ids(200)
    with open_engine(tiny, device, deterministic=True, max_prefill_token_num=150) as engine:
        output = generate(engine, prompt, 8, output_logits="all")
        expected = tiny.logits(prompt + output.token_ids[:-1])
        np.testing.assert_allclose(to_numpy(output.tensors["logits"]), expected, atol=LOGIT_TOLERANCE[device])


@pytest.mark.gpu
@pytest.mark.parametrize("deterministic", [True, False])
def test_real_weights(smollm2, deterministic):
    text = (ROOT / "LICENSE").read_text()
    ids = Tokenizer.from_file(str(smollm2 / "tokenizer.json")).encode(text).ids
    prompts = [ids[:66] + ids[100 * i : 100 * i + length] for i, length in enumerate([*range(20, 60, 4), 430, 950], 1)]
    differing = differing_runs(
        smollm2, {"device": "cuda", "deterministic": deterministic}, prompts, 48, drafter=smollm2
    )
    assert differing == (set() if deterministic else EVERY_RUN)


@pytest.mark.parametrize(
    ("settings", "named"),
    [({"tp": 2}, "tp=1"), ({"quant_policy": 8}, "quant_policy=0"), ({"adapters": {"a": "b"}}, "LoRA adapters")],
)
def test_settings_that_are_not_covered_are_refused(settings, named):
    with pytest.raises(ValueError, match=f"deterministic=True does not cover .*{named}"):
        TurbomindEngineConfig(deterministic=True, **settings)


@pytest.mark.parametrize(
    ("shape", "named"), [("qwen3.5-9b", "recurrent layers"), ("glm-4.7-flash", "latent attention")]
)
def test_layers_that_are_not_covered_are_refused_before_the_weights(tmp_path, shape, named):
    shutil.copy(ROOT / f"bench/shapes/{shape}.json", tmp_path / "config.json")
    with pytest.raises(ValueError, match=f"deterministic=True does not cover .*{named}"):
        TurboMind(tmp_path, {"deterministic": True, "load_format": "random"})


def test_rope_that_depends_on_the_length_is_refused_where_it_would(tiny):
    with pytest.raises(ValueError, match=r"dynamic NTK.*session_len=2048"):
        open_engine(tiny, "cpu", deterministic=True, rope_scaling_factor=2)
    open_engine(tiny, "cpu", deterministic=True, rope_scaling_factor=2, session_len=2048).close()


def test_an_adapter_is_refused_and_the_engine_goes_on(tiny, device):
    name = "base_model.model.model.layers.0.mlp.down_proj.lora_{}.weight"
    factors = {name.format("A"): np.ones((2, 192), np.float16), name.format("B"): np.ones((128, 2), np.float16)}
    with open_engine(tiny, device, deterministic=True) as engine:
        with pytest.raises(ValueError, match="deterministic=True does not cover LoRA adapters"):
            engine.load_adapter("a", factors)
        assert len(generate(engine, [1, 2], 3).token_ids) == 3
