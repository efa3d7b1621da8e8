"""Where tensors lie in a safetensors file, against the library's own reading of them."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tmcy.checkpoint import CheckpointError
from tmcy.checkpoint.files import stored_tensors

DTYPES = "bool uint8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 float8_e4m3fn float4_e2m1fn_x2"


def test_every_tensor_is_found_among_all_dtypes_and_odd_shapes(tmp_path):
    rng, tensors = np.random.default_rng(0), {"empty": torch.zeros(0, 3), "scalar": torch.tensor(2.0)}
    for number, name in enumerate(DTYPES.split()):
        data = torch.from_numpy(rng.integers(0, 2, (number + 1, 8), np.uint8))
        tensors[name] = data.view(getattr(torch, name))
    save_file(tensors, tmp_path / "any name.safetensors", {"note": "größe"})
    content = (tmp_path / "any name.safetensors").read_bytes()
    for source in (tmp_path, tmp_path / "any name.safetensors"):
        found = {
            name: content[each.offset : each.offset + each.nbytes] for name, each in stored_tensors(source).items()
        }
        assert found == {name: each.reshape(-1).view(torch.uint8).numpy().tobytes() for name, each in tensors.items()}


@pytest.mark.parametrize(
    ("offsets", "size"),
    [([0, 8], 8), ([4, 12], 12), ([12, 20], 20), ([8, 16], 24), ([16, 8], 16), ([-8, 0], 8)],
    ids=["same bytes", "overlap", "gap", "bytes left over", "backwards", "negative"],
)
def test_tensors_must_fill_the_file_one_after_another(tmp_path, offsets, size):
    entries = {"a": [0, 8], "b": offsets}
    header = json.dumps({name: {"dtype": "F32", "shape": [2], "data_offsets": at} for name, at in entries.items()})
    (tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header.encode() + bytes(size))
    with pytest.raises(CheckpointError, match="model.safetensors (has a damaged header|.* bytes after its last)"):
        stored_tensors(tmp_path)


@pytest.mark.parametrize(
    ("main_file", "expected"), [("model.safetensors", {"a", "mtp.b"}), ("stale.safetensors", {"a"})]
)
def test_an_index_beside_a_single_file_counts_only_if_it_lists_that_file(tmp_path, main_file, expected):
    save_file({"a": torch.zeros(1)}, tmp_path / "model.safetensors")
    save_file({"mtp.b": torch.zeros(1)}, tmp_path / "model_mtp.safetensors")
    index = {"weight_map": {"a": main_file, "mtp.b": "model_mtp.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert set(stored_tensors(tmp_path)) == expected
