"""What a family is."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tmcy.models.families.decoder_config import DecoderConfig
from tmcy.models.spec import ModelSpec


@dataclass(frozen=True)
class Family:
    """A function from a config to a model, under the names that config.json's `architectures` and `model_type` use."""

    architecture: str
    model_type: str
    read: Callable[[DecoderConfig], ModelSpec]

    @property
    def multimodal(self) -> bool:
        """Whether the decoder's fields are in `text_config`."""
        return self.architecture.endswith("ForConditionalGeneration")


def family(architecture: str, model_type: str) -> Callable[[Callable[[DecoderConfig], ModelSpec]], Family]:
    return lambda read: Family(architecture, model_type, read)
