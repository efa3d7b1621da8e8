import pytest

from tmcy.core.engine_config import NOT_IMPLEMENTED, TurbomindEngineConfig, parse_engine_config


@pytest.mark.parametrize(
    "config",
    [
        '{"session_len": 128}',
        '\ufeff{"session_len": 128}\r\n',
        {"session_len": 128},
        TurbomindEngineConfig(session_len=128),
    ],
)
def test_every_spelling_gives_the_same_private_config(config):
    parsed = parse_engine_config(config)
    assert parsed == TurbomindEngineConfig(session_len=128)
    assert parsed is not config


@pytest.mark.parametrize("nothing", ["", " \n", None, {}])
def test_nothing_gives_the_defaults(nothing):
    assert parse_engine_config(nothing) == TurbomindEngineConfig()


@pytest.mark.parametrize(
    ("key", "meant"), [("sesion_len", "session_len"), ("async", "async_"), ("Max-Batch-Size", "max_batch_size")]
)
def test_an_unknown_key_suggests_the_nearest(key, meant):
    with pytest.raises(ValueError, match=f"did you mean '{meant}'"):
        parse_engine_config({key: 1})


@pytest.mark.parametrize("name", [*NOT_IMPLEMENTED, "attn_tp_size", "attn_dp_size", "device_num"])
def test_a_field_that_is_not_implemented_is_refused(name):
    with pytest.raises(ValueError, match=f"{name}=7 is not implemented"):
        TurbomindEngineConfig(**{name: 7})


def test_sizes_that_follow_from_tp_and_dp_may_be_spelt_out():
    config = TurbomindEngineConfig(tp=2, dp=2, nnodes=2, attn_tp_size=2, attn_dp_size=1, device_num=4, devices=(3, 1))
    assert (config.local_ranks, config.devices) == (2, [3, 1])


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"nnodes": 2}, "cannot share equally"),
        ({"tp": 2, "dp": 3, "nnodes": 2}, "leaves 3 ranks a node"),
        ({"tp": 2, "devices": [0]}, "each of 2 rank"),
        ({"tp": 2, "devices": [1, 1]}, "twice"),
        ({"tp": 2, "nnodes": 2, "node_rank": 2}, "node_rank must be at most 1"),
    ],
)
def test_ranks_must_fit_their_nodes(settings, complaint):
    with pytest.raises(ValueError, match=complaint):
        TurbomindEngineConfig(**settings)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("cache_max_entry_count", value) for value in (0, -1, 2.5, float("nan"))],
        ("dtype", "float64"),
        ("device", "tpu"),
        ("devices", [0, 1]),
        ("session_len", "4k"),
        ("max_batch_size", 0),
        ("async_", 2),
        ("quant_policy", 2),
        ("quantization", "awq"),
        ("model_format", "gguf"),
        ("rope_scaling_factor", 0.5),
        ("hf_overrides", "{}"),
    ],
)
def test_a_malformed_value_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=name):
        TurbomindEngineConfig(**{name: value})


def test_broken_json_names_the_line():
    with pytest.raises(ValueError, match="line 3"):
        parse_engine_config('{\n"tp": 1,\nsession_len: 4}')
