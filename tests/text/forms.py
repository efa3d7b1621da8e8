"""Small tokenizers in the forms that the supported families publish."""

import json

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

CORPUS = ["The user asks, and the assistant answers.\n\n12 + 345 isn't   357!", "Größe naïve hi there"] * 3

TEMPLATE = """{{- bos_token }}
{%- if tools %}<tools>
    {%- for tool in tools %}{{ tool | tojson(indent=2) }}{% endfor %}</tools>
{% endif %}
{% for message in messages %}
    {% if message.role == 'skip' %}{% continue %}{% endif %}
    {% if message.role == 'alien' %}{{ raise_exception('no aliens') }}{% endif %}
    [{{ message.role }}] {% generation %}{{ message.content | trim }}{% endgeneration %}
    {% for call in message.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}[assistant]{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}
"""


def _byte_level():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(r"\d"), "isolated"), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "show_progress": False}
    tokenizer.train_from_iterator(CORPUS, trainers.BpeTrainer(special_tokens=["<unk>", "<s>", "</s>"], **options))
    return tokenizer


def _sentencepiece():
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    reserved = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trained.train_from_iterator(CORPUS, trainers.BpeTrainer(special_tokens=reserved, show_progress=False))
    model = json.loads(trained.to_str())["model"]
    merges = [tuple(merge) for merge in model["merges"]]
    tokenizer = Tokenizer(models.BPE(model["vocab"], merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.add_special_tokens(reserved[:3])
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


# The tokenizer, the model_type, the tokenizer_class, and whether it adds a BOS.
FORMS = {
    "llama3": (_byte_level, "llama", "PreTrainedTokenizerFast", True),
    "llama2": (_sentencepiece, "llama", "LlamaTokenizer", True),
    "smollm2": (_byte_level, "llama", "GPT2Tokenizer", False),
    "mistral": (_sentencepiece, "mistral", "LlamaTokenizer", True),
    "qwen2": (_byte_level, "qwen2", "Qwen2Tokenizer", False),
    "qwen3": (_byte_level, "qwen3", "Qwen2Tokenizer", False),
}


def write_form(directory, form):
    build, model_type, tokenizer_class, adds_bos = FORMS[form]
    tokenizer = build()
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(directory / "tokenizer.json"))
    only_in_settings = {tokenizer.get_vocab_size(): {"content": "<think>", "special": False, "normalized": False}}
    settings = {
        "tokenizer_class": tokenizer_class,
        "added_tokens_decoder": only_in_settings,
        "bos_token": "<s>",
        "eos_token": "</s>",
        "unk_token": "<unk>",
        "pad_token": "</s>",
    }
    (directory / "tokenizer_config.json").write_text(json.dumps(settings))
    (directory / "config.json").write_text(json.dumps({"model_type": model_type}))
    (directory / "chat_template.jinja").write_text(TEMPLATE)
    return directory
