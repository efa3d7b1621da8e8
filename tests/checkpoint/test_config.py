"""config.json and the files beside it."""

import json

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.checkpoints import tiny_config, write_tokenizer
from tmcy.checkpoint import CheckpointError
from tmcy.models.config import read_config

YARN = {"factor": 4.0, "original_max_position_embeddings": 2048}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 256}


def rope_of(config):
    return config.spec.layers[0].mixer.rope


def windows_of(config):
    return tuple(layer.mixer.window for layer in config.spec.layers)


@pytest.fixture
def read(tmp_path):
    def read(family="llama", *, without=(), options=None, **changes):
        config = {key: value for key, value in tiny_config(family, **changes).items() if key not in without}
        (tmp_path / "config.json").write_text(json.dumps(config))
        return read_config(tmp_path, **(options or {}))

    return read


def test_head_dim_is_taken_as_given_and_derived_only_when_null(read):
    sizes = {"hidden_size": 1024, "num_attention_heads": 16}
    assert read(**sizes, head_dim=128).shape.head_dim == 128
    assert read(**sizes, head_dim=None).shape.head_dim == 64
    assert read(**sizes, without=["head_dim"]).shape.head_dim == 64


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen2_moe", "qwen3_moe"])
def test_omitted_fields_take_the_defaults_of_transformers(read, tmp_path, family):
    from transformers import AutoConfig

    omitted = ["head_dim", "num_key_value_heads", "max_position_embeddings", "rms_norm_eps", "tie_word_embeddings"]
    sizes = {"num_attention_heads": 32, "hidden_size": 2048}
    ours = read(family, **sizes, without=omitted)
    theirs = AutoConfig.from_pretrained(tmp_path)
    assert ours.shape.kv_heads == theirs.num_key_value_heads
    assert ours.shape.head_dim == (getattr(theirs, "head_dim", None) or 64)
    assert ours.context_length == theirs.max_position_embeddings
    assert (ours.spec.head.norm.eps, ours.spec.head.tied) == (theirs.rms_norm_eps, theirs.tie_word_embeddings)
    assert rope_of(ours) == rope_of(
        read(family, rope_theta=theirs.rope_parameters["rope_theta"], **sizes, without=omitted)
    )
    assert windows_of(ours) == (getattr(theirs, "sliding_window", None) or 0,) * 2


@pytest.mark.parametrize(
    ("stored", "asked", "expected"),
    [
        ({"torch_dtype": "bfloat16"}, "auto", "bfloat16"),
        ({"torch_dtype": None, "dtype": "bfloat16"}, "auto", "bfloat16"),
        ({"torch_dtype": "float32"}, "auto", "float16"),
        ({"torch_dtype": "bfloat16"}, "float16", "float16"),
        ({"torch_dtype": "float16"}, "bfloat16", "bfloat16"),
    ],
)
def test_dtype_follows_the_checkpoint_unless_chosen(read, stored, asked, expected):
    assert read(**stored, options={"dtype": asked}).shape.dtype.name == expected


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 2.5},
        {"rope_type": "llama3", **LLAMA3},
        {"rope_type": "yarn", **YARN},
        {"rope_type": "yarn", "factor": 2.0},
        {"rope_type": "yarn", **YARN, "attention_factor": 1.5, "beta_fast": 16, "beta_slow": 2, "truncate": False},
        {"rope_type": "yarn", **YARN, "mscale": 1.0, "mscale_all_dim": 0.5},
    ],
)
def test_rope_frequencies_match_transformers(read, tmp_path, rope):
    from transformers import AutoConfig
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    ours = rope_of(read(rope_theta=5e5, rope_scaling=rope))
    theirs = LlamaRotaryEmbedding(AutoConfig.from_pretrained(tmp_path))
    np.testing.assert_allclose(ours.frequencies, theirs.inv_freq.numpy(), rtol=2e-6)
    assert ours.amplitude == pytest.approx(theirs.attention_scaling)


def test_every_spelling_of_rope_gives_the_same_table(read):
    expected = rope_of(read(rope_theta=1e6, rope_scaling={"type": "yarn", **YARN}))
    assert expected != rope_of(read(rope_scaling={"type": "yarn", **YARN}))
    assert rope_of(read(rope_theta=1e6, rope_scaling={"rope_type": "yarn", **YARN})) == expected
    assert (
        rope_of(read(rope_scaling=None, rope_parameters={"rope_type": "yarn", "rope_theta": 1e6, **YARN})) == expected
    )


def test_scaled_rope_extends_the_context(read):
    assert read().context_length == 2048
    assert read(rope_scaling={"type": "yarn", **YARN}).context_length == 8192
    assert read(rope_scaling={"type": "linear", "factor": 2}).context_length == 4096
    assert read(rope_scaling={"rope_type": "llama3", **LLAMA3}).context_length == 2048


def test_overrides_win_whichever_way_either_side_spells_rope(read):
    yarn = {"rope_scaling": {"rope_type": "yarn", **YARN}}
    modern = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
    assert rope_of(read(**modern, options={"hf_overrides": yarn})) == rope_of(read(rope_theta=1e6, **yarn))
    assert rope_of(read(**modern, options={"hf_overrides": {"rope_theta": 5e5}})) == rope_of(read(rope_theta=5e5))
    assert rope_of(read(**yarn, options={"hf_overrides": {"rope_scaling": None}})) == rope_of(read())
    assert read(options={"hf_overrides": {"num_hidden_layers": 1}}).layers == 1


def test_a_misspelt_override_is_refused_with_a_suggestion(read):
    with pytest.raises(ValueError, match="rope_thetta.*rope_theta"):
        read(options={"hf_overrides": {"rope_thetta": 1e6}})


@pytest.mark.parametrize(
    ("family", "changes", "windows"),
    [
        ("mistral", {"sliding_window": 64}, (64, 64)),
        ("mistral", {"sliding_window": None}, (0, 0)),
        ("qwen2", {"sliding_window": 64, "max_window_layers": 0}, (0, 0)),
        ("qwen2", {"sliding_window": 64, "use_sliding_window": True, "max_window_layers": 1}, (0, 64)),
        (
            "qwen3",
            {"sliding_window": 64, "use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"]},
            (64, 0),
        ),
        ("llama", {"sliding_window": 4096}, (0, 0)),
    ],
)
def test_each_layer_gets_its_own_window(read, family, changes, windows):
    assert windows_of(read(family, **changes)) == windows


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"architectures": ["GemmaForCausalLM"]}, "GemmaForCausalLM is not supported"),
        ({"architectures": None, "model_type": "gpt2"}, "gpt2 is not supported"),
        ({"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification"),
        ({"num_local_experts": 8}, "num_local_experts"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"is_causal": False}, "is_causal"),
        ({"sliding_window": 64}, "sliding_window is 64"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "longrope", "factor": 2}}, "rope_type 'longrope'"),
        ({"rope_scaling": {"factor": 2}}, "needs a rope_type"),
        ({"rope_scaling": {"type": "linear"}}, "factor is missing"),
        ({"rope_scaling": {"type": "default", "mrope_section": [8, 12, 12]}}, "mrope_section"),
        ({"rope_scaling": "yarn"}, "rope_scaling must be an object"),
        ({"rope_theta": 0}, "rope_theta must be a positive number"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"vocab_size": "512"}, "vocab_size must be an integer"),
        ({"num_hidden_layers": 0}, "num_hidden_layers must be"),
        ({"num_hidden_layers": 10**6}, "num_hidden_layers must be an integer from 1 to 1,024"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers must be"),
        ({"head_dim": 10**9}, "head_dim must be"),
        ({"num_attention_heads": 10**9}, "num_attention_heads must be"),
        ({"hidden_size": 10**9}, "hidden_size must be"),
        ({"intermediate_size": 10**9}, "intermediate_size must be"),
        ({"vocab_size": 10**9}, "vocab_size must be"),
        ({"architectures": ["MixtralForCausalLM"], "num_local_experts": 10**6}, "num_local_experts must be"),
        ({"architectures": ["LlamaBidirectionalModel"]}, "LlamaBidirectionalModel is not supported"),
        ({"architectures": ["Mine"], "auto_map": {"AutoModelForCausalLM": "modeling.Mine"}}, "Mine is not supported"),
        ({"architectures": ["\x1b[2JFooForCausalLM"]}, r"\\x1b\[2JFoo"),
        ({"num_key_value_heads": 3}, "num_key_value_heads 3"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings must be true or false"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(read, changes, named):
    with pytest.raises(CheckpointError, match=f"config.json.*{named}"):
        read(**changes)


@pytest.mark.parametrize(
    "wrapper",
    ["FSDPLlamaForCausalLM", "OptimizedModule", "PeftModelForCausalLM", "AutoModelForCausalLMWithValueHead"],
)
def test_the_class_name_of_a_trainers_wrapper_gives_way_to_the_model_type(read, wrapper):
    assert read(architectures=[wrapper]) == read()


def test_eos_ids_are_gathered_from_every_file(read, tmp_path):
    write_tokenizer(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [5, 9, 100000]}')
    assert read(eos_token_id=7).eos_token_ids == (2, 5, 7, 9)


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config": {"eos_token": {"content": "</s>"}, "added_tokens_decoder": {"4": {"content": "</s>"}}}},
        {"special_tokens_map": {"eos_token": "</s>"}, "added_tokens": {"</s>": 4}},
        {"tokenizer_config": {"eos_token": "</s>"}, "tokenizer": {"model": {"vocab": {"a": 0, "</s>": 4}}}},
        {"tokenizer_config": {"eos_token": "e"}, "tokenizer": {"model": {"vocab": [[piece, 0] for piece in "abcde"]}}},
    ],
)
def test_the_eos_of_the_tokenizer_is_found_in_each_layout(read, tmp_path, files):
    for name, content in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    assert read().eos_token_ids == (4,)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(read, tmp_path, encoding):
    expected = read()
    (tmp_path / "config.json").write_text(json.dumps(tiny_config(), indent=1), encoding, newline="\r\n")
    assert read_config(tmp_path) == expected


def test_a_missing_or_broken_config_is_named(tmp_path):
    with pytest.raises(CheckpointError, match="cannot read .*config.json"):
        read_config(tmp_path)
    (tmp_path / "config.json").write_text('{\n"model_type": "llama"\n"vocab_size": 1}')
    with pytest.raises(CheckpointError, match="config.json, line 3"):
        read_config(tmp_path)


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 70) | st.floats() | st.sampled_from(["", "yarn", "llama3", "x"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "factor"]), inner),
    max_leaves=3,
)
OPTIONAL_FIELDS = ["rope_theta", "rope_scaling", "rope_parameters", "sliding_window", "layer_types", "dtype"]
YARN_FIELDS = [*YARN, "rope_theta", "attention_factor", "beta_fast", "beta_slow", "mscale", "truncate"]


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    changes=st.dictionaries(st.sampled_from([*tiny_config(), *OPTIONAL_FIELDS]), JSON_VALUES, max_size=1),
    yarn=st.dictionaries(st.sampled_from(YARN_FIELDS), JSON_VALUES, max_size=1),
)
def test_any_config_gives_a_usable_model_or_a_checkpoint_error(read, changes, yarn):
    try:
        config = read("mistral", **{"rope_scaling": {"type": "yarn", **YARN, **yarn}} | changes)
    except CheckpointError as error:
        assert "config.json" in str(error)
    else:
        assert np.isfinite(
            np.float32([*rope_of(config).frequencies, rope_of(config).amplitude, config.spec.head.norm.eps])
        ).all()
        assert len(rope_of(config).frequencies) == config.shape.head_dim / 2
