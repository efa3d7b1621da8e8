"""Checkpoints that transformers and sentence-transformers saved, through the pipeline, against those libraries."""

import json
import shutil

import numpy as np
import pytest
import torch
from peft import LoraConfig
from safetensors.numpy import load_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from tokenizers import processors
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from tests.support.against_transformers import load_model
from tests.support.checkpoints import save_tensors
from tests.support.families import write_family
from tests.support.oracle import LOGIT_TOLERANCE, random_ids, to_numpy
from tests.support.serving import SMALL, array_module, generate, open_engine
from tmcy import pipeline
from tmcy.checkpoint import CheckpointError

TEXTS = ["Hello there", "The quick brown fox jumps over the lazy dog. " * 30, "Größe, 你好", "?"]
FLOAT32 = {"model_kwargs": {"dtype": torch.float32}, "device": "cpu"}


def open_pipeline(directory, device, **settings):
    return pipeline(directory, SMALL | {"device": device} | settings)


def assert_close(got, expected, device, scale=1.0):
    assert np.shape(got) == np.shape(expected)
    np.testing.assert_allclose(to_numpy(got), expected, atol=scale * LOGIT_TOLERANCE[device], equal_nan=False)


@pytest.fixture(scope="module")
def qwen3(make_checkpoint):
    return make_checkpoint("qwen3", tokenizer=True)


def save(model, source, directory, *, template=False, ends_with_pad=False):
    """Qwen3-Embedding's tokenizer ends every text with its padding token."""
    tokenizer = AutoTokenizer.from_pretrained(source, pad_token="<|endoftext|>")
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.chat_template = tokenizer.chat_template if template else None
    if ends_with_pad:
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            single="$A <|endoftext|>",
            pair="$A <|im_end|> $B <|endoftext|>",
            special_tokens=[("<|endoftext|>", 0), ("<|im_end|>", 2)],
        )
    tokenizer.save_pretrained(directory)
    model.save_pretrained(directory)
    return tokenizer


def classifier(source, labels, **settings):
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(
        source, num_labels=labels, pad_token_id=0, dtype=torch.float16, **settings
    )
    model.score.weight.data.normal_(0, 0.1)
    return model


def write_modules(directory, pooling, normalize, **settings):
    """The files of sentence-transformers 2 to 4, which most published models have."""
    kinds = {"": "Transformer", "1_Pooling": "Pooling"} | ({"2_Normalize": "Normalize"} if normalize else {})
    modules = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (path, kind) in enumerate(kinds.items())
    ]
    flags = {f"pooling_mode_{mode}": mode == pooling for mode in ("cls_token", "mean_tokens", "lasttoken")}
    (directory / "1_Pooling").mkdir()
    for name, content in {
        "modules.json": modules,
        "1_Pooling/config.json": flags | {"word_embedding_dimension": 128, "include_prompt": pooling != "mean_tokens"},
        "config_sentence_transformers.json": {"prompts": {"query": "Question: what is\n", "document": ""}},
        "sentence_bert_config.json": settings,
    }.items():
        (directory / name).write_text(json.dumps(content))


@torch.no_grad()
def test_a_bare_model_gives_its_last_token_normalised_and_no_text(qwen3, tmp_path, device):
    model = AutoModel.from_pretrained(qwen3.path, dtype=torch.float16)
    tokenizer = save(model, qwen3.path, tmp_path)
    states = [model.float()(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].numpy() for text in TEXTS]
    last = np.array([rows[-1] for rows in states])
    with open_pipeline(tmp_path, device) as pipe:
        embeddings = pipe.embed(iter(TEXTS), use_tqdm=True)
        assert isinstance(embeddings, array_module(device).ndarray) and embeddings.dtype == np.float32
        assert_close(embeddings, last / np.linalg.norm(last, axis=1, keepdims=True), device, 0.1)
        short = pipe.embed(tokenizer(TEXTS, padding=True), dimensions=20)
        assert_close(short, last[:, :20] / np.linalg.norm(last[:, :20], axis=1, keepdims=True), device, 0.25)
        assert_close(pipe.embed(TEXTS, pooling="mean", normalize=False), [rows.mean(axis=0) for rows in states], device)
        assert "no LM head" in pipe("Hello").error_message
        with pytest.raises(ValueError, match="cannot rerank"):
            pipe.rerank("a", ["b"])


@pytest.mark.parametrize(("pooling", "normalize"), [("lasttoken", True), ("mean_tokens", False)])
def test_files_like_qwen3_embeddings(qwen3, tmp_path, device, pooling, normalize):
    """Its config names an LM head, which its files lack, and it has a chat template that is not used."""
    save(
        AutoModel.from_pretrained(qwen3.path, dtype=torch.float16),
        qwen3.path,
        tmp_path,
        template=True,
        ends_with_pad=True,
    )
    shutil.copy(qwen3.path / "config.json", tmp_path)
    write_modules(tmp_path, pooling, normalize, max_seq_length=100, do_lower_case=not normalize)
    oracle, scale = SentenceTransformer(str(tmp_path), **FLOAT32), 0.1 if normalize else 1
    with open_pipeline(tmp_path, device, tp=2 if device == "cpu" else 1) as pipe:
        for options in {}, {"prompt_name": "query"}, {"prompt": "Hello, world\n"}:
            assert_close(pipe.embed(TEXTS, truncate=True, **options), oracle.encode(TEXTS, **options), device, scale)
        with pytest.raises(ValueError, match=r"in input 1, the input has \d+ tokens, and the limit is 100"):
            pipe.embed(TEXTS)


def test_a_model_that_sentence_transformers_saved_with_its_chat_template(qwen3, tmp_path, device):
    save(AutoModel.from_pretrained(qwen3.path, dtype=torch.float16), qwen3.path, tmp_path / "bare", template=True)
    settings = {"prompts": {"query": "Find it."}, "default_prompt_name": "query", "truncate_dim": 48}
    oracle = SentenceTransformer(str(tmp_path / "bare"), **settings, **FLOAT32)
    oracle.save(str(tmp_path / "saved"))
    with open_pipeline(tmp_path / "saved", device) as pipe:
        assert_close(pipe.embed(TEXTS), oracle.encode(TEXTS), device)
        assert_close(pipe.embed(TEXTS, prompt_name="document"), oracle.encode_document(TEXTS), device)


def test_an_adapter_that_sentence_transformers_saved_brings_its_own_pooling(qwen3, tmp_path):
    save(AutoModel.from_pretrained(qwen3.path, dtype=torch.float16), qwen3.path, tmp_path / "base")
    oracle = SentenceTransformer(str(tmp_path / "base"), prompts={"query": "Find: "}, **FLOAT32)
    oracle.add_adapter(LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False))
    oracle.save(str(tmp_path / "adapter"))
    with open_pipeline(tmp_path / "adapter", "cpu") as pipe:
        assert pipe.engine.adapter_names == ["default"]
        assert_close(pipe.embed(TEXTS, prompt_name="query"), oracle.encode(TEXTS, prompt_name="query"), "cpu")


def test_other_modes_and_modules_are_refused_by_name(qwen3, tmp_path):
    shutil.copytree(qwen3.path, tmp_path, dirs_exist_ok=True)
    write_modules(tmp_path, "cls_token", False)
    with open_pipeline(tmp_path, "cpu") as pipe, pytest.raises(CheckpointError, match="pools by cls_token"):
        pipe.embed("Hello")
    (tmp_path / "modules.json").write_text(json.dumps([{"path": "2_Dense", "type": "sentence_transformers.Dense"}]))
    with open_pipeline(tmp_path, "cpu") as pipe, pytest.raises(CheckpointError, match="has a Dense module"):
        pipe.embed("Hello")


@torch.no_grad()
@pytest.mark.parametrize(
    ("family", "labels", "settings"),
    [
        ("llama", 3, {"id2label": {0: "bad", 1: "fair", 2: "good"}}),
        ("qwen2", 2, {}),
        ("qwen3_moe", 4, {"problem_type": "multi_label_classification"}),
    ],
)
def test_classifiers(make_checkpoint, tmp_path, device, family, labels, settings):
    source = make_checkpoint(family, tokenizer=True).path
    model = classifier(source, labels, **settings)
    tokenizer = save(model, source, tmp_path, ends_with_pad=True)
    logits = torch.cat([model.float()(**tokenizer(text, return_tensors="pt")).logits for text in TEXTS])
    with open_pipeline(tmp_path, device) as pipe:
        assert pipe.pooler.labels == list(model.config.id2label.values())
        assert_close(pipe.classify(TEXTS), logits.sigmoid() if labels == 4 else logits.softmax(1), device, 0.5)
        with pytest.raises(ValueError, match=f"this has {labels}; use classify"):
            pipe.get_reward_score([5, 6])


@torch.no_grad()
def test_rewards_of_ids_and_of_a_conversation(tiny_chat, tmp_path, device):
    model = classifier(tiny_chat.path, 1)
    tokenizer = save(model, tiny_chat.path, tmp_path, template=True)
    chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "there"}]
    inputs = [random_ids(300), tokenizer.apply_chat_template(chat, return_dict=False)]
    expected = [model.float()(torch.tensor([ids])).logits.item() for ids in inputs]
    with open_pipeline(tmp_path, device, tp=2 if device == "cpu" else 1) as pipe:
        assert_close(pipe.get_reward_score([inputs[0], chat]), expected, device)
        assert_close(pipe.get_reward_score(inputs[0]), expected[:1], device)


@pytest.mark.parametrize("family", ["Qwen2", "InternLM2"])
def test_lmdeploys_two_reward_models(make_checkpoint, tiny_chat, tmp_path, device, family):
    """Their classes are not in transformers, but their decoders are, InternLM2's as the Llama with its weights."""
    source = make_checkpoint(family.lower(), tokenizer=True, bias=False)
    ids, rng = random_ids(40), np.random.default_rng(0)
    decoder = AutoModel.from_pretrained(source.path if family == "Qwen2" else tiny_chat.path, dtype=torch.float32)
    state = decoder(torch.tensor([ids])).last_hidden_state[0, -1].detach().numpy()
    shapes = {"score.0.weight": (128, 128), "score.0.bias": 128, "score.2.weight": (1, 128), "score.2.bias": 1}
    head = {
        name: rng.normal(0, 0.1, shape)
        for name, shape in (shapes if family == "Qwen2" else {"v_head.weight": (1, 128)}).items()
    }
    if family == "Qwen2":
        inner = np.maximum(head["score.0.weight"] @ state + head["score.0.bias"], 0)
        expected = head["score.2.weight"] @ inner + head["score.2.bias"]
    else:
        expected = head["v_head.weight"] @ state
    shutil.copytree(source.path, tmp_path, dirs_exist_ok=True)
    save_tensors(tmp_path, load_file(source.path / "model.safetensors") | head)
    with open_pipeline(tmp_path, device, hf_overrides={"architectures": [f"{family}ForRewardModel"]}) as pipe:
        assert_close(pipe.get_reward_score(ids), expected, device)


@pytest.mark.parametrize("kind", ["pair", "template", "logits"])
def test_cross_encoders(qwen3, tmp_path, device, kind):
    model = load_model(qwen3.path, "float16") if kind == "logits" else classifier(qwen3.path, 1)
    save(model, qwen3.path, tmp_path / "bare", template=kind != "pair", ends_with_pad=kind == "pair")
    oracle = CrossEncoder(str(tmp_path / "bare"), **FLOAT32)
    oracle.save(str(tmp_path / "saved"))
    pairs = [("Which animal?", text) for text in TEXTS]
    with open_pipeline(tmp_path / ("bare" if kind == "pair" else "saved"), device) as pipe:
        assert_close(pipe.rerank("Which animal?", TEXTS), oracle.predict(pairs), device, 0.5)
        instructed = pipe.rerank("Which animal?", TEXTS, instruction="Be strict. ")
        assert_close(instructed, oracle.predict(pairs, prompt="Be strict. "), device, 0.5)


@torch.no_grad()
def test_qwen3_reranker_as_its_model_card_runs_it(qwen3, tmp_path, device):
    model = AutoModelForCausalLM.from_pretrained(qwen3.path, dtype=torch.float16)
    tokenizer = save(model, qwen3.path, tmp_path, template=True)
    system = (
        "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
        'Note that the answer can only be "yes" or "no".'
    )
    ending, expected = tokenizer.encode("<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"), []
    for text in TEXTS:
        ids = tokenizer.encode(f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n")
        ids += tokenizer.encode(f"<Instruct>: Find {{animals}}\n<Query>: fox\n<Document>: {text}")
        logits = model.float()(torch.tensor([ids[: 299 - len(ending)] + ending])).logits[0, -1]
        expected.append(logits[tokenizer.convert_tokens_to_ids(["no", "yes"])].softmax(0)[1])
    with open_pipeline(tmp_path, device, session_len=300) as pipe:
        assert_close(pipe.rerank("fox", TEXTS, instruction="Find {animals}", truncate=True), expected, device, 0.5)


@torch.no_grad()
@pytest.mark.parametrize("family", ["granite", "gemma4-e2b"])
def test_hidden_states_of_chosen_layers(tmp_path, device, family):
    saved, prompt = write_family(tmp_path, family), random_ids(70)
    with open_engine(saved, device, max_prefill_token_num=32) as engine:
        whole = generate(engine, prompt, 3, output_hidden_states="all", ignore_eos=True)
        some = generate(engine, prompt, 1, output_hidden_states="generation", hidden_layers=[-2, 0])
    ids = torch.tensor([prompt + whole.token_ids[:-1]])
    expected = torch.cat(load_model(saved.path, "float32")(ids, output_hidden_states=True).hidden_states).numpy()
    assert_close(whole.tensors["hidden_states"], expected, device)
    assert_close(some.tensors["hidden_states"], expected[[-2, 0], 69:70], device)
    assert some.metrics.cached_tokens == 64
