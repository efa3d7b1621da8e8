"""A family's decoder without its LM head: bare, or under a score head."""

from __future__ import annotations

import re
from dataclasses import replace

from tmcy.checkpoint.fields import Fields
from tmcy.models.families.decoder_config import DecoderConfig
from tmcy.models.families.family import Family
from tmcy.models.heads import PoolingHead, ScoreLayer
from tmcy.models.spec import ModelSpec

MAX_LABELS = 2**16

_REWARD_MODELS = ("InternLM2ForRewardModel", "Qwen2ForRewardModel")


def architecture_of(config: Fields) -> str:
    names = config.get("architectures")
    return str((names[0] if names and isinstance(names, list) else names) or "")


def is_pooler_of(family: Family, name: str, config: Fields) -> bool:
    """Whether a class is the family's bare model, classifier or reward model. One with its own code may be anything."""
    stem = family.architecture.partition("For")[0]
    if name == f"{stem}ForRewardModel":
        return name in _REWARD_MODELS
    is_standard = re.fullmatch(rf"{stem}(Text)?(Model|ForSequenceClassification)", name)
    return bool(is_standard) and name not in str(config.get("auto_map"))


def with_pooler(spec: ModelSpec, name: str, config: DecoderConfig) -> ModelSpec:
    """The decoder with the head of the class `name`. An LM head in the files is then skipped."""
    head = PoolingHead(spec.head.norm)
    if name == "InternLM2ForRewardModel":
        head = replace(head, layers=(ScoreLayer("v_head", 1),), labels=("reward",))
    elif name == "Qwen2ForRewardModel":
        layers = ScoreLayer("score.0", config.hidden, bias=True, relu=True), ScoreLayer("score.2", 1, bias=True)
        head = replace(head, layers=layers, labels=("reward",))
    elif name.endswith("ForSequenceClassification"):
        outer, labels = config.levels[-1], _labels(config.levels[-1])
        pad = config.get("pad_token_id", outer.get("pad_token_id"))
        head = replace(
            head,
            layers=(ScoreLayer("score", len(labels)),),
            labels=labels,
            multi_label=outer.get("problem_type") == "multi_label_classification",
            pad_token_id=pad if isinstance(pad, int) else None,
        )
    return replace(spec, head=head, names=replace(spec.names, skipped=(*spec.names.skipped, spec.names.head)))


def _labels(config: Fields) -> tuple[str, ...]:
    """transformers writes neither field for two labels with its default names."""
    names = {str(index): str(name) for index, name in config.section("id2label").items()}
    count = config.count("num_labels", len(names) or 2, maximum=MAX_LABELS)
    return tuple(names.get(str(index), f"LABEL_{index}") for index in range(count))
