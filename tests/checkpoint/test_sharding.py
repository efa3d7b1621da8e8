"""Each rank's weights. Added up, the ranks' layers must give what the whole model's do."""

import numpy as np
import pytest

from tests.support.quantized import awq, block_fp8, compressed, gptq, modelopt
from tmcy.backend.layouts import StepPlan
from tmcy.backend.model_ops import Normed, Store
from tmcy.backend.reference.device import ReferenceDevice
from tmcy.checkpoint import CheckpointError
from tmcy.comm.host_comm import HostComm
from tmcy.core.cache_spec import LayerCache
from tmcy.models.config import read_config
from tmcy.models.transformer import Transformer
from tmcy.models.weights.model_weights import ModelWeights

TOKENS = 9
PLAN = StepPlan(
    tokens=np.array([[0, position, TOKENS] for position in range(TOKENS)]),
    decode_work=np.zeros((0, 6), int),
    prefill_work=np.array([[0, 0, 0, TOKENS]]),
    blocks=np.array([0]),
    samples=np.zeros((0, 4), int),
)
HEADS_OF_128 = {"head_dim": 128}

CASES = {
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "vocab_size": 1003}),
    "tied, nine heads": ("qwen3", {"tie_word_embeddings": True, "num_attention_heads": 9, "num_key_value_heads": 3}),
    "one KV head": ("qwen2", {"num_attention_heads": 7, "num_key_value_heads": 1}),
    "interleaved": ("internlm2", {"num_attention_heads": 6}),
    "experts": ("qwen2_moe", {"moe_intermediate_size": 192}),
    "214 groups": (
        "llama",
        {"quantization_config": awq(128), "intermediate_size": 27392, "hidden_size": 64, **HEADS_OF_128},
    ),
    "awq, interleaved": ("internlm2", {"quantization_config": awq(32), "num_attention_heads": 6}),
    "gptq channel": ("llama", {"quantization_config": gptq(-1)}),
    "gptq experts": ("mixtral", {"quantization_config": gptq(64)}),
    "compressed": ("llama", {"quantization_config": compressed(group_size=64, symmetric=False)}),
    "nvfp4": ("llama", {"quantization_config": modelopt("NVFP4")}),
    "fp8 block": ("qwen3_moe", {"quantization_config": block_fp8(), "moe_intermediate_size": 320, **HEADS_OF_128}),
    "fp8 channel": ("llama", {"quantization_config": compressed(type="float", num_bits=8, strategy="channel")}),
}


@pytest.fixture
def cpu():
    return ReferenceDevice(strict=True)


def load(device, directory, rank=0, ranks=1):
    weights = ModelWeights(read_config(directory), device, device.arena(), rank, ranks)
    weights.load(directory)
    weights.process()
    return weights


def terms(device, weights):
    """What the first layer's attention, and its FFN, would add to a fixed residual stream."""
    sizes = {"max_tokens": TOKENS, "max_batch_size": 1, "max_logits": 1}
    model = Transformer(weights, device, device.arena(), **sizes, data_group=HostComm())
    model.bind_caches([LayerCache(0, device.empty((1, spec.block_bytes), np.uint8)) for spec in model.cache_specs])
    x = np.random.default_rng(0).standard_normal(model.residual.shape, np.float32)
    step, results = model.begin_step(x, [PLAN]), np.zeros((2, *x.shape), np.float32)
    for branch, out in zip(weights.decoder.branches, results, strict=True):
        branch.block.forward(Normed(x, branch.pre_norm), step, Store(out))
    return results


@pytest.mark.parametrize("ranks", [2, 4, 7])
@pytest.mark.parametrize("case", CASES)
def test_the_ranks_add_up_to_the_whole_model(cpu, make_checkpoint, case, ranks):
    family, changes = CASES[case]
    directory = make_checkpoint(family, num_hidden_layers=1, **changes).path
    whole, shards = load(cpu, directory), [load(cpu, directory, rank, ranks) for rank in range(ranks)]
    declared, vocab = [shard.decoder.declared for shard in shards], whole.config.shape.vocab
    [(shapes, _)] = {(each.gemm_shapes(1, vocab), *each.attention_shapes) for each in declared}
    assert all(matrix.inputs % 64 == 0 for matrix in shapes.matrices)
    assert all(mixture.width % 64 == 0 for mixture in shapes.mixtures)
    np.testing.assert_allclose(
        sum(terms(cpu, shard) for shard in shards), terms(cpu, whole), atol=1e-4, equal_nan=False
    )
    for table in (
        (lambda weights: weights.decoder.embedding.table),
        (lambda weights: weights.decoder.head.linear.weight),
    ):
        rows = np.concatenate([table(shard) for shard in shards])
        np.testing.assert_array_equal(rows[:vocab], table(whole))
        assert not rows[vocab:].any()


def test_a_rank_takes_its_share_of_an_update(cpu, make_checkpoint):
    older, newer = (make_checkpoint("qwen2", seed=seed) for seed in range(2))
    for rank in range(4):
        weights = load(cpu, older.path, rank, 4)
        weights.update(newer.tensors)
        for name, expected in load(cpu, newer.path, rank, 4).named.items():
            np.testing.assert_array_equal(weights.named[name], expected, name)


def test_a_rank_reads_and_holds_only_its_share(cpu, make_checkpoint, monkeypatch):
    model, moved = make_checkpoint(torch_dtype="float32", intermediate_size=256), []
    copy, read_files = cpu.copy, cpu.read_files
    monkeypatch.setattr(cpu, "copy", lambda source, out: moved.append(source.nbytes) or copy(source, out=out))
    monkeypatch.setattr(cpu, "read_files", lambda runs, _: read_files(runs, moved.append))
    needed = ModelWeights.bytes_needed(load(cpu, model.path, 1, 2).config, cpu, 2)
    assert sum(moved) == needed == pytest.approx(sum(t.nbytes for t in model.tensors.values()) / 2, rel=0.01)


@pytest.mark.parametrize(
    ("scheme", "heads", "named"),
    [
        (gptq(32, desc_act=True), 4, "desc_act.* tp=4"),
        (awq(128), 4, "o_proj.scales .* group_size of 128.* smaller tp"),
        (gptq(-1), 6, "o_proj has a group_size that its heads cannot be padded under"),
    ],
)
def test_what_cannot_be_cut_is_refused(cpu, make_checkpoint, scheme, heads, named):
    with pytest.raises(CheckpointError, match=named):
        load(cpu, make_checkpoint(quantization_config=scheme, num_attention_heads=heads).path, 1, 4)
