"""Where a checkpoint keeps its decoder, and the other names that its tensors go by."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property

_TRAINER_WRAPPERS = re.compile(
    r"^(?:(?:_orig_mod|module|base_model\.model|pretrained_model|_fsdp_wrapped_module)\.)+"
    r"|(?<=\.)(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|base_layer)\."
)
"""What torch.compile, DDP, FSDP, activation checkpointing, PEFT and TRL add to the names of a state dict."""

_DECODER = re.compile(r"^(?:model\.)?(?:language_model\.)*(?:model\.)?")  # transformers 5.5 repeated one
_DECODERS = ("model", "model.language_model", "language_model.model")


@dataclass(frozen=True)
class ModuleNames:
    """Module names as the family's checkpoints are published, without ".weight" or ".bias".

    Attributes:
        decoder: the module that holds the embedding, the layers and the final norm.
        other_modules: the decoder's modules besides those three.
        skipped: modules that text generation does not need, such as a vision tower, without "model.".
        renamed: parts of names that differ between transformers' modules and its files, as (module, file).
    """

    decoder: str = "model"
    head: str = "lm_head"
    embedding_module: str = "embed_tokens"
    other_modules: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()
    renamed: tuple[tuple[str, str], ...] = ()

    @property
    def embedding(self) -> str:
        return f"{self.decoder}.{self.embedding_module}"

    @property
    def layer(self) -> str:
        return f"{self.decoder}.layers"

    @property
    def final_norm(self) -> str:
        return f"{self.decoder}.norm"

    @cached_property
    def _skipped_prefixes(self) -> tuple[str, ...]:
        return tuple(f"{module}." for module in self.skipped)

    def published(self, name: str) -> str | None:
        """The published name of a tensor that a trainer or transformers calls `name`. None if it is skipped.

        The decoder may be spelt in any family's way, or left out, as it is in a model saved without its head.
        """
        name = _TRAINER_WRAPPERS.sub("", name)
        inner = _DECODER.sub("", name)
        if inner.startswith(self._skipped_prefixes):
            return None
        for in_memory, in_files in self.renamed:
            inner = inner.replace(in_memory, in_files)
        module, _, rest = inner.partition(".")
        if module == self.head.rpartition(".")[2]:
            return f"{self.head}.{rest}"
        in_decoder = module in ("layers", "norm", self.embedding_module, *self.other_modules)
        return f"{self.decoder}.{inner}" if in_decoder else name

    def spellings(self, module: str) -> list[str]:
        """The names by which a `quantization_config` may know a module of a multimodal model's decoder."""
        if self.decoder == "model":
            return [module]
        return [decoder + module.removeprefix(self.decoder) for decoder in _DECODERS]
