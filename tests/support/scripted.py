"""A one-layer Llama whose weights script its answer, with or without a grammar.

Each token has a code of ±1s. Head h attends to the token h places back, and copies its code.
Each neuron of the FFN recognises one run of codes, and writes the code of the token that follows.
"""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

CONTEXT = 24
"""The next token depends on this many, so a script must not repeat so long a run with another ending."""

BITS, HEAD_DIM, HIDDEN, NEURONS, VOCAB, THETA = 9, 64, 256, 512, 320, 100.0
ONE, OWN, NEXT = 0, slice(1, 1 + BITS), slice(1 + BITS, 1 + 2 * BITS)
SEEN = slice(1 + 2 * BITS, 1 + (2 + CONTEXT) * BITS)
CODES = np.where(np.arange(VOCAB)[:, None] >> np.arange(BITS) & 1, 1.0, -1.0)
LAYER = "model.layers.0."


def write_scripted(directory: Path, eos: int) -> Path:
    """The config and the weights. The model says only `eos` until it is given a `script`."""
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_size": HIDDEN,
        "intermediate_size": NEURONS,
        "num_attention_heads": CONTEXT,
        "num_key_value_heads": 1,
        "head_dim": HEAD_DIM,
        "vocab_size": VOCAB,
        "rope_theta": THETA,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "eos_token_id": eos,
        "torch_dtype": "float16",
    }
    (directory / "config.json").write_text(json.dumps(config))
    tensors = _fixed_tensors(eos) | _ffn([])
    save_file(
        {name: np.ascontiguousarray(x, np.float16) for name, x in tensors.items()}, directory / "model.safetensors"
    )
    return directory


def script(pipe, answers: dict[str, str]) -> None:
    """From now on the model continues a text that ends in one of the keys with its value, and then ends its turn."""
    rules = {}
    for cue, answer in answers.items():
        ids = pipe.tokenizer.encode(cue + answer, False)
        for end in range(len(pipe.tokenizer.encode(cue, False)), len(ids)):
            assert rules.setdefault(tuple(ids[max(0, end - CONTEXT) : end]), ids[end]) == ids[end], "it is ambiguous"
    pipe.engine.update_weights({name: x.astype(np.float16) for name, x in _ffn(list(rules.items())).items()})


def _fixed_tensors(eos: int) -> dict[str, np.ndarray]:
    embedding, head = np.zeros((2, VOCAB, HIDDEN))
    embedding[:, ONE], embedding[:, OWN], head[:, NEXT] = 1, CODES, 20 * CODES
    head[eos, ONE] = 400  # wins where no neuron fires
    angles = -np.arange(CONTEXT)[:, None] * THETA ** -(np.arange(HEAD_DIM // 2) / (HEAD_DIM // 2))
    queries, (keys, values) = np.zeros((CONTEXT * HEAD_DIM, HIDDEN)), np.zeros((2, HEAD_DIM, HIDDEN))
    queries[:, ONE] = 100 * np.concatenate([np.cos(angles), np.sin(angles)], axis=1).ravel()
    keys[: HEAD_DIM // 2, ONE], values[:BITS, OWN] = 1, np.eye(BITS)
    output = np.zeros((HIDDEN, CONTEXT * HEAD_DIM))
    output[SEEN] = np.kron(np.eye(CONTEXT), np.eye(BITS, HEAD_DIM))
    projections = {"q": queries, "k": keys, "v": values, "o": output}
    return {
        "model.embed_tokens.weight": embedding,
        "lm_head.weight": head,
        "model.norm.weight": np.ones(HIDDEN),
        # These two undo the scaling of their norms, whose inputs hold a known number of ±1s.
        f"{LAYER}input_layernorm.weight": np.full(HIDDEN, ((1 + BITS) / HIDDEN) ** 0.5),
        f"{LAYER}post_attention_layernorm.weight": np.full(HIDDEN, ((1 + (1 + CONTEXT) * BITS) / HIDDEN) ** 0.5),
        **{f"{LAYER}self_attn.{name}_proj.weight": matrix for name, matrix in projections.items()},
    }


def _ffn(rules: list[tuple[tuple[int, ...], int]]) -> dict[str, np.ndarray]:
    gate, up, down = np.zeros((3, NEURONS, HIDDEN))
    for neuron, (context, token) in enumerate(rules):
        pattern = CODES[list(context[::-1])].ravel()
        gate[neuron, SEEN][: len(pattern)] = 16 * pattern
        gate[neuron, ONE] = 16 * (1 - len(pattern))  # 16 for a match, and at most -16 otherwise
        up[neuron, ONE], down[neuron, NEXT] = 1, CODES[token]
    matrices = {"gate": gate, "up": up, "down": down.T}
    return {f"{LAYER}mlp.{name}_proj.weight": np.ascontiguousarray(matrix) for name, matrix in matrices.items()}
