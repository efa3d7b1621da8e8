"""What identifies a record of a results file: the setup of its run, and a digest of what was asked.

Stored files depend on every detail here. A change to what is hashed, or how, needs a new format.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from tmcy.checkpoint import locate
from tmcy.checkpoint.fields import read_json
from tmcy.checkpoint.files import stored_tensors
from tmcy.cli.prompt_files import Item
from tmcy.core.engine_config import TurbomindEngineConfig
from tmcy.engine.worker.adapter_sources import locate_model
from tmcy.models.lora.peft import CONFIG_FILE, WEIGHTS_FILE
from tmcy.text.chat_template import ChatTemplateConfig

FORMAT = 2

# The engine's settings that make it another model. The others, such as its sizes, may change between runs.
_MODEL_SETTINGS = ("dtype", "quantization", "quant_policy", "rope_scaling_factor", "hf_overrides", "load_format")
_MODEL_FILES = ("config.json", "generation_config.json", "tokenizer_config.json", "chat_template.jinja")
_SAMPLED_BYTES = 2**27
_SAMPLES_PER_TENSOR = 4

# Format 1 hashed every field that these two configs had then.
_FORMAT_1_SETTINGS = """n max_new_tokens do_sample top_p top_k min_p temperature repetition_penalty ignore_eos
    random_seed stop_words bad_words stop_token_ids bad_token_ids min_new_tokens skip_special_tokens
    spaces_between_special_tokens logprobs response_format logits_processors output_logits output_last_hidden_state
    include_stop_str_in_output return_ppl presence_penalty frequency_penalty logit_bias prompt_logprobs logprobs_mode"""
_FORMAT_1_TEMPLATE = """model_name system meta_instruction eosys user eoh assistant eoa tool eotool separator
    capability stop_words jinja"""


@dataclass(frozen=True)
class Run:
    """What decides the answers, apart from the items."""

    model: str
    engine: TurbomindEngineConfig
    template: ChatTemplateConfig
    raw: bool
    parsers: dict[str, str] = field(default_factory=dict)

    @cached_property
    def setup(self) -> dict[str, Any]:
        """A fingerprint of the checkpoint, and those settings that are not at their defaults."""
        engine, reads_weights = self.engine, self.engine.load_format != "random"
        directory, own_adapter = locate_model(self.model, engine)
        setup: dict[str, Any] = {"model": fingerprint(directory, reads_weights)}
        if own_adapter:
            setup["adapter"] = _adapter_fingerprint(own_adapter)
        if adapters := engine.adapters:  # a list, since the first is the default
            setup["adapters"] = [
                [n, _adapter_fingerprint(locate(adapters[n], None, engine.download_dir))] for n in adapters
            ]
        setup |= {name: value for name, value in _changed(engine).items() if name in _MODEL_SETTINGS}
        if template := _changed(self.template):
            setup["chat_template"] = _hash(template, 4)
        return json.loads(json.dumps(setup | self.parsers | ({"raw": True} if self.raw else {})))

    def format_1_digest(self, item: Item, choice: int) -> str | None:
        """None if the item or the run uses something that format 1 did not have."""
        settings, template = _FORMAT_1_SETTINGS.split(), _FORMAT_1_TEMPLATE.split()
        if item.arguments or item.raw or _changed(item.config).keys() - settings:
            return None
        if self.parsers or self.engine.adapters or _changed(self.template).keys() - template:
            return None
        name = os.path.basename(os.path.normpath(self.model))
        run = [name, self.raw, {each: getattr(self.template, each) for each in template}]
        return _hash([run, item.prompt, item.id, {each: getattr(item.config, each) for each in settings}, choice], 6)


def digest(item: Item, choice: int) -> str:
    """A hash of the input's record, a hyphen, and a hash of its generation settings.

    Only settings that differ from their defaults count, so a new field changes no digest.
    """
    record = [item.prompt, item.id, item.arguments, item.extras, item.raw, choice]
    return f"{_hash(record, 5)}-{_hash(_changed(item.config), 3)}"


def fingerprint(directory: Path, with_weights: bool) -> str:
    """The same for a checkpoint wherever it lies and however it is sharded, and another after any training.

    It reads the settings, and evenly spaced samples of every tensor: 128 MiB in all.
    """
    hashed = hashlib.sha256()
    for name in _MODEL_FILES:
        hashed.update((directory / name).read_bytes() if (directory / name).is_file() else b"-")
    tensors = stored_tensors(directory) if with_weights else {}
    for name, tensor in sorted(tensors.items()):
        hashed.update(json.dumps([name, tensor.format, tensor.shape]).encode())
        data = tensor.file.content[tensor.offset : tensor.offset + tensor.nbytes]
        size = _SAMPLED_BYTES // (len(tensors) * _SAMPLES_PER_TENSOR)
        for sample in range(_SAMPLES_PER_TENSOR):  # the first at its start and the last at its end
            start = max(0, len(data) - size) * sample // (_SAMPLES_PER_TENSOR - 1)
            hashed.update(data[start : start + size].data)
    return hashed.hexdigest()[:12]


def _adapter_fingerprint(directory: Path) -> str:
    """PEFT lists the targets in no fixed order, so the tensors stand for those."""
    config = read_json(directory / CONFIG_FILE)
    scales = [config.get(key) for key in ("lora_alpha", "use_rslora", "alpha_pattern")]
    return _hash([scales, fingerprint(directory, (directory / WEIGHTS_FILE).is_file())], 6)


def _changed(config: Any) -> dict[str, Any]:
    """A config's fields that are not at their defaults."""
    kind: type = type(config)
    defaults = _defaults(kind)
    return {name: value for name, value in vars(config).items() if value != defaults[name]}


@cache
def _defaults(kind: type) -> Mapping[str, Any]:
    return vars(kind())


def _hash(value: Any, size: int) -> str:
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=size).hexdigest()
