"""The files in which sentence-transformers says how a model's inputs are written and its outputs pooled."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from tmcy.checkpoint.fields import CheckpointError, Fields, read_json
from tmcy.core import files
from tmcy.core.checks import show

_METHODS: dict[str, Literal["last", "mean"]] = {"lasttoken": "last", "mean": "mean", "mean_tokens": "mean"}
_MODULES = ("Transformer", "Pooling", "Normalize", "LogitScore", "Dropout")


@dataclass(frozen=True)
class PoolingSettings:
    """The defaults are those of a checkpoint without such files.

    Attributes:
        mode: sentence-transformers' name for the pooling, if it has any.
        prompts: by name, texts to put before an input.
        pools_prompt: the mean includes the prompt's tokens.
        template_variables: if not None, inputs go through the chat template, with these variables.
        answer_ids: a reranker's score is the first token's logit, less the second's if there is one.
        sigmoid: a reranker's score then goes through a sigmoid.
    """

    mode: str | None = None
    normalize: bool = True
    dimensions: int | None = None
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    pools_prompt: bool = True
    max_length: int | None = None
    lower_case: bool = False
    template_variables: dict[str, Any] | None = None
    answer_ids: tuple[int, ...] = ()
    sigmoid: bool = True

    @property
    def method(self) -> Literal["last", "mean"]:
        """Raises CheckpointError for a mode that tmcy lacks."""
        if self.mode is not None and self.mode not in _METHODS:
            raise CheckpointError(f"the checkpoint pools by {self.mode}; tmcy has only pooling='last' and 'mean'")
        return _METHODS[self.mode or "lasttoken"]


def has_pooling_settings(directory: Path) -> bool:
    return (directory / "modules.json").exists()


def read_pooling_settings(directory: Path) -> PoolingSettings:
    """Raises CheckpointError for a module that would change the result and is not supported."""
    if not has_pooling_settings(directory):
        return PoolingSettings()
    modules = _modules(directory)
    model = _optional(directory / "config_sentence_transformers.json")
    text = _optional(directory / "sentence_bert_config.json")
    pooling, score = (_config(modules.get(kind)) for kind in ("Pooling", "LogitScore"))
    activation = str(model.get("activation_fn", "Sigmoid")).rpartition(".")[2]
    if activation not in ("Sigmoid", "Identity"):
        raise model.error(f"activation_fn {show(activation)} is not supported; Sigmoid and Identity are")
    variables = Fields(text.section("processing_kwargs"), text.origin).section("chat_template")
    variables.pop("restore_suffix", None)
    answers = [key for key in ("true_token_id", "false_token_id") if score.get(key) is not None]
    return PoolingSettings(
        mode=_mode(pooling) if "Pooling" in modules else None,
        normalize="Normalize" in modules or "Pooling" not in modules,
        dimensions=model.count("truncate_dim", 0, minimum=0) or None,
        prompts={name: str(prompt or "") for name, prompt in model.section("prompts").items()},
        default_prompt_name=model.get("default_prompt_name"),
        pools_prompt=pooling.flag("include_prompt", True),
        max_length=text.count("max_seq_length", 0, minimum=0) or None,
        lower_case=text.flag("do_lower_case"),
        template_variables=variables if "message" in text.section("modality_config") else None,
        answer_ids=tuple(score.count(key, minimum=0) for key in answers),
        sigmoid=activation == "Sigmoid",
    )


def _modules(directory: Path) -> dict[str, Path]:
    """Each module's folder, by the name of its class."""
    path, modules = directory / "modules.json", {}
    listed = files.parse_json(files.read_text(path), str(path))
    if not isinstance(listed, list) or not all(isinstance(module, dict) for module in listed):
        raise CheckpointError(f"{path} must be a list of objects")
    for module in listed:
        kind, folder = str(module.get("type")).rpartition(".")[2], Path(str(module.get("path") or ""))
        if kind not in _MODULES:
            raise CheckpointError(f"{path} has a {kind[:100]} module, which tmcy does not support")
        if folder.is_absolute() or ".." in folder.parts:
            raise CheckpointError(f"{path}: {folder} is outside the checkpoint's directory")
        modules[kind] = directory / folder
    return modules


def _config(folder: Path | None) -> Fields:
    return Fields(read_json(folder / "config.json"), str(folder / "config.json")) if folder else Fields({}, "")


def _optional(path: Path) -> Fields:
    return Fields(read_json(path) if path.exists() else {}, str(path))


def _mode(pooling: Fields) -> str:
    """Newer files name the modes, and older ones have a flag for each."""
    flagged = [
        key.removeprefix("pooling_mode_")
        for key in pooling.values
        if key.startswith("pooling_mode_") and pooling.flag(key)
    ]
    modes = pooling.get("pooling_mode", flagged or "mean")
    return " and ".join(map(str, modes)) if isinstance(modes, list) else str(modes)
