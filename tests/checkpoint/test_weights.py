"""Filling weights from files, arrays and random numbers."""

import json
import shutil

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tests.support.checkpoints import save_tensors, write_checkpoint
from tmcy.backend.select import open_device
from tmcy.checkpoint import CheckpointError
from tmcy.models.config import read_config
from tmcy.models.weights.model_weights import ModelWeights

EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
KEYS = "model.layers.1.self_attn.k_proj.weight"


class Loader:
    """Weights on one device, and their values on the host."""

    def __init__(self, kind):
        self.device = open_device(kind)
        self.arena = self.device.arena()

    def allocate(self, directory):
        return ModelWeights(read_config(directory), self.device, self.arena)

    def load(self, directory):
        weights = self.allocate(directory)
        weights.load(directory)
        return weights

    def read(self, array):
        return self.device.to_host(array).astype(np.float32)


@pytest.fixture
def loader(device):
    loader = Loader(device)
    with loader.device.activate():
        yield loader
        loader.read(loader.arena.zeros((1,), np.float32))  # waits for the stream
        loader.arena.close()


@pytest.fixture
def cpu():
    return Loader("cpu")


def resave(checkpoint, directory, tensors):
    shutil.copy(checkpoint.path / "config.json", directory)
    save_tensors(directory, tensors)
    return directory


@pytest.mark.parametrize(("dtype", "shards"), [("bfloat16", 1), ("float16", 3), ("float32", 2)])
def test_every_tensor_arrives_under_its_name(loader, make_checkpoint, dtype, shards):
    checkpoint = make_checkpoint("qwen2", torch_dtype=dtype, shards=shards)
    weights = loader.load(checkpoint.path)
    assert weights.named.keys() == checkpoint.tensors.keys()
    assert weights.unfilled() == []
    for name, expected in checkpoint.tensors.items():
        stored = weights.named[name]
        np.testing.assert_array_equal(loader.read(stored), expected.astype(stored.dtype).astype(np.float32), name)


def test_named_tensors_are_rows_of_the_fused_matrices(loader, tiny):
    weights = loader.load(tiny.path)
    weights.update({KEYS: np.full((128, 128), 3.0)})
    qkv = loader.read(weights.decoder.branches[2].block.qkv.weight)
    np.testing.assert_array_equal(qkv[:256], tiny.tensors[KEYS.replace("k_proj", "q_proj")])
    np.testing.assert_array_equal(qkv[256:384], 3.0)
    np.testing.assert_array_equal(qkv[384:], tiny.tensors[KEYS.replace("k_proj", "v_proj")])


def test_the_size_is_known_before_allocating(cpu, tiny):
    needed = ModelWeights.bytes_needed(read_config(tiny.path), cpu.device)
    cpu.allocate(tiny.path)
    assert needed == cpu.arena.nbytes


@pytest.mark.parametrize("stored_as", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]])
def test_a_tied_head_loads_under_either_name_or_both(cpu, make_checkpoint, tmp_path, stored_as):
    tied = make_checkpoint(tie_word_embeddings=True)
    tensors = dict(tied.tensors)
    tensors |= dict.fromkeys(stored_as, tensors.pop(EMBEDDING))
    weights = cpu.load(resave(tied, tmp_path, tensors))
    np.testing.assert_array_equal(weights.decoder.head.linear.weight, tied.tensors[EMBEDDING])
    weights.update({EMBEDDING: np.ones((512, 128))})
    np.testing.assert_array_equal(weights.decoder.head.linear.weight, 1.0)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_stored_head_that_differs_is_used_although_the_config_ties_it(cpu, make_checkpoint, tmp_path, caplog, dtype):
    tied = make_checkpoint(tie_word_embeddings=True)
    table = tied.tensors[EMBEDDING]
    tensors = {name: tensor.astype(np.float16) for name, tensor in tied.tensors.items()} | {HEAD: table.astype(dtype)}
    assert read_config(resave(tied, tmp_path, tensors)).spec.head.tied and not caplog.text
    tensors[HEAD][-1, -1] += 1
    weights = cpu.load(resave(tied, tmp_path, tensors))
    np.testing.assert_array_equal(weights.decoder.head.linear.weight, tensors[HEAD])
    np.testing.assert_array_equal(weights.decoder.embedding.table, table)
    assert "a different head, which is used" in caplog.text


def test_an_update_cannot_untie_the_head(loader, make_checkpoint):
    weights, table = loader.load(make_checkpoint(tie_word_embeddings=True).path), np.ones((512, 128))
    weights.update({EMBEDDING: table, HEAD: table.copy()})
    with pytest.raises(ValueError, match="lm_head.weight differs from .*tie_word_embeddings"):
        weights.update({EMBEDDING: 2 * table, HEAD: 3 * table})
    np.testing.assert_array_equal(loader.read(weights.named[HEAD]), 1.0)


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: f"_orig_mod.{name}",
        lambda name: f"module._orig_mod.{name}",
        lambda name: "base_model.model." + name.replace("_proj.", "_proj.base_layer."),
        lambda name: name.replace(".self_attn", "._checkpoint_wrapped_module._orig_mod.self_attn"),
        lambda name: name.replace("model.", "model." + "language_model." * 3),
    ],
    ids=["compile", "ddp", "peft", "inner wrappers", "a repeated prefix"],
)
def test_names_that_trainers_leave_work_in_files_and_in_updates(cpu, tiny, tmp_path, rename):
    tensors = {rename(name): tensor for name, tensor in tiny.tensors.items()}
    updated = cpu.allocate(tiny.path)
    updated.update(tensors)
    for weights in updated, cpu.load(resave(tiny, tmp_path, tensors)):
        assert weights.unfilled() == []
        for name, expected in tiny.tensors.items():
            np.testing.assert_array_equal(weights.named[name], expected, name)


def test_an_unmerged_adapter_and_a_tensor_under_two_names_are_refused(cpu, tiny, tmp_path):
    adapter = {"base_model.model." + KEYS.replace("weight", "lora_A.default.weight"): np.ones((8, 128))}
    with pytest.raises(ValueError, match="unknown tensor 'model.layers.1.self_attn.k_proj.lora_A"):
        cpu.load(tiny.path).update(adapter)
    with pytest.raises(CheckpointError, match=f"holds {NORM} twice"):
        cpu.load(resave(tiny, tmp_path, tiny.tensors | {f"_orig_mod.{NORM}": np.ones(128)}))


def test_a_tied_model_saved_without_its_head_module_loads(cpu, make_checkpoint, tmp_path):
    tied = make_checkpoint(tie_word_embeddings=True)
    bare = {name.removeprefix("model."): tensor for name, tensor in tied.tensors.items()}
    np.testing.assert_array_equal(cpu.load(resave(tied, tmp_path, bare)).named[KEYS], tied.tensors[KEYS])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({HEAD: None}, "lacks lm_head.weight"),
        ({KEYS: np.zeros((64, 128), np.float16)}, rf"{KEYS} .* shape \(64, 128\).*\(128, 128\)"),
        ({KEYS: np.zeros((128, 128), np.int8)}, f"{KEYS} .* is I8"),
        ({KEYS.replace("weight", "bias"): np.ones(128, np.float16)}, "k_proj.bias, for which the config has no place"),
    ],
)
def test_an_unfit_tensor_is_refused_by_name_before_anything_is_written(cpu, tiny, tmp_path, changes, message):
    tensors = {name: tensor for name, tensor in (tiny.tensors | changes).items() if tensor is not None}
    weights = cpu.allocate(resave(tiny, tmp_path, tensors))
    with pytest.raises(CheckpointError, match=message):
        weights.load(tmp_path)
    assert np.isnan(weights.decoder.embedding.table).all()
    assert weights.unfilled() == list(weights.named)


def test_tensors_outside_the_model_are_reported_and_skipped(cpu, tiny, tmp_path, caplog):
    extras = {"v_head.weight": np.zeros(4), "model.layers.0.self_attn.rotary_emb.inv_freq": np.zeros(32)}
    assert cpu.load(resave(tiny, tmp_path, tiny.tensors | extras)).unfilled() == []
    assert "v_head.weight" in caplog.text
    assert "inv_freq" not in caplog.text


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "is truncated"),
        (lambda data: data[:100], "is truncated"),
        (lambda data: b"", "is truncated"),
        (lambda data: data[:8] + b"?" + data[9:], "has a damaged header"),
        (lambda data: data.replace(b'"F16"', b'"F32"', 1), "has a damaged header"),
        (lambda data: b"<!DOCTYPE html>", "is not a safetensors file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
    ],
)
def test_a_damaged_shard_is_named(cpu, tmp_path, damage, message):
    write_checkpoint(tmp_path, shards=2)
    shard = tmp_path / "model-00002-of-00002.safetensors"
    shard.write_bytes(damage(shard.read_bytes()))
    with pytest.raises(CheckpointError, match=f"{shard.name} {message}"):
        cpu.load(tmp_path)


def test_missing_weight_files_are_named(cpu, tmp_path):
    write_checkpoint(tmp_path, shards=2)
    (tmp_path / "model-00001-of-00002.safetensors").unlink()
    with pytest.raises(CheckpointError, match="cannot read .*model-00001-of-00002"):
        cpu.load(tmp_path)
    for path in tmp_path.glob("model*"):
        path.unlink()
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(CheckpointError, match="convert pytorch_model.bin to safetensors"):
        cpu.load(tmp_path)


def test_an_index_cannot_point_outside_its_directory(cpu, tiny, tmp_path):
    shutil.copy(tiny.path / "config.json", tmp_path)
    index = {"weight_map": {NORM: str(tiny.path / "model.safetensors")}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(CheckpointError, match="outside the checkpoint's directory"):
        cpu.load(tmp_path)


def test_updates_take_any_float_dtype_strides_and_library(loader, tiny):
    import torch

    weights = loader.load(tiny.path)
    values = np.random.default_rng(0).integers(-100, 100, (128, 256)).astype(np.float64)
    parameter = torch.nn.Parameter(torch.tensor(values[:, :128], dtype=torch.bfloat16))
    for source, expected in [
        (values[:, ::2], values[:, ::2]),
        (values[:, 128:].astype(bfloat16).T, values[:, 128:].T),
        (parameter.T, values[:, :128].T),
    ]:
        weights.update([(KEYS, source)])
        np.testing.assert_array_equal(loader.read(weights.named[KEYS]), expected)


@pytest.mark.parametrize(
    ("entry", "error", "message"),
    [
        (("model.norm.wieght", np.ones(128)), ValueError, "did you mean 'model.norm.weight'"),
        ((KEYS, np.ones(128)), ValueError, rf"{KEYS} must have shape \(128, 128\)"),
        ((KEYS, np.ones((128, 128), int)), ValueError, f"{KEYS} must be .* not int64"),
        ((KEYS, [[1.0] * 128] * 128), TypeError, f"{KEYS}: .*list"),
        ((NORM, np.ones(128)), ValueError, "given twice"),
    ],
)
def test_one_bad_entry_keeps_the_whole_bucket_out(cpu, tiny, entry, error, message):
    weights = cpu.load(tiny.path)
    with pytest.raises(error, match=message):
        weights.update([(NORM, np.zeros(128)), entry])
    np.testing.assert_array_equal(weights.named[NORM], tiny.tensors[NORM])


def test_discarded_weights_are_refilled_bucket_by_bucket_with_their_rope_table(loader, tiny):
    weights = loader.load(tiny.path)
    frequencies = loader.read(weights.decoder.declared.ropes[0][0].frequencies)
    loader.arena.release(keep=False)
    weights.discard()
    loader.arena.restore()
    weights.update({name: tensor for name, tensor in tiny.tensors.items() if name != KEYS})
    assert weights.unfilled() == [KEYS]
    weights.update({KEYS: tiny.tensors[KEYS]})
    assert weights.unfilled() == []
    np.testing.assert_array_equal(loader.read(weights.decoder.declared.ropes[0][0].frequencies), frequencies)


@pytest.mark.parametrize(("tied", "embedding_std"), [(False, 1.0), (True, 0.02)])
def test_random_weights_follow_the_recipe_of_the_benchmark(loader, make_checkpoint, tied, embedding_std):
    weights = loader.allocate(make_checkpoint(tie_word_embeddings=tied).path)
    weights.randomize()
    keys, values = (loader.read(weights.named[KEYS.replace("k_", f"{part}_")]) for part in "kv")
    assert loader.read(weights.decoder.embedding.table).std() == pytest.approx(embedding_std, rel=0.03)
    assert keys.std() == pytest.approx(0.02, rel=0.03)
    assert abs(np.corrcoef(keys.ravel(), values.ravel())[0, 1]) < 0.05
    np.testing.assert_array_equal(loader.read(weights.decoder.head.norm.weight), 1.0)
    assert weights.unfilled() == []
