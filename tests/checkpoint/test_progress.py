"""The bar that a long load shows."""

import re

import pytest

from tests.support.quantized import awq
from tests.support.serving import open_engine
from tmcy.checkpoint import packing, progress


@pytest.mark.parametrize("dtype", ["float16", "float32"], ids=["as stored", "converted"])
def test_one_bar_for_all_ranks_reaches_its_end(make_checkpoint, device, monkeypatch, capsys, dtype):
    monkeypatch.setattr(progress, "LOG_SECONDS", 0)
    open_engine(make_checkpoint(torch_dtype=dtype), device, tp=2 if device == "cpu" else 1).close()
    (bar,) = capsys.readouterr().err.removesuffix("\n").split("\n")
    shares = [int(share) for share in re.findall(r"Loading weights: +(\d+)%", bar)]
    assert shares == sorted(shares) and shares[0] < shares[-1] == 100


def test_quantised_weights_have_a_bar_and_a_quick_load_has_none(make_checkpoint, monkeypatch, capsys):
    model = make_checkpoint(quantization_config=awq(64), intermediate_size=256)
    open_engine(model, "cpu").close()
    assert not capsys.readouterr().err
    monkeypatch.setattr(progress, "LOG_SECONDS", 0)
    monkeypatch.setattr(packing, "STAGING_BYTES", 1)
    open_engine(model, "cpu").close()
    assert "Loading quantised weights: 100%" in capsys.readouterr().err
