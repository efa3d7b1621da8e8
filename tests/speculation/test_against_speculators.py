"""Drafters that the `speculators` package builds, saves and runs. They need `pip install speculators`."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from transformers import AutoConfig

from tests.speculation.eagle3 import DRAFT_VOCAB, HIDDEN, VOCAB, random_tensors, target_ids
from tests.speculation.test_drafters import DRAFTS, assert_logits
from tests.support.against_transformers import load_model
from tests.support.checkpoints import TINY

speculators = pytest.importorskip("speculators")

LAYER_IDS = [1, 4, 6]
FULL, SLIDING = "full_attention", "sliding_attention"


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def saved(method, target, directory, layer, vocab=DRAFT_VOCAB, **options):
    """A drafter as training would leave it, but with random weights; and the ids of its logits."""
    config = AutoConfig.for_model(**TINY | layer)
    maps = {name: torch.tensor(tensor) for name, tensor in random_tensors({}, vocab).items()}
    options |= {"verifier_name_or_path": str(target.path), "draft_vocab_size": vocab, "target_layer_ids": LAYER_IDS}
    model = speculators.SpeculatorModel.registry[method].from_training_args(
        config, **maps, **options, draft_attn_impl="eager"
    )
    trained = {name: tuple(weight.shape) for name, weight in model.named_parameters() if weight.requires_grad}
    model.float().load_state_dict({k: torch.tensor(v) for k, v in random_tensors(trained, VOCAB).items()}, strict=False)
    model.save_pretrained(directory)
    return model, target_ids(maps)


def features(target_path, tokens):
    streams = load_model(target_path, "float32")(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    return torch.cat([streams[layer] for layer in LAYER_IDS], dim=2)


@pytest.mark.parametrize(
    ("kind", "layers", "options"),
    [
        ("llama", [SLIDING], {"norm_before_residual": False}),
        ("llama", [FULL, FULL], {"norm_before_residual": True, "norm_before_fc": True}),
        ("qwen3", [FULL], {"norm_before_residual": True, "fc_norm": True, "norm_output": True, "vocab": VOCAB}),
    ],
)
def test_eagle3(deep, tmp_path, kind, layers, options):
    """In training, a window stays where it was for the first draft, so only that one can be compared."""
    layer = {"model_type": kind, "num_hidden_layers": len(layers), "layer_types": layers}
    layer |= {"sliding_window": 20, "use_sliding_window": SLIDING in layers}
    model, ids = saved("eagle3", deep, tmp_path, layer, ttt_steps=DRAFTS, **options)

    def logits(target_path, tokens, drafts):
        """Training feeds each step the sequence's own later tokens, which here are the drafts."""
        rows, sequence = [], tokens + drafts
        with model.lm_head.register_forward_hook(lambda _, x, y: rows.append(y[0, len(tokens) - 2])):
            shifted = torch.tensor([sequence[1:]])
            model(features(target_path, sequence[:-1]), shifted, torch.zeros_like(shifted), ttt_steps=len(drafts) + 1)
        return torch.stack(rows).numpy()

    drafter = SimpleNamespace(path=tmp_path, target_ids=ids, logits=logits)
    assert_logits(deep, drafter, "eagle3", "cpu", drafts=1 if SLIDING in layers else DRAFTS)


@pytest.mark.parametrize(
    ("method", "block_size", "options"),
    [
        ("dflash", DRAFTS + 1, {"vocab": VOCAB}),
        ("dflash", DRAFTS + 1, {"sliding_window_non_causal": True}),
        ("dspark", DRAFTS, {"markov_rank": 24}),
        ("dspark", DRAFTS + 1, {"markov_rank": 24, "sample_from_anchor": False, "vocab": VOCAB}),
    ],
)
def test_blocks(deep, tmp_path, method, block_size, options):
    """The window covers the sequence, since in training it starts from the anchor and not from each token."""
    layer = {"model_type": "qwen3", "use_sliding_window": True, "sliding_window": 200}
    layer["layer_types"] = [SLIDING, FULL]
    model, ids = saved(method, deep, tmp_path, layer, block_size=block_size, mask_token_id=301, **options)

    def logits(target_path, tokens, drafts):
        sequence = torch.tensor([tokens + drafts + [0] * 3])
        is_anchor = torch.arange(sequence.shape[1])[None] == len(tokens) - 1
        inputs = features(target_path, sequence[0].tolist()), sequence, is_anchor, torch.zeros(*sequence.shape, HIDDEN)
        with mock.patch(f"{type(model).__module__}.compute_metrics", return_value=(0, 0)) as loss:
            model(*inputs, torch.zeros_like(sequence), max_anchors=1)
        return loss.call_args.args[0][0, -DRAFTS:].numpy()

    assert_logits(deep, SimpleNamespace(path=tmp_path, target_ids=ids, logits=logits), method, "cpu")


@pytest.mark.parametrize("family", ["qwen3.5", "qwen3.5-moe", "qwen3-next"])
def test_the_first_draft_of_mtp(mtp, family):
    """In training, the later ones do not see the first one's keys."""
    target = mtp(family)
    config, path = AutoConfig.from_pretrained(target.path).get_text_config(), str(target.path)
    model = speculators.SpeculatorModel.registry["mtp"].from_training_args(
        config, num_speculative_steps=1, verifier_name_or_path=path
    )

    def logits(target_path, tokens, drafts):
        sequence = torch.tensor([tokens + [0]])
        states = load_model(target_path, "float32").model(sequence, use_cache=False).last_hidden_state
        return model.float()(sequence, states)[0][0][0, -1:].numpy()

    assert_logits(
        target, SimpleNamespace(path=path, target_ids=target.target_ids, logits=logits), "mtp", "cpu", drafts=1
    )
