"""Adapters that PEFT itself made and saved, in mixed batches, against PEFT.

On the CPU the logits agree within 1e-3. On the GPU they may be 1.5 times as far from float32 as PEFT's own are in
the same 16-bit type.
"""

import re
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

from examples import train_adapter
from tests.support.against_transformers import load_model
from tests.support.families import CONFIGS, write_family
from tests.support.oracle import random_ids, to_numpy
from tests.support.serving import generate, generate_all, open_engine
from tmcy import pipeline
from tmcy.checkpoint import CheckpointError

FAMILIES = [name for name in CONFIGS if "," not in name and name not in ("phi-3.5", "mistral3")]
UNADAPTABLE = ("lm_head", ".gate", "router", "router.proj", "shared_expert_gate")


def projections(model):
    linears = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    return [name for name in linears if not name.endswith(UNADAPTABLE)]


def save_adapter(base, directory, seed, targets=None, **settings):
    torch.manual_seed(seed)
    model = load_model(base, "float32")
    model = get_peft_model(model, LoraConfig(target_modules=targets or projections(model), **settings))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.3 * parameter.shape[1] ** -0.5)
    model.save_pretrained(directory)
    return model


@torch.no_grad()
def peft_logits(base, adapters, dtype, sequences):
    model, (first, *others) = load_model(base, dtype), adapters
    model = PeftModel.from_pretrained(model, adapters[first], first, autocast_adapter_dtype=False)
    for name in others:
        model.load_adapter(adapters[name], name, autocast_adapter_dtype=False)
    rows = []
    for name, ids in sequences:
        model.set_adapter(name or first)
        with nullcontext() if name else model.disable_adapter():
            rows.append(model(torch.tensor([ids])).logits[0])
    return torch.cat(rows).float().numpy()


def assert_equals_peft(engine, base, adapters, device):
    names = [None, *adapters]
    prompts = [random_ids(20 + 7 * seed, seed) for seed in range(len(names))]
    options = {"max_new_tokens": 4, "output_logits": "all", "ignore_eos": True}
    outputs = generate_all(
        engine, [(ids, options | {"adapter_name": n}) for n, ids in zip(names, prompts, strict=True)]
    )
    sequences = [(n, ids + output.token_ids[:-1]) for n, ids, output in zip(names, prompts, outputs, strict=True)]
    logits = np.concatenate([to_numpy(output.tensors["logits"]) for output in outputs])
    exact = peft_logits(base, adapters, "float32", sequences)
    if device == "cpu":
        assert np.abs(logits - exact).max() < 1e-3
        return
    rounded = peft_logits(base, adapters, engine.model_config.shape.dtype.name, sequences)
    ours, theirs = (np.sqrt(np.mean((rows - exact) ** 2, axis=1)) for rows in (logits, rounded))
    print(f"RMS distance from float32: ours {np.median(ours):.5f}, PEFT's {np.median(theirs):.5f}")
    assert np.median(ours) <= 1.5 * np.median(theirs)
    if not engine.model_config.has_experts:  # where router logits nearly tie, rounding rightly picks another expert
        assert ours.max() <= 2 * theirs.max()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_ranks_scales_and_patterns(make_checkpoint, tmp_path, device, dtype):
    base = make_checkpoint("qwen2", torch_dtype=dtype)
    patterns = {
        "rank_pattern": {
            r"layers\.1\.self_attn\.q_proj": 33,
            "q_proj": 2,
            "proj": 5,
            "^model.layers.0.mlp.up_proj": 17,
        },
        "alpha_pattern": {"[kv]_proj": 3, "1.mlp.down_proj": 0.5},
    }
    settings = {
        "plain": {"r": 16, "lora_alpha": 32},
        "rslora": {"r": 64, "lora_alpha": 8, "use_rslora": True},
        "patterns": patterns,
        "some": {"targets": ["q_proj", "v_proj"], "layers_to_transform": [1], "init_lora_weights": "gaussian"},
        "widest": {"r": 256, "lora_alpha": 256},
    }
    adapters = {name: tmp_path / name for name in settings}
    for seed, name in enumerate(settings):
        save_adapter(base.path, adapters[name], seed, **settings[name])
    with open_engine(base, device, adapters=adapters) as engine:
        assert_equals_peft(engine, base.path, adapters, device)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(tmp_path, device, family):
    base, adapters = write_family(tmp_path, family), {"all": tmp_path / "adapter"}
    save_adapter(base.path, adapters["all"], 0)
    for tp in (1, 2) if device == "cpu" else (1,):
        with open_engine(base, device, adapters=adapters, tp=tp) as engine:
            assert_equals_peft(engine, base.path, adapters, device)


def test_a_trainers_own_parameters_and_config(tiny, tmp_path, device):
    model = save_adapter(tiny.path, tmp_path, 0, r=4, lora_alpha=6, use_rslora=True)
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    with open_engine(tiny, device) as engine:
        engine.load_adapter("pushed", trained, model.peft_config["default"])
        assert_equals_peft(engine, tiny.path, {"pushed": tmp_path}, device)


def test_the_example_pushes_an_adapter_and_gets_the_trainers_logprobs(tiny_chat, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["train_adapter", str(tiny_chat.path), "--rounds=2", "--steps=2"])
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr(train_adapter, "pipeline", lambda path, config: pipeline(path, config | {"device": "cpu"}))
    train_adapter.main()
    losses, gaps = np.float32(re.findall(r"loss (\S+), logprobs differ by at most (\S+)", capsys.readouterr().out)).T
    assert losses[1] < losses[0] and gaps.max() < 1e-3


def test_internlm2s_fused_projection_on_any_number_of_ranks(make_checkpoint, tiny, tmp_path):
    """transformers has no InternLM2, but `tiny` is the same model under Llama's names."""
    base, rng = make_checkpoint("internlm2", bias=False), np.random.default_rng(0)
    a, b = rng.normal(0, 0.1, (8, 128)), {part: rng.normal(0, 0.2, (n, 8)) for part, n in zip("qkv", (256, 128, 128))}  # noqa: B905
    fused = np.concatenate([half for group in zip(*(np.split(b[p], 2) for p in "qkv"), strict=True) for half in group])
    changes = {f"model.layers.1.self_attn.{part}_proj.weight": b[part] @ a for part in b}
    merged = {name: (weight + changes.get(name, 0)).astype(np.float32) for name, weight in tiny.tensors.items()}
    module, prompt = "base_model.model.model.layers.1.attention.wqkv", random_ids(30)
    for tp in 1, 4:
        with open_engine(base, "cpu", tp=tp) as engine:
            engine.load_adapter("a", {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": fused}, {"r": 8})
            logits = generate(engine, prompt, 1, adapter_name="a", output_logits="all").tensors["logits"]
        np.testing.assert_allclose(logits, type(tiny)(tiny.path, tiny.config, merged).logits(prompt), atol=1e-3)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("granite", {"use_dora": True}, "DoRA"),
        ("granite", {"init_lora_weights": "olora"}, "altered base weights"),
        ("granite", {"targets": ["embed_tokens", "q_proj"]}, "embed_tokens"),
        ("qwen3-next", {"targets": ["shared_expert_gate"]}, "shared_expert_gate"),
        ("deepseek-v3", {"targets": ["down_proj"]}, "LoRA on the experts"),
    ],
)
def test_pefts_other_adapters_are_refused(tmp_path, family, settings, message):
    base = write_family(tmp_path, family)
    save_adapter(base.path, tmp_path / "adapter", 0, **settings)
    with pytest.raises(CheckpointError, match=message):
        open_engine(base, "cpu", adapters={"a": tmp_path / "adapter"})
